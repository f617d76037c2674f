"""How one volume's record changes with each thing that can happen to it."""

from dataclasses import replace

from agent.ledger.history import History
from agent.model.marks import merged
from agent.model.volume import BLOCK, Sample
from agent.model.wipe import WipeRequest
from agent.volumes.facts import VolumeFacts
from agent.volumes.pairing import lies_in
from agent.volumes.record import Clean, Contents, Offered, Origin, Record, Used, Window, Wiped, WipeDue, Wiping
from agent.volumes.spec import operator_retained
from common.contract.stamp import claim_in, stamp_on
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume


def follow(record: Record | None, pv: PersistentVolume, held: bool = False) -> Record:
    """The record after believing that this PV, in this state, stands for its volume."""
    before = record or Record(state=Clean())
    after = _claimed(before, pv, pv.claim, held) if pv.claim and pv.claim_uid else _not_claimed(before, pv)
    if before.is_used and not pv.claim_uid:
        after = after.handed_on()
    after = replace(after, path=pv.path, pv_name=pv.name, pv_uid=pv.uid, size=after.size or pv.capacity)
    return before if after == before else after


def follow_over_blank(record: Record, pv: PersistentVolume) -> Record:
    """As `follow`, for a PV from the past whose volume is empty. Under a restored PVC it counts as a replacement."""
    after = follow(record, pv)
    if pv.claim_uid:
        return replace(after, sample=(record.sample or Sample()) if is_restored_claim(pv) else None)
    return after.found_blank() if record.holds is not Contents.NOTHING else after


def is_restored_claim(pv: PersistentVolume) -> bool:
    """For a PV from the past: whether it was restored already Bound, as opposed to a PVC binding it since."""
    return pv.phase == "Bound" and not pv.held and claim_in(stamp_on(pv)) == pv.claim_uid


def _claimed(record: Record, pv: PersistentVolume, claim: ClaimRef, held: bool) -> Record:
    if record.claim == claim and record.pv_uid == pv.uid and pv.phase != "Bound":
        if isinstance(record.state, Wiped):
            return record
        if isinstance(record.state, Wiping) and pv.policy == "Delete":
            return record.become(Wiping(claim=claim))
    if record.claim != claim:  # a volume is an unwritten replacement for one claim only
        record = replace(record, sample=None)
    record = record.become(Used(claim=claim, retained=pv.policy == "Retain"))
    if record.window and pv.phase == "Bound":  # a restore has brought the claim back
        record = replace(record, window=None)
    return record if (held or pv.held) and pv.phase != "Bound" else record.with_claim(claim)


def _not_claimed(record: Record, pv: PersistentVolume) -> Record:
    if pv.claim == NOT_OFFERED and isinstance(record.state, Clean):
        return record
    if not pv.unclaimed and record.is_used:  # an operator has handed it on, but to one claim only
        return record.become(Used(claim=record.claim, retained=pv.policy == "Retain"))
    return record.become(Offered(last_wipe=record.last_wipe, retain=operator_retained(pv)))


def pv_deleted(record: Record, pv: PersistentVolume, in_place: bool) -> Record:
    """`pv` is the PV's last state, which the record has followed. `in_place` tells that the volume is at its path."""
    if pv.finalizers and not pv.deleting:
        return record  # it only lost its label, which a watch reports as a deletion, and anything may have followed
    if not record.is_used:
        if record.origin is Origin.UNKNOWN and claim_in(stamp_on(pv)) and isinstance(record.state, Offered):
            return record  # a claim had it under this PV, which was adopted and has gone before the volume was checked
        # A volume that was set aside for a single claim must not be offered to all with its data.
        return cleaned(record) if pv.unclaimed or isinstance(record.state, Wiped) else record
    if not (pv.claim and pv.claim_uid and pv.policy == "Delete" and in_place):
        return record
    begun = isinstance(record.state, Wiping)
    return record.become(Wiping(claim=pv.claim, pv_deleted=True) if begun else WipeDue(claim=pv.claim))


def cleaned(record: Record) -> Record:
    return replace(record.become(Clean(last_wipe=record.last_wipe, retain=record.retain)), pv_uid="")


def withheld(record: Record, facts: VolumeFacts) -> Record:
    """The record of a volume that may not be offered. If it is blank, its past claims no longer keep its pool."""
    if facts.fetched.blank is not True:
        return cleaned(record)
    return replace(cleaned(record).found_blank(), claims=())


def offered(record: Record) -> Record:
    return record.become(Offered(last_wipe=record.last_wipe, retain=record.retain))


