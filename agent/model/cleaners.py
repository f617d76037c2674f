"""Upstream's cleaner names. They are built in, so they also work outside the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

FOLDER = "/scripts/"
FSCLEAN, QUICK_RESET = "fsclean.sh", "quick_reset.sh"
_PASSES = {QUICK_RESET: None, "blkdiscard.sh": None, "dd_zero.sh": 1, "shred.sh": 3, FSCLEAN: None}


@dataclass(frozen=True, slots=True)
class BuiltIn:
    name: str
    passes: int = 0

    @classmethod
    def parse(cls, command: Sequence[str]) -> Self | None:
        """None for any other command."""
        name, arguments = command[0].removeprefix(FOLDER), command[1:]
        if not command[0].startswith(FOLDER) or name not in _PASSES:
            return None
        if (default := _PASSES[name]) is None:
            return cls(name)
        if not arguments:
            return cls(name, default)
        least = 0 if name == "shred.sh" else 1  # shred ends with zeroes anyway
        if len(arguments) > 1 or not arguments[0].isdecimal() or int(arguments[0]) < least:
            raise ValueError(f'gives {name} "{" ".join(arguments)}"; it takes one number of passes, from {least} up')
        return cls(name, int(arguments[0]))
