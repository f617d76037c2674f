"""Whether a volume counts as blank, given what the ledger knows of it, and how much of it has to be read to tell."""

from agent.model.lifecycle import Clean, Wiped
from agent.model.reasons import Reason, Skip, SkipReason
from agent.model.volume import BLOCK
from agent.plan import eligibility
from agent.plan import situations as s
from agent.plan.facts import Fact, VolumeFacts
from agent.plan.lookalikes import missing_lookalikes
from common.contract.volume import PersistentVolume


def is_blank(facts: VolumeFacts) -> bool | s.Situation:
    """Whether the volume is blank. If that is not known, it is the situation that the caller should return."""
    if facts.volume and facts.volume.kind == BLOCK and facts.record and facts.record.claims:
        return False  # a tenant may have written anywhere between its ends
    if eligibility.key_problem(facts):
        return False
    return _read(facts, Fact.BLANK, facts.fetched.blank)


def never_written(facts: VolumeFacts) -> bool | s.Situation:
    """As `is_blank`, but all of a device is read if it may have had a tenant who wrote only between its ends."""
    if (blank := is_blank(facts)) is not True or not (facts.volume and facts.volume.kind == BLOCK):
        return blank
    may_have_had_a_tenant = facts.record and not isinstance(facts.record.state, Clean | Wiped)
    lookalikes = () if eligibility.is_a_slice(facts) else missing_lookalikes(facts)
    if may_have_had_a_tenant or not all(record.had_signature for record in lookalikes):
        return _read(facts, Fact.ALL_ZERO, facts.fetched.all_zero)
    return True


def is_blank_replacement(facts: VolumeFacts, pv: PersistentVolume) -> bool | s.Situation:
    """As `never_written`, for a volume that has taken the place of a bound PV's own.

    The ledger gives a blank one to the claim before the PV is written. If that write fails, the record's claim is no
    sign of data.
    """
    untold = facts.record and facts.record.emptied and facts.record.pv_uid == pv.uid
    if untold and not eligibility.key_problem(facts):
        return _read(facts, Fact.BLANK, facts.fetched.blank)
    return never_written(facts)


def _read(facts: VolumeFacts, fact: Fact, answer: bool | Skip | None) -> bool | s.Situation:
    if answer is None:
        return s.Needs(fact)
    if isinstance(answer, bool):
        return answer
    if fact is Fact.BLANK and answer.reason is SkipReason.READING:
        return s.Unsettled()
    return s.Blocked(Reason.WAITS_FOR_READ) if facts.pv else s.Ineligible(answer.reason)
