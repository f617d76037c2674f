"""Reads the LocalDrives."""

from collections.abc import Collection
from contextlib import suppress

from common.contract import names
from common.contract.drive import DRIVES, LocalDrive
from common.kube.api import Api
from common.kube.errors import Forbidden, NotFound
from common.runtime.flags import is_object_name


def read_drives(api: Api, nodes: Collection[str] = (), name: str = "") -> list[LocalDrive]:
    """All of them, or those of some nodes, or the one with that name. Without the CRD this raises NotFound."""
    query = {"fieldSelector": f"metadata.name={name}"} if name else {}
    if nodes:
        labels = sorted({names.label_value(node) for node in nodes if is_object_name(node)})
        query["labelSelector"] = f"{names.NODE} in ({','.join(labels)})"
    drives = map(LocalDrive.decode, api.items(DRIVES, query=query))
    return sorted(drives, key=lambda drive: (drive.status.node, drive.status.device, drive.name))


def read_drives_if_possible(api: Api, nodes: Collection[str] = ()) -> list[LocalDrive]:
    """For the commands about volumes, which need neither the CRD nor the right to read it."""
    with suppress(NotFound, Forbidden):
        return read_drives(api, nodes)
    return []
