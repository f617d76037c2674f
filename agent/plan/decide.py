"""The decision table of docs/safety.md. `decide` picks the row."""

import uuid
from dataclasses import replace

from agent.host.disk import BLOCK, Disk, Entry, Skip
from agent.plan import manifest
from agent.plan.actions import Action, Ask, Hold, Idle, Keep, Open, Publish, Step, Wipe, Withdraw
from agent.plan.learn import GATE, before_wipe, concerns, follow, learn
from agent.plan.naming import upstream_name
from agent.plan.records import Record
from agent.plan.slots import Slot, Unknown, Unreadable, ownership, survey
from agent.plan.wording import absence, finalizer_status, health, whose_data
from agent.plan.world import PROVISIONER, World
from common.contract import names
from common.contract.volume import ClaimRef, PersistentVolume

Decision = tuple[Action, Record | None]


def plan(world: World) -> tuple[dict[str, Record], list[Step]]:
    """The ledger's next records, and a step for each volume."""
    ours = ownership(world, world.volumes)
    records = learn(world, ours, ownership(world, world.deleted))
    steps = []
    for slot in survey(world, ours, records):
        try:
            action, record = decide(slot)
        except Unknown as unknown:
            action, record = Ask(unknown.question), None
        except Unreadable as unreadable:
            status = f"Waiting: {slot.path} cannot be read: {unreadable.skip.detail}; check the disk"
            action, record = Keep(status) if slot.pv and slot.ours else unreadable.skip, None
        if record and slot.disk:
            records[slot.disk.identity] = record
        steps.append(Step(slot, action, record, health(slot, action)))
    return records, steps


def decide(slot: Slot) -> Decision:
    pv, entry = slot.pv, slot.entry
    if entry and entry.pending:
        return Idle(), None
    if pv is None:
        assert entry
        return _unpublished(slot, entry)
    if not slot.ours:
        return _foreign(slot, pv)
    if slot.stale:
        return Idle(), None
    if slot.same and not (slot.overlaps or slot.misplaced) and (first := _take_over(slot, pv)):
        return first
    if not slot.world.node.labelled(pv):
        return Keep(), None
    if pv.claim in (None, GATE):
        return _available(slot, pv)
    if pv.released:
        return _released(slot, pv)
    return _bound(slot, pv)


def _take_over(slot: Slot, pv: PersistentVolume) -> Decision | None:
    """Ties the PV, the disk and the record together, unless the PV contradicts what the ledger knows."""
    assert slot.disk
    record = slot.record
    if record and concerns(record, pv):
        return None if pv.annotations.get(names.DISK) == slot.disk.identity else (Keep(identify=True), None)
    exposes = not pv.claim_uid or (pv.released and pv.policy == "Delete")
    if record and exposes and (record.state == "used" or record.pv_uid):
        same_claim = record.claim is not None and record.claim.uid == pv.claim_uid
        if not same_claim and not slot.surely_blank:
            reason = f"this PV is not the one under which {slot.path} got {whose_data(record)}"
            return Hold(_placeholder(slot, record.claim), reason), None
    return Keep(identify=True), follow(record or Record("cleared"), pv)


def _unpublished(slot: Slot, entry: Entry) -> Decision:
    if skip := obstacle(slot, entry) or _missing_class(slot, entry):
        return skip, None
    if leaving := next((twin for twin in slot.twins if twin.claim in (None, GATE)), None):
        return Skip("moved", f"its disk is still on offer as {leaving.name}"), None
    if waiting := _await_other_node(slot):
        return waiting
    record, world = slot.record, slot.world
    if record is None and slot.blank:
        name = upstream_name(entry.name, world.node.name, entry.storage_class)  # if it is taken, the next plan asks
        return Publish(name, GATE if slot.settings.shared else None), Record("offered", slot.path, name)

    name, claim_volume = slot.vacancy.name, slot.vacancy.claim_volume
    new = replace(record or Record("offered"), path=slot.path, pv_name=name, pv_uid="", condemned=False, wipe=None)

    def hold(reason: str) -> Decision:
        # Kubernetes strips the UID from a claimRef whose claim lives and is bound elsewhere.
        claim = new.claim if new.claim and claim_volume in (None, name) else _placeholder(slot, new.claim)
        return Publish(name, claim, reason), replace(new, state="used", claim=claim)

    if user := _bound_twin(slot):
        return hold(f"{slot.path} is the disk of {user.name}, which {user.claim} still uses")
    if claim_volume is not None:
        return hold(f"its PV was deleted while the claim {new.claim} still existed")
    if record and record.condemned and record.claim and record.path == slot.path:
        return _condemned(slot, record, record.claim, new)
    if slot.blank and slot.unwritten:
        return Publish(name, GATE if slot.settings.shared else None), replace(new, state="offered", claim=None)
    if record and record.state == "cleared" and not slot.settings.shared:
        return Publish(name, GATE), new
    if record:
        moved = f"{slot.path} was {record.path}, and has" if record.path not in ("", slot.path) else ""
        return hold(f"{moved or f'its PV was deleted while {slot.path} had'} {whose_data(record)}")
    if why := doubt(slot):
        return hold(f"{slot.path} has data that the agent knows nothing of, and {why}")
    return Publish(name, GATE), None


