"""How what is seen of a PV changes the record of its disk."""

from collections.abc import Collection
from dataclasses import replace

from agent.plan.records import Record, WipeRecord
from agent.plan.world import World
from common.contract import names
from common.contract.volume import ClaimRef, PersistentVolume

# A PV set aside for this claim, which cannot exist, is not on offer yet. A disk that is not blank is published behind
# it and then opened, so that after a crash the ledger can tell "never offered" from "may have been used".
GATE = ClaimRef("local-volume-provisioner.internal", "publishing")


def follow(record: Record, pv: PersistentVolume) -> Record:
    """The record after seeing that PV stand for its disk."""
    wipe = (
        record.wipe if record.wipe and (record.wipe.pv_uid, record.wipe.claim_uid) == (pv.uid, pv.claim_uid) else None
    )
    new = replace(record, path=pv.path, pv_name=pv.name, pv_uid=pv.uid, condemned=False, wipe=wipe)
    if pv.claim_uid and not (wipe and wipe.result):
        only_reserved = pv.claim_uid == pv.annotations.get(names.HELD_FOR) and pv.phase != "Bound"
        new = replace(new, state="used", claim=pv.claim, bound=record.bound or not only_reserved, wiped="")
    elif pv.claim is None:  # if it was used, an operator has handed it on
        new = replace(new, state="offered", claim=None)
    elif pv.claim != GATE and record.state == "cleared":
        new = replace(new, state="offered")
    return replace(new, version=pv.version) if new != record or pv.version < record.version else record


def before_wipe(record: Record, pv_uid: str, claim_uid: str) -> Record:
    """Half a wipe can make a device look blank, so from here on only a finished one counts."""
    return replace(record, wipe=WipeRecord(pv_uid, claim_uid), bound=True)


def after_wipe(record: Record, pv_uid: str, claim_uid: str, result: str) -> Record:
    """A finished wipe counts only if the record still asks for that very one."""
    if record.wipe != WipeRecord(pv_uid, claim_uid):
        return record
    return replace(record, wipe=WipeRecord(pv_uid, claim_uid, result), bound=False, wiped=result)


def concerns(record: Record, pv: PersistentVolume) -> bool:
    """The record is about this PV, or about one of its name that we were making."""
    if pv.version < record.version:
        return False  # a stale view, or etcd was restored
    return record.pv_uid == pv.uid or (not record.pv_uid and record.pv_name == pv.name and record.state != "used")


def learn(world: World, ours: Collection[PersistentVolume], deleted: Collection[PersistentVolume]) -> dict[str, Record]:
    """Every record, brought up to date. A PV that its disk's record knows nothing of is left to `decide`."""
    records = dict(world.history.disks)
    places = {(entry.host_path, entry.disk.identity) for entry in world.entries if entry.disk}
    present = {identity for _, identity in places}
    for pv in deleted:
        identity = world.identity_of(pv)
        record = records.get(identity)
        if concerns(record, pv) if record else identity and pv.claim_uid:
            record = follow(record or Record("offered"), pv)
            records[identity] = _after_deletion(record, pv, (pv.path, identity) in places)
    for pv in ours:
        if identity := world.identity_of(pv):
            record = records.get(identity)
            if record is None and (pv.path, identity) not in places:
                records[identity] = follow(Record("offered"), pv)
            elif record and concerns(record, pv):
                records[identity] = follow(record, pv)
    existing = {pv.uid for pv in ours}
    for identity, record in list(records.items()):
        if record.condemned and record.wipe and record.wipe.result:
            records[identity] = record = _cleared(record)
        if record.state == "cleared" and identity not in present and record.pv_uid not in existing:
            if record.bound:  # it was handed on with its data, and nobody took it
                records[identity] = replace(record, state="used")
            else:
                del records[identity]  # anything may happen to it while it is away, so it comes back as new
    return records


def _after_deletion(record: Record, pv: PersistentVolume, in_place: bool) -> Record:
    record = replace(record, version=pv.version)
    if pv.finalizers and not pv.deleting:
        return record  # it only lost its label, which a watch reports as a deletion; anything may have followed
    if record.state != "used" or (record.wipe and record.wipe.result):
        # One that was set aside for a single claim must not be offered to all with its data.
        return _cleared(record) if pv.claim in (None, GATE) or record.wipe else record
    return replace(record, condemned=bool(pv.claim_uid) and pv.policy == "Delete" and in_place)


def _cleared(record: Record) -> Record:
    return replace(record, state="cleared", pv_uid="", claim=None, condemned=False, wipe=None)
