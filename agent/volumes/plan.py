"""Decides what happens to one volume. Nothing here has effects.

`classify` names the volume's situation. In each of its functions the first test that applies wins, so what could leak
or lose data is ruled out before anything is offered or wiped. `_decide` gives the action for that situation,
and the records to save before the action is taken.
"""

import posixpath
from dataclasses import replace
from typing import NamedTuple, assert_never

from agent.drives.record import Withheld
from agent.model.marks import lasting, resemble
from agent.model.pvs import labelled_for, on_demand_name, upstream_name
from agent.model.volume import BLOCK, Entry, Sample, SkipReason
from agent.volumes import eligibility, health, messages, tokens, transitions
from agent.volumes import situations as s
from agent.volumes.actions import (
    Action,
    Fetch,
    Hold,
    Idle,
    Keep,
    Offer,
    Publish,
    ReleaseForWipe,
    SkipEntry,
    Step,
    Wipe,
    Withdraw,
)
from agent.volumes.contents import (
    before_offer,
    fresh_sample,
    is_blank,
    is_blank_replacement,
    never_written,
    was_written,
    while_on_offer,
    why_hold_unknown_data,
)
from agent.volumes.disputes import dispute
from agent.volumes.eligibility import may_have_its_original_back
from agent.volumes.facts import Fact, Peers, VolumeFacts
from agent.volumes.record import Clean, Contents, Origin, PvRecord, Record, Used, Window, Wiped, WipeDue, Wiping
from agent.volumes.situations import Reason
from agent.volumes.spec import outdated_field
from agent.volumes.undo_window import open_window
from common.contract import names
from common.contract.conditions import Health
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume


def classify(facts: VolumeFacts) -> s.Situation:
    pv, entry, snapshot = facts.pv, facts.entry, facts.snapshot
    if (entry and entry.pending) or posixpath.dirname(facts.path) in snapshot.unlisted_folders:
        return s.Unsettled()
    if pv is None:
        assert entry
        return _without_pv(facts, entry)
    if not facts.ours:
        if facts.overlaps or not facts.volume:
            return s.Ineligible(SkipReason.FOREIGN_PV)
        return s.PublishedByOthers(SkipReason.FOREIGN_PV, pv.claim if pv.claim_uid else None)
    if disputed := dispute(facts, pv):
        return disputed
    if not labelled_for(snapshot.node, pv) and pv.name not in snapshot.rejected:
        return s.Unlabelled()
    if pv.unclaimed:
        return _unclaimed(facts, pv)
    assert pv.claim
    return _released(facts, pv, pv.claim) if pv.released else _bound_or_reserved(facts, pv, pv.claim)


def _without_pv(facts: VolumeFacts, entry: Entry) -> s.Situation:
    record, fetched = facts.record, facts.fetched
    if facts.path in facts.snapshot.being_created or any(
        may_have_its_original_back(facts, pv) for pv in facts.siblings
    ):
        return s.Unsettled()
    if skip := eligibility.obstacle(facts) or eligibility.missing_in_cluster(facts):
        return s.Ineligible(skip)
    if facts.offered_sibling:
        return s.Ineligible(SkipReason.MOVED)
    if (skip := eligibility.withheld(facts)) and not _may_need_wipe_or_hold(facts, entry, skip):
        return s.NotOffered(skip)
    if (peers := _peers(facts)) is None:
        return s.Needs(Fact.PEERS)
    # Leave a shared volume to the node that published it, even in the gap between deleting one PV and creating the
    # next.
    if peers.pvs:
        return s.PublishedByOthers(SkipReason.SHARED, next((pv.claim for pv in peers.pvs if pv.claim_uid), None))
    if peers.recent and record and not record.pv_name:
        return s.Ineligible(SkipReason.SHARED)

    if record is None and (situation := _first_look(facts, entry)):
        return situation
    if fetched.free_name is None:
        return s.Needs(Fact.FREE_NAME)
    return _by_contents(facts, fetched.free_name) if fetched.free_name else s.Unsettled()


