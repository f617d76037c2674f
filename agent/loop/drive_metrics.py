"""The gauges of the node's drives."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from agent.loop.inventory import Inventory
from agent.loop.metrics import gauge
from common.contract.drive import DriveState

_READINGS = (  # the gauge, its purpose, the field of HealthLog, and what that is divided by
    ("temperature_celsius", "As the drive reports it", "temperature", 1),
    ("spare_ratio", "How much of its spare capacity is left", "spare", 100),
    ("endurance_used_ratio", "How much of its rated endurance is used", "endurance_used", 100),
    ("media_errors", "The uncorrectable errors in its whole life", "media_errors", 1),
)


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
