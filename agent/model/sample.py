"""A cheap look at a volume's contents, which tells later whether anything has written to it."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """The default stands for a blank filesystem, or a device that reads as zero. The ledger stores this."""

    digest: str = ""  # of a device's ends and some pages between, or the time at which a top folder last changed
    counter: str = ""  # names the kernel's count of writes to a device, which begins anew at each boot and attach
    sectors_written: int = 0

    def counts_with(self, other: Self) -> bool:
        """Whether the two have one count of writes, so that the device was attached here all the time between them."""
        return self.counter == other.counter != ""

    def shows_write_since(self, earlier: Self) -> bool:
        """The count finds a write that the sampled places miss. Some kernels keep none, so it is not the only test."""
        counted = self.counts_with(earlier) and self.sectors_written > earlier.sectors_written
        return counted or self.digest not in ("", earlier.digest)
