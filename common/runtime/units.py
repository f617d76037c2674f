"""Go's durations and Kubernetes's quantities."""

import math
from functools import lru_cache

import durationpy
from kubernetes.utils.quantity import parse_quantity

_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def parse_duration(text: str) -> float:
    """Seconds in a duration such as 1m30s."""
    try:
        seconds = float(durationpy.from_str(text.strip()).total_seconds())
    except ValueError:
        raise ValueError(f"{text!r} is not a duration such as 30s or 1m30s") from None
    if seconds < 0:
        raise ValueError(f"{text!r} is negative; give a duration such as 30s")
    return seconds


@lru_cache(maxsize=1024)  # The sizes of many PVs are the same, and parsing one is a third of decoding a PV.
def parse_bytes(text: str | int) -> int:
    """Bytes in a quantity such as 100Gi."""
    try:
        return int(math.ceil(parse_quantity(text)))  # noqa: RUF046 (the library is untyped)
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text!r} is not a size such as 100Gi") from None


def format_bytes(count: int) -> str:
    """The shortest exact binary quantity, as the API server prints it."""
    power = 0
    while count and count % 1024 == 0 and power < len(_SUFFIXES) - 1:
        count //= 1024
        power += 1
    return f"{count}{_SUFFIXES[power]}"
