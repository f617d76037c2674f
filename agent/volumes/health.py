"""A PV's `health` and `recoverable` annotations: what is wrong with its volume, and whether the data may survive.

The cleanup controller and `kubectl localpv replace` give up a PVC on the strength of these two annotations. So a volume
counts as dead only if the agent has seen that its data cannot be read.
"""

import posixpath

from agent.model.marks import agree
from agent.model.volume import BLOCK, SkipReason
from agent.volumes import eligibility
from agent.volumes.actions import Step
from agent.volumes.eligibility import where_its_data_may_be
from agent.volumes.facts import Snapshot, VolumeFacts
from common.contract import names
from common.contract.conditions import Condition, Health
from common.contract.volume import PersistentVolume


def health(step: Step) -> Condition:
    """The PV's `health` annotation."""
    facts, pv, entry = step.facts, step.facts.pv, step.facts.entry
    if pv is None or not facts.ours or facts.misplaced:
        return Condition()
    if entry and entry.fault:
        return entry.fault
    if facts.volume is None:
        return _without_volume(facts, pv)
    if not facts.same_volume and (own := step.wanted.identity) != facts.volume.identity:
        return Condition(Health.DIFFERENT, f"{facts.path} was {own}, and is now {facts.volume.identity}{_hint(facts)}")
    if problem := eligibility.key_problem(facts):
        return Condition(Health.MISSING, f"{facts.path} is encrypted, and {problem}")
    if facts.overlaps:
        return Condition(Health.OVERLAPPING, f"{facts.path} shares its disk with the volume at {facts.overlaps}")
    if step.wanted.replaced and pv.phase == "Bound":  # reported for as long as the PVC is bound
        return Condition(Health.REPLACED, step.wanted.replaced)
    return (entry and entry.drive_warning) or Condition()


def why_recoverable(step: Step, problem: Condition) -> str:
    """The PV's `recoverable` annotation. It is empty for a dead volume, and for a code that never means dead."""
    facts, pv = step.facts, step.facts.pv
    assert pv
    match problem.code:
        case Health.FAILING if not (facts.entry and facts.entry.unreadable):
            return "its drive can still be read"
        case Health.MISSING:
            return _why_it_may_come_back(facts, pv)
        case Health.REPLACED:
            return _why_replaced_is_recoverable(step)
    return ""


def absence(facts: VolumeFacts) -> str:
    """Why no volume is at the PV's path."""
    if facts.pv and eligibility.class_removed(facts):
        return f'its class "{facts.pv.storage_class}" is no longer in the config'
    if facts.pv and facts.misplaced:
        folder = " and ".join(each.host_dir for each in facts.snapshot.config.classes[facts.pv.storage_class].sources)
        return f"{facts.path} is outside {folder}, where its class looks for disks"
    if facts.entry and facts.entry.skip:
        stranded = ", with files that a pod may have written there" if facts.entry.stranded_files else ""
        return f"{facts.path}: {facts.entry.skip.problem}{stranded}"
    if problem := facts.snapshot.unreadable_folders.get(posixpath.dirname(facts.path)):
        return f"the agent cannot look at {facts.path} ({problem}); check the class's mountDir"
    if facts.pv and eligibility.is_gone_from_its_pool(facts.pv, facts.snapshot):
        return f"the volume at {facts.path} was removed, or its drive came back blank"
    return f"{facts.path} is not there"


def is_blank_after_reboot(facts: VolumeFacts, pv: PersistentVolume) -> bool:
    had_data_in = pv.annotations.get(names.DATA_SEEN)
    return bool(facts.entry and facts.entry.looks_blank) and had_data_in not in (None, facts.snapshot.boot_id)


def _without_volume(facts: VolumeFacts, pv: PersistentVolume) -> Condition:
    skip = facts.entry.skip if facts.entry else None
    if not facts.entry and pv.storage_class not in facts.snapshot.config.classes:
        return Condition()
    no_access = skip is not None and skip.reason is SkipReason.NO_ACCESS
    if no_access or (not facts.entry and posixpath.dirname(facts.path) in facts.snapshot.unreadable_folders):
        return Condition(Health.UNKNOWN, absence(facts))
    return Condition(Health.MISSING, absence(facts) + _hint(facts))


def _why_it_may_come_back(facts: VolumeFacts, pv: PersistentVolume) -> str:
    snapshot, identity = facts.snapshot, facts.snapshot.identity_of(pv)
    if eligibility.key_problem(facts):
        return "it only lacks its key or its LUKS header"
    if eligibility.awaits_its_pools_list(pv, snapshot):
        return "the volumes of its pool have not been listed yet"
    if eligibility.is_gone_from_its_pool(pv, snapshot):
        return ""
    if place := where_its_data_may_be(facts):
        return f"{place} has data, and may be its disk with a new ID"
    lost_its_drive = facts.entry and facts.entry.skip and facts.entry.skip.reason is SkipReason.NO_MEDIUM
    if lost_its_drive and not _drives_under(snapshot, identity):
        return ""
    if identity.startswith("tmpfs:") and not facts.entry:
        return "its mount point is not in the folder"
    return _where_it_still_is(snapshot, identity)


def _why_replaced_is_recoverable(step: Step) -> str:
    facts, snapshot = step.facts, step.facts.snapshot
    record = step.record or facts.record
    if not (record and record.is_unwritten_replacement and facts.volume):
        return "it has been written to since, or may have been"
    original = step.wanted.original
    if not original or _was_overwritten(original, facts):
        return ""
    why = _where_it_still_is(snapshot, original)
    return why and f"it was {original}, and {why}"


def _was_overwritten(original: str, facts: VolumeFacts) -> bool:
    """Whether the volume at the path was created on the same device or drives as the original, destroying it."""
    snapshot, volume = facts.snapshot, facts.volume
    assert volume
    if eligibility.is_a_slice(facts):
        same_drives = _drives_under(snapshot, original) & _drives_under(snapshot, volume.identity)
        return bool(same_drives) and not _is_in_a_group(snapshot, original)
    record = snapshot.history.volumes.get(original)
    if not (record and record.lies_on and volume.lies_on and volume.kind != BLOCK):
        return False
    return agree(record.lies_on[0], volume.lies_on[0]) and not original.startswith(f"{volume.filesystem}:")


def _drives_under(snapshot: Snapshot, identity: str) -> set[str]:
    return {name for name, drive in snapshot.history.drives.items() if drive.node and identity in drive.volumes}


def _where_it_still_is(snapshot: Snapshot, identity: str) -> str:
    """Why the volume may still be readable, or nothing. A RAID array may survive a lost drive, but a pool cannot."""
    for entry in snapshot.entries:
        if entry.volume and entry.volume.identity == identity and not entry.fault:
            return f"its disk is now at {entry.host_path}"
    if not (drives := _drives_under(snapshot, identity)):
        return "" if identity.startswith("tmpfs:") else "the agent does not know which drive it is on"
    attached = drives & snapshot.attached_drives
    if not attached or (attached != drives and _is_in_a_group(snapshot, identity)):
        return ""
    return f"its drive {min(attached)} is still attached"


def _is_in_a_group(snapshot: Snapshot, identity: str) -> bool:
    return any(group.has(identity) for group in snapshot.history.groups.values())


def _hint(facts: VolumeFacts) -> str:
    return f"; its data may be at {place}" if (place := where_its_data_may_be(facts)) else ""
