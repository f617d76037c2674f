"""Keeps this node's LocalDrives as the last plan wants them, on a thread of its own, so that no volume waits for it."""

import json
import threading
from collections.abc import Callable, Mapping
from functools import partial

from agent.cluster.retries import Retries, RetryKey
from agent.volumes.events import Reporter
from common.contract import names
from common.contract.drive import DRIVES, DriveSpec, DriveStatus, LocalDrive
from common.contract.objects import Node
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict
from common.runtime.frozen import frozen

ASK_FOR_CRD_EVERY = 30.0


@frozen(kw_only=True)
class Wanted:
    found: LocalDrive | None  # the object that this was planned for
    spec: DriveSpec
    status: DriveStatus | None  # None if the object is to go
    installation: str


class LocalDrives:
    """`on_request` is called when an object comes or goes, or its spec or its writer changes."""

    def __init__(self, api: Api, node_name: str, reporter: Reporter, on_request: Callable[[], None]) -> None:
        self.of_other_nodes: set[str] = set()  # the names that another Node's objects turned out to have
        self._api = api
        self._reporter = reporter
        self._on_request = on_request
        self._label = {names.NODE: names.label_value(node_name)}
        self._retries = Retries(api.clock)
        self._changed = threading.Event()
        self._plan: tuple[Node, Mapping[str, Wanted]] | None = None
        self.cache = WatchCache(
            api,
            DRIVES,
            LocalDrive.decode,
            query={"labelSelector": f"{names.NODE}={self._label[names.NODE]}"},
            relist_after_failure=True,
            optional_retry=ASK_FOR_CRD_EVERY,
            on_change=self._object_changed,
            on_sync=self._sync_changed,
        )
        self._was_synced: bool | None = None

    @property
    def answered(self) -> bool:
        """The server has listed them, or has failed to."""
        return self._was_synced is not None

    def current(self) -> dict[str, LocalDrive] | None:
        """None while they cannot be read, as without the CRD."""
        return {drive.name: drive for drive in self.cache.values()} if self.cache.synced else None

    def want(self, node: Node, wanted: Mapping[str, Wanted]) -> None:
        if self._plan != (node, wanted):
            self._plan = (node, wanted)
            self._changed.set()

    def run(self) -> None:
        while True:
            self._changed.wait(self._retries.next_retry())
            self._changed.clear()
            self._retries.begin_pass()
            if (plan := self._plan) and self.cache.synced:
                for name, wanted in plan[1].items():
                    if self._plan is plan:
                        self._bring_up_to_date(plan[0], name, wanted)

    def _sync_changed(self) -> None:
        if self._was_synced != self.cache.synced:
            self._was_synced = self.cache.synced
            self._on_request()
            self._changed.set()

    def _object_changed(self, change: Change[LocalDrive]) -> None:
        old, new = change.old, change.new
        if not (old and new and _as_planned_for(old) == _as_planned_for(new)):
            self._on_request()
        self._changed.set()

    def _bring_up_to_date(self, node: Node, name: str, wanted: Wanted) -> None:
        found = self.cache.get(name)
        if (wanted.found and _as_planned_for(wanted.found)) != (found and _as_planned_for(found)):
            return  # an operator's edit must be taken in first
        if found is None:
            if wanted.status:
                self._write("create", name, wanted.spec.encode(), partial(self._create, node, name, wanted))
        elif wanted.status is None:
            delete = partial(self._api.delete, DRIVES, name, uid=found.uid, version=found.version)
            self._write("delete", name, {}, delete)
        elif (found.spec, found.node_uid, found.installation) != (wanted.spec, node.uid, wanted.installation):
            changes = {"metadata": _ownership(node, wanted), "spec": wanted.spec.encode()}
            self._write("update", name, changes, partial(self._patch, found, changes, ""))
        elif found.status != wanted.status:
            changes = {"status": wanted.status.encode()}
            self._write("status", name, changes, partial(self._patch, found, changes, "status"))

    def _create(self, node: Node, name: str, wanted: Wanted) -> None:
        metadata, spec = {"name": name, "labels": self._label, **_ownership(node, wanted)}, wanted.spec.encode()
        body = {"apiVersion": DRIVES.api_version, "kind": DRIVES.kind, "metadata": metadata, "spec": spec}
        try:
            self.cache.remember(self._api.create(DRIVES, body))
        except Conflict:
            if not (existing := self._api.get(DRIVES, name)):
                raise
            if existing["metadata"].get("labels", {}).get(names.NODE) not in (None, self._label[names.NODE]):
                self.of_other_nodes.add(name)
                self._on_request()
            else:  # someone has removed its label, or made it by hand
                self.cache.remember(self._api.patch(DRIVES, name, {"metadata": {"labels": self._label}}))

    def _patch(self, found: LocalDrive, changes: Json, subresource: str) -> None:
        metadata = changes.get("metadata", {}) | {"uid": found.uid, "resourceVersion": str(found.version)}
        body = changes | {"metadata": metadata}
        self.cache.remember(self._api.request("patch", DRIVES, found.name, subresource=subresource, body=body))

    def _write(self, kind: str, name: str, content: Json, send: Callable[[], object]) -> None:
        key, text = RetryKey(kind, "", name), names.digest(json.dumps(content))
        if not self._retries.due(key, text):
            return
        try:
            send()
        except ApiError as error:
            if problem := self._retries.failed(key, f"the LocalDrive {name}: {error}", error):
                self._reporter.write_rejected(None, problem)
        else:
            self._retries.succeeded(key, text)


def _as_planned_for(found: LocalDrive) -> tuple[str, int, str]:
    """A plan holds until one of these changes."""
    return found.uid, found.generation, found.installation


def _ownership(node: Node, wanted: Wanted) -> Json:
    return {"ownerReferences": [node.owner_reference], "annotations": {names.INSTALLATION: wanted.installation}}
