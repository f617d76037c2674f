"""A faulty network in front of the real API server. It forwards, refuses or stalls; it never invents an object."""

import http.client
import json
import re
import socket
import ssl
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab.control_plane import ControlPlane


@dataclass
class Fault:
    pattern: str  # searched for in "METHOD /path?query"
    status: int
    times: float  # how many more requests it hits
    retry_after: int
    after_sending: bool  # the server acts on the request, and only its answer is lost


@dataclass(frozen=True)
class Request:
    time: float
    line: str
    authorization: str
    body: bytes


class Proxy(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, plane: ControlPlane) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.upstream_port = plane.port
        self.client_tls = ssl.create_default_context(cafile=plane.certificate)
        server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server_tls.load_cert_chain(plane.certificate, plane.key)
        self.socket = server_tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.requests: list[Request] = []
        self.bytes_received = 0  # of response bodies
        self.faults: list[Fault] = []
        self.stalled = ""
        self.watches: set[socket.socket] = set()
        self.changed = threading.Condition()
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def fail(
        self, pattern: str, status: int, times: float = float("inf"), retry_after: int = 0, after_sending: bool = False
    ) -> Fault:
        self.faults.append(fault := Fault(pattern, status, times, retry_after, after_sending))
        return fault

    def stall(self, pattern: str = ".") -> None:
        """Matching requests, and the answers to open ones, wait in silence until `heal`."""
        with self.changed:
            self.stalled = pattern
            self.changed.notify_all()

    def heal(self) -> None:
        with self.changed:
            self.faults, self.stalled = [], ""
            self.changed.notify_all()

    def cut_watches(self) -> None:
        for connection in list(self.watches):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def seen(self, pattern: str) -> list[Request]:
        return [request for request in self.requests if re.search(pattern, request.line)]

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        self.heal()
        self.cut_watches()

    def handle_error(self, request: object, client_address: object) -> None:
        """Either side may hang up at any time."""

    def pass_gate(self, line: str) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not (self.stalled and re.search(self.stalled, line)))

    def take_fault(self, request: Request) -> Fault | None:
        with self.changed:
            for fault in self.faults:
                if fault.times > 0 and re.search(fault.pattern, request.line):
                    fault.times -= 1
                    return fault
        return None


class _Relay(BaseHTTPRequestHandler):
    server: Proxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self) -> None:
        proxy, line = self.server, f"{self.command} {self.path}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request := Request(time.monotonic(), line, self.headers.get("Authorization", ""), body))
        proxy.pass_gate(line)
        fault = proxy.take_fault(request)
        if fault and not fault.after_sending:
            self._refuse(fault)
            return
        upstream = http.client.HTTPSConnection("127.0.0.1", proxy.upstream_port, context=proxy.client_tls)
        with closing(upstream):
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            if fault:
                self._refuse(fault)
            else:
                self._forward(reply, line)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def _forward(self, reply: http.client.HTTPResponse, line: str) -> None:
        if "watch=true" in line:
            self.server.watches.add(self.connection)
        try:
            self.send_response(reply.status)
            for name in ("Content-Type", "Content-Encoding", "Retry-After"):
                if value := reply.getheader(name):
                    self.send_header(name, value)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while True:
                chunk = reply.read1(1 << 16)
                self.server.pass_gate(line)
                self.server.bytes_received += len(chunk)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                if not chunk:
                    return
        finally:
            self.server.watches.discard(self.connection)

    def _refuse(self, fault: Fault) -> None:
        body = json.dumps({"kind": "Status", "code": fault.status, "message": "injected fault"}).encode()
        self.send_response(fault.status)
        if fault.retry_after:
            self.send_header("Retry-After", str(fault.retry_after))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """`Proxy.requests` is the log."""
