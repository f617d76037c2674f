"""What the agent tells people, in Events and log lines."""

from collections.abc import Callable, Collection, Sequence

import structlog

from agent.model.volume import WEAK, Skip, SkipReason
from agent.model.wipe import Outcome, Refused, Stopped
from agent.volumes import messages
from agent.volumes.actions import Hold, Keep, Offer, SkipEntry, Step, Wipe, Withdraw
from agent.volumes.eligibility import wanted_by
from agent.volumes.facts import VolumeFacts
from agent.volumes.health import health
from common.contract import names
from common.contract.conditions import Status
from common.contract.objects import Claim, Node
from common.contract.volume import PersistentVolume
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS, NODES, VOLUMES

log = structlog.get_logger()


def about(pv: PersistentVolume) -> Subject:
    return Subject(VOLUMES, pv.name, pv.uid)


class Reporter:
    def __init__(self, events: Recorder, node: Callable[[], Node | None]) -> None:
        self._events = events
        self._node = node
        self._explained: set[tuple[str, str, Skip]] = set()
        self.noticed: set[str] = set()  # the notices of the last pass

    def node_warning(self, reason: str, message: str) -> None:
        if node := self._node():
            self._events.warning(Subject(NODES, node.name, node.uid), reason, message)

    def node_normal(self, reason: str, message: str) -> None:
        if node := self._node():
            self._events.normal(Subject(NODES, node.name, node.uid), reason, message)

    def notices(self, lines: Collection[str]) -> None:
        """Emits a Node Event for each line that was not there at the previous call."""
        for line in set(lines) - self.noticed:
            self.node_warning("ProvisionerNotice", line)
        self.noticed = set(lines)

    def lasting_conditions(self, steps: Sequence[Step]) -> None:
        """Called after every pass. The recorder drops the repeats."""
        skipped = {
            (step.facts.entry.storage_class, step.facts.path, messages.skip(step.action.reason, step.facts))
            for step in steps
            if isinstance(step.action, SkipEntry) and step.facts.entry
        }
        for storage_class, path, skip in skipped - self._explained:
            tell = log.debug if skip.reason is SkipReason.PATTERN else log.info
            tell("not published", path=path, storage_class=storage_class, reason=skip.reason.value, detail=skip.detail)
        self._explained = skipped
        for step in steps:
            if isinstance(step.action, SkipEntry) and wanted_by(step.facts):
                self.not_provisioned(step.facts, messages.skip(step.action.reason, step.facts).detail)
            if (pv := step.facts.pv) and step.facts.ours:
                self._lasting_conditions(step, pv)
            elif pv and pv.published and pv.released and pv.policy == "Delete" and step.facts.volume:
                told = "another release published it; this one wipes it unless that one starts to soon"
                self._events.warning(about(pv), "VolumeWaiting", told)

    def published(self, step: Step, pv: PersistentVolume) -> None:
        log.info("published", pv=pv.name, path=pv.path, storage_class=pv.storage_class, bytes=pv.capacity)
        if step.facts.volume and step.facts.volume.identity.startswith(WEAK) and not step.facts.record:
            told = f"{pv.path} has no serial or UUID, so a disk swapped into its place would not be noticed"
            self._events.warning(about(pv), "WeakIdentity", told)

    def withdrawn(self, facts: VolumeFacts, pv: PersistentVolume, action: Withdraw) -> None:
        why = messages.sentence(action.reason, facts)
        if action.routine:
            log.info("deleted a PV", pv=pv.name, why=why)
        else:
            self._events.warning(about(pv), "VolumeWithdrawn", f"no longer offered: {why}")

    def patched(self, step: Step, action: Keep | Offer | Hold, pv: PersistentVolume) -> None:
        before = step.facts.pv
        assert before
        if names.NODE not in before.labels:
            log.info("adopted", pv=pv.name, path=pv.path, phase=pv.phase)
        if isinstance(action, Offer) and action.unknown_data:
            told = f"{pv.path} is offered with the data that is on it; its class has unknownData: Publish"
            self._events.warning(about(pv), "UnknownData", told)
        if pv.status.code == Status.WAITING and pv.status != before.status and not isinstance(step.action, Wipe):
            self._events.warning(about(pv), "VolumeWaiting", str(pv.status))
        if before.health and not pv.health and not isinstance(action, Hold):
            self._events.normal(about(pv), "VolumeHealthy", f"{pv.path} is healthy again")

    def released_for_a_wipe(self, pv: PersistentVolume) -> None:
        told = f"{pv.path} is wiped before its first offer; its class has unknownData: Wipe"
        self._events.normal(about(pv), "UnknownData", told)

    def write_rejected(self, subject: Subject | None, problem: str) -> None:
        if subject:
            self._events.warning(subject, names.WRITE_REJECTED, problem)
        else:
            self.node_warning(names.WRITE_REJECTED, problem)

    def not_provisioned(self, facts: VolumeFacts, problem: str) -> None:
        """Tells the claim that waits for this volume, if one does."""
        if claim := wanted_by(facts):
            told = f"its volume on {facts.snapshot.node.name} is made, but has no PV for it yet: {problem}"
            self._events.warning(Subject(CLAIMS, claim.name, claim.uid, claim.namespace), names.NOT_PROVISIONED, told)

    def expanded(self, claim: Claim, pv: PersistentVolume, size: str) -> None:
        told = f"its PV {pv.name} now has {size}; the kubelet updates the claim once a pod uses it"
        self._events.normal(Subject(CLAIMS, claim.name, claim.uid, claim.namespace), "VolumeExpanded", told)

    def not_expanded(self, claim: Claim, obstacle: str) -> None:
        self._events.warning(Subject(CLAIMS, claim.name, claim.uid, claim.namespace), "VolumeNotExpanded", obstacle)

    def stranded_files_moved(self, path: str, target: str) -> None:
        told = f"files were written to the folder {path} while its disk was unmounted, and are now in {target}"
        self.node_warning("StrandedFiles", f"{told}; delete them there once nobody needs them")

    def wipe_ended(self, outcome: Outcome) -> None:
        request, error = outcome.request, outcome.error
        pv = Subject(VOLUMES, request.pv_name, request.pv_uid)
        if error is None:
            told = f"wiped {request.host_path} of {request.claim} in {outcome.seconds:.2f} s: {outcome.level}"
            self._events.normal(pv, "VolumeDelete", told)
        elif isinstance(error, Stopped):
            self._events.warning(pv, "WipeStopped", f"{request.host_path} may be partly wiped: {error}")
        elif isinstance(error, Refused):
            self._events.warning(pv, "VolumeFailedDelete", f"this attempt to wipe did not start: {error}")
        else:
            self._events.warning(pv, "VolumeFailedDelete", f"wipe failed, and may have destroyed some data: {error}")

    def _lasting_conditions(self, step: Step, pv: PersistentVolume) -> None:
        if pv.held:
            self._warn_with_claim(pv, "VolumeHeld", f"{pv.name} is held: {pv.held}")
        if pv.released and pv.policy not in ("Delete", "Retain"):
            told = f"the reclaim policy {pv.policy} is not supported; set it to Delete or Retain"
            self._events.warning(about(pv), "VolumeUnsupportedReclaimPolicy", told)
        if pv.claim and (problem := health(step)):
            self._warn_with_claim(pv, "VolumeUnhealthy", str(problem), f"{pv.name}: {problem}")
        if step.facts.entry and step.facts.entry.stranded_files and pv.phase == "Bound":
            told = (
                f"the folder {pv.path} has files that are not on its disk, as when a pod starts while that is "
                "unmounted; restart the pod once the disk is mounted, and copy over what it needs"
            )
            self._warn_with_claim(pv, "StrandedFiles", told)

    def _warn_with_claim(self, pv: PersistentVolume, reason: str, message: str, for_claim: str = "") -> None:
        self._events.warning(about(pv), reason, message)
        if pv.claim and pv.claim.uid and pv.phase == "Bound":
            claim = Subject(CLAIMS, pv.claim.name, pv.claim.uid, pv.claim.namespace)
            self._events.warning(claim, reason, for_claim or message)
