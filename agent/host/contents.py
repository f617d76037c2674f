"""Reading a volume: whether it is blank."""

import itertools
import mmap
import os
import random
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from agent.host import tools
from agent.host.identify import open_volume
from agent.host.mounts import MountTable
from agent.host.sysfs import Sysfs
from agent.model.volume import BLOCK, GIB, KIB, MIB, Marks, NotAVolume, SkipReason, Volume
from agent.model.wipe import Tick

PAGE = 4 * KIB
PIECE = 256 * KIB  # no small read or write takes more memory than this, since several wipes run at once
SAMPLES = 256
DIRECT = os.O_DIRECT  # the page cache may be older than what a tenant or another node wrote
_ZEROES = bytes(MIB)
_BLKID_FOUND_NONE, _BLKID_FOUND_SEVERAL = 2, 8  # its exit statuses

# Signatures outside the first and last MiB: LUKS2's second header, and the copies of btrfs's and of Ceph's labels.
_DEEP_SIGNATURES = {
    **dict.fromkeys((MIB, 2 * MIB, 4 * MIB), (0, b"SKUL\xba\xbe")),
    **dict.fromkeys((64 * MIB, 256 * GIB), (64, b"_BHRfS_M")),
    **dict.fromkeys((GIB, 10 * GIB, 100 * GIB, 1000 * GIB), (0, b"bluestore block device")),
}


def pieces(descriptor: int, places: Iterable[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
    """Reads each offset and length, and gives the offset and the bytes of each piece. The next one overwrites those."""
    buffer = memoryview(mmap.mmap(-1, PIECE))  # direct I/O needs memory that is aligned
    for offset, length in places:
        for at in range(offset, offset + length, PIECE):
            piece = buffer[: offset + length - at]
            if os.preadv(descriptor, [piece], at) != len(piece):
                raise OSError(0, f"the device ends before byte {at + len(piece)}")
            yield at, piece


def is_zero(data: memoryview) -> bool:
    return _ZEROES.startswith(data)


def read_at(descriptor: int, offset: int, length: int) -> bytes:
    return b"".join(bytes(piece) for _, piece in pieces(descriptor, [(offset, length)]))


def is_zero_at(descriptor: int, offset: int, length: int) -> bool:
    return all(is_zero(piece) for _, piece in pieces(descriptor, [(offset, length)]))


def reads_all_zero(descriptor: int, size: int, tick: Tick, start: int = 0) -> bool:
    """Reads that many bytes. Two threads take turns, so that the drive reads one piece while the other is compared."""
    offsets, failed = iter(range(0, size, MIB)), threading.Event()

    def read_on() -> bool:
        with mmap.mmap(-1, MIB) as aligned, memoryview(aligned) as buffer:
            for offset in offsets:
                if failed.is_set():
                    return False
                tick(offset / size)
                with buffer[: size - offset] as piece:
                    if os.preadv(descriptor, [piece], start + offset) != len(piece):
                        raise OSError(0, f"the device ends before byte {start + offset + len(piece)}")
                    if not is_zero(piece):
                        return False
        return True

    def compare() -> bool:
        """A thread that has found no piece left must not stop the other, which may have the last one to read."""
        all_zero = False
        try:
            return (all_zero := read_on())
        finally:
            if not all_zero:
                failed.set()

    with ThreadPoolExecutor(1, "read") as pool:
        other = pool.submit(compare)
        return compare() & other.result()


def ends(size: int) -> list[tuple[int, int]]:
    """The offset and length of a device's first and last MiB."""
    length = min(MIB, size)
    return [(0, length), (size - length, length)]


def last_page(size: int) -> tuple[int, int]:
    return size - min(PAGE, size), min(PAGE, size)


def sample_places(size: int, seed: int, count: int = 0) -> list[tuple[int, int]]:
    """Both ends, and then a page at random in each of that many equal stretches, or of SAMPLES."""
    pages, count = size // PAGE, count or SAMPLES
    bounds = sorted({pages * index // count for index in range(count + 1)})
    chosen = itertools.starmap(random.Random(seed).randrange, itertools.pairwise(bounds))
    return ends(size) + [(page * PAGE, PAGE) for page in chosen]


def signature_places(size: int) -> list[tuple[int, int]]:
    return ends(size) + [(offset, PAGE) for offset in _DEEP_SIGNATURES if offset + PAGE <= size]


def device_is_blank(descriptor: int, size: int) -> bool:
    return all(is_zero(piece) for _, piece in pieces(descriptor, ends(size))) and not _has_deep_signature(
        descriptor, size
    )


def _has_deep_signature(descriptor: int, size: int) -> bool:
    return any(
        read_at(descriptor, offset, PAGE).startswith(magic, start)
        for offset, (start, magic) in _DEEP_SIGNATURES.items()
        if offset + PAGE <= size
    )


def folder_is_blank(descriptor: int) -> bool:
    """Nothing but an empty lost+found."""
    with os.scandir(descriptor) as entries:
        for entry in entries:
            if entry.name != "lost+found" or not entry.is_dir(follow_symlinks=False):
                return False
            inner = os.open(entry.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            try:
                with os.scandir(inner) as found:
                    if next(found, None):
                        return False
            finally:
                os.close(inner)
    return True


@contextmanager
def reading(
    path: str, marks: Marks, table: MountTable | None = None, sysfs: Sysfs | None = None
) -> Iterator[tuple[int, Volume]]:
    """Opens the volume at that path, provided that it is still the one with those marks."""
    with open_volume(path, os.O_RDONLY | DIRECT, table, sysfs) as (descriptor, volume):
        if volume.marks != marks:
            raise NotAVolume(SkipReason.UNREADABLE, "it changed while it was being read")
        yield descriptor, volume


def is_blank(path: str, marks: Marks, table: MountTable | None = None, sysfs: Sysfs | None = None) -> bool:
    with reading(path, marks, table, sysfs) as (descriptor, volume):
        return device_is_blank(descriptor, volume.size) if volume.kind == BLOCK else folder_is_blank(descriptor)


def has_signature(path: str, marks: Marks) -> bool:
    """Whether blkid finds a filesystem, a partition table or the like on the device. Upstream's cleaners leave none."""
    with reading(path, marks) as (descriptor, _):
        return _blkid_finds_any(descriptor)


def has_any_signature(descriptor: int, size: int) -> bool:
    """A device that is not blank and has none reads as noise, as a new drive may."""
    lost_its_lvm_label = has_lvm_metadata(read_at(descriptor, 0, min(2 * PAGE, size)))
    return lost_its_lvm_label or _blkid_finds_any(descriptor) or _has_deep_signature(descriptor, size)


def has_lvm_metadata(head: bytes) -> bool:
    return head.startswith(b" LVM2 x[5A%r0N*>", PAGE + 4)


def _blkid_finds_any(descriptor: int) -> bool:
    try:
        tools.run("blkid", "--probe", f"/proc/{os.getpid()}/fd/{descriptor}")
    except tools.ToolFailed as error:
        if error.status not in (_BLKID_FOUND_NONE, _BLKID_FOUND_SEVERAL):
            raise OSError(0, str(error)) from None
        return error.status == _BLKID_FOUND_SEVERAL
    return True
