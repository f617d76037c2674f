"""Lifting the start-up taint, which keeps pods off a node until its volumes are there."""

from collections import Counter
from collections.abc import Sequence

import structlog

from agent.host.disk import Skip
from agent.plan.actions import Keep, Step, Wipe
from agent.plan.world import World
from common.kube.api import Api
from common.kube.resources import NODES

log = structlog.get_logger()


def is_tainted(world: World) -> bool:
    return world.config.remove_taint and any(taint["key"] == world.config.taint_key for taint in world.node.taints)


def missing_volumes(world: World, steps: Sequence[Step]) -> list[str]:
    usable = Counter(
        pv.storage_class
        for step in steps
        if (pv := step.slot.pv) and step.slot.ours and not (step.health or pv.held or pv.deleting)
    )
    return [
        f'the start-up taint stays: class "{name}" has {usable[name]} of its minVolumes of {settings.min_volumes}'
        for name, settings in world.config.classes.items()
        if usable[name] < settings.min_volumes
    ]


def all_published(steps: Sequence[Step]) -> bool:
    return all(isinstance(step.action, Keep | Skip | Wipe) for step in steps)


def lift(api: Api, world: World) -> None:
    node, key = world.node, world.config.taint_key
    others = [taint for taint in node.taints if taint["key"] != key]
    # The patch replaces the whole list, so it must not land on a Node that has changed since.
    api.patch(NODES, node.name, {"metadata": {"resourceVersion": str(node.version)}, "spec": {"taints": others}})
    log.info("lifted the start-up taint", key=key)
