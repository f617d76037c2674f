"""The agent's view of the API: its Node, the StorageClasses, this node's PVs, and the claims that need this node.

The functions at the end go to the server itself, because no cache can answer them or be trusted to.
"""

import json
import math
import posixpath
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import structlog

from agent.model.pvs import PvChange, is_on, labelled_for, long_name, on_demand_name, shared_disk_label, upstream_name
from agent.model.volume import Entry
from agent.pools.record import Demand
from common.contract import names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import DRY_RUN, Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json
from common.kube.errors import Conflict, Forbidden
from common.kube.resources import CLAIMS, NODES, STORAGE_CLASSES, VOLUMES
from common.runtime.frozen import shared

log = structlog.get_logger()

UNLABELLED = {"labelSelector": f"!{names.NODE}"}
CLAIMS_PATIENCE = 30.0  # A shorter break in the watch of claims does not stop the pools from serving them.
MOST_CHANGES = 4096  # a standby makes no passes. Dropping the oldest is no worse than a watch that missed them
_REPEATED = (
    "name",
    "uid",
    "path",
    "storage_class",
    "capacity",
    "policy",
    "phase",
    "mode",
    "access_modes",
    "finalizers",
)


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
            _decode_to_keep,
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
        self.claims: WatchCache[Claim] | None = None
        self._claims_thread: threading.Thread | None = None
        self._claims_fail_since = math.inf

    def watch_claims(self, on: bool, on_change: Callable[[], None]) -> None:
        """Only the controller gives claims this node's label, and it runs if a class makes volumes on demand."""

        def changed(change: Change[Claim]) -> None:
            old, new = change.old, change.new
            if old and new and replace(old, version=0, phase="") == replace(new, version=0, phase=""):
                return
            on_change()
            if new and new.volume and not (old and old.size == new.size):
                self._wake()  # it may be asking to grow

        if on and self.claims is None:
            query = {"labelSelector": f"{names.NODE}={names.label_value(self.node_name)}"}
            self.claims = WatchCache(
                self._api,
                CLAIMS,
                Claim.decode,
                query=query,
                any_replica=True,
                relist_after_failure=True,
                on_change=changed,
                on_sync=on_change,
            )
            self._claims_thread = threading.Thread(target=self.claims.run, name="claims", daemon=True)
            self._claims_thread.start()
        elif not on and self.claims is not None:
            self.claims.stop()
            self.claims = self._claims_thread = None

    def dead(self) -> list[str]:
        thread = self._claims_thread
        return ["the claims loop has died; see the log"] if thread and thread.ident and not thread.is_alive() else []

    @property
    def claims_are_listed(self) -> bool:
        """Or cannot be. Until then, a volume that was just made for a claim would look unwanted."""
        return self.claims is None or self.claims.synced or self.claims.error is not None

    def demand(self) -> Demand:
        if (node := self.node) is None:
            raise Conflict("the Node has just been deleted")
        classes = {storage_class.name: storage_class for storage_class in self.classes.values()}
        if (claims := self.claims) is None:
            return Demand(node=node, classes=classes)
        now = self._api.clock.monotonic()
        self._claims_fail_since = min(self._claims_fail_since, now) if claims.error else math.inf
        is_lasting = isinstance(claims.error, Forbidden) or now - self._claims_fail_since > CLAIMS_PATIENCE
        is_deaf = claims.error and (is_lasting or not claims.version)
        problem = f"the agent cannot watch claims: {claims.error}" if is_deaf else ""
        return Demand(node=node, classes=classes, claims=claims.values(), problem=problem)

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

    def known(self, name: str) -> PersistentVolume | None:
        return self.pvs.get(name) or self._unwatched.get(name)

    def read(self, name: str) -> PersistentVolume | None:
        """The PV as the server has it now."""
        with self.pvs.lock:
            deletions = [change for change in self._changes if change.deleted and change.pv.name == name]
        if (document := self._api.get(VOLUMES, name)) is None:
            with self.pvs.lock:
                self._unwatched.pop(name, None)
            return None
        pv = PersistentVolume.decode(document)
        if not self._may_hide_a_change(pv):
            self.absorb(document)
        if only_lost_its_label := [change for change in deletions if change.pv.uid == pv.uid]:
            self.forget(only_lost_its_label)
        return pv

    def _may_hide_a_change(self, pv: PersistentVolume) -> bool:
        """An old manifest may have undone a binding or a Retain, of which only the watch can still tell.

        The cache drops the events that a read has overtaken, so such a PV is left to the watch.
        """
        known, node = self.pvs.get(pv.name), self.node
        if not (known and node and known.uid == pv.uid and labelled_for(node, pv)):
            return False
        return known.annotations.get(names.LAST_CLAIM) != pv.annotations.get(names.LAST_CLAIM)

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
        # Neither the kubelet's status nor the agent's own report of free space needs a pass.
        if not (old and new and old.without_free_space() == new.without_free_space()):
            self._wake()


