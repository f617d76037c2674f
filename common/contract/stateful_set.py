"""The replicas that a StatefulSet asks for."""

from common.kube.documents import Json


def ordinals(stateful_set: Json) -> range:
    start = stateful_set["spec"].get("ordinals", {}).get("start", 0)
    return range(start, start + stateful_set["spec"]["replicas"])


def pod_names(stateful_set: Json) -> list[str]:
    return [f"{stateful_set['metadata']['name']}-{ordinal}" for ordinal in ordinals(stateful_set)]
