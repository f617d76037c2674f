"""Reads all of a device to learn whether it is zero. That can take hours, so it runs beside the passes."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from agent.host import contents
from agent.host.samples import flushed_write_count
from agent.model.reasons import Skip, SkipReason
from agent.model.volume import Entry, NotAVolume, Volume
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks

FIRST_ESTIMATE_AFTER = 2.0
ESTIMATE_EVERY = 300.0  # and at each 5%, since each new estimate costs a write to the PV


@dataclass(slots=True, kw_only=True)
class _Read:
    host_path: str
    began: float
    next_estimate: float
    percent: int = 0
    progress: str = "the time left is not known yet"
    stopped: bool = False


class WholeReads:
    def __init__(self, clock: Clock, wake: Callable[[], None]) -> None:
        self._clock = clock
        self._wake = wake
        self._tasks: Tasks[str, bool] = Tasks(clock, wake, (OSError, NotAVolume), good_for=math.inf)
        self._reads: dict[str, _Read] = {}

    def all_zero(self, entry: Entry, version: int) -> bool | Skip | Exception:
        """A Skip tells how far the read is. The answer waits to be used, once, while the record has that version."""
        assert entry.volume
        key, now = f"{entry.path}\0{entry.volume.identity}\0{version}", self._clock.monotonic()
        new = _Read(host_path=entry.host_path, began=now, next_estimate=now + FIRST_ESTIMATE_AFTER)
        read = self._reads.setdefault(key, new)
        result = self._tasks.run({key: partial(self._read, entry.path, entry.volume, read)})[key]
        if isinstance(result, Late):
            return Skip(SkipReason.READING, f"all of it is being read, to be sure that it has no data; {read.progress}")
        del self._reads[key]
        return result

    def stop_all_but(self, host_paths: Collection[str]) -> None:
        for key, read in list(self._reads.items()):
            if read.host_path not in host_paths:
                self._reads.pop(key).stopped = True

    def _read(self, path: str, volume: Volume, read: _Read) -> bool:
        """A write during the read may land in a part that has been passed, so it counts as data."""
        with contents.reading(path, volume.marks) as (descriptor, opened):
            before = flushed_write_count(descriptor, opened.device)
            zero = contents.reads_all_zero(descriptor, opened.size, partial(self._tick, read))
            return zero and flushed_write_count(descriptor, opened.device) == before

    def _tick(self, read: _Read, share_done: float | None) -> None:
        if read.stopped:
            raise OSError(0, "the read was called off, and begins again")
        now, percent = self._clock.monotonic(), int((share_done or 0) * 20) * 5
        due = now >= read.next_estimate or (percent > read.percent and now - read.began >= FIRST_ESTIMATE_AFTER)
        if due and share_done:
            minutes = math.ceil((now - read.began) * (1 - share_done) / share_done / 60)
            left = f"{minutes} min" if minutes < 120 else f"{round(minutes / 60)} h"
            read.percent, read.next_estimate = percent, now + ESTIMATE_EVERY
            read.progress = f"{percent}% is done, and about {left} is left"
            self._wake()
