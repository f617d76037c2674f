"""The metrics that count what the agent does with volumes. The gauges are in agent/metrics.py."""

import math
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram

from agent.model.volume import BLOCK, FILESYSTEM, GIB
from agent.model.wipe import Outcome, Refused, Stopped

PREFIX = "local_volume_provisioner"
MODES = (FILESYSTEM, BLOCK)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # upstream's buckets
_WIPE_SECONDS = (*_SECONDS, 60, 300, 1800, 7200, 28800)


class Counters:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.wipes_in_agent: Tally[bool] = Tally()  # by whether they succeeded

        def counter(name: str, purpose: str, *labels: str) -> Counter:
            return Counter(f"{PREFIX}_{name}", purpose, labels, registry=registry)

        def histogram(name: str, purpose: str, *labels: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(f"{PREFIX}_{name}", purpose, labels, registry=registry, buckets=buckets)

        self._discovered = counter("persistentvolume_discovery_total", "PVs created", "mode")
        self._discovery_time = histogram("persistentvolume_discovery_duration_seconds", "Time to create a PV", "mode")
        self._wiped = counter("persistentvolume_delete_total", "Wipes finished", "mode", "type")
        self._wipe_failed = counter("persistentvolume_delete_failed_total", "Wipes that failed", "mode", "type")
        labels = ("mode", "type", "capacity", "cleanup_command")
        self._wipe_time = histogram("persistentvolume_delete_duration_seconds", "Wipes", *labels, buckets=_WIPE_SECONDS)
        self._requests = counter("apiserver_requests_total", "Requests to create or delete a PV", "method")
        self._requests_failed = counter("apiserver_requests_failed_total", "Those that failed", "method")
        self._request_time = histogram("apiserver_requests_duration_seconds", "Their duration", "method")
        # A series that starts at 0 lets increase() see its first step.
        for mode in MODES:
            self._discovered.labels(mode)
            for kind in ("process", "job"):
                self._wiped.labels(mode, kind)
                self._wipe_failed.labels(mode, kind)
        for method in ("create", "delete"):
            self._requests.labels(method)
            self._requests_failed.labels(method)

    @contextmanager
    def request(self, method: str) -> Iterator[None]:
        self._requests.labels(method).inc()
        with self._request_time.labels(method).time(), self._requests_failed.labels(method).count_exceptions():
            yield

    def published(self, mode: str, seconds: float) -> None:
        self._discovered.labels(mode).inc()
        self._discovery_time.labels(mode).observe(seconds)

    def wipe_ended(self, outcome: Outcome) -> None:
        request, kind = outcome.request, "job" if outcome.by_job else "process"
        if isinstance(outcome.error, Refused | Stopped):
            return
        if not outcome.by_job:
            self.wipes_in_agent[outcome.error is None] += 1
        if outcome.error:
            self._wipe_failed.labels(request.kind, kind).inc()
            return
        self._wiped.labels(request.kind, kind).inc()
        capacity = f"{math.ceil(request.size / (500 * GIB)) * 500}G"
        command = request.command[0] if request.command else "default"
        self._wipe_time.labels(request.kind, kind, capacity, command).observe(outcome.seconds)
