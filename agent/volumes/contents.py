"""Whether a volume is blank, how much of it has to be read to tell, and whether a free one may be on offer.

Except for a blank, unshared mount, a free volume's PV is created with the claimRef NOT_OFFERED, and `before_offer`
decides whether to remove that. The ledger then records what the volume contained (its `Origin`) and a `Sample`. From
then on, `while_on_offer` compares new samples with that one, and holds the volume if anything wrote to it.
"""

from typing import TypeVar

from agent.model.volume import BLOCK, Sample, Skip, SkipReason
from agent.model.wipe import CUSTOM_AND_ZERO, LEVELS_THAT_LEAVE_ZEROES
from agent.volumes import eligibility
from agent.volumes import situations as s
from agent.volumes.eligibility import missing_lookalikes
from agent.volumes.facts import Fact, VolumeFacts
from agent.volumes.record import Clean, Contents, Origin, Record, Wiped
from agent.volumes.situations import Reason
from agent.volumes.tokens import UNKNOWN_DATA, placeholder
from common.contract.stamp import claim_in, stamp_on
from common.contract.volume import PersistentVolume

T = TypeVar("T", bool, Sample)
_LEVELS_THAT_READ_AS_ZERO = (*LEVELS_THAT_LEAVE_ZEROES, CUSTOM_AND_ZERO)


def is_blank(facts: VolumeFacts) -> bool | s.Situation:
    """Whether the volume is blank. If that is not known, it is the situation that the caller should return."""
    record = facts.record
    if facts.volume and facts.volume.kind == BLOCK and record and (record.claims or record.holds is Contents.KEPT):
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


def is_read_whole_when_new(facts: VolumeFacts) -> bool:
    """For a device."""
    return facts.settings.reads_new_devices_whole or may_hide_a_missing_volume(facts)


def is_blank_replacement(facts: VolumeFacts) -> bool | s.Situation:
    """As `never_written`, for a volume that has taken the place of a bound PV's own."""
    if (blank := never_written(facts)) is not True or not (facts.volume and facts.volume.kind == BLOCK):
        return blank
    is_new = not (eligibility.is_a_slice(facts) or (facts.record and facts.record.origin is not Origin.UNKNOWN))
    read_whole = (is_new and facts.settings.reads_new_devices_whole) or may_hide_a_missing_volume(facts)
    return once_read(facts, Fact.ALL_ZERO, facts.fetched.all_zero) if read_whole else True


def fresh_sample(facts: VolumeFacts) -> Sample | s.Situation:
    return once_read(facts, Fact.SAMPLE, facts.fetched.sample)


def once_read(facts: VolumeFacts, fact: Fact, answer: T | Skip | None) -> T | s.Situation:
    """Returns the answer. If it has not been fetched or the read failed, returns the situation to report instead."""
    if answer is None:
        return s.Needs(fact)
    if not isinstance(answer, Skip):
        return answer
    if fact is not Fact.ALL_ZERO and answer.reason is SkipReason.READING:
        return s.Unsettled()
    return s.Blocked(Reason.WAITS_FOR_READ) if facts.pv else s.Ineligible(answer.reason)


def before_offer(facts: VolumeFacts, record: Record) -> s.Situation:
    if record.holds is Contents.KEPT:
        return s.ReadyToOffer(record.origin, None)
    if not isinstance(sample := fresh_sample(facts), Sample):
        return sample
    if was_written(facts, record, sample):
        return _offer_if_blank(facts, sample, read_whole=True) or _hold(facts, Reason.WRITTEN_WHILE_FREE)
    if record.origin is not Origin.UNKNOWN:  # This is also the way of an offer that is tried again.
        has_data = record.origin is Origin.ACCEPTED and bool(sample.digest) and not record.last_wipe
        return s.ReadyToOffer(record.origin, sample, unknown_data=has_data and facts.settings.unknown_data == "Publish")

    # The volume is new to this node, or has been absent. If it is unchanged since it left, it need not be blank,
    # because its last cleaner may have left bytes on it.
    earlier = record.sample
    if earlier and (sample.digest or sample.counts_with(earlier)):
        return _offer_unread(facts, sample)
    just_built = eligibility.is_a_slice(facts) and not earlier
    if just_built and eligibility.wanted_by(facts) and not (sample.digest or record.claims):
        return s.ReadyToOffer(Origin.WIPED, sample)  # the sample has both of its ends, so they are not read again
    read_whole = not just_built and is_read_whole_when_new(facts)
    if read_whole and _is_device(facts) and facts.settings.wipes_unknown_data:  # a wipe is quicker than that reading
        if isinstance(reason := why_hold_unknown_data(facts), s.Needs):
            return reason
        if not reason:
            return _to_wipe(facts)
    if situation := _offer_if_blank(facts, sample, read_whole):
        return situation
    if isinstance(reason := why_hold_unknown_data(facts), s.Needs):
        return reason
    if reason:
        return _hold(facts, reason)
    if facts.settings.wipes_unknown_data:
        return _to_wipe(facts)
    return s.ReadyToOffer(Origin.ACCEPTED, sample, unknown_data=True)


