"""The mount table. `os.path.ismount` misses bind mounts, so this asks the kernel.

Reading mountinfo takes as long as the node has mounts. From Linux 6.13 on, statmount tells all about one mount, so
mountinfo is then read only for a question about several.
"""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from functools import cache, cached_property

from common.runtime.frozen import frozen

MOUNTINFO = "/proc/self/mountinfo"
_ESCAPE = re.compile(r"\\([0-7]{3})")
_libc = ctypes.CDLL(None)
_STATMOUNT = 457  # the system call has this number on every architecture
_AT_EMPTY_PATH, _STATX_DONT_SYNC, _STATX_UNIQUE_MOUNT_ID = 0x1000, 0x4000, 0x4000
_STATX = struct.Struct("=I140xQ104x")  # which fields it has, and the mount's ID
# The bits of the fields that are asked of statmount. Those that are optional are left out if their text is empty.
_BASICS, _ROOT, _POINT, _TYPE, _SOURCE, _OPTIONS, _SUBTYPE = 0x3, 0x8, 0x10, 0x20, 0x200, 0x80, 0x100
_REQUIRED = _BASICS | _ROOT | _POINT | _TYPE | _SOURCE
_ANSWER = struct.Struct("=4xIQII8xII16xIIQQ24xII8xII384x")  # The texts follow, and are given by their offsets.
_READ_ONLY, _SHARED_OR_SLAVE = 0x1, 0x180000


@frozen(kw_only=True)
class Mount:
    id: int
    parent: int
    device: int
    root: str  # the folder of its filesystem that it shows
    point: str
    fs_type: str
    source: str
    options: frozenset[str]  # the filesystem's, and "ro" if it or the mount is read-only
    propagates: bool  # it receives mounts made elsewhere


def parse(text: str) -> Iterator[Mount]:
    for line in text.split("\n"):
        if line:
            mount, _, filesystem = line.partition(" - ")
            identifier, parent, device, root, point, options, *tags = mount.split(" ")
            fs_type, source, fs_options = filesystem.split(" ", 2)
            yield Mount(
                id=int(identifier),
                parent=int(parent),
                device=device_number(device),
                root=_unescape(root),
                point=_unescape(point),
                fs_type=fs_type,
                source=_unescape(source),
                options=frozenset(f"{options},{fs_options}".split(",")),
                propagates=any(tag.startswith(("shared:", "master:")) for tag in tags),
            )


class MountTable:
    """The mounts by ID. A busy node has thousands and few of them matter, so a line is parsed only when asked for.

    Each question is one search of the text. There is no way to go through every mount, which would cost one each.
    """

    def __init__(self, text: bytes | None = None) -> None:
        """Without `text`, this process's table is read when it is first needed."""
        self._is_lazy = text is None
        if text is not None:
            self._text = b"\n" + text

    @cached_property
    def _text(self) -> bytes:
        """It starts with a line break, so that every line lies between two."""
        return b"\n" + _contents(MOUNTINFO)

    def of(self, descriptor: int) -> Mount | None:
        """The mount that an open file is on."""
        return (statmount(descriptor) if self._is_lazy else None) or self.get(mount_id(descriptor))

    def get(self, identifier: int) -> Mount | None:
        found = self._text.find(b"\n%d " % identifier)
        return self._line_at(found + 1) if found >= 0 else None

    def children(self, parent: Mount) -> list[Mount]:
        return [mount for mount in self._mentioning(b" %d " % parent.id) if mount.parent == parent.id]

    def of_device(self, device: int) -> list[Mount]:
        numbers = b" %d:%d " % (os.major(device), os.minor(device))
        return [mount for mount in self._mentioning(numbers) if mount.device == device]

    def of_block_devices(self) -> list[Mount]:
        """One mount of each filesystem that has a device's number or, as btrfs does, a source under /dev."""
        lines = re.finditer(rb"\n\d+ \d+ (?:([1-9]\S+) |(\S+) .* - \S+ /dev/)", self._text)
        return [self._line_at(start + 1) for start in {line[1] or line[2]: line.start() for line in lines}.values()]

    def _mentioning(self, word: bytes) -> Iterator[Mount]:
        found = 0
        while (found := self._text.find(word, found)) >= 0:
            yield self._line_at(self._text.rindex(b"\n", 0, found) + 1)
            found = self._text.index(b"\n", found)

    def _line_at(self, start: int) -> Mount:
        return next(parse(os.fsdecode(self._text[start : self._text.index(b"\n", start)])))


def read(path: str = MOUNTINFO) -> MountTable:
    return MountTable() if path == MOUNTINFO and has_statmount() else MountTable(_contents(path))


def _contents(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@cache
def has_statmount() -> bool:
    descriptor = os.open("/proc", os.O_PATH)
    try:
        return statmount(descriptor) is not None
    finally:
        os.close(descriptor)


def statmount(descriptor: int) -> Mount | None:
    """The mount that an open file is on. None on an older kernel, and for a mount that has just gone."""
    status, answer = ctypes.create_string_buffer(_STATX.size), ctypes.create_string_buffer(1 << 14)
    _libc.statx(descriptor, b"", _AT_EMPTY_PATH | _STATX_DONT_SYNC, _STATX_UNIQUE_MOUNT_ID, status)
    has, unique_id = _STATX.unpack(status.raw)
    request = struct.pack("=I4xQQ", 24, unique_id, _REQUIRED | _OPTIONS | _SUBTYPE)
    if not has & _STATX_UNIQUE_MOUNT_ID or _libc.syscall(_STATMOUNT, request, answer, ctypes.c_size_t(len(answer)), 0):
        return None
    data = answer.raw
    options, has, major, minor, fs_flags, fs_type, number, parent, flags, propagation, *rest = _ANSWER.unpack_from(data)
    if has & _REQUIRED != _REQUIRED:
        return None

    def text(offset: int) -> str:
        return os.fsdecode(data[_ANSWER.size + offset : data.index(0, _ANSWER.size + offset)])

    root, point, subtype, source = map(text, rest)
    own_options = text(options).split(",") if has & _OPTIONS else ()
    return Mount(
        id=number,
        parent=parent,
        device=os.makedev(major, minor),
        root=root,
        point=point,
        fs_type=f"{text(fs_type)}.{subtype}" if has & _SUBTYPE else text(fs_type),
        source=source,
        options=frozenset((*own_options, "ro" if (fs_flags | flags) & _READ_ONLY else "rw")),
        propagates=bool(propagation & _SHARED_OR_SLAVE),
    )


def mount_id(descriptor: int) -> int:
    """Which mount an open file is on. Unlike st_dev, this tells bind mounts of one filesystem apart."""
    info = os.open(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY)
    try:
        return int(os.read(info, 512).partition(b"mnt_id:")[2].split()[0])
    finally:
        os.close(info)


def device_number(text: str) -> int:
    major, minor = text.split(":")
    return os.makedev(int(major), int(minor))


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field) if "\\" in field else field
