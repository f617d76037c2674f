"""Everything that the plan for a node's groups is made from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from agent.config.model import ClassSettings, Config, sources
from agent.model.group import Group, Member
from agent.model.lifecycle import History
from agent.model.volume import Marks, Volume
from common.contract.volume import PersistentVolume


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    node: str
    number: int
    marks: Marks
    size: int


class Presence(Enum):
    """What has become of a member."""

    LABELLED = auto()  # one device has its label
    TORN = auto()  # its drive has only the start of a label
    BLANK = auto()
    OVERWRITTEN = auto()
    CLONED = auto()  # several devices have its label, and its marks do not tell which is meant
    UNREADABLE = auto()
    SLOW = auto()
    ABSENT = auto()


@dataclass(frozen=True, slots=True)
class MemberFacts:
    member: Member
    presence: Presence
    device: Device | None = None


class SliceState(Enum):
    INACTIVE = auto()  # or active on a drive that was pulled
    CLOSED = auto()  # only its logical volume is active
    OPEN = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupFacts:
    group: Group
    members: Sequence[MemberFacts]
    slices: Sequence[SliceState] = ()
    keyless: Collection[int] = ()  # the numbers of the closed slices that have no key file
    misleading: Collection[int] = ()  # those whose node under /dev/mapper leads elsewhere, or is missing
    logical_volumes: Mapping[int, Volume] = field(default_factory=dict)  # under the encrypted ones, if active

    @property
    def complete(self) -> bool:
        return all(each.presence is Presence.LABELLED for each in self.members)

    @property
    def active(self) -> bool:
        return bool(self.slices) and SliceState.INACTIVE not in self.slices

    @property
    def drives(self) -> dict[Member, str]:
        """The nodes of the drives that have the agent's writing on them."""
        written = (Presence.LABELLED, Presence.TORN)
        return {each.member: each.device.node for each in self.members if each.device and each.presence in written}


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """What one rule of a class with `prepare` has found."""

    storage_class: str
    settings: ClassSettings
    blank: Sequence[Device] = ()  # they have passed every check of the selector
    settling: bool = False  # more may be about to
    missing_support: str = ""  # what the node or the image lacks


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeFacts:
    config: Config
    history: History
    pvs: Sequence[PersistentVolume] = ()
    groups: Mapping[str, GroupFacts] = field(default_factory=dict)
    pools: Sequence[Pool] = ()
    unrecorded: Sequence[Group] = ()  # this agent's own, as their drives describe them, that the ledger lacks
    reading: bool = False  # a drive has yet to tell whether it is in such a group
    others_paths: Collection[str] = ()  # the entries in the classes' folders that are not links to slices


def source_of(config: Config, group: Group) -> tuple[str, int, ClassSettings] | None:
    """The class and the folder that the group's volumes are in."""
    found = (each for each in sources(config.classes) if each[2].host_dir == group.host_dir)
    return next((each for each in found if each[2].includes(group.link_name(0))), None)
