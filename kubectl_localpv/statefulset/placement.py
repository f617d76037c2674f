"""Whether every replica can have its new claims where it has to run. Nothing here has effects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from common.contract.objects import Claim, Node
from common.contract.on_demand import why_not_served
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from kubectl_localpv.classify import fit
from kubectl_localpv.model.storage import Storage
from kubectl_localpv.statefulset.manifest import templates
from kubectl_localpv.statefulset.replicas import claims_of
from kubectl_localpv.text import listing, size


@dataclass(slots=True)
class Placement:
    choices: list[str] = field(default_factory=list)  # Each line says which volume a claim is expected to get.
    problems: list[str] = field(default_factory=list)


def claim_manifest(template: Json, pod: str, namespace: str) -> Json:
    """The claim that the controller makes from a template."""
    named = {"name": f"{template['metadata'].get('name', '')}-{pod}", "namespace": namespace}
    metadata = {key: template["metadata"].get(key, {}) for key in ("labels", "annotations")} | named
    return {"metadata": metadata, "spec": template["spec"]}


def place(wanted: Json, names: Iterable[str], pods: Mapping[str, Pod], storage: Storage) -> Placement:
    """Takes the replicas in the order in which they will be made, since each uses up volumes."""
    placer = _Placer(wanted, storage)
    for name in names:
        placer.place(name, pods.get(name))
    return placer.result


class _Placer:
    def __init__(self, wanted: Json, storage: Storage) -> None:
        self.result = Placement()
        self._wanted = wanted
        self._storage = storage
        self._taken: set[str] = set()
        self._promised: dict[str, list[Claim]] = {}  # These claims will have their volumes made on each node.
        self._near: dict[str, list[PersistentVolume]] = {name: [] for name in storage.nodes.by_name}
        unbound = {claim.uid for claim in storage.claims.values() if claim.phase != "Bound"}
        for volume in storage.volumes.values():
            if not volume.claim_uid or volume.claim_uid in unbound:
                for node in storage.nodes.reaching(volume):
                    self._near[node].append(volume)

    def place(self, name: str, pod: Pod | None) -> None:
        claims = self._claims(name)
        unbound = [c for c in claims if c.phase != "Bound" and not self._storage.provisioner(c.storage_class)]
        pinned = fit.pinned_nodes(claims, self._storage)
        if problem := self._unusable(name, claims, unbound) or self._closed(name, pinned):
            self.result.problems += [] if problem in self.result.problems else [problem]
            return
        spec = self._wanted["spec"]["template"]["spec"]
        nodes = [node.name for node in pinned if not fit.objection(node, spec)]
        nodes.sort(key=lambda node: not (pod and pod.node == node))
        node, chosen, made = max((self._serve(unbound, node) for node in nodes), key=lambda c: len(c[1]) + len(c[2]))
        self._promised.setdefault(node, []).extend(made)
        self._taken |= {volume.name for volume in chosen.values()}
        for claim in unbound:
            if volume := chosen.get(claim.name):
                self.result.choices.append(f"{claim.name} can have {volume.name} ({size(volume.capacity)}) on {node}")
            elif claim in made:
                self.result.choices.append(f"{claim.name} can have a new volume ({size(claim.size)}) on {node}")
            else:
                where = f"{node} lacks" if len(nodes) == 1 else f"each of {listing(nodes)} lacks"
                self.result.problems.append(f"{where} {self._lack(claim, node)}")

    def _serve(self, claims: Sequence[Claim], node: str) -> tuple[str, dict[str, PersistentVolume], list[Claim]]:
        """The node, the free volumes that the claims would take there, and the claims that would get new ones."""
        chosen, storage = fit.assign(claims, self._left(node)), self._storage
        rest = [claim for claim in claims if claim.name not in chosen]
        return (
            node,
            chosen,
            fit.made_on_demand(rest, storage.nodes.by_name[node], storage, self._promised.get(node, ())),
        )

    def _left(self, node: str) -> list[PersistentVolume]:
        return [volume for volume in self._near[node] if volume.name not in self._taken]

    def _claims(self, pod: str) -> list[Claim]:
        known, namespace = self._storage.claims, self._wanted["metadata"]["namespace"]
        made = [claim_manifest(template, pod, namespace) for template in templates(self._wanted).values()]
        claims = {claim.name: claim for claim in (Claim.decode(entry, self._storage.default_class) for entry in made)}
        claims |= {name: known[name] for name in claims_of(self._wanted, pod).values() if name in known}
        return list(claims.values())

    def _unusable(self, pod: str, claims: Sequence[Claim], unbound: Sequence[Claim]) -> str:
        for claim in claims:
            if claim.deleting or claim.phase == "Lost":
                state = "being deleted" if claim.deleting else "Lost"
                return f"{pod} could not start again: its claim {claim.name} is {state}"
        for claim in unbound:
            entry, volumes = self._storage.classes.get(claim.storage_class), self._storage.of_class(claim.storage_class)
            settled = claim.volume or any(fit.is_reserved(volume, claim) for volume in volumes)
            on_demand = entry and not settled and self._storage.is_on_demand(entry.name)
            if entry and on_demand and (reason := why_not_served(claim, entry)):
                return f"no volume would be made for {claim.name}: {reason}"
            if not (entry and entry.waits_for_pod) and not settled and any(volume.terms for volume in volumes):
                return (
                    f'the class "{claim.storage_class}" would bind a new claim at once, to a volume on any node: '
                    "it needs a StorageClass with volumeBindingMode WaitForFirstConsumer"
                )
        return ""

    def _closed(self, pod: str, nodes: Sequence[Node]) -> str:
        objections = {node.name: fit.objection(node, self._wanted["spec"]["template"]["spec"]) for node in nodes}
        if not all(objections.values()):
            return ""
        reasons = listing([f"{node} {objection}" for node, objection in objections.items()])
        return f"{pod} could not start again: {reasons or 'no Node reaches all its volumes'}"

    def _lack(self, claim: Claim, node: str) -> str:
        if self._storage.is_on_demand(name := claim.storage_class):
            largest = size(fit.largest_on_demand(self._storage.nodes.by_name[node], name, self._storage))
            room = f'room for the {size(claim.size)} of {claim.name} in the class "{name}"'
            return f"{room} (the largest volume on offer is {largest}, before any other new claim)"
        need = f'a free {claim.mode} volume of {size(claim.size)} in the class "{claim.storage_class}" for {claim.name}'
        need += ", which exists already and keeps its own request" if claim.uid else ""
        free = [v for v in self._left(node) if v.storage_class == claim.storage_class and fit.is_free(v, claim)]
        if not (unsuitable := [volume for volume in free if fit.mismatches(claim, volume)]):
            return need
        nearest = min(unsuitable, key=lambda volume: (len(fit.mismatches(claim, volume)), -volume.capacity))
        return f"{need} ({nearest.name} {' and '.join(fit.mismatches(claim, nearest).values())})"
