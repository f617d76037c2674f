"""A clock that moves only when a test sets it, or when something sleeps."""

from common.runtime.clock import Clock


class SleeplessClock(Clock):
    time = 0.0

    def monotonic(self):
        return self.time

    def sleep(self, seconds):
        self.time += max(seconds, 1e-6)
