"""The agent's gauges. They are worked out from the last plan at each scrape, so none can drift."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.apply.counters import MODES, PREFIX
from agent.config.live import LiveConfig
from agent.loop.discovery import Discovery
from agent.loop.reconcile import Reconciler
from agent.plan.actions import SkipEntry
from agent.plan.health import health
from common.contract.volume import State


class Gauges(Collector):
    def __init__(self, config: LiveConfig, reconciler: Reconciler, discovery: Discovery) -> None:
        self._config = config
        self._reconciler = reconciler
        self._discovery = discovery

    def collect(self) -> Iterator[Metric]:
        yield from self._volumes()
        yield from self._filesystems()
        yield from self._wipe_gauges()
        verdicts = Tally((verdict.storage_class, verdict.code) for verdict in self._discovery.verdicts)
        yield gauge("devices", "Devices by what a deviceSelector made of them", ("class", "verdict"), verdicts)
        yield gauge("config_valid", "1 if the config on disk is in force", (), {(): not self._config.error})
        reloads = CounterMetricFamily(f"{PREFIX}_config_reloads_total", "Changes to the config", labels=["result"])
        reloads.add_metric(["applied"], self._config.applied)
        reloads.add_metric(["rejected"], self._config.rejected)
        yield reloads

    def _volumes(self) -> Iterator[Metric]:
        zeroes = {(name, state): 0 for name in self._config.current.classes for state in State}
        counts, sizes = Tally(zeroes), Tally(zeroes)
        capacity = Tally({(mode,): 0 for mode in MODES})
        skipped: Tally[tuple[str, str]] = Tally()
        unhealthy = {}
        for step in self._reconciler.steps:
            facts, pv = step.facts, step.facts.pv
            if isinstance(step.action, SkipEntry) and facts.entry:
                skipped[facts.entry.storage_class, step.action.reason] += 1
                continue
            if facts.volume and not facts.overlaps:
                capacity[facts.volume.kind,] += facts.volume.size
            if pv:
                counts[pv.storage_class, pv.state] += 1
                sizes[pv.storage_class, pv.state] += pv.capacity
                if problem := health(step):
                    unhealthy[pv.name, pv.storage_class, problem.code] = 1
        yield gauge("persistentvolume_capacity_bytes", "The size of all volumes", ("mode",), capacity)
        yield gauge("volumes", "PVs of this node", ("class", "state"), counts)
        yield gauge("volume_bytes", "Their capacity", ("class", "state"), sizes)
        yield gauge("skipped_entries", "Entries that are not published", ("class", "reason"), skipped)
        yield gauge("volume_unhealthy", "1 for each PV with a problem", ("pv", "class", "problem"), unhealthy)

    def _filesystems(self) -> Iterator[Metric]:
        usages = {
            (facts.pv.name, facts.pv.storage_class): facts.volume.usage
            for facts in (step.facts for step in self._reconciler.steps)
            if facts.pv and facts.ours and facts.volume and facts.volume.usage
        }
        for figure in ("used_bytes", "free_bytes", "used_inodes", "free_inodes"):
            values = {key: getattr(usage, figure) for key, usage in usages.items()}
            yield gauge(f"filesystem_{figure}", "Of a mounted volume, at the last rescan", ("pv", "class"), values)

    def _wipe_gauges(self) -> Iterator[Metric]:
        wipes, ended = self._reconciler.wipes.all(), self._reconciler.counters.wipes_in_agent
        yield gauge("proctable_running", "Wipes running in the agent", (), {(): sum(bool(w.attempt) for w in wipes)})
        yield gauge("proctable_succeeded", "Wipes that finished in the agent", (), {(): ended[True]})
        yield gauge("proctable_failed", "Wipes that failed in the agent", (), {(): ended[False]})
        progress = {(wipe.request.pv_name,): wipe.share_done or 0 for wipe in wipes if wipe.running}
        yield gauge("wipe_progress_ratio", "How far a running wipe is; 0 if it cannot tell", ("pv",), progress)
        failures = {(wipe.request.pv_name,): wipe.failures for wipe in wipes if wipe.failures}
        yield gauge("wipe_failures", "Tries in a row that failed or were refused", ("pv",), failures)


def gauge(name: str, purpose: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", purpose, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
