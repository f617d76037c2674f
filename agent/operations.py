"""The one runner of slow work: wipes, erases, and building, opening and removing pools.

Each try runs on a thread of its own, and all follow the same back-off rule. Heavy work shares one concurrency limit.
Work that calls `Control.tick` also shows its progress and can be stopped, and a wipe ends at its class's wipeTimeout.
The ledger records the work before it starts, so the next agent takes up what a crash cut short. Reading a new device
through changes nothing, so it is not work of this kind; see `WholeReads` in host/samples.py.
"""

import ctypes
import math
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import structlog

from agent.model.wipe import Refused, Stopped, WipeError
from common.contract.conditions import WIPE_IS_QUEUED
from common.kube.errors import ApiError
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.pacing import backoff

log = structlog.get_logger()
T = TypeVar("T")

TURN_PATIENCE = 0.1  # a pass waits this long for running work to end, since that is cheaper than another pass
MOST_WAITING = 0.5  # and this long in all
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273, "s390x": 282}  # libc has no wrapper
_THIS_THREAD = (1, 0)
_BEST_EFFORT, _LOWEST = 2, 7  # the class below this one, idle, can starve for as long as the drive is busy


class Control:
    """How one try tells of its progress, and learns that it is to stop."""

    def __init__(self, clock: Clock, timeout: float = 0, on_progress: Callable[[], None] = lambda: None) -> None:
        self.started = clock.monotonic()
        self.share_done: float | None = None  # None until the work has begun to write, and if it cannot tell
        self.stop_reason = ""
        self._clock = clock
        self._timeout = timeout
        self._on_progress = on_progress

    @property
    def seconds(self) -> float:
        return self._clock.monotonic() - self.started

    @property
    def overdue(self) -> str:
        """The error message once the time-out has passed. The loop asks too, since work stuck in the kernel cannot."""
        late = self._timeout and self.seconds > self._timeout
        return f"it took longer than wipeTimeout ({self._timeout:g} s); raise that, or check the disk" if late else ""

    def stop(self, reason: str) -> None:
        self.stop_reason = reason

    def tick(self, share_done: float | None) -> None:
        if self.stop_reason:
            raise Stopped(self.stop_reason)
        if overdue := self.overdue:
            raise WipeError(overdue)
        if share_done is not None:
            before, self.share_done = self.share_done, share_done
            if before is None or percent(before) != percent(share_done):
                self._on_progress()


def percent(share_done: float) -> int:
    """Rounds down to a multiple of 5, so that reporting progress costs about twenty API writes."""
    return int(share_done * 20) * 5


@frozen(kw_only=True)
class Ended(Generic[T]):
    """How one try ended."""

    control: Control
    seconds: float
    result: T | None = None
    error: WipeError | None = None


class Operation(Generic[T]):
    """One piece of slow work, through all of its tries. It belongs to the agent's loop."""

    def __init__(self, clock: Clock, *, after_refusal: float = 10, after_failure: float = 300) -> None:
        """`after_refusal` and `after_failure` cap the back-off, in seconds.

        A refused try costs only a few reads, but a failed one may write the whole drive, so it waits longer.
        """
        self.control: Control | None = None  # from the start of a try until it is collected
        self.ended: Ended[T] | None = None  # the try's own thread sets this
        self.error: WipeError | None = None  # why the last try failed
        self.tries = self.failures = 0
        self.not_before = 0.0
        self._clock = clock
        self._longest_delays = after_refusal, after_failure

    @property
    def is_due(self) -> bool:
        return self.control is None and self.not_before <= self._clock.monotonic()

    def collect(self) -> Ended[T] | None:
        """The try that has ended since the last call, if one has."""
        if ended := self.ended:
            self.control = self.ended = None
            self.count(ended.error)
        return ended

    def count(self, error: WipeError | None) -> None:
        """Even a try that succeeded delays the next, in case it did not have the effect that was wanted."""
        self.tries += 1
        self.failures += error is not None
        self.error = self.error if isinstance(error, Stopped) else error
        longest = self._longest_delays[error is not None and not isinstance(error, Refused | Stopped)]
        self.not_before = self._clock.monotonic() + backoff(self.tries, 0.5, longest)


