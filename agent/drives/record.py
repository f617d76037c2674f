"""A drive, which is the hardware that a volume is on: its record in the ledger, its health log and its erase."""

from collections.abc import Mapping
from dataclasses import field
from enum import Enum, auto

from common.contract.conditions import Condition
from common.contract.drive import DriveHealth, DriveSpec, Erasure
from common.contract.volume import ClaimRef
from common.runtime.frozen import frozen

WHOLE = 0  # a part of a drive goes by its first sector, and no partition starts here
WORN_AT = 80  # per cent of a drive's rated endurance


@frozen(kw_only=True)
class Drive:
    kind: str = ""  # nvme, scsi, virtio, loop, md, dm and so on, or the type of a filesystem that has no device
    model: str = ""
    vendor: str = ""
    serial: str = ""
    rotational: bool | None = None

    @property
    def is_hard_disk(self) -> bool:
        """Virtual drives of other kinds often claim to rotate, but are quick to read and never spin down."""
        return self.kind == "scsi" and bool(self.rotational)


@frozen(kw_only=True)
class AttachedDrive:
    """A drive that the node has now. A filesystem with no device stands in for one, so that it can be cordoned."""

    drive: Drive
    marks: tuple[str, ...]
    size: int
    number: int = 0  # the device's, if it has one
    node: str = ""  # under /dev
    partitions: frozenset[int] = frozenset()  # their first sectors
    ambiguous: bool = False  # another drive has one of its marks
    listed_if_unused: bool = False  # it is not, say, a loop device of the kubelet's


@frozen
class Placement:
    """A part of a drive that a device lies on."""

    drive: int  # the drive's device number
    start: int
    alone: bool  # the device has all of that part, and does not share it, as logical volumes do


class Withheld(Enum):
    """Why the volumes of a drive are not offered."""

    CORDONED = auto()
    RETIRING = auto()
    FAILING = auto()


@frozen(kw_only=True)
class DriveRecord:
    """What the ledger knows of a drive that was served or cordoned. This is a part of its stored format."""

    marks: tuple[str, ...] = ()
    drive: Drive = field(default_factory=Drive)
    node: str = ""  # its path under /dev, and not the Kubernetes Node
    size: int = 0
    # The identity of each volume that was served on it, with the parts of the drive that held nothing but that volume.
    volumes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    boot_id: str = ""  # of a drive that is known only by its slot: when one of those volumes was last seen on it
    spec: DriveSpec = field(default_factory=DriveSpec)
    uid: str = ""  # of its LocalDrive
    generation: int = 0  # of that object, when it was last looked at
    # A request to erase or forget counts only if it quotes this. It is random, and new each time that the drive goes
    # into service. It has nothing to do with a PV's token.
    token: str = ""
    erasing_whole: bool = False  # an erase of all of it may have begun, and taken its partition table
    erasure: Erasure | None = None
    health: Condition = field(default_factory=Condition)
    media_errors: int | None = None  # how many it had when it went into service

    @property
    def out_of_service(self) -> bool:
        return self.spec.out_of_service

    @property
    def is_unfit(self) -> bool:
        """Whether nothing on it may be offered or built."""
        return self.out_of_service or self.health.code == DriveHealth.FAILING

    @property
    def erase_requested(self) -> bool:
        """An operator has asked for an erase since the drive last went into service, and it is not done yet."""
        return self.spec.retire and self.spec.erase == self.token != "" and self.erasure is None


@frozen(kw_only=True)
class HealthLog:
    """What a drive says of itself. A figure that it does not tell is None."""

    warnings: tuple[str, ...] = ()  # its own reasons to expect a failure
    unanswered: str = ""  # set if asking for the log timed out
    hot: bool = False  # its temperature is outside its limits, which passes and destroys nothing
    temperature: int | None = None  # in degrees Celsius
    spare: int | None = None  # in per cent, as is the next
    endurance_used: int | None = None
    media_errors: int | None = None


@frozen(kw_only=True)
class EraseRequest:
    name: str  # the LocalDrive's
    token: str
    device: str  # its node under /dev
    marks: tuple[str, ...]
    size: int
    whole: bool
    partitions: frozenset[int]  # the first sectors of those that are the agent's own
    marks_on_it: tuple[str, ...]  # its own, and those of its volumes and of the devices that lie on it
    paths: frozenset[str]  # the host paths that lead to it
    claims: frozenset[ClaimRef]  # those that had one of its volumes since that was last wiped


@frozen(kw_only=True)
class EraseProgress:
    share_done: float | None = None  # None until the checks have passed
    problem: str = ""  # why the last try was refused, or failed
    failures: int = 0
