"""Waiting for other processes."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(check: Callable[[], T | None], what: str = "", timeout: float = 60, pause: float = 0) -> T:
    """The first true value that `check` gives. The timeout only ends a failed wait, so it is generous.

    With no `pause`, it asks less often the longer it has waited, since asking takes CPU from what it waits for.
    """
    began = time.monotonic()
    while not (value := check()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"waited {timeout:g} s for {what or check}")
        time.sleep(pause or min(0.03 + waited / 5, 0.2))
    return value


def stays(check: Callable[[], object], what: str = "", seconds: float = 1) -> None:
    """Fails if `check` is ever false in that time."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if not check():
            raise AssertionError(f"stopped being true: {what or check}")
        time.sleep(0.1)
