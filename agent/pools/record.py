"""A group: one LVM volume group that the agent has built on one or more drives, and the slices that it is cut into.

`Group` and what it holds are a part of the ledger's stored format.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Self

from common.contract import names

GROUP_PREFIX = "localpv-"
MAPPING_PREFIX = "localpv--"  # the device mapper doubles each dash of a volume group's name
MAPPER = "/dev/mapper"


class Stage(StrEnum):
    """Each is saved before the work that it names begins."""

    BUILDING = "building"  # none of its volumes has been on offer
    READY = "ready"
    REMOVING = "removing"  # its volumes are given up, and closed


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What a class's `prepare` asked for."""

    stripe: bool = False
    slices: int = 1  # if there is no slice size
    slice_size: int = 0
    encrypt: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    label: str  # the UUID in the LVM label that the agent writes on the drive
    size: int  # in whole MiB
    marks: tuple[str, ...] = ()  # none if the drive has been away ever since the group was adopted


@dataclass(frozen=True, slots=True, kw_only=True)
class Slice:
    """One volume of a group: a logical volume, and on top of that a LUKS mapping if it is encrypted."""

    group: str
    number: int
    link: str  # its name in the discovery folder
    size: int  # what its tenant gets
    encrypted: bool
    logical_uuid: str  # the device mapper's UUID for the logical volume

    @property
    def logical_name(self) -> str:
        """Like `name`, this is the device mapper's."""
        return f"{self.group.replace('-', '--')}-slice{self.number}"

    @property
    def name(self) -> str:
        return f"{self.logical_name}-crypt" if self.encrypted else self.logical_name

    @property
    def luks_uuid(self) -> uuid.UUID:
        """Every header that the volume ever gets has this one, so its identity outlasts its keys."""
        return uuid.UUID(names.digest(self.group, str(self.number)))

    @property
    def uuid(self) -> str:
        return f"CRYPT-LUKS2-{self.luks_uuid.hex}-{self.name}" if self.encrypted else self.logical_uuid

    @property
    def identity(self) -> str:
        return f"dm:{self.uuid}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    name: str
    stage: Stage
    host_dir: str
    stem: str  # the links to its volumes are first named <stem>-<number>
    layout: Layout
    members: tuple[Member, ...]
    slice_size: int  # of the volumes that it is built with
    slices: tuple[Slice, ...] = ()  # none until it is built
    unwiped: bool = False  # it is being removed with its tenants' data on it, since it has lost a drive for good

    def with_equal_slices(self, logical_uuids: Iterable[str]) -> Self:
        """The group as it is built, or as its drives describe it."""
        alike = partial(Slice, group=self.name, size=self.slice_size, encrypted=self.layout.encrypt)
        slices = (alike(number=n, link=f"{self.stem}-{n}", logical_uuid=each) for n, each in enumerate(logical_uuids))
        return replace(self, slices=tuple(slices))

    def link_name(self, number: int) -> str:
        return self.slices[number].link if self.slices else f"{self.stem}-{number}"

    def host_path(self, number: int) -> str:
        return f"{self.host_dir}/{self.link_name(number)}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """What `prepare` has to do with an entry."""

    slice: Slice | None = None  # if the agent built the volume
    key_problem: str = ""  # why an encrypted one could not be opened after a reboot
    recovery_problem: str = ""  # why an encrypted one lacks the recovery key that its class asks for
    rebuilt_with: tuple[str, ...] = ()  # if its layout is out of date: the host paths of all the volumes on its drives
    too_weak: bool = False  # its class is encrypted, and it is not


def stem_for(storage_class: str, number: int) -> str:
    return f"{names.shorten(storage_class, 63)}-{number}"
