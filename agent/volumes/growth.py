"""Whether a bound PV can have the size that its claim asks for. Nothing here has effects.

The agent grows only the volumes of an on-demand pool, and an operator grows any other. Either way the PV gets its new
size only once the volume has it, because the kubelet reports success even if nothing has grown.
"""

from agent.volumes import eligibility, situations
from agent.volumes.actions import Step
from agent.volumes.facts import VolumeFacts
from common.runtime.units import format_bytes


def may_expand(step: Step) -> bool:
    """Whether the claim asks for more, or may do so unseen because no controller labels claims for the watch."""
    facts, pv = step.facts, step.facts.pv
    if not (pv and pv.phase == "Bound" and isinstance(step.situation, situations.Bound | situations.Sampled)):
        return False
    if facts.snapshot.config.on_demand_classes:
        return facts.growing_claim is not None
    storage_class = facts.snapshot.classes.get(pv.storage_class)
    return storage_class is not None and storage_class.allows_expansion


def why_not_expanded(facts: VolumeFacts, size: int) -> str:
    """Why the claim cannot have that size. It is empty if the volume has that size, or is about to."""
    asked, entry = format_bytes(size), facts.entry
    if not (entry and facts.volume and facts.same_volume) or facts.overlaps or entry.fault:
        return f"it cannot have {asked} while the disk at {facts.path} is unhealthy; see kubectl localpv explain"
    if facts.capacity >= size:
        return ""
    where = f"{facts.path} on {facts.snapshot.node.name}"
    move = f"move it with kubectl localpv move --size {asked}"
    if eligibility.order_of(facts):
        problem = entry.prepared.growth_problem if entry.prepared else ""
        return problem and f"it asks for {asked}, but {where} cannot grow, since {problem}. You can also {move}"
    has = f"it asks for {asked}, but {where} has {format_bytes(facts.capacity)}"
    if eligibility.is_a_slice(facts):
        return f"{has}, and a slice cannot grow; {move}"
    return f"{has}, and the agent cannot grow it; the claim follows if you enlarge that disk, or you can {move}"
