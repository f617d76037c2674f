"""What keeps a claim from binding or being used. Nothing here has effects."""

from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher

from common.contract.objects import Claim, Node
from common.contract.pod import Pod
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume
from common.runtime.frozen import frozen
from kubectl_localpv.classify import agent, fit, on_demand, remedies
from kubectl_localpv.classify import drive as drives
from kubectl_localpv.classify import volume as volumes
from kubectl_localpv.classify.finding import NODE_CLOSED, ClusterView, Finding, finding
from kubectl_localpv.model import own_names
from kubectl_localpv.model.storage import Storage
from kubectl_localpv.text import listing

_MOST_SHOWN = 3
_FILESYSTEM_OVERHEAD = 0.1


@frozen
class Case:
    claim: Claim
    pod: Pod | None  # This is one of the pods that use the claim.
    storage: Storage
    cluster: ClusterView

    def kubectl(self, *words: str) -> str:
        return self.cluster.kubectl(*words, "-n", self.claim.namespace)

    @property
    def pod_claims(self) -> list[Claim]:
        known = self.storage.claims
        return [known[name] for name in self.pod.claims if name in known] if self.pod else [self.claim]

    def objection(self, node: Node) -> str:
        """Why the pod may not run there."""
        if not (pod := self.pod):
            return ""
        others = (other for other in self.storage.pods if other.uid != pod.uid)
        reasons = fit.objection(node, pod.spec), fit.anti_affinity(node, pod, others, self.storage.nodes)
        return " and ".join(filter(None, reasons))


def diagnose(case: Case) -> list[Finding]:
    """There are no findings for a claim that is bound to a sound volume."""
    claim = case.claim
    own = case.storage.volumes.get(claim.volume)
    at_risk = volumes.about_to_be_released(own, case.cluster) if own and claim.deleting else None
    if moving := _moving(case):
        return [*filter(None, [at_risk]), moving]
    earlier = left_behind(ClaimRef(claim.namespace, claim.name), case.cluster)
    return list(dict.fromkeys([*filter(None, [at_risk]), *earlier, *_obstacles(case)]))


def left_behind(name: ClaimRef, cluster: ClusterView) -> list[Finding]:
    """The data of deleted claims of this name that is about to be wiped."""
    doomed = (volume for volume in cluster.volumes.values() if volume.wipe_at and str(volume.claim) == str(name))
    return [volumes.about_to_be_wiped(volume, cluster.kubectl) for volume in doomed]


def _moving(case: Case) -> Finding | None:
    """During a move the claim is deleted or unbound on purpose, and the usual remedies for that would do harm."""
    claim, name = case.claim, case.claim.name
    if own_names.source_claim(name) in case.storage.claims:
        move = ("localpv", "move", f"pvc/{name}")
        return finding(
            "Moving",
            f"{claim} is being moved to another volume. Its pods cannot start during the last copy.",
            ("If that command is no longer running, go on with", case.kubectl(*move)),
            ("Or go back to the source", case.kubectl(*move, "--abort")),
        )
    if name.startswith(own_names.MOVE_PREFIX) and claim.phase != "Bound":
        records = case.kubectl("get", "configmaps", "-l", own_names.MOVE)
        return finding("Moving", f"{claim} is a temporary claim of a move.", ("See which moves are under way", records))
    return None


def _obstacles(case: Case) -> list[Finding]:
    claim = case.claim
    if claim.deleting and case.pod:
        delete = ("To let it go", case.kubectl("delete", "pod", case.pod.name, "--wait=false"))
        return [
            finding("Terminating", f"{claim} was deleted, and stays while the pod {case.pod.name} uses it.", delete)
        ]
    if claim.deleting:
        show = ("See whose they are", case.kubectl("describe", "pvc", claim.name))
        return [finding("Terminating", f"{claim} was deleted, and waits for its finalizers.", show)]
    if claim.volume:
        return _with_volume(case)
    if provisioner := case.storage.provisioner(claim.storage_class):
        show = ("See what it reports", case.kubectl("describe", "pvc", claim.name))
        return [finding("NotLocal", f"Volumes of the class {claim.storage_class} are made by {provisioner}.", show)]
    if claim.storage_class not in case.storage.classes and not case.storage.of_class(claim.storage_class):
        return [_no_class(case)]
    return _pending(case)