class Operations:
    """Heavy work writes over a whole volume. It runs at a low I/O priority, and only `limit` of it at once."""

    def __init__(self, clock: Clock, limit: int, new_thread: Callable[..., threading.Thread] = threading.Thread):
        self.limit = limit
        self.running_in_jobs = 0  # these count towards the limit too
        self.last_heavy_start = 0.0
        self._clock = clock
        self._new_thread = new_thread
        self._known: WeakSet[Operation[Any]] = WeakSet()
        self._heavy: dict[Operation[Any], threading.Thread] = {}
        self._one_has_ended = threading.Event()
        self._wait_until = self._looked = 0.0

    @property
    def queue_message(self) -> str:
        return f"{self.limit} {WIPE_IS_QUEUED}, counting erases and new pools; see --max-concurrent-wipes"

    def begin_pass(self) -> None:
        self._wait_until = self._clock.monotonic() + MOST_WAITING

    def has_room(self) -> bool:
        """Whether more heavy work may start. While short wipes keep ending, one pass starts many."""
        while True:
            self._one_has_ended.clear()
            self._heavy = {each: thread for each, thread in self._heavy.items() if _takes_a_place(each)}
            if len(self._heavy) + self.running_in_jobs < self.limit:
                return True
            worth_waiting = self._clock.monotonic() < min(self._wait_until, self.last_heavy_start + TURN_PATIENCE)
            if not (worth_waiting and self._one_has_ended.wait(TURN_PATIENCE)):
                self._wait_until = 0
                return False

    def start(
        self, operation: Operation[T], control: Control, work: Callable[[], T], wake: Callable[[], None], heavy: bool
    ) -> None:
        """Ask `has_room` before heavy work. `wake` is called when the try has ended."""
        operation.control = control
        self._known.add(operation)
        thread = self._new_thread(target=self._run, args=(operation, control, work, wake, heavy), daemon=True)
        if heavy:
            self._heavy[operation], self.last_heavy_start = thread, self._clock.monotonic()
        thread.start()

    def next_retry(self) -> float | None:
        """Seconds until the next failed operation is due. One that fell due since the last call gives 0, once."""
        now = self._clock.monotonic()
        since, self._looked = self._looked, now
        times = (each.not_before for each in self._known if each.error and not each.control and each.not_before > since)
        return None if (first := min(times, default=math.inf)) == math.inf else max(first - now, 0)

    def stop_and_wait_for(self, operations: list[Operation[Any]], reason: str) -> None:
        for operation in operations:
            if operation.control:
                operation.control.stop(reason)
        for thread in (self._heavy[each] for each in operations if each in self._heavy):
            thread.join()

    def _run(
        self, operation: Operation[T], control: Control, work: Callable[[], T], wake: Callable[[], None], heavy: bool
    ) -> None:
        result, error = None, None
        try:
            if heavy:
                lower_io_priority()
            result = work()
        except WipeError as failure:
            error = failure
        except ApiError as failure:
            error = Refused(str(failure))
        except OSError as failure:
            error = WipeError(f"{failure}; check the drive")
        except Exception as failure:
            log.exception("slow work broke")
            error = WipeError(f"{failure!r}; see the agent's log")
        operation.ended = Ended(control=control, seconds=control.seconds, result=result, error=error)
        self._one_has_ended.set()
        wake()


def _takes_a_place(operation: Operation[Any]) -> bool:
    """A try that only made a Job keeps its place until it is collected, since that Job is not counted before then."""
    return operation.control is not None and not (operation.ended and operation.ended.result)


def lower_io_priority() -> None:
    """For the calling thread, and the threads and processes that it starts."""
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, *_THIS_THREAD, _BEST_EFFORT << 13 | _LOWEST)
