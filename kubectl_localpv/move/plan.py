"""Whether a claim can be moved, and where to. Nothing here has effects."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from common.contract.conditions import Health
from common.contract.drive import LocalDrive
from common.contract.objects import Claim, Node
from common.contract.on_demand import why_not_served
from common.contract.pod import Pod, claimed_volumes
from common.contract.replacement import Workload
from common.contract.stamp import claim_in, stamp_on
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.classify import fit
from kubectl_localpv.classify.workload import Replica, replica_of
from kubectl_localpv.model import own_names
from kubectl_localpv.model.holder import Liveness
from kubectl_localpv.model.storage import Storage
from kubectl_localpv.move.record import End
from kubectl_localpv.rebind import reusable
from kubectl_localpv.text import listing, size

SOURCE_HEALTH = ("", Health.FAILING, Health.READ_ONLY)  # With any other, the PV's path may not lead to its data.
_KNOWN_CONTROLLERS = ("StatefulSet", "ReplicaSet", "ReplicationController")


@frozen(kw_only=True)
class Wish:
    """Where the user wants the data. What is empty or 0 is left to the plan."""

    node: str = ""
    storage_class: str = ""
    size: int = 0
    off_nodes: Collection[str] = ()  # These nodes and drives are being emptied.
    off_drives: Collection[str] = ()


@frozen(kw_only=True)
class Case:
    """A bound claim, and its surroundings."""

    document: Json
    volume: PersistentVolume
    storage: Storage
    pod_documents: Sequence[Json]  # These are the namespace's pods, without those of moves, and its sets.
    sets: Sequence[Json]
    drives: Sequence[LocalDrive]
    liveness: Liveness

    @cached_property
    def claim(self) -> Claim:
        return Claim.decode(self.document)

    @cached_property
    def node(self) -> str:
        return self.storage.nodes.node_of(self.volume)

    @cached_property
    def replica(self) -> Replica | None:
        return replica_of(self.claim.name, self.sets)

    @cached_property
    def namespace_pods(self) -> list[Pod]:
        return list(map(Pod.decode, self.pod_documents))

    @cached_property
    def workload(self) -> Workload:
        deleted = [name for name, claim in self.storage.claims.items() if claim.deleting]
        return Workload.of(self.claim.name, self.namespace_pods, self.sets, deleted)

    @cached_property
    def pods(self) -> list[Pod]:
        return [pod for pod in self.workload.pods if not pod.finished]

    @cached_property
    def pod_specs(self) -> list[Json]:
        """Those of the pods that will have to run at the destination."""
        if self.pods or not (self.replica and self.replica.wanted):
            return [pod.spec for pod in self.pods]
        volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in self.replica.claim_names]
        return [self.replica.pod_spec | {"volumes": [*self.replica.pod_spec.get("volumes", ()), *volumes]}]

    @cached_property
    def other_claims(self) -> list[Claim]:
        used = {name for spec in self.pod_specs for name in claimed_volumes(spec).values()} - {self.claim.name}
        return [self.storage.claims[name] for name in sorted(used) if name in self.storage.claims]

    def agent_has_lapsed(self, node: str, storage_class: str) -> bool:
        return self.liveness.of(node, storage_class) is False


def carried_over(claim: Json) -> Json:
    """The manifest that makes the claim again. It keeps its owners, so that a retention policy still covers it."""
    manifest = reusable(claim)
    owners = [owner | {"blockOwnerDeletion": False} for owner in claim["metadata"].get("ownerReferences", ())]
    manifest["metadata"] |= {"ownerReferences": owners} if owners else {}
    return manifest


def is_there_already(case: Case, wish: Wish) -> bool:
    """Whether the claim has all that the flags ask for, as when the same command is run a second time."""
    claim = case.claim
    has_size = wish.size in (0, claim.size) and case.volume.capacity >= wish.size
    asked = bool(wish.node or wish.storage_class or wish.size) and not (wish.off_nodes or wish.off_drives)
    return asked and wish.node in ("", case.node) and wish.storage_class in ("", claim.storage_class) and has_size


def refusals(case: Case) -> Iterator[str]:
    """--force does not lift these."""
    claim, volume, meta = case.claim, case.volume, case.document["metadata"]
    if volume.health.code not in SOURCE_HEALTH:
        yield f"{volume.name} is {volume.health}, so it cannot be read; see kubectl localpv explain pv/{volume.name}"
    if volume.deleting:
        yield f"{volume.name} is being deleted"
    if case.node not in case.storage.nodes.reaching(volume):
        yield f"no Node reaches {volume.name} as its own; see kubectl localpv explain pv/{volume.name}"
    elif case.agent_has_lapsed(case.node, volume.storage_class):
        yield f"{case.node} has no live agent; see kubectl localpv explain node/{case.node}"
    if any(owner["kind"] == "Pod" for owner in meta.get("ownerReferences", ())):
        yield f"{claim} belongs to a pod, and is deleted when that stops"
    if others := [name for name in meta.get("finalizers", ()) if name != "kubernetes.io/pvc-protection"]:
        yield f"{claim} has to be made again, and the finalizer {others[0]} would keep it; remove that first"
    if bare := [pod.name for pod in case.pods if not pod.controller]:
        yield f"nothing would make the pod {listing(bare)} again; delete it, move the claim, and create it again"
    if deleted := [other.name for other in case.other_claims if other.deleting]:
        yield f"the pod's claim {deleted[0]} was deleted, and would go with the pod; restore it first"
    for name in own_names.source_claim(claim.name), own_names.destination_claim(claim.name):
        if name in case.storage.claims:
            yield f"the claim {name} is left from an earlier move; wait until it has gone, or delete it"


def objections(case: Case) -> Iterator[str]:
    """Each of these needs --force."""
    if (down := case.workload.replicas_down) and any(pod.ready for pod in case.pods):
        yield f"not every other replica is Ready ({listing(down)})"
    owned = [case.document, *([case.replica.stateful_set] if case.replica else [])]
    managers = {f"{o['kind']} {o['name']}" for each in owned for o in each["metadata"].get("ownerReferences", ())}
    managers |= {pod.controller for pod in case.pods if pod.controller}
    if unknown := sorted(each for each in managers if each.split()[0] not in _KNOWN_CONTROLLERS):
        yield f"{listing(unknown)} manages the workload, and might make an empty claim during the move; pause it first"


def destination(case: Case, wish: Wish, promised: Sequence[End] = ()) -> End:
    """The best place for the data. `promised` are the destinations of the claims that are moved before this one."""
    storage, claim = case.storage, case.claim
    name = wish.storage_class or claim.storage_class
    if wish.node and wish.node not in storage.nodes.by_name:
        raise UsageError(f"there is no Node {wish.node}")
    if storage.provisioner(name) or not (name in storage.classes or storage.of_class(name)):
        raise UsageError(
            f'"{name}" is not a class of local volumes; choose one with --class, from kubectl localpv capacity'
        )
    needed = wish.size or max(claim.size, case.volume.capacity)
    selector = claim.selector if name == claim.storage_class else {}
    wanted = replace(claim, storage_class=name, size=needed, selector=selector, volume="", uid="", data_source="")
    if storage.is_on_demand(name) and (reason := why_not_served(wanted, storage.classes[name])):
        raise UsageError(f"no volume would be made for {claim}: {reason}")

    free = _free_volumes(case, wanted, wish, promised)
    nodes = [storage.nodes.by_name[wish.node]] if wish.node else list(storage.nodes.by_name.values())
    places, reasons = [], []
    for node in nodes:
        place = _place_on(node, case, wanted, wish, free.get(node.name, []), promised)
        if reason := _against_node(node, case, wish) if place or wish.node else "":
            reasons.append(f"{node.name} {reason}")
        elif place:
            places.append(place)
    if places:
        peers = {pod.node for pod in case.namespace_pods if set(pod.claims) & set(case.workload.other_claims)}
        return min(places, key=lambda end: (end.node != case.node, end.node in peers, end.node))
    if reasons:
        raise UsageError(f"{claim} has nowhere to go: {listing(reasons, 3)}")
    sizes = [volume.capacity for node in nodes for volume in free.get(node.name, ())]
    largest = max([*sizes, *(fit.largest_on_demand(node, name, storage) for node in nodes)], default=0)
    lack = f'the class "{name}" offers no other {claim.mode} volume of {size(needed)} on {wish.node or "any node"}'
    if 0 < largest < needed:
        raise UsageError(
            f"{lack}: the largest is {size(largest)}; if the data fits in that, pass --size {size(largest)}"
        )
    raise UsageError(f"{lack}; see kubectl localpv capacity")


def _free_volumes(case: Case, wanted: Claim, wish: Wish, promised: Sequence[End]) -> dict[str, list[PersistentVolume]]:
    """By node, and smallest first. They suit the claim in all but size, and are on another drive than the source."""
    left = (d for d in case.drives if d.name in wish.off_drives or case.volume.name in d.status.volumes)
    same_place = wanted.storage_class == case.claim.storage_class and not wish.size
    avoided = {name for drive in left if same_place or drive.name in wish.off_drives for name in drive.status.volumes}
    avoided |= {end.volume for end in promised}
    found: dict[str, list[PersistentVolume]] = {}
    for volume in sorted(case.storage.of_class(wanted.storage_class), key=lambda each: (each.capacity, each.name)):
        # The stamp of a PV that was handed on with its data starts with the UID of the claim that it had.
        handed_on = claim_in(stamp_on(volume))
        usable = volume.path and not (volume.claim or volume.deleting or volume.health or handed_on)
        if usable and volume.name not in avoided and fit.mismatches(wanted, volume).keys() <= {"TooSmall"}:
            for node in case.storage.nodes.reaching(volume):
                found.setdefault(node, []).append(volume)
    return found


def _place_on(
    node: Node, case: Case, wanted: Claim, wish: Wish, free: Sequence[PersistentVolume], promised: Sequence[End]
) -> End | None:
    place = End(node=node.name, storage_class=wanted.storage_class, size=wanted.size)
    if volume := next((each for each in free if each.capacity >= wanted.size), None):
        return replace(place, volume=volume.name)
    under = [drive for drive in case.drives if case.volume.name in drive.status.volumes]
    same_pool = (node.name, wanted.storage_class) == (case.node, case.claim.storage_class)
    if same_pool and (wish.off_drives or not wish.size) and not any(drive.spec.out_of_service for drive in under):
        return None  # The agent might make the new volume on the very drive that the data is to leave.
    earlier = [
        replace(wanted, storage_class=end.storage_class, size=end.size)
        for end in promised
        if end.node == node.name and not end.volume
    ]
    return place if fit.made_on_demand([wanted], node, case.storage, earlier) else None


def _against_node(node: Node, case: Case, wish: Wish) -> str:
    """Why the workload could not come back there. CPU and memory are not considered."""
    if node.name in wish.off_nodes:
        return "is the node that is being emptied"
    if case.agent_has_lapsed(node.name, wish.storage_class or case.claim.storage_class):
        return "has no live agent"
    for other in case.other_claims:
        if (volume := case.storage.volumes.get(other.volume)) and not fit.reaches(node, volume):
            return (
                f"does not reach the pod's other claim {other.name} (scale the workload to zero, and move each claim)"
            )
    for document in case.pod_documents:
        if document["metadata"]["uid"] in {pod.uid for pod in case.pods} and _has_node_name(document):
            return "cannot have a pod that sets nodeName (scale the workload to zero first)"
    own = {pod.uid for pod in case.workload.pods}
    others = [pod for pod in case.namespace_pods if pod.uid not in own]
    for pod in case.pods or [Pod(name="", spec=spec) for spec in case.pod_specs or [{}]]:
        if reason := fit.objection(node, pod.spec) or fit.anti_affinity(node, pod, others, case.storage.nodes):
            return reason
    return ""


def _has_node_name(pod: Json) -> bool:
    """Whether the pod was created with its node. The scheduler's binding leaves no entry for that field."""
    entries = pod["metadata"].get("managedFields", ())
    return any("f:nodeName" in entry.get("fieldsV1", {}).get("f:spec", {}) for entry in entries)
