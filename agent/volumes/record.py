"""The ledger's record of a volume, with its lifecycle, and of a PV. They are a part of the ledger's stored format."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Discriminator

from agent.model.volume import Marks, Sample, TopFolder
from agent.model.wipe import KEY_DESTROYED, LEVELS_THAT_LEAVE_ZEROES
from common.contract.volume import ClaimRef
from common.runtime.frozen import frozen, shared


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


class Contents(StrEnum):
    """What a volume holds. Each state of its lifecycle stores this, and drives and pools go by it."""

    NOTHING = "nothing"  # it may have a cleaner's leavings, or data that its class does not mind
    CLAIMS = "claims"  # a claim's data
    KEPT = "kept"  # data that an operator has retained or handed on
    UNKNOWN = "unknown"  # data of no known claim


class Origin(StrEnum):
    """How a volume last passed the checks for an offer.

    WIPED also means that no other PV can know of it, so that its next wipe needs no search for one. A reboot or an
    absence turns WIPED into BLANK, even while the volume is in use.
    """

    UNKNOWN = "unknown"  # it has not been cleared, or has been held or away since
    BLANK = "blank"
    WIPED = "wiped"  # from its making on demand or the start of its wipe, while it stays at its path in this boot
    ACCEPTED = "accepted"  # unread or unknown data, which its class or an operator allows, or an adopted PV offered


@frozen(kw_only=True)
class Clean:
    """No PVC could bind it since it was found, wiped or withdrawn. Its `origin` says whether it may be offered."""

    name: Literal[Lifecycle.CLEAN] = Lifecycle.CLEAN
    holds: Literal[Contents.NOTHING, Contents.KEPT] = Contents.NOTHING
    last_wipe: str = ""  # the level and time, for the next PV's annotation
    retain: bool = False  # an operator gave its last PV the policy Retain, which the next one keeps


@frozen(kw_only=True)
class Offered:
    """It has been on offer. No PVC was seen to bind it, but one may have done so unseen."""

    name: Literal[Lifecycle.OFFERED] = Lifecycle.OFFERED
    holds: Literal[Contents.NOTHING, Contents.KEPT] = Contents.NOTHING
    last_wipe: str = ""
    retain: bool = False


@frozen(kw_only=True)
class Used:
    """It has, or may have, someone's data. A held volume is in this state."""

    name: Literal[Lifecycle.USED] = Lifecycle.USED
    holds: Literal[Contents.CLAIMS, Contents.KEPT, Contents.UNKNOWN] = Contents.UNKNOWN
    claim: ClaimRef | None = None  # the claimRef that its PV last had, or is to be given
    retained: bool = False  # that PV had the policy Retain, which no other PV of the volume can lift


@frozen(kw_only=True)
class WipeDue:
    """Its PV was seen deleted with the policy Delete, so it is to be wiped if its claim is gone too."""

    name: Literal[Lifecycle.WIPE_DUE] = Lifecycle.WIPE_DUE
    holds: Literal[Contents.CLAIMS] = Contents.CLAIMS
    claim: ClaimRef


@frozen(kw_only=True)
class Wiping:
    """The wipe for this claim's release may have begun."""

    name: Literal[Lifecycle.WIPING] = Lifecycle.WIPING
    holds: Literal[Contents.CLAIMS] = Contents.CLAIMS
    claim: ClaimRef
    pv_deleted: bool = False  # its PV was seen deleted with the policy Delete, so the wipe goes on without one


@frozen(kw_only=True)
class Wiped:
    """The wipe is finished and verified, and the released PV has yet to go."""

    name: Literal[Lifecycle.WIPED] = Lifecycle.WIPED
    holds: Literal[Contents.NOTHING] = Contents.NOTHING
    claim: ClaimRef
    last_wipe: str


LifecycleState = Clean | Offered | Used | WipeDue | Wiping | Wiped


@frozen(kw_only=True)
class Window:
    """How long a released volume's wipe still has to wait; see undo_window.py. The default is one that has closed."""

    left: float = 0  # in seconds, at the moment that the next two fields name
    boot_id: str = ""
    uptime: float = 0
    due: str = ""  # the time of day that the PV shows


