"""What is wrong with the agents themselves, by their Leases and reports. Nothing here has effects."""

from collections.abc import Iterable, Iterator

from common.contract.self_report import SelfReport, no_storage_class
from kubectl_localpv.classify.finding import ClusterView, Finding, finding
from kubectl_localpv.model import own_names
from kubectl_localpv.text import Kubectl, listing

AGENT_PODS = f"{own_names.PART_OF},app.kubernetes.io/component=agent"
CONTROLLER_PODS = f"{own_names.PART_OF},app.kubernetes.io/component=cleanup"


def pods_on(node: str, kubectl: Kubectl) -> str:
    """The label is the one that upstream's pods have too, since one of those may be there in place of the agent."""
    label = "app.kubernetes.io/name=local-static-provisioner"
    return kubectl("get", "pods", "-A", "-l", label, "--field-selector", f"spec.nodeName={node}")


def check_the_folders(kubectl: Kubectl) -> tuple[str, str]:
    purpose = (
        "Mount or link a disk in its hostDir. To see what is there, run local-volume-provisioner --check in one of"
    )
    return purpose, kubectl("get", "pods", "-A", "-l", AGENT_PODS, "-o", "wide")


def missing(node: str, cluster: ClusterView, storage_class: str = "") -> Finding | None:
    if cluster.liveness is None or (live := cluster.liveness.of(node, storage_class)):
        return None
    if node not in cluster.nodes.by_name:
        message = f"Node {node}, whose agent looked after this shared disk, is gone. Nothing will wipe the disk."
        look = cluster.kubectl("get", "node", node, "--ignore-not-found")
        return finding("NoAgent", message, ("Bring the Node back. To see whether it is", look))
    sign = "it has no Lease, so none has started there or election is off" if live is None else "its Lease has lapsed"
    of_class = f" for the class {storage_class}" if cluster.liveness.of(node) else ""
    message = (
        f"Node {node} has no live agent{of_class} ({sign}). The reports on its volumes and drives are old, "
        "and nothing there is published or wiped."
    )
    purpose = "Find its pod; if there is none, the DaemonSet does not select or tolerate that Node"
    return finding("NoAgent", message, (purpose, pods_on(node, cluster.kubectl)))


def reported(node: str, report: SelfReport, kubectl: Kubectl) -> Iterator[Finding]:
    """The messages do not name the node, so that those of many nodes can be shown as one."""
    events = ("To see the agent's Events", kubectl("describe", "node", node))
    if report.config_error:
        message = f"The agent rejects its config, and runs on the last good one: {report.config_error}"
        where = kubectl("get", "configmaps", "-A", "-l", AGENT_PODS)
        yield finding("ConfigRejected", message, ("Correct the chart's values, and upgrade. To find the config", where))
    for problem in report.problems:
        if name := next((name for name in report.classes if problem == no_storage_class(name)), None):
            message = f"There is no StorageClass {name}, so the agent publishes no volume of that class."
            purpose = "Set storageClass: true on the class in the chart's values, or create it yourself. To see them"
            yield finding("NoStorageClass", message, (purpose, kubectl("get", "storageclasses")))
        else:
            yield finding("AgentNotReady", f"The agent is not ready: {problem}", events)
    for notice in report.notices:
        yield finding("AgentNotice", f"The agent reports: {notice}", events)


def idle_rule(storage_class: str, nodes: Iterable[str], cluster: ClusterView) -> list[Finding]:
    """A finding if the class's deviceSelector selects no drive on any of those nodes that have its agent."""
    reports = [(node, report) for node, report in cluster.reports_of(nodes) if storage_class in report.classes]
    if not reports or not all(storage_class in report.idle_rules for _, report in reports):
        return []
    node, report = min(reports, key=lambda pair: pair[0])
    others = sorted({other for other, _ in reports} - {node})
    message = f"The class {storage_class} gets no drive on {node}, because {report.idle_rules[storage_class]}."
    message += f" It selects none on {listing(others, 3)} either." if others else ""
    purpose = "Correct the deviceSelector in the chart's values, and upgrade. To see every drive's model"
    return [finding("NoDriveSelected", message, (purpose, cluster.kubectl("localpv", "drives", "-o", "wide")))]
