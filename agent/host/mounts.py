"""The mount table. `os.path.ismount` misses bind mounts, so this reads mountinfo."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

MOUNTINFO = "/proc/self/mountinfo"
_ESCAPE = re.compile(r"\\([0-7]{3})")


@dataclass(frozen=True, slots=True, kw_only=True)
class Mount:
    id: int
    parent: int
    device: int
    root: str  # the folder of its filesystem that it shows
    point: str
    fs_type: str
    source: str
    options: frozenset[str]  # the mount's and the filesystem's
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

    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text  # so that every line lies between two line breaks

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
    with open(path, "rb", buffering=0) as file:
        return MountTable(file.readall())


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
