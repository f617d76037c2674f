"""The HTTP routes of a daemon, served at a bounded cost whatever its clients do.

The standard library's servers spend a thread and a descriptor on every connection, so idle clients could starve a
wipe, and importing asyncio would slow each start. Here one thread tends a limited number of connections.
"""

import errno
import os
import re
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from queue import SimpleQueue

import structlog

from common.runtime.errors import UsageError

log = structlog.get_logger()

Reply = tuple[int, str, bytes]  # status, content type, body
TEXT = "text/plain; charset=utf-8"
MAX_CONNECTIONS = 64
MAX_REQUEST = 32 * 1024  # leaves room for a scraper's bearer token
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def verdict(problems: list[str]) -> Reply:
    """A probe's reply: `ok`, or a line for each problem."""
    text = "\n".join(dict.fromkeys(problems)) or "ok"
    return 503 if problems else 200, TEXT, f"{text}\n".encode(errors="backslashreplace")


@dataclass(eq=False, slots=True)
class _Client:
    """It sends its request, waits for a route, and then reads the reply."""

    socket: socket.socket
    deadline: float
    request: bytes = b""
    waits_for: str = ""
    unsent: memoryview | None = None


class Server:
    """Answers one GET on each connection, and drops a connection that is not done within `patience` seconds.

    A route runs on a thread of its own, so that a slow one holds up no other. Requests that come meanwhile share its
    next call.
    """

    def __init__(self, address: str, routes: Mapping[str, Callable[[], Reply]], patience: float = 30) -> None:
        self._routes = routes
        self._patience = patience
        self._listener = _listen(address)
        self._clients: list[_Client] = []  # the oldest first
        self._calls: dict[str, list[_Client]] = {}  # for each running route, the clients that get its reply
        self._replies: SimpleQueue[tuple[str, Reply]] = SimpleQueue()
        self._replied = os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._replied, selectors.EVENT_READ, self._hand_out_replies)

    def run(self) -> None:
        while True:
            timeout = self._clients[0].deadline - time.monotonic() if self._clients else None
            for key, _ in self._selector.select(timeout):
                if not isinstance(key.data, _Client):
                    key.data()
                elif key.data in self._clients:
                    self._tend(key.data)
            while self._clients and self._clients[0].deadline <= time.monotonic():
                self._drop(self._clients[0])
            self._call_routes()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                self._make_room()
            return
        if len(self._clients) >= MAX_CONNECTIONS:
            self._make_room()
        connection.setblocking(False)
        self._clients.append(client := _Client(connection, time.monotonic() + self._patience))
        self._selector.register(connection, selectors.EVENT_READ, client)

    def _make_room(self) -> None:
        """Drops the oldest client, but spares those that only wait for us."""
        if self._clients:
            self._drop(min(self._clients, key=lambda client: bool(client.waits_for)))
        else:
            time.sleep(0.1)  # The process is out of descriptors, and the listener would wake us again at once.

    def _tend(self, client: _Client) -> None:
        try:
            if client.unsent is None:
                self._read(client)
            else:
                client.unsent = client.unsent[client.socket.send(client.unsent) :]
                if not client.unsent:
                    self._close(client)
        except BlockingIOError:
            return
        except OSError:
            self._close(client)

    def _read(self, client: _Client) -> None:
        if not (data := client.socket.recv(MAX_REQUEST - len(client.request))):
            self._close(client)
            return
        client.request += data
        complete = _END_OF_HEADERS.search(client.request)
        if not complete and len(client.request) < MAX_REQUEST:
            return
        self._selector.unregister(client.socket)
        match client.request.partition(b"\n")[0].decode("latin-1").split():
            case _ if not complete:
                self._answer([client], (431, TEXT, b"the request is too long\n"))
            case ["GET", target, _] if (path := target.partition("?")[0]) in self._routes:
                client.waits_for = path
            case ["GET", _, _]:
                self._answer([client], (404, TEXT, b"not found\n"))
            case [_, _, _]:
                self._answer([client], (501, TEXT, b"only GET is served\n"))
            case _:
                self._answer([client], (400, TEXT, b"this is not an HTTP request\n"))

    def _call_routes(self) -> None:
        for path in self._routes.keys() - self._calls.keys():
            if waiting := [client for client in self._clients if client.waits_for == path]:
                self._calls[path] = waiting
                try:
                    threading.Thread(target=self._call, args=(path,), name="route", daemon=True).start()
                except RuntimeError:
                    self._call(path)  # The process is out of threads.

    def _call(self, path: str) -> None:
        try:
            reply = self._routes[path]()
        except Exception:
            log.exception("a route failed", route=path)
            reply = 500, TEXT, b"the route failed; see the log\n"
        self._replies.put((path, reply))
        os.eventfd_write(self._replied, 1)

    def _hand_out_replies(self) -> None:
        for _ in range(os.eventfd_read(self._replied)):
            path, reply = self._replies.get()
            self._answer([client for client in self._calls.pop(path) if client in self._clients], reply)

    def _answer(self, clients: list[_Client], reply: Reply) -> None:
        status, content_type, body = reply
        head = f"HTTP/1.0 {status} {HTTPStatus(status).phrase}\r\n"
        head += f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        message = memoryview(head.encode() + body)
        for client in clients:
            client.waits_for, client.unsent = "", message
            self._selector.register(client.socket, selectors.EVENT_WRITE, client)

    def _drop(self, client: _Client) -> None:
        """A reset frees at once what the kernel holds for a client that does not read."""
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._close(client)

    def _close(self, client: _Client) -> None:
        if not client.waits_for:
            self._selector.unregister(client.socket)
        self._clients.remove(client)
        client.socket.close()


def _listen(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"--listen-address {address!r} is not [host]:port, such as :8080")
    host = host.strip("[]") or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server((host, int(port)), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UsageError(f"cannot listen on {address}: {cause}; change --listen-address") from None
    listener.setblocking(False)
    return listener
