"""The list-and-watch loop that keeps a cache current.

The `kubernetes` package's informer has no pages, bookmarks, back-off or synced signal, so this is our own.
"""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

import structlog

from common.kube.api import Api, Query, watch_events
from common.kube.documents import Json, version_of
from common.kube.errors import ApiError, Expired, Forbidden, NotFound, Unavailable
from common.kube.resources import Resource
from common.kube.transport import Response
from common.runtime.pacing import backoff

log = structlog.get_logger()

# The server ends each watch before it could pass for a dead one. Where nothing changes, it may send no bookmarks.
LIFETIME = (62, 72)


class Watch(ABC):
    """A subclass decides what is listed and kept. `on_sync` is called when `synced` may have changed.

    `relist_after_failure` is for a short list that must be right after etcd is restored. Otherwise a restore is noticed
    only while the server's resource version is still below the last one seen.

    `optional_retry` is for a kind that need not be installed or readable: the seconds between asking for it then.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        *,
        namespace: str = "",
        query: Query | None = None,
        metadata_only: bool = False,
        relist_after_failure: bool = False,
        optional_retry: float = 0,
        on_sync: Callable[[], None],
    ) -> None:
        self.resource = resource
        self.error: ApiError | None = None  # why it is not synced
        self._api = api
        self._namespace = namespace
        self._query = query or {}
        self._metadata_only = metadata_only
        self._relist_after_failure = relist_after_failure
        self._optional_retry = optional_retry
        self._on_sync = on_sync
        self._version = 0
        self._synced = False
        self._watch: Response | None = None
        self._stopped = threading.Event()
        self.lock = threading.RLock()  # held while a change is applied; take it to read both sides at one instant

    @abstractmethod
    def _list(self) -> None:
        """Replaces what is kept, and sets `_version` to where the watch is to begin."""

    @abstractmethod
    def _apply(self, document: Json, deleted: bool = False) -> None:
        """Takes in one event of the watch, under `lock`."""

    @property
    def synced(self) -> bool:
        """True only while a watch is open behind a complete list."""
        return self._synced

    @property
    def version(self) -> int:
        """The resource version up to which the copy has followed the server."""
        return self._version

    def problems(self) -> list[str]:
        return [] if self._synced else [str(self.error or f"{self.resource} are not listed yet")]

    def run(self) -> None:
        """Keeps the copy current until `stop`."""
        try:
            self._keep_current()
        finally:
            self._synced = False  # also if a callback raised, since nothing follows the server any more

    def _keep_current(self) -> None:
        failures = 0
        listed = False
        while not self._stopped.is_set():
            began = self._api.clock.monotonic()
            try:
                if not listed or (failures and (self._relist_after_failure or self._server_went_back())):
                    self._list()
                    listed = True
                self._follow()
                if self._api.clock.monotonic() - began < 1:
                    raise Unavailable(f"the watch of {self.resource} ended at once")
                failures = 0
            except ApiError as error:
                if self._stopped.is_set():
                    return
                was_healthy = self._synced and self._api.clock.monotonic() - began > 10
                failures = 1 if was_healthy else failures + 1
                listed = listed and not isinstance(error, Expired)
                self._lose_sync(error)
                self._stopped.wait(max(error.retry_after, backoff(failures, 0.2, self._optional_retry or 10)))

    def stop(self) -> None:
        self._stopped.set()
        self._synced = False
        if watch := self._watch:
            watch.interrupt()

    def _lose_sync(self, error: ApiError) -> None:
        if self.error is None or self.error.status != error.status:
            absent = isinstance(error, NotFound | Forbidden)
            report = log.info if isinstance(error, Expired) or (self._optional_retry and absent) else log.warning
            report("watch interrupted", resource=str(self.resource), error=str(error))
        self.error = error
        self._synced = False
        self._on_sync()

    def _server_went_back(self) -> bool:
        """After etcd is restored or emptied, a watch from our version would wait in silence."""
        nothing = {"fieldSelector": "metadata.name=-"}
        return version_of(next(self._api.pages(self.resource, self._namespace, nothing))) < self._version

    def _follow(self) -> None:
        query = {**self._query, "resourceVersion": str(self._version), "timeoutSeconds": str(random.randint(*LIFETIME))}
        self._watch = self._api.watch(self.resource, self._namespace, query, self._metadata_only)
        if self._stopped.is_set():
            self._watch.close()
            return
        if not self._synced:
            self._synced, self.error = True, None
            self._on_sync()
        for kind, document in watch_events(self._watch):
            with self.lock:
                self._version = version_of(document)
                if kind != "BOOKMARK":
                    self._apply(document, deleted=kind == "DELETED")
