"""One wipe: what is asked for, and how it can end."""

from collections.abc import Callable
from dataclasses import dataclass

from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.logs import printable


class WipeError(Exception):
    """The wipe failed."""

    def __str__(self) -> str:
        """It goes onto the PV, and may quote a name that a tenant chose."""
        return printable(super().__str__())


class Refused(WipeError):
    """A check said no, and nothing was touched."""


class Stopped(WipeError):
    """The wipe was called off."""


Tick = Callable[[float | None], None]
"""Called often during a wipe, with the share that is done if that is known. It raises to end the wipe."""


@dataclass(frozen=True, slots=True)
class Order:
    pv_name: str
    pv_uid: str
    claim: ClaimRef
    identity: str
    kind: str
    folder: str  # the class's, as the wiping process sees it
    path: str
    host_path: str
    command: tuple[str, ...] | None = None
    timeout: float = 0
    pv_deleted: bool = False  # its deletion with policy Delete was seen, and is in the ledger
    shared: bool = False
    size: int = 0

    @property
    def release(self) -> str:
        """Names this one release of this one PV."""
        return f"{self.pv_uid}/{self.claim.uid}"

    def allowed_by(self, pv: PersistentVolume) -> bool:
        return (pv.uid, pv.claim_uid, pv.policy) == (self.pv_uid, self.claim.uid, "Delete") and pv.released