def _condemned(slot: Slot, record: Record, claim: ClaimRef, without_pv: Record) -> Decision:
    assert slot.disk
    by_job = slot.world.config.use_job_for_cleaning and slot.disk.kind == BLOCK
    if by_job or slot.settings.shared or slot.disk.identity in slot.world.failed_wipes:
        # A Job, other nodes and an operator who has to step in all need a PV to look at.
        return Publish(without_pv.pv_name, claim), without_pv
    return Wipe(), before_wipe(record, record.pv_uid, claim.uid)


def _available(slot: Slot, pv: PersistentVolume) -> Decision:
    entry = slot.entry
    if pv.deleting:
        return Keep(finalizer_status(pv)), None
    if entry is None or slot.misplaced:
        return Withdraw(absence(slot, pv)), None
    if skip := obstacle(slot, entry):
        return Withdraw(f"{slot.path}: {skip.detail}"), None
    if not slot.same:
        return Withdraw(f"{slot.path} is now a different disk"), None
    if user := _bound_twin(slot):
        return Withdraw(f"{slot.path} is the disk of {user.name}, which is in use"), None
    if not _missing_class(slot, entry) and (outdated := manifest.outdated(slot, pv)):
        return Withdraw(f"its {outdated} no longer matches the config, so it is replaced", routine=True), None
    if pv.claim != GATE:
        return Keep(), None
    # Two nodes may have published a shared disk at once. Each sees the other's PV, and the lower name wins.
    if rivals := slot.rivals.volumes:
        if all(rival.claim == GATE and rival.name > pv.name for rival in rivals):
            return Keep(), None
        return Withdraw(f"another node published this shared disk as {rivals[0].name}", routine=True), None
    assert slot.record
    unknown_data = slot.record.state == "cleared" and not (slot.record.wiped or slot.record.bound)
    return Open(unknown_data), replace(slot.record, state="offered")


def _bound(slot: Slot, pv: PersistentVolume) -> Decision:
    """Or set aside for a claim that has not taken it yet, and can still be kept from the wrong disk."""
    if slot.entry and slot.disk and not (slot.same or slot.overlaps or slot.misplaced or slot.entry.fault):
        already_refused = pv.annotations.get(names.HEALTH) == health(slot, Keep())
        if not already_refused and not _bound_twin(slot) and slot.blank:
            return Keep(identify=True), follow(slot.record or Record("offered"), pv)
        if pv.claim_uid:
            return Keep(), _within_reach(slot, pv)
    if not pv.claim_uid and not pv.deleting and slot.disk and (slot.overlaps or not slot.same):
        what = f"overlaps the volume at {slot.overlaps}" if slot.overlaps else "is now a different disk"
        return Hold(
            _placeholder(slot, pv.claim), f"it was set aside for {pv.claim}, but {slot.path} {what}", False
        ), None
    return Keep("" if pv.phase == "Bound" else finalizer_status(pv)), None


def _within_reach(slot: Slot, pv: PersistentVolume) -> Record:
    """The claim's next pod gets the disk that is at the path now, so no other PV or wipe speaks for its contents."""
    record = slot.record or Record("used", slot.path)
    return replace(
        record,
        state="used",
        pv_uid="",
        claim=record.claim or pv.claim,
        bound=True,
        condemned=False,
        wipe=None,
        wiped="",
    )


