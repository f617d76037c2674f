"""Finds the PVs that have the same path on the same node, and says how to make that safe."""

import json
import posixpath
from collections.abc import Iterable, Sequence

from common.contract.volume import ClaimRef, PersistentVolume
from kubectl_localpv.classify.finding import Finding, finding
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import Kubectl, listing

_NOBODY = ClaimRef("duplicate.invalid", "do-not-use")  # No namespace can have this name, so no claim can match.


def find(volumes: Iterable[PersistentVolume], nodes: NodeIndex) -> dict[str, list[PersistentVolume]]:
    """Maps the name of each such PV to the others at its path. A deleted PV counts only while a claim has it."""
    places: dict[tuple[str, str], list[PersistentVolume]] = {}
    for volume in volumes:
        if volume.path and (volume.phase == "Bound" or not volume.deleting) and (node := nodes.node_of(volume)):
            places.setdefault((node, posixpath.normpath(volume.path)), []).append(volume)
    groups = [group for group in places.values() if len(group) > 1]
    return {volume.name: [other for other in group if other is not volume] for group in groups for volume in group}


def describe(others: Sequence[PersistentVolume]) -> str:
    return f"it has the same node and path as {listing([other.name for other in others])}"


def diagnose(volume: PersistentVolume, others: Sequence[PersistentVolume], node: str, kubectl: Kubectl) -> Finding:
    message = (
        f"{volume.name} is {volume.path} on {node}, and so is {listing([other.name for other in others])}. "
        "Two claims could get the same disk, and a wipe for one would destroy the other's data."
    )
    return finding("Duplicate", message, _remedy([volume, *others], kubectl))


def _remedy(group: Sequence[PersistentVolume], kubectl: Kubectl) -> tuple[str, str]:
    """An agent publishes its PV again when that is deleted, so only a hand-made one is ever to be deleted."""

    def patch(volume: PersistentVolume, **spec: object) -> str:
        changes = {"metadata": {"resourceVersion": str(volume.version)}, "spec": spec}
        return kubectl("patch", "pv", volume.name, "--type=merge", "-p", json.dumps(changes, separators=(",", ":")))

    if spare := next((volume for volume in group if not volume.published and not volume.claim), None):
        return "Delete the hand-made PV, which no claim has", kubectl("delete", "pv", spare.name, "--wait=false")
    if free := next((volume for volume in group if not volume.claim), None):
        reference = {"namespace": _NOBODY.namespace, "name": _NOBODY.name}
        return f"Keep claims off {free.name} for as long as the other PV exists", patch(free, claimRef=reference)
    if wiped := [v for v in group if v.published and v.policy == "Delete" and v.claim_uid]:
        commands = " && ".join(patch(volume, persistentVolumeReclaimPolicy="Retain") for volume in wiped)
        return "Keep the agent from wiping the disk, and then move one of the workloads", commands
    return "Move the data off one of them, and then delete it", kubectl("get", "pv", *(v.name for v in group))
