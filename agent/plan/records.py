"""What the agent remembers. This is the ledger's stored format: see docs/safety.md before changing it."""

from dataclasses import dataclass, field
from typing import Literal

from common.contract.volume import ClaimRef

FORMAT = 1

# cleared: it may be offered as it is, and no claim has had a chance at it since that was decided.
# offered: a claim may have had it, though none was seen.
# used: it holds, or may hold, someone's data.
State = Literal["cleared", "offered", "used"]


@dataclass(frozen=True, slots=True)
class WipeRecord:
    pv_uid: str
    claim_uid: str  # one PV can be released twice, if an operator hands it on in between
    result: str = ""  # empty until the wipe is finished and verified


@dataclass(frozen=True, slots=True)
class Record:
    """The history of one disk."""

    state: State
    path: str = ""  # the host path where it last had a PV
    pv_name: str = ""
    pv_uid: str = ""  # empty while it has no PV that we know of
    version: int = 0  # the PV's resource version when this record last changed
    claim: ClaimRef | None = None
    bound: bool = False  # a claim was seen bound to it since its last wipe
    condemned: bool = False  # its PV was seen deleted with policy Delete, so it is to be wiped
    wipe: WipeRecord | None = None
    wiped: str = ""  # the result of the last wipe, until a claim has it again


@dataclass(slots=True)
class History:
    format: int
    searched: bool = False  # the one search of all PVs for this node's is behind us
    disks: dict[str, Record] = field(default_factory=dict)  # by identity
    volumes: dict[str, str] = field(default_factory=dict)  # this installation's PVs: UID to identity
    pv_names: list[str] = field(default_factory=list)  # all of this node's, since no watch brings one without our label
    links: dict[str, str] = field(default_factory=dict)  # links that a deviceSelector made: host path to identity