@frozen(kw_only=True)
class Record:
    """What the ledger knows of one volume."""

    state: Annotated[LifecycleState, Discriminator("name")]
    claims: tuple[ClaimRef, ...] = ()  # every claim that was seen to have it since its last finished wipe
    path: str = ""  # the host path where it last had a PV
    pv_name: str = ""
    pv_uid: str = ""  # empty until the PV of that name has been seen
    marks: Marks = ()  # the latest mark of each kind that it has ever shown
    size: int = 0
    had_signature: bool = False  # it has data that a check of its ends finds, so a blank device cannot be it
    top_folder: TopFolder | None = None  # of a filesystem, as it was when first seen blank
    origin: Origin = Origin.UNKNOWN
    # Taken when a free volume passed its checks. A used volume has one only while it is an unwritten replacement.
    sample: Sample | None = None
    lies_on: tuple[Marks, ...] = ()  # the devices and folders that it is a part of
    window: Window | None = None  # for the release of its last claim

    @property
    def claim(self) -> ClaimRef | None:
        """The last claimRef, unless the volume has been offered or cleared since."""
        return None if isinstance(self.state, Clean | Offered) else self.state.claim

    @property
    def holds(self) -> Contents:
        return self.state.holds

    @property
    def is_used(self) -> bool:
        """Whether it has had a claim or a hold since it was last free or wiped."""
        return isinstance(self.state, Used | WipeDue | Wiping)

    @property
    def is_idle(self) -> bool:
        """Whether it holds nothing, and no PVC could have bound it since that was found."""
        return isinstance(self.state, Clean) and self.holds is Contents.NOTHING

    @property
    def may_have_data(self) -> bool:
        """Whether it holds something, or a PVC may have had it unseen: under its PV, or before its pool was found."""
        was_within_reach = isinstance(self.state, Offered) and bool(self.pv_uid or not self.path)
        return self.holds is not Contents.NOTHING or was_within_reach

    @property
    def is_unwritten_replacement(self) -> bool:
        """It came blank under a bound PV, and nothing has been seen to write to it."""
        return isinstance(self.state, Used) and self.sample is not None

    @property
    def last_wipe(self) -> str:
        return self.state.last_wipe if isinstance(self.state, Clean | Offered | Wiped) else ""

    @property
    def is_wiped_for_good(self) -> bool:
        """Whether its last wipe covered all of it, so that a pool need not zero it again."""
        return self.last_wipe.startswith((*LEVELS_THAT_LEAVE_ZEROES, KEY_DESTROYED))

    @property
    def retain(self) -> bool:
        return isinstance(self.state, Clean | Offered) and self.state.retain

    @property
    def retained(self) -> bool:
        return isinstance(self.state, Used) and self.state.retained

    def become(self, state: LifecycleState) -> Self:
        """The only way from one state of the lifecycle to another. Data that an operator keeps stays kept."""
        if state.name != self.state.name and state.name not in TRANSITIONS[self.state.name]:
            raise ValueError(f"a volume cannot go from {self.state.name} to {state.name}")
        if isinstance(state, Used):
            state = replace(state, holds=self._contents_when(state))
        elif isinstance(state, Clean | Offered) and isinstance(self.state, Clean | Offered):
            state = replace(state, holds=self.state.holds)
        taken = not self.is_used and isinstance(state, Used)
        after = replace(self, state=shared(state), sample=None if taken else self.sample)
        # Retain ends an open window. A closed one stays closed, because the wipe may have begun.
        if self.window and (after.claim != self.claim or (after.retained and self.window.left)):
            return replace(after, window=None)
        return after

    def with_claim(self, claim: ClaimRef) -> Self:
        return self if claim in self.claims else replace(self, claims=(*self.claims, claim)).become(self.state)

    def handed_on(self) -> Self:
        """An operator has let the next PVC have its data."""
        assert isinstance(self.state, Clean | Offered | Used)
        return replace(self, state=replace(self.state, holds=Contents.KEPT), origin=Origin.ACCEPTED, sample=None)

    def found_blank(self) -> Self:
        state = replace(self.state, holds=Contents.NOTHING) if isinstance(self.state, Clean | Offered) else self.state
        origin = Origin.WIPED if self.origin is Origin.WIPED else Origin.BLANK
        return replace(self, state=shared(state), origin=origin, sample=shared(Sample()))

    def _contents_when(self, state: Used) -> Literal[Contents.CLAIMS, Contents.KEPT, Contents.UNKNOWN]:
        if self.claims:
            return Contents.KEPT if state.retained else Contents.CLAIMS
        return Contents.KEPT if self.holds is Contents.KEPT else Contents.UNKNOWN


@frozen(kw_only=True)
class PvRecord:
    """What the ledger has accepted or decided for one PV. Where the PV differs from this, the PV is to be changed."""

    name: str = ""
    identity: str = ""  # of the volume that it stands for. One of upstream's has none until that volume is seen
    claim: ClaimRef | None = None
    policy: str = ""  # empty only in a migrated record, which takes its claim and policy from the PV
    stamp: str = ""  # the annotation `last-claim`, which has the PV's token
    # The stamp that the PV has until it is given this one. None once it was seen with this stamp, claim and policy.
    previous_stamp: str | None = None
    spent: bool = False  # the token is due to be replaced, as when it was seen beside another claim or policy
    version: int = 0  # the PV's resource version when this record last changed
    held: str = ""  # why the agent holds it
    replaced: str = ""  # why its claim's earlier data is gone
    original: str = ""  # the identity of the volume that had that data
