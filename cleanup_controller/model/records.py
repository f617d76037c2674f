"""What the controller caches of each Node, PV and claim.

It holds a whole cluster's objects, so these records are much smaller than those in `common.contract`.
"""

from dataclasses import dataclass

from common.contract import names
from common.contract.affinity import NODE_NAME, Host
from common.contract.conditions import Condition
from common.contract.volume import is_released
from common.kube.events import Subject
from common.kube.resources import CLAIMS, VOLUMES
from common.runtime.frozen import frozen

NO_STATUS = Condition()


@frozen
class CachedNode:
    name: str
    version: int
    aliases: tuple[Host, ...]  # These are its name, and those of its labels that name one machine.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Location:
    """Where a PV's disk is. The PVs of one node share one record."""

    hosts: tuple[Host, ...]  # The affinity pins the PV to these. There are none if it also admits unnamed Nodes.
    recorded_nodes: tuple[str, ...]  # The PV's annotations, labels and owners give these names for its Node.

    @property
    def aliases(self) -> set[Host]:
        """A Node with any of these keeps the PV. Every Node that the affinity admits has at least one of them."""
        return {*self.hosts, *(Host(NODE_NAME, name) for name in self.node_names)}

    @property
    def node_names(self) -> set[str]:
        """Every name that the Node may have."""
        return {*self.recorded_nodes, *(host.value for host in self.hosts)}

    @property
    def machines(self) -> list[str]:
        """One name for each machine, even where the affinity names a machine by two keys."""
        keys = sorted({host.key for host in self.hosts}, key=lambda key: (key != names.HOSTNAME, key))
        return max(([host.value for host in self.hosts if host.key == key] for key in keys), key=len, default=[])


@frozen(kw_only=True)
class CachedVolume:
    """A local PV. One whose class is not opted in has only its location and path, to show up duplicates."""

    name: str
    uid: str
    version: int
    location: Location
    opted_in: bool = True
    path: str = ""  # This is empty once the PV is deleted and has no claim, because nothing can use it any more.
    phase: str = "Available"
    policy: str = "Delete"
    claim: str = ""  # This is "namespace/name".
    claim_uid: str = ""  # This is empty while the PV is only set aside for a claim of that name.
    deleting: bool = False
    cleanup: str = ""  # This is the `cleanup` annotation, which operators write.
    absence: str = ""  # This is the `cleanup-absence` annotation, which the controller writes.
    status: Condition = NO_STATUS  # This is the `cleanup-status` annotation, which the controller writes.
    dead_drive: str = ""  # While the agent reports it dead, this is the same for all the PVs on one drive.
    replacement_noted: bool = False  # It has the annotation `replacement-status`.

    @property
    def concerns_replacement(self) -> bool:
        return bool(self.dead_drive) or self.replacement_noted

    @property
    def bound(self) -> bool:
        return bool(self.claim_uid) and self.phase == "Bound"

    @property
    def released(self) -> bool:
        return is_released(self.phase, self.claim_uid)

    @property
    def subject(self) -> Subject:
        return Subject(VOLUMES, self.name, self.uid)

    @property
    def claim_subject(self) -> Subject:
        namespace, _, name = self.claim.partition("/")
        return Subject(CLAIMS, name, self.claim_uid, namespace)


@frozen(kw_only=True)
class CachedClaim:
    """A claim that names a PV."""

    uid: str
    version: int
    volume: str
    deleting: bool = False
    cleanup: str = ""
