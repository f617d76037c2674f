"""Brings the ledger's records up to date with every state of the node's PVs that was seen since the last pass."""

import posixpath
from collections.abc import Callable

from agent.model.lifecycle import Clean, Offered, Record, Used
from agent.plan import records
from agent.plan.evidence import is_tracked
from agent.plan.facts import Snapshot
from agent.plan.pairing import ownership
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

    _forget_absent(snapshot, known)
    return known


def _forget_absent(snapshot: Snapshot, known: dict[str, Record]) -> None:
    """Anything may happen to a volume while it is away, so a clean one does not come back as clean."""
    present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
    slow_paths = {entry.host_path for entry in snapshot.entries if entry.pending}
    existing_pvs = {pv.uid for pv in snapshot.pvs}
    for identity, record in list(known.items()):
        if not isinstance(record.state, Clean) or identity in present or record.pv_uid in existing_pvs:
            continue
        if record.path in slow_paths or posixpath.dirname(record.path) in snapshot.unlisted_folders:
            continue
        if record.claims:  # it was handed on with its data, and nobody took it
            known[identity] = record.become(Used())
        elif record.retain:
            known[identity] = record.become(Offered(retain=True))
        else:
            del known[identity]
