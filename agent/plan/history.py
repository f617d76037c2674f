"""Brings the ledger's records up to date with every state of the node's PVs that was seen since the last pass."""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from agent.model.lifecycle import Clean, Offered, Origin, Record, Used, Wiped
from agent.plan import records
from agent.plan.evidence import is_tracked
from agent.plan.facts import Snapshot
from agent.plan.pairing import lies_in, ownership
from common.contract import names
from common.contract.volume import PersistentVolume


def catch_up(
    snapshot: Snapshot, has_followed: Callable[[Record | None, PersistentVolume], bool] = lambda *_: False
) -> dict[str, Record]:
    """Every record, by identity. A PV that disagrees with its volume's record changes nothing here."""
    known = dict(snapshot.history.volumes)
    is_ours = ownership(snapshot)
    places = {(entry.host_path, entry.volume.identity) for entry in snapshot.entries if entry.volume}

    for pv, deleted in snapshot.pv_changes:
        if is_ours(pv) and (identity := snapshot.identity_of(pv)):
            record = known.get(identity)
            if is_tracked(record, pv) if record else deleted and pv.claim_uid:
                record = records.follow(record, pv)
                known[identity] = records.pv_deleted(record, pv, (pv.path, identity) in places) if deleted else record

    for pv in snapshot.pvs:
        record = known.get(identity := snapshot.identity_of(pv))
        if not identity or has_followed(record, pv) or not is_ours(pv):
            continue
        # With no record, a PV whose volume is elsewhere is all that tells who used that volume.
        if is_tracked(record, pv) if record else (pv.path, identity) not in places:
            known[identity] = records.follow(record, pv)
        # An old manifest can make the PV stand for the volume that was replaced, so a Retain has to reach that too.
        replaced = known.get(original := pv.annotations.get(names.REPLACED_DISK, ""))
        if replaced and pv.policy == "Retain" and replaced.claim == pv.claim and is_tracked(replaced, pv):
            known[original] = records.follow(replaced, pv)

    _doubt_what_was_away(snapshot, known, places)
    _free_unwritten_replacements(snapshot, known, places)
    _forget_what_a_wipe_covered(snapshot, known)
    _forget_absent(snapshot, known)
    return known


def _doubt_what_was_away(snapshot: Snapshot, known: dict[str, Record], places: set[tuple[str, str]]) -> None:
    """Another node may have given it to a claim meanwhile, so its next wipe asks for other PVs again."""
    slow_paths = {entry.host_path for entry in snapshot.entries if entry.pending}
    rebooted = snapshot.boot_id != snapshot.history.boot_id
    for identity, record in known.items():
        if record.origin is Origin.WIPED and (rebooted or (record.path, identity) not in places):
            unsure = record.path in slow_paths or posixpath.dirname(record.path) in snapshot.unlisted_folders
            known[identity] = record if unsure and not rebooted else replace(record, origin=Origin.BLANK)


def _free_unwritten_replacements(snapshot: Snapshot, known: dict[str, Record], places: set[tuple[str, str]]) -> None:
    """One whose PV has gone on to another volume has nothing of that claim's. It is checked before its next offer."""
    if not (unwritten := {identity: record for identity, record in known.items() if record.is_unwritten_replacement}):
        return
    in_place = {pv.uid: named for pv in snapshot.pvs if (pv.path, named := snapshot.identity_of(pv)) in places}
    for identity, record in unwritten.items():
        if in_place.get(record.pv_uid, identity) != identity:
            free = replace(record.become(Clean()), claims=(), pv_name="", pv_uid="", stamp="", emptied=False)
            known[identity] = replace(free, origin=Origin.UNKNOWN)


def _forget_what_a_wipe_covered(snapshot: Snapshot, known: dict[str, Record]) -> None:
    """Wiping a device also ends the filesystem on it, whose record would keep the drive from being retired."""
    volumes = (entry.volume for entry in snapshot.entries if entry.volume)
    wiped = [each for each in volumes if (record := known.get(each.identity)) and isinstance(record.state, Wiped)]
    with_pvs = {snapshot.identity_of(pv) for pv in snapshot.pvs} if wiped else set()
    for identity, record in list(known.items()) if wiped else ():
        if record.has_data and identity not in with_pvs and any(lies_in(record, volume) for volume in wiped):
            del known[identity]


def _forget_absent(snapshot: Snapshot, known: dict[str, Record]) -> None:
    """Anything may happen to a volume while it is away, so a clean one is checked again when it comes back."""
    present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
    slow_paths = {entry.host_path for entry in snapshot.entries if entry.pending}
    existing_pvs = {pv.uid for pv in snapshot.pvs}
    for identity, record in list(known.items()):
        if not isinstance(record.state, Clean) or identity in present or record.pv_uid in existing_pvs:
            continue
        if record.path in slow_paths or posixpath.dirname(record.path) in snapshot.unlisted_folders:
            continue
        if record.claims or record.origin is Origin.HANDED_ON:  # it was handed on with its data, and nobody took it
            known[identity] = record.become(Used())
        elif record.sample and record.sample.counter:  # only its sample tells a cleaner's leavings from new data
            known[identity] = record if record.origin is Origin.UNKNOWN else replace(record, origin=Origin.UNKNOWN)
        elif record.retain:
            known[identity] = record.become(Offered(retain=True))
        else:
            del known[identity]
