"""What the agent tells people, in Events and log lines."""

from collections.abc import Callable, Collection, Sequence

import structlog

from agent.host.disk import WEAK, Skip
from agent.plan.actions import Hold, Keep, Open, Step, Wipe, Withdraw
from agent.plan.world import Node
from agent.wipe.order import Refused, Stopped
from agent.wipe.runner import Outcome
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS, NODES, VOLUMES

log = structlog.get_logger()


def _about(pv: PersistentVolume) -> Subject:
    return Subject(VOLUMES, pv.name, pv.uid)


class Reporter:
    def __init__(self, events: Recorder, node: Callable[[], Node | None]) -> None:
        self._events = events
        self._node = node
        self._explained: set[tuple[str, str, Skip]] = set()
        self._noticed: set[str] = set()

    def node_warning(self, reason: str, message: str) -> None:
        if node := self._node():
            self._events.warning(Subject(NODES, node.name, node.uid), reason, message)

    def notices(self, lines: Collection[str]) -> None:
        """Each is told once, for as long as it stays true."""
        for line in set(lines) - self._noticed:
            self.node_warning("ProvisionerNotice", line)
        self._noticed = set(lines)

    def standing(self, steps: Sequence[Step]) -> None:
        """Conditions that last. The recorder drops the repeats."""
        skipped = {
            (step.slot.entry.storage_class, step.slot.path, step.action)
            for step in steps
            if isinstance(step.action, Skip) and step.slot.entry
        }
        for storage_class, path, skip in skipped - self._explained:
            tell = log.debug if skip.reason == "pattern" else log.info
            tell("not published", path=path, storage_class=storage_class, reason=skip.reason, detail=skip.detail)
        self._explained = skipped
        for step in steps:
            if (pv := step.slot.pv) and step.slot.ours:
                self._standing(step, pv)

    def published(self, step: Step, pv: PersistentVolume) -> None:
        log.info("published", pv=pv.name, path=pv.path, storage_class=pv.storage_class, bytes=pv.capacity)
        if step.slot.disk and step.slot.disk.identity.startswith(WEAK) and not step.slot.record:
            told = f"{pv.path} has no serial or UUID, so a disk swapped into its place would not be noticed"
            self._events.warning(_about(pv), "WeakIdentity", told)

    def withdrawn(self, pv: PersistentVolume, action: Withdraw) -> None:
        if action.routine:
            log.info("deleted a PV", pv=pv.name, why=action.reason)
        else:
            self._events.warning(_about(pv), "VolumeWithdrawn", f"no longer offered: {action.reason}")

    def patched(self, step: Step, action: Keep | Open | Hold, pv: PersistentVolume) -> None:
        before = step.slot.pv
        assert before
        if names.NODE not in before.labels:
            log.info("adopted", pv=pv.name, path=pv.path, phase=pv.phase)
        if isinstance(action, Open) and action.unknown_data:
            told = f"{pv.path} is offered with the data that is on it; set unknownData: Hold to prevent that"
            self._events.warning(_about(pv), "UnknownData", told)
        if isinstance(action, Keep) and action.status.startswith("Waiting") and not isinstance(step.action, Wipe):
            self._events.warning(_about(pv), "VolumeWaiting", action.status)
        if names.HEALTH in before.annotations and not step.health and not isinstance(action, Hold):
            self._events.normal(_about(pv), "VolumeHealthy", f"{pv.path} is healthy again")

    def wipe_ended(self, outcome: Outcome) -> None:
        order, error = outcome.order, outcome.error
        pv = Subject(VOLUMES, order.pv_name, order.pv_uid)
        if error is None:
            told = f"wiped {order.host_path} of {order.claim} in {outcome.seconds:.2f} s: {outcome.level}"
            self._events.normal(pv, "VolumeDelete", told)
        elif isinstance(error, Stopped):
            self._events.warning(pv, "WipeStopped", f"{order.host_path} may be partly wiped: {error}")
        else:
            what = "not started" if isinstance(error, Refused) else "failed"
            self._events.warning(pv, "VolumeFailedDelete", f"wipe {what}: {error}")

    def _standing(self, step: Step, pv: PersistentVolume) -> None:
        if pv.held:
            self._events.warning(_about(pv), "VolumeHeld", f"{pv.name} is held: {pv.held}")
        if pv.released and pv.policy not in ("Delete", "Retain"):
            told = f"the reclaim policy {pv.policy} is not supported; set it to Delete or Retain"
            self._events.warning(_about(pv), "VolumeUnsupportedReclaimPolicy", told)
        if step.health and pv.claim:
            self._events.warning(_about(pv), "VolumeUnhealthy", step.health)
            if pv.claim.uid and pv.phase == "Bound":
                claim = Subject(CLAIMS, pv.claim.name, pv.claim.uid, pv.claim.namespace)
                self._events.warning(claim, "VolumeUnhealthy", f"{pv.name}: {step.health}")
