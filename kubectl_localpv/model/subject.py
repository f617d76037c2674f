"""What a command is asked about."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    CLAIM = "pvc"
    POD = "pod"
    SET = "sts"
    VOLUME = "pv"
    NODE = "node"
    DRIVE = "drive"


class Subject(NamedTuple):
    kind: Kind | None  # A bare name has none.
    name: str

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"
