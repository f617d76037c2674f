"""Whether a volume counts as blank, given what the ledger knows of it, and how much of it has to be read to tell."""

from typing import TypeVar

from agent.model.lifecycle import Clean, Origin, Wiped
from agent.model.reasons import Reason, Skip, SkipReason
from agent.model.sample import Sample
from agent.model.volume import BLOCK
from agent.plan import eligibility
from agent.plan import situations as s
from agent.plan.facts import Fact, VolumeFacts
from agent.plan.lookalikes import missing_lookalikes
from common.contract.volume import PersistentVolume

T = TypeVar("T", bool, Sample)


def is_blank(facts: VolumeFacts) -> bool | s.Situation:
    """Whether the volume is blank. If that is not known, it is the situation that the caller should return."""
    record = facts.record
    if facts.volume and facts.volume.kind == BLOCK and record and (record.claims or record.origin is Origin.HANDED_ON):
        return False  # a tenant may have written anywhere between its ends
    if eligibility.key_problem(facts):
        return False
    return once_read(facts, Fact.BLANK, facts.fetched.blank)


def never_written(facts: VolumeFacts) -> bool | s.Situation:
    """As `is_blank`, but all of a device is read if the ledger knows that it may have had a tenant."""
    if (blank := is_blank(facts)) is not True or not (facts.volume and facts.volume.kind == BLOCK):
        return blank
    if facts.record and not isinstance(facts.record.state, Clean | Wiped):
        return once_read(facts, Fact.ALL_ZERO, facts.fetched.all_zero)
    return True


def may_hide_a_missing_volume(facts: VolumeFacts) -> bool:
    """Whether a device with blank ends may still have the data of a used volume that is missing."""
    if eligibility.is_a_slice(facts):
        return False
    return bool(facts.shares_drive_with) or not all(record.had_signature for record in missing_lookalikes(facts))


def is_blank_replacement(facts: VolumeFacts, pv: PersistentVolume) -> bool | s.Situation:
    """As `never_written`, for a volume that has taken the place of a bound PV's own.

    The ledger gives a blank one to the claim before the PV is written. If that write fails, the record's claim is no
    sign of data.
    """
    untold = facts.record and facts.record.emptied and facts.record.pv_uid == pv.uid
    if untold and not eligibility.key_problem(facts):
        return once_read(facts, Fact.BLANK, facts.fetched.blank)
    if (blank := never_written(facts)) is not True or not (facts.volume and facts.volume.kind == BLOCK):
        return blank
    is_new = not (eligibility.is_a_slice(facts) or (facts.record and facts.record.origin is not Origin.UNKNOWN))
    read_whole = (is_new and facts.settings.reads_new_devices_whole) or may_hide_a_missing_volume(facts)
    return once_read(facts, Fact.ALL_ZERO, facts.fetched.all_zero) if read_whole else True


def fresh_sample(facts: VolumeFacts) -> Sample | s.Situation:
    return once_read(facts, Fact.SAMPLE, facts.fetched.sample)


def once_read(facts: VolumeFacts, fact: Fact, answer: T | Skip | None) -> T | s.Situation:
    """The answer, or the situation of a volume that has yet to give one."""
    if answer is None:
        return s.Needs(fact)
    if not isinstance(answer, Skip):
        return answer
    if fact is not Fact.ALL_ZERO and answer.reason is SkipReason.READING:
        return s.Unsettled()
    return s.Blocked(Reason.WAITS_FOR_READ) if facts.pv else s.Ineligible(answer.reason)
