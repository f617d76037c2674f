"""Finds out whether anything has written to a volume that should be unused: by samples, or by reading all of it."""

import fcntl
import hashlib
import math
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from agent.host import contents
from agent.host.contents import PAGE, folder_is_blank, is_zero, pieces, read_at, sample_places
from agent.host.mounts import MountTable
from agent.host.sysfs import Sysfs, attribute
from agent.model.volume import BLOCK, Entry, Marks, NotAVolume, Sample, Skip, SkipReason, Volume
from common.runtime.clock import Clock
from common.runtime.frozen import shared
from common.runtime.tasks import Late, Tasks

PAGES = 64  # these are read beside a device's ends. Changing their number would make every stored digest differ
_BLKFLSBUF = 0x1261
FIRST_ESTIMATE_AFTER = 2.0
ESTIMATE_EVERY = 300.0  # and at each 5%, since each new estimate costs a write to the PV


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def write_count(device: int) -> tuple[str, int]:
    """A name for the kernel's count of the sectors written to that device, and the count."""
    folder = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    attached_as = attribute(folder, "diskseq") or attribute(folder, "../diskseq")  # a partition has its drive's
    return f"{boot_id()}/{device}/{attached_as}", sum(map(int, attribute(folder, "stat").split()[6:7]))


def flushed_write_count(descriptor: int, device: int) -> tuple[str, int]:
    """What others have left in the page cache is written out first, or it would count as a later write."""
    with suppress(PermissionError):
        fcntl.ioctl(descriptor, _BLKFLSBUF)
    return write_count(device)


class Samples:
    """The latest sample of each such volume, by its marks. Its methods are called from the threads that read."""

    def __init__(self) -> None:
        self._latest: dict[Marks, Sample] = {}
        self._first_pages: dict[Marks, bytes] = {}

    def latest(self) -> dict[Marks, Sample]:
        return self._latest.copy()

    def keep_only(self, wanted: Collection[Marks]) -> None:
        for marks in self._latest.copy().keys() - wanted:
            self._latest.pop(marks, None)
            self._first_pages.pop(marks, None)

    def check(self, descriptor: int, volume: Volume, may_read: bool) -> None:
        """The cheap check of each rescan. A device is sampled again only if its count or its first page has changed.

        That page is looked at only if `may_read`, so that a disk is not kept awake.
        """
        if (last := self._latest.get(volume.marks)) and volume.kind == BLOCK:
            same_count = (last.counter, last.sectors_written) == write_count(volume.device)
            if same_count and not (may_read and _first_page(descriptor, volume) != self._first_pages.get(volume.marks)):
                return
        self._take(descriptor, volume)

    def take(self, path: str, marks: Marks, table: MountTable | None, sysfs: Sysfs) -> Sample:
        with contents.reading(path, marks, table, sysfs) as (descriptor, volume):
            return self._take(descriptor, volume)

    def _take(self, descriptor: int, volume: Volume) -> Sample:
        if volume.kind == BLOCK:
            counter, sectors = flushed_write_count(descriptor, volume.device)
            self._first_pages[volume.marks] = _first_page(descriptor, volume)
            sample = Sample(digest=sample_digest(descriptor, volume.size), counter=counter, sectors_written=sectors)
        else:
            sample = Sample(digest="" if folder_is_blank(descriptor) else str(os.fstat(descriptor).st_mtime_ns))
        self._latest[volume.marks] = sample = shared(sample)
        return sample


def _first_page(descriptor: int, volume: Volume) -> bytes:
    return hashlib.sha256(read_at(descriptor, 0, min(PAGE, volume.size))).digest()


def sample_digest(descriptor: int, size: int, pages: int = PAGES) -> str:
    """Of a device's ends and some pages between them. It is empty if they are all zero."""
    digest, all_zero = hashlib.sha256(), True
    for at, piece in pieces(descriptor, sample_places(size, seed=0, count=pages)):
        if not is_zero(piece):
            digest.update(b"%d:%s" % (at, piece))
            all_zero = False
    return "" if all_zero else digest.hexdigest()[:32]


@dataclass(slots=True, kw_only=True, eq=False)
class _Read:
    host_path: str
    began: float
    next_estimate: float
    percent: int = 0
    progress: str = "the time left is not known yet"
    stopped: bool = False


class WholeReads:
    def __init__(self, clock: Clock, wake: Callable[[], None]) -> None:
        self._clock = clock
        self._wake = wake
        self._tasks: Tasks[_Read, bool] = Tasks(clock, wake, (OSError, NotAVolume), good_for=ESTIMATE_EVERY)
        self._reads: dict[str, _Read] = {}

    def all_zero(self, entry: Entry) -> bool | Skip | Exception:
        """A Skip tells how far the read is. The answer is used once, and not at all if the read was stopped."""
        assert entry.volume
        key, now = f"{entry.path}\0{entry.volume.identity}", self._clock.monotonic()
        new = _Read(host_path=entry.host_path, began=now, next_estimate=now + FIRST_ESTIMATE_AFTER)
        read = self._reads.setdefault(key, new)
        result = self._tasks.run({read: partial(self._read, entry.path, entry.volume, read)})[read]
        if isinstance(result, Late):
            return Skip(SkipReason.READING, f"all of it is being read, to be sure that it has no data; {read.progress}")
        del self._reads[key]
        return result

    def stop_all_but(self, host_paths: Collection[str]) -> None:
        for key, read in list(self._reads.items()):
            if read.host_path not in host_paths:
                self._reads.pop(key).stopped = True

    def _read(self, path: str, volume: Volume, read: _Read) -> bool:
        """A write during the read may land in a part that has been passed, so it counts as data."""
        with contents.reading(path, volume.marks) as (descriptor, opened):
            before = flushed_write_count(descriptor, opened.device)
            zero = contents.reads_all_zero(descriptor, opened.size, partial(self._tick, read))
            return zero and flushed_write_count(descriptor, opened.device) == before

    def _tick(self, read: _Read, share_done: float | None) -> None:
        if read.stopped:
            raise OSError(0, "the read was called off, and begins again")
        now, percent = self._clock.monotonic(), int((share_done or 0) * 20) * 5
        due = now >= read.next_estimate or (percent > read.percent and now - read.began >= FIRST_ESTIMATE_AFTER)
        if due and share_done:
            minutes = math.ceil((now - read.began) * (1 - share_done) / share_done / 60)
            left = f"{minutes} min" if minutes < 120 else f"{round(minutes / 60)} h"
            read.percent, read.next_estimate = percent, now + ESTIMATE_EVERY
            read.progress = f"{percent}% is done, and about {left} is left"
            self._wake()
