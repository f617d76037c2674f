"""Which volume suits a claim and which Node suits a pod, by the scheduler's rules. Nothing here has effects."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from common.contract import affinity
from common.contract.objects import Claim, Node
from common.contract.on_demand import Pools, offered_bytes, room_label, why_not_served
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from kubectl_localpv.model.storage import NodeIndex, Storage
from kubectl_localpv.text import size

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def mismatches(claim: Claim, volume: PersistentVolume) -> dict[str, str]:
    """Each way in which the volume is not what the claim asks for, by cause."""
    found = {}
    if volume.capacity < claim.size:
        lack = size(claim.size - volume.capacity)
        found["TooSmall"] = f"holds {size(volume.capacity)}, {lack} less than the {size(claim.size)} asked for"
    if volume.mode != claim.mode:
        found["WrongMode"] = f"has volumeMode {volume.mode}, not {claim.mode}"
    if missing := [mode for mode in claim.access_modes if mode not in volume.access_modes]:
        found["WrongAccessMode"] = f"offers {', '.join(volume.access_modes)}, not {', '.join(missing)}"
    chosen = claim.volume == volume.name or is_reserved(volume, claim)
    if not chosen and not selects(claim.selector, volume.labels):
        found["WrongLabels"] = "lacks the labels that the claim selects"
    return found


def is_reserved(volume: PersistentVolume, claim: Claim) -> bool:
    if not (reference := volume.claim):
        return False
    return (reference.namespace, reference.name) == (claim.namespace, claim.name) and reference.uid in ("", claim.uid)


def is_free(volume: PersistentVolume, claim: Claim) -> bool:
    """A volume that the agent does not offer has a claimRef, so it is free for no claim."""
    return not volume.deleting and (volume.claim is None or is_reserved(volume, claim))


def reaches(node: Node, volume: PersistentVolume) -> bool:
    return affinity.matches(volume.terms, node.name, node.labels)


def assign(claims: Sequence[Claim], volumes: Iterable[PersistentVolume]) -> dict[str, PersistentVolume]:
    """A volume of its own for each claim that can have one: smallest claim first, each taking the smallest that fits.

    A cleverer matching would promise what the scheduler does not deliver.
    """
    left = sorted(volumes, key=lambda volume: (volume.claim is None, volume.capacity, volume.name))
    chosen = {}
    for claim in sorted(claims, key=lambda claim: claim.size):
        for volume in left:
            named = claim.volume in ("", volume.name) and volume.storage_class == claim.storage_class
            if named and is_free(volume, claim) and not mismatches(claim, volume):
                chosen[claim.name] = volume
                left.remove(volume)
                break
    return chosen


def largest_on_demand(node: Node, storage_class: str, storage: Storage) -> int:
    """The largest claim of the class that the scheduler would send to this node, to have a volume made there."""
    if not storage.is_on_demand(storage_class):
        return 0
    allowed = affinity.matches(storage.classes[storage_class].topologies, node.name, node.labels)
    return offered_bytes(node.labels.get(room_label(storage_class), "0")) if allowed else 0


def made_on_demand(
    claims: Iterable[Claim], node: Node, storage: Storage, promised: Iterable[Claim] = ()
) -> list[Claim]:
    """Those of the claims that the node's pools have room for together, after the claims that were `promised` room."""
    earlier = list(promised)
    made: list[Claim] = []
    for claim in sorted(claims, key=lambda claim: claim.size):
        name = claim.storage_class
        if claim.volume or not (largest := largest_on_demand(node, name, storage)):
            continue
        free = pools.free if (pools := Pools.of(node.pools, name)) else largest
        free -= sum(other.size for other in (*earlier, *made) if other.storage_class == name)
        if claim.size <= min(largest, free) and not why_not_served(claim, storage.classes[name]):
            made.append(claim)
    return made


def pinned_nodes(claims: Collection[Claim], storage: Storage) -> list[Node]:
    """The Nodes that reach every volume that these claims have or were promised."""
    bound = [storage.volumes[claim.volume] for claim in claims if claim.volume in storage.volumes]
    bound += [v for v in storage.volumes.values() if v.claim and any(is_reserved(v, c) for c in claims if not c.volume)]
    return [node for node in storage.nodes.by_name.values() if all(reaches(node, volume) for volume in bound)]


def objection(node: Node, pod_spec: Json) -> str:
    """Every reason why the pod may not be scheduled there. Resources and other pods are not considered."""
    reasons = [
        "is cordoned" if taint["key"] == _CORDON["key"] else f"has the taint {taint['key']}"
        for taint in (*[_CORDON] * node.cordoned, *node.taints)
        if taint["effect"] != "PreferNoSchedule"
        if not any(_tolerates(toleration, taint) for toleration in pod_spec.get("tolerations", ()))
    ]
    required = pod_spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED)
    selected = selects({"matchLabels": pod_spec.get("nodeSelector", {})}, node.labels)
    if not selected or (required and not affinity.matches(required["nodeSelectorTerms"], node.name, node.labels)):
        reasons.append("does not match the pod's node selector or affinity")
    return " and ".join(dict.fromkeys(reasons))


def anti_affinity(node: Node, pod: Pod, others: Iterable[Pod], nodes: NodeIndex) -> str:
    """Why a required anti-affinity, of this pod or of one of the `others` in its namespace, rules the node out."""
    for other in others:
        if other.finished or not (host := nodes.by_name.get(other.node)):
            continue
        if _repels(pod, other, node, host):
            return f"is ruled out by the pod's anti-affinity to {other.name}"
        if _repels(other, pod, node, host):
            return f"is ruled out by the anti-affinity of the pod {other.name}"
    return ""


def _repels(pod: Pod, other: Pod, node: Node, other_node: Node) -> bool:
    """Both are in one namespace. A term that chooses namespaces by their labels is left to the scheduler."""
    namespace = pod.namespace or other.namespace
    return any(
        term["topologyKey"] in node.labels
        and node.labels[term["topologyKey"]] == other_node.labels.get(term["topologyKey"])
        and selects(term["labelSelector"], other.labels)
        for term in pod.spec.get("affinity", {}).get("podAntiAffinity", {}).get(_REQUIRED, ())
        if "labelSelector" in term
        if namespace in term.get("namespaces", ()) or not (term.get("namespaces") or term.get("namespaceSelector"))
    )


def _tolerates(toleration: Json, taint: Json) -> bool:
    if any(toleration.get(part) not in (None, "", taint[part]) for part in ("key", "effect")):
        return False
    return bool(toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    rules = [
        {"key": key, "operator": "In", "values": [value]} for key, value in selector.get("matchLabels", {}).items()
    ]
    rules += selector.get("matchExpressions", ())
    return not rules or affinity.matches([{"matchExpressions": rules}], "", labels)
