"""How sizes, lists and kubectl commands are spelled in messages."""

import shlex
from collections.abc import Sequence

from common.runtime.frozen import frozen

_UNITS = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def size(count: int) -> str:
    """The size is rounded down, so that a claim for a size that was shown always fits."""
    power = min((count.bit_length() - 1) // 10, len(_UNITS) - 1) if count else 0
    whole, tenth = divmod(count * 10 // 1024**power, 10)
    return f"{whole}.{tenth}{_UNITS[power]}" if tenth else f"{whole}{_UNITS[power]}"


def listing(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


@frozen
class Kubectl:
    """Spells commands for the user to paste. They repeat the flags that chose the cluster, so they reach it too."""

    flags: tuple[str, ...] = ()

    def __call__(self, *words: str) -> str:
        return shlex.join(["kubectl", *words, *self.flags])
