"""Everything that a plan is made from: a snapshot of the node, and the facts about each of its volumes."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from datetime import datetime
from enum import Enum

from agent.config.model import ClassSettings, Config
from agent.ledger.history import History
from agent.model.pvs import PvChange
from agent.model.volume import BLOCK, Entry, Marks, Sample, Skip, Volume, capacity
from agent.volumes import tokens
from agent.volumes.record import PvRecord, Record
from common.contract.objects import Claim, Node, StorageClass
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Snapshot:
    """The node at one moment."""

    node: Node
    config: Config
    classes: Mapping[str, StorageClass] = field(default_factory=dict)
    history: History
    entries: Sequence[Entry]
    # The volumes that at_rest.py has left out of this: the identity of each, with its PV's UID.
    at_rest: Mapping[str, str] = field(default_factory=dict)
    unlisted_folders: frozenset[str] = frozenset()  # host folders whose first listing is still under way
    unreadable_folders: Mapping[str, str] = field(default_factory=dict)  # host folders, each with its problem
    samples: Mapping[Marks, Sample] = field(default_factory=dict)  # the latest of each free or replacement volume
    attached_drives: frozenset[str] = frozenset()  # by the names of their LocalDrives
    listed_pools: frozenset[str] = frozenset()  # the on-demand pools whose records agree with what LVM lists
    unselected: Mapping[str, int] = field(default_factory=dict)  # the size of each non-blank device that a rule refused
    boot_id: str = ""
    uptime: float = 0
    now: datetime = datetime.min
    nonce: str = ""  # random, and new at each pass. Planning is pure, so every new token is made from this
    pvs: Sequence[PersistentVolume] = ()  # on this node, ours or not
    claims: Mapping[str, Claim] = field(default_factory=dict)  # by UID: those that the controller labelled for it
    pv_changes: Sequence[PvChange] = ()  # since the last pass, in order
    lost_ledger: str = ""  # the name under which an unreadable ledger was set aside
    abandoned: frozenset[str] = frozenset()  # UIDs of released PVs that no installation has begun to wipe for a while
    # The identities for which a search found no other PV, and whose disks have stayed since.
    unshared: frozenset[str] = frozenset()
    failed_wipes: frozenset[str] = frozenset()  # identities
    being_created: frozenset[str] = frozenset()  # host paths whose PV was sent to the server, with no answer yet
    rejected: frozenset[str] = frozenset()  # names of PVs whose last write the server refused or altered

    def identity_of(self, pv: PersistentVolume) -> str:
        return self.history.identity_of(pv)


class Fact(Enum):
    """A fact that costs I/O, and is fetched only if `classify` asks for it. The value names its field in `Fetched`."""

    BLANK = "blank"
    ALL_ZERO = "all_zero"
    SAMPLE = "sample"
    SIGNATURE = "signature"
    FREE_NAME = "free_name"
    LIVE_CLAIMS = "live_claims"
    PEERS = "peers"
    OTHER_PVS = "other_pvs"
    SERVER_VERSION = "server_version"
    SEARCHED = "searched"
    RETAIN_STICKS = "retain_sticks"


@frozen
class Peers:
    """Other nodes' PVs for the same shared volume."""

    pvs: tuple[PersistentVolume, ...] = ()
    recent: bool = False  # there was one a moment ago, and its agent may be about to publish it again


@frozen(kw_only=True)
class Fetched:
    """The costly facts about one volume. Each is None until it has been fetched."""

    blank: bool | Skip | None = None  # a Skip says why the volume could not be read
    all_zero: bool | Skip | None = None  # every byte of the device is zero
    sample: Sample | Skip | None = None  # taken just now
    signature: bool | Skip | None = None  # the device has a filesystem, a partition table or the like
    free_name: str | None = None  # a name for a new PV; empty if the server turned out to have a PV for this path
    live_claims: Mapping[str, str] | None = None  # for each recent PVC that exists: its UID to its volumeName
    peers: Peers | None = None
    other_pvs: tuple[PersistentVolume, ...] | None = None  # those of other agents that keep data on this disk
    server_version: int | None = None  # the PV's resource version on the server, or 0 if it is gone
    searched: bool | None = None  # the cluster's unlabelled PVs have been searched for this node's
    retain_sticks: bool | None = None  # the server would store the policy Retain if it were asked to


NOTHING_FETCHED = Fetched()


