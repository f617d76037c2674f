"""The guarded writes that the commands share: to a PV, to a drive, and the eviction of a pod."""

from dataclasses import replace

from common.contract import names
from common.contract.drive import DRIVES, DriveSpec, LocalDrive
from common.contract.pod import Pod
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import DRY_RUN, Api
from common.kube.documents import Json
from common.kube.errors import Conflict, NotFound, Unavailable
from common.kube.resources import PODS, VOLUMES
from common.runtime.errors import UsageError
from kubectl_localpv.observe.drives import read_drives
from kubectl_localpv.observe.storage import read_local_volume


def patch_volume(api: Api, shown: PersistentVolume, changes: Json) -> None:
    """Changes the PV only while it is still what the user was shown. A new status or label does not count."""
    current = shown
    while _agreed_to(current) == _agreed_to(shown):
        try:
            patch_version(api, current, changes)
        except Conflict:
            current = read_local_volume(api, shown.name)
        else:
            return
    raise UsageError(f"{shown.name} changed meanwhile and was left alone; see kubectl localpv explain pv/{shown.name}")


def patch_version(api: Api, volume: PersistentVolume, changes: Json) -> PersistentVolume:
    """Changes this very version of the PV, or raises Conflict. Returns what the server has stored."""
    metadata = changes.get("metadata", {}) | {"uid": volume.uid, "resourceVersion": str(volume.version)}
    return PersistentVolume.decode(api.patch(VOLUMES, volume.name, changes | {"metadata": metadata}))


def hand_over_patch(recipient: ClaimRef | None) -> Json:
    """Sets a PV aside for the claim of that name, or frees it for any claim."""
    reference = recipient.encode() | {"uid": None, "resourceVersion": None} if recipient else None
    return {
        "metadata": {"annotations": {"pv.kubernetes.io/bound-by-controller": None}},
        "spec": {"claimRef": reference},
    }


def evict(api: Api, namespace: str, pod: Pod, dry_run: bool = False) -> bool:
    """Returns False if a disruption budget does not let the pod go."""
    options: Json = {"preconditions": {"uid": pod.uid}} | ({"dryRun": ["All"]} if dry_run else {})
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options}
    query = DRY_RUN if dry_run else {}
    try:
        # The client must not retry by itself, because after a wait the other replicas need another look.
        once = replace(api, attempts=1)
        once.request("create", PODS, pod.name, namespace, subresource="eviction", body=body, query=query)
    except NotFound:
        return True
    except Unavailable as error:
        if error.status == 429 and "disruption budget" in str(error):
            return False
        raise
    return True


def patch_drive(api: Api, shown: LocalDrive, spec: DriveSpec) -> None:
    """Sets the spec, unless the drive has had another request or gone back into service since the user saw it."""
    if spec == shown.spec:
        return
    current = [shown]
    while [(d.uid, d.spec, d.status.token) for d in current] == [(shown.uid, shown.spec, shown.status.token)]:
        preconditions = {"uid": shown.uid, "resourceVersion": str(current[0].version)}
        try:
            api.patch(DRIVES, shown.name, {"metadata": preconditions, "spec": spec.encode()})
        except Conflict:
            current = read_drives(api, name=shown.name)
        else:
            return
    raise UsageError(f"{shown.name} changed meanwhile and was left alone; see kubectl localpv drives")


def _agreed_to(volume: PersistentVolume) -> object:
    disk = volume.annotations.get(names.DISK)
    return volume.uid, volume.claim, volume.policy, volume.path, volume.deleting, disk, bool(volume.wipe_at)
