"""A volume's lifecycle, and the ledger's record of it.

These classes are the ledger's stored format. To change them, add a migration in agent/ledger/migrations.py.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field

from agent.model.drive import DriveRecord
from agent.model.group import Group
from agent.model.sample import Sample
from agent.model.top_folder import TopFolder
from agent.model.volume import Marks
from common.contract.volume import ClaimRef


class Lifecycle(StrEnum):
    CLEAN = "clean"
    OFFERED = "offered"
    USED = "used"
    WIPE_DUE = "wipe-due"
    WIPING = "wiping"
    WIPED = "wiped"


# The usual round is CLEAN, OFFERED, USED, WIPING, WIPED and CLEAN again. A volume that may have data goes back to
# OFFERED or CLEAN without a wipe only if an operator hands it on, or if it is found to be blank.
TRANSITIONS = {
    Lifecycle.CLEAN: {Lifecycle.OFFERED, Lifecycle.USED},
    Lifecycle.OFFERED: {Lifecycle.USED, Lifecycle.CLEAN},
    Lifecycle.USED: {Lifecycle.WIPING, Lifecycle.WIPE_DUE, Lifecycle.OFFERED, Lifecycle.CLEAN},
    Lifecycle.WIPE_DUE: {Lifecycle.WIPING, Lifecycle.USED, Lifecycle.OFFERED, Lifecycle.CLEAN},
    Lifecycle.WIPING: {Lifecycle.WIPED, Lifecycle.USED, Lifecycle.OFFERED, Lifecycle.CLEAN},
    Lifecycle.WIPED: {Lifecycle.CLEAN, Lifecycle.OFFERED, Lifecycle.USED},
}


class Retention(StrEnum):
    """Whether the data of a used volume is to be kept, and what can end that."""

    NONE = "none"
    # The agent has decided to hold the volume, and has not yet seen the hold on the PV. Nothing can end it.
    REQUESTED = "requested"
    # The PV was seen with the policy Retain, and with the stamp that says so. An operator can end it.
    CONFIRMED = "confirmed"


class Origin(StrEnum):
    """What a volume held when it was last cleared for offering. This stays as it is while a claim uses the volume."""

    UNKNOWN = "unknown"  # it has not been cleared, or has been held or away since
    BLANK = "blank"
    WIPED = "wiped"  # from the start of its wipe, for as long as it stays at its path and the node stays up
    ACCEPTED = "accepted"  # unread or unknown data, which its class allows or which an adopted PV was offering
    HANDED_ON = "handed-on"  # data that an operator kept


@dataclass(frozen=True, slots=True, kw_only=True)
class Clean:
    """No claim has had a chance at it since it was found, wiped or withdrawn. Its origin tells if it may be offered."""

    name: Literal[Lifecycle.CLEAN] = Lifecycle.CLEAN
    last_wipe: str = ""  # the level and time, for the next PV's annotation
    retain: bool = False  # an operator gave its last PV the policy Retain, which the next one keeps


@dataclass(frozen=True, slots=True, kw_only=True)
class Offered:
    """A claim may have had it, though none was seen."""

    name: Literal[Lifecycle.OFFERED] = Lifecycle.OFFERED
    last_wipe: str = ""
    retain: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Used:
    """It has, or may have, someone's data. A held volume is in this state."""

    name: Literal[Lifecycle.USED] = Lifecycle.USED
    claim: ClaimRef | None = None  # the claimRef that its PV last had, or is to be given
    retention: Retention = Retention.NONE


@dataclass(frozen=True, slots=True, kw_only=True)
class WipeDue:
    """Its PV was seen deleted with the policy Delete, so it is to be wiped if its claim is gone too."""

    name: Literal[Lifecycle.WIPE_DUE] = Lifecycle.WIPE_DUE
    claim: ClaimRef


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiping:
    """The wipe for this claim's release may have begun."""

    name: Literal[Lifecycle.WIPING] = Lifecycle.WIPING
    claim: ClaimRef
    pv_deleted: bool = False  # its PV was seen deleted with the policy Delete, so the wipe goes on without one


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiped:
    """The wipe is finished and verified, and the released PV has yet to go."""

    name: Literal[Lifecycle.WIPED] = Lifecycle.WIPED
    claim: ClaimRef
    last_wipe: str


