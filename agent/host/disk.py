"""What the agent knows of a disk, and of an entry in a discovery folder."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FILESYSTEM, BLOCK = "Filesystem", "Block"
WEAK = "weak:"  # starts an identity that another disk could come to have


@dataclass(frozen=True, slots=True)
class Hardware:
    kind: str = ""  # nvme, scsi, virtio, loop, md, dm, ..., or the type of a filesystem with no device
    model: str = ""
    vendor: str = ""
    serial: str = ""
    rotational: bool | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    used_bytes: int
    free_bytes: int
    used_inodes: int
    free_inodes: int


@dataclass(frozen=True, slots=True)
class Disk:
    identity: str
    kind: str  # FILESYSTEM for a mount, BLOCK for a device
    size: int
    device: int = 0  # the device's number, or that of the one under the mount
    below: frozenset[int] = frozenset()  # the devices that this one is a part of, or is made from
    filesystem: str = ""  # for a mount: the identity of the whole filesystem
    root: str = ""  # for a mount: the folder of it that is mounted
    hardware: Hardware = Hardware()
    read_only: bool = False
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Skip:
    """Why an entry is not published. `reason` is a metric label."""

    reason: str
    detail: str


@dataclass(frozen=True, slots=True)
class Entry:
    storage_class: str
    name: str
    host_path: str  # as the kubelet sees it, and the PV has it
    path: str  # as this process sees it
    disk: Disk | None = None
    skip: Skip | None = None
    fault: str = ""  # the health annotation, if it is read-only, fails or hangs
    pending: bool = False  # it is slow to answer, and nothing should be concluded yet


class NotAVolume(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.skip = Skip(reason, detail)
