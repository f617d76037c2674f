"""Tunes a daemon's process for little memory and a quick start, before anything else is imported."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


@contextmanager
def importing() -> Iterator[None]:
    """Import the daemon's main module within this."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Unless it is set, glibc raises this to the size of the largest buffer, and then keeps some for every thread.
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
        mallopt(_M_ARENA_MAX, 1)  # Python's threads take turns anyway, so a heap for each would only waste memory.
    gc.disable()  # Imports make little garbage, and looking for it would add a fifth to their time.
    yield
    gc.freeze()
    gc.enable()
