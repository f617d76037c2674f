"""A volume, which is what one claim gets, and the entry in a discovery folder that leads to it."""

from dataclasses import dataclass, field

from agent.model.drive import Drive, Withheld
from agent.model.group import Prepared
from agent.model.reasons import Skip, SkipReason
from agent.model.top_folder import TopFolder
from common.contract.conditions import Condition

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FILESYSTEM, BLOCK = "Filesystem", "Block"
WEAK = "weak:"  # starts an identity that another volume could come to have
Marks = tuple[str, ...]  # see marks.py


def capacity(size: int) -> int:
    """The size as a PV shows it."""
    unit = GIB if size >= 10 * GIB else MIB if size >= 10 * MIB else 1
    return size // unit * unit


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    used_bytes: int
    free_bytes: int
    used_inodes: int
    free_inodes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Volume:
    """A block device or a mounted folder."""

    identity: str  # its name in the ledger and on its PV. The scan suggests one, and its marks may show a known one
    marks: Marks
    kind: str  # FILESYSTEM for a mount, BLOCK for a device
    size: int
    drive: Drive = field(default_factory=Drive)
    device: int = 0  # the device's number, or that of the one under the mount
    below: frozenset[int] = frozenset()  # the devices that this one is a part of, or is made from
    # The marks of those devices. For a mount, its own device comes first, and the folders around its own come last.
    lies_on: tuple[Marks, ...] = ()
    filesystem: str = ""  # for a mount: the identity of the whole filesystem
    root: str = ""  # for a mount: the folder of that filesystem that is mounted
    read_only: bool = False
    aborted: bool = False  # for a mount: the kernel says that it is read-only because its filesystem gave up
    usage: Usage | None = None
    top_folder: TopFolder | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A name in a discovery folder. It may lead to another volume tomorrow, or to none."""

    storage_class: str
    source: int = 0  # which of the class's folders it is in
    name: str
    host_path: str  # as the kubelet sees it, and as the PV has it
    path: str  # as this process sees it
    volume: Volume | None = None
    skip: Skip | None = None  # why it cannot be published
    fault: Condition | None = None  # set if the volume is read-only, fails its reads or hangs
    unreadable: bool = False  # the fault is that the device itself fails its reads or hangs
    withheld: Withheld | None = None  # set if a drive that it lies on is out of service or failing
    drive_warning: Condition | None = None  # set if such a drive expects to fail, though it still works
    prepared: Prepared | None = None
    pending: bool = False  # it is slow to answer, so nothing should be concluded yet
    looks_blank: bool | None = None  # of a bound volume, when it was last looked at
    stranded_files: bool = False  # the mount point's own folder has files, which are not on the volume


class NotAVolume(Exception):
    def __init__(self, reason: SkipReason, problem: str, remedy: str = "") -> None:
        self.skip = Skip(reason, problem, remedy)
        super().__init__(self.skip.detail)
