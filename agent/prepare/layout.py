"""How many slices of what size a set of drives gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent.config.model import MOST_SLICES, SMALLEST_SLICE, Prepare
from agent.model.group import Layout
from agent.model.volume import GIB, MIB, capacity

EXTENT = MIB
LVM_METADATA = MIB  # at the start of each drive
LUKS_HEADER = MIB  # the least; it also takes up what a stripe's rounding adds


@dataclass(frozen=True, slots=True, kw_only=True)
class Cut:
    count: int
    size: int  # of each slice, as its tenant sees it
    extents: int  # of each logical volume


def layout_of(prepare: Prepare) -> Layout:
    return Layout(
        stripe=prepare.stripe, slices=prepare.slices, slice_size=prepare.slice_size or 0, encrypt=prepare.encrypt
    )


def cut(layout: Layout, drive_sizes: Sequence[int]) -> Cut:
    """A stripe takes the same from each drive, so its smallest sets its size. Check the result with `fits`."""
    row = len(drive_sizes) * EXTENT
    rows = max(min(drive_sizes) - LVM_METADATA, 0) // EXTENT
    header = LUKS_HEADER if layout.encrypt else 0
    if layout.slice_size:
        asked = _shown_in_full(layout.slice_size)
        rows_each = -(-(asked + header) // row)
        count, size = rows // rows_each, asked if layout.encrypt else rows_each * row
    else:
        rows_each = rows // layout.slices
        count, size = layout.slices, rows_each * row - header
    return Cut(count=count, size=size, extents=rows_each * len(drive_sizes))


def fits(found: Cut) -> bool:
    return 1 <= found.count <= MOST_SLICES and found.size >= SMALLEST_SLICE


def _shown_in_full(size: int) -> int:
    """A PV's capacity is rounded down, and a claim for exactly sliceSize has to fit."""
    in_mib = -(-size // MIB) * MIB
    return in_mib if capacity(in_mib) >= size else -(-size // GIB) * GIB
