"""Everything that the plan for a node's groups is made from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field
from enum import Enum, auto

from agent.config.model import ClassSettings, Config, sources
from agent.drives.record import DriveRecord
from agent.ledger.history import History
from agent.model.marks import agree, marks_of_drive
from agent.model.volume import Marks, Volume
from agent.pools.record import Group, Member, Slice
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Device:
    node: str
    number: int
    marks: Marks
    size: int


class Presence(Enum):
    """What has become of a member."""

    LABELLED = auto()  # one device has its label
    TORN = auto()  # its drive has only the start of a label
    BLANK = auto()  # or it reads as noise, and its class has unknownData: Wipe
    OVERWRITTEN = auto()
    CLONED = auto()  # several devices have its label, and its marks do not tell which is meant
    UNREADABLE = auto()
    SLOW = auto()
    ABSENT = auto()


@frozen
class MemberFacts:
    member: Member
    presence: Presence
    device: Device | None = None


class SliceState(Enum):
    INACTIVE = auto()  # or active on a drive that was pulled
    CLOSED = auto()  # only its logical volume is active
    OPEN = auto()


@frozen(kw_only=True)
class KeyCheck:
    """What was last found of an encrypted slice's keys. It holds while the first two fields do."""

    version: tuple[int, ...]  # of its key file
    wants_recovery: bool | None  # None if no class says
    at: float
    problem: str = ""  # why it would not open after a reboot
    recovery_problem: str = ""  # why it would not open on a node that has lost its state folder
    read_error: str = ""  # set if its drive failed to read the header, so that neither of those is known


@frozen(kw_only=True)
class GroupFacts:
    group: Group
    members: Sequence[MemberFacts]
    slices: Mapping[int, SliceState] = field(default_factory=dict)  # by number, with the spent ones
    sizes: Mapping[int, int] = field(default_factory=dict)  # of those that are open
    surveyed: bool = False  # for an on-demand pool: its record has been compared with what LVM lists
    key_checks: Mapping[int, KeyCheck] = field(default_factory=dict)  # those that still hold, by the slice's number
    misleading: Collection[int] = ()  # the slices whose node under /dev/mapper leads elsewhere, or is missing
    busy_replacements: Collection[int] = ()  # those that took a bound PV's path while blank, and that a pod has open
    logical_volumes: Mapping[int, Volume] = field(default_factory=dict)  # under the encrypted ones, if active

    @property
    def complete(self) -> bool:
        return all(each.presence is Presence.LABELLED for each in self.members)

    @property
    def active(self) -> bool:
        return bool(self.slices) and SliceState.INACTIVE not in self.slices.values()

    @property
    def drives(self) -> dict[Member, str]:
        """The nodes of the drives that have the agent's writing on them."""
        written = (Presence.LABELLED, Presence.TORN)
        return {each.member: each.device.node for each in self.members if each.device and each.presence in written}


@frozen(kw_only=True)
class Candidates:
    """The drives that one rule of a class with `prepare` has found, from which new groups are made."""

    storage_class: str
    settings: ClassSettings
    blank: Sequence[Device] = ()  # they have passed every check of the selector
    settling: bool = False  # more may be about to
    passed_over: Collection[str] = ()  # the nodes of the drives that the rule leaves out, or that are in other use
    missing_support: str = ""  # what the node or the image lacks


@frozen(kw_only=True)
class NodeFacts:
    config: Config
    history: History
    now: float = 0
    pvs: Sequence[PersistentVolume] = ()
    groups: Mapping[str, GroupFacts] = field(default_factory=dict)
    candidates: Sequence[Candidates] = ()
    survivors: Mapping[str, Sequence[Device]] = field(default_factory=dict)  # those in the ledger that are attached
    unrecorded: Sequence[Group] = ()  # this agent's own, as their drives describe them, that the ledger lacks
    matched_by_a_rule: Collection[str] = ()  # the nodes of the drives that a class would take if they were free
    reading: bool = False  # a drive has yet to tell whether it is in such a group
    others_paths: Collection[str] = ()  # the entries in the classes' folders that are not links to slices
    slice_links: Mapping[str, str] = field(default_factory=dict)  # those that are: host path to the mapping's name


@frozen
class Result:
    """What a step has done, or found."""

    group: Group | None  # None once it is gone
    key_checks: Mapping[str, KeyCheck] = field(default_factory=dict)  # by the slice's identity
    volumes: tuple[Slice, ...] = ()  # those that it made, cleared, removed or listed
    has_strangers: bool = False  # it also found a logical volume that the agent did not make


def source_of(config: Config, group: Group) -> tuple[str, int, ClassSettings] | None:
    """The class and the folder that the group's volumes are in."""
    found = (each for each in sources(config.classes) if each[2].host_dir == group.host_dir)
    return next((each for each in found if each[2].includes(f"{group.stem}-0")), None)


def wants_recovery(config: Config, group: Group) -> bool | None:
    """None if the group's class is gone or no longer prepares drives. Its key slots then stay as they are."""
    source = source_of(config, group)
    return source[2].prepare.recovery_key if source and source[2].prepare else None


def keeps_crypt_queues(config: Config, group: Group) -> bool:
    """A group whose class is gone gets the kernel's own default, which is to keep them."""
    source = source_of(config, group)
    return source is None or source[2].keeps_crypt_queues


def drive_records(node: NodeFacts, members: Sequence[Member]) -> list[DriveRecord]:
    records = node.history.drives.values()
    return [each for each in records if any(agree(each.marks, marks_of_drive(member.marks)) for member in members)]
