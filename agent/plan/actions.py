"""What a plan can ask for. The agent saves a step's record before it takes the step's action."""

from dataclasses import dataclass

from agent.model.lifecycle import Record
from agent.model.reasons import Reason, SkipReason
from agent.plan.facts import Fact, VolumeFacts
from agent.plan.situations import ChangedWhileAway, Situation
from common.contract.volume import ClaimRef


@dataclass(frozen=True, slots=True)
class Fetch:
    """Fetch one more fact, and classify this volume again."""

    fact: Fact


@dataclass(frozen=True, slots=True)
class Idle:
    """Change nothing, not even an annotation."""


@dataclass(frozen=True, slots=True)
class SkipEntry:
    """Publish nothing, and say why."""

    reason: SkipReason


@dataclass(frozen=True, slots=True)
class Keep:
    """The PV stays, with its labels and annotations brought up to date."""

    waiting_for: Reason | None = None
    identify: bool = False  # from now on the PV stands for the volume that is at its path


@dataclass(frozen=True, slots=True)
class Publish:
    """Create a PV. One with a claimRef is not on offer: it is held, due for a wipe, or the first of two steps."""

    name: str
    claim: ClaimRef | None = None
    held: Reason | None = None


@dataclass(frozen=True, slots=True)
class Offer:
    """The second step of publishing: remove the claimRef."""

    unknown_data: bool


@dataclass(frozen=True, slots=True)
class Hold:
    """Give the PV this claimRef and the policy Retain."""

    reason: Reason
    claim: ClaimRef
    identify: bool = True


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Delete the PV, if it is still exactly as it was seen."""

    reason: Reason
    routine: bool = False  # nothing is wrong with the volume, so no claim has to be kept from it


@dataclass(frozen=True, slots=True)
class Wipe:
    """Start the wipe that the step's record names, or let it go on."""


Action = Fetch | Idle | SkipEntry | Keep | Publish | Offer | Hold | Withdraw | Wipe


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    facts: VolumeFacts
    situation: Situation
    action: Action
    record: Record | None = None  # the volume's new record, if it changes

    @property
    def recorded_identity(self) -> str:
        """That of the volume that `record` is for. In all situations but one, this is the volume at the path."""
        if isinstance(self.situation, ChangedWhileAway) and self.facts.pv:
            return self.facts.snapshot.identity_of(self.facts.pv)
        return self.facts.volume.identity if self.facts.volume else ""
