"""Tells a wipe whether another volume of its drives is busy, so that it can leave that volume its share.

Only the BFQ scheduler heeds I/O priorities, and NVMe drives do not use it by default, so the wipe has to pause by
itself. Other wipes do not count as busy. Each holds a shared lock on a file for every device that it goes through.
"""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agent.host.mounts import device_number
from agent.host.sysfs import BlockDevice, attribute
from common.runtime.clock import Clock

LOOK_EVERY = 1.0  # seconds. A wipe that is shorter than this never looks.
BUSY_SHARE = 0.02  # A volume is busy if it has had a request in flight for this much of the time.
BUSY_LOOKS = 3  # in a row, so that a health check or a probe by udev does not count
_BUSY_MILLISECONDS = 9  # the column in a device's `stat`


class Neighbours:
    def __init__(self, device: BlockDevice, state_dir: Path | None, clock: Clock) -> None:
        """Without `state_dir`, it never finds a busy one."""
        self._below = device.below if state_dir else frozenset()
        self._own = {device.number, *device.below}
        self._locks = (state_dir or Path()) / "locks"
        self._clock = clock
        self._looked_at = clock.monotonic()
        self._counted: dict[int, int] = {}
        self._busy_looks = 0

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Tells other wipes that this one's I/O is no workload's. If that fails, they are only slower."""
        with ExitStack() as stack:
            with suppress(OSError):
                for number in self._own if self._below else ():
                    fcntl.flock(stack.enter_context(self._lock(number).open("ab")), fcntl.LOCK_SH)
            yield

    def are_busy(self) -> bool:
        now = self._clock.monotonic()
        if self._below and (seconds := now - self._looked_at) >= LOOK_EVERY:
            before, self._counted, self._looked_at = self._counted, dict(self._count()), now
            is_busy = any(
                count - before.get(number, count) >= BUSY_SHARE * seconds * 1000 and not self._is_being_wiped(number)
                for number, count in self._counted.items()
            )
            self._busy_looks = self._busy_looks + 1 if is_busy else 0
        return self._busy_looks >= BUSY_LOOKS

    def _count(self) -> Iterator[tuple[int, int]]:
        """The other mappings and partitions on each device below this one, with how long each has been busy."""
        for lower in (f"/sys/dev/block/{os.major(number)}:{os.minor(number)}" for number in self._below):
            for folder in (*glob.glob(f"{lower}/holders/*"), *map(os.path.dirname, glob.glob(f"{lower}/*/partition"))):
                with suppress(OSError, IndexError, ValueError):  # It can be removed at any moment.
                    if (number := device_number(attribute(folder, "dev"))) not in self._own:
                        yield number, int(attribute(folder, "stat").split()[_BUSY_MILLISECONDS])

    def _is_being_wiped(self, number: int) -> bool:
        try:
            with self._lock(number).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _lock(self, number: int) -> Path:
        return self._locks / f"{os.major(number)}-{os.minor(number)}.wiping"
