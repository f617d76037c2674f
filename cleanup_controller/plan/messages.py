"""The sentences that people read in the `cleanup-status` annotation and in Events."""

from collections.abc import Sequence

from cleanup_controller.model.facts import Facts
from cleanup_controller.plan.classify import Situation
from cleanup_controller.plan.decide import Plan
from common.contract import names
from common.contract.cleanup import APPROVED, NEVER, opts_out
from common.contract.conditions import CLEANUP_DELAY_RUNS, CleanupStatus, Condition

_LONGEST_ERROR = 1000


def status(plan: Plan, facts: Facts) -> Condition:
    return Condition(plan.status, _why_kept(plan.situation, facts)) if plan.status else Condition()


def failed_delete(error: Exception) -> Condition:
    return Condition(CleanupStatus.WAITING, f"will try again: {str(error)[:_LONGEST_ERROR]}")


def delay_started(facts: Facts) -> str:
    claim = facts.volume.claim_subject
    return (
        f"Node {facts.node}, which has this claim's volume, is gone. Unless it returns, the claim will be deleted at "
        f"{_deadline(facts)} or later. To keep it, run: "
        f"kubectl annotate pvc -n {claim.namespace} {claim.name} {names.CLEANUP}={NEVER}"
    )


def called_off(facts: Facts, now: str) -> str:
    why = _opt_out(facts) if facts.node_gone else f"Node {facts.node} is back"
    return f"As of {now}, this claim will not be deleted: {why}"


def would_delete(facts: Facts) -> str:
    targets = [f"claim {facts.volume.claim}"] if facts.bound_claim else []
    targets += [f"PV {facts.volume.name}"] if facts.volume.policy == "Delete" or not targets else []
    return f"Would delete {' and '.join(targets)}: Node {facts.node} is gone"


def claim_deleted(facts: Facts) -> str:
    return f"Deleted this claim, because Node {facts.node} of its volume {facts.volume.name} is gone"


def approval_expired(facts: Facts) -> str:
    removed = f"Removed {names.CLEANUP}={APPROVED}"
    if not facts.node_gone:
        return f"{removed}, because Node {facts.node} exists. An approval counts only while the Node stays away"
    return (
        f"{removed}, because it may be from an earlier absence of Node {facts.node} or for an earlier claim. "
        "If the data is lost for good, approve it again"
    )


def duplicated(facts: Facts) -> str:
    volume = facts.volume
    return (
        f"{' and '.join(facts.duplicates[:3])} {'are' if facts.duplicates[1:] else 'is'} also {volume.path} on Node "
        f"{facts.node}, so two claims could get the same disk, and a wipe for one would destroy the other's data. "
        f"See: kubectl localpv explain pv/{volume.name}"
    )


def write_altered(volume: str, keys: Sequence[str]) -> str:
    return (
        f"the server did not store {', '.join(keys)} on PV {volume} as it was sent; "
        "exempt the cleanup controller from the admission webhook or policy that changes it"
    )


def _why_kept(situation: Situation, facts: Facts) -> str:
    volume, gone = facts.volume, f"Node {facts.node} is gone"
    delete = f"kubectl delete pv {volume.name}"
    match situation:
        case Situation.SHARED_DISK_UNATTENDED:
            way_out = f"bring the Node back, or wipe the disk yourself and then run: {delete}"
            return f"{gone}, so no agent will wipe this shared disk; {way_out}"
        case Situation.OPTED_OUT:
            return f"{gone}, but {_opt_out(facts)}; remove it to have this cleaned up"
        case Situation.PAUSED:
            approve = f"kubectl annotate pv {volume.name} {names.CLEANUP}={APPROVED}"
            paused = "cleanup is paused because too many Nodes went at once"
            return f"{gone}, and {paused}; if its data is lost for good, run: {approve}"
        case Situation.RETAINED | Situation.ALREADY_RETAINED:
            return f"{gone}, but the reclaim policy is {volume.policy}; to remove it, run: {delete}"
        case Situation.MACHINE_EXISTS:
            return f"{gone}, but {facts.machine} still names it; cleanup goes on once that is deleted"
        case Situation.DELAY_RUNNING:
            return f"{gone}; {CLEANUP_DELAY_RUNS} {_deadline(facts)} unless it returns"
        case Situation.MACHINES_UNREADABLE:
            return f"{gone}, but its machine may not be: {facts.machines_unreadable}"
        case Situation.CLAIM_TERMINATING:
            look = f"kubectl describe pvc -n {volume.claim_subject.namespace} {volume.claim_subject.name}"
            return f"claim {volume.claim} is deleted, but a pod or a finalizer keeps it; see: {look}"
        case Situation.VOLUME_TERMINATING:
            return f"the PV is deleted, but a finalizer keeps it; see: kubectl describe pv {volume.name}"
        case Situation.NOT_YET_RELEASED:
            check = "check that kube-controller-manager runs"
            return f"{gone}, but the PV is {volume.phase} with no claim bound to it; {check}"
        case Situation.NODE_PRESENT | Situation.APPROVAL_UNCHECKED | Situation.CLAIM_DUE | Situation.VOLUME_DUE:
            return ""


def _deadline(facts: Facts) -> str:
    return facts.delay.deadline if facts.delay else ""


def _opt_out(facts: Facts) -> str:
    claim = facts.bound_claim
    on_claim = claim and not opts_out(facts.volume.cleanup)
    holder, value = ("claim", claim.cleanup) if claim and on_claim else ("PV", facts.volume.cleanup)
    return f"the {holder} has the annotation {names.CLEANUP}={value[:40]}"
