"""The one way in which the plugin changes a PV, and the one for a drive."""

from common.contract import names
from common.contract.drive import DRIVES, DriveSpec, LocalDrive
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Conflict
from common.kube.resources import VOLUMES
from common.runtime.errors import UsageError
from kubectl_localpv.observe.drives import read_drives
from kubectl_localpv.observe.storage import read_local_volume


def patch_volume(api: Api, shown: PersistentVolume, changes: Json) -> None:
    """Changes the PV only while it is still what the user was shown. A new status or label does not count."""
    current = shown
    while _agreed_to(current) == _agreed_to(shown):
        preconditions = {"uid": current.uid, "resourceVersion": str(current.version)}
        try:
            api.patch(VOLUMES, shown.name, changes | {"metadata": changes.get("metadata", {}) | preconditions})
        except Conflict:
            current = read_local_volume(api, shown.name)
        else:
            return
    raise UsageError(f"{shown.name} changed meanwhile and was left alone; see kubectl localpv explain pv/{shown.name}")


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
    return volume.uid, volume.claim, volume.policy, volume.path, volume.deleting, volume.annotations.get(names.DISK)
