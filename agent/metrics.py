"""The agent's gauges. They are worked out from the last plans at each scrape, so none can drift."""

from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.config.load import LiveConfig
from agent.discovery import Discovery
from agent.drives.inventory import Inventory
from agent.volumes.actions import SkipEntry
from agent.volumes.counters import MODES, PREFIX
from agent.volumes.health import health
from agent.volumes.reconcile import Reconciler
from common.contract.drive import DriveState
from common.contract.volume import State

_READINGS = (  # the gauge, its purpose, the field of HealthLog, and what that is divided by
    ("temperature_celsius", "As the drive reports it", "temperature", 1),
    ("spare_ratio", "How much of its spare capacity is left", "spare", 100),
    ("endurance_used_ratio", "How much of its rated endurance is used", "endurance_used", 100),
    ("media_errors", "The uncorrectable errors in its whole life", "media_errors", 1),
)
_POOL_FIGURES = {
    "size": "The size of an on-demand pool",
    "free": "The largest volume that it can make now",
    "zeroing": "The space that is free once it has been zeroed",
}


class Gauges(Collector):
    def __init__(self, config: LiveConfig, reconciler: Reconciler, discovery: Discovery) -> None:
        self._config = config
        self._reconciler = reconciler
        self._discovery = discovery

    def collect(self) -> Iterator[Metric]:
        yield from self._volumes()
        yield from self._filesystems()
        yield from self._claims()
        yield from self._wipe_gauges()
        for figure, purpose in _POOL_FIGURES.items():
            sizes = {(pool.storage_class, pool.name): getattr(pool, figure) for pool in self._discovery.scan.pools}
            yield gauge(f"pool_{figure}_bytes", purpose, ("class", "pool"), sizes)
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

    def _claims(self) -> Iterator[Metric]:
        """The kubelet measures how full a volume is, but labels that with the claim alone."""
        pvs = (step.facts.pv for step in self._reconciler.steps if step.facts.pv and step.facts.ours)
        bound = {
            (pv.name, pv.storage_class, pv.claim.namespace, pv.claim.name): 1
            for pv in pvs
            if pv.claim and pv.phase == "Bound"
        }
        yield gauge("volume_claim", "1 for each bound PV", ("pv", "class", "claim_namespace", "claim"), bound)

    def _wipe_gauges(self) -> Iterator[Metric]:
        wipes, ended = self._reconciler.wipes.all(), self._reconciler.counters.wipes_in_agent
        yield gauge("proctable_running", "Wipes running in the agent", (), {(): sum(bool(w.attempt) for w in wipes)})
        yield gauge("proctable_succeeded", "Wipes that finished in the agent", (), {(): ended[True]})
        yield gauge("proctable_failed", "Wipes that failed in the agent", (), {(): ended[False]})
        progress = {(wipe.request.pv_name,): wipe.share_done or 0 for wipe in wipes if wipe.running}
        yield gauge("wipe_progress_ratio", "How far a running wipe is; 0 if it cannot tell", ("pv",), progress)
        failures = {(wipe.request.pv_name,): count for wipe in wipes if (count := wipe.operation.failures)}
        yield gauge("wipe_failures", "Tries in a row that failed or were refused", ("pv",), failures)


def gauge(name: str, purpose: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", purpose, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class DriveGauges(Collector):
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def collect(self) -> Iterator[Metric]:
        statuses, erases = self._inventory.statuses, self._inventory.erase_progress
        states = {(name, status.state): 1 for name, status in statuses.items()}
        yield gauge("drive_state", "1 for each drive", ("drive", "state"), states)
        # Nobody needs an alert about a failing drive once it is retired.
        in_use = (DriveState.SERVING, DriveState.CORDONED, DriveState.RETIRING)
        health = {(name, status.health.code): 1 for name, status in statuses.items() if status.state in in_use}
        yield gauge("drive_health", "1 for each drive that is in use", ("drive", "health"), health)
        for suffix, purpose, field, divisor in _READINGS:
            logs = self._inventory.health_logs.latest.items()
            values = {(name,): value / divisor for name, log in logs if (value := getattr(log, field)) is not None}
            yield gauge(f"drive_{suffix}", purpose, ("drive",), values)
        progress = {(name,): erase.share_done for name, erase in erases.items() if erase.share_done is not None}
        yield gauge("drive_erase_progress_ratio", "How far a running erase is", ("drive",), progress)
        failures = {(name,): erase.failures for name, erase in erases.items() if erase.failures}
        yield gauge("drive_erase_failures", "Tries of an erase that have failed", ("drive",), failures)
