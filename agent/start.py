"""The agent's entry point, which tunes the process before anything else is imported."""

import ctypes
import gc

_M_MMAP_THRESHOLD = -3


def start() -> None:
    # Unless it is set, glibc raises this to the size of a wipe's buffers, and then keeps some for every thread.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)

    gc.disable()  # imports make little garbage, and looking for it would add a fifth to their time
    from agent.main import main

    gc.freeze()
    gc.enable()
    main()