def while_on_offer(facts: VolumeFacts, record: Record, pv: PersistentVolume) -> s.Situation:
    if record.holds is Contents.KEPT:
        return s.Available()
    if record.origin is not Origin.UNKNOWN and record.sample and facts.last_sample in (None, record.sample):
        return s.Available()
    if not isinstance(sample := fresh_sample(facts), Sample):
        return sample
    if was_written(facts, record, sample):
        return _hold_if_still_free(facts, pv, Reason.WRITTEN_WHILE_FREE)
    if record.origin is not Origin.UNKNOWN:
        return s.Available() if sample == record.sample else s.Sampled(record.origin, sample)

    # The PV was already Available when this ledger first saw it, so its volume has never been checked.
    if not isinstance(has_data := _adopted_with_data(facts, pv, sample), bool):
        return has_data
    if has_data:
        if isinstance(reason := why_hold_unknown_data(facts), s.Needs):
            return reason
        if reason:
            return _hold_if_still_free(facts, pv, reason)
        if facts.settings.wipes_unknown_data:
            return _to_wipe(facts)
    return s.Sampled(Origin.ACCEPTED if has_data or _is_device(facts) else Origin.BLANK, sample)


def why_hold_unknown_data(facts: VolumeFacts) -> Reason | s.Needs | None:
    """Why a volume with unknown data must be held.

    None means that its class's unknownData setting offers or wipes it.
    """
    if facts.fetched.searched is None:  # the data may be that of a claim whose PV the agent cannot see
        return s.Needs(Fact.SEARCHED)
    if facts.fetched.other_pvs is None:
        return s.Needs(Fact.OTHER_PVS)
    return Reason.DISK_OF_OTHER_PV if facts.fetched.other_pvs else eligibility.reason_to_hold_unknown_data(facts)


def was_written(facts: VolumeFacts, record: Record, sample: Sample) -> bool:
    """Whether anything wrote to the volume. With no earlier sample, this can tell only if it was known to be blank."""
    if record.sample:
        return sample.shows_write_since(record.sample)
    left_blank = not _is_device(facts) or record.last_wipe.startswith(_LEVELS_THAT_READ_AS_ZERO)
    return record.origin in (Origin.BLANK, Origin.WIPED) and left_blank and sample.shows_write_since(Sample())


def _offer_if_blank(facts: VolumeFacts, sample: Sample, read_whole: bool) -> s.Situation | None:
    """Decides on a volume that is blank, or may be. Returns None if the volume has data."""
    if (blank := is_blank(facts)) is True and _is_device(facts):
        if not read_whole and eligibility.is_a_slice(facts):
            # No other PV can know of a volume that was just made for a claim, so its wipe needs no search for one.
            return s.ReadyToOffer(Origin.WIPED if eligibility.wanted_by(facts) else Origin.BLANK, sample)
        if not read_whole or facts.fetched.other_pvs != ():
            return _offer_unread(facts, sample)
        if isinstance(read := facts.fetched.all_zero, Skip) and read.reason is SkipReason.READING:
            return s.BeingRead()
        blank = once_read(facts, Fact.ALL_ZERO, read)
    if not isinstance(blank, bool):
        return blank
    return s.ReadyToOffer(Origin.BLANK, sample) if blank else None


def _offer_unread(facts: VolumeFacts, sample: Sample) -> s.Situation:
    """Offers a volume that was not read in full, unless another PV in the cluster keeps a PVC's data on it."""
    if facts.fetched.other_pvs is None:
        return s.Needs(Fact.OTHER_PVS)
    return _hold(facts, Reason.DISK_OF_OTHER_PV) if facts.fetched.other_pvs else s.ReadyToOffer(Origin.ACCEPTED, sample)


def _adopted_with_data(facts: VolumeFacts, pv: PersistentVolume, sample: Sample) -> bool | s.Situation:
    """Whether the volume of an adopted Available PV has data.

    Upstream's cleaners leave arbitrary bytes on a device but no filesystem signature, so only a signature counts. A
    class's own cleaner may leave anything, so there not even a signature counts.
    """
    if not _is_device(facts):
        return bool(sample.digest)
    if claim_in(stamp_on(pv)):
        return True  # a claim had it under this very PV, and no wipe has followed
    if not sample.digest or facts.settings.has_own_block_cleaner:
        return False
    return once_read(facts, Fact.SIGNATURE, facts.fetched.signature)


def _hold_if_still_free(facts: VolumeFacts, pv: PersistentVolume, reason: Reason) -> s.Situation:
    """Asks the server first, because the data may be from a PVC whose binding the watch has not reported yet."""
    if facts.fetched.server_version is None:
        return s.Needs(Fact.SERVER_VERSION)
    return _hold(facts, reason) if facts.fetched.server_version == pv.version else s.Unsettled()


def _hold(facts: VolumeFacts, reason: Reason) -> s.Situation:
    return s.FreeWithData(reason, facts.placeholder(None))


def _to_wipe(facts: VolumeFacts) -> s.Situation:
    """The made-up claimRef has the same UID at each try, so that a refused write counts as a repeat and backs off."""
    assert facts.pv_record
    return s.UnknownDataToWipe(placeholder(UNKNOWN_DATA, facts.pv_record.stamp, facts.path))


def _is_device(facts: VolumeFacts) -> bool:
    return facts.volume is not None and facts.volume.kind == BLOCK
