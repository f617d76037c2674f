"""Spaces out writes of the same kind to the same PV, whatever the server answered.

The work queue's own back-off is not enough, because every change to a PV queues it at once. A webhook that alters a
write, or a controller that undoes it, would otherwise cause the next write straight away.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from common.kube.errors import ApiError
from common.runtime.clock import Clock
from common.runtime.pacing import backoff

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0


class TooSoon(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class _Writes(NamedTuple):
    attempts: int
    not_before: float


class WriteBackoff:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._writes: dict[str, dict[Hashable, _Writes]] = {}

    @contextmanager
    def attempt(self, volume: str, kind: Hashable) -> Iterator[None]:
        """Raises TooSoon while the pause after the last attempt lasts. A quiet minute after it resets the pauses."""
        now = self._clock.monotonic()
        last = self._writes.get(volume, {}).get(kind, _Writes(0, now))
        if now < last.not_before:
            raise TooSoon(last.not_before - now)
        attempts = 1 if now > last.not_before + LONGEST_PAUSE else last.attempts + 1
        pause = backoff(attempts, FIRST_PAUSE, LONGEST_PAUSE)
        try:
            yield
        except ApiError as error:
            pause = max(pause, error.retry_after)
            raise
        finally:
            self._writes.setdefault(volume, {})[kind] = _Writes(attempts, self._clock.monotonic() + pause)

    def forget(self, volume: str) -> None:
        self._writes.pop(volume, None)
