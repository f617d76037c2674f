"""Reads everything that `status` judges. What the user may not read is noted, and the rest is still read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from typing import TypeVar

from common.contract import names
from common.contract.drive import DRIVES, LocalDrive
from common.contract.objects import Claim, Node
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Forbidden, NotFound
from common.kube.resources import (
    CAPACITIES,
    CLAIMS,
    CONFIG_MAPS,
    DAEMON_SETS,
    DEPLOYMENTS,
    EVENTS,
    LEASES,
    NAMESPACES,
    NODES,
    PODS,
    STORAGE_CLASSES,
    VOLUMES,
    Resource,
)
from kubectl_localpv.model import own_names
from kubectl_localpv.model.installation import Installation, WaitingPod, Workload
from kubectl_localpv.model.storage import NodeIndex, Storage
from kubectl_localpv.observe.agents import read_holders
from kubectl_localpv.observe.fullness import read_fullness
from kubectl_localpv.observe.permissions import Need
from kubectl_localpv.observe.rejections import last_agent_write, read_rejections
from kubectl_localpv.observe.storage import read_advertised, read_classes
from kubectl_localpv.text import listing

T = TypeVar("T")

OURS = {"labelSelector": own_names.PART_OF}
WAITING_AFTER = timedelta(minutes=2)  # A pod that has had no node for less time is not a problem yet.
MOST_NAMESPACES = 5  # Explaining a waiting pod takes two lists of its namespace, and then a pass over all volumes.
MOST_WAITING_PODS = 10
_POLICIES, _BINDINGS = (
    Resource("admissionregistration.k8s.io", "v1", plural, kind)
    for plural, kind in (
        ("validatingadmissionpolicies", "ValidatingAdmissionPolicy"),
        ("validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding"),
    )
)
_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews", "SubjectAccessReview")
# A daemon may go for days without using one of these, and so cannot report that it lacks it.
_AGENT_NEEDS = (
    Need("get list watch create patch delete", VOLUMES),
    Need("get", CLAIMS),
    Need("get list watch", NODES),
    Need("list watch", STORAGE_CLASSES),
    Need("create", EVENTS),
    Need("get list watch create patch delete", DRIVES),
    Need("patch", DRIVES, subresource="status"),
)


def read_installation(api: Api) -> Installation:
    """The lists are asked for together, so that the server encodes one while this program decodes another."""
    gaps: list[str] = []

    def allowed(what: str, reading: Future[T]) -> T | None:
        try:
            return reading.result()
        except Forbidden as error:
            gaps.append(f"{what}: {error}")
            return None

    with ThreadPoolExecutor(4) as pool:
        start = pool.submit
        volumes = start(_read_volumes, api)
        nodes = start(lambda: NodeIndex(map(Node.decode, api.items_quickly(NODES, metadata_only=True))))
        deleted, drives = start(_read_deleted_claims, api), start(_read_drives, api)
        agents, controllers = start(read_holders, api, names.NODE), start(read_holders, api, names.CONTROLLER)
        daemon_sets, deployments = start(_read_workloads, api, DAEMON_SETS), start(_read_workloads, api, DEPLOYMENTS)
        policies, rejections = start(_read_policies, api), start(read_rejections, api)
        moves = start(lambda: list(api.items(CONFIG_MAPS, query={"labelSelector": own_names.MOVE})))

        by_name, agent_writes = volumes.result()
        storage = Storage(
            volumes=by_name,
            nodes=nodes.result(),
            classes=read_classes(api),
            claims={},
            advertised=read_advertised(api),
        )
        fullness = start(read_fullness, api, [each for each in by_name.values() if each.path], storage.nodes)
        holders = allowed("whether the agents are live, and what they report", agents)
        local = {volume.storage_class for volume in by_name.values() if volume.published}
        local |= {name for each in holders or () if each.report for name in each.report.classes}
        if silent := [each.node for each in holders or () if each.live and not each.report]:
            gaps.append(
                f"the config and the rules on {listing(silent, 3)}: the agents there are too old to report them"
            )
        waiting = start(_read_waiting_pods, api, storage, local, gaps.append)
        found_sets = allowed("the agents' DaemonSets", daemon_sets)
        found_deployments = allowed("the controller's Deployment", deployments)
        checked_sets = start(_with_denials, api, found_sets or (), _needs_of_agents)
        checked_deployments = start(_with_denials, api, found_deployments or (), _needs_of_controller)
        found_drives = allowed("the drives", drives)
        return Installation(
            storage=storage,
            local_classes=local,
            daemon_sets=allowed("the agents' permissions", checked_sets) or found_sets,
            deployments=allowed("the controller's permissions", checked_deployments) or found_deployments,
            agents=holders,
            controllers=allowed("whether the controller is live", controllers),
            drives=found_drives or (),
            lacks_crd=found_drives is None and not drives.exception(),
            policies=allowed("whether node restriction is on", policies),
            rejections=allowed("the agents' refused writes", rejections) or (),
            agent_writes=agent_writes,
            fullness=fullness.result().volumes,
            deleted_claims=allowed("deleted claims that are still in use", deleted) or {},
            waiting_pods=allowed("pods that wait for a volume", waiting) or (),
            moves=allowed("unfinished moves", moves) or (),
            gaps=[*gaps, *filter(None, [fullness.result().gap])],
        )


def _read_volumes(api: Api) -> tuple[dict[str, PersistentVolume], dict[str, datetime | None]]:
    documents = api.items_quickly(VOLUMES)
    volumes = {volume.name: volume for volume in map(PersistentVolume.decode, documents)}
    return volumes, dict(zip(volumes, map(last_agent_write, documents), strict=True))


def _read_drives(api: Api) -> list[LocalDrive] | None:
    """None if their CRD is missing."""
    try:
        return list(map(LocalDrive.decode, api.items_quickly(DRIVES)))
    except NotFound:
        return None


def _read_deleted_claims(api: Api) -> Mapping[str, Claim]:
    """No selector finds those, so this lists the metadata of all claims. One whose namespace is deleted counts."""
    doomed: set[str] = set()
    with suppress(Forbidden):
        terminating = api.items(NAMESPACES, query={"fieldSelector": "status.phase=Terminating"}, metadata_only=True)
        doomed = {each["metadata"]["name"] for each in terminating}
    listed = (each["metadata"] for each in api.items_quickly(CLAIMS, metadata_only=True))
    deleted = (meta for meta in listed if "deletionTimestamp" in meta or meta["namespace"] in doomed)
    documents = (api.get(CLAIMS, meta["name"], meta["namespace"]) for meta in deleted)
    return {claim.volume: replace(claim, deleting=True) for claim in map(Claim.decode, filter(None, documents))}


def _read_workloads(api: Api, resource: Resource) -> list[Workload]:
    def workload(document: Json) -> Workload:
        status = document.get("status", {})
        if resource is DAEMON_SETS:
            wanted, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
        else:
            wanted, ready = document["spec"].get("replicas", 1), status.get("readyReplicas", 0)
        return Workload(document=document, wanted=wanted, ready=ready)

    return list(map(workload, api.items(resource, query=OURS)))


def _read_policies(api: Api) -> list[str]:
    try:
        policies, bindings = (
            {each["metadata"]["name"] for each in api.items(kind, query=OURS, metadata_only=True)}
            for kind in (_POLICIES, _BINDINGS)
        )
    except NotFound:  # Kubernetes has them from 1.30 on.
        return []
    return sorted(policies & bindings)


def _needs_of_agents(agents: Workload) -> Iterator[Need]:
    yield from (*_AGENT_NEEDS, Need("create", LEASES, agents.namespace))


def _needs_of_controller(controller: Workload) -> Iterator[Need]:
    """It reports by itself if it may not list or watch."""
    flags = controller.flags
    yield Need("create", EVENTS)
    if flags.get("storageclass-names") and flags.get("dry-run") != "true":
        yield from (Need("get patch delete", VOLUMES), Need("delete", CLAIMS), Need("get", NODES))
    if flags.get("on-demand-classes"):
        yield from (
            Need("patch", CLAIMS),
            Need("patch", NODES),
            Need("create delete", CAPACITIES, controller.namespace),
        )


def _with_denials(
    api: Api, found: Iterable[Workload], needs_of: Callable[[Workload], Iterable[Need]]
) -> list[Workload]:
    return [replace(each, denied=list(_denied(api, each, needs_of(each)))) for each in found]


def _denied(api: Api, pods: Workload, needs: Iterable[Need]) -> Iterator[str]:
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{pods.namespace}"]
    who = {"user": f"system:serviceaccount:{pods.namespace}:{pods.account}", "groups": groups}
    for need in needs:
        for verb in need.verbs.split():
            review = api.create(_REVIEWS, {"spec": who | {"resourceAttributes": need.attributes(verb)}})
            if not review["status"]["allowed"]:
                yield f"{verb} {need.what}"


def _read_waiting_pods(
    api: Api, storage: Storage, local_classes: Collection[str], note_gap: Callable[[str], None]
) -> Sequence[WaitingPod]:
    longest_ago = api.clock.now() - WAITING_AFTER
    namespaces: dict[str, list[Pod]] = {}
    from_the_cache = {"resourceVersion": "0", "fieldSelector": "spec.nodeName=,status.phase=Pending"}
    for document in api.items(PODS, query=from_the_cache):
        meta, pod = document["metadata"], Pod.decode(document)
        is_gated = bool(pod.spec.get("schedulingGates"))
        if pod.claims and not is_gated and datetime.fromisoformat(meta["creationTimestamp"]) < longest_ago:
            namespaces.setdefault(meta["namespace"], []).append(pod)
    if not namespaces:
        return []
    # A pod's obstacles include its nodes' taints, which their metadata lacks.
    nodes = NodeIndex(map(Node.decode, api.items_quickly(NODES)))
    found: list[WaitingPod] = []
    for namespace, pods in islice(namespaces.items(), MOST_NAMESPACES):
        claims = {claim.name: claim for claim in map(Claim.decode, api.items(CLAIMS, namespace))}
        local = {name for name, claim in claims.items() if claim.storage_class in local_classes}
        if waiting := [pod for pod in pods if not local.isdisjoint(pod.claims)]:
            its_own = replace(
                storage, nodes=nodes, claims=claims, pods=list(map(Pod.decode, api.items(PODS, namespace)))
            )
            found += (WaitingPod(namespace=namespace, pod=pod, storage=its_own) for pod in waiting)
    if len(namespaces) > MOST_NAMESPACES or len(found) > MOST_WAITING_PODS:
        note_gap(
            "more pods wait for a node than were looked at; see kubectl get pods -A --field-selector spec.nodeName="
        )
    return found[:MOST_WAITING_PODS]
