"""The HTTP routes of a daemon."""

import socket
import socketserver
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler

from common.runtime.errors import UsageError

Reply = tuple[int, str, bytes]  # status, content type, body
TEXT = "text/plain; charset=utf-8"


def verdict(problems: list[str]) -> Reply:
    """A probe's reply: `ok`, or a line for each problem."""
    text = "\n".join(dict.fromkeys(problems)) or "ok"
    return 503 if problems else 200, TEXT, f"{text}\n".encode(errors="backslashreplace")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: str, routes: Mapping[str, Callable[[], Reply]]) -> None:
        self.routes = routes
        host, colon, port = address.rpartition(":")
        if not colon or not port.isdecimal() or int(port) > 65535:
            raise UsageError(f"--listen-address {address!r} is not [host]:port, such as :8080")
        host = host.strip("[]") or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, int(port)), _Handler)
        except OSError as error:
            raise UsageError(f"cannot listen on {address}: {error.strerror}; change --listen-address") from None

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def run(self) -> None:
        while True:  # serve_forever would wake twice a second
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        status, content_type, body = route() if route else (404, TEXT, b"not found\n")
        try:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            return  # the prober gave up

    def log_message(self, format: str, *args: object) -> None:
        """Probes and scrapes are not worth a line each."""
