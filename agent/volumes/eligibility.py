"""What can be told about a volume without reading it: what keeps it from being offered, and whose disk it may be.

A used volume can come back with all its marks changed, as when a virtual machine moves, and then looks new. A blank
volume can replace a Bound PV's original volume, and the PV goes back to the original if that returns before anything
writes to the replacement.
"""

from collections.abc import Iterable

from agent.drives.record import Withheld
from agent.ledger.history import History
from agent.model.marks import agree, as_mark, marks_of_drive, resemble
from agent.model.volume import BLOCK, Entry, SkipReason, Volume, capacity
from agent.pools.record import Order
from agent.volumes.facts import Snapshot, VolumeFacts
from agent.volumes.record import Clean, Contents, Offered, Origin, Record, Used
from agent.volumes.situations import Reason
from common.contract import names
from common.contract.stamp import claim_in, stamp_on
from common.contract.volume import ClaimRef, PersistentVolume


def obstacle(facts: VolumeFacts) -> SkipReason | None:
    """What is wrong with the entry itself."""
    assert facts.entry
    if facts.entry.skip:
        return facts.entry.skip.reason
    if facts.entry.fault:
        return SkipReason.UNHEALTHY
    return SkipReason.OVERLAP if facts.overlaps else None


def withheld(facts: VolumeFacts) -> SkipReason | None:
    """What keeps a sound volume from being offered. It is still wiped, or held."""
    if facts.entry and facts.entry.withheld:
        return SkipReason.UNHEALTHY if facts.entry.withheld is Withheld.FAILING else SkipReason.CORDONED
    if facts.entry and facts.pv is None and facts.entry.storage_class in facts.snapshot.config.paused:
        return SkipReason.CONFIG_REJECTED
    if facts.entry and facts.entry.prepared and facts.entry.prepared.recovery_problem:
        return _awaits_rebuilding(facts) or SkipReason.NO_RECOVERY_KEY
    if facts.pv is None and is_unwanted(facts):
        return SkipReason.UNCLAIMED
    return _awaits_rebuilding(facts) or too_small(facts)


def too_small(facts: VolumeFacts) -> SkipReason | None:
    """A device that was handed on has its filesystem already, so the kubelet need not format it."""
    if not (facts.volume and facts.volume.kind == BLOCK) or (facts.record and facts.record.holds is Contents.KEPT):
        return None
    if order_of(facts):  # it was made large enough for its claim, which may be for a raw device
        return None
    return SkipReason.TOO_SMALL if facts.volume.size < facts.settings.smallest_device else None


def key_problem(facts: VolumeFacts) -> str:
    return facts.entry.prepared.key_problem if facts.entry and facts.entry.prepared else ""


def is_a_slice(facts: VolumeFacts) -> bool:
    """Whether the agent built the volume in a pool. Its marks never change, and any data on it is a tenant's."""
    return bool(facts.entry and facts.entry.slice)


def order_of(facts: VolumeFacts) -> Order | None:
    return facts.entry.order if facts.entry else None


def wanted_by(facts: VolumeFacts) -> ClaimRef | None:
    """The claim that waits for this volume. One that was handed on goes to whichever claim the operator chose."""
    is_kept = facts.record and facts.record.holds is Contents.KEPT
    return facts.entry.prepared.wanted_by if facts.entry and facts.entry.prepared and not is_kept else None


def is_unwanted(facts: VolumeFacts) -> bool:
    """Whether the volume goes back to its on-demand pool as soon as it is known to hold nothing."""
    is_kept = facts.record and facts.record.holds is Contents.KEPT
    on_demand = facts.entry and facts.entry.prepared and facts.entry.prepared.on_demand
    return bool(on_demand and not is_kept and not wanted_by(facts))


def awaits_its_pools_list(pv: PersistentVolume, snapshot: Snapshot) -> bool:
    """Whether the ledger lacks the PV's on-demand volume, and LVM has not said yet whether the drives have it."""
    pool = snapshot.history.groups.get(pv.annotations.get(names.POOL, ""))
    return pool is not None and pool.name not in snapshot.listed_pools and not pool.has(snapshot.identity_of(pv))


def is_gone_from_its_pool(pv: PersistentVolume, snapshot: Snapshot) -> bool:
    """Whether the PV's on-demand volume can never come back: it was removed, or its drives have a new pool."""
    history, identity = snapshot.history, snapshot.identity_of(pv)
    if not (name := pv.annotations.get(names.POOL)):
        return False
    if pool := history.groups.get(name):
        return name in snapshot.listed_pools and not pool.has(identity)
    members = [marks_of_drive(member.marks) for group in history.groups.values() for member in group.members]
    drives = (drive for drive in history.drives.values() if identity in drive.volumes)
    return any(agree(drive.marks, marks) for drive in drives for marks in members)


def missing_in_cluster(facts: VolumeFacts) -> SkipReason | None:
    """Whether the StorageClass or the Node's hostname label is missing. A PV cannot be created without both."""
    assert facts.entry
    if facts.entry.storage_class not in facts.snapshot.classes:
        return SkipReason.NO_STORAGE_CLASS
    return None if names.HOSTNAME in facts.snapshot.node.labels else SkipReason.NO_HOSTNAME


def class_removed(facts: VolumeFacts) -> bool:
    """Whether the PV's class has left the config, and no other class has taken its entry over."""
    if facts.pv is None or facts.pv.storage_class in facts.snapshot.config.classes:
        return False
    return facts.entry is None or (facts.entry.skip is not None and facts.entry.skip.reason is SkipReason.PATTERN)


