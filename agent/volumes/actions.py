"""What a plan can ask for. The agent saves a step's record before it takes the step's action."""

from agent.model.volume import SkipReason
from agent.volumes.facts import Fact, VolumeFacts
from agent.volumes.record import PvRecord, Record
from agent.volumes.situations import Reason, Situation
from common.contract.volume import ClaimRef
from common.runtime.frozen import frozen


@frozen
class Fetch:
    """Fetch one more fact, and classify this volume again."""

    fact: Fact


@frozen
class Idle:
    """Change nothing, not even an annotation."""


@frozen
class SkipEntry:
    """Publish nothing, and say why."""

    reason: SkipReason


@frozen
class Keep:
    """The PV stays, with its labels and annotations brought up to date."""

    waiting_for: Reason | None = None


@frozen
class Publish:
    """Create a PV.

    It gets a claimRef if the volume is held, is due for a wipe, or must be checked before an `Offer`.
    """

    name: str
    claim: ClaimRef | None = None
    held: Reason | None = None


@frozen
class Offer:
    """The second step of publishing: remove the claimRef, or name the one claim that the volume was made for."""

    unknown_data: bool
    claim: ClaimRef | None = None


@frozen
class Hold:
    """Give the PV the claimRef in its record, and the policy Retain."""

    reason: Reason


@frozen
class ReleaseForWipe:
    """Give a free PV this claimRef and the policy Delete. Kubernetes then marks it Released, which leads to a wipe."""

    claim: ClaimRef


@frozen
class Withdraw:
    """Delete the PV, if it is still exactly as it was seen."""

    reason: Reason
    routine: bool = False  # nothing is wrong with the volume, so no claim has to be kept from it


@frozen
class Wipe:
    """Start the wipe that the step's record names, or let it go on."""


Action = Fetch | Idle | SkipEntry | Keep | Publish | Offer | Hold | ReleaseForWipe | Withdraw | Wipe


@frozen(kw_only=True)
class Step:
    facts: VolumeFacts
    situation: Situation
    action: Action
    record: Record | None = None  # the volume's new record, if it changes
    pv_record: PvRecord | None = None  # the PV's new record, if it changes

    @property
    def recorded_identity(self) -> str:
        """The identity of the volume that `record` belongs to."""
        if self.pv_record:
            return self.pv_record.identity
        return self.facts.volume.identity if self.facts.volume else ""

    @property
    def wanted(self) -> PvRecord:
        """What the PV is to be like after this step."""
        record = self.pv_record or self.facts.pv_record
        assert record
        return record
