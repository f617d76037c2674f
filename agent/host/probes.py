"""Runs reads of disks on other threads, so that one that hangs in the kernel holds up nothing else."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from agent.host.disk import NotAVolume
from common.runtime.clock import Clock

log = structlog.get_logger()
T = TypeVar("T")

PATIENCE = 0.25  # after this long on one disk, the others go on without it
HUNG_AFTER = 30.0  # long enough for a hard disk to spin up, and the kernel's own timeout for a command


@dataclass(frozen=True, slots=True)
class Late:
    """No answer yet."""

    hung: bool


Failure = OSError | NotAVolume
_BEGUN = Late(hung=False)


class Probes(Generic[T]):
    """At most one thread is ever stuck on a key. `on_late_answer` is called when it comes back.

    A late answer is used once, and only within `good_for` seconds. A `lasting` one is used until `expire`, so that two
    slow disks do not take turns at being asked again.
    """

    def __init__(
        self, clock: Clock, on_late_answer: Callable[[], None], lasting: bool = False, good_for: float = 1
    ) -> None:
        self._lasting = lasting
        self._good_for = good_for
        self._outdated: set[str] = set()  # stuck since before the last `expire`
        self._clock = clock
        self._on_late_answer = on_late_answer
        self._changed = threading.Condition()
        self._stuck: dict[str, float] = {}
        self._late: dict[str, tuple[float, T | Failure]] = {}

    def expire(self) -> None:
        """Something has changed, so no answer to an earlier question counts."""
        with self._changed:
            self._late.clear()
            self._outdated = set(self._stuck)

    def run(self, jobs: Mapping[str, Callable[[], T]]) -> dict[str, T | Failure | Late]:
        with self._changed:
            now = self._clock.monotonic()
            results: dict[str, T | Failure | Late] = {}
            for key in jobs:
                if key in self._stuck:
                    results[key] = Late(now - self._stuck[key] > HUNG_AFTER)
                elif self._lasting and key in self._late:
                    results[key] = self._late[key][1]
                elif (late := self._late.pop(key, None)) and now - late[0] < self._good_for:
                    results[key] = late[1]
            todo = deque((key, job) for key, job in jobs.items() if key not in results)
            while todo:
                threading.Thread(target=self._work, args=(todo, results), name="probe", daemon=True).start()
                self._await(todo, results)
            return results

    def _await(self, todo: deque[tuple[str, Callable[[], T]]], results: dict[str, T | Failure | Late]) -> None:
        """Until the worker has finished, or has stayed on one key too long and is left behind."""
        while todo:
            key = todo[0][0]
            self._changed.wait(PATIENCE)
            if todo and todo[0][0] == key and results.get(key) is _BEGUN:
                todo.popleft()
                self._stuck[key] = self._clock.monotonic()
                results[key] = Late(hung=False)
                return

    def _work(self, todo: deque[tuple[str, Callable[[], T]]], results: dict[str, T | Failure | Late]) -> None:
        with self._changed:
            key, job = todo[0]
            results[key] = _BEGUN
        while True:
            result: T | Failure
            try:
                result = job()
            except (OSError, NotAVolume) as error:
                result = error
            except Exception as error:
                log.exception("a probe failed", key=key)
                result = OSError(0, repr(error))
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
                key, job = todo[0]
                results[key] = _BEGUN
        self._on_late_answer()