@frozen(kw_only=True)
class VolumeFacts:
    """What is known of one host path, which has an entry, a PV or both."""

    snapshot: Snapshot
    path: str  # on the host, as the entry's `host_path` is
    entry: Entry | None
    pv: PersistentVolume | None = None
    ours: bool = True  # this installation may change the PV
    record: Record | None = None  # of the volume that is at the path now
    own_record: Record | None = None  # of the volume that the PV stands for, which is usually the same
    pv_record: PvRecord | None = None  # every PV of this installation has one
    misplaced: bool = False  # the PV's path is outside its class's folder
    overlaps: str = ""  # the host path of an overlapping volume that has more to lose
    # The missing used volumes that are a part of the one at this path, or that it is a part of.
    shares_drive_with: Mapping[str, Record] = field(default_factory=dict)
    siblings: tuple[PersistentVolume, ...] = ()  # the node's other PVs for this volume, or for one of those
    last_sample: Sample | None = None  # as the last scan found it
    missing: Mapping[str, Record] = field(default_factory=dict)  # the node's used volumes that no entry leads to
    growing_claim: Claim | None = None  # the PV's claim, if the watch shows that it asks for more
    fetched: Fetched = NOTHING_FETCHED

    @property
    def volume(self) -> Volume | None:
        return self.entry.volume if self.entry else None

    @property
    def capacity(self) -> int:
        """The volume's size as its PV shows it. It is not rounded if it was made for a claim, which has to fit."""
        assert self.entry and self.volume
        return self.volume.size if self.entry.order else capacity(self.volume.size)

    @property
    def settings(self) -> ClassSettings:
        assert self.entry
        return self.snapshot.config.classes[self.entry.storage_class].sources[self.entry.source]

    @property
    def same_volume(self) -> bool:
        """Whether the PV's own volume is at the path.

        True also if the PV names none, or has a PVC and the class does not verify disk identities.
        """
        if not (self.pv and self.volume):
            return False
        if self.snapshot.identity_of(self.pv) in ("", self.volume.identity):
            return True
        return bool(self.pv.claim_uid) and not self.settings.verify_disk_identity  # an unclaimed PV is just replaced

    @property
    def in_place(self) -> bool:
        return self.same_volume and not (self.overlaps or self.misplaced)

    def placeholder(self, last: ClaimRef | None) -> ClaimRef:
        return tokens.placeholder(last, self.snapshot.nonce, self.path)

    @property
    def claim_as_first_seen(self) -> ClaimRef | None:
        """The PV's claimRef. An old manifest can change the name in it and leave the UID, as only the watch shows."""
        if not (self.pv and self.pv.claim_uid):
            return None
        states = (*(change.pv for change in self.snapshot.pv_changes), self.pv)
        return next(each.claim for each in states if each.claim_uid == self.pv.claim_uid)

    @property
    def bound_sibling(self) -> PersistentVolume | None:
        """Another PV under which a claim has this volume, or is about to."""
        return next((pv for pv in self.siblings if not pv.unclaimed and not pv.released), None)

    @property
    def offered_sibling(self) -> PersistentVolume | None:
        return next((pv for pv in self.siblings if pv.unclaimed), None)

    @property
    def retaining_sibling(self) -> PersistentVolume | None:
        """Another PV that keeps a different claim's data on this volume. A hold counts if that claim had the volume."""
        other_tenants = self.record.claims[:-1] if self.record else ()

        def retains(pv: PersistentVolume) -> bool:
            """A Delete that the ledger has not accepted may be from an old manifest."""
            recorded = self.snapshot.history.pvs.get(pv.uid)
            return pv.policy != "Delete" or (recorded is not None and recorded.policy == "Retain")

        released = (pv for pv in self.siblings if pv.released and retains(pv))
        retained = (pv for pv in released if not pv.held or pv.claim in other_tenants)
        own = self.pv.claim if self.pv else self.record.claim if self.record else None
        return next((pv for pv in retained if pv.claim_uid != (own.uid if own else "")), None)

    @property
    def is_wiped_by_job(self) -> bool:
        return self.snapshot.config.use_job_for_cleaning and self.volume is not None and self.volume.kind == BLOCK

    @property
    def other_finalizers(self) -> list[str]:
        """The PV's finalizers that Kubernetes will not remove by itself."""
        return [name for name in (self.pv.finalizers if self.pv else ()) if name != "kubernetes.io/pv-protection"]
