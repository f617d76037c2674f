"""The decision table of docs/safety.md: the action for each situation, and the record to save before taking it."""

from dataclasses import replace
from typing import assert_never

from agent.model.lifecycle import Record, Used
from agent.model.reasons import Reason
from agent.model.volume import BLOCK
from agent.plan import records
from agent.plan import situations as s
from agent.plan.actions import Action, Fetch, Hold, Idle, Keep, Offer, Publish, SkipEntry, Step, Wipe, Withdraw
from agent.plan.classify import classify
from agent.plan.facts import VolumeFacts
from common.contract.volume import NOT_OFFERED, ClaimRef


def plan(facts: VolumeFacts) -> Step:
    situation = classify(facts)
    action, record = decide(situation, facts)
    return Step(facts=facts, situation=situation, action=action, record=record)


def decide(situation: s.Situation, facts: VolumeFacts) -> tuple[Action, Record | None]:  # noqa: C901 (one flat table)
    record = facts.record
    match situation:
        case s.Needs(fact):
            return Fetch(fact), None
        case s.Unsettled():
            return Idle(), None
        case s.Ineligible(reason):
            return SkipEntry(reason), None
        case s.PublishedByOthers(reason, claim):
            return SkipEntry(reason), records.used_by_others(facts, claim)
        case s.Blank(name):
            return _publish_blank(facts, name)
        case s.Offerable(name):
            return Publish(name, NOT_OFFERED), record and records.publishing(facts, name)
        case s.OutOfService(reason):
            return SkipEntry(reason), record and records.withheld(record, facts)
        case s.DataWithoutPv(reason, name, claim):
            return Publish(name, claim, held=reason), records.held(records.publishing(facts, name), claim)
        case s.WipeNeedsPv(name, claim):
            return Publish(name, claim), records.publishing(facts, name).become(Used(claim=claim))
        case s.ReleasedWithDelete(claim) | s.DeletedWithDelete(claim):  # the only way to a wipe
            assert record
            return Wipe(), records.wipe_begun(record, claim, pv_deleted=facts.pv is None)
        case s.Untracked():
            assert facts.pv
            return Keep(identify=True), records.follow(record, facts.pv)
        case s.BoundAndReplaced(sample):
            assert facts.pv
            return Keep(identify=True), replace(records.follow(record, facts.pv), emptied=True, sample=sample)
        case s.BoundAndRestored():
            assert record and facts.pv_record
            return Keep(identify=True), records.restored(record, facts.pv_record)
        case s.Sampled(origin, sample):
            assert record
            return Keep(), replace(record, origin=origin, sample=sample)
        case s.Contradicted(reason, claim) | s.FreeWithData(reason, claim):
            return Hold(reason, claim), _held_under_this_pv(facts, claim)
        case s.ChangedWhileAway(claim, held):
            return _weigh_in_absence(facts, claim, held)
        case s.OtherVolumeAtPath(reason, claim, take_over):
            return Hold(reason, claim, identify=take_over), _held_under_this_pv(facts, claim) if take_over else None
        case s.ReadyToOffer(origin, sample, unknown_data):
            return Offer(unknown_data), record and replace(records.offered(record), origin=origin, sample=sample)
        case s.Unfit(reason):
            return Withdraw(reason), None
        case s.Obsolete(reason):
            return Withdraw(reason, routine=True), None
        case s.BoundButOtherVolume(claim):
            return Keep(), records.reachable_by(facts, claim)
        case s.Available() | s.BeingRead() | s.Bound() | s.Retained() | s.Unlabelled() | s.Terminating():
            return Keep(), None
        case s.Blocked(reason):
            return Keep(waiting_for=reason), None
        case _:
            assert_never(situation)


def _publish_blank(facts: VolumeFacts, name: str) -> tuple[Action, Record | None]:
    """Only a mount is offered in one step, because it is quick to check again if that step's fate is unknown.

    A device would have to be read whole. A shared volume waits between the steps to see another node's PV.
    """
    if facts.settings.shared or (facts.volume and facts.volume.kind == BLOCK):
        if not facts.record:
            return Publish(name, NOT_OFFERED), None
        record = records.cleaned(records.publishing(facts, name))
        return Publish(name, NOT_OFFERED), records.found_blank(record) if facts.fetched.all_zero else record
    return Publish(name), records.found_blank(records.offered(records.publishing(facts, name)))


def _weigh_in_absence(facts: VolumeFacts, claim: ClaimRef, held: Reason | None) -> tuple[Action, Record]:
    assert facts.pv and facts.pv_record
    if held is None:
        return Keep(), records.follow(facts.pv_record, facts.pv)
    record = records.held_against_its_pv(replace(facts.pv_record, version=facts.pv.version), claim)
    return Hold(held, claim, identify=False), record


def _held_under_this_pv(facts: VolumeFacts, claim: ClaimRef) -> Record:
    assert facts.pv
    record = replace(records.publishing(facts, facts.pv.name), pv_uid=facts.pv.uid, version=facts.pv.version)
    return records.held_against_its_pv(record, claim)
