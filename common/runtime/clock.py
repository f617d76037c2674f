"""Time, as something that a test can replace."""

import time
from datetime import UTC, datetime


class Clock:
    def monotonic(self) -> float:
        """Seconds for measuring delays. On Linux, where the daemons run, they go on counting during a suspend."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()

    def now(self) -> datetime:
        """The wall clock, for timestamps that people read."""
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def timestamp(self) -> str:
        return self.now().strftime("%Y-%m-%dT%H:%M:%SZ")
