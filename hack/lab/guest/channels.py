"""The two sockets into a running QEMU: its monitor, and a shell in the guest. Any thread may use them."""

import itertools
import json
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from common.kube.documents import Json
from lab.commands import CommandFailed

TIMEOUT = 300


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._lock = threading.Lock()
        self.execute("qmp_capabilities")

    def execute(self, command: str, arguments: Json | None = None) -> Any:
        with self._lock:
            self._connection.sendall(json.dumps({"execute": command, "arguments": arguments or {}}).encode())
            for line in self._lines:
                answer = json.loads(line)
                if "error" in answer:
                    raise CommandFailed(f"QEMU refused {command} {arguments}: {answer['error']['desc']}")
                if "return" in answer:
                    return answer["return"]
        raise CommandFailed(f"QEMU ended during {command}")


class Shell:
    """Making one waits until the guest has booted."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        if not self._lines.readline():
            raise EOFError("the guest ended while it booted")
        connection.settimeout(None)
        self._numbers = itertools.count()
        self._pending: dict[int, Future[tuple[int, str, str]]] = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def run(self, script: str) -> str:
        """Its standard output. It runs under `sh -e`."""
        answer: Future[tuple[int, str, str]] = Future()
        with self._sending:
            self._pending[number := next(self._numbers)] = answer
            self._connection.sendall(json.dumps([number, script]).encode() + b"\n")
        status, output, errors = answer.result(TIMEOUT)
        if status:
            raise CommandFailed(f"in the guest, {script!r} exited with {status}:\n{output}{errors}")
        return output

    def _listen(self) -> None:
        with suppress(OSError, ValueError):  # A power cut can come in the middle of a line.
            for line in self._lines:
                number, status, output, errors = json.loads(line)
                self._pending.pop(number).set_result((status, output, errors))
        with self._sending:
            for answer in self._pending.values():
                answer.set_exception(CommandFailed("the guest lost its power"))
