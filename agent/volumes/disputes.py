"""Settles disagreements between a PV and the ledger: the PV is accepted as it is, corrected or held.

A PV is first compared with its own record, by the rules in tokens.py. It is then compared with the record of its
volume, because another PV may have had that volume in the meantime.
"""

from agent.volumes import situations as s
from agent.volumes import tokens
from agent.volumes.contents import never_written
from agent.volumes.facts import Fact, VolumeFacts
from agent.volumes.record import Clean, Contents, PvRecord, Record, Wiped, Wiping
from agent.volumes.situations import Reason
from agent.volumes.tokens import Verdict
from common.contract.stamp import stamp_on
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume


def dispute(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """The situation that settles a disagreement, or None if the PV can be planned as usual."""
    assert facts.pv_record
    return _against_its_record(facts, facts.pv_record, pv) or _against_its_volume(facts, facts.pv_record, pv)


def _against_its_record(facts: VolumeFacts, record: PvRecord, pv: PersistentVolume) -> s.Situation | None:
    is_older = pv.version < record.version
    if is_older and (stale := _wait_if_view_is_stale(facts, pv)):
        return stale
    match tokens.weigh(record, pv):
        case Verdict.AGREES | Verdict.ACCEPTED:
            return s.Believed() if is_older else None
        case Verdict.LIFTS_RETAIN:
            if facts.fetched.retain_sticks is None:
                return s.Needs(Fact.RETAIN_STICKS)
            return s.Believed() if facts.fetched.retain_sticks else _hold(facts, pv, Reason.RETAIN_UNDONE)
        case Verdict.SWITCHES_CLAIM:
            if (live := facts.fetched.live_claims) is None:
                return s.Needs(Fact.LIVE_CLAIMS)
            displaced = _last_claim_needs(facts, pv) and pv.claim_uid not in live
            return _hold(facts, pv, Reason.CLAIM_DISPLACED) if displaced else s.Believed()
        case Verdict.UNDOES_RETAIN:
            return _hold(facts, pv, Reason.RETAIN_UNDONE) if pv.claim_uid else s.RetainUndone()
        case Verdict.FROM_THE_PAST:
            return _from_the_past(facts, pv)


def _against_its_volume(facts: VolumeFacts, record: PvRecord, pv: PersistentVolume) -> s.Situation | None:
    if not facts.in_place:
        return None
    if (volume := facts.record) is None:
        return s.Untracked()
    if is_bound_again(volume, pv):
        return _wait_if_view_is_stale(facts, pv) or _from_the_past(facts, pv)
    if volume.pv_uid == pv.uid and facts.volume and record.identity == facts.volume.identity:
        return None
    if stale := _wait_if_view_is_stale(facts, pv):
        return stale
    if pv.claim_uid and volume.claim == pv.claim and not (pv.held and volume.pv_uid not in ("", pv.uid)):
        return _hold(facts, pv, Reason.RETAIN_UNDONE) if volume.retained and pv.policy == "Delete" else s.Untracked()
    return _from_the_past(facts, pv)


def is_bound_again(volume: Record, pv: PersistentVolume) -> bool:
    """Whether a restore has brought back the claim whose release the volume is being wiped for."""
    return pv.phase == "Bound" and isinstance(volume.state, Wiping | Wiped) and volume.claim == pv.claim


def _wait_if_view_is_stale(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """Returns None once the server confirms this version of the PV, which rules out a stale watch cache."""
    if facts.fetched.server_version is None:
        return s.Needs(Fact.SERVER_VERSION)
    return None if facts.fetched.server_version == pv.version else s.Unsettled()


def _from_the_past(facts: VolumeFacts, pv: PersistentVolume) -> s.Situation | None:
    """A PV from the past is accepted only if no existing PVC loses its PV and no data is exposed. Else it is held."""
    if facts.fetched.live_claims is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    volume = facts.record if facts.in_place else None
    if _last_claim_needs(facts, pv):
        return _hold(facts, pv, Reason.PV_FROM_THE_PAST)
    if pv.unclaimed and not facts.in_place:
        return None  # it is withdrawn, as any free PV without its volume is
    record = facts.pv_record
    if pv.claim == NOT_OFFERED and record and record.held and record.previous_stamp == stamp_on(pv):
        return _hold(facts, pv, Reason.PV_FROM_THE_PAST)  # only the write failed, and an empty volume can be held too
    if volume and volume.holds is Contents.NOTHING:
        if pv.claim is None and isinstance(volume.state, Clean) and volume.pv_uid == pv.uid:
            return s.Unfit(Reason.PV_FROM_THE_PAST)  # the volume has yet to be cleared for offering
        if pv.unclaimed or pv.held:
            return s.PastButEmpty()  # the checks of a free volume find anything that was written to it
    if volume and not pv.held and isinstance(blank := never_written(facts), s.Needs | bool) and blank:
        return blank if isinstance(blank, s.Needs) else s.PastButEmpty()
    # A PVC could bind the PV at any moment, so a volume that is slow, unreadable or absent counts as having data.
    return _hold(facts, pv, Reason.PV_FROM_THE_PAST)


def _last_claims(facts: VolumeFacts) -> list[ClaimRef]:
    volume = facts.record if facts.in_place else facts.own_record
    return [each.claim for each in (volume, facts.pv_record) if each and each.claim and each.claim.uid]


def _last_claim_needs(facts: VolumeFacts, pv: PersistentVolume) -> bool:
    """Whether the last PVC in the ledger still exists and names this PV, although the PV's claimRef has changed."""
    live = facts.fetched.live_claims or {}
    return any(last != pv.claim and live.get(last.uid) == pv.name for last in _last_claims(facts))


def _hold(facts: VolumeFacts, pv: PersistentVolume, reason: Reason) -> s.Situation:
    """Holds the PV. Its claimRef names the PVC that uses it, if one does, and otherwise has a made-up UID."""
    record, live, last = facts.pv_record, facts.fetched.live_claims, _last_claims(facts)
    assert record
    if live is None:
        return s.Needs(Fact.LIVE_CLAIMS)
    for claim in (*last, facts.claim_as_first_seen):
        if claim and live.get(claim.uid) in ("", pv.name):
            return s.Contradicted(reason, claim)
    if record.held and record.claim and record.previous_stamp is not None and record.claim.uid not in live:
        return s.Contradicted(reason, record.claim)  # the same hold again
    return s.Contradicted(reason, facts.placeholder(next(iter(last), None)))