def _with_volume(case: Case) -> list[Finding]:
    claim, volume = case.claim, case.storage.volumes.get(case.claim.volume)
    if volume is None or (not volume.unclaimed and not volume.released and not fit.is_reserved(volume, claim)):
        fate = f"belongs to {volume.claim}" if volume else "does not exist"
        command = volumes.delete_claim(ClaimRef(claim.namespace, claim.name), case.cluster.kubectl)
        delete = ("To start afresh, delete the claim and its pod, and make them again", command)
        return [finding("VolumeLost", f"{claim} names the PV {claim.volume}, which {fate}.", delete)]
    problems = fit.mismatches(claim, volume)
    if not volume.claim and volume.storage_class != claim.storage_class:
        problems["WrongClass"] = f'is of the class "{volume.storage_class}", not "{claim.storage_class}"'
    if claim.phase != "Bound" and problems:
        return [_mismatch(case, volume, problems)]
    found = _about_volume(case, volume) if volume.path else []
    if volume.path and claim.phase == "Bound" and claim.size > volume.capacity:
        found = [entry for entry in found if entry.cause != "AgentWaiting"]  # The next finding quotes the agent too.
        found.append(on_demand.growth(claim, volume, case.cluster.kubectl))
    if case.pod and not case.pod.node and (nodes := fit.pinned_nodes([claim], case.storage)):
        found = [*_closed_nodes(case, case.pod, nodes), *found]
    if not found and claim.phase != "Bound":
        return [_should_bind(case, volume)]
    return found


def _about_volume(case: Case, volume: PersistentVolume) -> list[Finding]:
    """The PV's own findings, changed so that a remedy gives its data to this claim only."""
    keep = case.cluster.kubectl("localpv", "release", volume.name, "--keep-data", "--claim", str(case.claim))
    if volume.wipe_at and str(volume.claim) != str(case.claim):
        return [volumes.space_kept(volume, case.cluster.kubectl)]
    found = []
    for entry in volumes.diagnose(volume, case.cluster):
        if entry.cause in ("Held", "Retained"):
            entry = finding(
                entry.cause, entry.message, ("To give it to this claim with its data", keep), *entry.remedies[1:]
            )
        if not (entry.cause == "Reserved" and fit.is_reserved(volume, case.claim)):
            found.append(entry)
    return found


def _no_class(case: Case) -> Finding:
    claim = case.claim
    local = sorted({volume.storage_class for volume in case.storage.volumes.values() if volume.path} - {""})
    asked = f"the class {claim.storage_class}, which does not exist" if claim.storage_class else "no class"
    if not local:
        look = ("See which classes there are", case.cluster.kubectl("get", "storageclasses"))
        return finding("NoClass", f"{claim} names {asked}, and there are no local volumes.", look)
    message = f"{claim} names {asked}. Local volumes are in {listing(local)}."
    nodes = {node.name for node in _usable_nodes(case)}

    def merit(volume: PersistentVolume) -> tuple[bool, bool, float]:
        usable = fit.is_free(volume, claim) and not nodes.isdisjoint(case.storage.nodes.reaching(volume))
        likeness = SequenceMatcher(None, claim.storage_class, volume.storage_class).ratio()
        return usable, not fit.mismatches(claim, volume), likeness

    best = max((volume for volume in case.storage.volumes.values() if volume.path and volume.storage_class), key=merit)
    how, spec = remedies.corrections(best, ["WrongClass"])
    return finding("NoClass", message, *remedies.remake(claim, case.pod, how, spec, case.cluster.kubectl))


def _usable_nodes(case: Case) -> list[Node]:
    nodes = fit.pinned_nodes(case.pod_claims, case.storage)
    return [node for node in nodes if not case.objection(node)]


def _pending(case: Case) -> list[Finding]:
    claim, pod, storage = case.claim, case.pod, case.storage
    nodes = fit.pinned_nodes(case.pod_claims, storage)
    made_to_order = storage.is_on_demand(claim.storage_class) and not any(
        fit.is_free(volume, claim) and not fit.mismatches(claim, volume)
        for volume in storage.of_class(claim.storage_class)
    )
    if made_to_order and (found := on_demand.before_scheduling(claim, pod, storage, case.cluster)):
        return found
    if not nodes:
        return _pinned_nowhere(case)
    if pod and (closed := _closed_nodes(case, pod, nodes)):
        return [*closed, *(entry for entry in _on_nodes(case, nodes) if entry.cause != "NotScheduled")]
    usable = _usable_nodes(case)
    found = _on_nodes(case, usable)
    if pod and len(usable) < len(nodes) and found[0].cause != "NotScheduled":
        found = [*_closed_nodes(case, pod, _with_a_volume(case, nodes)), *found]
    return found


