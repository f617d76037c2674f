"""Names the situation of one volume.

In each function the first test that applies wins, so the order is part of the rules: what could leak or lose data is
ruled out before anything is offered or wiped. To add a reason for a hold, give it a code in model/reasons.py and a
sentence in messages.py, and return it from `_with_data` if the volume has no PV, or from `_against_ledger` if it has.
"""

import posixpath
import uuid
from dataclasses import replace

from agent.model.drive import Withheld
from agent.model.lifecycle import Clean, Record, Retention, Wiped, WipeDue, Wiping
from agent.model.naming import upstream_name
from agent.model.ownership import labelled_for
from agent.model.reasons import Reason, Skip, SkipReason
from agent.model.volume import BLOCK, Entry
from agent.plan import eligibility
from agent.plan import situations as s
from agent.plan.evidence import Evidence, is_tracked, weigh
from agent.plan.facts import Fact, Peers, VolumeFacts
from agent.plan.lookalikes import missing_lookalikes
from agent.plan.spec import outdated_field
from common.contract import names
from common.contract.conditions import Health
from common.contract.ownership import PROVISIONER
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
    if stale := _stale_view(facts, pv, facts.record):
        return stale
    in_place = facts.same_volume and not (facts.overlaps or facts.misplaced)
    if found := _against_ledger(facts, pv) if in_place else _against_ledger_while_away(facts, pv):
        return found
    if not labelled_for(snapshot.node, pv) and pv.name not in snapshot.rejected:
        return s.Unlabelled()
    if pv.unclaimed:
        return _unclaimed(facts, pv)
    assert pv.claim
    return _released(facts, pv, pv.claim) if pv.released else _bound_or_reserved(facts, pv, pv.claim)


def _without_pv(facts: VolumeFacts, entry: Entry) -> s.Situation:
    record, fetched = facts.record, facts.fetched
    if facts.path in facts.snapshot.being_created:
        return s.Unsettled()
    if skip := eligibility.obstacle(facts) or eligibility.missing_in_cluster(facts):
        return s.Ineligible(skip)
    if facts.offered_sibling:
        return s.Ineligible(SkipReason.MOVED)
    if (skip := eligibility.withheld(facts)) and not _is_to_be_looked_at(facts, entry):
        return s.OutOfService(skip)
    if (peers := _peers(facts)) is None:
        return s.Needs(Fact.PEERS)
    # A shared volume stays with the node that published it, through the gap between two of its PVs too.
    if peers.pvs:
        return s.PublishedByOthers(SkipReason.SHARED, next((pv.claim for pv in peers.pvs if pv.claim_uid), None))
    if peers.recent and record and not record.pv_name:
        return s.Ineligible(SkipReason.SHARED)

    if record is None:
        if not isinstance(blank := _never_written(facts), bool):
            return blank
        if not blank and fetched.searched is None:  # the data may be that of a claim whose PV the agent cannot see
            return s.Needs(Fact.SEARCHED)
        if blank and entry.volume and entry.volume.kind != BLOCK and not facts.settings.shared:
            # This saves a request for each new mount. If the name is taken, the next pass has a record, and asks.
            return s.Blank(upstream_name(entry.name, facts.snapshot.node.name, entry.storage_class))
    if fetched.free_name is None:
        return s.Needs(Fact.FREE_NAME)
    return _by_contents(facts, fetched.free_name) if fetched.free_name else s.Unsettled()


def _is_to_be_looked_at(facts: VolumeFacts, entry: Entry) -> bool:
    """Whether a volume that is withheld may yet need a wipe or a hold."""
    if (record := facts.record) is None:
        return False
    return not isinstance(record.state, Clean) or (bool(record.claims) and entry.withheld is Withheld.RETIRING)


