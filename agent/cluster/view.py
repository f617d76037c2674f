"""The agent's view of the API: its Node, the StorageClasses and this node's PVs, and never anyone else's."""

import posixpath
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

import structlog

from agent.model.ownership import PvChange, is_on, labelled_for
from common.contract import names
from common.contract.objects import Node, StorageClass
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json
from common.kube.resources import NODES, STORAGE_CLASSES, VOLUMES

log = structlog.get_logger()

UNLABELLED = {"labelSelector": f"!{names.NODE}"}
MOST_CHANGES = 4096  # a standby makes no passes. Dropping the oldest is no worse than a watch that missed them


class ClusterView:
    """PVs with this node's label come from a watch. Those without, upstream's or hand-made, are read by name."""

    def __init__(
        self,
        api: Api,
        node_name: str,
        wake: Callable[[], None],
        on_pv: Callable[[Change[PersistentVolume]], None],
        on_new_node: Callable[[], None],
    ) -> None:
        self.node_name = node_name
        self.discoveries = 0  # grows when a read finds a PV of this node that was not known
        self._api = api
        self._wake = wake
        self._on_pv = on_pv
        self._on_new_node = on_new_node
        self._unwatched: dict[str, PersistentVolume] = {}
        self._to_reread: set[str] = set()
        self._changes: deque[PvChange] = deque(maxlen=MOST_CHANGES)
        self.pvs = WatchCache(
            api,
            VOLUMES,
            PersistentVolume.decode,
            query={"labelSelector": f"{names.NODE}={names.label_value(node_name)}"},
            any_replica=True,
            relist_after_failure=True,
            on_change=self._pv_changed,
            on_sync=wake,
        )
        self.nodes = WatchCache(
            api,
            NODES,
            Node.decode,
            query={"fieldSelector": f"metadata.name={node_name}"},
            on_change=self._node_changed,
            on_sync=wake,
        )
        self.classes = WatchCache(api, STORAGE_CLASSES, StorageClass.decode, on_change=lambda _: wake(), on_sync=wake)

    @property
    def node(self) -> Node | None:
        return self.nodes.get(self.node_name)

    def problems(self) -> list[str]:
        unsynced = self.pvs.problems() + self.nodes.problems() + self.classes.problems()
        absent = [] if self.node else [f'there is no Node "{self.node_name}"; check MY_NODE_NAME']
        return unsynced or absent

    def reread(self, pv_names: Collection[str]) -> None:
        """Has the next snapshot read these PVs from the server."""
        with self.pvs.lock:
            self._to_reread.update(pv_names)

    def reread_unwatched(self, paths: Collection[str]) -> None:
        with self.pvs.lock:
            self.reread([pv.name for pv in self._unwatched.values() if posixpath.normpath(pv.path) in paths])

    def snapshot(self) -> tuple[list[PersistentVolume], list[PvChange]]:
        """This node's PVs, and their changes in order. The server has confirmed each deletion among those."""
        while True:
            with self.pvs.lock:
                if not self._to_reread:
                    watched = {pv.name: pv for pv in self.pvs.values()}
                    self._unwatched = {name: pv for name, pv in self._unwatched.items() if name not in watched}
                    return [*watched.values(), *self._unwatched.values()], list(self._changes)
                name = self._to_reread.pop()
            try:
                self.read(name)
            except BaseException:
                self.reread([name])
                raise

    def forget(self, changes: Collection[PvChange]) -> None:
        """Drops changes that the ledger has taken in, or that turned out to be none."""
        done = set(map(id, changes))
        with self.pvs.lock:
            self._changes = deque((change for change in self._changes if id(change) not in done), MOST_CHANGES)

    def absorb(self, document: Json) -> PersistentVolume:
        """Takes in the answer to a write or a read."""
        pv, node = PersistentVolume.decode(document), self.node
        with self.pvs.lock:
            known = self._unwatched.pop(pv.name, None) or self.pvs.get(pv.name)
            if node and labelled_for(node, pv):
                self.pvs.remember(document)
            elif node and is_on(node, pv):
                self._unwatched[pv.name] = pv
                self.discoveries += known is None
        return pv

    def read(self, name: str) -> PersistentVolume | None:
        """The PV as the server has it now."""
        with self.pvs.lock:
            deletions = [change for change in self._changes if change.deleted and change.pv.name == name]
        if (document := self._api.get(VOLUMES, name)) is None:
            with self.pvs.lock:
                self._unwatched.pop(name, None)
            return None
        pv = self.absorb(document)
        if only_lost_its_label := [change for change in deletions if change.pv.uid == pv.uid]:
            self.forget(only_lost_its_label)
        return pv

    def search(self) -> None:
        """Pages through the PVs that no agent has labelled, since one of this node's can have any name."""
        log.info("searching the unlabelled PVs for those of this node")
        for document in self._api.items(VOLUMES, query=UNLABELLED):
            if "local" in document["spec"]:
                self.absorb(document)

    def _pv_changed(self, change: Change[PersistentVolume]) -> None:
        if change.new is None:
            self._to_reread.add(change.key)
        if state := change.new or change.final:
            self._changes.append(PvChange(state, deleted=change.new is None))
        self._on_pv(change)
        self._wake()

    def _node_changed(self, change: Change[Node]) -> None:
        old, new = change.old, change.new
        if not (old and new and old.uid == new.uid):
            self._on_new_node()
        if not (old and new and replace(old, version=0) == replace(new, version=0)):  # not for the kubelet's status
            self._wake()
