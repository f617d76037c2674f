"""Zeroing chosen places of a device."""

import mmap
import os
from collections.abc import Iterable

from agent.host.contents import is_zero_at
from agent.model.wipe import WipeError


def zero_places(descriptor: int, places: Iterable[tuple[int, int]]) -> None:
    """Each is an offset and a length of up to a MiB. They are read back, and are durable when this returns."""
    for offset, length in places:
        with mmap.mmap(-1, length) as zeroes:
            os.pwrite(descriptor, zeroes, offset)
        if not is_zero_at(descriptor, offset, length):
            raise WipeError("the device does not read back the zeroes that were written; replace the disk")
    os.fsync(descriptor)
