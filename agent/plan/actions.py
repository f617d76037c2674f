"""What a plan can ask for. The agent saves a step's record before it takes the step's action."""

from dataclasses import dataclass

from agent.host.disk import Skip
from agent.plan.records import Record
from agent.plan.slots import Slot
from agent.plan.world import Question
from common.contract.volume import ClaimRef


@dataclass(frozen=True, slots=True)
class Ask:
    """Observe one more fact, and plan again."""

    question: Question


@dataclass(frozen=True, slots=True)
class Idle:
    """Not even an annotation may change."""


@dataclass(frozen=True, slots=True)
class Keep:
    """The PV stays, with its labels and annotations brought up to date."""

    status: str = ""
    identify: bool = False  # from now on it stands for the disk that is at its path


@dataclass(frozen=True, slots=True)
class Publish:
    """Create a PV. With a claim it is reserved: held if there is a reason, otherwise gated or due for a wipe."""

    name: str
    claim: ClaimRef | None = None
    held: str = ""


@dataclass(frozen=True, slots=True)
class Open:
    """Remove the gate from a PV."""

    unknown_data: bool


@dataclass(frozen=True, slots=True)
class Hold:
    """Reserve an existing PV."""

    claim: ClaimRef
    reason: str
    identify: bool = True


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Delete the PV, if it is still exactly as it was seen."""

    reason: str
    routine: bool = False


@dataclass(frozen=True, slots=True)
class Wipe:
    """Start the wipe that the step's record names, or let it go on."""


Action = Ask | Idle | Skip | Keep | Publish | Open | Hold | Withdraw | Wipe


@dataclass(frozen=True, slots=True)
class Step:
    slot: Slot
    action: Action
    record: Record | None = None  # the new record of the slot's disk
    health: str = ""