def _first_look(facts: VolumeFacts, entry: Entry) -> s.Situation | None:
    """For a volume with no record. None leaves the decision to `_by_contents`.

    A blank mount, and a volume that was just made for a claim, skip the request that checks whether the PV's name is
    free. If it is taken, the next pass has a record, and checks.
    """
    if not isinstance(blank := never_written(facts), bool):
        return blank
    if not blank:  # the data may be that of a claim whose PV the agent cannot see
        return s.Needs(Fact.SEARCHED) if facts.fetched.searched is None else None
    if not entry.volume or facts.settings.shared or facts.siblings:
        return None
    if entry.volume.kind != BLOCK:
        return _blank(facts, upstream_name(entry.name, facts.snapshot.node.name, entry.storage_class))
    is_fit = not (eligibility.withheld(facts) or eligibility.key_problem(facts))
    return s.Blank(on_demand_name(claim.uid)) if is_fit and (claim := eligibility.wanted_by(facts)) else None


def _may_need_wipe_or_hold(facts: VolumeFacts, entry: Entry, skip: SkipReason) -> bool:
    """Whether a withheld volume has to be planned further, although it will not be offered."""
    if (record := facts.record) is None:
        return eligibility.is_a_slice(facts)  # its pool takes it back only once it is known to hold nothing
    if entry.prepared and record.origin is Origin.UNKNOWN and skip is not SkipReason.UNCLAIMED:
        return True  # its pool is not removed while a slice has data that nobody has decided about
    has_kept_data = record.holds is not Contents.NOTHING
    return not isinstance(record.state, Clean) or (has_kept_data and entry.withheld is Withheld.RETIRING)


def _by_contents(facts: VolumeFacts, name: str) -> s.Situation:
    """Decides whether a volume that has no PV is offered, held or wiped. `name` is the name for its new PV."""
    record, live = facts.record, facts.fetched.live_claims
    if record and record.claim and live is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    if facts.bound_sibling:
        return _held_without_pv(facts, name, Reason.IN_USE_UNDER_OTHER_PV)
    if record and record.claim and live and (record.claim.uid in live or _last_tenant_lives(facts)):
        return _held_without_pv(facts, name, Reason.CLAIM_OUTLIVED_PV)
    match record.state if record and record.path == facts.path else None:
        case WipeDue(claim=claim) | Wiping(claim=claim, pv_deleted=True):
            assert record
            if reason := _why_hold_instead_of_wiping(facts, record):
                return _held_without_pv(facts, name, reason)
            needs_pv = _wipe_needs_pv(facts) or open_window(facts, record, claim)
            waits = None if needs_pv else _before_a_wipe(facts, record)
            if isinstance(waits, s.Needs):
                return waits
            return s.WipeNeedsPv(name, claim) if waits or needs_pv else s.DeletedWithDelete(claim)
    if eligibility.key_problem(facts):
        return _held_without_pv(facts, name, Reason.KEY_MISSING)
    if not isinstance(blank := never_written(facts), bool):
        return blank
    if not blank:
        return _with_data(facts, name)
    return s.NotOffered(skip) if (skip := eligibility.withheld(facts)) else _blank(facts, name)


def _blank(facts: VolumeFacts, name: str) -> s.Situation:
    if isinstance(elsewhere := _is_blank_but_claimed_elsewhere(facts), s.Needs):
        return elsewhere
    return _held_without_pv(facts, name, Reason.DISK_OF_OTHER_PV) if elsewhere else s.Blank(name)


def _is_blank_but_claimed_elsewhere(facts: VolumeFacts) -> bool | s.Needs:
    """Whether another PV has a PVC for this blank mount, as when a disk is moved before its first write.

    contents.py makes the same check for block devices.
    """
    volume, record = facts.volume, facts.record
    is_whole_disk = volume and volume.kind != BLOCK and volume.device and volume.root == "/"
    if not is_whole_disk or (record and record.origin is Origin.WIPED):
        return False
    return s.Needs(Fact.OTHER_PVS) if facts.fetched.other_pvs is None else bool(facts.fetched.other_pvs)


