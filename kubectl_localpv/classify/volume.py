"""What keeps a PV from moving on. Nothing here has effects."""

import json
from collections.abc import Iterable

from common.contract import names
from common.contract.cleanup import APPROVED
from common.contract.conditions import CleanupStatus, Condition, Health, Status
from common.contract.replacement import REPLACEMENT_STATUS, is_dead, is_out_of_order
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume, State
from common.runtime.units import format_bytes
from kubectl_localpv.classify import agent, drive, duplicates, rejections
from kubectl_localpv.classify.finding import DATA_AT_RISK, ClusterView, Finding, finding
from kubectl_localpv.classify.release import RETAIN_PATCH, is_of_a_move
from kubectl_localpv.model import own_names
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.text import Kubectl, size

_REPAIRS: dict[str, str] = {
    Health.MISSING: "Mount or link the disk there again",
    Health.DIFFERENT: "Put the original disk back",
    Health.REPLACED: "Put the original disk back",
    Health.READ_ONLY: "Repair the disk and make it writable",
    Health.OVERLAPPING: "Remove the second link or mount",
    Health.UNKNOWN: "Give the agent access to the disk and its folder",
}


def diagnose(volume: PersistentVolume, cluster: ClusterView) -> list[Finding]:
    """There are no findings for a sound volume that is available or bound."""
    node, kubectl = cluster.nodes.node_of(volume), cluster.kubectl
    if cluster.nodes.has_lost(volume):
        return [_node_gone(volume, node, kubectl)]
    found = [_health(volume, node, kubectl), _state(volume, node, kubectl), _other_status(volume, kubectl)]
    found.append(about_to_be_released(volume, cluster))
    if rejection := rejections.on_volume(volume, cluster.rejections, cluster.agent_writes.get(volume.name)):
        found.append(rejections.diagnose(rejection, kubectl))
    if others := cluster.duplicates.get(volume.name):
        found.insert(0, duplicates.diagnose(volume, others, node, kubectl))
    if not cluster.nodes.reaching(volume):
        found.append(_unreachable(volume, node, cluster))
    if volume.published and not is_adopted(volume):
        message = f"No agent of this project has adopted {volume.name}, so nothing checks its disk."
        look = (
            "Its class must be in the config of the agent on that Node. To find the agent",
            agent.pods_on(node, kubectl),
        )
        found.append(finding("NotAdopted", message, look))
    if volume.published:
        found.append(agent.missing(node, cluster, volume.storage_class))
    if (fullness := cluster.fullness_of(volume)) and fullness.nearly_full:
        found.append(_nearly_full(volume, fullness, kubectl))
    found += drive.under_a_volume(cluster.drives_under.get(volume.name, ()), kubectl)
    return [entry for entry in found if entry]


def is_adopted(volume: PersistentVolume) -> bool:
    """Whether one of our agents looks after it. Upstream's agent writes neither of these."""
    return names.NODE in volume.labels or names.NODE_NAME in volume.annotations


def about_to_be_released(volume: PersistentVolume, cluster: ClusterView) -> Finding | None:
    """A finding if only a pod or a finalizer keeps the PV's deleted claim, and with it the data."""
    if volume.policy != "Delete" or not volume.published or not (claim := cluster.claim_of(volume)):
        return None
    if not claim.deleting:
        return None
    message = (
        f"{claim} was deleted. Once no pod uses it, {volume.name} is wiped: at once, or after its class's wipeAfter."
    )
    if volume.deleting:
        return finding(DATA_AT_RISK, message, _retain(volume, cluster.kubectl))
    return finding(DATA_AT_RISK, message, _restore(volume, cluster.kubectl))