def _decode_to_keep(document: Json) -> PersistentVolume:
    """A node's PVs differ in a few strings, and one PV's versions in fewer. Sharing the rest saves much memory."""
    pv = PersistentVolume.decode(document)
    return replace(
        pv,
        labels=_shared_mapping(tuple(pv.labels.items())),
        annotations=_shared_mapping(tuple(pv.annotations.items())),
        terms=_shared_terms(json.dumps(pv.terms)),
        **{name: shared(getattr(pv, name)) for name in _REPEATED},
    )


@lru_cache(maxsize=32)
def _shared_mapping(items: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return {shared(key): shared(value) for key, value in items}


@lru_cache(maxsize=16)
def _shared_terms(text: str) -> tuple[Json, ...]:
    return tuple(json.loads(text))


def free_name(view: ClusterView, node: Node, entry: Entry, last_name: str, changes: Iterable[PvChange]) -> str:
    """A name for the entry's new PV. Empty if its path turns out to have a PV, which is then added to the view.

    `changes` are this pass's. If the last PV's deletion is among them, the snapshot has just read that name.
    """
    parts = (entry.name, node.name, entry.storage_class)
    short, long = upstream_name(*parts), long_name(*parts, entry.host_path)
    if order := entry.order:
        short = on_demand_name(order.claim_uid)
    just_read = last_name if any(change.deleted and change.pv.name == last_name for change in changes) else ""
    to_check = filter(None, dict.fromkeys((short, last_name)))
    found = {name: view.known(name) if name == just_read else view.read(name) for name in to_check}
    name = long if found[short] or last_name == long else short
    if name not in found:
        found[name] = view.read(name)
    if any(pv and is_on(node, pv) and posixpath.normpath(pv.path) == entry.host_path for pv in found.values()):
        return ""
    if found[name]:
        raise Conflict(f"both names for {entry.host_path} are taken; rename it, or delete the PV {name}")
    return name


def live_claim(api: Api, reference: ClaimRef) -> Claim | None:
    """The PVC with the claimRef's UID, or None. A later PVC with the same name does not count."""
    document = api.get(CLAIMS, reference.name, reference.namespace) if reference.uid else None
    return Claim.decode(document) if document and document["metadata"]["uid"] == reference.uid else None


def live_claims(api: Api, references: Iterable[ClaimRef]) -> dict[str, str]:
    """Maps the UID of each of these PVCs that still exists to its volumeName."""
    return {claim.uid: claim.volume for reference in references if (claim := live_claim(api, reference))}


def pvs_of_shared_volume(api: Api, identity: str) -> list[PersistentVolume]:
    query = {"labelSelector": f"{names.SHARED_DISK}={shared_disk_label(identity)}"}
    return [PersistentVolume.decode(document) for document in api.items(VOLUMES, query=query)]


def retain_sticks(api: Api, pv: PersistentVolume) -> bool:
    """Asks with a dry run whether the server would store the policy Retain.

    If it would not, an admission webhook forces Delete, so the PV's Delete is not an operator's request for a wipe.
    """
    patch = {"metadata": {"uid": pv.uid}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}}
    return PersistentVolume.decode(api.request("patch", VOLUMES, pv.name, body=patch, query=DRY_RUN)).policy == "Retain"
