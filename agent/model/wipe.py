"""One wipe: what is asked for, which cleaner does it, and how it can end."""

from collections.abc import Callable, Sequence
from typing import Self

from agent.model.marks import agree
from agent.model.volume import Marks, TopFolder, Volume
from agent.pools.record import Slice
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.frozen import frozen
from common.runtime.logs import printable

FOLDER = "/scripts/"
FSCLEAN, QUICK_RESET = "fsclean.sh", "quick_reset.sh"
_PASSES = {QUICK_RESET: None, "blkdiscard.sh": None, "dd_zero.sh": 1, "shred.sh": 3, FSCLEAN: None}

# A finished wipe reports a level. A built-in cleaner reports one of the first three once samples read as zero.
LEVELS_THAT_LEAVE_ZEROES = ("zeroed", "discarded", "shredded")
KEY_DESTROYED = "key-destroyed"
CUSTOM_AND_ZERO, CUSTOM_AND_NOT_ZERO = "custom (reads as zero)", "custom (does not read as zero)"


@frozen
class BuiltIn:
    name: str
    passes: int = 0

    @classmethod
    def parse(cls, command: Sequence[str]) -> Self | None:
        """Returns None if the command is not one of the built-in cleaners."""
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


class WipeError(Exception):
    """The wipe failed."""

    def __str__(self) -> str:
        """The text goes onto the PV, and may quote a name that a tenant chose."""
        return printable(super().__str__())


class Refused(WipeError):
    """A check said no, and nothing was touched."""


class InUse(Refused):
    """The volume is mounted elsewhere, has a mount inside it, or has something built on it."""


class Stopped(WipeError):
    """The wipe was called off."""


Tick = Callable[[float | None], None]
"""Called often during a wipe, with the share that is done if that is known. It raises to end the wipe."""


def part_of(tick: Tick, index: int, count: int) -> Tick:
    """The tick for one of `count` equal parts of the work. `index` counts from 0."""
    return lambda done: tick(None if done is None else (index + done) / count)


@frozen(kw_only=True)
class WipeRequest:
    """Everything that one wipe needs to know. A wipe Job gets it as JSON in its arguments."""

    pv_name: str
    pv_uid: str
    claim: ClaimRef
    earlier_claims: tuple[ClaimRef, ...] = ()  # the others that had the volume since its last wipe
    stamps: tuple[str, ...] = ()  # those that its PV may have; any other is from an old manifest
    identity: str
    marks: Marks  # as they were just seen
    kind: str
    folder: str  # the class's discovery folder, as the wiping process sees it
    path: str
    host_path: str
    command: tuple[str, ...] | None = None
    top_folder: TopFolder | None = None  # the attributes that a filesystem's root directory gets afterwards
    timeout: float = 0
    rate: int = 0  # bytes a second, or no limit
    pv_deleted: bool = False  # the PV's deletion with the policy Delete was seen, and is in the ledger
    shared: bool = False
    size: int = 0
    slice: Slice | None = None  # if the agent built the volume
    crypt_queues: bool = False  # its class keeps dm-crypt's queues

    @property
    def release(self) -> str:
        """A key for this release of the PV. The UID is not enough, because one PV can be Released by several PVCs."""
        return "/".join([self.pv_uid, *(claim.uid for claim in (*self.earlier_claims, self.claim))])

    def is_for(self, volume: Volume) -> bool:
        return volume.kind == self.kind and agree(self.marks, volume.marks, same_slot=True)

    def allowed_by(self, pv: PersistentVolume) -> bool:
        is_this_release = (pv.uid, pv.claim_uid, pv.policy) == (self.pv_uid, self.claim.uid, "Delete")
        return is_this_release and pv.released and not pv.wipe_at


@frozen(kw_only=True)
class Outcome:
    """How one attempt at a wipe ended: with the `level` of erasure that it achieved, or with an `error`."""

    request: WipeRequest
    by_job: bool
    seconds: float
    level: str = ""
    error: WipeError | None = None