def _with_a_volume(case: Case, nodes: Sequence[Node]) -> list[Node]:
    """Those that have a free volume for the claim, or room to make one."""
    near = _volumes_by_node(case, nodes)
    return [node for node in nodes if _plan([case.claim], node, near[node.name], case.storage)]


def _on_nodes(case: Case, nodes: Sequence[Node]) -> list[Finding]:
    """How the claim stands if its pod may run on these nodes."""
    claim, pod, storage = case.claim, case.pod, case.storage
    near = _volumes_by_node(case, nodes)
    unbound = [other for other in case.pod_claims if not other.volume and not storage.provisioner(other.storage_class)]
    plans = {node.name: _plan(unbound, node, near[node.name], storage) for node in nodes}
    if whole := next((node for node, plan in plans.items() if len(plan) == len(unbound)), None):
        if volume := plans[whole][claim.name]:
            return [_should_bind(case, volume)]
        return [on_demand.with_room(claim, pod, whole, storage, case.cluster.kubectl)]
    if partial := next((node for node, plan in plans.items() if claim.name in plan), None):
        other = next(other for other in unbound if other.name not in plans[partial])
        fits = f"{volume.name} fits" if (volume := plans[partial][claim.name]) else "A new volume fits"
        message = f"{fits}, but its node has nothing for the pod's other claim {other.name}."
        return [finding("OtherClaim", message, ("See why", case.kubectl("localpv", "explain", f"pvc/{other.name}")))]
    if storage.is_on_demand(claim.storage_class):
        return on_demand.without_room(claim, nodes, storage, case.cluster)
    candidates = {v.name: v for on_node in near.values() for v in on_node if v.storage_class == claim.storage_class}
    return _nothing_fits(case, nodes, list(candidates.values()))


def _plan(
    claims: Sequence[Claim], node: Node, near: Sequence[PersistentVolume], storage: Storage
) -> dict[str, PersistentVolume | None]:
    """The claims that the node can serve together, each with its free volume, or with None if one is made for it."""
    free = fit.assign(claims, near)
    made = fit.made_on_demand((claim for claim in claims if claim.name not in free), node, storage)
    return {**free, **dict.fromkeys(claim.name for claim in made)}


def _volumes_by_node(case: Case, nodes: Sequence[Node]) -> dict[str, list[PersistentVolume]]:
    near: dict[str, list[PersistentVolume]] = {node.name: [] for node in nodes}
    classes = {claim.storage_class for claim in case.pod_claims if not claim.volume}
    for volume in case.storage.volumes.values():
        for name in case.storage.nodes.reaching(volume) if volume.storage_class in classes else ():
            if name in near:
                near[name].append(volume)
    return near


def _pinned_nowhere(case: Case) -> list[Finding]:
    taken = [v for v in case.storage.volumes.values() if any(fit.is_reserved(v, claim) for claim in case.pod_claims)]
    if lost := [volume for volume in taken if volume.path and not case.storage.nodes.reaching(volume)]:
        return volumes.diagnose(lost[0], case.cluster)
    places = (
        listing([f"{v.claim} on {case.storage.nodes.node_of(v)}" for v in taken if v.terms]) or "there are no Nodes"
    )
    show = ("Delete the claim whose data you do not need. To see them", case.kubectl("localpv", "list"))
    return [finding("NoCommonNode", f"No Node reaches all the volumes that are needed together: {places}.", show)]


def _closed_nodes(case: Case, pod: Pod, nodes: Sequence[Node]) -> list[Finding]:
    """A finding if the pod may run on none of them."""
    objections = {node.name: case.objection(node) for node in nodes}
    if not nodes or not all(objections.values()):
        return []
    ways = [("Compare the pod with that Node", case.cluster.kubectl("describe", "node", nodes[0].name))]
    if cordoned := next((node for node in nodes if node.cordoned), None):
        ways = [("To open it again", case.cluster.kubectl("uncordon", cordoned.name))]
    message = f"The pod {pod.name} has no Node to run on"
    if case.claim.phase == "Bound" and len(nodes) == 1:
        message = f"The volume of {case.claim} pins the pod {pod.name} to {nodes[0].name}"
        if pod.controller:  # Nothing would create any other pod again after a move.
            move = case.kubectl("localpv", "move", f"pvc/{case.claim.name}")
            ways.append(("Or move the volume, with its data, to a node where the pod may run", move))
    elif len(nodes) < len(fit.pinned_nodes(case.pod_claims, case.storage)):
        message = f"The pod {pod.name} may not run where a volume for {case.claim} is free"
    reasons = listing([f"{name} {objection}" for name, objection in objections.items()])
    return [finding(NODE_CLOSED, f"{message}: {reasons}.", *ways)]


