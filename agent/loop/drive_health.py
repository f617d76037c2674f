"""Asks each drive that is in use for its health log, once in each health period."""

from collections.abc import Callable, Mapping
from functools import partial

from agent.model.drive import AttachedDrive, HealthLog
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks


class HealthLogs:
    def __init__(self, clock: Clock, period: float, wake: Callable[[], None]) -> None:
        self.latest: Mapping[str, HealthLog] = {}  # by the drive's name. It is replaced only when a log has changed
        self._clock = clock
        self._period = period
        self._tasks: Tasks[str, HealthLog | None] = Tasks(clock, wake, good_for=period)
        self._asked: dict[str, float] = {}

    def refresh(self, drives: Mapping[str, AttachedDrive]) -> None:
        """A drive that does not answer, or is asleep, keeps its last log."""
        now = self._clock.monotonic()
        self._asked = {name: at for name, at in self._asked.items() if name in drives and now - at < self._period}
        due = {name: partial(_read, drive) for name, drive in drives.items() if name not in self._asked}
        logs = {name: log for name, log in self.latest.items() if name in drives}
        for name, result in self._tasks.run(due).items():
            if not isinstance(result, Late):
                self._asked[name] = now
            if isinstance(result, HealthLog):
                logs[name] = result
        self.latest = logs if logs != self.latest else self.latest


def _read(drive: AttachedDrive) -> HealthLog | None:
    from agent.host.smart import read_health_log  # a node with only virtual drives never loads it

    return read_health_log(drive)
