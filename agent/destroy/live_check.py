"""What the API server must confirm just before a tenant's data is destroyed. These are live reads, never a cache.

A wipe, an erase, and the building and removal of a pool all ask the same two things: that no claim is left that may
have data there, and that no PV stands for it which does not allow this. Each raises Refused otherwise.
"""

import posixpath
from collections.abc import Collection, Iterable

from agent.cluster.other_pvs import OtherPvs
from agent.cluster.view import live_claim, pvs_of_shared_volume
from agent.model.pvs import describe_other_pv, keeps_data
from agent.model.volume import Marks
from agent.model.wipe import Refused, WipeRequest
from common.contract import names
from common.contract.stamp import stamp_on
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.resources import VOLUMES


def before_wipe(api: Api, request: WipeRequest) -> None:
    """The volume's own PV comes last, to keep the time between that read and the wipe short."""
    no_claim_is_left(api, (*request.earlier_claims, request.claim), request.pv_name)
    for peer in pvs_of_shared_volume(api, request.identity) if request.shared else ():
        if peer.uid != request.pv_uid:
            raise Refused(f"{peer.name} is a PV for the same shared disk; delete that PV")
    document = api.get(VOLUMES, request.pv_name)
    pv = PersistentVolume.decode(document) if document else None
    if request.pv_deleted:
        if pv and (pv.uid == request.pv_uid or posixpath.normpath(pv.path) == request.host_path):
            raise Refused(f"{request.pv_name} still exists, although it was seen deleted")
    elif not (pv and request.allowed_by(pv) and posixpath.normpath(pv.path) == request.host_path):
        raise Refused(f"{request.pv_name} is no longer released with policy Delete")
    elif request.stamps and stamp_on(pv) not in ("", *request.stamps):
        raise Refused(f"{request.pv_name} has just been changed by a backup or an old manifest")
    elif names.NODE not in pv.labels:
        raise Refused(f"{request.pv_name} has lost the agent's label, so the agent would not notice a change to it")


def before_destroying(
    other_pvs: OtherPvs, marks: Marks, paths: Collection[str], claims: Iterable[ClaimRef] = ()
) -> None:
    """For a drive or a pool, which may have no PV at all.

    A free PV of another node is only what is left from before the drive was moved, so that does not count.
    """
    no_claim_is_left(other_pvs.api, claims)
    for pv in other_pvs.on_this_node(marks, paths):
        raise Refused(f"{pv.name} is still on it")
    for pv in filter(keeps_data, other_pvs.search(marks)):
        raise Refused(f"it is the disk of {describe_other_pv(pv)}; to give up that data, delete its claim and that PV")


def no_claim_is_left(api: Api, claims: Iterable[ClaimRef], pv_name: str = "") -> None:
    """Before the wipe of that PV, it is enough that a claim has been bound to another one that still exists."""
    for reference in claims:
        claim = live_claim(api, reference)
        has_moved = claim and pv_name and claim.phase == "Bound" and claim.volume != pv_name
        if claim and not (has_moved and api.get(VOLUMES, claim.volume)):
            way_out = f"kubectl delete pvc -n {claim.namespace} {claim.name}"
            raise Refused(f"the claim {claim} still exists; to give up its data, run {way_out}")
