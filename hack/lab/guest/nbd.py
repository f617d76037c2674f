"""Serves media to QEMU by the NBD protocol, so that the lab sees every write and every flush."""

import errno
import struct
import threading
from contextlib import suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer

from lab.guest.medium import Hung, Medium

_GREETING = b"NBDMAGICIHAVEOPT\0\1"  # The last two bytes choose the "fixed newstyle" handshake.
_OPTION = struct.Struct(">8xII")
_OPTION_REPLY = struct.Struct(">QIII")
_REQUEST = struct.Struct(">6xHQQI")
_REPLY = struct.Struct(">IIQ")
_OPTION_REPLY_MAGIC, _REPLY_MAGIC = 0x3E889045565A9, 0x67446698
_GO = 7
_ACKNOWLEDGED, _INFORMATION, _UNSUPPORTED = 1, 3, 0x80000001
_READ, _WRITE, _DISCONNECT, _FLUSH, _TRIM, _WRITE_ZEROES = 0, 1, 2, 3, 4, 6
_FEATURES = 0b1100101  # Flush, trim and write-zeroes. QEMU turns a forced write into a write and a flush.


class MediaServer(ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _Session)
        self.path = path
        self.exports: dict[str, Medium] = {}
        self.sessions: list[threading.Thread] = []
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def drain(self) -> None:
        """After QEMU has ended, waits until no request of it is still being served."""
        while self.sessions:
            self.sessions.pop().join()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Session(StreamRequestHandler):
    server: MediaServer

    def handle(self) -> None:
        self.server.sessions.append(threading.current_thread())
        with suppress(ConnectionError):  # A power cut ends QEMU at any point.
            medium = self._negotiate()
            while True:
                command, cookie, offset, length = _REQUEST.unpack(self._receive(_REQUEST.size))
                if command == _DISCONNECT:
                    return
                try:
                    error, data = 0, self._perform(medium, command, offset, length)
                except Hung:
                    continue
                except OSError:
                    error, data = errno.EIO, b""
                self.wfile.write(_REPLY.pack(_REPLY_MAGIC, error, cookie) + data)

    def _negotiate(self) -> Medium:
        self.wfile.write(_GREETING)
        self._receive(4)
        while True:
            option, length = _OPTION.unpack(self._receive(_OPTION.size))
            data = self._receive(length)
            if option == _GO:
                medium = self.server.exports[data[4 : 4 + int.from_bytes(data[:4])].decode()]
                self._answer(option, _INFORMATION, struct.pack(">HQH", 0, medium.size, _FEATURES))
                self._answer(option, _ACKNOWLEDGED)
                return medium
            self._answer(option, _UNSUPPORTED)

    def _perform(self, medium: Medium, command: int, offset: int, length: int) -> bytes:
        data = self._receive(length) if command == _WRITE else b""
        medium.check()
        if command == _READ:
            medium.before_read(range(offset, offset + length))
            return medium.read(offset, length)
        if command == _FLUSH:
            medium.flush()
        elif command in (_WRITE, _TRIM, _WRITE_ZEROES):
            medium.write(offset, data or bytes(length))
        return b""

    def _answer(self, option: int, kind: int, data: bytes = b"") -> None:
        self.wfile.write(_OPTION_REPLY.pack(_OPTION_REPLY_MAGIC, option, kind, len(data)) + data)

    def _receive(self, length: int) -> bytes:
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionResetError
        return data
