"""The annotations that hold "<Code>: <message>". Programs compare the code, and people read the message."""

from enum import StrEnum
from typing import Self

from common.runtime.frozen import frozen

# A message with one of these is about a wait that ends by itself, and needs no person.
WIPE_IS_QUEUED = "other wipes are running"
CLEANUP_DELAY_RUNS = "cleanup starts at"


class Status(StrEnum):
    """The codes of the `status` annotation, which says why a PV has not moved on."""

    READING = "Reading"  # a new device is offered once all of it has been read as zero
    WIPING = "Wiping"
    WAITING = "Waiting"
    FAILED = "Failed"


class Health(StrEnum):
    """The codes of the `health` annotation, which a healthy PV does not have."""

    MISSING = "Missing"
    READ_ONLY = "ReadOnly"
    FAILING = "Failing"
    DIFFERENT = "Different"
    REPLACED = "Replaced"
    OVERLAPPING = "Overlapping"
    UNKNOWN = "Unknown"  # the agent cannot look at the volume


class CleanupStatus(StrEnum):
    """The codes of the `cleanup-status` annotation, which says why the cleanup controller leaves a stale PV."""

    WAITING = "Waiting"
    PAUSED = "Paused"
    RETAINED = "Retained"
    OPTED_OUT = "OptedOut"
    MACHINE = "Machine"
    UNATTENDED = "Unattended"


@frozen
class Condition:
    """The empty condition is false, and stands for an annotation that is absent."""

    code: str = ""  # a later release may write a code that this one does not know
    message: str = ""

    @classmethod
    def parse(cls, annotation: str) -> Self:
        code, _, message = annotation.partition(": ")
        return cls(code, message)

    def __bool__(self) -> bool:
        return bool(self.code)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code
