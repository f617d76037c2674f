"""Lifting the start-up taint, which keeps pods off a node until its volumes are there."""

from collections import Counter
from collections.abc import Sequence

import structlog

from agent.apply.retries import RetryKey
from agent.apply.writer import Write
from agent.model.reasons import SkipReason
from agent.plan.actions import Keep, SkipEntry, Step, Wipe
from agent.plan.facts import Snapshot
from agent.plan.health import health
from agent.plan.situations import BeingRead, Untracked
from common.kube.api import Api
from common.kube.resources import NODES

log = structlog.get_logger()


def is_tainted(snapshot: Snapshot) -> bool:
    config = snapshot.config
    return config.remove_taint and any(taint["key"] == config.taint_key for taint in snapshot.node.taints)


def missing_volumes(snapshot: Snapshot, steps: Sequence[Step]) -> list[str]:
    usable = Counter(
        pv.storage_class
        for step in steps
        if (pv := step.facts.pv) and step.facts.ours and not (health(step) or pv.held or pv.deleting)
    )
    return [
        f'the start-up taint stays: class "{name}" has {usable[name]} of its minVolumes of {settings.min_volumes}'
        for name, settings in snapshot.config.classes.items()
        if usable[name] < settings.min_volumes
    ]


def all_published(steps: Sequence[Step]) -> bool:
    return all(map(_is_settled, steps))


def _is_settled(step: Step) -> bool:
    """A volume that is still being read is not skipped for good, and a PV that is being adopted may not be on offer."""
    if step.action == SkipEntry(SkipReason.READING) or isinstance(step.situation, Untracked | BeingRead):
        return False
    return isinstance(step.action, Keep | SkipEntry | Wipe)


def lift(api: Api, snapshot: Snapshot) -> Write:
    node, key = snapshot.node, snapshot.config.taint_key

    def send() -> None:
        others = [taint for taint in node.taints if taint["key"] != key]
        # The patch replaces the whole list, so it must not land on a Node that has changed since.
        api.patch(NODES, node.name, {"metadata": {"resourceVersion": str(node.version)}, "spec": {"taints": others}})
        log.info("lifted the start-up taint", key=key)

    return Write(key=RetryKey("untaint", "", node.name), content=key, send=send)
