"""The agent's view of the API: its Node, the StorageClasses and this node's PVs, and never anyone else's."""

import posixpath
from collections.abc import Callable, Collection
from dataclasses import replace

import structlog

from agent.plan import naming
from agent.plan.slots import Slot
from agent.plan.world import Node, Rivals, StorageClass, Vacancy
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json
from common.kube.errors import Conflict
from common.kube.resources import CLAIMS, NODES, STORAGE_CLASSES, VOLUMES

log = structlog.get_logger()

SHARED_GRACE = 60.0  # how long a shared disk is left to the node that last had it, once that has no PV for it


class ClusterView:
    """A *stray* is a PV of this node without our label: upstream's, or made by hand. No watch brings those."""

    def __init__(
        self,
        api: Api,
        node_name: str,
        wake: Callable[[], None],
        on_volume: Callable[[Change[PersistentVolume]], None],
        on_node: Callable[[], None],
    ) -> None:
        self.node_name = node_name
        self._api = api
        self._wake = wake
        self._on_volume = on_volume
        self._on_node = on_node
        self._strays: dict[str, PersistentVolume] = {}
        self._doubtful: set[str] = set()  # names to read from the server before the next plan
        self._deleted: dict[str, PersistentVolume] = {}
        self._started = api.clock.monotonic()
        self._rival_seen: dict[str, float] = {}
        own = {"labelSelector": f"{names.NODE}={names.label_value(node_name)}"}
        self.volumes = WatchCache(
            api,
            VOLUMES,
            PersistentVolume.decode,
            query=own,
            any_replica=True,
            on_change=self._volume_changed,
            on_sync=wake,
        )
        this_node = {"fieldSelector": f"metadata.name={node_name}"}
        self.nodes = WatchCache(api, NODES, Node.decode, query=this_node, on_change=self._node_changed, on_sync=wake)
        self.classes = WatchCache(api, STORAGE_CLASSES, StorageClass.decode, on_change=lambda _: wake(), on_sync=wake)

    @property
    def node(self) -> Node | None:
        return self.nodes.get(self.node_name)

    def problems(self) -> list[str]:
        unsynced = self.volumes.problems() + self.nodes.problems() + self.classes.problems()
        absent = [] if self.node else [f'there is no Node "{self.node_name}"; check MY_NODE_NAME']
        return unsynced or absent

    def doubt(self, pv_names: Collection[str]) -> None:
        with self.volumes.lock:
            self._doubtful.update(pv_names)

    def doubt_strays(self, paths: Collection[str]) -> None:
        self.doubt([pv.name for pv in self._strays.values() if posixpath.normpath(pv.path) in paths])

    def snapshot(self) -> tuple[list[PersistentVolume], list[PersistentVolume]]:
        """This node's PVs, and those whose deletion the watch saw and the server has confirmed."""
        while True:
            with self.volumes.lock:
                if not self._doubtful:
                    volumes = {pv.name: pv for pv in self.volumes.values()}
                    self._strays = {name: pv for name, pv in self._strays.items() if name not in volumes}
                    return [*volumes.values(), *self._strays.values()], list(self._deleted.values())
                name = self._doubtful.pop()
            try:
                self._read(name)
            except BaseException:
                self.doubt([name])
                raise

    def forget(self, deleted: Collection[PersistentVolume]) -> None:
        """The ledger has learned of these deletions."""
        with self.volumes.lock:
            for pv in deleted:
                if self._deleted.get(pv.name) is pv:
                    del self._deleted[pv.name]

    def absorb(self, document: Json) -> PersistentVolume:
        """Takes in the answer to a write or a live read."""
        pv, node = PersistentVolume.decode(document), self.node
        self._strays.pop(pv.name, None)
        if node and node.labelled(pv):
            self.volumes.remember(document)
        elif node and node.has(pv):
            self._strays[pv.name] = pv
        return pv

    def search(self, on_page: Callable[[], None]) -> None:
        """Pages through every PV in the cluster for this node's strays, because a name can mislead."""
        log.info("there is no ledger yet, so all PVs are searched once for those of this node")
        for page in self._api.pages(VOLUMES):
            on_page()
            for document in page["items"]:
                if "local" in document["spec"]:
                    self.absorb(document)

    def vacancy(self, slot: Slot) -> Vacancy | None:
        """None if the path turns out to have a PV, which the next snapshot then includes."""
        assert slot.entry
        parts, record = (slot.entry.name, self.node_name, slot.entry.storage_class), slot.record
        short, long = naming.upstream_name(*parts), naming.long_name(*parts, slot.path)
        last = record.pv_name if record else ""
        found = {name: self._read(name) for name in {short, last} if name}
        name = long if found[short] or last == long else short
        if name not in found:
            found[name] = self._read(name)
        if any(pv and slot.world.node.has(pv) and posixpath.normpath(pv.path) == slot.path for pv in found.values()):
            return None
        if found[name]:
            raise Conflict(f"both names for {slot.path} are taken; rename it, or delete the PV {name}")
        if record and record.claim:
            claim = self._api.get(CLAIMS, record.claim.name, record.claim.namespace)
            if claim and claim["metadata"]["uid"] == record.claim.uid:
                return Vacancy(name, claim["spec"].get("volumeName") or name)
        return Vacancy(name)

    def rivals(self, slot: Slot) -> Rivals:
        assert slot.disk
        query = {"labelSelector": f"{names.SHARED_DISK}={naming.shared_disk_label(slot.disk.identity)}"}
        found = map(PersistentVolume.decode, self._api.items(VOLUMES, query=query))
        others = tuple(pv for pv in found if not slot.pv or pv.uid != slot.pv.uid)
        now = self._api.clock.monotonic()
        if others:
            self._rival_seen[slot.disk.identity] = now
        return Rivals(others, now - self._rival_seen.get(slot.disk.identity, self._started) < SHARED_GRACE)

    def current_version(self, pv: PersistentVolume) -> int:
        live = self._read(pv.name)
        return live.version if live and live.uid == pv.uid else 0

    def _read(self, name: str) -> PersistentVolume | None:
        with self.volumes.lock:
            deleted = self._deleted.get(name)
        document = self._api.get(VOLUMES, name)
        if document is None:
            self._strays.pop(name, None)
            return None
        pv = self.absorb(document)
        if deleted and deleted.uid == pv.uid:  # it only lost its label
            self.forget([deleted])
        return pv

    def _volume_changed(self, change: Change[PersistentVolume]) -> None:
        if change.new is None:
            self._doubtful.add(change.key)
            if change.final:
                self._deleted[change.key] = change.final
        self._on_volume(change)
        self._wake()

    def _node_changed(self, change: Change[Node]) -> None:
        old, new = change.old, change.new
        if not (old and new and old.uid == new.uid):
            self._on_node()
        if not (old and new and replace(old, version=0) == replace(new, version=0)):  # not for the kubelet's status
            self._wake()
