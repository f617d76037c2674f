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


def read(path: str = MOUNTINFO) -> dict[int, Mount]:
    with open(path, "rb") as file:
        return {mount.id: mount for mount in parse(os.fsdecode(file.read()))}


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
