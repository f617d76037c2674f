"""The decision table: what the controller does in each situation."""

from enum import Enum, auto
from typing import assert_never

from cleanup_controller.model.facts import Facts
from cleanup_controller.plan.classify import Situation, classify
from common.contract.conditions import CleanupStatus
from common.runtime.frozen import frozen


class Action(Enum):
    KEEP = auto()
    CHECK_APPROVAL = auto()  # This costs a request, so it is done only when the decision depends on it.
    DELETE_CLAIM = auto()
    DELETE_VOLUME = auto()


@frozen(kw_only=True)
class Plan:
    situation: Situation
    action: Action = Action.KEEP
    status: CleanupStatus | None = None  # A stale PV that is kept shows this code.
    transient: bool = False  # Kubernetes usually ends this wait in a moment, so the status is not written at once.
    claim_given_up: bool = False  # Every check has passed, and the claim is gone or going, so its pods may be deleted.


def decide(facts: Facts) -> Plan:
    situation, released = classify(facts), facts.volume.released
    match situation:
        case Situation.NODE_PRESENT:
            return Plan(situation=situation)
        case Situation.SHARED_DISK_UNATTENDED:
            return Plan(situation=situation, status=CleanupStatus.UNATTENDED)
        case Situation.OPTED_OUT:
            return Plan(situation=situation, status=CleanupStatus.OPTED_OUT)
        case Situation.APPROVAL_UNCHECKED:
            return Plan(situation=situation, action=Action.CHECK_APPROVAL)
        case Situation.PAUSED:
            return Plan(situation=situation, status=CleanupStatus.PAUSED)
        case Situation.MACHINE_EXISTS:
            return Plan(situation=situation, status=CleanupStatus.MACHINE)
        case Situation.DELAY_RUNNING | Situation.MACHINES_UNREADABLE:
            return Plan(situation=situation, status=CleanupStatus.WAITING)
        case Situation.CLAIM_DUE:
            return Plan(situation=situation, action=Action.DELETE_CLAIM, claim_given_up=True)
        case Situation.CLAIM_TERMINATING:
            return Plan(situation=situation, status=CleanupStatus.WAITING, transient=True, claim_given_up=True)
        case Situation.RETAINED | Situation.ALREADY_RETAINED:
            given_up = released and situation is Situation.RETAINED
            return Plan(situation=situation, status=CleanupStatus.RETAINED, claim_given_up=given_up)
        case Situation.VOLUME_DUE:
            return Plan(situation=situation, action=Action.DELETE_VOLUME, claim_given_up=released)
        case Situation.VOLUME_TERMINATING | Situation.NOT_YET_RELEASED:
            return Plan(situation=situation, status=CleanupStatus.WAITING, transient=True, claim_given_up=released)
        case _:
            assert_never(situation)
