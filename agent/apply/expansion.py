"""Answers a claim that asks for more, in a class with allowVolumeExpansion. The agent itself grows no disk.

If the volume has grown enough, the PV gets its new size. The kubelet then updates the claim, and grows the filesystem
that it made on a device. No watch brings a node's own claims, so they are read by name now and then.
"""

from agent.model.volume import capacity
from agent.plan import situations
from agent.plan.actions import Step
from common.contract.objects import Claim
from common.runtime.units import format_bytes

ASK_EVERY = 5.0  # at the most; an idle agent asks at each rescan


def may_expand(step: Step) -> bool:
    facts = step.facts
    storage_class = facts.snapshot.classes.get(facts.pv.storage_class) if facts.pv else None
    in_use = (
        isinstance(step.situation, situations.Bound | situations.Sampled)
        and facts.pv is not None
        and facts.pv.phase == "Bound"
    )
    return in_use and storage_class is not None and storage_class.allows_expansion


def obstacle(step: Step, claim: Claim) -> str:
    """Why the claim cannot have the size that it asks for, or nothing."""
    facts, asked = step.facts, format_bytes(claim.size)
    if not (facts.volume and facts.same_volume) or facts.overlaps or (facts.entry and facts.entry.fault):
        return f"it cannot have {asked} while the disk at {facts.path} is unhealthy; see kubectl localpv explain"
    if (size := capacity(facts.volume.size)) < claim.size:
        where = f"{facts.path} on {facts.snapshot.node.name}"
        return f"it asks for {asked}, but {where} has {format_bytes(size)}; grow that disk, and the claim follows"
    return ""