LifecycleState = Clean | Offered | Used | WipeDue | Wiping | Wiped


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """What the ledger knows of one volume."""

    state: Annotated[LifecycleState, Discriminator("name")]
    claims: tuple[ClaimRef, ...] = ()  # every claim that was seen to have it since its last finished wipe
    path: str = ""  # the host path where it last had a PV
    pv_name: str = ""
    pv_uid: str = ""  # empty until the PV of that name has been seen
    version: int = 0  # the PV's resource version when this record last changed
    marks: Marks = ()  # all that it was ever known by
    size: int = 0
    had_signature: bool = False  # it was not blank when last looked at, so its ends would give it away
    top_folder: TopFolder | None = None  # of a filesystem, as it was when first seen blank
    stamp: str = ""  # what the agent last put, or is about to put, in the PV's `last-claim` annotation
    serial: int = 0  # for its next stamp, so that none repeats
    emptied: bool = False  # its claim's data is gone, by a wipe or with another disk, and the PV does not say so yet
    origin: Origin = Origin.UNKNOWN
    # How a free volume looked when it was cleared. A used one has this only while it is an unwritten replacement.
    sample: Sample | None = None
    lies_on: tuple[Marks, ...] = ()  # the devices and folders that it is a part of

    @property
    def claim(self) -> ClaimRef | None:
        """The last claimRef, unless the volume has been offered or cleared since."""
        return None if isinstance(self.state, Clean | Offered) else self.state.claim

    @property
    def has_data(self) -> bool:
        return isinstance(self.state, Used | WipeDue | Wiping)

    @property
    def is_unwritten_replacement(self) -> bool:
        """It came blank under a bound PV, and nothing has been seen to write to it."""
        return isinstance(self.state, Used) and self.sample is not None

    @property
    def last_wipe(self) -> str:
        return self.state.last_wipe if isinstance(self.state, Clean | Offered | Wiped) else ""

    @property
    def retain(self) -> bool:
        return isinstance(self.state, Clean | Offered) and self.state.retain

    @property
    def retention(self) -> Retention:
        return self.state.retention if isinstance(self.state, Used) else Retention.NONE

    def become(self, state: LifecycleState) -> Self:
        """The only way in which a record's state changes."""
        if state.name != self.state.name and state.name not in TRANSITIONS[self.state.name]:
            raise ValueError(f"a volume cannot go from {self.state.name} to {state.name}")
        taken = not self.has_data and isinstance(state, Used)
        return replace(self, state=state, sample=None if taken else self.sample)

    def with_claim(self, claim: ClaimRef) -> Self:
        return self if claim in self.claims else replace(self, claims=(*self.claims, claim))


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """All that the ledger holds."""

    volumes: Mapping[str, Record] = field(default_factory=dict)  # by identity
    pvs: Mapping[str, str] = field(default_factory=dict)  # this installation's PVs: UID to the volume's identity
    pv_names: tuple[str, ...] = ()  # all of this node's, because no watch brings one that lacks the agent's label
    links: Mapping[str, str] = field(default_factory=dict)  # those that a deviceSelector made: host path to identity
    drives: Mapping[str, DriveRecord] = field(default_factory=dict)  # by the name of its LocalDrive
    groups: Annotated[Mapping[str, Group], Field(exclude_if=operator.not_)] = field(default_factory=dict)  # by name
    node: str = ""  # the name of the Node that the drives are named for
    installation: str = ""  # what this installation goes by on the LocalDrives that it writes
    boot_id: str = ""  # the node's, at the last pass
    searched: bool = False  # the first search of all PVs for this node's is done, or was not needed
