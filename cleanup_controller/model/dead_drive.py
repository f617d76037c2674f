"""Everything that is known at one moment about a PV whose drive is, or was, dead."""

from common.contract.replacement import Workload
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Agent:
    """What the Leases of a Ready Node show."""

    tenure: tuple[str, ...]  # This changes when the Node becomes Ready anew, or another agent starts on it.
    renewals: frozenset[str]  # These times are only compared with each other, never with this machine's clock.
    lease_seconds: float


@frozen(kw_only=True)
class ReplacementFacts:
    """The fields are in the order in which they count. One that costs requests is None until it has been read."""

    volume: PersistentVolume
    node: str
    claim_version: int = 0  # This is 0 if the PV's own claim is gone.
    claim_deleted: bool = False  # It is gone or going.
    begun: bool = False  # A leader has passed every check for this claim.
    opted_out: bool = False
    many_dead: bool = False
    nodes_braked: bool = False
    node_ready: bool | None = None
    agent_live: bool = False
    deadline: str = ""
    overdue: float = -1.0  # The deadline passed this many seconds ago.
    workload: Workload | None = None
    confirmed: bool = False  # The agent has renewed its Lease since everything else was in order.
