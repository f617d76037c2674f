"""What keeps a PV from moving on. Nothing here has effects."""

from common.contract import names
from common.contract.cleanup import APPROVED
from common.contract.conditions import CleanupStatus, Condition, Health, Status
from common.contract.volume import NOT_OFFERED, PersistentVolume, State
from kubectl_localpv.classify.finding import ClusterView, Finding, finding
from kubectl_localpv.text import Kubectl

AGENT_PODS = "app.kubernetes.io/name=local-static-provisioner"

_REPAIRS: dict[str, str] = {
    Health.MISSING: "Mount or link the disk there again",
    Health.DIFFERENT: "Put the original disk back",
    Health.REPLACED: "Put the original disk back",
    Health.READ_ONLY: "Repair the disk and make it writable",
    Health.OVERLAPPING: "Remove the second link or mount",
}


def diagnose(volume: PersistentVolume, cluster: ClusterView) -> list[Finding]:
    """There are no findings for a sound volume that is available or bound."""
    node = cluster.nodes.node_of(volume)
    if cluster.nodes.has_lost(volume):
        return [_node_gone(volume, node, cluster.kubectl)]
    found = [_health(volume, node, cluster.kubectl), _state(volume, node, cluster.kubectl)]
    if not cluster.nodes.reaching(volume):
        found.append(_unreachable(volume, node, cluster))
    if volume.published and (not volume.claim_uid or volume.released or volume.health):
        found.append(missing_agent(node, cluster))
    return [entry for entry in found if entry]


def missing_agent(node: str, cluster: ClusterView) -> Finding | None:
    if cluster.live_agents is None or (live := cluster.live_agents.get(names.label_value(node))):
        return None
    sign = "it has no Lease, so none has started there or election is off" if live is None else "its Lease has lapsed"
    message = f"Node {node} has no live agent ({sign}). Its disks are neither published nor wiped."
    if node not in cluster.nodes.by_name:
        message = f"Node {node}, whose agent looked after this shared disk, is gone. Nothing will wipe the disk."
        return finding(
            "NoAgent", message, ("Bring the Node back, and wait for it", cluster.kubectl("get", "node", node))
        )
    pods = cluster.kubectl("get", "pods", "-A", "-l", AGENT_PODS, "--field-selector", f"spec.nodeName={node}")
    return finding(
        "NoAgent",
        message,
        ("Find its pod; if there is none, the DaemonSet does not select or tolerate that Node", pods),
    )


