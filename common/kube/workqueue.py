"""Names that need attention, each handed to one worker at a time."""

import heapq
import threading
from collections.abc import Callable

import structlog

from common.kube.errors import ApiError, Conflict, NotLeading
from common.runtime.clock import Clock
from common.runtime.pacing import backoff

log = structlog.get_logger()


class WorkQueue:
    """A name is queued at most once, for its earliest time. One added while it is being worked on runs again."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._active: set[str] = set()
        self._failures: dict[str, int] = {}
        self._closed = False
        self._changed = threading.Condition()

    def add(self, name: str, delay: float = 0) -> None:
        due = self._clock.monotonic() + delay
        with self._changed:
            if due < self._due.get(name, float("inf")):
                self._due[name] = due
                self._schedule(name)

    def work(self, reconcile: Callable[[str], float | None]) -> None:
        """One worker's loop, until `close`. `reconcile` returns the seconds until it wants the name again."""
        while (name := self._take()) is not None:
            try:
                delay = reconcile(name)
                self._failures.pop(name, None)
            except ApiError as error:
                self._failures[name] = self._failures.get(name, 0) + 1
                delay = max(error.retry_after, backoff(self._failures[name], 0.1, 30))
                report = log.debug if isinstance(error, Conflict | NotLeading) else log.warning
                report("will try again", item=name, error=str(error), seconds=round(delay, 1))
            with self._changed:
                self._active.discard(name)
                if name in self._due:
                    self._schedule(name)
            if delay is not None:
                self.add(name, delay)

    def upcoming(self, count: int) -> list[str]:
        """The names that are being worked on, and then that many of the next."""
        with self._changed:
            return [*self._active, *heapq.nsmallest(count, self._due, key=self._due.__getitem__)]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _schedule(self, name: str) -> None:
        if name not in self._active:
            heapq.heappush(self._heap, (self._due[name], name))
            self._changed.notify()

    def _take(self) -> str | None:
        with self._changed:
            while not self._closed:
                wait = self._heap[0][0] - self._clock.monotonic() if self._heap else None
                if wait is None or wait > 0:
                    self._changed.wait(wait)
                    continue
                due, name = heapq.heappop(self._heap)
                if self._due.get(name) == due and name not in self._active:
                    del self._due[name]
                    self._active.add(name)
                    if self._heap:
                        self._changed.notify()  # another worker takes over the wait for the next one
                    return name
            return None
