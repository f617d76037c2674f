"""Settles each disagreement that evidence.py finds between a PV and the ledger: the PV is believed, or it is held."""

from agent.model.lifecycle import Record, Retention
from agent.model.reasons import Reason
from agent.plan import situations as s
from agent.plan.blankness import is_blank, never_written
from agent.plan.evidence import Evidence, is_tracked, weigh
from agent.plan.facts import Fact, VolumeFacts
from agent.plan.placeholder import placeholder
from common.contract import names
from common.contract.volume import ClaimRef, PersistentVolume


def dispute(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """What has to be settled between the PV and the ledger before anything else is done, if there is anything."""
    if stale := _stale_view(facts, pv, facts.record):
        return stale
    in_place = facts.same_volume and not (facts.overlaps or facts.misplaced)
    return _against_ledger(facts, pv) if in_place else _against_ledger_while_away(facts, pv)


def _stale_view(facts: VolumeFacts, pv: PersistentVolume, record: Record | None) -> s.Situation | None:
    """A PV that is older than its record comes from a stale view or a restored etcd, and the server tells which."""
    if record is None or pv.version >= record.version or facts.fetched.server_version == pv.version:
        return None
    return s.Needs(Fact.SERVER_VERSION) if facts.fetched.server_version is None else s.Unsettled()


def _against_ledger(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """Returns None once the PV, the volume at its path and that volume's record all agree."""
    if (record := facts.record) is None:
        return s.Untracked()
    if (evidence := weigh(record, pv)) is Evidence.CONSISTENT:
        identified = facts.volume is not None and pv.annotations.get(names.DISK) == facts.volume.identity
        agreed = is_tracked(record, pv) and (identified or pv.name in facts.snapshot.rejected)
        return None if agreed else s.Untracked()
    if isinstance(reason := _objection(facts, record, pv, evidence), s.Needs):
        return reason
    if reason is Reason.PV_FROM_THE_PAST:
        return _from_the_past(facts, record, pv)
    return _contradicted(facts, record, pv, reason) if reason else s.Untracked()


def _against_ledger_while_away(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """A lifted Retain and a new claim cannot wait for the volume to return.

    By then the webhook that lifted the Retain may be gone, and a restore may have erased the claim. Nor is a claim's
    Retain guarded until the ledger has that claim. Any other PV from the past waits, unless its hold has yet to stand.
    """
    record = facts.pv_record
    if not (record and record.pv_uid == pv.uid and pv.claim):
        return None
    if (evidence := weigh(record, pv)) is Evidence.CONSISTENT:
        return None
    if evidence is Evidence.FROM_THE_PAST and record.retention is not Retention.REQUESTED:
        return None
    if stale := _stale_view(facts, pv, record):
        return stale
    if isinstance(reason := _objection(facts, record, pv, evidence), s.Needs):
        return reason
    claim = pv.claim if reason in (None, Reason.RETAIN_UNDONE) else _held_for(facts, record, pv)
    return claim if isinstance(claim, s.Needs) else s.ChangedWhileAway(claim, held=reason)


def _objection(facts: VolumeFacts, record: Record, pv: PersistentVolume, evidence: Evidence) -> Reason | s.Needs | None:
    """Why the PV cannot simply be believed, or None if it can. That does not depend on where its volume is."""
    live = facts.fetched.live_claims
    match evidence:
        case Evidence.CONSISTENT:
            return None
        case Evidence.FROM_THE_PAST:
            return Reason.PV_FROM_THE_PAST
        case Evidence.RETAIN_UNDONE:
            return Reason.RETAIN_UNDONE
        case Evidence.RETAIN_LIFTED:
            if facts.fetched.retain_sticks is None:
                return s.Needs(Fact.RETAIN_STICKS)
            return None if facts.fetched.retain_sticks else Reason.RETAIN_UNDONE
        case Evidence.CLAIM_SWITCHED:
            if live is None:
                return s.Needs(Fact.LIVE_CLAIMS)
            handed_on = not _last_claim_needs(facts, record, pv) or pv.claim_uid in live
            return None if handed_on else Reason.CLAIM_DISPLACED
        case Evidence.CLAIM_IN_DOUBT:
            if live is None:
                return s.Needs(Fact.LIVE_CLAIMS)
            return None if _may_be_using(facts, pv.claim_uid, pv) else Reason.PV_FROM_THE_PAST


def _from_the_past(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> s.Situation:
    """Such a PV is believed only if that costs no claim its PV, and gives no data away."""
    if facts.fetched.live_claims is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    if _last_claim_needs(facts, record, pv):
        return _contradicted(facts, record, pv, Reason.PV_FROM_THE_PAST)
    if pv.held:  # its stamp must not become the latest again, or a hand-over from its time would pass for a new one
        return _contradicted(facts, record, pv, Reason.PV_FROM_THE_PAST) if record.has_data else s.Untracked()
    # A free PV over a volume that was on offer anyway risks nothing new. Any other needs a device read whole.
    risks_nothing = not pv.claim_uid and not record.has_data
    if isinstance(blank := is_blank(facts) if risks_nothing else never_written(facts), s.Needs):
        return blank
    # This cannot wait, so a volume that is slow to read, or unreadable, counts as having data.
    return s.Untracked() if blank is True else _contradicted(facts, record, pv, Reason.PV_FROM_THE_PAST)


def _last_claim_needs(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> bool:
    """Whether the record's last claim still exists and refers to this PV, which no longer refers to it."""
    last = record.claim
    return last is not None and last.uid != pv.claim_uid and (facts.fetched.live_claims or {}).get(last.uid) == pv.name


def _may_be_using(facts: VolumeFacts, claim_uid: str, pv: PersistentVolume) -> bool:
    """Whether the claim exists, and refers either to this PV or to none yet."""
    return (facts.fetched.live_claims or {}).get(claim_uid) in ("", pv.name)


def _contradicted(facts: VolumeFacts, record: Record, pv: PersistentVolume, reason: Reason) -> s.Situation:
    claim = _held_for(facts, record, pv)
    return claim if isinstance(claim, s.Needs) else s.Contradicted(reason, claim)


def _held_for(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> ClaimRef | s.Needs:
    """The PV is held for the claim that is using it, if there is one, and otherwise for none."""
    last, live = record.claim, facts.fetched.live_claims
    if live is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    for claim in (last, pv.claim):
        if claim and _may_be_using(facts, claim.uid, pv):
            return claim
    if last and last.uid not in live and record.retention is Retention.REQUESTED:
        return last  # the same hold again
    return placeholder(facts, last)