def _should_bind(case: Case, volume: PersistentVolume) -> Finding:
    fits = f"{volume.name} fits {case.claim}"
    if case.pod:
        message = f"{fits}, so storage is not what holds up the pod {case.pod.name}. {case.pod.problem}".strip()
        return finding("NotScheduled", message, ("To see what does", case.kubectl("describe", "pod", case.pod.name)))
    entry = case.storage.classes.get(case.claim.storage_class)
    if entry and entry.waits_for_pod and not case.claim.volume and not volume.claim:
        start = ("Start a pod that mounts it", case.kubectl("apply", "-f", "POD.yaml"))
        return finding("NoPod", f"{fits}, but its class binds a claim only once a pod uses it.", start)
    wait = case.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", f"pvc/{case.claim.name}")
    return finding("Binding", f"{fits}, and Kubernetes has yet to bind them.", ("To wait for that", wait))


def _nothing_fits(case: Case, nodes: Sequence[Node], candidates: Sequence[PersistentVolume]) -> list[Finding]:
    claim = case.claim
    where = listing([node.name for node in nodes])
    if case.pod and len(nodes) < len(case.storage.nodes.by_name):
        where += f", where the pod {case.pod.name} must run"
    free = [volume for volume in candidates if fit.is_free(volume, claim)]
    found = []
    if unsuitable := [volume for volume in free if fit.mismatches(claim, volume)]:
        nearest = min(
            unsuitable, key=lambda volume: (len(fit.mismatches(claim, volume)), -volume.capacity, volume.name)
        )
        found.append(_mismatch(case, nearest, fit.mismatches(claim, nearest)))
    suitable = [volume for volume in candidates if volume.path and not fit.mismatches(claim, volume)]
    stuck = [volume for volume in suitable if volume.released or volume.held or volume.claim == NOT_OFFERED]
    for volume in stuck[:_MOST_SHOWN]:
        found += _about_volume(case, volume)
    if not unsuitable:
        taken = f"The pod's other claims need the {len(free)} free." if free else f"{len(candidates)} there, none free."
        message = f"No volume of the class {claim.storage_class} is left on {where}. {taken}"
        show = case.cluster.kubectl("localpv", "list", "--class", claim.storage_class)
        remedy = (
            "Mount or link another disk in the class's folder there, or delete a claim. To list them",
            show,
        )
        if not candidates:
            message = f"The class {claim.storage_class} has no volume on {where}."
            remedy = agent.check_the_folders(case.cluster.kubectl)
        idle = agent.idle_rule(claim.storage_class, (node.name for node in nodes), case.cluster)
        found = [*idle, *([finding("NoneFree", message, remedy)] if candidates or not idle else []), *found]
    found += _withdrawn(case, {node.name for node in nodes})
    found += volumes.refused_creates((node.name for node in nodes), case.cluster)
    # In a large cluster most nodes have no agent on purpose.
    if len(nodes) <= _MOST_SHOWN:
        found += filter(None, (agent.missing(node.name, case.cluster, claim.storage_class) for node in nodes))
    return list(dict.fromkeys(found))


def _withdrawn(case: Case, nodes: Collection[str]) -> list[Finding]:
    """The drives that would have a free volume of the claim's class on those nodes, were they in service."""
    near = (d for d in case.cluster.drives if d.status.node in nodes and case.claim.storage_class in d.status.classes)
    idle = [drive for drive in near if drives.offers_nothing(drive) and drive.status.withdrawn_volumes]
    return [entry for drive in idle[:_MOST_SHOWN] for entry in drives.diagnose(drive, case.cluster.kubectl)]


def _mismatch(case: Case, volume: PersistentVolume, problems: Mapping[str, str]) -> Finding:
    claim, kubectl = case.claim, case.cluster.kubectl
    node = case.storage.nodes.node_of(volume)
    nearest = f"The nearest free volume, {volume.name}{node and ' on '}{node},"
    message = f"{f'Its PV {volume.name}' if claim.volume else nearest} {' and '.join(problems.values())}."
    if volume.mode == "Filesystem" and 0 < claim.size - volume.capacity < claim.size * _FILESYSTEM_OVERHEAD:
        message += " A filesystem is smaller than its disk: 1 GiB gives about 975Mi."
    # A claim that names its PV can use no other, so there it would not help to add a volume.
    keep = [] if claim.volume else [remedies.add_volume(claim, kubectl)]
    remake = remedies.remake(claim, case.pod, *remedies.corrections(volume, problems), kubectl)
    return finding(next(iter(problems)), message, *keep, *remake)
