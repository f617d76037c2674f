"""Names the situation of a PV whose drive is dead, and puts it in words."""

from enum import Enum, auto

from cleanup_controller.model.dead_drive import ReplacementFacts
from common.contract import names
from common.contract.cleanup import NEVER
from common.contract.conditions import Condition
from common.contract.replacement import ReplacementStatus, is_dead, recovered_too_late
from common.contract.replacement_steps import Progress


class Situation(Enum):
    NOTHING_TO_DO = auto()
    OPTED_OUT = auto()
    UNDER_WAY = auto()
    MANY_DEAD = auto()
    NODES_BRAKED = auto()
    NODE_UNREAD = auto()
    NODE_NOT_READY = auto()
    NO_AGENT = auto()
    DELAY_RUNNING = auto()
    WORKLOAD_UNREAD = auto()
    REPLICA_DOWN = auto()
    BARE_POD = auto()
    UNCONFIRMED = auto()
    DUE = auto()


def classify(facts: ReplacementFacts) -> Situation:
    """The first rule that applies wins, so every reason to keep a claim comes before the one that deletes it."""
    under_way, workload = facts.begun and facts.claim_deleted, facts.workload
    rules = (
        (Situation.NOTHING_TO_DO, not under_way and not (is_dead(facts.volume) and facts.claim_version)),
        (Situation.OPTED_OUT, facts.opted_out),
        (Situation.UNDER_WAY, under_way),
        (Situation.MANY_DEAD, facts.many_dead),
        (Situation.NODES_BRAKED, facts.nodes_braked),
        (Situation.NODE_UNREAD, facts.node_ready is None),
        (Situation.NODE_NOT_READY, not facts.node_ready),
        (Situation.NO_AGENT, not facts.agent_live),
        (Situation.DELAY_RUNNING, facts.overdue < 0),
        (Situation.WORKLOAD_UNREAD, workload is None),
        (Situation.REPLICA_DOWN, workload and workload.replicas_down),
        (Situation.BARE_POD, workload and any(not pod.controller for pod in workload.pods)),
        (Situation.UNCONFIRMED, not facts.confirmed),
    )
    return next((situation for situation, applies in rules if applies), Situation.DUE)


def status(situation: Situation, facts: ReplacementFacts) -> Condition:
    """For a claim that is kept."""
    if situation is Situation.NOTHING_TO_DO:
        return Condition()
    claim, workload = facts.volume.claim, facts.workload
    assert claim
    by_hand = f"kubectl localpv replace pvc/{claim.name} -n {claim.namespace}"
    down = ", ".join(workload.replicas_down[:5]) if workload else ""
    reasons = {
        Situation.OPTED_OUT: f"the PV or its claim has the annotation {names.CLEANUP}; remove it, or run: {by_hand}",
        Situation.MANY_DEAD: f"many drives died at once; look for a common cause. If this one is dead, run: {by_hand}",
        Situation.NODES_BRAKED: f"cleanup is paused, because too many Nodes went at once; to go on, run: {by_hand}",
        Situation.NODE_NOT_READY: f"Node {facts.node} is not Ready; the delay starts again when it is Ready",
        Situation.NO_AGENT: f"no agent renews a Lease for Node {facts.node}; the delay starts again when one does",
        Situation.DELAY_RUNNING: f"the claim will be replaced at {facts.deadline} unless its drive recovers",
        Situation.REPLICA_DOWN: f"other replicas are not ready ({down}); to go ahead anyway, run: {by_hand} --force",
        Situation.BARE_POD: f"a pod with no controller uses the claim; to delete both, run: {by_hand}",
        Situation.UNCONFIRMED: f"the claim will be replaced once the agent on {facts.node} has renewed its Lease",
    }
    codes = {Situation.OPTED_OUT: ReplacementStatus.OPTED_OUT, Situation.MANY_DEAD: ReplacementStatus.PAUSED}
    return Condition(codes.get(situation, ReplacementStatus.WAITING), reasons[situation])


def under_way(progress: Progress, facts: ReplacementFacts) -> Condition:
    volume = facts.volume
    assert volume.claim
    if progress is Progress.RECOVERED:
        return Condition(ReplacementStatus.REPLACING, recovered_too_late(volume.name, volume.claim))
    look = f"kubectl localpv explain pvc/{volume.claim.name} -n {volume.claim.namespace}"
    return Condition(ReplacementStatus.REPLACING, f"claim {volume.claim} is given up; if that takes long, see: {look}")


def scheduled(facts: ReplacementFacts) -> str:
    claim = facts.volume.claim
    assert claim
    return (
        f"{cause(facts)}. Unless it recovers, this claim and its pods will be deleted at {facts.deadline} or later. "
        f"To keep them, run: kubectl annotate pvc -n {claim.namespace} {claim.name} {names.CLEANUP}={NEVER}"
    )


def cause(facts: ReplacementFacts) -> str:
    return f"Volume {facts.volume.name} on Node {facts.node} is {facts.volume.health.code}"
