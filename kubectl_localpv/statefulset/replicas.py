"""Which pods must be replaced, and when that is safe. Only `read_pods` has effects."""

from collections.abc import Collection, Mapping

from common.contract.pod import Pod, claimed_volumes
from common.contract.stateful_set import pod_names
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.resources import PODS
from kubectl_localpv.statefulset.manifest import is_pod_of, templates

Replicas = Mapping[str, Pod | None]  # The pods are in the order of their ordinals.


def read_pods(api: Api, stateful_set: Json) -> dict[str, Pod]:
    """Finds the pods by name and labels, because they have no owner while the set is being made anew."""
    labels = stateful_set["spec"]["selector"].get("matchLabels", {})
    query = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
    pods = map(Pod.decode, api.items(PODS, stateful_set["metadata"]["namespace"], query))
    return {pod.name: pod for pod in pods if is_pod_of(stateful_set, pod.name)}


def by_ordinal(stateful_set: Json, pods: Mapping[str, Pod]) -> Replicas:
    return {name: pods.get(name) for name in pod_names(stateful_set)}


def claims_of(stateful_set: Json, pod: str) -> dict[str, str]:
    """The claim behind each volume of a pod that the set would make now."""
    made = {name: f"{name}-{pod}" for name in templates(stateful_set)}
    return claimed_volumes(stateful_set["spec"]["template"]["spec"]) | made


def outdated(wanted: Json, replicas: Replicas, revision: str | None) -> list[str]:
    """The pods whose claims differ from the templates and, unless the strategy is OnDelete, those not at `revision`.

    The revision is None while the controller has yet to see a new pod template, so that no pod can have it.
    """
    rolling = wanted["spec"]["updateStrategy"]["type"] != "OnDelete"
    return [
        name
        for name, pod in replicas.items()
        if pod and (_volumes_differ(wanted, pod) or (rolling and pod.revision != revision))
    ]


def _volumes_differ(wanted: Json, pod: Pod) -> bool:
    has, needs = claimed_volumes(pod.spec), claims_of(wanted, pod.name)
    added = any(has.get(name) != needs[name] for name in templates(wanted))
    return added or any(claim == f"{name}-{pod.name}" and name not in needs for name, claim in has.items())


def to_be_made(wanted: Json, pods: Collection[str], targets: Collection[str], claims: Collection[str]) -> list[str]:
    """The pods that the controller will make and that are tied to a place: by a running pod, or by a kept claim."""
    return [
        name
        for name in pod_names(wanted)
        if name in targets or (name not in pods and any(f"{entry}-{name}" in claims for entry in templates(wanted)))
    ]


def blockers(target: str, replicas: Replicas, assumed_ready: Collection[str] = ()) -> list[str]:
    """The replicas that must be Ready before the target is evicted, and are not.

    Evicting a pod that is down already takes nothing more down, so it waits only for the lower ones.
    """
    order = list(replicas)
    pod = replicas[target]
    others = order if pod and pod.ready else order[: order.index(target)]
    return [name for name in others if name not in assumed_ready and not ((other := replicas[name]) and other.ready)]


def condition(name: str, pod: Pod | None) -> str:
    """Says in what way a replica is not Ready."""
    if pod is None:
        return f"{name} does not exist"
    if pod.deleting:
        return f"{name} is terminating"
    return f"{name} is not Ready" + (f" ({pod.problem})" if pod.problem else "")