def _by_contents(facts: VolumeFacts, name: str) -> s.Situation:
    """For a volume that is to get a PV of this name."""
    record, live = facts.record, facts.fetched.live_claims
    if record and record.claim and live is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    if facts.bound_sibling:
        return _hold(facts, name, Reason.IN_USE_UNDER_OTHER_PV)
    if record and record.claim and live and record.claim.uid in live:
        return _hold(facts, name, Reason.CLAIM_OUTLIVED_PV)
    match record.state if record and record.path == facts.path else None:
        case WipeDue(claim=claim) | Wiping(claim=claim, pv_deleted=True):
            return s.WipeNeedsPv(name, claim) if _wipe_needs_pv(facts) else s.DeletedWithDelete(claim)
    if eligibility.key_problem(facts):
        return _hold(facts, name, Reason.KEY_MISSING)
    if not isinstance(blank := _never_written(facts), bool):
        return blank
    if not blank:
        return _with_data(facts, name)
    return s.OutOfService(skip) if (skip := eligibility.withheld(facts)) else s.Blank(name)


def _with_data(facts: VolumeFacts, name: str) -> s.Situation:
    if (record := facts.record) is None:
        reason = eligibility.reason_to_hold_unknown_data(facts)
        return _hold(facts, name, reason) if reason else s.Offerable(name)
    if isinstance(record.state, Clean) and not facts.settings.shared:
        return _hold(facts, name, Reason.HANDED_ON_BUT_RETIRING) if eligibility.withheld(facts) else s.Offerable(name)
    return _hold(
        facts, name, Reason.PV_DELETED_WITH_DATA if record.path in ("", facts.path) else Reason.MOVED_WITH_DATA
    )


def _stale_view(facts: VolumeFacts, pv: PersistentVolume, record: Record | None) -> s.Situation | None:
    """A PV that is older than its record comes from a stale view or a restored etcd, and the server tells which."""
    if record is None or pv.version >= record.version or facts.fetched.server_version == pv.version:
        return None
    return s.Needs(Fact.SERVER_VERSION) if facts.fetched.server_version is None else s.Unsettled()


