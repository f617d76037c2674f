"""A used volume can come back with all its marks changed, as when a virtual machine moves, and then seems new."""

from agent.model.lifecycle import Origin, Record
from agent.model.marks import as_mark, resemble
from agent.model.volume import Volume, capacity
from agent.plan.facts import VolumeFacts


def missing_lookalikes(facts: VolumeFacts) -> list[Record]:
    """The used volumes that are missing, and that the unknown one at this path may be."""
    if not facts.volume or (facts.record and (facts.record.has_data or facts.record.origin is not Origin.UNKNOWN)):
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
            and record.has_data
            and not record.claims
            and _may_be(identity, missing, entry.volume)
        ):
            return entry.host_path
    return next((node for node, size in snapshot.unselected.items() if capacity(size) == capacity(missing.size)), "")


def _may_be(identity: str, record: Record, volume: Volume) -> bool:
    """A record that was made from a PV alone has that PV's capacity for its size."""
    return capacity(record.size) == capacity(volume.size) or resemble(
        record.marks or (as_mark(identity),), volume.marks
    )
