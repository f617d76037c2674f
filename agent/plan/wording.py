"""What a decision says about a volume, on its PV."""

from agent.plan.actions import Action, Hold, Keep
from agent.plan.records import Record
from agent.plan.slots import Slot
from agent.plan.world import PROVISIONER
from common.contract import names
from common.contract.volume import PersistentVolume


def whose_data(record: Record | None) -> str:
    known = record and record.claim and record.claim.namespace != PROVISIONER
    return f"data of {record.claim}" if record and known else "data"


def absence(slot: Slot, pv: PersistentVolume) -> str:
    settings = slot.world.config.classes.get(pv.storage_class)
    if settings is None and slot.entry is None:
        return f'its class "{pv.storage_class}" is no longer in the config'
    if settings and slot.misplaced:
        return f"{slot.path} is outside {settings.host_dir}, the folder of its class"
    if slot.entry and slot.entry.skip:
        return f"{slot.path}: {slot.entry.skip.detail.partition(';')[0]}"
    return f"{slot.path} is not there"


def finalizer_status(pv: PersistentVolume) -> str:
    others = [finalizer for finalizer in pv.finalizers if finalizer != "kubernetes.io/pv-protection"]
    way_out = f"have its owner remove it, or run kubectl edit pv {pv.name}"
    return f"Waiting: the finalizer {others[0]} keeps this deleted PV; {way_out}" if others and pv.deleting else ""


def health(slot: Slot, action: Action) -> str:
    pv, entry = slot.pv, slot.entry
    if pv is None or not slot.ours or slot.misplaced or (isinstance(action, Hold) and action.identify):
        return ""
    if entry and entry.fault:
        return entry.fault
    if slot.disk is None:
        return f"Missing: {absence(slot, pv)}" if entry or pv.storage_class in slot.world.config.classes else ""
    if not slot.same:
        word = "Replaced" if isinstance(action, Keep) and action.identify else "Different"
        return f"{word}: {slot.path} was {slot.world.identity_of(pv)}, and is now {slot.disk.identity}"
    if slot.overlaps:
        return f"Overlapping: {slot.path} shares its disk with the volume at {slot.overlaps}"
    before = pv.annotations.get(names.HEALTH, "")
    return before if before.startswith("Replaced") and pv.phase == "Bound" else ""  # its tenant's data is still gone
