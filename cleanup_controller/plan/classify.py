"""Names the situation that a PV is in."""

from enum import Enum, auto

from cleanup_controller.model.facts import Approval, Facts
from common.contract.conditions import CleanupStatus


class Situation(Enum):
    NODE_PRESENT = auto()
    SHARED_DISK_UNATTENDED = auto()
    OPTED_OUT = auto()
    APPROVAL_UNCHECKED = auto()
    PAUSED = auto()
    ALREADY_RETAINED = auto()  # The PV's status shows that it has been through every check, perhaps by another leader.
    MACHINE_EXISTS = auto()
    DELAY_RUNNING = auto()
    MACHINES_UNREADABLE = auto()
    CLAIM_DUE = auto()
    CLAIM_TERMINATING = auto()
    RETAINED = auto()
    VOLUME_TERMINATING = auto()
    VOLUME_DUE = auto()
    NOT_YET_RELEASED = auto()


def classify(facts: Facts) -> Situation:
    """The first rule that applies wins, so every reason to keep a PV comes before the rules that delete."""
    if not facts.node_gone:
        unattended = facts.publisher_gone and facts.volume.released
        return Situation.SHARED_DISK_UNATTENDED if unattended else Situation.NODE_PRESENT
    return _reason_to_keep(facts) or _stage_of_cleanup(facts)


def _reason_to_keep(facts: Facts) -> Situation | None:
    volume, claim = facts.volume, facts.bound_claim
    if facts.opted_out:
        return Situation.OPTED_OUT
    if facts.approval is Approval.UNCHECKED:
        return Situation.APPROVAL_UNCHECKED
    if claim and not claim.deleting and facts.braked and facts.approval is not Approval.VALID:
        return Situation.PAUSED
    if not claim and _is_retained(facts) and volume.status.code == CleanupStatus.RETAINED:
        return Situation.ALREADY_RETAINED
    if facts.machine:
        return Situation.MACHINE_EXISTS
    if facts.overdue < 0:
        return Situation.DELAY_RUNNING
    if facts.machines_unreadable:
        return Situation.MACHINES_UNREADABLE
    return None


def _stage_of_cleanup(facts: Facts) -> Situation:
    volume = facts.volume
    if claim := facts.bound_claim:
        return Situation.CLAIM_TERMINATING if claim.deleting else Situation.CLAIM_DUE
    if _is_retained(facts):
        return Situation.RETAINED
    if volume.deleting:
        return Situation.VOLUME_TERMINATING
    if volume.released or (volume.phase == "Available" and not volume.claim_uid):
        return Situation.VOLUME_DUE
    return Situation.NOT_YET_RELEASED


def _is_retained(facts: Facts) -> bool:
    """The reclaim policy keeps a PV that a claim has released, or that is set aside for one."""
    volume = facts.volume
    return volume.policy != "Delete" and (volume.released or (bool(volume.claim) and not volume.claim_uid))
