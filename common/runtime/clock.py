"""Time, as something that a test can replace."""

import time
from datetime import UTC, datetime


class Clock:
    def monotonic(self) -> float:
        """Seconds for measuring delays. They go on counting while the machine is suspended."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def now(self) -> datetime:
        """The wall clock, for timestamps that people read."""
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def timestamp(self) -> str:
        return self.now().strftime("%Y-%m-%dT%H:%M:%SZ")
