"""What keeps a PV from moving on. Nothing here has effects."""

from common.contract import names
from common.contract.volume import PersistentVolume
from kubectl_localpv.explain.finding import Finding, Surroundings, finding
from kubectl_localpv.session import Kubectl
from kubectl_localpv.storage import is_published

AGENT_PODS = "app.kubernetes.io/name=local-static-provisioner"

_CURES = {
    "Missing": "Mount or link the disk there again",
    "Different": "Put the original disk back",
    "Replaced": "Put the original disk back",
    "ReadOnly": "Repair the disk and make it writable",
    "Overlapping": "Remove the second link or mount",
}


def diagnose(volume: PersistentVolume, around: Surroundings) -> list[Finding]:
    """Nothing for a volume that is soundly available or bound."""
    node = around.nodes.home(volume)
    if node not in around.nodes.by_name and not around.nodes.reaching(volume):
        return [_node_gone(volume, node, around.kubectl)]
    found = [_health(volume, node, around.kubectl), _state(volume, node, around.kubectl)]
    if not around.nodes.reaching(volume):
        found.append(_unreachable(volume, node, around))
    if is_published(volume) and (not volume.claim_uid or volume.released or names.HEALTH in volume.annotations):
        found.append(missing_agent(node, around))
    return [entry for entry in found if entry]


def missing_agent(node: str, around: Surroundings) -> Finding | None:
    if around.live_agents is None or (live := around.live_agents.get(names.label_value(node))):
        return None
    sign = "it has no Lease, so none has started there or election is off" if live is None else "its Lease has lapsed"
    message = f"Node {node} has no live agent ({sign}). Its disks are neither published nor wiped."
    if node not in around.nodes.by_name:
        message = f"Node {node}, whose agent looked after this shared disk, is gone. Nothing will wipe the disk."
        return finding(
            "NoAgent", message, ("Bring the Node back, and wait for it", around.kubectl("get", "node", node))
        )
    pods = around.kubectl("get", "pods", "-A", "-l", AGENT_PODS, "--field-selector", f"spec.nodeName={node}")
    return finding(
        "NoAgent",
        message,
        ("Find its pod; if there is none, the DaemonSet does not select or tolerate that Node", pods),
    )


def _node_gone(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding:
    gone = f"Node {node} is gone, and no other reaches {volume.name}." if node else f"No Node reaches {volume.name}."
    word, _, detail = volume.annotations.get(names.CLEANUP_STATUS, "").partition(": ")
    claim = volume.claim if volume.claim_uid and not volume.released else None
    by_hand = kubectl("delete", "pv", volume.name)
    if claim:
        delete = kubectl("delete", "pvc", claim.name, "-n", claim.namespace, "--wait=false")  # it may be made again
        by_hand = f"{delete} && {by_hand} --ignore-not-found"
    give_up = "If the machine and its data are gone for good"
    if word == "Paused":
        approve = kubectl("annotate", "--overwrite", "pv", volume.name, f"{names.CLEANUP}=approved")
        approve = kubectl("localpv", "approve-cleanup", node) if node else approve
        return finding(
            "CleanupPaused", f"{gone} Cleanup is paused, because too many Nodes went at once.", (give_up, approve)
        )
    if word == "OptedOut":
        opt_in = kubectl("annotate", "pv", volume.name, f"{names.CLEANUP}-")
        if claim:
            opt_in += f" && {kubectl('annotate', 'pvc', claim.name, '-n', claim.namespace, f'{names.CLEANUP}-')}"
        return finding("CleanupOptedOut", detail, (give_up, opt_in))
    if word in ("Waiting", "Machine"):
        return finding("CleanupWaiting", detail, (f"{give_up}, wait or run", by_hand))
    return finding("NodeGone", detail or f"{gone} No cleanup controller has taken it up.", (give_up, by_hand))


def _unreachable(volume: PersistentVolume, node: str, around: Surroundings) -> Finding:
    rules = [rule for term in volume.terms[:1] for rule in term.get("matchExpressions", ())]
    labels = [f"{rule['key']}={rule['values'][0]}" for rule in rules if rule["operator"] == "In"]
    relabel = around.kubectl("label", "--overwrite", "node", node, *labels)
    message = f"The labels of Node {node} no longer match the affinity of {volume.name}, so no pod can use it."
    return finding("NodeRelabelled", message, ("Restore them", relabel))


def _health(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding | None:
    word, _, detail = volume.annotations.get(names.HEALTH, "").partition(": ")
    if not word:
        return None
    cure = _CURES.get(word, "Repair or replace the disk")
    shell = kubectl("debug", f"node/{node}", "-it", "--profile=sysadmin", "--image=busybox") + " -- chroot /host"
    remedies = [(f"{cure}; the agent notices by itself. For a shell on {node}", shell)]
    if volume.claim and volume.claim_uid and not volume.released:
        delete = kubectl("delete", "pvc", volume.claim.name, "-n", volume.claim.namespace)
        remedies.append(("Or give up its data, so that the workload starts afresh once its pod is deleted", delete))
    return finding(f"Disk{word}", f"{volume.name} is {volume.path} on {node}: {detail}", *remedies)


def _state(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding | None:
    name, claim = volume.name, volume.claim
    keep = ("To offer it with its data", kubectl("localpv", "release", name, "--keep-data"))
    wipe = ("To wipe it and offer it empty", kubectl("localpv", "release", name, "--wipe"))
    if volume.deleting:
        return _terminating(volume, kubectl)
    if volume.state == "held":
        return finding("Held", f"{name} is held: {volume.held}", keep, wipe)
    if volume.released and volume.policy != "Delete":
        remedies = [keep, wipe] if is_published(volume) else [keep]
        return finding(
            "Retained", f"{name} keeps the data of the deleted claim {claim}: its policy is Retain.", *remedies
        )
    if volume.released and not is_published(volume):
        remove = (f"Empty {volume.path} on {node} yourself, then remove the PV", kubectl("delete", "pv", name))
        return finding("NotManaged", f"{name} is released, but no agent published it, so none will wipe it.", remove)
    if volume.released:
        return _wiping(volume, kubectl)
    if claim and not claim.uid:
        return finding("Reserved", f"{name} is set aside for the claim {claim}, which has not bound it.", keep)
    return None


def _terminating(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    if volume.claim and volume.phase == "Bound":
        delete = kubectl("delete", "pvc", volume.claim.name, "-n", volume.claim.namespace)
        message = f"{volume.name} was deleted, and stays for as long as the claim {volume.claim} does."
        return finding("Terminating", message, ("To give up the claim and its data", delete))
    unblock = kubectl("patch", "pv", volume.name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    message = f"{volume.name} was deleted, and waits for the finalizers {', '.join(volume.finalizers)}."
    return finding("Terminating", message, ("If their controllers are gone", unblock))


def _wiping(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    name = volume.name
    word, _, detail = volume.annotations.get(names.STATUS, "").partition(": ")
    if word in ("Waiting", "Failed"):
        how = "cannot start" if word == "Waiting" else "failed"
        retry = ("Remove that cause; the agent tries again by itself. Follow it", kubectl("get", "pv", name, "--watch"))
        return finding(f"Wipe{word}", f"The wipe of {name} {how}: {detail}", retry)
    progress = f"is being wiped: {detail}" if word else "is released and due to be wiped."
    wait = kubectl("wait", "--for=delete", f"pv/{name}", "--timeout=24h")
    return finding("Wiping", f"{name} {progress}", ("It is offered again afterwards. To wait for that", wait))
