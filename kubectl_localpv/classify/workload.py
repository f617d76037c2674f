"""What storage keeps a pod or a StatefulSet from running."""

from collections.abc import Mapping

from common.contract.pod import Pod
from common.contract.stateful_set import pod_names
from common.kube.documents import Json
from kubectl_localpv.classify import claim as claims
from kubectl_localpv.classify.finding import ClusterView, Finding, finding
from kubectl_localpv.model.storage import Storage


def diagnose_pod(pod: Pod, namespace: str, storage: Storage, cluster: ClusterView) -> list[Finding]:
    found = []
    for name in pod.claims:
        if claim := storage.claims.get(name):
            found += claims.diagnose(claims.Case(claim, pod, storage, cluster))
        else:
            show = ("Create it, or correct the name; these exist", cluster.kubectl("get", "pvc", "-n", namespace))
            found.append(finding("NoClaim", f"The pod {pod.name} uses the claim {name}, which does not exist.", show))
    # These findings clear one claim of blame, which would mislead beside a finding about another.
    if causes := [entry for entry in found if entry.cause not in ("OtherClaim", "NotScheduled")]:
        return list(dict.fromkeys(causes))
    if not found and not pod.node:
        message = f"Storage is not what holds up the pod {pod.name}. {pod.problem}".strip()
        describe = cluster.kubectl("describe", "pod", pod.name, "-n", namespace)
        return [finding("NotScheduled", message, ("See what does", describe))]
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
    if missing and not found:
        message = f"The set has not made the pod {missing[0]}, and storage is not the cause."
        describe = cluster.kubectl("describe", "statefulset", name, "-n", namespace)
        return [finding("NoPod", message, ("See what it waits for", describe))]
    return list(dict.fromkeys(found))
