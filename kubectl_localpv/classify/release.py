"""The reasons for which a PV cannot be released or restored now. Each function returns the reason, or nothing."""

from dataclasses import replace

from common.contract import names
from common.contract.objects import Claim
from common.contract.stamp import RETAIN, stamp_on
from common.contract.volume import NOT_OFFERED, PersistentVolume
from kubectl_localpv.classify import fit
from kubectl_localpv.model import own_names

RETAIN_PATCH = '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'


def against_release(volume: PersistentVolume, claim: Claim | None) -> str:
    """`claim` is the one that has the name in the PV's claimRef. The phase lags, so the claim itself decides."""
    name = volume.name
    if volume.deleting:
        return f"{name} is being deleted; see kubectl localpv explain pv/{name}"
    if not volume.claim:
        return f"{name} is already available; there is nothing to release"
    if volume.claim == NOT_OFFERED:
        return f"the agent is publishing {name} or has withdrawn it; see kubectl localpv explain pv/{name}"
    if claim and claim.uid == volume.claim_uid and claim.volume in ("", name):
        return f"{name} belongs to the claim {claim}, which still exists; delete the claim first"
    return ""


def against_wipe(volume: PersistentVolume) -> str:
    if not volume.claim_uid:
        return f"{volume.name} is set aside for {volume.claim}; to wipe it, let a claim bind it, then delete the claim"
    if not volume.published:
        return f"no agent published {volume.name}, so none would wipe it; empty {volume.path}, then use --keep-data"
    return ""


def against_hand_over(volume: PersistentVolume, recipient: Claim | None) -> str:
    name = volume.name
    if volume.claim_uid and volume.policy == "Delete" and not volume.wipe_at:
        return f"{name} has the policy Delete, so its wipe may have begun and its data cannot be handed on"
    if recipient and recipient.volume not in ("", name):
        return f"{recipient} already has the volume {recipient.volume}; name another claim, or delete that one first"
    if recipient and (problems := fit.mismatches(replace(recipient, volume=name), volume)):
        return f"{recipient} could not bind {name}, which {' and '.join(problems.values())}; correct the claim"
    return ""


def is_of_a_move(volume: PersistentVolume) -> bool:
    return volume.claim is not None and volume.claim.name.startswith(own_names.MOVE_PREFIX)


def may_be_partly_wiped(volume: PersistentVolume) -> bool:
    """The agent removes the deadline from a PV before it begins to wipe it."""
    return volume.released and volume.policy == "Delete" and volume.published and not volume.wipe_at


def against_restore(volume: PersistentVolume, claim: Claim | None, begun: bool) -> str:
    """`claim` is the one that has the name in the PV's claimRef. `begun` says that a restore of it was interrupted."""
    name = volume.name
    if volume.deleting:
        return f"{name} is being deleted; see kubectl localpv explain pv/{name}"
    if may_be_partly_wiped(volume):
        return (
            f"{name} is released with the policy Delete and has no deadline, so its wipe may have begun and "
            f"{volume.claim} cannot be restored; the class setting wipeAfter leaves time for that"
        )
    if not volume.claim or volume.unclaimed or not (volume.claim_uid or begun):
        return f"{name} has no deleted claim to restore; see kubectl localpv explain pv/{name}"
    hand_over = f"kubectl localpv release {name} --keep-data --claim NAMESPACE/NAME"
    if is_of_a_move(volume):
        return f"{name} last had a temporary claim of a move; to give it to a claim, run {hand_over}"
    if volume.claim.is_made_up and volume.held:
        return f"it is not known whose data {name} has; to give it to a claim, run {hand_over}"
    if claim and claim.uid == volume.claim_uid and not claim.deleting and not begun:
        return f"{name} is bound to {claim}, which has not been deleted"
    return ""


def awaited_stamp(volume: PersistentVolume) -> str:
    """The agent accepts one edit of a PV's claimRef or policy, and then writes a new stamp. The next waits for it."""
    if not (stamp := stamp_on(volume)):
        return ""
    retained = bool(volume.claim_uid) and volume.policy == "Retain"
    if stamp.startswith(volume.claim_uid) and stamp.endswith(RETAIN) == retained:
        return ""
    return f"the agent on {volume.annotations.get(names.NODE_NAME)} has not seen the last change to {volume.name}"
