"""Everything in an installation that needs a person. Nothing here has effects."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from common.contract.conditions import CLEANUP_DELAY_RUNS, WIPE_IS_QUEUED
from common.contract.drive import DriveState
from common.contract.volume import PersistentVolume, State
from kubectl_localpv.classify import agent, drive, duplicates, on_demand, volume, workload
from kubectl_localpv.classify.capacity import find_pools
from kubectl_localpv.classify.finding import DATA_AT_RISK, ClusterView, Finding, finding, in_order
from kubectl_localpv.classify.inventory import Filter, Row, reporting_places
from kubectl_localpv.model import own_names
from kubectl_localpv.model.installation import Installation, Workload
from kubectl_localpv.text import Kubectl, listing

# These end by themselves, or are what an operator asked for. A missing agent is told once for its node.
_NEED_NOBODY = {
    *("Publishing", "Reading", "Wiping", "Retained", "Reserved", "CleanupOptedOut", "NoAgent"),
    *("DriveUnused", "DriveCordoned", "DriveErasing", "DriveRetired"),
}


class Problem(NamedTuple):
    subject: str  # This is as in "pv/NAME", or empty for the installation as a whole.
    finding: Finding


def problems(seen: Installation, rows: Sequence[Row], kubectl: Kubectl) -> list[Problem]:
    """Data that is about to go comes first, and then the causes before their effects."""
    cluster = ClusterView(
        nodes=seen.storage.nodes,
        volumes=seen.storage.volumes,
        drives=seen.drives,
        duplicates=duplicates.find((row.volume for row in rows if row.health), seen.storage.nodes),
        agents=seen.agents,
        fullness_of=lambda each: seen.fullness.get(each.name),
        rejections=seen.rejections,
        agent_writes=seen.agent_writes,
        claim_of=lambda each: seen.deleted_claims.get(each.name),
        kubectl=kubectl,
    )
    found = [
        *_of_the_set_up(seen, kubectl),
        *_of_the_controller(seen, kubectl),
        *_of_the_agents(seen, rows, cluster),
        *_of_drives_and_pools(seen, cluster),
        *_of_volumes(seen, rows, cluster),
        *_of_workloads(seen, cluster),
    ]
    return sorted(dict.fromkeys(found), key=lambda problem: problem.finding.cause != DATA_AT_RISK)


def _of_the_set_up(seen: Installation, kubectl: Kubectl) -> Iterator[Problem]:
    if seen.daemon_sets == [] and not any(each.live for each in seen.agents or ()):
        look = ("Install the chart. To see whether a release is there", "helm list -A")
        yield Problem("", finding("NotInstalled", "No DaemonSet of agents was found, and no agent is live.", look))
    elif seen.lacks_crd:
        message = "The LocalDrive CRD is not installed, so drives cannot be listed, cordoned or erased."
        install = ("In a checkout, run", kubectl("apply", "-k", "deploy/manifests/crd"))
        yield Problem("", finding("NoCRD", message, install))
    for agents in seen.daemon_sets or ():
        subject = f"daemonset/{agents.name}"
        yield from _of_permissions(subject, agents, kubectl)
        if seen.policies is not None and not _is_restricted(agents, seen.policies):
            message = f"Node restriction is off for {agents}, so one node's token can change the volumes of every node."
            notes = f"helm get notes {_release_of(agents)} -n {agents.namespace}"
            purpose = (
                "docs/permissions.md says where it is off, and helm template needs --kube-version for it. "
                "If Helm installed the release, this says why"
            )
            yield Problem(subject, finding("NodeRestrictionOff", message, (purpose, notes)))
        if agents.ready < agents.wanted or not agents.wanted:
            yield Problem(subject, _not_ready("AgentsNotReady", agents, agent.AGENT_PODS, kubectl))


def _of_permissions(subject: str, pods: Workload, kubectl: Kubectl) -> Iterator[Problem]:
    if pods.denied:
        message = f"The account {pods.namespace}/{pods.account} may not {listing(pods.denied)}."
        rights = kubectl("auth", "can-i", "--list", f"--as=system:serviceaccount:{pods.namespace}:{pods.account}")
        purpose = "Upgrade the release, or grant what docs/permissions.md lists. To see what it may do"
        yield Problem(subject, finding("PermissionMissing", message, (purpose, rights)))


def _is_restricted(agents: Workload, policies: Sequence[str]) -> bool:
    """Kustomize puts the same prefix and suffix on the names of the DaemonSet and of its policy on PVs."""
    return any(name.replace("-persistentvolumes", "", 1) == agents.name for name in policies if name != agents.name)


def _release_of(agents: Workload) -> str:
    return str(agents.document["spec"]["selector"]["matchLabels"].get("app.kubernetes.io/instance", "RELEASE"))


def _not_ready(cause: str, pods: Workload, selector: str, kubectl: Kubectl) -> Finding:
    message = f"Only {pods.ready} of the {pods.wanted} pods of {pods} are ready."
    show = kubectl("get", "pods", "-n", pods.namespace, "-l", selector, "-o", "wide")
    purpose = "Find those that are not; the last line of a pod's log says why"
    return finding(cause, message if pods.wanted else f"{pods} has no pods.", (purpose, show))


def _of_the_controller(seen: Installation, kubectl: Kubectl) -> Iterator[Problem]:
    live = [each for each in seen.controllers or () if each.live]
    classes = {name for each in seen.agents or () if each.live and each.report for name in each.report.classes}
    is_needed = bool(seen.deployments) or any(map(seen.storage.is_on_demand, classes))
    pods = kubectl("get", "pods", "-A", "-l", agent.CONTROLLER_PODS)
    has_no_election = not seen.controllers and any(each.ready for each in seen.deployments or ())
    if is_needed and seen.controllers is not None and not (live or has_no_election):
        message = "No controller is live, so no volume is made on demand, and no claim of a lost Node is freed."
        yield Problem("", finding("NoController", message, ("Find its pods", pods)))
    for problem in (line for each in live if each.report for line in each.report.problems):
        yield Problem(
            "", finding("ControllerNotReady", f"The controller is not ready: {problem}", ("Find its pods", pods))
        )
    for each in seen.deployments or ():
        yield from _of_permissions(f"deployment/{each.name}", each, kubectl)
        if live and each.ready < each.wanted:
            yield Problem(
                f"deployment/{each.name}", _not_ready("ControllerNotReady", each, agent.CONTROLLER_PODS, kubectl)
            )


def _of_the_agents(seen: Installation, rows: Sequence[Row], cluster: ClusterView) -> Iterator[Problem]:
    nodes = cluster.nodes.by_name
    served = reporting_places(rows, cluster.nodes) | {(name, "") for name, node in nodes.items() if node.pools}
    told = set()
    for node, storage_class in sorted(served):
        if node not in told and (missing := agent.missing(node, cluster, storage_class)):
            told.add(node)
            yield Problem(f"node/{node}", missing)
    reports = list(cluster.reports_of(nodes))
    for node, report in reports:
        yield from (Problem(f"node/{node}", each) for each in agent.reported(node, report, cluster.kubectl))
    pools = find_pools(cluster.nodes, (), Filter())
    in_use = {row.volume.storage_class for row in rows}
    in_use |= {name for name, by_node in pools.items() if any(each.size for each in by_node.values())}
    for name in sorted({name for _, report in reports for name in report.classes}):
        found = agent.idle_rule(name, nodes, cluster)
        if not found and name not in in_use:
            message = f"The class {name} has no volume on any node."
            found = [finding("NoVolumes", message, agent.check_the_folders(cluster.kubectl))]
        yield from (Problem(f"storageclass/{name}", each) for each in found)
    yield from (Problem("", each) for each in volume.refused_creates(nodes, cluster))


def _of_drives_and_pools(seen: Installation, cluster: ClusterView) -> Iterator[Problem]:
    out_of_service = {each.status.node for each in seen.drives if each.spec.out_of_service}
    for name, by_node in find_pools(cluster.nodes, (), Filter()).items():
        for node, pools in by_node.items():
            if pools.problem and node not in out_of_service:
                yield Problem(f"node/{node}", on_demand.pool_problem(name, node, pools, cluster.kubectl))
    for each in seen.drives:
        if each.status.served or each.status.state != DriveState.UNUSED:
            found = drive.diagnose(each, cluster.kubectl)
            is_not_erased = bool(each.spec.erase) and not each.status.erasure
            usual = _NEED_NOBODY - {"DriveRetired"} if is_not_erased else _NEED_NOBODY
            yield from (Problem(f"drive/{each.name}", entry) for entry in found if entry.cause not in usual)


def _of_volumes(seen: Installation, rows: Sequence[Row], cluster: ClusterView) -> Iterator[Problem]:
    """Most volumes are plainly sound, and are passed over so that 50,000 of them take little time."""
    suspects = {*seen.deleted_claims, *(name for name, fullness in seen.fullness.items() if fullness.nearly_full)}
    bound = {str(row.volume.claim) for row in rows if row.volume.phase == "Bound"}
    rejected = {each.uid for each in seen.rejections}
    for row in rows:
        pv = row.volume
        is_plain = row.state in (State.BOUND, State.AVAILABLE) and not (row.health or pv.status or pv.deleting)
        if (is_plain and pv.name not in suspects and pv.uid not in rejected) or not (pv.published or not row.sound):
            continue
        for entry in volume.diagnose(pv, cluster):
            # A newer claim of the same name means that a workload may have started on an empty volume by accident.
            if _needs_a_person(entry, pv) or (entry.cause == DATA_AT_RISK and str(pv.claim) in bound):
                yield Problem(f"pv/{pv.name}", entry)


def _needs_a_person(entry: Finding, pv: PersistentVolume) -> bool:
    """A drive is told of once, and not with each of its volumes. A wipe after wipeAfter is the usual course."""
    if entry.cause in ("WipeWaiting", "CleanupWaiting"):
        return not any(words in entry.message for words in (WIPE_IS_QUEUED, CLEANUP_DELAY_RUNS))
    return not (
        entry.cause in _NEED_NOBODY or entry.cause.startswith("Drive") or (entry.cause == DATA_AT_RISK and pv.wipe_at)
    )


def _of_workloads(seen: Installation, cluster: ClusterView) -> Iterator[Problem]:
    for each in seen.waiting_pods:
        deciding, *_ = in_order(workload.diagnose_pod(each.pod, each.namespace, each.storage, cluster))
        if deciding.cause == "NotScheduled" and not any(each.storage.claims[name].volume for name in each.pod.claims):
            continue  # It has a volume wherever it goes, so it waits for something else.
        more = cluster.kubectl("localpv", "explain", f"pod/{each.pod.name}", "-n", each.namespace)
        message = f"The pod {each.namespace}/{each.pod.name} cannot start. {deciding.message}"
        yield Problem(
            f"pod/{each.pod.name}",
            finding("PodWaiting", message, *deciding.remedies, ("To see all of its obstacles", more)),
        )
    for record in seen.moves:
        meta, phase = record["metadata"], record.get("data", {}).get("phase", "unknown")
        claim = meta["labels"][own_names.MOVE]
        again = cluster.kubectl("localpv", "move", f"pvc/{claim}", "-n", meta["namespace"])
        message = f"The move of {meta['namespace']}/{claim} is unfinished, in its phase {phase}."
        yield Problem(
            f"pvc/{claim}", finding("Moving", message, ("If that command is no longer running, go on with", again))
        )