def _node_gone(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding:
    gone = f"Node {node} is gone, and no other reaches {volume.name}." if node else f"No Node reaches {volume.name}."
    status = Condition.parse(volume.annotations.get(names.CLEANUP_STATUS, ""))
    claim = volume.claim if volume.claim_uid and not volume.released else None
    by_hand = kubectl("delete", "pv", volume.name)
    if claim:
        # A StatefulSet may make the claim again at once, and kubectl would then wait for ever.
        delete = kubectl("delete", "pvc", claim.name, "-n", claim.namespace, "--wait=false")
        by_hand = f"{delete} && {by_hand} --ignore-not-found"
    give_up = "If the machine and its data are gone for good"
    if status.code == CleanupStatus.PAUSED:
        approve = kubectl("annotate", "--overwrite", "pv", volume.name, f"{names.CLEANUP}={APPROVED}")
        approve = kubectl("localpv", "approve-cleanup", node) if node else approve
        return finding(
            "CleanupPaused", f"{gone} Cleanup is paused, because too many Nodes went at once.", (give_up, approve)
        )
    if status.code == CleanupStatus.OPTED_OUT:
        opt_in = kubectl("annotate", "pv", volume.name, f"{names.CLEANUP}-")
        if claim:
            opt_in += f" && {kubectl('annotate', 'pvc', claim.name, '-n', claim.namespace, f'{names.CLEANUP}-')}"
        return finding("CleanupOptedOut", status.message, (give_up, opt_in))
    if status.code in (CleanupStatus.WAITING, CleanupStatus.MACHINE):
        return finding("CleanupWaiting", status.message, (f"{give_up}, wait or run", by_hand))
    return finding("NodeGone", status.message or f"{gone} No cleanup controller has taken it up.", (give_up, by_hand))


def _unreachable(volume: PersistentVolume, node: str, cluster: ClusterView) -> Finding:
    rules = [rule for term in volume.terms[:1] for rule in term.get("matchExpressions", ())]
    labels = [f"{rule['key']}={rule['values'][0]}" for rule in rules if rule["operator"] == "In"]
    relabel = cluster.kubectl("label", "--overwrite", "node", node, *labels)
    message = f"The labels of Node {node} no longer match the affinity of {volume.name}, so no pod can use it."
    return finding("NodeRelabelled", message, ("Restore them", relabel))


def _health(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding | None:
    if not (health := volume.health):
        return None
    repair = _REPAIRS.get(health.code, "Repair or replace the disk")
    shell = kubectl("debug", f"node/{node}", "-it", "--profile=sysadmin", "--image=busybox") + " -- chroot /host"
    remedies = [(f"{repair}; the agent notices by itself. For a shell on {node}", shell)]
    if volume.claim and volume.claim_uid and not volume.released:
        delete = kubectl("delete", "pvc", volume.claim.name, "-n", volume.claim.namespace)
        remedies.append(("Or give up its data, so that the workload starts afresh once its pod is deleted", delete))
    return finding(f"Disk{health.code}", f"{volume.name} is {volume.path} on {node}: {health.message}", *remedies)


def _state(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding | None:
    name, claim = volume.name, volume.claim
    keep = ("To offer it with its data", kubectl("localpv", "release", name, "--keep-data"))
    wipe = ("To wipe it and offer it empty", kubectl("localpv", "release", name, "--wipe"))
    if volume.deleting:
        return _terminating(volume, kubectl)
    if volume.state is State.HELD:
        return finding("Held", f"{name} is held: {volume.held}", keep, wipe)
    if volume.released and volume.policy != "Delete":
        remedies = [keep, wipe] if volume.published else [keep]
        return finding(
            "Retained", f"{name} keeps the data of the deleted claim {claim}: its policy is Retain.", *remedies
        )
    if volume.released and not volume.published:
        remove = (f"Empty {volume.path} on {node} yourself, then remove the PV", kubectl("delete", "pv", name))
        return finding("NotManaged", f"{name} is released, but no agent published it, so none will wipe it.", remove)
    if volume.released:
        return _wiping(volume, kubectl)
    if claim == NOT_OFFERED:
        return _not_offered(volume, kubectl)
    if claim and not claim.uid:
        return finding("Reserved", f"{name} is set aside for the claim {claim}, which has not bound it.", keep)
    return None


def _not_offered(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    follow = kubectl("localpv", "explain", f"pv/{volume.name}")
    if reason := volume.status.message or volume.health.message:
        retry = ("Remove that cause; the agent goes on by itself. To look again", follow)
        return finding("NotOffered", f"The agent does not offer {volume.name}: {reason}", retry)
    return finding(
        "Publishing", f"The agent is publishing {volume.name}.", ("It takes a moment. To look again", follow)
    )


def _terminating(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    if volume.claim and volume.phase == "Bound":
        delete = kubectl("delete", "pvc", volume.claim.name, "-n", volume.claim.namespace)
        message = f"{volume.name} was deleted, and stays for as long as the claim {volume.claim} does."
        return finding("Terminating", message, ("To give up the claim and its data", delete))
    unblock = kubectl("patch", "pv", volume.name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    message = f"{volume.name} was deleted, and waits for the finalizers {', '.join(volume.finalizers)}."
    return finding("Terminating", message, ("If their controllers are gone", unblock))


def _wiping(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    name, status = volume.name, volume.status
    if status.code in (Status.WAITING, Status.FAILED):
        how = "cannot start" if status.code == Status.WAITING else "failed"
        retry = ("Remove that cause; the agent tries again by itself. Follow it", kubectl("get", "pv", name, "--watch"))
        return finding(f"Wipe{status.code}", f"The wipe of {name} {how}: {status.message}", retry)
    progress = f"is being wiped: {status.message}" if status else "is released and due to be wiped."
    wait = kubectl("wait", "--for=delete", f"pv/{name}", "--timeout=24h")
    return finding("Wiping", f"{name} {progress}", ("It is offered again afterwards. To wait for that", wait))
