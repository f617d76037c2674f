"""The reasons for which `release` refuses a volume. Each function returns the reason, or nothing."""

from dataclasses import replace

from common.contract.objects import Claim
from common.contract.volume import NOT_OFFERED, PersistentVolume
from kubectl_localpv.classify import fit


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
    if volume.claim_uid and volume.policy == "Delete":
        return f"{name} has the policy Delete, so its wipe may have begun and its data cannot be handed on"
    if recipient and recipient.volume not in ("", name):
        return f"{recipient} already has the volume {recipient.volume}; name another claim, or delete that one first"
    if recipient and (problems := fit.mismatches(replace(recipient, volume=name), volume)):
        return f"{recipient} could not bind {name}, which {' and '.join(problems.values())}; correct the claim"
    return ""
