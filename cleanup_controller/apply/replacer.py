"""Replaces the claims whose drives have been dead for --replace-dead-after.

One thread does all of it, so each replacement sees what the one before did to its set.
"""

import argparse
from dataclasses import dataclass, field, replace

from cleanup_controller.apply.backoff import TooSoon, WriteBackoff
from cleanup_controller.apply.deleter import Deleter
from cleanup_controller.metrics import Metrics
from cleanup_controller.model.dead_drive import ReplacementFacts
from cleanup_controller.observe.dead_drives import DeadVolume
from cleanup_controller.observe.observer import ALL_VOLUMES, Observer
from cleanup_controller.observe.replacements import ReplacementObserver
from cleanup_controller.plan import messages
from cleanup_controller.plan import replacement as plan
from cleanup_controller.plan.replacement import Situation
from common.contract.conditions import Condition
from common.contract.pod import Pod
from common.contract.replacement import REPLACEMENT_STATUS
from common.contract.replacement_steps import SETTLE, Progress, Replacement
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.errors import ApiError, Conflict, NotLeading
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS, PODS, VOLUMES
from common.kube.workqueue import WorkQueue

_PAUSED_RECHECK = 60.0  # Thousands of PVs may be paused, and a change to one of them acts at once anyway.


@dataclass(eq=False, kw_only=True)
class Replacer:
    api: Api
    options: argparse.Namespace
    queue: WorkQueue
    observer: Observer
    reader: ReplacementObserver
    deleter: Deleter
    backoff: WriteBackoff
    recorder: Recorder
    metrics: Metrics
    paused: set[str] = field(default_factory=set)
    _under_way: dict[str, Replacement] = field(default_factory=dict)

    def reconcile(self, name: str) -> float | None:
        """Returns the seconds until the PV needs another look, if it does."""
        if not self.observer.active:
            return None
        if name == ALL_VOLUMES:
            concerned = (each.name for each in self.observer.volumes.one_by_one() if each.concerns_replacement)
            for each in {*concerned, *self._under_way, *self.paused}:
                self.queue.add(each)
            return None
        try:
            return self._reconcile(name)
        except TooSoon as pause:
            return pause.seconds
        except ApiError as error:
            if not isinstance(error, Conflict | NotLeading):
                self._failed(name, error)
            raise

    def _failed(self, name: str, error: ApiError) -> None:
        if (dead := self.observer.dead_drives.get(name)) and (timer := dead.timer):
            timer.due_at = None  # The agent has to confirm its report again before the next try.
        if volume := self.observer.volumes.get(name):
            self.recorder.warning(volume.subject, "CleanupFailed", str(error))

    def _reconcile(self, name: str) -> float | None:
        dead, facts = self.observer.dead_drives.get(name), self.reader.observe(name)
        replacement = self._under_way.get(name)
        if not facts or (replacement and replacement.claim.uid != facts.volume.claim_uid):
            return self._volume_gone(name)
        if replacement:
            facts = replace(facts, begun=True)
        if plan.classify(facts) is Situation.NODE_UNREAD:
            if not dead or dead.volume.claim_uid != facts.volume.claim_uid:
                return None  # The watch has yet to show this, and wakes the PV when it does.
            facts = self.reader.with_node(facts, dead)
        if plan.classify(facts) is Situation.WORKLOAD_UNREAD:
            facts = self.reader.with_workload(facts)
        situation = plan.classify(facts)
        (self.paused.add if situation is Situation.MANY_DEAD else self.paused.discard)(name)
        if situation is Situation.UNDER_WAY:
            return None if self.options.dry_run else self._finish(facts)
        if dead:
            _follow_timer(dead, situation)
        if situation is Situation.DUE:
            assert dead
            return self._pretend(facts, dead) if self.options.dry_run else self._begin(facts, dead)
        self._keep(facts, situation)
        return self._next_look(facts, situation, dead)

    def _next_look(self, facts: ReplacementFacts, situation: Situation, dead: DeadVolume | None) -> float | None:
        if situation is Situation.NOTHING_TO_DO:
            return None
        if situation is Situation.MANY_DEAD:
            return _PAUSED_RECHECK
        waits = [float(self.options.stale_pv_discovery_interval)]
        if facts.agent_live and dead and (timer := dead.timer):
            waits.append(timer.agent.lease_seconds / 4 or 1)  # With rarer looks, a live agent's Lease would lapse here.
        return min(*waits, -facts.overdue) if situation is Situation.DELAY_RUNNING else min(waits)

    def _volume_gone(self, name: str) -> float | None:
        """The agent recycles a replaced drive's PV at once, and a pod may still be waiting for a new claim."""
        self.paused.discard(name)
        if (replacement := self._under_way.get(name)) and not replacement.advance().finished:
            return SETTLE
        self._under_way.pop(name, None)
        self.backoff.forget(name)
        return 0 if replacement else None

    def _keep(self, facts: ReplacementFacts, situation: Situation) -> None:
        status = plan.status(situation, facts)
        prefix, was = "Dry run: " * self.options.dry_run, facts.volume.annotations.get(REPLACEMENT_STATUS)
        self._under_way.pop(facts.volume.name, None)
        if situation in (Situation.DELAY_RUNNING, Situation.UNCONFIRMED):
            self.recorder.warning(_claim(facts), "ReplacementScheduled", prefix + plan.scheduled(facts))
        elif status:
            message = f"{prefix}{plan.cause(facts)}, but {status.message}"
            self.recorder.warning(_claim(facts), f"Replacement{status.code}", message)
        elif was and not (facts.claim_deleted or self.options.dry_run) and facts.claim_version:
            message = (
                f"As of {self.api.clock.timestamp()}, this claim will not be replaced: its drive is no longer dead"
            )
            self.recorder.normal(_claim(facts), "ReplacementCalledOff", message)
        self._annotate(facts.volume, status, situation)

    def _pretend(self, facts: ReplacementFacts, dead: DeadVolume) -> float | None:
        self.recorder.normal(_claim(facts), "CleanupDryRun", f"Would replace this claim. {plan.cause(facts)}")
        return self._next_look(facts, Situation.DUE, dead)

    def _begin(self, facts: ReplacementFacts, dead: DeadVolume) -> float:
        volume, timer = facts.volume, dead.timer

        def still_due() -> bool:
            """The client asks this just before it sends the request, after any wait for the rate limit."""
            unbroken = self.observer.dead_drives.get(volume.name) is dead and dead.timer is timer
            return self.observer.active and unbroken and not self.reader.is_braked(volume.name)

        # This write fails if the PV has changed since it was read, as it has if its drive recovered.
        self._annotate(volume, plan.under_way(Progress.CLAIM_KEPT, facts), Situation.DUE, always=True)
        if not facts.claim_deleted and self.deleter.delete_checked_claim(_claim(facts), facts.claim_version, still_due):
            self.metrics.replacements.inc()
            self.recorder.warning(_claim(facts), "ClaimReplaced", f"Deleted this claim. {plan.cause(facts)}")
        self._replacement(facts)
        return 0

    def _finish(self, facts: ReplacementFacts) -> float | None:
        progress = self._replacement(facts).advance()
        if progress is Progress.VOLUME_GONE:
            return self._volume_gone(facts.volume.name)
        if progress is Progress.VOLUME_LEFT:
            self._annotate(facts.volume, Condition(), progress)
            del self._under_way[facts.volume.name]
            return None
        if progress is Progress.RECOVERED:
            status = plan.under_way(progress, facts)
            self.recorder.warning(_claim(facts), "ReplacementStopped", status.message)
            self._annotate(facts.volume, status, progress)
        return SETTLE if progress is Progress.SETTLING else float(self.options.stale_pv_discovery_interval)

    def _replacement(self, facts: ReplacementFacts) -> Replacement:
        name, claim = facts.volume.name, facts.volume.claim
        assert claim

        def pod_deleted(pod: Pod) -> None:
            message = f"Deleted this pod, because the drive under its claim {claim.name} is dead"
            self.recorder.normal(Subject(PODS, pod.name, pod.uid, claim.namespace), "PodReplaced", message)

        fresh = Replacement(
            api=replace(self.api, attempts=1),
            claim=claim,
            volume=name,
            on_pod_deleted=pod_deleted,
            on_volume_deleted=lambda volume: self.metrics.volumes_deleted.labels(volume.phase).inc(),
        )
        return self._under_way.setdefault(name, fresh)

    def _annotate(self, volume: PersistentVolume, status: Condition, kind: object, always: bool = False) -> None:
        value = str(status) or None
        if self.options.dry_run or (volume.annotations.get(REPLACEMENT_STATUS) == value and not always):
            return
        preconditions = {"uid": volume.uid, "resourceVersion": str(volume.version)}
        with self.backoff.attempt(volume.name, kind):
            patch = {"metadata": preconditions | {"annotations": {REPLACEMENT_STATUS: value}}}
            answer = self.api.patch(VOLUMES, volume.name, patch)
        if answer["metadata"].get("annotations", {}).get(REPLACEMENT_STATUS) != value:
            raise ApiError(messages.write_altered(volume.name, [REPLACEMENT_STATUS]))


def _follow_timer(dead: DeadVolume, situation: Situation) -> None:
    """The Lease of an agent that has just crashed still looks fresh, so only its next renewal confirms the report."""
    if situation in (Situation.OPTED_OUT, Situation.MANY_DEAD, Situation.NODES_BRAKED):
        dead.timer = None
    if timer := dead.timer:
        if situation not in (Situation.UNCONFIRMED, Situation.DUE):
            timer.due_at = None
        elif timer.due_at is None:
            timer.due_at = timer.agent.renewals


def _claim(facts: ReplacementFacts) -> Subject:
    claim = facts.volume.claim
    assert claim
    return Subject(CLAIMS, claim.name, claim.uid, claim.namespace)