def reason_to_hold_unknown_data(facts: VolumeFacts) -> Reason | None:
    """Why a volume with unknown data must be held, judging by this node alone and not by other nodes' PVs."""
    settings, snapshot = facts.settings, facts.snapshot
    if is_a_slice(facts):
        return Reason.UNKNOWN_DATA_PREPARED
    if facts.shares_drive_with:
        return Reason.SHARES_DRIVE_WITH_DATA
    if missing_lookalikes(facts):
        return Reason.MAY_BE_MISSING_VOLUME
    if settings.shared:
        return Reason.UNKNOWN_DATA_SHARED
    if snapshot.lost_ledger:
        return Reason.UNKNOWN_DATA_LEDGER_LOST
    if settings.unknown_data == "Hold":
        return Reason.UNKNOWN_DATA_CLASS_HOLDS
    own = facts.volume and facts.volume.identity
    others = (record for identity, record in snapshot.history.volumes.items() if identity != own)
    if not settings.verify_disk_identity and any(record.path == facts.path for record in others):
        return Reason.UNKNOWN_DATA_PATH_REUSED
    return Reason.UNKNOWN_DATA_RETAINED if settings.wipes_unknown_data and _may_have_been_handed_on(facts) else None


def _may_have_been_handed_on(facts: VolumeFacts) -> bool:
    """Without a ledger, only the PV shows that an operator has kept the data and removed the claimRef."""
    pv, record = facts.pv, facts.record
    on_offer_with_retain = pv and pv.claim is None and pv.policy == "Retain"
    return bool(on_offer_with_retain or (record and record.retain) or (pv and claim_in(stamp_on(pv))))


def is_free(record: Record | None, pv: PersistentVolume | None) -> bool:
    """Whether no claim has the volume, and none can have left anything on it."""
    if pv and not pv.unclaimed:
        return False
    if record and record.holds is not Contents.NOTHING:
        return False
    return record is None or (isinstance(record.state, (Clean, Offered) if pv else Clean) and not record.claims)


def _awaits_rebuilding(facts: VolumeFacts) -> SkipReason | None:
    """Why a free slice is not offered after its class's `prepare` has changed.

    It stays on offer until every slice on its drives is free, unless it lacks encryption that the class now requires.
    """
    prepared = facts.entry.prepared if facts.entry else None
    if not prepared or not (prepared.too_weak or prepared.rebuilt_with) or not is_free(facts.record, facts.pv):
        return None
    snapshot = facts.snapshot
    pvs = {pv.path: pv for pv in snapshot.pvs}
    claimed = {snapshot.identity_of(pv) for pv in snapshot.pvs if not pv.unclaimed}  # such a PV may be at another path

    def can_go(entry: Entry) -> bool:
        if not entry.volume or entry.volume.identity in claimed:
            return False
        return is_free(snapshot.history.volumes.get(entry.volume.identity), pvs.get(entry.host_path))

    if prepared.rebuilt_with and all(can_go(e) for e in snapshot.entries if e.host_path in prepared.rebuilt_with):
        return SkipReason.REBUILDING
    return SkipReason.NOT_ENCRYPTED if prepared.too_weak else None


def missing_lookalikes(facts: VolumeFacts) -> list[Record]:
    """The used volumes that are missing, and that the unknown one at this path may be."""
    if not facts.volume or (facts.record and (facts.record.is_used or facts.record.origin is not Origin.UNKNOWN)):
        return []
    return [record for identity, record in facts.missing.items() if _may_be(identity, record, facts.volume)]


def where_its_data_may_be(facts: VolumeFacts) -> str:
    """For a PV whose volume is missing: a volume or device that looks like it, with data of no known claim."""
    snapshot, identity = facts.snapshot, facts.snapshot.identity_of(facts.pv) if facts.pv else ""
    if not (missing := facts.missing.get(identity)):
        return ""
    for entry in snapshot.entries:
        record = snapshot.history.volumes.get(entry.volume.identity) if entry.volume else None
        if (
            entry.volume
            and record
            and record.is_used
            and not record.claims
            and _may_be(identity, missing, entry.volume)
        ):
            return entry.host_path
    return next((node for node, size in snapshot.unselected.items() if capacity(size) == capacity(missing.size)), "")


def _may_be(identity: str, record: Record, volume: Volume) -> bool:
    """Whether the volume may be the recorded one. Sizes are rounded, because a record may have only a PV's capacity."""
    return capacity(record.size) == capacity(volume.size) or resemble(
        record.marks or (as_mark(identity),), volume.marks
    )


def original_of(pv: PersistentVolume, history: History, pvs: Iterable[PersistentVolume]) -> str:
    """The identity of the PV's original volume, if the PV would go back to it on its return. Otherwise empty."""
    if not (record := history.pvs.get(pv.uid)) or not (identity := record.original) or pv.released:
        return ""
    replacement, original = history.volumes.get(record.identity), history.volumes.get(identity)
    if not (replacement and replacement.is_unwritten_replacement and replacement.pv_uid == pv.uid):
        return ""
    # An operator may have wiped it meanwhile, or handed it on under another PV.
    still_the_claims = original and isinstance(original.state, Used) and original.claims[-1:] == (pv.claim,)
    given_away = any(history.identity_of(other) == identity and not other.held for other in pvs)
    return identity if still_the_claims and not given_away else ""


def may_have_its_original_back(facts: VolumeFacts, pv: PersistentVolume) -> bool:
    """Whether the PV's original volume is back at the PV's path, or may be, because that entry is still being read."""
    snapshot = facts.snapshot
    original = original_of(pv, snapshot.history, snapshot.pvs)
    at_its_path = (entry for entry in snapshot.entries if entry.host_path == pv.path)
    return bool(original) and any(e.pending or (e.volume and e.volume.identity == original) for e in at_its_path)
