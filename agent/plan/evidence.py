"""Whether what a PV says can be believed. The API can show the past, and then the ledger outranks it.

The agent stamps each PV that has a claim with that claim's UID and whether the policy is Retain, and keeps the same
stamp in the ledger. An operator's edit leaves the stamp alone. A restored etcd or an old manifest brings an earlier
stamp, or none. So a change that gives data away counts only if the PV carries the ledger's stamp.
"""

from enum import Enum, auto

from agent.model.lifecycle import Record, Retention, Wiped, Wiping
from agent.plan.stamps import claim_in, says_retain, stamp_on, without_policy
from common.contract import names
from common.contract.volume import NOT_OFFERED, PersistentVolume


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
    # The PV has a claim, and looks like a manifest from an earlier use. It is one unless that claim exists.
    CLAIM_IN_DOUBT = auto()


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
    if _recalls_an_earlier_use(record, pv):
        return Evidence.CLAIM_IN_DOUBT
    if record.has_data and pv.claim == NOT_OFFERED:
        return Evidence.FROM_THE_PAST  # only the agent sets this claimRef, and never over a claim's data
    return Evidence.CLAIM_SWITCHED if record.has_data and pv.claim_uid else Evidence.CONSISTENT


def _recalls_an_earlier_use(record: Record, pv: PersistentVolume) -> bool:
    """Whether a claimed PV names an earlier wipe or an earlier claim of a volume that has been on offer since.

    Its phase tells nothing, because an old manifest leaves that as it was until Kubernetes has looked at the PV.
    """
    if record.has_data or not pv.claim_uid:
        return False
    if stamp := stamp_on(pv):  # It is the latest, so this PV was freed by hand and names no newer wipe.
        return claim_in(stamp) == pv.claim_uid
    return pv.claim in record.claims or record.last_wipe not in ("", pv.annotations.get(names.WIPED))


def _has_latest_stamp(record: Record, pv: PersistentVolume) -> bool:
    """An operator may set Retain and hand the volume on before the agent has stamped that change of policy."""
    if record.has_data and record.retention is not Retention.CONFIRMED:
        return without_policy(stamp_on(pv)) == without_policy(record.stamp)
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


def restored_after_wipe(record: Record, pv: PersistentVolume) -> bool:
    """Whether a bound PV has yet to say that it comes from a backup, and that its volume has been emptied since.

    The record follows such a PV before the warning is written, and that write can fail. It also brings the new stamp.
    """
    if pv.phase != "Bound" or pv.held or not stamp_on(pv):
        return False
    untold = record.emptied and claim_in(record.stamp) == pv.claim_uid and stamp_on(pv) != record.stamp
    return untold or weigh(record, pv) is Evidence.FROM_THE_PAST


def is_tracked(record: Record, pv: PersistentVolume) -> bool:
    """Whether the record may simply follow this state of the PV. Any other is for disputes.py to judge."""
    if pv.version < record.version:
        return False  # this view is stale, or etcd was restored
    just_created = not record.pv_uid and record.pv_name == pv.name
    return (record.pv_uid == pv.uid or just_created) and weigh(record, pv) is Evidence.CONSISTENT
