"""Samples the volumes that nothing should be writing to, so that a write to one is noticed."""

import fcntl
import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from agent.host import contents
from agent.host.contents import PAGE, PIECE, folder_is_blank, read_at, sample_places
from agent.host.mounts import MountTable
from agent.host.sysfs import attribute
from agent.model.sample import Sample
from agent.model.volume import BLOCK, Marks, Volume

PAGES = 64  # these are read beside a device's ends. Changing their number would make every stored digest differ
_BLKFLSBUF = 0x1261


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

    def take(self, path: str, marks: Marks, table: MountTable | None) -> Sample:
        with contents.reading(path, marks, table) as (descriptor, volume):
            return self._take(descriptor, volume)

    def _take(self, descriptor: int, volume: Volume) -> Sample:
        if volume.kind == BLOCK:
            counter, sectors = flushed_write_count(descriptor, volume.device)
            self._first_pages[volume.marks] = _first_page(descriptor, volume)
            sample = Sample(digest=_digest(descriptor, volume.size), counter=counter, sectors_written=sectors)
        else:
            sample = Sample(digest="" if folder_is_blank(descriptor) else str(os.fstat(descriptor).st_mtime_ns))
        self._latest[volume.marks] = sample
        return sample


def _first_page(descriptor: int, volume: Volume) -> bytes:
    return hashlib.sha256(read_at(descriptor, 0, min(PAGE, volume.size))).digest()


def _digest(descriptor: int, size: int) -> str:
    digest, all_zero = hashlib.sha256(), True
    for offset, length in sample_places(size, seed=0, count=PAGES):
        for at in range(offset, offset + length, PIECE):
            if (piece := read_at(descriptor, at, min(PIECE, offset + length - at))) != bytes(len(piece)):
                digest.update(b"%d:%s" % (at, piece))
                all_zero = False
    return "" if all_zero else digest.hexdigest()[:32]