def publishing(facts: VolumeFacts, pv_name: str) -> Record:
    """The record, about to get a new PV. Its state is left to the caller."""
    return replace(facts.record or Record(state=Clean()), path=facts.path, pv_name=pv_name, pv_uid="")


def held(record: Record, claim: ClaimRef, at_path: bool) -> Record:
    """Saved before the hold is sent, so that the volume counts as held whatever the server makes of it.

    An operator decides on a volume that is `at_path` as it is now, so what it lies on is learnt anew.
    """
    record = record.become(Used(claim=claim, retained=True))
    return replace(record, origin=Origin.UNKNOWN, sample=None, lies_on=() if at_path else record.lies_on)


def wipe_begun(record: Record, claim: ClaimRef, pv_deleted: bool) -> Record:
    """Half a wipe can make a device look blank, so from here on the volume counts as written until one finishes."""
    record = record.become(Wiping(claim=claim, pv_deleted=pv_deleted))
    return replace(record, origin=Origin.WIPED, sample=None, window=Window()).with_claim(claim)


def asks_for(record: Record, request: WipeRequest) -> bool:
    state = record.state
    return isinstance(state, Wiping) and (record.pv_uid, state.claim.uid) == (request.pv_uid, request.claim.uid)


def wipe_finished(record: Record, request: WipeRequest, result: str) -> Record:
    """A finished wipe counts only if the record still asks for that very one."""
    if not asks_for(record, request) or not set(record.claims) <= {request.claim, *request.earlier_claims}:
        return record
    pv_is_gone = isinstance(record.state, Wiping) and record.state.pv_deleted
    record = record.become(Wiped(claim=request.claim, last_wipe=result))
    sample = None if request.kind == BLOCK else Sample()
    record = replace(record, claims=(), had_signature=False, origin=Origin.WIPED, sample=sample)
    return cleaned(record) if pv_is_gone else record


def covered_by_wipe(history: History, request: WipeRequest) -> list[str]:
    """Wiping a device also ends the filesystem on it, whose record would keep the drive from being retired."""
    inside = [key for key, record in history.volumes.items() if record.is_used and lies_in(record, request.marks)]
    return [key for key in inside if all(pv.identity != key for pv in history.pvs.values())]


def seen(record: Record, facts: VolumeFacts) -> Record:
    """Updates the marks, size and other facts by which the volume is recognised later, or restored after a wipe."""
    assert facts.entry and facts.volume
    never_used = not (record.is_used or record.claims or record.last_wipe)
    if facts.volume.top_folder and not record.top_folder and never_used and facts.fetched.blank is True:
        record = replace(record, top_folder=facts.volume.top_folder)
    marks, looks_blank = merged(record.marks, facts.volume.marks), facts.entry.looks_blank
    if looks_blank is None and isinstance(facts.fetched.blank, bool):
        looks_blank = facts.fetched.blank
    had_signature = record.is_used and (record.had_signature if looks_blank is None else not looks_blank)
    # Keep a Released volume's `lies_on` until its wipe, so that a copy of it on another drive is noticed. For a slice,
    # the group's record has the drives.
    released = record.is_used and (facts.pv is None or facts.pv.released)
    lies_on = record.lies_on if facts.entry.slice or (released and record.lies_on) else facts.volume.lies_on
    found = (marks, facts.volume.size, had_signature, lies_on)
    if found == (record.marks, record.size, record.had_signature, record.lies_on):
        return record
    return replace(record, marks=marks, size=facts.volume.size, had_signature=had_signature, lies_on=lies_on)


def used_by_others(facts: VolumeFacts, claim: ClaimRef | None) -> Record:
    """The record of a volume that is under a PV that the agent does not manage: a hand-made one, or another node's."""
    record = replace(publishing(facts, facts.pv.name if facts.pv else ""), origin=Origin.UNKNOWN, sample=None)
    if claim:
        return record.become(Used(claim=claim)).with_claim(claim)
    # Another node offers a shared volume only when it is clean. A hand-made PV tells nothing of the kind.
    return record.become(Used()) if facts.pv else replace(record.become(Offered()), state=Offered(), claims=())


def reachable_by(facts: VolumeFacts, claim: ClaimRef) -> Record:
    """Marks the volume at a Bound PV's path as used, because the PVC's next pod will mount it.

    The record is detached from its last PV, so that neither that PV nor an earlier wipe can give up the new data.
    """
    record = facts.record or Record(state=Clean(), path=facts.path)
    state = Used(claim=record.claim or claim, retained=record.retained)
    return replace(record.become(state), pv_name="", pv_uid="", sample=None).with_claim(claim)
