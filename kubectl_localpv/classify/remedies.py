"""The ways out for a claim that asks for something that no volume offers."""

import json
from collections.abc import Collection

from common.contract.objects import LEGACY_CLASS, Claim
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.runtime.units import format_bytes
from kubectl_localpv.text import Kubectl, size


def add_volume(claim: Claim, kubectl: Kubectl) -> tuple[str, str]:
    wanted = f"a {claim.mode} volume of {size(claim.size)} or more, for {', '.join(claim.access_modes)}"
    wanted += ", with the labels that it selects" if claim.selector else ""
    show = kubectl("localpv", "list", "--class", claim.storage_class, "-o", "wide")
    return f"To keep the claim as it is, give the class {wanted}. To see what it has", show


def corrections(volume: PersistentVolume, causes: Collection[str]) -> tuple[str, Json]:
    """What the claim would have to ask for to get this volume, in words and as a merge patch of its spec."""
    capacity = format_bytes(volume.capacity)
    known: dict[str, tuple[str, Json]] = {
        "WrongClass": (f"for the class {volume.storage_class}", {"storageClassName": volume.storage_class}),
        "TooSmall": (f"for {capacity}", {"resources": {"requests": {"storage": capacity}}}),
        "WrongMode": (f"for {volume.mode}, which its pod must then expect", {"volumeMode": volume.mode}),
        "WrongAccessMode": (f"for {volume.access_modes[0]}", {"accessModes": list(volume.access_modes)}),
        "WrongLabels": ("for no labels", {"selector": None}),
    }
    spec = {key: value for cause in causes for key, value in known[cause][1].items()}
    return " and ".join(known[cause][0] for cause in causes), spec


def remake(claim: Claim, pod: Pod | None, how: str, spec: Json, kubectl: Kubectl) -> list[tuple[str, str]]:
    """A claim's spec cannot be edited. A claim that never bound has no data, so it can be replaced."""
    name, where = claim.name, ("-n", claim.namespace)
    if pod and pod.stateful_set and name.endswith(f"-{pod.name}"):
        apply = kubectl("localpv", "statefulset", "apply", "-f", "FILE", *where)
        # The set can make the claim again before kubectl sees it gone, and kubectl would then wait for ever.
        delete = kubectl("delete", "pvc", name, "--wait=false", *where)
        return [
            (f"Have the claim template of the StatefulSet {pod.stateful_set} ask {how}, and apply it", apply),
            ("Then let the set make the claim again", f"{delete} && {kubectl('delete', 'pod', pod.name, *where)}"),
        ]
    changes: Json = {"spec": spec}
    if "storageClassName" in spec:
        changes["metadata"] = {"annotations": {LEGACY_CLASS: None}}  # That annotation would outrank the field.
    patch = json.dumps(changes, separators=(",", ":"))
    edit = kubectl("patch", "pvc", name, "--dry-run=client", "-o", "json", "--type=merge", "-p", patch, *where)
    replace = kubectl("replace", "--force", "--timeout=1m", "-f", "-", *where)
    return [(f"To make the claim again, asking {how}; it has no data yet", f"{edit} | {replace}")]
