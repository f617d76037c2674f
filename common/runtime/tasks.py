"""Runs calls that may hang, such as a read of a dead drive or a write that a webhook holds, so that the rest go on.

concurrent.futures cannot do this. A call that is stuck in the kernel would keep one of its workers for good, and the
interpreter would wait for that worker at exit. Here the calls run in lanes, one after another on each lane's daemon
thread, and a thread that stays too long on one call is left behind with it.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import structlog

from common.runtime.clock import Clock
from common.runtime.frozen import frozen

log = structlog.get_logger()
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

PATIENCE = 0.25  # after this long on one call, the others go on without it
HUNG_AFTER = 30.0  # long enough for a hard disk to spin up, and the kernel's own timeout for a command
# How long a late read of a drive's contents has to stay good. If it expired before the next pass came for it, then on a
# node with many slow drives, where passes are long, it would be made again for ever.
OUTLASTS_A_PASS = 30.0


@frozen
class Late:
    """The call has not returned yet."""

    hung: bool


_BEGUN = Late(hung=False)


class Tasks(Generic[K, T]):
    """At most one thread is ever stuck on a key. `on_late_result` is called when it comes back.

    A late result is used once, and only within `good_for` seconds. A `lasting` one is used until `expire`, so that two
    slow drives do not take turns at being asked again. An exception is a result too, and is logged unless `expected`.
    Up to `lanes` calls run at once.
    """

    def __init__(
        self,
        clock: Clock,
        on_late_result: Callable[[], None],
        expected: tuple[type[Exception], ...] = (OSError,),
        lasting: bool = False,
        good_for: float = 1,
        lanes: int = 1,
    ) -> None:
        self._clock = clock
        self._on_late_result = on_late_result
        self._expected = expected
        self._lasting = lasting
        self._good_for = good_for
        self._lanes = lanes
        self._changed = threading.Condition()
        self._stuck: dict[K, float] = {}  # since when
        self._outdated: set[K] = set()  # stuck since before the last `expire`
        self._late: dict[K, tuple[float, T | Exception]] = {}

    def running(self) -> set[K]:
        with self._changed:
            return set(self._stuck)

    def expire(self) -> None:
        """Something has changed, so no result of an earlier call counts."""
        with self._changed:
            self._late.clear()
            self._outdated = set(self._stuck)

    def run(self, calls: Mapping[K, Callable[[], T]]) -> dict[K, T | Exception | Late]:
        with self._changed:
            now = self._clock.monotonic()
            if not self._lasting:
                self._late = {key: late for key, late in self._late.items() if now - late[0] < self._good_for}
            results: dict[K, T | Exception | Late] = {}
            for key in calls:
                if key in self._stuck:
                    results[key] = Late(now - self._stuck[key] > HUNG_AFTER)
                elif key in self._late:
                    results[key] = (self._late[key] if self._lasting else self._late.pop(key))[1]
            todo = [(key, call) for key, call in calls.items() if key not in results]
            lanes = [deque(todo[first :: self._lanes]) for first in range(min(self._lanes, len(todo)))]
            for lane in lanes:
                self._start(lane, results)
            while any(lanes):
                self._await(lanes, results)
            return results

    def _start(self, lane: deque[tuple[K, Callable[[], T]]], results: dict[K, T | Exception | Late]) -> None:
        threading.Thread(target=self._work, args=(lane, results), name="task", daemon=True).start()

    def _await(self, lanes: list[deque[tuple[K, Callable[[], T]]]], results: dict[K, T | Exception | Late]) -> None:
        """Waits for a while. A thread that has stayed on one key all that time is left behind, and replaced."""
        firsts = [(lane, lane[0][0]) for lane in lanes if lane]
        self._changed.wait_for(lambda: not any(lanes), PATIENCE)
        for lane, key in firsts:
            if lane and lane[0][0] == key and results.get(key) is _BEGUN:
                lane.popleft()
                self._stuck[key] = self._clock.monotonic()
                results[key] = Late(hung=False)
                if lane:
                    self._start(lane, results)

    def _work(self, todo: deque[tuple[K, Callable[[], T]]], results: dict[K, T | Exception | Late]) -> None:
        with self._changed:
            key, call = todo[0]
            results[key] = _BEGUN
        while True:
            result: T | Exception
            try:
                result = call()
            except Exception as error:
                if not isinstance(error, self._expected):
                    log.exception("a task failed", key=str(key))
                result = error
            with self._changed:
                if self._stuck.pop(key, None) is not None:
                    if key not in self._outdated:
                        self._late[key] = (self._clock.monotonic(), result)
                    self._outdated.discard(key)
                    break
                results[key] = result
                todo.popleft()
                if not todo:
                    self._changed.notify()
                    return
                key, call = todo[0]
                results[key] = _BEGUN
        self._on_late_result()
