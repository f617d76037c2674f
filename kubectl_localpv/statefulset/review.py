"""Reasons to refuse a change, and what the user should know before agreeing to one. Nothing here has effects."""

from collections.abc import Iterator, Mapping, Sequence

from common.contract.pod import Pod
from common.contract.stateful_set import ordinals
from common.kube.documents import Json
from kubectl_localpv.statefulset import replicas
from kubectl_localpv.statefulset.manifest import OWN_FINALIZERS, RETENTION, templates
from kubectl_localpv.text import listing

_FIXED = ("volumeClaimTemplates", "podManagementPolicy", "revisionHistoryLimit")


def needs_new_set(live: Json, wanted: Json) -> bool:
    return any(live["spec"].get(key) != wanted["spec"].get(key) for key in _FIXED)


def templates_differ(one: Json, other: Json) -> bool:
    return bool(one["spec"].get("volumeClaimTemplates") != other["spec"].get("volumeClaimTemplates"))


def update_refusals(current: Json, wanted: Json) -> Iterator[str]:
    """The reasons to refuse an ordinary update."""
    policies = [entry["spec"].get(RETENTION, {}).get("whenScaled") for entry in (current, wanted)]
    if "Delete" in policies and templates(wanted) and (dropped := _dropped(current, wanted)):
        yield f"removing {listing(dropped)} could delete claims under whenScaled: Delete; use kubectl scale for that"


def owner_refusals(live: Json) -> Iterator[str]:
    meta = live["metadata"]
    if owners := [f"{owner['kind']} {owner['name']}" for owner in meta.get("ownerReferences", ())]:
        yield f"{listing(owners)} owns it and may undo this; change it there, or pause its operator and pass --force"
    if finalizers := [name for name in meta.get("finalizers", ()) if name not in OWN_FINALIZERS]:
        yield f"its deletion would set off the finalizer {listing(finalizers)}; if that is safe, pass --force"


def change_refusals(current: Json, wanted: Json) -> Iterator[str]:
    """The reasons to refuse to make the set anew."""
    for key in "selector", "serviceName":
        if current["spec"].get(key) != wanted["spec"].get(key):
            yield f"spec.{key} differs, so the running pods would not belong to the new set; leave it as it is"
    now = ordinals(current)
    if now and now.start != ordinals(wanted).start:
        yield f"spec.ordinals.start differs, which removes or renumbers replicas; leave it at {now.start} for now"
    elif dropped := _dropped(current, wanted):
        yield f"it would remove {listing(dropped)}; scale down first, or leave spec.replicas at {len(now)}"
    partition = wanted["spec"]["updateStrategy"].get("rollingUpdate", {}).get("partition", 0)
    if partition and now:
        yield (
            f"a new set has no older revision for the partition at {partition} to hold pods at; "
            "finish or undo that rollout, and set the partition to 0"
        )


def template_refusals(wanted: Json) -> Iterator[str]:
    """The mistakes that a server may accept in a set, and refuse only later in its claims and pods."""
    for name, template in templates(wanted).items():
        spec = template.get("spec", {})
        if not (name and spec.get("accessModes") and spec.get("resources", {}).get("requests", {}).get("storage")):
            yield f'the claim template "{name}" needs a name, accessModes and resources.requests.storage'
    pod = wanted["spec"]["template"]["spec"]
    known = {*templates(wanted), *(volume["name"] for volume in pod.get("volumes", ()))}
    for container in *pod.get("initContainers", ()), *pod["containers"]:
        for use in *container.get("volumeMounts", ()), *container.get("volumeDevices", ()):
            if use["name"] not in known:
                yield f'the container {container["name"]} uses "{use["name"]}", which is no volume or claim template'


def pod_refusals(current: Json, pods: Mapping[str, Pod], targets: Sequence[str]) -> Iterator[str]:
    line = replicas.by_ordinal(current, pods)
    if extra := sorted(pods.keys() - line.keys()):
        yield f"it is still scaling down; wait until {listing(extra)} is gone"
    down = [name for index, target in enumerate(targets) for name in replicas.blockers(target, line, targets[:index])]
    if down:
        states = listing([replicas.condition(name, line[name]) for name in dict.fromkeys(down)])
        yield f"{states}, so replacing another pod would take a second replica down; repair that first"


def _dropped(current: Json, wanted: Json) -> list[str]:
    kept = ordinals(wanted)
    return [f"{current['metadata']['name']}-{ordinal}" for ordinal in ordinals(current) if ordinal not in kept]


def notes(old: Json, wanted: Json, targets: Sequence[str]) -> Iterator[str]:
    before, after = templates(old), templates(wanted)
    for name in before:
        if name not in after:
            yield f'The claims of the removed template "{name}" are kept, with their data. Delete them when you wish.'
        elif before[name] != after[name]:
            yield f'The template "{name}" changes for future claims only. Existing claims are not resized or moved.'
    if not targets:
        yield "No pod needs replacing."
        return
    yield f"These pods will be evicted, one at a time: {listing(targets, 10)}."
    if wanted["spec"]["updateStrategy"]["type"] == "OnDelete":
        yield "That is despite OnDelete: a running pod's volumes cannot change. They return with the new pod template."
    volumes = old["spec"]["template"]["spec"].get("volumes", ())
    if scratch := [volume["name"] for volume in volumes if "emptyDir" in volume or "ephemeral" in volume]:
        yield f"As at any eviction, their emptyDir and ephemeral volumes are lost: {listing(scratch)}."


def reminder(wanted: Json) -> str:
    release = wanted["metadata"].get("annotations", {}).get("meta.helm.sh/release-name")
    source = f"the chart or values of the Helm release {release}" if release else "the source that you deploy it from"
    return f"Make the same change in {source}, or its next deployment will be refused."
