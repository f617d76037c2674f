"""What storage keeps a pod or a StatefulSet from running, and which replica a claim belongs to."""

from collections.abc import Iterable, Mapping

from common.contract.pod import Pod
from common.contract.stateful_set import owner_of, pod_names
from common.contract.volume import ClaimRef
from common.kube.documents import Json
from common.runtime.frozen import frozen
from kubectl_localpv.classify import claim as claims
from kubectl_localpv.classify import fit
from kubectl_localpv.classify.finding import ClusterView, Finding, finding
from kubectl_localpv.model.storage import Storage


@frozen
class Replica:
    """The pod of a StatefulSet that a claim is made for. The pod may be absent, or scaled away."""

    stateful_set: Json
    pod: str
    claim: Json  # The set would make the claim from this manifest.

    @property
    def set_name(self) -> str:
        return str(self.stateful_set["metadata"]["name"])

    @property
    def pod_spec(self) -> Json:
        return dict(self.stateful_set["spec"]["template"]["spec"])

    @property
    def claim_names(self) -> list[str]:
        """Of all the claims that the set makes for this pod."""
        return [f"{each['metadata']['name']}-{self.pod}" for each in self.stateful_set["spec"]["volumeClaimTemplates"]]

    @property
    def wanted(self) -> bool:
        return self.pod in pod_names(self.stateful_set)


def replica_of(claim: str, sets: Iterable[Json]) -> Replica | None:
    for stateful_set in sets:
        if found := owner_of(claim, stateful_set):
            (pod, template), namespace = found, stateful_set["metadata"]["namespace"]
            labels = template["metadata"].get("labels", {}) | stateful_set["spec"]["selector"].get("matchLabels", {})
            metadata = template["metadata"] | {"name": claim, "namespace": namespace, "labels": labels}
            return Replica(stateful_set, pod, {"metadata": metadata, "spec": template["spec"]})
    return None


def diagnose_pod(pod: Pod, namespace: str, storage: Storage, cluster: ClusterView) -> list[Finding]:
    found = []
    for name in pod.claims:
        if claim := storage.claims.get(name):
            found += claims.diagnose(claims.Case(claim, pod, storage, cluster))
        else:
            found += claims.left_behind(ClaimRef(namespace, name), cluster)
            show = (
                "Create it, or correct the name. To list the claims",
                cluster.kubectl("get", "pvc", "-n", namespace),
            )
            found.append(finding("NoClaim", f"The pod {pod.name} uses the claim {name}, which does not exist.", show))
    # These findings clear one claim of blame, which would mislead beside a finding about another.
    if causes := [entry for entry in found if entry.cause not in ("OtherClaim", "NotScheduled")]:
        return list(dict.fromkeys(causes))
    if not found and not pod.node:
        message = f"Storage is not what holds up the pod {pod.name}. {pod.problem}".strip()
        nodes = fit.pinned_nodes([storage.claims[name] for name in pod.claims], storage)
        if len(nodes) == 1 < len(storage.nodes.by_name):
            pinned = f"Its volumes pin the pod {pod.name} to {nodes[0].name}"
            message = f"{pinned}, and the scheduler has not put it there. {pod.problem}".strip()
        describe = cluster.kubectl("describe", "pod", pod.name, "-n", namespace)
        return [finding("NotScheduled", message, ("To see what does", describe))]
    return found[:1]


def diagnose_set(stateful_set: Json, pods: Mapping[str, Pod], storage: Storage, cluster: ClusterView) -> list[Finding]:
    name, namespace = stateful_set["metadata"]["name"], stateful_set["metadata"]["namespace"]
    templates = [entry["metadata"].get("name", "") for entry in stateful_set["spec"].get("volumeClaimTemplates", ())]
    found, missing = [], []
    for replica in pod_names(stateful_set):
        if pod := pods.get(replica):
            found += diagnose_pod(pod, namespace, storage, cluster)
            continue
        missing.append(replica)
        for template in templates:
            if (claim := storage.claims.get(f"{template}-{replica}")) and (claim.volume or claim.deleting):
                found += claims.diagnose(claims.Case(claim, None, storage, cluster))
            else:
                found += claims.left_behind(ClaimRef(namespace, f"{template}-{replica}"), cluster)
    if missing and not found:
        message = f"The set has not made the pod {missing[0]}, and storage is not the cause."
        describe = cluster.kubectl("describe", "statefulset", name, "-n", namespace)
        return [finding("NoPod", message, ("See what it waits for", describe))]
    return list(dict.fromkeys(found))
