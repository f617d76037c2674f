"""The replicas that a StatefulSet asks for, and the names of their claims."""

from common.kube.documents import Json


def ordinals(stateful_set: Json) -> range:
    start = stateful_set["spec"].get("ordinals", {}).get("start", 0)
    return range(start, start + stateful_set["spec"]["replicas"])


def pod_names(stateful_set: Json) -> list[str]:
    return [f"{stateful_set['metadata']['name']}-{ordinal}" for ordinal in ordinals(stateful_set)]


def owner_of(claim: str, stateful_set: Json) -> tuple[str, Json] | None:
    """The pod that a claim of that name is for, and the claim's template. That replica may be absent or scaled away.

    A set names a claim <template>-<set>-<ordinal>.
    """
    stem, _, ordinal = claim.rpartition("-")
    name = stateful_set["metadata"]["name"]
    for template in stateful_set["spec"].get("volumeClaimTemplates", ()):
        if ordinal.isdecimal() and stem == f"{template['metadata'].get('name', '')}-{name}":
            return f"{name}-{ordinal}", template
    return None
