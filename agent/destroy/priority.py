"""A wipe competes with the databases beside it."""

import ctypes
import os

_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273, "s390x": 282}  # libc has no wrapper
_THIS_THREAD = (1, 0)
_BEST_EFFORT, _LOWEST = 2, 7  # the class below this one, idle, can starve for as long as the drive is busy


def lower_io_priority() -> None:
    """For the calling thread, and the threads and processes that it starts."""
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, *_THIS_THREAD, _BEST_EFFORT << 13 | _LOWEST)
