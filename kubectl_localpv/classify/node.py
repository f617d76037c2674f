"""What is wrong with one node's agent, volumes and drives."""

from kubectl_localpv.classify import agent
from kubectl_localpv.classify import drive as drives
from kubectl_localpv.classify import volume as volumes
from kubectl_localpv.classify.finding import ClusterView, Finding, finding


def diagnose(node: str, cluster: ClusterView) -> list[Finding]:
    own = [volume for volume in cluster.volumes.values() if volume.path and cluster.nodes.node_of(volume) == node]
    found = list(filter(None, [agent.missing(node, cluster)] if node in cluster.nodes.by_name else ()))
    for _, report in cluster.reports_of([node]):
        found += agent.reported(node, report, cluster.kubectl)
        found += [entry for name in report.idle_rules if not own for entry in agent.idle_rule(name, [node], cluster)]
    found += volumes.refused_creates([node], cluster)
    found += [entry for volume in own for entry in volumes.diagnose(volume, cluster)]
    on_node = [drive for drive in cluster.drives if drive.status.node == node]
    found += [entry for d in on_node if drives.offers_nothing(d) for entry in drives.diagnose(d, cluster.kubectl)]
    if not own and not found:
        look = ("See what its agent reports", cluster.kubectl("describe", "node", node))
        why = ("See why its drives are not used", cluster.kubectl("localpv", "drives", "--node", node))
        return [finding("NoVolumes", f"Node {node} has no local volumes.", *([why] if on_node else []), look)]
    return list(dict.fromkeys(found))
