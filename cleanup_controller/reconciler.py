"""Observes, plans and applies, for one PV at a time."""

import argparse
from contextlib import suppress
from dataclasses import dataclass, field, replace

import structlog

from cleanup_controller.apply.annotator import Annotator
from cleanup_controller.apply.backoff import TooSoon, WriteBackoff
from cleanup_controller.apply.deleter import Deleter
from cleanup_controller.apply.node_check import NodeCheck
from cleanup_controller.apply.pods import StuckPods
from cleanup_controller.apply.reporter import Reporter
from cleanup_controller.model.facts import Approval, Facts
from cleanup_controller.observe.observer import ALL_VOLUMES, Observer
from cleanup_controller.plan import messages
from cleanup_controller.plan.classify import Situation
from cleanup_controller.plan.decide import Action, Plan, decide
from common.contract.conditions import CleanupStatus
from common.kube.errors import ApiError, Conflict, NotLeading, Unavailable
from common.kube.events import Recorder
from common.kube.workqueue import WorkQueue

log = structlog.get_logger()


@dataclass(eq=False, kw_only=True)
class Reconciler:
    options: argparse.Namespace
    queue: WorkQueue
    observer: Observer
    node_check: NodeCheck
    deleter: Deleter
    annotator: Annotator
    backoff: WriteBackoff
    reporter: Reporter
    recorder: Recorder
    pods: StuckPods | None
    _shown_errors: dict[str, int] = field(default_factory=dict)  # Each PV's status shows an error of this HTTP status.

    def reconcile(self, name: str) -> float | None:
        """Returns the seconds until the PV needs another look, if it does."""
        if name == ALL_VOLUMES:
            return self._queue_all()
        self.observer.read_claim(name)
        facts = self.observer.observe(name)
        if facts is None:
            if not ((volume := self.observer.volumes.get(name)) and volume.opted_in):
                self._forget(name)
                self.backoff.forget(name)
            return None

        plan = decide(facts)
        if plan.action is Action.CHECK_APPROVAL:
            self.observer.approvals.check(facts)
            return 0
        age = self.reporter.report(facts, plan)
        try:
            if plan.action is Action.KEEP or self.options.dry_run:
                self._keep(facts, plan, age)
            else:
                self._delete(facts, plan)
        except TooSoon as pause:
            return min(pause.seconds, self._next_look(facts))

        if plan.situation is Situation.NODE_PRESENT and facts.approval is Approval.NONE and not facts.duplicates:
            self._forget(name)
            return None
        return self._next_look(facts)

    def _next_look(self, facts: Facts) -> float:
        interval: float = self.options.stale_pv_discovery_interval
        return min(interval, -facts.overdue) if facts.delay and facts.overdue < 0 else interval

    def _queue_all(self) -> float | None:
        if self.observer.active:
            for name in {*self.observer.needing_work(), *self.reporter.names()}:
                self.queue.add(name)
        return self.options.resync or None

    def _forget(self, name: str) -> None:
        self.reporter.forget(name)
        self.observer.approvals.forget(name)
        self._shown_errors.pop(name, None)
        if self.pods:
            self.pods.forget(name)

    def _keep(self, facts: Facts, plan: Plan, age: float) -> None:
        self._shown_errors.pop(facts.volume.name, None)
        self._delete_stuck_pods(facts, plan)
        # A transient wait is written only once it has lasted. That is timed from the start of the wait, because if it
        # were timed from the end of the delay, a backlog would cause writes that make the backlog longer.
        young = plan.transient and age < self.options.stale_pv_discovery_interval
        if self.options.dry_run or (young and facts.volume.status.code in ("", CleanupStatus.WAITING)):
            return
        # The watch of PVs can show an approval before the watch of Nodes shows the loss that it was given for.
        if facts.approval is Approval.EXPIRED and not facts.node_gone and self.node_check.is_absent(facts.aliases):
            facts = replace(facts, approval=Approval.NONE)
        try:
            self.annotator.annotate(facts, messages.status(plan, facts), plan.situation)
        except ApiError as error:
            if _may_last(error, age >= self.options.stale_pv_discovery_interval):
                self.recorder.warning(facts.volume.subject, "CleanupFailed", str(error))
            raise

    def _delete(self, facts: Facts, plan: Plan) -> None:
        try:
            with self.backoff.attempt(facts.volume.name, plan.action):
                self._check_and_delete(facts, plan)
        except ApiError as error:
            if _may_last(error, facts.overdue >= self.options.stale_pv_discovery_interval):
                self._show_error(facts, error)
            raise

    def _check_and_delete(self, facts: Facts, plan: Plan) -> None:
        volume = facts.volume

        def still_due() -> bool:
            """The client asks this just before it sends the request, after any wait for the rate limit."""
            now = self.observer.observe(volume.name)
            return now is not None and now.delay is facts.delay and decide(now) == plan

        if not self.node_check.is_absent(facts.aliases):
            log.warning("the server has a Node that the watch has not shown", node=facts.node, pv=volume.name)
            self.observer.restart_delay(volume.name)
            return
        if claim := facts.bound_claim:
            if self.deleter.delete_claim(volume, claim, still_due):
                self.recorder.warning(volume.claim_subject, "ClaimDeleted", messages.claim_deleted(facts))
        elif self.deleter.delete_volume(volume, still_due):
            log.info("deleted a PV whose Node is gone", pv=volume.name, node=facts.node, phase=volume.phase)
        self._delete_stuck_pods(facts, plan)

    def _show_error(self, facts: Facts, error: ApiError) -> None:
        volume = facts.volume
        self.recorder.warning(volume.subject, "CleanupFailed", str(error))
        # The text of an error may vary, so the status is written only when the kind of error changes. If that write
        # fails as well, the Event has told of the cause, and the next failed delete tries it again.
        if self._shown_errors.get(volume.name) != error.status:
            with suppress(ApiError, TooSoon):
                self.annotator.annotate(facts, messages.failed_delete(error), "failed delete")
                self._shown_errors[volume.name] = error.status

    def _delete_stuck_pods(self, facts: Facts, plan: Plan) -> None:
        if self.pods and plan.claim_given_up:
            self.pods.expect(facts.volume)


def _may_last(error: ApiError, has_lasted: bool) -> bool:
    """Whether to tell the operator. A lost race passes by itself, and so does a short outage."""
    return not isinstance(error, Conflict | NotLeading) and (has_lasted or not isinstance(error, Unavailable))
