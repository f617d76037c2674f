"""One erase of a retired drive: what is asked for, and how it stands."""

from dataclasses import dataclass

from common.contract.volume import ClaimRef


@dataclass(frozen=True, slots=True, kw_only=True)
class EraseRequest:
    name: str  # the LocalDrive's
    token: str
    device: str  # its node under /dev
    marks: tuple[str, ...]
    size: int
    whole: bool
    partitions: frozenset[int]  # the first sectors of those that are the agent's own
    marks_on_it: tuple[str, ...]  # its own, and those of its volumes and of the devices that lie on it
    paths: frozenset[str]  # the host paths that lead to it
    claims: frozenset[ClaimRef]  # those that had one of its volumes since that was last wiped


@dataclass(frozen=True, slots=True, kw_only=True)
class EraseProgress:
    share_done: float | None = None  # None until the checks have passed
    problem: str = ""  # why the last try was refused, or failed
    failures: int = 0
