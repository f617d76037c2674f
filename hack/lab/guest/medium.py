"""What an emulated drive stores, with a volatile write cache like a real drive's."""

import errno
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

PAGE = 4096
_ZEROES = bytes(PAGE)


class Hung(Exception):
    """The drive will never answer this request."""


class Medium:
    """It starts as zeroes, or as the image `base`, which is never written. All that is written stays in memory."""

    def __init__(self, size: int, base: Path | None = None) -> None:
        self.size = size
        self.failing = False  # While this is set, each of the guest's requests ends in an I/O error.
        self.hangs_in: Literal["write", "flush", ""] = ""  # Such a request never ends, until the power is cut.
        self.hung = False
        self.flushes_to_pass = 0  # Before one hangs. Those with nothing to flush do not count.
        self.before_read: Callable[[range], object] = lambda _: None  # For the guest's reads. It may wait, or raise.
        self._base = base
        self._lock = threading.RLock()
        self._durable: dict[int, bytes] = {}
        self._cached: dict[int, bytes] = {}

    def read(self, offset: int, length: int) -> bytes:
        first, end = offset // PAGE, -(-(offset + length) // PAGE)
        data = bytearray((end - first) * PAGE)
        if self._base:
            with self._base.open("rb", buffering=0) as base:
                os.preadv(base.fileno(), [data], first * PAGE)
        with self._lock:
            for number in range(first, end):
                if page := self._cached.get(number) or self._durable.get(number):
                    data[(number - first) * PAGE : (number - first + 1) * PAGE] = page
        return bytes(data[offset % PAGE : offset % PAGE + length])

    def write(self, offset: int, data: bytes) -> None:
        """A write that hangs gets its first quarter onto the medium for good."""
        with self._lock:
            if self.hangs_in == "write" and not self.hung:
                self._store(offset, data[: len(data) // 4])
                self.flush()
            self._hang_if("write")
            self._store(offset, data)

    def flush(self) -> None:
        with self._lock:
            if self._cached and self.flushes_to_pass:
                self.flushes_to_pass -= 1
            elif self._cached:
                self._hang_if("flush")
            self._durable |= self._cached
            self._cached = {}

    def finish_flush(self) -> None:
        """The flush that hangs takes effect, though the guest never hears of it."""
        with self._lock:
            self._durable |= self._cached

    def check(self) -> None:
        if self.failing:
            raise OSError(errno.EIO, "the drive is failing")

    def lose_power(self) -> None:
        """Forgets every write since the last flush."""
        with self._lock:
            self._cached = {}
            self.hangs_in, self.hung, self.flushes_to_pass = "", False, 0

    def _hang_if(self, request: str) -> None:
        if self.hangs_in == request:
            self.hung = True
            raise Hung

    def _store(self, offset: int, data: bytes) -> None:
        before, after = offset % PAGE, -(offset + len(data)) % PAGE
        if before or after:
            data = self.read(offset - before, before) + data + self.read(offset + len(data), after)
        for at in range(0, len(data), PAGE):
            page = data[at : at + PAGE]
            self._cached[offset // PAGE + at // PAGE] = _ZEROES if page == _ZEROES else page
