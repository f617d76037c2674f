"""How long to wait: between retries, and between requests."""

import random
import threading

from common.runtime.clock import Clock


def backoff(failures: int, first: float, longest: float) -> float:
    """The delay after that many failures in a row. Jitter keeps many agents from retrying in step."""
    return min(longest, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.75, 1)


class RateLimit:
    """A token bucket. A rate of 0 means no limit."""

    def __init__(self, per_second: float, burst: int, clock: Clock) -> None:
        self._rate = per_second
        self._burst = burst
        self._clock = clock
        self._tokens = float(burst)
        self._filled = clock.monotonic()
        self._lock = threading.Lock()

    def wait(self) -> None:
        if not self._rate:
            return
        with self._lock:
            now = self._clock.monotonic()
            self._tokens = min(self._burst, self._tokens + (now - self._filled) * self._rate) - 1
            self._filled = now
            delay = -self._tokens / self._rate
        if delay > 0:
            self._clock.sleep(delay)
