"""What the server must confirm before a whole drive or a group is destroyed. These are live reads, never a cache."""

from collections.abc import Collection, Iterable

from agent.cluster.lookups import live_claim
from agent.cluster.other_pvs import OtherPvs
from agent.model.ownership import keeps_data
from agent.model.volume import Marks
from agent.model.wipe import Refused
from agent.plan.messages import describe_other_pv
from common.contract.volume import ClaimRef
from common.kube.api import Api


def no_pv_has_it(other_pvs: OtherPvs, marks: Marks, paths: Collection[str]) -> None:
    """A free PV of another node is only what is left from before the drive was moved, so that does not count."""
    for pv in other_pvs.on_this_node(marks, paths):
        raise Refused(f"{pv.name} is still on it")
    for pv in filter(keeps_data, other_pvs.search(marks)):
        raise Refused(f"it is the disk of {describe_other_pv(pv)}; to give up that data, delete its claim and that PV")


def no_claim_is_left(api: Api, claims: Iterable[ClaimRef]) -> None:
    for reference in claims:
        if claim := live_claim(api, reference):
            way_out = f"kubectl delete pvc -n {claim.namespace} {claim.name}"
            raise Refused(f"the claim {claim} still exists; to give up its data, run {way_out}")