def _released(slot: Slot, pv: PersistentVolume) -> Decision:
    entry, disk, record = slot.entry, slot.disk, slot.record
    if entry is None or disk is None or slot.misplaced:
        way_out = f"restore it, or give the volume up with kubectl delete pv {pv.name}"
        return Keep(f"Waiting: {absence(slot, pv)}; {way_out}"), None
    if entry.fault:
        return Keep(f"Waiting: {slot.path} is unhealthy; mend it, or run kubectl delete pv {pv.name}"), None
    if not slot.same:
        return _released_and_different(slot, pv, disk)
    if other := slot.overlaps or ((user := _bound_twin(slot)) and user.path):
        way_out = f"remove one of the two from the folder, or run kubectl delete pv {pv.name}"
        return Keep(f"Waiting: {slot.path} overlaps the volume at {other}; {way_out}"), None
    if pv.policy != "Delete":
        if pv.held and disk.kind != BLOCK and not pv.deleting and slot.blank:
            return Withdraw(f"{slot.path} was emptied, so it is offered again", routine=True), None
        return Keep(finalizer_status(pv)), None
    assert record
    if record.wipe and record.wipe.result:
        return Keep(finalizer_status(pv)) if pv.deleting else Withdraw("it is wiped", routine=True), None
    retained = (twin for twin in slot.twins if twin.released and twin.policy != "Delete" and not twin.held)
    if keeper := next((twin for twin in retained if twin.claim_uid != pv.claim_uid), None):
        way_out = f"to give that up, run kubectl delete pv {keeper.name}"
        return Keep(f"Waiting: {keeper.name} retains data of {keeper.claim} on the same disk; {way_out}"), None
    if rivals := slot.rivals.volumes:
        way_out = f"once that is unused, run kubectl delete pv {rivals[0].name}"
        return Keep(f"Waiting: {rivals[0].name} stands for the same shared disk; {way_out}"), None
    return Wipe(), before_wipe(record, pv.uid, pv.claim_uid)


def _released_and_different(slot: Slot, pv: PersistentVolume, disk: Disk) -> Decision:
    assert pv.claim
    reason = f"{slot.path} is no longer the disk that {pv.claim} released, but {disk.identity}"
    keep = Keep(finalizer_status(pv))
    if slot.overlaps or _bound_twin(slot):
        return Hold(pv.claim, reason, identify=False) if pv.policy == "Delete" else keep, None
    if pv.deleting and pv.policy != "Delete":
        return keep, None
    if slot.blank:
        return keep if pv.deleting else Withdraw(f"{slot.path} is now a different, blank disk"), None
    return Hold(pv.claim, f"{reason}, which has {whose_data(slot.record)}"), None


def _foreign(slot: Slot, pv: PersistentVolume) -> Decision:
    skip = Skip("foreign-pv", f"{pv.name} has this path, and is not this agent's; delete that PV to hand it over")
    if slot.overlaps or not slot.disk:
        return skip, None
    bound = bool(pv.claim_uid or (slot.record and slot.record.bound))
    return skip, Record("used", slot.path, pv.name, claim=pv.claim if pv.claim_uid else None, bound=bound)


def _await_other_node(slot: Slot) -> Decision | None:
    """A shared disk stays with the node that published it, through the gap between its PVs too."""
    rivals, record = slot.rivals, slot.record
    if rivals.volumes:
        claim = next((rival.claim for rival in rivals.volumes if rival.claim_uid), None)
        seen = Record("used", claim=claim, bound=True) if claim else Record("offered")
        return Skip("shared", f"another node has published this disk as {rivals.volumes[0].name}"), seen
    if rivals.recent and record and not record.pv_name:
        return Skip("shared", "another node had this disk a moment ago"), None
    return None


def obstacle(slot: Slot, entry: Entry) -> Skip | None:
    if entry.skip:
        return entry.skip
    if entry.fault:
        return Skip("unhealthy", entry.fault)
    if slot.overlaps == slot.path:
        return Skip("overlap", "it already belongs to another class or PV; give each class its own namePattern")
    if slot.overlaps:
        return Skip("overlap", f"it overlaps the volume at {slot.overlaps}; remove one of the two")
    return None


def _missing_class(slot: Slot, entry: Entry) -> Skip | None:
    if entry.storage_class not in slot.world.classes:
        return Skip("no-storage-class", f'there is no StorageClass "{entry.storage_class}"; create it')
    if names.HOSTNAME not in slot.world.node.labels:
        return Skip("no-hostname", f"the Node has no {names.HOSTNAME} label to pin a PV to; add it")
    return None


def doubt(slot: Slot) -> str:
    """Why data on a disk that was never recorded is not simply offered."""
    settings, world = slot.settings, slot.world
    if settings.unknown_data == "Hold" or settings.shared:
        return "its class is shared between nodes" if settings.shared else "its class has unknownData: Hold"
    if world.lost_ledger:
        return f"its ledger was unreadable (set aside as {world.lost_ledger})"
    if not settings.verify_disk_identity and any(r.path == slot.path for r in world.history.disks.values()):
        return "that path was a volume before"
    return ""


def _bound_twin(slot: Slot) -> PersistentVolume | None:
    return next((twin for twin in slot.twins if twin.claim not in (None, GATE) and not twin.released), None)


def _placeholder(slot: Slot, last: ClaimRef | None) -> ClaimRef:
    """A claimRef with a UID that no claim has, and that differs each time a volume is held."""
    seen = (slot.pv.version if slot.pv else 0, slot.record.version if slot.record else 0)
    uid = str(uuid.UUID(names.digest(slot.world.node.name, slot.path, str(seen))))
    return replace(last or ClaimRef(PROVISIONER, "held"), uid=uid)
