"""A group: one LVM volume group that the agent has built on one or more drives, and the slices that it is cut into.

`Group` and what it holds are a part of the ledger's stored format.
"""

import uuid
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property

from common.contract import names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.on_demand import MIB, Pools
from common.contract.volume import ClaimRef
from common.runtime.frozen import frozen

GROUP_PREFIX = "localpv-"
MAPPING_PREFIX = "localpv--"  # the device mapper doubles each dash of a volume group's name
MAPPER = "/dev/mapper"

EXTENT = MIB
SLICES_METADATA, ON_DEMAND_METADATA = MIB, 8 * MIB  # LVM's, at the start of each drive
# This much is left unused at the end of each drive. The host looks there for the signatures of md, DRBD and firmware
# RAID, and believes them before the LVM label. The farthest is 1.5 MiB from the end.
END_GUARD = 2 * MIB
LUKS_HEADER = MIB  # the least; that of an equal slice also takes up what a stripe's rounding adds


class Stage(StrEnum):
    """Each is saved before the work that it names begins."""

    BUILDING = "building"  # none of its volumes has been on offer
    READY = "ready"
    REMOVING = "removing"  # its volumes are given up, and closed


@frozen(kw_only=True)
class Layout:
    """What a class's `prepare` asked for."""

    stripe: bool = False
    slices: int = 1  # if there is no slice size
    slice_size: int = 0
    encrypt: bool = False
    on_demand: bool = False

    @property
    def metadata_size(self) -> int:
        """For a new group."""
        return ON_DEMAND_METADATA if self.on_demand else SLICES_METADATA


@frozen(kw_only=True)
class Member:
    label: str  # the UUID in the LVM label that the agent writes on the drive
    size: int  # in whole MiB
    marks: tuple[str, ...] = ()  # none if the drive has been away ever since the group was adopted


@frozen(kw_only=True)
class Order:
    """The claim that a volume was made for. Its logical volume has the same in a tag."""

    claim_uid: str
    mode: str
    access_mode: str


@frozen(kw_only=True)
class Slice:
    """One volume of a group: a logical volume, and on top of that a LUKS mapping if it is encrypted."""

    group: str
    number: int
    link: str  # its name in the discovery folder
    size: int  # what its tenant gets, or is about to if it is growing
    encrypted: bool
    logical_uuid: str  # the device mapper's UUID for the logical volume
    order: Order | None = None  # None for one of a group's equal slices, and for a placeholder
    is_placeholder: bool = False  # it only keeps space that has not been zeroed from being used
    was_cleared: bool = False  # it is spent and has been zeroed, so a removal that was cut short may have taken it

    @cached_property
    def logical_name(self) -> str:
        """Like `name`, this is the device mapper's."""
        return f"{self.group.replace('-', '--')}-slice{self.number}"

    @cached_property
    def name(self) -> str:
        return f"{self.logical_name}-crypt" if self.encrypted else self.logical_name

    @property
    def luks_uuid(self) -> uuid.UUID:
        """Every header that the volume ever gets has this one, so its identity outlasts its keys."""
        return uuid.UUID(names.digest(self.group, str(self.number)))

    @cached_property
    def uuid(self) -> str:
        return f"CRYPT-LUKS2-{self.luks_uuid.hex}-{self.name}" if self.encrypted else self.logical_uuid

    @cached_property
    def identity(self) -> str:
        return f"dm:{self.uuid}"


@frozen(kw_only=True)
class Group:
    name: str
    stage: Stage
    host_dir: str
    stem: str  # the links to its volumes are first named <stem>-<number>
    layout: Layout
    members: tuple[Member, ...]
    slice_size: int  # of the equal slices that it was built with, if any
    slices: tuple[Slice, ...] = ()  # none until it is built
    unwiped: bool = False  # it is being removed with its tenants' data on it, since it has lost a drive for good
    metadata_size: int = SLICES_METADATA
    # The rest is for an on-demand pool; see allocation.py.
    unmade: tuple[Slice, ...] = ()
    spent: tuple[Slice, ...] = ()
    has_unknown_bytes: bool = False  # its free space may not be zero, since someone has used LVM on it by hand

    def path_of(self, volume: Slice) -> str:
        """The host path of its link."""
        return f"{self.host_dir}/{volume.link}"

    @property
    def mapping_prefix(self) -> str:
        """The device mapper's name for each of its volumes is this and the volume's number."""
        return f"{self.name.replace('-', '--')}-slice"

    def has(self, identity: str) -> bool:
        return any(volume.identity == identity for volume in self.slices)

    @property
    def logical_volumes(self) -> tuple[Slice, ...]:
        return (*self.slices, *self.spent)

    # Space is counted in rows. A row is one extent of each member, since a stripe takes the same from each.

    @cached_property
    def rows(self) -> int:
        return max(min(member.size for member in self.members) - self.metadata_size - END_GUARD, 0) // EXTENT

    @cached_property
    def free_rows(self) -> int:
        return max(self.rows - sum(self.rows_for(each.size) for each in (*self.logical_volumes, *self.unmade)), 0)

    def rows_for(self, size: int) -> int:
        return -(-(size + LUKS_HEADER * self.layout.encrypt) // (EXTENT * len(self.members)))

    def size_of(self, rows: int) -> int:
        """What a tenant gets of a logical volume with that many rows."""
        return max(rows * EXTENT * len(self.members) - LUKS_HEADER * self.layout.encrypt, 0)


@frozen(kw_only=True)
class Prepared:
    """What `prepare` has to do with an entry."""

    slice: Slice | None = None  # if the agent built the volume
    key_problem: str = ""  # why an encrypted one could not be opened after a reboot
    recovery_problem: str = ""  # why an encrypted one lacks the recovery key that its class asks for
    rebuilt_with: tuple[str, ...] = ()  # if its layout is out of date: the host paths of all the volumes on its drives
    too_weak: bool = False  # its class is encrypted, and it is not
    on_demand: bool = False  # its pool takes its space back once it holds nothing, so it is offered to no other claim
    wanted_by: ClaimRef | None = None  # the claim that it was made for, while that waits for a PV
    growth_problem: str = ""  # why it does not grow to the size that its claim asks for


@frozen(kw_only=True)
class Demand:
    """What the cluster asks of the on-demand pools."""

    node: Node
    classes: Mapping[str, StorageClass]
    claims: Sequence[Claim] = ()  # those with this node's label
    problem: str = ""  # why the agent cannot hear of claims


@frozen(kw_only=True)
class PoolSpace:
    """How an on-demand pool stands. The sizes are in bytes."""

    name: str
    storage_class: str
    devices: tuple[int, ...]  # the numbers of its members that are attached
    size: int
    free: int  # the largest volume that it can make now
    zeroing: int
    problem: str  # why it takes no claims
    is_listed: bool  # its record has been compared with what LVM lists


@frozen(kw_only=True)
class Offer:
    """What the Node is to say of one on-demand class."""

    room: str  # the value of its label
    pools: Pools
    provisional: bool  # a pool is still being looked at, so what the Node already says is the better guess


def stem_for(storage_class: str, number: int) -> str:
    return f"{names.shorten(storage_class, 63)}-{number}"