def _against_ledger(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """Returns None once the PV, the volume at its path and that volume's record all agree."""
    record, fetched = facts.record, facts.fetched
    if record is None:
        return s.Untracked()
    match weigh(record, pv):
        case Evidence.CONSISTENT:
            identified = facts.volume is not None and pv.annotations.get(names.DISK) == facts.volume.identity
            agreed = is_tracked(record, pv) and (identified or pv.name in facts.snapshot.rejected)
            return None if agreed else s.Untracked()
        case Evidence.FROM_THE_PAST:
            return _from_the_past(facts, pv)
        case Evidence.RETAIN_UNDONE:
            return _contradicted(facts, pv, Reason.RETAIN_UNDONE)
        case Evidence.RETAIN_LIFTED:
            if fetched.retain_sticks is None:
                return s.Needs(Fact.RETAIN_STICKS)
            return s.Untracked() if fetched.retain_sticks else _contradicted(facts, pv, Reason.RETAIN_UNDONE)
        case Evidence.CLAIM_SWITCHED:
            if fetched.live_claims is None:
                return s.Needs(Fact.LIVE_CLAIMS)
            return s.Untracked() if _handed_on(facts, record, pv) else _contradicted(facts, pv, Reason.CLAIM_DISPLACED)
        case Evidence.CLAIM_IN_DOUBT:
            if fetched.live_claims is None:
                return s.Needs(Fact.LIVE_CLAIMS)
            return s.Untracked() if _may_be_using(facts, pv.claim_uid, pv) else _from_the_past(facts, pv)


def _against_ledger_while_away(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """A lifted Retain and a new claim cannot wait for the volume to return.

    By then the webhook that lifted the Retain may be gone, and a restore may have erased the claim. Nor is a claim's
    Retain guarded until the ledger has that claim.
    """
    record = facts.pv_record
    if not (record and record.pv_uid == pv.uid and pv.claim):
        return None
    if (evidence := weigh(record, pv)) in (Evidence.CONSISTENT, Evidence.FROM_THE_PAST):
        return None
    if stale := _stale_view(facts, pv, record):
        return stale
    if evidence in (Evidence.RETAIN_LIFTED, Evidence.RETAIN_UNDONE):
        if evidence is Evidence.RETAIN_LIFTED and facts.fetched.retain_sticks is None:
            return s.Needs(Fact.RETAIN_STICKS)
        by_operator = evidence is Evidence.RETAIN_LIFTED and facts.fetched.retain_sticks
        return s.ChangedWhileAway(pv.claim, held=None if by_operator else Reason.RETAIN_UNDONE)
    if facts.fetched.live_claims is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    if evidence is Evidence.CLAIM_SWITCHED:
        if record.claim and not _handed_on(facts, record, pv):
            return s.ChangedWhileAway(record.claim, held=Reason.CLAIM_DISPLACED)
        return s.ChangedWhileAway(pv.claim)
    if _may_be_using(facts, pv.claim_uid, pv):
        return s.ChangedWhileAway(pv.claim)
    return s.ChangedWhileAway(_placeholder(facts, pv.claim), held=Reason.PV_FROM_THE_PAST)


def _from_the_past(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation:
    """Such a PV is believed only if that costs no claim its PV, and gives no data away."""
    if facts.fetched.live_claims is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    if _last_claim_needs(facts, facts.record, pv):
        return _contradicted(facts, pv, Reason.PV_FROM_THE_PAST)
    if pv.held:  # its stamp must not become the latest again, or a hand-over from its time would pass for a new one
        has_data = facts.record and facts.record.has_data
        return _contradicted(facts, pv, Reason.PV_FROM_THE_PAST) if has_data else s.Untracked()
    # A free PV over a volume that was on offer anyway risks nothing new. Any other needs a device read whole.
    risks_nothing = not pv.claim_uid and not (facts.record and facts.record.has_data)
    if isinstance(blank := _blank(facts) if risks_nothing else _never_written(facts), s.Needs):
        return blank
    # This cannot wait, so a volume that is slow to read, or unreadable, counts as having data.
    return s.Untracked() if blank is True else _contradicted(facts, pv, Reason.PV_FROM_THE_PAST)


def _handed_on(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> bool:
    """Whether a claimRef that went straight from one claim to another is an operator's hand-over."""
    return not _last_claim_needs(facts, record, pv) or pv.claim_uid in (facts.fetched.live_claims or {})


def _last_claim_needs(facts: VolumeFacts, record: Record | None, pv: PersistentVolume) -> bool:
    """Whether the record's last claim still exists and refers to this PV, which no longer refers to it."""
    last = record.claim if record else None
    return last is not None and last.uid != pv.claim_uid and (facts.fetched.live_claims or {}).get(last.uid) == pv.name


def _may_be_using(facts: VolumeFacts, claim_uid: str, pv: PersistentVolume) -> bool:
    """Whether the claim exists, and refers either to this PV or to none yet."""
    return (facts.fetched.live_claims or {}).get(claim_uid) in ("", pv.name)


def _unclaimed(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation:
    if pv.deleting:
        return _terminating(facts)
    if reason := _why_unfit(facts):
        return s.Unfit(reason)
    if not eligibility.missing_in_cluster(facts) and outdated_field(facts, pv):
        return s.Obsolete(Reason.CONFIG_CHANGED)
    if pv.claim is None:
        return s.Available()

    if (peers := _peers(facts)) is None:
        return s.Needs(Fact.PEERS)
    if peers.pvs:  # two nodes have published a shared volume at once, and the lower name wins
        wins = all(peer.claim == NOT_OFFERED and peer.name > pv.name for peer in peers.pvs)
        return s.Available() if wins else s.Obsolete(Reason.PEER_PUBLISHED_FIRST)
    assert facts.record
    if facts.record.last_wipe or facts.record.claims:
        return s.ReadyToOffer(unknown_data=False)
    if isinstance(blank := _blank(facts), s.Needs | s.Unsettled):
        return blank
    if blank is not True and facts.fetched.searched is None:  # someone may have made a PV by hand in the meantime
        return s.Needs(Fact.SEARCHED)
    return s.ReadyToOffer(unknown_data=blank is not True)


def _why_unfit(facts: VolumeFacts) -> Reason | None:
    if facts.entry is None or facts.misplaced:
        return Reason.ABSENT
    if eligibility.obstacle(facts):
        return Reason.INELIGIBLE
    if not facts.same_volume:
        return Reason.OTHER_VOLUME
    if facts.bound_sibling:
        return Reason.IN_USE_UNDER_OTHER_PV
    if eligibility.withheld(facts):
        return Reason.WITHHELD
    return Reason.KEY_MISSING if eligibility.key_problem(facts) else None


def _bound_or_reserved(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    entry, record = facts.entry, facts.record
    if entry and facts.volume and not (facts.same_volume or facts.overlaps or facts.misplaced or entry.fault):
        # Once another volume has been found here with data, emptying it does not make it this PV's.
        found_with_data = pv.health.code == Health.DIFFERENT and record and claim in record.claims
        blank = False if found_with_data or facts.bound_sibling else _blank_replacement(facts, pv)
        if not isinstance(blank, bool):
            return blank
        if blank:
            return s.BoundAndReplaced()
        if claim.uid:
            return s.BoundButOtherVolume(claim)
    # A claim that has not taken the PV yet can still be kept from the wrong volume.
    if not claim.uid and not pv.deleting and facts.volume and (facts.overlaps or not facts.same_volume):
        reason = Reason.RESERVED_BUT_OVERLAPPING if facts.overlaps else Reason.RESERVED_BUT_OTHER_VOLUME
        # Where any volume passes for a held PV's own, the ledger must know of the hold before a webhook can alter it.
        take_over = not (facts.overlaps or facts.settings.verify_disk_identity)
        return s.OtherVolumeAtPath(reason, _placeholder(facts, claim), take_over)
    return _terminating(facts) if pv.deleting and pv.phase != "Bound" else s.Bound()


def _blank_replacement(facts: VolumeFacts, pv: PersistentVolume) -> bool | s.Situation:
    """As `_never_written`, for a volume that has taken the place of a bound PV's own.

    The ledger gives a blank one to the claim before the PV is written. If that write fails, the record's claim is no
    sign of data.
    """
    untold = facts.record and facts.record.emptied and facts.record.pv_uid == pv.uid
    if untold and not eligibility.key_problem(facts):
        return _read(facts, Fact.BLANK, facts.fetched.blank)
    return _never_written(facts)


def _released(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    entry, volume, record = facts.entry, facts.volume, facts.record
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
        emptied = _blank(facts) if pv.held and volume.kind != BLOCK else False
        if not isinstance(emptied, bool):
            return emptied
        return s.Obsolete(Reason.EMPTIED) if emptied else s.Retained()

    assert record
    if isinstance(record.state, Wiped):
        return _terminating(facts) if pv.deleting else s.Obsolete(Reason.WIPED)
    if facts.retaining_sibling:
        return s.Blocked(Reason.WAITS_FOR_RETAINING_PV)
    if not labelled_for(facts.snapshot.node, pv):
        return s.Blocked(Reason.WAITS_FOR_LABEL)
    if not isinstance(record.state, Wiping):  # after that, each try of the wipe asks the server itself
        if (peers := _peers(facts)) is None:
            return s.Needs(Fact.PEERS)
        if peers.pvs:
            return s.Blocked(Reason.WAITS_FOR_PEER)
    return s.ReleasedWithDelete(claim)


def _released_but_other_volume(facts: VolumeFacts, pv: PersistentVolume, claim: ClaimRef) -> s.Situation:
    """The volume at the path is not the one that was released, so it is never wiped."""
    retained = _terminating(facts) if pv.deleting else s.Retained()
    if facts.overlaps or facts.siblings:  # it is another PV's, as when two drives swap names, and they may swap back
        return s.Blocked(Reason.WAITS_FOR_OWN_VOLUME) if pv.policy == "Delete" else retained
    if pv.deleting and pv.policy != "Delete":
        return retained
    if not isinstance(blank := _blank(facts), bool):
        return blank
    if blank:
        return retained if pv.deleting else s.Unfit(Reason.REPLACED_BY_BLANK)
    return s.OtherVolumeAtPath(Reason.RELEASED_BUT_OTHER_VOLUME, claim, take_over=True)


def _blank(facts: VolumeFacts) -> bool | s.Situation:
    """Whether the volume is blank. If that is not known, it is the situation that the caller should return."""
    if facts.volume and facts.volume.kind == BLOCK and facts.record and facts.record.claims:
        return False  # a tenant may have written anywhere between its ends
    if eligibility.key_problem(facts):
        return False
    return _read(facts, Fact.BLANK, facts.fetched.blank)


def _never_written(facts: VolumeFacts) -> bool | s.Situation:
    """As `_blank`, but all of a device is read if it may have had a tenant who wrote only between its ends."""
    if (blank := _blank(facts)) is not True or not (facts.volume and facts.volume.kind == BLOCK):
        return blank
    may_have_had_a_tenant = facts.record and not isinstance(facts.record.state, Clean | Wiped)
    lookalikes = () if eligibility.is_a_slice(facts) else missing_lookalikes(facts)
    if may_have_had_a_tenant or not all(record.had_signature for record in lookalikes):
        return _read(facts, Fact.ALL_ZERO, facts.fetched.all_zero)
    return True


def _read(facts: VolumeFacts, fact: Fact, answer: bool | Skip | None) -> bool | s.Situation:
    if answer is None:
        return s.Needs(fact)
    if isinstance(answer, bool):
        return answer
    if fact is Fact.BLANK and answer.reason is SkipReason.READING:
        return s.Unsettled()
    return s.Blocked(Reason.WAITS_FOR_READ) if facts.pv else s.Ineligible(answer.reason)


def _peers(facts: VolumeFacts) -> Peers | None:
    return facts.fetched.peers if facts.settings.shared else Peers()


def _wipe_needs_pv(facts: VolumeFacts) -> bool:
    assert facts.volume
    by_job = facts.snapshot.config.use_job_for_cleaning and facts.volume.kind == BLOCK
    return by_job or facts.settings.shared or facts.volume.identity in facts.snapshot.failed_wipes


def _terminating(facts: VolumeFacts) -> s.Situation:
    return s.Blocked(Reason.WAITS_FOR_FINALIZER) if facts.other_finalizers else s.Terminating()


def _hold(facts: VolumeFacts, name: str, reason: Reason) -> s.DataWithoutPv:
    """The new PV refers to the last claim, which binds to it again if it still exists."""
    last = facts.record.claim if facts.record else None
    # Kubernetes strips the UID from a claimRef whose claim is bound elsewhere, which would end the hold.
    usable = last and (facts.fetched.live_claims or {}).get(last.uid, name) in ("", name)
    return s.DataWithoutPv(reason, name, last if last and usable else _placeholder(facts, last))


def _contradicted(facts: VolumeFacts, pv: PersistentVolume, reason: Reason) -> s.Situation:
    """The PV is held for the claim that is using it, if there is one, and otherwise for none."""
    assert facts.record
    last, live = facts.record.claim, facts.fetched.live_claims
    if live is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    for claim in (last, pv.claim):
        if claim and _may_be_using(facts, claim.uid, pv):
            return s.Contradicted(reason, claim)
    if last and last.uid not in live and facts.record.retention is Retention.REQUESTED:
        return s.Contradicted(reason, last)  # the same hold again
    return s.Contradicted(reason, _placeholder(facts, last))


def _placeholder(facts: VolumeFacts, last: ClaimRef | None) -> ClaimRef:
    """A claimRef with a UID that no claim has, and that differs each time a volume is held."""
    seen = (facts.pv.version if facts.pv else 0, facts.record.version if facts.record else 0, last and last.uid)
    uid = str(uuid.UUID(names.digest(facts.snapshot.node.name, facts.path, str(seen))))
    return replace(last or ClaimRef(PROVISIONER, "held"), uid=uid)
