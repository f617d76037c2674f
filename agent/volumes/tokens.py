"""Tells an operator's edit of a PV from an old state that an etcd restore or an old manifest has brought back.

Every PV has the annotation `last-claim`, called its stamp, which contains a random token. The PV's record in the ledger
has the same stamp, with the claimRef and reclaim policy. An operator's edit leaves the stamp alone, so a PV with the
current stamp and another claimRef or policy is a request. The agent accepts the request once, and then replaces the
token. Until the new token has been seen on the PV, the previous one still counts for changes that cannot expose or
destroy data. A PV with any other stamp is "from the past". Nothing here looks at a disk.
"""

import re
import uuid
from dataclasses import replace
from enum import Enum, auto

from agent.volumes.record import PvRecord
from common.contract import names
from common.contract.conditions import Health
from common.contract.ownership import PROVISIONER
from common.contract.stamp import RETAIN, claim_in, stamp_on
from common.contract.volume import ClaimRef, PersistentVolume

UNKNOWN_DATA = ClaimRef(PROVISIONER, "unknown-data")  # a PV is released by this so that a new disk is wiped
_HAS_TOKEN = re.compile(r"[^/]*/[0-9a-f]{16}(/Retain)?")


class Verdict(Enum):
    AGREES = auto()
    ACCEPTED = auto()  # a change that needs no further check
    LIFTS_RETAIN = auto()  # a request, unless a webhook forces the policy
    SWITCHES_CLAIM = auto()  # a request to hand the volume on, unless the first claim still needs the PV
    UNDOES_RETAIN = auto()  # only the policy is from the past
    FROM_THE_PAST = auto()


def weigh(record: PvRecord, pv: PersistentVolume) -> Verdict:
    stamp, claim = stamp_on(pv), claim_of(pv)
    same_claim = claim == record.claim
    if same_claim and pv.policy == record.policy:
        return Verdict.AGREES
    lifts_retain = record.policy == "Retain" and pv.policy != "Retain"
    if not same_claim and pv.claim_uid and pv.claim_uid == claim_in(record.stamp) and pv.policy != "Retain":
        return Verdict.FROM_THE_PAST  # an old manifest has put back the PVC whose data was handed on
    if stamp == record.stamp and record.previous_stamp is None:
        if record.claim and record.claim.uid and pv.claim_uid and not same_claim:
            return Verdict.SWITCHES_CLAIM
        return Verdict.LIFTS_RETAIN if lifts_retain and pv.claim_uid else Verdict.ACCEPTED
    # The stamp is old, or the new one has not been seen yet. Accept only safe changes: a first binding, and Retain.
    is_recent = stamp in (record.stamp, record.previous_stamp)
    if not same_claim and not (is_recent and _is_first_binding(record.claim, claim)):
        return Verdict.FROM_THE_PAST
    is_new_and_free = is_recent and not record.previous_stamp and not claim and not claim_in(record.stamp)
    return Verdict.UNDOES_RETAIN if lifts_retain and not is_new_and_free else Verdict.ACCEPTED


def _is_first_binding(before: ClaimRef | None, after: ClaimRef | None) -> bool:
    return after is not None and bool(after.uid) and before in (None, replace(after, uid=""))


def observed(record: PvRecord, pv: PersistentVolume, nonce: str) -> PvRecord:
    """The record after seeing this state of its PV, if that agrees or is accepted without a check."""
    verdict = weigh(record, pv)
    has_the_stamp = stamp_on(pv) == record.stamp
    if verdict is Verdict.ACCEPTED or (verdict is Verdict.AGREES and record.spent):
        return accepted(record, pv, nonce)
    if verdict is Verdict.UNDOES_RETAIN and claim_of(pv) != record.claim:
        # The first binding counts, though the policy that came with it does not.
        return put_right(record, pv, claim_of(pv), "", nonce)
    if verdict is not Verdict.AGREES:
        return replace(record, spent=True) if has_the_stamp and not record.spent else record
    if has_the_stamp and record.previous_stamp is not None:
        return replace(record, previous_stamp=None, version=pv.version)
    if not has_the_stamp and record.previous_stamp != stamp_on(pv):  # an old stamp, but the spec agrees
        return accepted(record, pv, nonce)
    return record


