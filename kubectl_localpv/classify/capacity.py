"""Adds up the sizes of volumes."""

from collections.abc import Sequence
from dataclasses import dataclass

from common.contract.volume import State
from kubectl_localpv.classify.inventory import Row


@dataclass(frozen=True, slots=True, kw_only=True)
class Totals:
    """The sizes are in bytes."""

    volumes: int
    free_volumes: int
    total: int
    used: int
    free: int
    largest_free: int

    @property
    def unavailable(self) -> int:
        """What is neither free nor in use, such as a held volume."""
        return self.total - self.used - self.free


def add_up(rows: Sequence[Row]) -> Totals:
    free = [row for row in rows if row.sound and row.state is State.AVAILABLE]
    return Totals(
        volumes=len(rows),
        free_volumes=len(free),
        total=sum(row.share for row in rows),
        used=sum(row.share for row in rows if row.sound and row.state is State.BOUND),
        free=sum(row.share for row in free),
        largest_free=max((row.volume.capacity for row in free), default=0),
    )
