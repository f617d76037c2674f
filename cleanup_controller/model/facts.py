"""Everything that is known about one PV at one moment."""

from dataclasses import dataclass
from enum import Enum, auto

from cleanup_controller.model.records import CachedClaim, CachedVolume
from common.contract.affinity import Host
from common.contract.cleanup import opts_out
from common.runtime.frozen import frozen


class Approval(Enum):
    NONE = auto()
    UNCHECKED = auto()  # It is not known yet which absence of the Node it was given for.
    VALID = auto()
    EXPIRED = auto()  # The Node is present, or it was given for an earlier absence or claim, or that cannot be told.


@dataclass(frozen=True, slots=True, eq=False)
class Delay:
    """One run of --pvc-deletion-delay. A delay that starts anew is another object."""

    started_for: tuple[int, str, str]  # These are the leader's term, the PV's UID and its claim's UID.
    ends: float  # This is on the monotonic clock.
    deadline: str  # This is the same moment on the wall clock, for messages.


@frozen(kw_only=True)
class Facts:
    volume: CachedVolume
    claim: CachedClaim | None = None  # This is whichever claim has the name that the PV refers to.
    node: str = ""  # Messages call the Node by this name.
    aliases: frozenset[Host] = frozenset()  # A Node with any of these keeps the PV.
    unrecorded_node: str = ""  # This process has seen that this is the PV's Node, and the PV does not say so yet.
    node_gone: bool = False
    publisher_gone: bool = False  # Other Nodes reach the disk, but the one whose agent published it is gone.
    braked: bool = False
    approval: Approval = Approval.NONE
    mark_is_current: bool = False  # The PV's `cleanup-absence` annotation is known to be of the present absence.
    nodes_version: int = 0  # The watch of Nodes has got as far as this resource version.
    duplicates: tuple[str, ...] = ()  # These other PVs have the same path on the same node.
    machine: str = ""  # This NodeClaim or Machine still names the Node.
    machines_unreadable: str = ""  # This error keeps the controller from knowing whether there is such an object.
    delay: Delay | None = None  # There is one while the Node is gone and nothing opts out.
    overdue: float = -1.0  # The delay ended this many seconds ago.

    @property
    def bound_claim(self) -> CachedClaim | None:
        """The claim, if it and the PV refer to each other. A claim that was made again under its name does not."""
        claim = self.claim
        return claim if claim and claim.uid == self.volume.claim_uid and claim.volume == self.volume.name else None

    @property
    def opted_out(self) -> bool:
        claim = self.bound_claim
        return opts_out(self.volume.cleanup) or (claim is not None and opts_out(claim.cleanup))
