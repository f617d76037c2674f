"""The agent's metrics. Gauges are worked out from the last plan at each scrape, so none can drift."""

import math
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.config.live import LiveConfig
from agent.host.disk import BLOCK, FILESYSTEM, GIB, Skip
from agent.plan.actions import Step
from agent.selection.selector import Verdict
from agent.wipe.order import Refused, Stopped
from agent.wipe.runner import Outcome, Wipe
from common.contract.volume import State

PREFIX = "local_volume_provisioner"
_MODES = (FILESYSTEM, BLOCK)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # upstream's buckets
_WIPE_SECONDS = (*_SECONDS, 60, 300, 1800, 7200, 28800)


class Metrics(Collector):
    def __init__(self, registry: CollectorRegistry, config: LiveConfig, wipes: Callable[[], Sequence[Wipe]]) -> None:
        self.steps: Sequence[Step] = ()
        self.verdicts: Sequence[Verdict] = ()
        self._config = config
        self._wipes = wipes
        self._ended: Tally[bool] = Tally()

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
        for mode in _MODES:
            self._discovered.labels(mode)
            for kind in ("process", "job"):
                self._wiped.labels(mode, kind)
                self._wipe_failed.labels(mode, kind)
        for method in ("create", "delete"):
            self._requests.labels(method)
            self._requests_failed.labels(method)
        registry.register(self)

    @contextmanager
    def request(self, method: str) -> Iterator[None]:
        self._requests.labels(method).inc()
        with self._request_time.labels(method).time(), self._requests_failed.labels(method).count_exceptions():
            yield

    def published(self, mode: str, seconds: float) -> None:
        self._discovered.labels(mode).inc()
        self._discovery_time.labels(mode).observe(seconds)

    def wipe_ended(self, outcome: Outcome) -> None:
        order, kind = outcome.order, "job" if outcome.by_job else "process"
        if isinstance(outcome.error, Refused | Stopped):
            return
        if not outcome.by_job:
            self._ended[outcome.error is None] += 1
        if outcome.error:
            self._wipe_failed.labels(order.kind, kind).inc()
            return
        self._wiped.labels(order.kind, kind).inc()
        capacity = f"{math.ceil(order.size / (500 * GIB)) * 500}G"
        command = order.command[0] if order.command else "default"
        self._wipe_time.labels(order.kind, kind, capacity, command).observe(outcome.seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._volumes()
        yield from self._filesystems()
        yield from self._wipe_gauges()
        verdicts = Tally((verdict.storage_class, verdict.verdict) for verdict in self.verdicts)
        yield _gauge("devices", "Devices by what a deviceSelector made of them", ("class", "verdict"), verdicts)
        yield _gauge("config_valid", "1 if the config on disk is in force", (), {(): not self._config.error})
        reloads = CounterMetricFamily(f"{PREFIX}_config_reloads_total", "Changes to the config", labels=["result"])
        reloads.add_metric(["applied"], self._config.applied)
        reloads.add_metric(["rejected"], self._config.rejected)
        yield reloads

    def _volumes(self) -> Iterator[Metric]:
        zeroes = {(name, state): 0 for name in self._config.current.classes for state in State}
        counts, sizes = Tally(zeroes), Tally(zeroes)
        capacity = Tally({(mode,): 0 for mode in _MODES})
        skipped: Tally[tuple[str, str]] = Tally()
        unhealthy = {}
        for step in self.steps:
            slot, pv = step.slot, step.slot.pv
            if isinstance(step.action, Skip) and slot.entry:
                skipped[slot.entry.storage_class, step.action.reason] += 1
                continue
            if slot.disk and not slot.overlaps:
                capacity[slot.disk.kind,] += slot.disk.size
            if pv:
                counts[pv.storage_class, pv.state] += 1
                sizes[pv.storage_class, pv.state] += pv.capacity
                if step.health:
                    unhealthy[pv.name, pv.storage_class, step.health.partition(":")[0]] = 1
        yield _gauge("persistentvolume_capacity_bytes", "The size of all volumes", ("mode",), capacity)
        yield _gauge("volumes", "PVs of this node", ("class", "state"), counts)
        yield _gauge("volume_bytes", "Their capacity", ("class", "state"), sizes)
        yield _gauge("skipped_entries", "Entries that are not published", ("class", "reason"), skipped)
        yield _gauge("volume_unhealthy", "1 for each PV with a problem", ("pv", "class", "problem"), unhealthy)

    def _filesystems(self) -> Iterator[Metric]:
        usages = {
            (slot.pv.name, slot.pv.storage_class): slot.disk.usage
            for slot in (step.slot for step in self.steps)
            if slot.pv and slot.ours and slot.disk and slot.disk.usage
        }
        for figure in ("used_bytes", "free_bytes", "used_inodes", "free_inodes"):
            values = {key: getattr(usage, figure) for key, usage in usages.items()}
            yield _gauge(f"filesystem_{figure}", "Of a mounted volume, at the last rescan", ("pv", "class"), values)

    def _wipe_gauges(self) -> Iterator[Metric]:
        wipes = self._wipes()
        yield _gauge("proctable_running", "Wipes running in the agent", (), {(): sum(bool(w.attempt) for w in wipes)})
        yield _gauge("proctable_succeeded", "Wipes that finished in the agent", (), {(): self._ended[True]})
        yield _gauge("proctable_failed", "Wipes that failed in the agent", (), {(): self._ended[False]})
        progress = {(wipe.order.pv_name,): wipe.share_done or 0 for wipe in wipes if wipe.running}
        yield _gauge("wipe_progress_ratio", "How far a running wipe is; 0 if it cannot tell", ("pv",), progress)
        failures = {(wipe.order.pv_name,): wipe.failures for wipe in wipes if wipe.failures}
        yield _gauge("wipe_failures", "Tries in a row that failed or were refused", ("pv",), failures)


def _gauge(name: str, purpose: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", purpose, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
