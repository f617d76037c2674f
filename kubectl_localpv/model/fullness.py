"""How full a mounted volume is."""

from common.runtime.frozen import frozen

NEARLY_FULL = 90  # percent; the alert LocalVolumeNearlyFull has the same threshold


@frozen(kw_only=True)
class Fullness:
    """What is reserved for root counts as neither used nor free, as with df."""

    used_bytes: int
    free_bytes: int
    used_inodes: int = 0
    free_inodes: int = 0

    @property
    def percent(self) -> int:
        """Of its space or of its inodes, whichever is higher."""
        return max(_percent(self.used_bytes, self.free_bytes), _percent(self.used_inodes, self.free_inodes))

    @property
    def lacks_inodes(self) -> bool:
        return self.percent > _percent(self.used_bytes, self.free_bytes)

    @property
    def nearly_full(self) -> bool:
        return self.percent >= NEARLY_FULL


def _percent(used: int, free: int) -> int:
    return used * 100 // (used + free) if used > 0 else 0
