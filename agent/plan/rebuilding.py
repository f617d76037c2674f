"""Which free volumes are kept off the market because their class's `prepare` has changed."""

from agent.model.lifecycle import Clean, Offered, Origin, Record
from agent.model.reasons import SkipReason
from agent.plan.facts import VolumeFacts
from common.contract.volume import PersistentVolume


def is_free(record: Record | None, pv: PersistentVolume | None) -> bool:
    """Whether no claim has the volume, and none can have left anything on it."""
    if pv and not pv.unclaimed:
        return False
    if record and record.origin is Origin.HANDED_ON:
        return False
    return record is None or (isinstance(record.state, (Clean, Offered) if pv else Clean) and not record.claims)


def withheld(facts: VolumeFacts) -> SkipReason | None:
    """A volume with the old layout serves on until all that share its drives are free, unless it lacks encryption."""
    prepared = facts.entry.prepared if facts.entry else None
    if not prepared or not (prepared.too_weak or prepared.rebuilt_with) or not is_free(facts.record, facts.pv):
        return None
    snapshot = facts.snapshot
    pvs = {pv.path: pv for pv in snapshot.pvs}
    others = (
        entry for entry in snapshot.entries if entry.host_path in prepared.rebuilt_with and entry is not facts.entry
    )
    if prepared.rebuilt_with and all(
        entry.volume and is_free(snapshot.history.volumes.get(entry.volume.identity), pvs.get(entry.host_path))
        for entry in others
    ):
        return SkipReason.REBUILDING
    return SkipReason.NOT_ENCRYPTED if prepared.too_weak else None
