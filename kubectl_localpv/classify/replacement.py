"""The reasons for which `replace` refuses a claim, and its warnings. Nothing here has effects."""

from collections.abc import Iterator
from dataclasses import replace

from common.contract import names
from common.contract.objects import Claim
from common.contract.replacement import DEAD, Workload, is_dead
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen
from kubectl_localpv.classify import fit
from kubectl_localpv.model.holder import Liveness
from kubectl_localpv.model.storage import Storage
from kubectl_localpv.text import listing


@frozen(kw_only=True)
class Case:
    claim: Claim
    volume: PersistentVolume
    workload: Workload
    liveness: Liveness

    @property
    def node(self) -> str:
        return self.volume.annotations.get(names.NODE_NAME, "")

    @property
    def agent_is_live(self) -> bool | None:
        """None if there is no Lease to tell by."""
        return self.liveness.of(self.node, self.volume.storage_class)

    @property
    def stakes(self) -> object:
        """The user's consent ends if any of this changes."""
        volume, pods = self.volume, {pod.name for pod in self.workload.pods}
        return self.claim.uid, volume.uid, volume.policy, is_dead(volume), pods


def objections(case: Case) -> Iterator[str]:
    """Each of these needs --force."""
    name, health = case.volume.name, case.volume.health
    if not health:
        yield f"{name} is healthy, as far as any agent has reported"
    elif health.code not in DEAD:
        yield f"{name} is {health.code}, so its data may be whole: {health.message}"
    elif why := case.volume.annotations.get(names.RECOVERABLE):
        yield f"{name} is {health.code}, but its data may be whole: {why}"
    elif not is_dead(case.volume):
        yield f"{name} is a shared disk, which may be {health.code} only on {case.node}"
    elif case.agent_is_live is False:
        yield f"{case.node} has no live agent, so {name} may have recovered since it was reported {health.code}"
    if down := case.workload.replicas_down:
        yield f"not every other replica is ready ({listing(down)}), so this one's data may still be needed"


def warnings(case: Case, storage: Storage) -> Iterator[str]:
    claim, workload = case.claim, case.workload
    if case.agent_is_live is None and case.volume.health:
        yield f"no Lease shows that the agent on {case.node} is live, so its report may be out of date"
    if not workload.made_again_by:
        yield f"nothing will make the claim {claim} again, unless an operator does; no StatefulSet's replica has it"
    if bare := [pod.name for pod in workload.pods if not pod.controller]:
        yield f"nothing will make these pods again, because they have no controller: {listing(bare)}"
    others = [storage.claims[name] for name in workload.other_claims if name in storage.claims]
    if dead := [c.name for c in others if c.volume in storage.volumes and is_dead(storage.volumes[c.volume])]:
        yield f"other replicas have dead volumes too, so there may be no good copy of the data: {listing(dead)}"
    if workload.made_again_by and is_dead(case.volume) and not _has_spare(case, storage):
        name = claim.storage_class
        lack = f"no pool of the class {name} has room for a new volume" if storage.is_on_demand(name) else ""
        yield f"{lack or f'no free volume of the class {name} fits'}, so the pod will be Pending until there is one"


def _has_spare(case: Case, storage: Storage) -> bool:
    """The pod's other claims keep it on their node."""
    fresh = replace(case.claim, volume="", uid="")
    used = {name for pod in case.workload.pods for name in pod.claims} - {fresh.name}
    nodes = fit.pinned_nodes([storage.claims[name] for name in used if name in storage.claims], storage)
    if any(fit.made_on_demand([fresh], node, storage) for node in nodes):
        return True
    spares = (v for v in storage.of_class(fresh.storage_class) if fit.is_free(v, fresh))
    return any(not fit.mismatches(fresh, v) and any(fit.reaches(node, v) for node in nodes) for v in spares)