def accepted(record: PvRecord, pv: PersistentVolume, nonce: str) -> PvRecord:
    """The PV's claimRef and policy now count, and it gets a new token."""
    claim = claim_of(pv)
    if claim != record.claim:
        record = replace(record, replaced="", original="")
    still_held = (claim, pv.policy) == (record.claim, record.policy)
    return _renewed(replace(record, held=record.held if still_held else ""), pv, claim, pv.policy, nonce)


def put_right(record: PvRecord, pv: PersistentVolume, claim: ClaimRef | None, held: str, nonce: str) -> PvRecord:
    """The PV is to get that claimRef and the policy Retain. Trying the same again needs no new token."""
    is_retry = (record.claim, record.policy, record.previous_stamp) == (claim, "Retain", stamp_on(pv))
    if is_retry and not record.spent:
        return replace(record, held=record.held or held)
    if claim != record.claim:
        record = replace(record, replaced="", original="", held="")
    return _renewed(replace(record, held=record.held or held), pv, claim, "Retain", nonce)


def for_new_pv(name: str, identity: str, claim: ClaimRef | None, policy: str, held: str, nonce: str) -> PvRecord:
    claim = claim if claim and claim.uid else None
    stamp = _stamp(claim.uid if claim else "", claim is not None and policy == "Retain", nonce, name, identity)
    return PvRecord(name=name, identity=identity, claim=claim, policy=policy, stamp=stamp, previous_stamp="", held=held)


def adopted(pv: PersistentVolume, identity: str) -> PvRecord:
    """The record of a PV that the ledger does not know. Its stamp shows whether a Retain has just been lifted."""
    stamp = stamp_on(pv)
    was_retained = pv.claim_uid and claim_in(stamp) == pv.claim_uid and stamp.endswith(RETAIN)
    policy = "Retain" if was_retained else pv.policy
    record = with_annotations(PvRecord(identity=identity, claim=claim_of(pv), policy=policy, stamp=stamp), pv)
    # A hold is written with a stamp for its claimRef and Retain, so any other stamp comes from an old manifest.
    was_held = pv.claim_uid and pv.annotations.get(names.HELD_FOR) == pv.claim_uid
    if was_held and _HAS_TOKEN.fullmatch(stamp) and not was_retained:
        return replace(record, policy="Retain", previous_stamp=stamp, spent=True)
    return record


def with_annotations(record: PvRecord, pv: PersistentVolume) -> PvRecord:
    """Copies into the record what only the PV's annotations have, as after a reinstall or a ledger migration."""
    if claim_of(pv) == record.claim:
        replaced = pv.health.message if pv.health.code == Health.REPLACED else ""
        record = replace(record, policy="Retain") if pv.held and not record.stamp else record  # format 1 kept no policy
        record = replace(record, held=pv.held, replaced=replaced, original=pv.annotations.get(names.REPLACED_DISK, ""))
    return replace(record, name=pv.name, spent=not _HAS_TOKEN.fullmatch(record.stamp))


def placeholder(last: ClaimRef | None, nonce: str, path: str) -> ClaimRef:
    """The claimRef of a volume that is held for no living claim. It has a UID that no claim has."""
    return replace(last or ClaimRef(PROVISIONER, "held"), uid=str(uuid.UUID(names.digest(nonce, path))))


def claim_of(pv: PersistentVolume) -> ClaimRef | None:
    """The PV's claimRef, or None if it has none or has the agent's NOT_OFFERED."""
    return None if pv.unclaimed else pv.claim


def _renewed(record: PvRecord, pv: PersistentVolume, claim: ClaimRef | None, policy: str, nonce: str) -> PvRecord:
    uid = claim.uid if claim else ""
    stamp = _stamp(uid or claim_in(record.stamp), bool(uid) and policy == "Retain", nonce, record.stamp, pv.name)
    return replace(
        record, claim=claim, policy=policy, stamp=stamp, previous_stamp=stamp_on(pv), spent=False, version=pv.version
    )


def _stamp(claim_uid: str, retained: bool, nonce: str, *unique: str) -> str:
    """The nonce is random, and new at each pass."""
    return f"{claim_uid}/{names.digest(nonce, *unique)[:16]}{RETAIN if retained else ''}"