def _with_data(facts: VolumeFacts, name: str) -> s.Situation:
    if (record := facts.record) is None:
        if isinstance(reason := why_hold_unknown_data(facts), s.Needs):
            return reason
        return _held_without_pv(facts, name, reason) if reason else s.Offerable(name)
    if isinstance(record.state, Clean) and not facts.settings.shared:
        is_withheld = eligibility.withheld(facts)
        return _held_without_pv(facts, name, Reason.WITHHELD_WITH_DATA) if is_withheld else s.Offerable(name)
    return _held_without_pv(
        facts, name, Reason.PV_DELETED_WITH_DATA if record.path in ("", facts.path) else Reason.MOVED_WITH_DATA
    )


def _unclaimed(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation:
    if pv.deleting:
        return _terminating(facts)
    if reason := _why_unfit(facts, pv):
        return (_written_while_on_offer(facts, pv) if reason is Reason.WITHHELD else None) or s.Unfit(reason)
    if not eligibility.missing_in_cluster(facts) and outdated_field(facts, pv):
        return s.Obsolete(Reason.CONFIG_CHANGED)
    assert facts.record
    if pv.claim is None:
        return _unless_its_pool_takes_it(facts, while_on_offer(facts, facts.record, pv))

    if (peers := _peers(facts)) is None:
        return s.Needs(Fact.PEERS)
    if peers.pvs:  # two nodes have published a shared volume at once, and the lower name wins
        wins = all(peer.claim == NOT_OFFERED and peer.name > pv.name for peer in peers.pvs)
        return s.Available() if wins else s.Obsolete(Reason.PEER_PUBLISHED_FIRST)
    return _unless_its_pool_takes_it(facts, before_offer(facts, facts.record))


def _written_while_on_offer(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """A withheld volume may be erased or rebuilt with no further offer, so this is the last chance to hold its data."""
    found = while_on_offer(facts, facts.record, pv) if facts.record and pv.claim is None else None
    return found if isinstance(found, s.Needs | s.FreeWithData) else None


def _unless_its_pool_takes_it(facts: VolumeFacts, situation: s.Situation) -> s.Situation:
    """An empty volume of an on-demand pool is for one claim only. This comes after the checks, which hold any data."""
    is_offered_to_all = isinstance(situation, s.Available) and eligibility.wanted_by(facts)
    is_spare = isinstance(situation, s.Available | s.ReadyToOffer) and eligibility.is_unwanted(facts)
    return s.Obsolete(Reason.BACK_TO_ITS_POOL) if is_offered_to_all or is_spare else situation


def _why_unfit(facts: VolumeFacts, pv: PersistentVolume) -> Reason | None:
    if facts.entry is None or facts.misplaced:
        return Reason.ABSENT
    if eligibility.obstacle(facts):
        return Reason.INELIGIBLE
    names_another_disk = pv.annotations.get(names.DISK, "") not in ("", facts.snapshot.identity_of(pv))
    if not facts.same_volume or (names_another_disk and pv.name in facts.snapshot.rejected):
        return Reason.OTHER_VOLUME
    if facts.bound_sibling:
        return Reason.IN_USE_UNDER_OTHER_PV
    classes = facts.snapshot.config.classes
    if any(other.unclaimed and other.storage_class not in classes and other.name < pv.name for other in facts.siblings):
        return Reason.OFFERED_BY_OTHER_INSTALLATION  # both published it at once, and the lower name wins
    if eligibility.withheld(facts):
        return Reason.WITHHELD
    return Reason.KEY_MISSING if eligibility.key_problem(facts) else None


def _bound_or_reserved(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    entry, record = facts.entry, facts.record
    if entry and facts.volume and not (facts.same_volume or facts.overlaps or facts.misplaced or entry.fault):
        if may_have_its_original_back(facts, pv):
            return s.BoundAndRestored()
        # Once another volume has been found here with data, emptying it does not make it this PV's.
        found_with_data = pv.health.code == Health.DIFFERENT and record and claim in record.claims
        blank = False if found_with_data or facts.bound_sibling else is_blank_replacement(facts)
        if not isinstance(blank, bool):
            return blank
        if blank:
            return s.BoundAndReplaced(sample) if isinstance(sample := fresh_sample(facts), Sample) else sample
        if claim.uid:
            return s.BoundButOtherVolume(claim)
    # A claim that has not taken the PV yet can still be kept from the wrong volume.
    if not claim.uid and not pv.deleting and facts.volume and (facts.overlaps or not facts.same_volume):
        reason = Reason.RESERVED_BUT_OVERLAPPING if facts.overlaps else Reason.RESERVED_BUT_OTHER_VOLUME
        # Without verifyDiskIdentity, any volume counts as a held PV's own. So record the hold on the volume at the path
        # now, or a webhook that changes the policy to Delete could get that volume wiped.
        take_over = not (facts.overlaps or facts.settings.verify_disk_identity)
        return s.OtherVolumeAtPath(reason, facts.placeholder(claim), take_over)
    if not claim.uid and not pv.deleting and facts.volume and (taken := _taken_by_another_claim(facts, pv, claim)):
        return taken
    if pv.deleting and pv.phase != "Bound":
        return _terminating(facts)
    sound = entry and record and facts.same_volume and not (facts.overlaps or facts.misplaced or entry.fault)
    return (_watch_replacement(facts, record, pv) if sound and record else None) or s.Bound()


def _taken_by_another_claim(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation | None:
    """Holds a PV that is set aside for one PVC if another PV has a claim on its volume, here or on another node."""
    if facts.bound_sibling:
        return s.OtherVolumeAtPath(Reason.IN_USE_UNDER_OTHER_PV, facts.placeholder(claim), take_over=True)
    if facts.volume and facts.volume.identity not in facts.snapshot.unshared and not eligibility.key_problem(facts):
        if facts.fetched.other_pvs is None:
            return s.Needs(Fact.OTHER_PVS)
        if facts.fetched.other_pvs:
            return s.OtherVolumeAtPath(Reason.DISK_OF_OTHER_PV, facts.placeholder(claim), take_over=True)
    return None


def _watch_replacement(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> s.Situation | None:
    """Notices a Bound volume that is blank after a reboot, and the first write to a replacement.

    After that write the volume has data to lose again, so it no longer counts as dead.
    """
    assert facts.pv_record
    just_emptied = not facts.pv_record.replaced and health.is_blank_after_reboot(facts, pv)
    # A free volume that is only set aside keeps its sample, so that a write shows if it is offered to all again.
    if not just_emptied and (not record.is_unwritten_replacement or facts.last_sample in (None, record.sample)):
        return None
    if not isinstance(sample := fresh_sample(facts), Sample):
        return sample if isinstance(sample, s.Needs | s.Unsettled) else None
    if just_emptied:
        return s.BoundAndReplaced(sample)
    if record.sample and sample.shows_write_since(record.sample):
        return s.Sampled(record.origin, None)
    return None if sample == record.sample else s.Sampled(record.origin, sample)


def _released(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    entry, volume, record = facts.entry, facts.volume, facts.record
    if volume is None and _held_volume_is_back_under_bound_pv(facts, pv):
        return s.Obsolete(Reason.BACK_WITH_ITS_CLAIM)
    if volume is None and pv.policy == "Delete" and eligibility.is_gone_from_its_pool(pv, facts.snapshot):
        return _terminating(facts) if pv.deleting else s.Obsolete(Reason.GONE_FROM_ITS_POOL)
    if entry is None or volume is None or facts.misplaced or eligibility.class_removed(facts):
        return s.Blocked(Reason.WAITS_FOR_VOLUME)
    if entry.fault:
        return s.Blocked(Reason.WAITS_FOR_HEALTH)
    if not facts.same_volume:
        return _released_but_other_volume(facts, pv, claim)
    if facts.overlaps or facts.bound_sibling:
        return s.Blocked(Reason.WAITS_FOR_OVERLAP)
    if pv.policy != "Delete":
        if pv.deleting:
            return _terminating(facts)
        emptied = is_blank(facts) if pv.held and volume.kind != BLOCK else False
        if not isinstance(emptied, bool):
            return emptied
        claimed = emptied and (_last_tenant_lives(facts) or _is_blank_but_claimed_elsewhere(facts))
        if isinstance(claimed, s.Needs):
            return claimed
        return s.Obsolete(Reason.EMPTIED) if emptied and not claimed else s.Retained()
    assert record
    return _released_with_delete(facts, record, pv, claim)


def _last_tenant_lives(facts: VolumeFacts) -> bool | s.Needs:
    """A hold may have a made-up claimRef, while the last real claim's pod still writes through another path."""
    if not (facts.record and facts.record.claims):
        return False
    live = facts.fetched.live_claims
    return s.Needs(Fact.LIVE_CLAIMS) if live is None else facts.record.claims[-1].uid in live


def _released_with_delete(facts: VolumeFacts, record: Record, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    if isinstance(record.state, Wiped):
        return _wiped(facts, record, pv)
    if reason := _why_hold_instead_of_wiping(facts, record):
        return s.OtherVolumeAtPath(reason, claim, take_over=True)
    if window := open_window(facts, record, claim):
        return s.WipeDelayed(window)
    if pv.wipe_at:
        return s.DeadlinePassed()
    if not labelled_for(facts.snapshot.node, pv):
        return s.Blocked(Reason.WAITS_FOR_LABEL)
    if not isinstance(record.state, Wiping):  # after that, each try of the wipe asks the server itself
        if (peers := _peers(facts)) is None:
            return s.Needs(Fact.PEERS)
        if peers.pvs:
            return s.Blocked(Reason.WAITS_FOR_PEER)
    return _before_a_wipe(facts, record) or s.ReleasedWithDelete(claim)


def _held_volume_is_back_under_bound_pv(facts: VolumeFacts, pv: PersistentVolume) -> bool:
    snapshot, record = facts.snapshot, facts.own_record
    if not pv.held or pv.deleting or not record or snapshot.identity_of(pv) in facts.missing:
        return False
    bound = (other for other in snapshot.pvs if other.uid == record.pv_uid and other.phase == "Bound")
    return any(snapshot.identity_of(other) == snapshot.identity_of(pv) and not other.health for other in bound)


def _wiped(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> s.Situation:
    """A device is sampled now, so that a write between this and its next offer is noticed too."""
    if facts.volume and facts.volume.kind == BLOCK and record.sample is None:
        if isinstance(sample := fresh_sample(facts), s.Needs | s.Unsettled):
            return sample
        if isinstance(sample, Sample) and not was_written(facts, record, sample):
            return s.Sampled(record.origin, sample)
    return _terminating(facts) if pv.deleting else s.Obsolete(Reason.WIPED)


def _why_hold_instead_of_wiping(facts: VolumeFacts, record: Record) -> Reason | None:
    """The volume may have other data than its claim gave up.

    A wipe that only waited for the retaining PV would begin however that went, even by an old manifest or a hand-over.
    """
    if _is_on_another_drive(facts, record):  # This is first, since any hold forgets which drive the volume was on.
        return Reason.RELEASED_BUT_OTHER_DRIVE
    return Reason.RETAINED_BY_OTHER_PV if facts.retaining_sibling else None


def _is_on_another_drive(facts: VolumeFacts, record: Record) -> bool:
    """A copy of a filesystem has the UUID of its original, so only the drive tells that it is not the released one."""
    volume = facts.volume
    if not (volume and volume.kind != BLOCK and volume.device and volume.lies_on and record.lies_on):
        return False
    then, now = record.lies_on[0], volume.lies_on[0]
    return facts.settings.verify_disk_identity and bool(lasting(then) and lasting(now)) and not resemble(then, now)


def _before_a_wipe(facts: VolumeFacts, record: Record) -> s.Needs | s.Blocked | None:
    """Checks that no other PV uses the volume.

    That is costly, so it is skipped if the volume has stayed at its path since its last wipe.
    """
    if record.origin is Origin.WIPED:
        return None
    if facts.fetched.searched is None:  # a hand-made PV that this finds at the path overlaps the volume
        return s.Needs(Fact.SEARCHED)
    if facts.fetched.other_pvs is None:
        return s.Needs(Fact.OTHER_PVS)
    return s.Blocked(Reason.WAITS_FOR_OTHER_PV) if facts.fetched.other_pvs else None


def _released_but_other_volume(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    """The volume at the path is not the one that was released, so it is never wiped."""
    retained = _terminating(facts) if pv.deleting else s.Retained()
    if facts.overlaps or facts.siblings:  # it is another PV's, as when two drives swap names, and they may swap back
        return s.Blocked(Reason.WAITS_FOR_OWN_VOLUME) if pv.policy == "Delete" else retained
    # While its own volume has a second PV, only this one keeps its claim's data from a wipe, so it takes no other.
    own = facts.own_record
    shares_its_own = own and own.pv_uid != pv.uid and claim in own.claims[:-1]
    if pv.policy != "Delete" and (pv.deleting or shares_its_own):
        return retained
    if not isinstance(blank := is_blank(facts), bool):
        return blank
    if blank:
        return retained if pv.deleting else s.Unfit(Reason.REPLACED_BY_BLANK)
    return s.OtherVolumeAtPath(Reason.RELEASED_BUT_OTHER_VOLUME, claim, take_over=True)


def _peers(facts: VolumeFacts) -> Peers | None:
    return facts.fetched.peers if facts.settings.shared else Peers()


def _wipe_needs_pv(facts: VolumeFacts) -> bool:
    assert facts.volume
    return facts.is_wiped_by_job or facts.settings.shared or facts.volume.identity in facts.snapshot.failed_wipes


def _terminating(facts: VolumeFacts) -> s.Situation:
    return s.Blocked(Reason.WAITS_FOR_FINALIZER) if facts.other_finalizers else s.Terminating()


def _held_without_pv(facts: VolumeFacts, name: str, reason: Reason) -> s.DataWithoutPv:
    """The new PV refers to the last claim, which binds to it again if it still exists."""
    last = facts.record.claim if facts.record else None
    # Kubernetes strips the UID from a claimRef whose claim is bound elsewhere, which would end the hold.
    usable = last and (facts.fetched.live_claims or {}).get(last.uid, name) in ("", name)
    return s.DataWithoutPv(reason, name, last if last and usable else facts.placeholder(last))


class _Decision(NamedTuple):
    action: Action
    record: Record | None = None
    pv_record: PvRecord | None = None


def plan(facts: VolumeFacts) -> Step:
    situation = classify(facts)
    action, record, pv_record = _decide(situation, facts)
    return Step(facts=facts, situation=situation, action=action, record=record, pv_record=pv_record)


def _decide(situation: s.Situation, facts: VolumeFacts) -> _Decision:  # noqa: C901 (one flat table)
    record = facts.record
    match situation:
        case s.Needs(fact):
            return _Decision(Fetch(fact))
        case s.Unsettled():
            return _Decision(Idle())
        case s.Ineligible(reason):
            return _Decision(SkipEntry(reason))
        case s.PublishedByOthers(reason, claim):
            return _Decision(SkipEntry(reason), transitions.used_by_others(facts, claim))
        case s.Blank(name):
            return _publish_blank(facts, name)
        case s.Offerable(name):
            return _publish(facts, name, NOT_OFFERED, record and transitions.publishing(facts, name))
        case s.NotOffered(reason):
            known = record or (Record(state=Clean(), path=facts.path) if eligibility.is_a_slice(facts) else None)
            return _Decision(SkipEntry(reason), known and transitions.withheld(known, facts))
        case s.DataWithoutPv(reason, name, claim):
            held = transitions.held(transitions.publishing(facts, name), claim, at_path=True)
            return _publish(facts, name, claim, held, reason)
        case s.WipeNeedsPv(name, claim):
            return _publish(facts, name, claim, transitions.publishing(facts, name).become(Used(claim=claim)))
        case s.ReleasedWithDelete(claim) | s.DeletedWithDelete(claim):  # the only way to a wipe
            assert record
            return _Decision(Wipe(), transitions.wipe_begun(record, claim, pv_deleted=facts.pv is None))
        case s.WipeDelayed(window):
            assert record
            return _Decision(Keep(), replace(record, window=window))
        case s.DeadlinePassed():
            assert record
            return _Decision(Keep(), replace(record, window=Window()))
        case s.Untracked() | s.BoundAndRestored():
            return _take_the_volume_at_the_path(facts, is_original=isinstance(situation, s.BoundAndRestored))
        case s.BoundAndReplaced(sample):
            return _take_a_replacement(facts, sample)
        case s.Believed():
            assert facts.pv and facts.pv_record
            return _Decision(Keep(), None, tokens.accepted(facts.pv_record, facts.pv, facts.snapshot.nonce))
        case s.PastButEmpty():
            return _accept_old_pv_of_empty_volume(facts)
        case s.RetainUndone():
            assert facts.pv and facts.pv_record
            retained = tokens.put_right(facts.pv_record, facts.pv, facts.pv_record.claim, "", facts.snapshot.nonce)
            return _Decision(Hold(Reason.RETAIN_UNDONE), None, retained)
        case s.Sampled(origin, sample):
            assert record
            return _Decision(Keep(), replace(record, origin=origin, sample=sample))
        case s.Contradicted(reason, claim) | s.FreeWithData(reason, claim):
            return _hold(facts, reason, claim, take_over=facts.in_place)
        case s.OtherVolumeAtPath(reason, claim, take_over):
            return _hold(facts, reason, claim, take_over)
        case s.ReadyToOffer(origin, sample, unknown_data):
            assert record
            offer = Offer(unknown_data, eligibility.wanted_by(facts))
            return _Decision(offer, replace(transitions.offered(record), origin=origin, sample=sample))
        case s.UnknownDataToWipe(claim):
            return _Decision(ReleaseForWipe(claim))
        case s.Unfit(reason):
            return _Decision(Withdraw(reason))
        case s.Obsolete(reason):
            return _Decision(Withdraw(reason, routine=True))
        case s.BoundButOtherVolume(claim):
            return _Decision(Keep(), transitions.reachable_by(facts, claim))
        case s.Available() | s.BeingRead() | s.Bound() | s.Retained() | s.Unlabelled() | s.Terminating():
            return _Decision(Keep())
        case s.Blocked(reason):
            return _Decision(Keep(waiting_for=reason))
        case _:
            assert_never(situation)


def _publish_blank(facts: VolumeFacts, name: str) -> _Decision:
    """Only an unshared mount is offered at once, since it is quick to check again if the create's result is lost.

    Others get the claimRef NOT_OFFERED first. A device would have to be read whole to check it again, and a shared
    volume needs the pause to notice a PV that another node has created at the same time.
    """
    record = transitions.publishing(facts, name)
    if not (facts.settings.shared or (facts.volume and facts.volume.kind == BLOCK)):
        return _publish(facts, name, None, transitions.offered(record).found_blank())
    record = transitions.cleaned(record).found_blank() if facts.fetched.all_zero else transitions.cleaned(record)
    # A claim that waits is spared the pass that would otherwise make its volume's record.
    return _publish(facts, name, NOT_OFFERED, record if facts.record or eligibility.wanted_by(facts) else None)


def _publish(
    facts: VolumeFacts, name: str, claim: ClaimRef | None, record: Record | None, reason: Reason | None = None
) -> _Decision:
    assert facts.entry and facts.volume
    policy = "Delete" if claim and claim.uid else facts.snapshot.classes[facts.entry.storage_class].policy
    policy = "Retain" if reason or (record and record.retain) else policy
    held = messages.held(reason, facts, name) if reason else ""
    new_pv = tokens.for_new_pv(name, facts.volume.identity, claim, policy, held, facts.snapshot.nonce)
    last_try = facts.snapshot.history.unseen_pvs().get(facts.volume.identity)
    if last_try and (last_try.name, last_try.claim, last_try.policy) == (name, new_pv.claim, policy):
        new_pv = last_try  # the earlier create may still succeed, so keep its stamp
    return _Decision(Publish(name, claim, reason), record, new_pv)


def _take_the_volume_at_the_path(facts: VolumeFacts, is_original: bool = False) -> _Decision:
    pv, nonce = facts.pv, facts.snapshot.nonce
    assert pv and facts.pv_record and facts.volume
    if is_original and facts.record and facts.record.retained:
        pv = replace(pv, policy="Retain")  # a Delete that came while the original was away was not meant for it
    pv_record = replace(facts.pv_record, identity=facts.volume.identity)
    if facts.pv_record.identity not in ("", facts.volume.identity):
        # An edit that was made while the PV still named the other volume must not give this one away.
        pv_record = tokens.accepted(pv_record, pv, nonce)
    pv_record = replace(pv_record, replaced="", original="") if is_original else pv_record
    return _Decision(Keep(), transitions.follow(facts.record, pv, bool(pv_record.held)), pv_record)


def _take_a_replacement(facts: VolumeFacts, sample: Sample) -> _Decision:
    """Records that a blank volume is now under the PV. `original` names the last volume that had the PVC's data."""
    _, record, taken = _take_the_volume_at_the_path(facts)
    before = facts.pv_record
    assert record and taken and before
    if before.identity == taken.identity:
        taken = replace(taken, replaced=f"{facts.path} had data before the node last started, and is blank now")
    elif facts.pv and facts.pv.claim_uid:
        had_no_data = before.original and facts.own_record and facts.own_record.is_unwritten_replacement
        original = before.original if had_no_data else before.identity
        taken = replace(taken, original=original, replaced=f"{facts.path} was {original}, and is now {taken.identity}")
    return _Decision(Keep(), replace(record, sample=sample), taken)


def _accept_old_pv_of_empty_volume(facts: VolumeFacts) -> _Decision:
    pv, record, nonce = facts.pv, facts.record, facts.snapshot.nonce
    assert pv and record and facts.pv_record and facts.volume
    pv_record = replace(tokens.accepted(facts.pv_record, pv, nonce), identity=facts.volume.identity, held=pv.held)
    if transitions.is_restored_claim(pv):
        pv_record = replace(pv_record, replaced=f"this PV comes from a backup, and {facts.path} has been emptied since")
    return _Decision(Keep(), transitions.follow_over_blank(record, pv), pv_record)


def _hold(facts: VolumeFacts, reason: Reason, claim: ClaimRef, take_over: bool) -> _Decision:
    """With `take_over`, the PV stands for the volume at its path from now on, so that an operator can decide on it."""
    pv, pv_record, record = facts.pv, facts.pv_record, facts.own_record
    assert pv and pv_record
    if take_over:
        assert facts.volume
        record = replace(transitions.publishing(facts, pv.name), pv_uid=pv.uid)
        if pv_record.identity != facts.volume.identity:
            pv_record = replace(pv_record, identity=facts.volume.identity, held="", replaced="", original="")
    why = (reason is Reason.PV_FROM_THE_PAST and pv.held) or messages.held(reason, facts, pv.name)
    pv_record = tokens.put_right(pv_record, pv, claim, why, facts.snapshot.nonce)
    held = transitions.held(record, claim, at_path=take_over) if record and record.pv_uid == pv.uid else None
    return _Decision(Hold(reason), held, pv_record)
