"""Whether what a PV says can be believed. The API can show the past, and then the ledger outranks it.

The agent stamps each PV that has a claim with that claim's UID and whether the policy is Retain, and keeps the same
stamp in the ledger. An operator's edit leaves the stamp alone. A restored etcd or an old manifest brings an earlier
stamp, or none. So a change that gives data away counts only if the PV carries the ledger's stamp.
"""

from enum import Enum, auto

from agent.model.lifecycle import Record, Retention, Wiped, Wiping
from common.contract import names
from common.contract.volume import NOT_OFFERED, PersistentVolume

_RETAIN = "/Retain"


class Evidence(Enum):
    CONSISTENT = auto()
    # The PV is older than what the ledger knows of its volume.
    FROM_THE_PAST = auto()
    # The policy is Delete, though the data was to be kept and nobody can have decided otherwise since.
    RETAIN_UNDONE = auto()
    # The policy went from Retain to Delete. That is an operator's decision, unless a webhook forces it.
    RETAIN_LIFTED = auto()
    # The claimRef went straight from one claim to another. That is a hand-over, unless the first still needs the PV.
    CLAIM_SWITCHED = auto()


def stamp_for(claim_uid: str, policy: str) -> str:
    return claim_uid + _RETAIN if policy == "Retain" else claim_uid


def stamp_on(pv: PersistentVolume) -> str:
    return pv.annotations.get(names.LAST_CLAIM, "")


def says_retain(stamp: str) -> bool:
    return stamp.endswith(_RETAIN)


def weigh(record: Record, pv: PersistentVolume) -> Evidence:
    """Compares a PV with the record of the volume that it stands for."""
    if record.claim and record.claim.uid == pv.claim_uid:
        bound_again = pv.phase == "Bound" and isinstance(record.state, Wiping | Wiped)
        return Evidence.FROM_THE_PAST if bound_again else _weigh_policy(record, pv)
    if record.pv_uid != pv.uid and (record.pv_uid or record.has_data):
        return Evidence.FROM_THE_PAST  # it is not the PV that the ledger knows, or is making
    if isinstance(record.state, Wiped):
        return Evidence.CONSISTENT  # there is nothing left to give away
    if not _has_latest_stamp(record, pv) or record.retention is Retention.REQUESTED:
        return Evidence.FROM_THE_PAST
    if pv.released and record.last_wipe not in ("", pv.annotations.get(names.WIPED)):
        return Evidence.FROM_THE_PAST  # it was saved before it had a stamp, but names an earlier wipe
    if record.has_data and pv.claim == NOT_OFFERED:
        return Evidence.FROM_THE_PAST  # only the agent sets this claimRef, and never over a claim's data
    return Evidence.CLAIM_SWITCHED if record.has_data and pv.claim_uid else Evidence.CONSISTENT


def _has_latest_stamp(record: Record, pv: PersistentVolume) -> bool:
    """An operator may set Retain and hand the volume on before the agent has stamped that change of policy."""
    if record.has_data and record.retention is not Retention.CONFIRMED:
        return stamp_on(pv).removesuffix(_RETAIN) == record.stamp.removesuffix(_RETAIN)
    return stamp_on(pv) == record.stamp


def _weigh_policy(record: Record, pv: PersistentVolume) -> Evidence:
    if pv.policy != "Delete":
        return Evidence.CONSISTENT
    if record.retention is Retention.REQUESTED:
        return Evidence.RETAIN_UNDONE
    # If another PV has stood for the volume meanwhile, nobody looked at who changed this one.
    if stamp_on(pv) == record.stamp and says_retain(record.stamp) and record.pv_uid in ("", pv.uid):
        return Evidence.RETAIN_LIFTED
    return Evidence.RETAIN_UNDONE if record.retention is Retention.CONFIRMED else Evidence.CONSISTENT


def is_tracked(record: Record, pv: PersistentVolume) -> bool:
    """Whether the record may simply follow this state of the PV. Any other is for `classify` to judge."""
    if pv.version < record.version:
        return False  # this view is stale, or etcd was restored
    just_created = not record.pv_uid and record.pv_name == pv.name
    return (record.pv_uid == pv.uid or just_created) and weigh(record, pv) is Evidence.CONSISTENT
