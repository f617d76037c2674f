"""What to do about one PV. Pure."""

from dataclasses import dataclass
from enum import Enum, auto

from cleanup_controller.records import Claim, Volume
from common.contract import names

APPROVED = "approved"
PAUSED, RETAINED, WAITING = "Paused", "Retained", "Waiting"


class Action(Enum):
    LEAVE = auto()
    DELETE_CLAIM = auto()
    DELETE_VOLUME = auto()


@dataclass(frozen=True, slots=True)
class Facts:
    volume: Volume
    claim: Claim | None = None  # whichever claim has the name that the PV refers to
    node: str = ""  # for messages
    gone: bool = False
    no_agent: bool = False
    braked: bool = False
    machine: str = ""  # an object that still names the Node
    blind: str = ""  # why it is not known whether there is one
    overdue: float = -1.0  # seconds since the delay ended
    deadline: str = ""  # that moment, for people

    @property
    def bound_claim(self) -> Claim | None:
        """The claim, if it and the PV refer to each other. One that was re-created under its name does not."""
        claim = self.claim
        return claim if claim and claim.uid == self.volume.claim_uid and claim.volume == self.volume.name else None

    @property
    def opt_out(self) -> str:
        """A misspelt "never" must not cost a claim, so any value but "approved" opts out."""
        claim = self.bound_claim
        for holder, value in (("PV", self.volume.cleanup), ("claim", claim.cleanup if claim else "")):
            if value not in ("", APPROVED):
                return f"the {holder} has the annotation {names.CLEANUP}={value[:40]}"
        return ""


@dataclass(frozen=True, slots=True)
class Step:
    action: Action = Action.LEAVE
    word: str = ""
    detail: str = ""
    passing: bool = False  # Kubernetes usually ends this wait in a moment, so it is not worth a write at once
    claim_given_up: bool = False  # every check has passed, and the claim is gone or going

    @property
    def status(self) -> str:
        return f"{self.word}: {self.detail}" if self.word else ""


def plan(facts: Facts) -> Step:
    volume, claim = facts.volume, facts.bound_claim
    gone = f"Node {facts.node} is gone"
    if not facts.gone:
        if facts.no_agent and volume.released:
            return _leave(
                "Unattended",
                f"{gone}, so no agent will wipe this shared disk; bring the Node back, or wipe the disk yourself "
                f"and then run: kubectl delete pv {volume.name}",
            )
        return Step()
    if facts.opt_out:
        return _leave("OptedOut", f"{gone}, but {facts.opt_out}; remove it to have this cleaned up")
    if claim and not claim.deleting and facts.braked and volume.cleanup != APPROVED:
        return _leave(
            PAUSED,
            f"{gone}, and too many went at once; if its data is lost for good, run: "
            f"kubectl annotate pv {volume.name} {names.CLEANUP}={APPROVED}",
        )
    retained = volume.policy != "Delete" and (volume.released or (bool(volume.claim) and not volume.claim_uid))
    kept = f"{gone}, but the reclaim policy is {volume.policy}; to remove it, run: kubectl delete pv {volume.name}"
    if retained and not claim and volume.status.startswith(RETAINED):
        return _leave(RETAINED, kept)  # an earlier leader has seen it through
    if facts.machine:
        return _leave("Machine", f"{gone}, but {facts.machine} still names it; cleanup goes on once that is deleted")
    if facts.overdue < 0:
        return _leave(WAITING, f"{gone}; cleanup starts at {facts.deadline} unless it returns")
    if facts.blind:
        return _leave(WAITING, f"{gone}, but its machine may not be: {facts.blind}")

    if claim and not claim.deleting:
        return Step(Action.DELETE_CLAIM)
    if claim:
        where = volume.claim_subject
        look = f"kubectl describe pvc -n {where.namespace} {where.name}"
        detail = f"claim {volume.claim} is deleted, but a pod or a finalizer keeps it; see: {look}"
        return Step(word=WAITING, detail=detail, passing=True, claim_given_up=True)
    if retained:
        return Step(word=RETAINED, detail=kept, claim_given_up=volume.released)
    if volume.deleting:
        detail = f"the PV is deleted, but a finalizer keeps it; see: kubectl describe pv {volume.name}"
        return Step(word=WAITING, detail=detail, passing=True, claim_given_up=volume.released)
    if volume.released or (volume.phase == "Available" and not volume.claim_uid):
        return Step(Action.DELETE_VOLUME, claim_given_up=volume.released)
    detail = f"{gone}, but the PV is {volume.phase} with no claim bound to it; check that kube-controller-manager runs"
    return Step(word=WAITING, detail=detail, passing=True)


def _leave(word: str, detail: str) -> Step:
    return Step(Action.LEAVE, word, detail)
