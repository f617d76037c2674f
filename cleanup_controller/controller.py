"""Observe, plan and apply, for one PV at a time."""

import argparse
from dataclasses import dataclass

import structlog

from cleanup_controller.absence import Absence
from cleanup_controller.deleter import Deleter
from cleanup_controller.observer import EVERYTHING, Delay, Observer, Sighting
from cleanup_controller.plan import APPROVED, PAUSED, WAITING, Action, Facts, Step, plan
from cleanup_controller.pods import StuckPods
from common.contract import names
from common.kube.api import Api
from common.kube.errors import ApiError, Conflict, NotFound, NotLeading, Unavailable
from common.kube.events import Recorder
from common.kube.resources import VOLUMES
from common.kube.workqueue import WorkQueue

log = structlog.get_logger()

_WARNINGS = (PAUSED, "Unattended")
_REMIND_AFTER = 50 * 60.0  # the server drops an Event after an hour


@dataclass(slots=True)
class _Said:
    """What has been said of a PV, so that a second look at it is silent."""

    warned: Delay | None = None  # the delay that its claim was told of
    step: Step | None = None
    when: float = 0.0
    swept: str = ""  # the UID of the claim whose pods are seen to


@dataclass(eq=False)
class Controller:
    api: Api  # writes only while leading
    options: argparse.Namespace
    queue: WorkQueue
    observer: Observer
    absence: Absence
    deleter: Deleter
    recorder: Recorder
    pods: StuckPods | None

    def __post_init__(self) -> None:
        self._said: dict[str, _Said] = {}

    def is_paused(self) -> bool:
        return any(said.step and said.step.word == PAUSED for said in list(self._said.values()))

    def work(self) -> None:
        self.queue.work(self._reconcile)

    def _reconcile(self, name: str) -> float | None:
        if name == EVERYTHING:
            if self.observer.active:
                for troubled in {*self.observer.troubled(), *list(self._said)}:
                    self.queue.add(troubled)
            return self.options.resync or None
        seen = self.observer.observe(name)
        if seen is None:
            if self.observer.volumes.get(name) is None:
                self._said.pop(name, None)
            return None

        facts, step = seen.facts, plan(seen.facts)
        said = self._said.setdefault(name, _Said())
        interval: float = self.options.stale_pv_discovery_interval
        self._warn_claim(seen, said)
        self._tell(facts, step, said)
        if step.action is not Action.LEAVE and not self.options.dry_run:
            self._delete(seen, step, said)
        else:
            if step.claim_given_up or step.action is Action.DELETE_CLAIM:
                self._sweep_pods(facts, said)
            if self._worth_writing(step, said, facts.volume.status):
                self._annotate(seen, step.status)
        if step == Step():
            del self._said[name]
            return None
        return min(interval, -facts.overdue) if seen.delay and facts.overdue < 0 else interval

    def _worth_writing(self, step: Step, said: _Said, status: str) -> bool:
        """A passing wait is timed from its own start. Timed from the delay's end, a backlog would add to itself."""
        young = self.api.clock.monotonic() - said.when < self.options.stale_pv_discovery_interval
        return not (step.passing and young and (not status or status.startswith(WAITING)))

    def _delete(self, seen: Sighting, step: Step, said: _Said) -> None:
        facts, volume = seen.facts, seen.facts.volume

        def still_due() -> bool:
            """Asked as the request leaves, after any wait for the rate limit."""
            now = self.observer.observe(volume.name)
            return now is not None and now.delay is seen.delay and plan(now.facts) == step

        try:
            if not self.absence.confirmed(seen.aliases):
                log.warning("the server has a Node that the watch has not shown", node=facts.node, pv=volume.name)
                self.observer.restart_delay(volume.name)
                return
            if claim := facts.bound_claim:
                if self.deleter.delete_claim(volume, claim, still_due):
                    message = f"Deleted this claim, because Node {facts.node} of its volume {volume.name} is gone"
                    self.recorder.warning(volume.claim_subject, "ClaimDeleted", message)
            elif self.deleter.delete_volume(volume, still_due):
                log.info("deleted a PV whose Node is gone", pv=volume.name, node=facts.node, phase=volume.phase)
        except ApiError as error:
            self._explain(seen, error)
            raise
        if step.claim_given_up or step.action is Action.DELETE_CLAIM:
            self._sweep_pods(facts, said)

    def _explain(self, seen: Sighting, error: ApiError) -> None:
        """Puts an error on the PV, unless it is likely to pass by itself."""
        volume, early = seen.facts.volume, seen.facts.overdue < self.options.stale_pv_discovery_interval
        if isinstance(error, Conflict | NotLeading) or (isinstance(error, Unavailable) and early):
            return
        self.recorder.warning(volume.subject, "CleanupFailed", str(error))
        # A write wakes the PV at once, so an error whose end varies must not be written each time.
        status = f"{WAITING}: will try again: {error}"
        if status.split(":")[:3] != volume.status.split(":")[:3]:
            self._annotate(seen, status[:1024])

    def _sweep_pods(self, facts: Facts, said: _Said) -> None:
        if self.pods and said.swept != facts.volume.claim_uid:
            said.swept = facts.volume.claim_uid
            self.pods.expect(facts.volume.claim_subject)

    def _warn_claim(self, seen: Sighting, said: _Said) -> None:
        """Tells the claim when its delay starts, and when that is called off."""
        facts, claim = seen.facts, seen.facts.bound_claim
        if not claim or claim.deleting:
            return
        subject, dry = facts.volume.claim_subject, "Dry run: " if self.options.dry_run else ""
        if seen.delay and said.warned is not seen.delay:
            message = (
                f"{dry}Node {facts.node}, which has this claim's volume, is gone. Unless it returns, the claim will "
                f"be deleted at {facts.deadline} or later. To keep it, run: "
                f"kubectl annotate pvc -n {subject.namespace} {subject.name} {names.CLEANUP}=never"
            )
            self.recorder.warning(subject, "ReferencedNodeDeleted", message)
        # The status stands in for `said` when it was another leader that warned.
        elif not seen.delay and (said.warned or (not said.step and not facts.gone and facts.volume.status and not dry)):
            why = facts.opt_out if facts.gone else f"Node {facts.node} is back"
            message = f"{dry}As of {self.api.clock.timestamp()}, this claim will not be deleted: {why}"
            self.recorder.normal(subject, "CleanupCalledOff", message)
        said.warned = seen.delay

    def _tell(self, facts: Facts, step: Step, said: _Said) -> None:
        now, volume = self.api.clock.monotonic(), facts.volume
        if step == said.step and now - said.when < _REMIND_AFTER:
            return
        said.step, said.when = step, now
        subjects = [volume.subject, volume.claim_subject] if facts.bound_claim else [volume.subject]
        if step.action is not Action.LEAVE and self.options.dry_run:
            doomed = [f"claim {volume.claim}"] if facts.bound_claim else []
            doomed += [f"PV {volume.name}"] if volume.policy == "Delete" or not doomed else []
            for subject in subjects:
                message = f"Would delete {' and '.join(doomed)}: Node {facts.node} is gone"
                self.recorder.normal(subject, "CleanupDryRun", message)
        elif step.word not in ("", WAITING):
            record = self.recorder.warning if step.word in _WARNINGS else self.recorder.normal
            for subject in subjects:
                record(subject, f"Cleanup{step.word}", step.detail)

    def _annotate(self, seen: Sighting, status: str) -> None:
        volume = seen.facts.volume
        changes: dict[str, str | None] = {}
        if status != volume.status:
            changes[names.CLEANUP_STATUS] = status or None
            if not seen.facts.gone and volume.cleanup == APPROVED:
                changes[names.CLEANUP] = None  # it was given for this absence, not for the next
        if seen.node_to_record:
            changes[names.NODE_NAME] = seen.node_to_record
        if not changes or self.options.dry_run:
            return
        patch = {"metadata": {"uid": volume.uid, "resourceVersion": str(volume.version), "annotations": changes}}
        try:
            self.observer.volumes.remember(self.api.patch(VOLUMES, volume.name, patch))
        except NotFound:
            return
