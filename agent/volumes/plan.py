"""Gives the action for a volume's situation, and the records to save before it is taken. Nothing here has effects."""

from dataclasses import replace
from typing import NamedTuple, assert_never

from agent.model.volume import BLOCK, Sample
from agent.volumes import eligibility, messages, tokens, transitions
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
from agent.volumes.classify import classify
from agent.volumes.facts import VolumeFacts
from agent.volumes.record import Clean, PvRecord, Record, Used, Window
from agent.volumes.situations import Reason
from common.contract.volume import NOT_OFFERED, ClaimRef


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
        case s.OutOfService(reason):
            known = record or (Record(state=Clean(), path=facts.path) if eligibility.is_a_slice(facts) else None)
            return _Decision(SkipEntry(reason), known and transitions.withheld(known, facts))
        case s.DataWithoutPv(reason, name, claim):
            return _publish(facts, name, claim, transitions.held(transitions.publishing(facts, name), claim), reason)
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
        case s.Outdated():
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
    return _Decision(
        Hold(reason), transitions.held(record, claim) if record and record.pv_uid == pv.uid else None, pv_record
    )
