"""Keeps a new Node's start-up taint until its volumes are published, so that no pod is scheduled there too early."""

from collections import Counter
from collections.abc import Sequence

import structlog

from agent.cluster.retries import RetryKey
from agent.model.volume import SkipReason
from agent.pools.record import PoolSpace
from agent.volumes.actions import Keep, SkipEntry, Step, Wipe
from agent.volumes.facts import Snapshot
from agent.volumes.health import health
from agent.volumes.situations import BeingRead, Untracked
from agent.volumes.writer import Write
from common.kube.api import Api
from common.kube.resources import NODES

log = structlog.get_logger()


def is_tainted(snapshot: Snapshot) -> bool:
    config = snapshot.config
    return config.remove_taint and any(taint["key"] == config.taint_key for taint in snapshot.node.taints)


def missing_volumes(snapshot: Snapshot, steps: Sequence[Step], pools: Sequence[PoolSpace]) -> list[str]:
    """An on-demand pool that takes claims counts as a volume."""
    usable = Counter(pool.storage_class for pool in pools if not pool.problem) + Counter(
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
    """Whether the start-up taint need not wait for this volume. It waits for one that is being read or adopted."""
    if step.action == SkipEntry(SkipReason.READING) or isinstance(step.situation, Untracked | BeingRead):
        return False
    pv = step.facts.pv
    if pv and pv.claim and pv.claim.is_made_up and pv.policy == "Delete":
        return False  # it is on offer only once its unknown data has been wiped
    return isinstance(step.action, Keep | SkipEntry | Wipe)


def lift(api: Api, snapshot: Snapshot) -> Write:
    node, key = snapshot.node, snapshot.config.taint_key

    def send() -> None:
        others = [taint for taint in node.taints if taint["key"] != key]
        # The patch replaces the whole list, so it must not land on a Node that has changed since.
        api.patch(NODES, node.name, {"metadata": {"resourceVersion": str(node.version)}, "spec": {"taints": others}})
        log.info("lifted the start-up taint", key=key)

    return Write(key=RetryKey("untaint", "", node.name), content=key, send=send)