def about_to_be_wiped(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    """For a released PV that has a deadline."""
    wipe = ("To wipe it now", kubectl("localpv", "release", volume.name, "--wipe"))
    if is_of_a_move(volume):
        message = f"{volume.name} has the copy that a move left behind, and is wiped at {volume.wipe_at}."
        return finding(DATA_AT_RISK, message, _retain(volume, kubectl), wipe)
    message = f"{volume.name} has the data of the deleted claim {volume.claim}, and is wiped at {volume.wipe_at}."
    return finding(DATA_AT_RISK, message, _restore(volume, kubectl), wipe)


def space_kept(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    """The same PV, as it looks to another claim that waits for its space."""
    message = (
        f"{volume.name} ({size(volume.capacity)}) is kept until {volume.wipe_at}, so that the deleted claim "
        f"{volume.claim} can be restored. Nothing is wiped early to make room."
    )
    wipe = kubectl("localpv", "release", volume.name, "--wipe")
    return finding("SpaceKept", message, ("To give up that data, and free the space now", wipe))


def is_readable(volume: PersistentVolume) -> bool:
    """Whether its path still leads to its data, so that a move can copy it."""
    return volume.health.code in ("", Health.READ_ONLY) or (
        volume.health.code == Health.FAILING and names.RECOVERABLE in volume.annotations
    )


def _retain(volume: PersistentVolume, kubectl: Kubectl) -> tuple[str, str]:
    return "To keep the data", kubectl("patch", "pv", volume.name, "-p", RETAIN_PATCH)


def _restore(volume: PersistentVolume, kubectl: Kubectl) -> tuple[str, str]:
    if is_of_a_move(volume):
        return _retain(volume, kubectl)
    return "To keep the data, and bring the claim back", kubectl("localpv", "restore", f"pv/{volume.name}")


def refused_creates(nodes: Iterable[str], cluster: ClusterView) -> list[Finding]:
    current = rejections.on_nodes(nodes, cluster.rejections, cluster.volumes, cluster.nodes)
    return [rejections.diagnose(rejection, cluster.kubectl) for rejection in current]


def delete_claim(claim: ClaimRef, kubectl: Kubectl) -> str:
    """kubectl must not wait, because the claim stays for as long as its pod does, and may be made again at once."""
    return kubectl("delete", "pvc", claim.name, "-n", claim.namespace, "--wait=false")


def describe_fullness(fullness: Fullness) -> str:
    if fullness.lacks_inodes:
        return f"has used {fullness.percent}% of its inodes, and has room for {fullness.free_inodes:,} more files"
    return f"is {fullness.percent}% full, and has {size(fullness.free_bytes)} free"


def _nearly_full(volume: PersistentVolume, fullness: Fullness, kubectl: Kubectl) -> Finding:
    assert volume.claim
    name, larger = volume.claim.name, format_bytes(2 * volume.capacity)
    if names.POOL in volume.annotations:
        patch = json.dumps({"spec": {"resources": {"requests": {"storage": larger}}}}, separators=(",", ":"))
        remedy = "Delete files, or grow it", kubectl("patch", "pvc", name, "-n", volume.claim.namespace, "-p", patch)
    else:
        move = kubectl("localpv", "move", f"pvc/{name}", "-n", volume.claim.namespace, "--size", larger)
        remedy = "Delete files, or move it to a larger volume", move
    return finding("NearlyFull", f"{volume.name}, the volume of {volume.claim}, {describe_fullness(fullness)}.", remedy)


def _node_gone(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding:
    gone = f"Node {node} is gone, and no other reaches {volume.name}." if node else f"No Node reaches {volume.name}."
    status = Condition.parse(volume.annotations.get(names.CLEANUP_STATUS, ""))
    claim = volume.claim if volume.claim_uid and not volume.released else None
    by_hand = kubectl("delete", "pv", volume.name, "--wait=false", "--ignore-not-found")
    if claim:
        by_hand = f"{delete_claim(claim, kubectl)} && {by_hand}"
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
        keep = kubectl("annotate", "--overwrite", "pv", volume.name, f"{names.CLEANUP}=never")
        remedies = (
            ("If the machine may come back, keep the PV and its claim", keep),
            (f"{give_up}, wait or run", by_hand),
        )
        return finding("CleanupWaiting", status.message, *remedies)
    return finding("NodeGone", status.message or f"{gone} No cleanup controller is handling it.", (give_up, by_hand))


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
    if (claim := volume.claim) and claim.uid and not volume.released:
        if is_readable(volume):
            move = kubectl("localpv", "move", f"pvc/{claim.name}", "-n", claim.namespace)
            remedies.append(("Or copy its data to another volume, while it can be read", move))
        force = [] if is_dead(volume) else ["--force"]
        replace = kubectl("localpv", "replace", f"pvc/{claim.name}", "-n", claim.namespace, *force)
        remedies.append(("Or give up its data, so that its pod starts afresh on another volume", replace))
    elif volume.released and is_out_of_order(volume) and not volume.deleting:
        remedies.append(("Or, if the disk is gone for good", kubectl("delete", "pv", volume.name)))
    message = f"{volume.name} is {volume.path} on {node}: {health.message}"
    if why := volume.annotations.get(names.RECOVERABLE):
        message += f". Its data may be whole, because {why}"
    if status := Condition.parse(volume.annotations.get(REPLACEMENT_STATUS, "")):
        message += f". The cleanup controller says: {status.message}"
    return finding(f"Disk{health.code}", message, *remedies)


def _state(volume: PersistentVolume, node: str, kubectl: Kubectl) -> Finding | None:
    name, claim = volume.name, volume.claim
    keep = ("To offer it with its data", kubectl("localpv", "release", name, "--keep-data"))
    wipe = ("To wipe it and offer it empty", kubectl("localpv", "release", name, "--wipe"))
    if volume.deleting:
        return _terminating(volume, kubectl)
    if own_names.RESTORE in volume.annotations and volume.policy == "Retain":
        again = ("To finish it", kubectl("localpv", "restore", f"pv/{name}"))
        return finding("Restoring", f"A restore of {claim} on {name} was begun. Its data is kept meanwhile.", again)
    if claim and is_of_a_move(volume) and volume.state is State.RETAINED:
        records = kubectl("get", "configmaps", "-n", claim.namespace, "-l", own_names.MOVE)
        unfinished = ("First check that the move has finished, in which case this lists nothing", records)
        return finding("Retained", f"{name} keeps the copy that a move left behind.", unfinished, wipe)
    restore = [_restore(volume, kubectl)] if claim and not claim.is_made_up else []
    if volume.state is State.HELD:
        return finding("Held", f"{name} is held: {volume.held}", keep, *restore, wipe)
    if volume.wipe_at:
        return about_to_be_wiped(volume, kubectl)
    if volume.released and volume.policy != "Delete":
        remedies = [keep, *restore, wipe] if volume.published else [keep]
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


def _other_status(volume: PersistentVolume, kubectl: Kubectl) -> Finding | None:
    """A PV in any state can have a status. The findings for a wipe and for NOT_OFFERED quote it already."""
    wiping = volume.released and volume.policy == "Delete" and volume.published
    if not volume.status or (not volume.deleting and (wiping or volume.claim == NOT_OFFERED)):
        return None
    return finding(
        "AgentWaiting", f"The agent of {volume.name} waits: {volume.status.message}", _retry(volume, kubectl)
    )


def _retry(volume: PersistentVolume, kubectl: Kubectl) -> tuple[str, str]:
    again = kubectl("localpv", "explain", f"pv/{volume.name}")
    return "Remove that cause; the agent goes on by itself. To check again", again


def _not_offered(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    follow = kubectl("localpv", "explain", f"pv/{volume.name}")
    if volume.being_read:
        wipe = kubectl("localpv", "release", volume.name, "--wipe")
        message = f"The agent does not offer {volume.name} yet: {volume.status.message}"
        return finding("Reading", message, ("To wipe it instead, and offer it sooner", wipe), ("To look again", follow))
    if reason := volume.status.message or volume.health.message:
        retry = _retry(volume, kubectl)
        return finding("NotOffered", f"The agent does not offer {volume.name}: {reason}", retry)
    return finding(
        "Publishing", f"The agent is publishing {volume.name}.", ("It takes a moment. To check again", follow)
    )


def _terminating(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    if volume.claim and volume.phase == "Bound":
        delete = delete_claim(volume.claim, kubectl)
        message = f"{volume.name} was deleted, and stays for as long as the claim {volume.claim} does."
        return finding(
            "Terminating", message, ("To give up the claim and its data, run this and delete its pod", delete)
        )
    unblock = kubectl("patch", "pv", volume.name, "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    message = f"{volume.name} was deleted, and waits for the finalizers {', '.join(volume.finalizers)}."
    return finding("Terminating", message, ("If their controllers are gone", unblock))


def _wiping(volume: PersistentVolume, kubectl: Kubectl) -> Finding:
    name, status = volume.name, volume.status
    if status.code in (Status.WAITING, Status.FAILED):
        how = "is released, and its agent waits" if status.code == Status.WAITING else "could not be wiped"
        retry = _retry(volume, kubectl)
        return finding(f"Wipe{status.code}", f"{name} {how}: {status.message}", retry)
    progress = f"is being wiped: {status.message}" if status else "is released and due to be wiped."
    wait = kubectl("wait", "--for=delete", f"pv/{name}", "--timeout=24h")
    return finding("Wiping", f"{name} {progress}", ("It is offered again afterwards. To wait for that", wait))
