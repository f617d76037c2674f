"""A volume, which is what one claim gets, and the entry in a discovery folder that leads to it."""

from dataclasses import field
from enum import StrEnum
from typing import Self

from agent.drives.record import Drive, Withheld
from agent.pools.record import Order, Prepared, Slice
from common.contract.conditions import Condition
from common.runtime.frozen import frozen

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FILESYSTEM, BLOCK = "Filesystem", "Block"
WEAK = "weak:"  # starts an identity that another volume could come to have
Marks = tuple[str, ...]  # see marks.py


class SkipReason(StrEnum):
    """The values are public: they are the `reason` label of the metric `skipped_entries`."""

    BAD_NAME = "bad-name"
    CLASS_FOLDER = "class-folder"
    CONFIG_REJECTED = "config-rejected"
    CORDONED = "cordoned"
    DANGLING_LINK = "dangling-link"
    FOREIGN_PV = "foreign-pv"
    MOVED = "moved"
    NO_ACCESS = "no-access"
    NO_HOSTNAME = "no-hostname"
    NO_MEDIUM = "no-medium"
    NO_RECOVERY_KEY = "no-recovery-key"
    NO_STORAGE_CLASS = "no-storage-class"
    NOT_A_DISK = "not-a-disk"
    NOT_ENCRYPTED = "not-encrypted"
    NOT_MOUNTED = "not-mounted"
    OVERLAP = "overlap"
    PATTERN = "pattern"
    PREPARING = "preparing"
    READING = "reading"
    REBUILDING = "rebuilding"
    SHARED = "shared"
    TOO_SMALL = "too-small"
    UNCLAIMED = "unclaimed"
    UNHEALTHY = "unhealthy"
    UNREADABLE = "unreadable"
    WRONG_MODE = "wrong-mode"


@frozen
class Skip:
    """Why an entry is not published. Programs look at `reason`, and the rest is only ever shown."""

    reason: SkipReason
    problem: str
    remedy: str = ""

    @property
    def detail(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem


@frozen(kw_only=True)
class TopFolder:
    """The attributes of a filesystem volume's root directory, which a wipe restores. The defaults are mkfs's."""

    owner: int = 0
    group: int = 0
    mode: int = 0o755
    access_acl: str = ""  # in hex, as the kernel stores it
    default_acl: str = ""
    flags: int = 0  # those of chattr
    project: str = ""  # the project ID and the extent hints, in hex. If they are not known, they are left alone
    lost_found: bool = False


@frozen(kw_only=True)
class Sample:
    """A cheap fingerprint of a volume's contents. The ledger stores it, so that a later write can be noticed.

    The default value stands for a blank filesystem, or a device that reads as zero.
    """

    digest: str = ""  # of a device's ends and some pages between, or the time at which a top folder last changed
    counter: str = ""  # names the kernel's count of writes to a device, which begins anew at each boot and attach
    sectors_written: int = 0

    def counts_with(self, other: Self) -> bool:
        """Whether both samples read the same write counter, which means that the device stayed attached in between."""
        return self.counter == other.counter != ""

    def shows_write_since(self, earlier: Self) -> bool:
        """The counter catches writes outside the sampled pages. Some kernels have none, so the digest counts too."""
        counted = self.counts_with(earlier) and self.sectors_written > earlier.sectors_written
        return counted or self.digest not in ("", earlier.digest)


def capacity(size: int) -> int:
    """The size as a PV shows it."""
    unit = GIB if size >= 10 * GIB else MIB if size >= 10 * MIB else 1
    return size // unit * unit


@frozen(kw_only=True)
class Usage:
    used_bytes: int
    free_bytes: int
    used_inodes: int
    free_inodes: int


@frozen(kw_only=True)
class Volume:
    """A block device or a mounted folder."""

    identity: str  # its name in the ledger and on its PV. pairing.py swaps in the known name if the marks agree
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


@frozen(kw_only=True)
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

    @property
    def slice(self) -> Slice | None:
        """If the agent built its volume in a pool."""
        return self.prepared.slice if self.prepared else None

    @property
    def order(self) -> Order | None:
        """The claim that its volume was made for, if it was made on demand."""
        return self.slice.order if self.slice else None


class NotAVolume(Exception):
    def __init__(self, reason: SkipReason, problem: str, remedy: str = "") -> None:
        self.skip = Skip(reason, problem, remedy)
        super().__init__(self.skip.detail)


@frozen
class Link:
    """A symlink that the agent keeps in a discovery folder."""

    identity: str
    path: str  # as this process sees it
    target: str  # empty while the drive is away, since its kernel name may be another's by now
    via: str = ""  # a link under /dev that this one goes through, so that it leads nowhere after a reboot
