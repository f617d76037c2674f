"""When each request may be made again. A repeated write backs off whatever the answer was, so none becomes a stream."""

import threading
from typing import NamedTuple

from common.kube.errors import ApiError, Conflict, NotFound, NotLeading, Unavailable
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.pacing import backoff

FREE_REPEATS = 3  # an operator may well undo a write a few times
FORGET_AFTER = 600.0


class RetryKey(NamedTuple):
    """One kind of request about one thing, which backs off apart from all others."""

    kind: str
    path: str  # the volume's host path, if it is about a volume
    name: str = ""  # the object's, unless it is yet to be made


@frozen(kw_only=True)
class _Streak:
    count: int = 0
    not_before: float = 0
    failing: bool = False
    content: str = ""  # of the last write that succeeded
    problem: str = ""  # set once the failures are worth telling
    status: int | None = None  # the HTTP status behind `problem`; None if the write was stored, but altered


class Retries:
    """Tracks the back-off of each request. A failure is reported only if this pass asked `due` about that request."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # a slow request reports from a thread of its own
        self._streaks: dict[RetryKey, _Streak] = {}
        self._wanted: set[RetryKey] = set()
        self._waiting: set[RetryKey] = set()

    def begin_pass(self) -> None:
        long_ago = self._clock.monotonic() - FORGET_AFTER
        with self._lock:
            self._streaks = {key: streak for key, streak in self._streaks.items() if streak.not_before > long_ago}
            self._wanted, self._waiting = set(), set()

    def due(self, key: RetryKey, content: str = "") -> bool:
        with self._lock:
            streak = self._streaks.get(key, _Streak())
            is_new = not streak.failing and content != streak.content
            due = is_new or streak.not_before <= self._clock.monotonic()
            self._wanted.add(key)
            if not due:
                self._waiting.add(key)
            return due

    def succeeded(self, key: RetryKey, content: str = "") -> None:
        """Repeating a write with the same `content` backs off. A read has no `content`, and never does."""
        with self._lock:
            last = self._streaks.pop(key, _Streak())
            if content:
                count = last.count + 1 if content == last.content else 1
                delay = backoff(count - FREE_REPEATS, 0.2, 60) if count > FREE_REPEATS else 0
                self._streaks[key] = _Streak(count=count, not_before=self._clock.monotonic() + delay, content=content)

    def failed(self, key: RetryKey, problem: str, error: ApiError | OSError | None) -> str:
        """Records a failure, and returns the problem once it is worth reporting.

        `error` is None if the server accepted the write but altered it, as a mutating webhook does.
        """
        status = None if error is None else error.status if isinstance(error, ApiError) else 0
        with self._lock:
            last = self._streaks.get(key, _Streak())
            count = last.count + 1 if last.failing else 1
            raced = isinstance(error, NotLeading) or (isinstance(error, Conflict | NotFound) and count < 5)
            passing = raced or (isinstance(error, Unavailable) and count < 3)
            delay = backoff(count, 0.02 if raced else 0.2, 15 if isinstance(error, Unavailable) else 30)
            delay = max(delay, error.retry_after if isinstance(error, ApiError) else 0)
            if last.problem and (passing or last.status == status):
                problem, status = last.problem, last.status  # new wording, such as a request ID, would cause a write
            elif passing:
                problem = ""
            not_before = self._clock.monotonic() + delay
            self._streaks[key] = _Streak(
                count=count, not_before=not_before, failing=True, problem=problem, status=status
            )
            self._waiting.add(key)
            return problem

    def postpone(self, key: RetryKey) -> None:
        """Schedules another look soon, for a wait whose end would not wake the agent."""
        with self._lock:
            count = self._streaks.get(key, _Streak()).count + 1
            self._streaks[key] = _Streak(count=count, not_before=self._clock.monotonic() + backoff(count, 0.02, 2))
            self._waiting.add(key)

    def pause(self, key: RetryKey, seconds: float) -> None:
        with self._lock:
            self._streaks[key] = _Streak(not_before=self._clock.monotonic() + seconds)

    def every(self, key: RetryKey, seconds: float) -> bool:
        """Returns True at most once in `seconds`. It does not schedule a pass for when that time is up."""
        if due := self._streaks.get(key, _Streak()).not_before <= self._clock.monotonic():
            self.pause(key, seconds)
        return due

    def forget(self, key: RetryKey) -> None:
        with self._lock:
            self._streaks.pop(key, None)

    def problem(self, key: RetryKey) -> str:
        return self._streaks.get(key, _Streak()).problem

    def rejected_names(self) -> frozenset[str]:
        """The objects that the server does not let the agent change as it wants to."""
        return frozenset(key.name for key, streak in self._still_wanted() if streak.problem)

    def problems(self) -> list[str]:
        """For /ready. An altered write is not among them, or a harmless webhook would stop a rollout."""
        return [streak.problem for _, streak in self._still_wanted() if streak.problem and streak.status is not None]

    def next_retry(self) -> float | None:
        """In how many seconds the first request that has to wait is due."""
        with self._lock:
            times = [self._streaks[key].not_before for key in self._waiting & self._streaks.keys()]
        return min(times) - self._clock.monotonic() if times else None

    def _still_wanted(self) -> list[tuple[RetryKey, _Streak]]:
        with self._lock:
            return [(key, streak) for key, streak in self._streaks.items() if key in self._wanted]
