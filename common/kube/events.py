"""Kubernetes Events, de-duplicated and sent in the background."""

import queue
import threading
import uuid
from collections import OrderedDict
from dataclasses import replace

import structlog

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError, Unavailable
from common.kube.resources import EVENTS, Resource
from common.runtime.frozen import frozen
from common.runtime.pacing import backoff

log = structlog.get_logger()

REPEAT_AFTER = 45 * 60.0  # the server drops an Event after an hour, so a lasting condition is told again
REMEMBERED = 8192
ATTEMPTS = 8
LAST_CALL = 2.0


@frozen
class Subject:
    resource: Resource
    name: str
    uid: str
    namespace: str = ""


class Recorder:
    """Each Event is also a log line. Recording never blocks or fails."""

    def __init__(self, api: Api, component: str, host: str = "") -> None:
        self._api = replace(api, timeout=5)
        self._source = {"component": component, "host": host}
        self._told: OrderedDict[int, float] = OrderedDict()
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._give_up_at = float("inf")

    def normal(self, subject: Subject, reason: str, message: str) -> None:
        self._record("Normal", subject, reason, message)

    def warning(self, subject: Subject, reason: str, message: str) -> None:
        self._record("Warning", subject, reason, message)

    def run(self) -> None:
        while (event := self._outbox.get()) and self._api.clock.monotonic() < self._give_up_at:
            self._send(event)

    def stop(self) -> None:
        """What is queued gets one try, for a short while. It is all in the log anyway."""
        self._give_up_at = self._api.clock.monotonic() + LAST_CALL
        self._stopped.set()
        self._outbox.put(None)

    def _record(self, kind: str, subject: Subject, reason: str, message: str) -> None:
        now = self._api.clock.monotonic()
        key = hash((subject, reason, message))
        with self._lock:
            if now - self._told.get(key, -REPEAT_AFTER) < REPEAT_AFTER:
                return
            self._told[key] = now
            self._told.move_to_end(key)
            if len(self._told) > REMEMBERED:
                self._told.popitem(last=False)
        name = f"{subject.namespace}/{subject.name}".lstrip("/")
        (log.warning if kind == "Warning" else log.info)(message, reason=reason, kind=subject.resource.kind, name=name)
        if self._outbox.qsize() < REMEMBERED:
            self._outbox.put(self._encode(kind, subject, reason, message))

    def _encode(self, kind: str, subject: Subject, reason: str, message: str) -> Json:
        now = self._api.clock.timestamp()
        return {
            "metadata": {
                "name": f"{subject.name[:200].rstrip('.-')}.{uuid.uuid4().hex[:16]}",
                "namespace": subject.namespace or "default",
            },
            "involvedObject": {
                "apiVersion": subject.resource.api_version,
                "kind": subject.resource.kind,
                "name": subject.name,
                "namespace": subject.namespace,
                "uid": subject.uid,
            },
            "type": kind,
            "reason": reason,
            "message": message[:1024],
            "source": self._source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }

    def _send(self, event: Json) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._api.create(EVENTS, event, event["metadata"]["namespace"])
                return
            except ApiError as error:
                final = attempt == ATTEMPTS or not isinstance(error, Unavailable)
                if final or self._stopped.wait(max(error.retry_after, backoff(attempt, 0.5, 30))):
                    log.warning("an Event was not recorded", reason=event["reason"], error=str(error))
                    return
