"""The only code that deletes claims and PVs, with the checks that the cache cannot make."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prometheus_client import Counter

from cleanup_controller.metrics import Metrics
from cleanup_controller.options import is_label_value
from cleanup_controller.records import Claim, Volume
from common.affinity import NODE_NAME, Host
from common.api import Api
from common.errors import ApiError, Conflict, NotFound, NotLeading
from common.events import Subject
from common.flags import is_object_name
from common.objects import version_of
from common.resources import NODES, VOLUMES

READ_LASTS = 1.0  # a node's PVs are deleted together, and a search by label makes the server go through every Node


@dataclass(slots=True)
class _Read:
    began: float
    lock: threading.Lock = field(default_factory=threading.Lock)
    absent: bool = False


class Deleter:
    def __init__(self, api: Api, metrics: Metrics) -> None:
        self._api = replace(api, attempts=1)  # after a Retry-After, every check is due again
        self._metrics = metrics
        self._reads: dict[frozenset[Host], _Read] = {}
        self._lock = threading.Lock()

    def node_is_absent(self, aliases: frozenset[Host]) -> bool:
        """Whether the server itself has no Node with any of these."""
        with self._lock:
            now = self._api.clock.monotonic()
            while self._reads and now - next(iter(self._reads.values())).began > READ_LASTS:
                del self._reads[next(iter(self._reads))]
            read = self._reads.setdefault(aliases, _Read(now))
        with read.lock:
            read.absent = read.absent or not any(self._finds(alias) for alias in sorted(aliases))
            return read.absent

    def delete_claim(self, volume: Volume, claim: Claim, still_due: Callable[[], bool]) -> bool:
        """False if it was gone already."""
        # The claim's preconditions say nothing of its PV, which may have been opted out just now.
        current = self._api.get(VOLUMES, volume.name)
        if current is None or version_of(current) != volume.version:
            raise Conflict(f"PV {volume.name} has changed")
        counters = self._metrics.claims_deleted, self._metrics.claims_failed
        return self._delete(volume.claim_subject, claim.version, still_due, *counters)

    def delete_volume(self, volume: Volume, still_due: Callable[[], bool]) -> bool:
        counters = self._metrics.volumes_deleted.labels(volume.phase), self._metrics.volumes_failed.labels(volume.phase)
        return self._delete(volume.subject, volume.version, still_due, *counters)

    def _finds(self, alias: Host) -> bool:
        """An affinity can hold text that no Node could have, and that would change the meaning of a request."""
        if alias.key == NODE_NAME:
            return is_object_name(alias.value) and self._api.get(NODES, alias.value) is not None
        query = {"labelSelector": f"{alias.key}={alias.value}"}
        return is_label_value(alias.value) and any(self._api.items(NODES, query=query, metadata_only=True))

    def _delete(self, what: Subject, version: int, still_due: Callable[[], bool], done: Counter, bad: Counter) -> bool:
        try:
            self._api.guarded(still_due).delete(what.resource, what.name, what.namespace, uid=what.uid, version=version)
        except NotFound:
            return False
        except ApiError as error:
            if not isinstance(error, Conflict | NotLeading):
                bad.inc()
            raise
        done.inc()
        return True
