"""Keeps one CSIStorageCapacity for each size that any Node offers in a class.

The scheduler goes through every such object for every Node, so one for each Node would cost it seconds for each pod.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

from cleanup_controller.on_demand.nodes import NodeOffers
from cleanup_controller.options import PROGRAM
from common.contract import names
from common.contract.objects import StorageClass
from common.contract.on_demand import room_label
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import Json, version_of
from common.kube.errors import Conflict, NotFound
from common.kube.resources import CAPACITIES, STORAGE_CLASSES
from common.runtime.frozen import frozen

MANAGED_BY = "app.kubernetes.io/managed-by"
KEEP_UNUSED = 60.0  # seconds. A Node's free space often goes back to where it just was


@frozen(kw_only=True)
class Capacity:
    name: str
    uid: str
    version: int
    storage_class: str

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta = document["metadata"]
        return cls(
            name=meta["name"], uid=meta["uid"], version=version_of(document), storage_class=document["storageClassName"]
        )


class Capacities:
    def __init__(self, api: Api, namespace: str, wake: Callable[[], None], on_sync: Callable[[], None]) -> None:
        self.cache = WatchCache(
            api,
            CAPACITIES,
            Capacity.decode,
            namespace=namespace,
            query={"labelSelector": f"{MANAGED_BY}={PROGRAM}"},
            relist_after_failure=True,
            on_change=lambda change: None if change.new else wake(),
            on_sync=on_sync,
        )
        self._api = api
        self._namespace = namespace
        self._unused_since: dict[str, float] = {}

    def reconcile(self, nodes: NodeOffers, classes: dict[str, StorageClass]) -> float | None:
        """Returns the seconds until an unused object is due to go. `classes` are the on-demand ones that exist."""
        wanted = {_name(name, size): (classes[name], size) for name, size in nodes.sizes_in_use() if name in classes}
        found = {each.name: each for each in self.cache.values() if each.storage_class in classes}
        for name in wanted.keys() - found.keys():
            with suppress(Conflict):  # the watch has yet to show it
                self.cache.remember(self._api.create(CAPACITIES, _manifest(name, *wanted[name]), self._namespace))
        now = self._api.clock.monotonic()
        self._unused_since = {name: self._unused_since.get(name, now) for name in found.keys() - wanted.keys()}
        for name, since in self._unused_since.items():
            if now - since >= KEEP_UNUSED:
                with suppress(Conflict, NotFound):
                    self._api.delete(CAPACITIES, name, self._namespace, uid=found[name].uid)
        return KEEP_UNUSED if self._unused_since else None


def _name(storage_class: str, size: str) -> str:
    return f"{names.shorten(storage_class, 200)}.{size.lower()}"


def _manifest(name: str, storage_class: StorageClass, size: str) -> Json:
    """The StorageClass owns it, so that it goes when the release is uninstalled."""
    owner = {"apiVersion": STORAGE_CLASSES.api_version, "kind": STORAGE_CLASSES.kind}
    owner |= {"name": storage_class.name, "uid": storage_class.uid}
    return {
        "metadata": {"name": name, "labels": {MANAGED_BY: PROGRAM}, "ownerReferences": [owner]},
        "storageClassName": storage_class.name,
        "nodeTopology": {"matchLabels": {room_label(storage_class.name): size}},
        "capacity": size,
    }
