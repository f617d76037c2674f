"""Records Events about a PV and its claim, once for each change."""

from cleanup_controller.model.facts import Delay, Facts
from cleanup_controller.plan import messages
from cleanup_controller.plan.classify import Situation
from cleanup_controller.plan.decide import Action, Plan
from common.contract.conditions import CleanupStatus
from common.kube.events import Recorder
from common.runtime.clock import Clock
from common.runtime.frozen import frozen

_WARNINGS = (CleanupStatus.PAUSED, CleanupStatus.UNATTENDED)
_REMIND_AFTER = 50 * 60.0  # The server drops an Event after an hour, so a lasting situation is reported again.


@frozen
class _Reported:
    plan: Plan
    since: float  # The plan was last reported at this time.
    announced: Delay | None  # The claim was told of this delay.


class Reporter:
    def __init__(self, recorder: Recorder, clock: Clock, dry_run: bool) -> None:
        self._recorder = recorder
        self._clock = clock
        self._dry_run = dry_run
        self._reported: dict[str, _Reported] = {}

    def names(self) -> list[str]:
        """The PVs that were not in order when they were last looked at."""
        return list(self._reported)

    def any_paused(self) -> bool:
        return any(entry.plan.situation is Situation.PAUSED for entry in list(self._reported.values()))

    def forget(self, name: str) -> None:
        self._reported.pop(name, None)

    def report(self, facts: Facts, plan: Plan) -> float:
        """Returns the seconds since this plan was reported."""
        name, now = facts.volume.name, self._clock.monotonic()
        before = self._reported.get(name)
        if facts.duplicates:
            self._recorder.warning(facts.volume.subject, "DuplicateVolume", messages.duplicated(facts))
        announced = self._warn_claim(facts, before)
        if before and before.plan == plan and now - before.since < _REMIND_AFTER:
            since = before.since
        else:
            since = now
            self._record_plan(facts, plan)
        self._reported[name] = _Reported(plan, since, announced)
        return now - since

    def _warn_claim(self, facts: Facts, before: _Reported | None) -> Delay | None:
        """Tells the claim when its delay starts and when that is called off. Returns the delay that it knows of."""
        claim, announced = facts.bound_claim, before.announced if before else None
        if not claim or claim.deleting:
            return announced
        subject, prefix = facts.volume.claim_subject, "Dry run: " if self._dry_run else ""
        # A status that this process did not write shows that an earlier leader has warned the claim.
        warned_earlier = not before and not facts.node_gone and facts.volume.status and not self._dry_run
        if facts.delay and facts.delay is not announced:
            self._recorder.warning(subject, "ReferencedNodeDeleted", prefix + messages.delay_started(facts))
        elif not facts.delay and (announced or warned_earlier):
            message = messages.called_off(facts, self._clock.timestamp())
            self._recorder.normal(subject, "CleanupCalledOff", prefix + message)
        return facts.delay

    def _record_plan(self, facts: Facts, plan: Plan) -> None:
        volume = facts.volume
        for subject in [volume.subject, volume.claim_subject] if facts.bound_claim else [volume.subject]:
            if plan.action is not Action.KEEP and self._dry_run:
                self._recorder.normal(subject, "CleanupDryRun", messages.would_delete(facts))
            elif plan.status not in (None, CleanupStatus.WAITING):
                record = self._recorder.warning if plan.status in _WARNINGS else self._recorder.normal
                record(subject, f"Cleanup{plan.status}", messages.status(plan, facts).message)
