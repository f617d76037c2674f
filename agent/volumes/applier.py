"""Turns the actions of a plan into wipes and writes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from agent.cluster.retries import Retries, RetryKey
from agent.model.pvs import PvChange
from agent.volumes import manifest, messages
from agent.volumes.actions import Fetch, Hold, Idle, Keep, Offer, Publish, ReleaseForWipe, Step, Wipe, Withdraw
from agent.volumes.eligibility import wanted_by
from agent.volumes.events import Reporter
from agent.volumes.growth import may_expand, why_not_expanded
from agent.volumes.pv_writes import CREATE, PvWrites, retry_key
from agent.volumes.situations import BeingRead, Reason, WipeDelayed, WipeNeedsPv
from agent.volumes.wipes import Wipes, wipe_request
from agent.volumes.writer import Write, Writer
from common.contract.conditions import Condition, Status
from common.kube.errors import ApiError

FETCH, _ASK_ABOUT_JOB, _WAIT_FOR_CLEANER = "fetch", "job", "cleaner"
_WAIT_FOR_KUBECTL, KUBECTL_PATIENCE = "kubectl", 1.5
ASK_EVERY = 5.0  # the fewest seconds between two reads of a claim whose disk has grown


class Applier:
    def __init__(self, writer: Writer, pvs: PvWrites, retries: Retries, wipes: Wipes, reporter: Reporter) -> None:
        self._writer = writer
        self._pvs = pvs
        self._retries = retries
        self._wipes = wipes
        self._reporter = reporter

    def being_created(self) -> frozenset[str]:
        return frozenset(key.path for key in self._writer.unanswered() if key.kind == CREATE)

    def wait_for_kubectl(self, changes: Iterable[PvChange], steps: Iterable[Step]) -> list[Step]:
        """Delays the next PV for a path after someone else has deleted the last one.

        `kubectl delete` waits until no PV has that name, and would hang if the name came back too soon. A `WipeNeedsPv`
        step is delayed together with its records, because those records without their PV would lead to a hold.
        """
        for change in changes:
            if change.deleted and not self._pvs.deleted_by_agent(change.pv):
                self._retries.pause(RetryKey(_WAIT_FOR_KUBECTL, change.pv.path), KUBECTL_PATIENCE)
        return [
            replace(step, action=Idle(), record=None, pv_record=None)
            if isinstance(step.situation, WipeNeedsPv) and not self._kubectl_has_seen_it_go(step)
            else step
            for step in steps
        ]

    def _kubectl_has_seen_it_go(self, step: Step) -> bool:
        return self._retries.due(RetryKey(_WAIT_FOR_KUBECTL, step.facts.path))

    def writes_for(self, steps: Sequence[Step], began: float, ledger_problem: str) -> list[list[Write]]:
        """Starts the wipes that are due, and returns groups of writes, each with its most urgent write first.

        `ledger_problem` says why the ledger could not be saved. While it is set, nothing is published, offered or
        wiped, and no Released PV is deleted.
        """
        choices = []
        for step in steps:
            if ledger_problem and _depends_on_ledger(step):
                choices.append(
                    self._keep(step, Keep(), _waiting(ledger_problem), ledger_saved=False) if step.facts.pv else []
                )
            else:
                choices.append(self._try_step(step, began, ledger_saved=not ledger_problem))
            pv, entry = step.facts.pv, step.facts.entry
            if pv and step.facts.ours and entry and entry.stranded_files and (pv.released or pv.unclaimed):
                choices.append([self._pvs.move_stranded_files(step)])
            if may_expand(step) and (step.facts.growing_claim or self._claim_is_due_for_a_read(step)):
                choices.append([self._pvs.expand(step)])
        return choices

    def _claim_is_due_for_a_read(self, step: Step) -> bool:
        """Until its disk has grown, a read can only lead to an Event, so it is made rarely."""
        facts = step.facts
        if facts.pv and facts.volume and facts.capacity > facts.pv.capacity:
            return self._retries.every(retry_key("claim of a grown disk", facts), ASK_EVERY)
        return self._retries.every(retry_key("claim", facts), max(facts.snapshot.config.min_resync_period, ASK_EVERY))

    def _try_step(self, step: Step, began: float, ledger_saved: bool) -> list[Write]:
        """Looking for a volume's wipe Job can take a read from the server, which can fail."""
        key = retry_key(_ASK_ABOUT_JOB, step.facts)
        if isinstance(step.action, Publish | Withdraw | Wipe) and not self._retries.due(key):
            return self._report(step, key)
        try:
            writes = self._writes(step, began, ledger_saved)
        except ApiError as error:
            self._retries.failed(key, f"{step.facts.path}: {error}", error)
            return self._report(step, key)
        self._retries.forget(key)
        return writes

    def _writes(self, step: Step, began: float, ledger_saved: bool) -> list[Write]:
        facts = step.facts
        match action := step.action:
            case Publish():
                is_just_made = facts.record is None and wanted_by(facts)
                if not is_just_made and (blocker := self._running_cleaner(step, action.name)):
                    self._reporter.node_warning("VolumeWaiting", f"{facts.path} is not published: {blocker}")
                    return []
                return [self._pvs.create(step, action, began)] if self._kubectl_has_seen_it_go(step) else []
            case Withdraw():
                return self._withdraw(step, action, ledger_saved)
            case Hold():
                write = self._pvs.patch(step, action, manifest.patch(step, action, Condition()))
                return self._keep_claims_away(step, write, action.reason)
            case ReleaseForWipe():
                return self._keep_claims_away(step, self._pvs.release(step, action), Reason.UNKNOWN_DATA_CLASS_WIPES)
            case Offer():
                write = self._pvs.patch(step, action, manifest.patch(step, action, Condition()))
                return [write, *self._report(step, write.key)]
            case Keep() if isinstance(step.situation, BeingRead):
                return self._keep(step, action, messages.being_read(facts), ledger_saved)
            case Keep() if isinstance(step.situation, WipeDelayed):
                return self._keep(step, action, _waiting(messages.delayed(facts, step.situation.window)), ledger_saved)
            case Keep() if facts.growing_claim and may_expand(step):
                obstacle = why_not_expanded(facts, facts.growing_claim.size)
                return self._keep(step, action, _waiting(obstacle) if obstacle else Condition(), ledger_saved)
            case Keep():
                status = _waiting(messages.sentence(action.waiting_for, facts)) if action.waiting_for else Condition()
                return self._keep(step, action, status, ledger_saved)
            case Wipe():
                self._retries.forget(RetryKey(CREATE, facts.path))  # so that creating the next PV does not back off
                tolerations = facts.snapshot.config.job_tolerations if facts.is_wiped_by_job else None
                status = self._wipes.ensure(wipe_request(step), tolerations)
                return self._keep(step, Keep(), status) if facts.pv else []
            case Fetch():
                return self._report(step, retry_key(FETCH, facts))
        return []

    def _withdraw(self, step: Step, action: Withdraw, ledger_saved: bool) -> list[Write]:
        pv = step.facts.pv
        assert pv
        if pv.released and step.facts.volume and (blocker := self._running_cleaner(step, pv.name)):
            return self._keep(step, Keep(), _waiting(blocker), ledger_saved)
        write = self._pvs.delete(step, action)
        still_on_offer = pv.claim is None and not action.routine and self._is_stuck(write)
        instead = [self._pvs.reserve_instead_of_deleting(step)] if still_on_offer else []
        return [*instead, write, *self._report(step, write.key)]

    def _keep_claims_away(self, step: Step, write: Write, reason: Reason) -> list[Write]:
        """If the write that gives the PV a claimRef does not get through, the PV is deleted instead."""
        pv = step.facts.pv
        assert pv
        can_be_bound = not pv.claim_uid and not pv.deleting and self._is_stuck(write)
        instead = [self._pvs.delete(step, Withdraw(reason))] if can_be_bound else []
        return [*instead, write, *self._report(step, write.key)]

    def _keep(self, step: Step, action: Keep, status: Condition, ledger_saved: bool = True) -> list[Write]:
        assert step.facts.pv
        # If the server keeps rejecting this patch, the status annotation is sent in its own patch, which may succeed.
        if patch := manifest.patch(step, action, step.facts.pv.status, ledger_saved):
            write = self._pvs.patch(step, action, patch)
            if self._retries.problem(write.key):
                return [write, *self._report(step, write.key, status)]
        if status != step.facts.pv.status:
            patch = manifest.patch(step, action, status, ledger_saved)
        return [self._pvs.patch(step, action, patch)] if patch else []

    def _is_stuck(self, write: Write) -> bool:
        return bool(self._retries.problem(write.key)) or write.key in self._writer.unanswered()

    def _report(self, step: Step, key: RetryKey, own_status: Condition | None = None) -> list[Write]:
        """If the request `key` keeps failing, returns a write that puts the error in the PV's status annotation."""
        if not (problem := self._retries.problem(key)):
            return []
        self._reporter.not_provisioned(step.facts, problem)
        if step.facts.pv is None:
            self._reporter.node_warning("VolumeWaiting", problem)
            return []
        status = own_status or _waiting(problem)
        return [self._pvs.set_status(step, status)] if status != step.facts.pv.status else []

    def _running_cleaner(self, step: Step, pv_name: str) -> str:
        assert step.facts.volume
        key = retry_key(_WAIT_FOR_CLEANER, step.facts)
        if blocker := self._wipes.blocker(step.facts.volume, step.facts.path, pv_name):
            self._retries.postpone(key)
        else:
            self._retries.forget(key)
        return blocker


def _waiting(message: str) -> Condition:
    return Condition(Status.WAITING, message)


def _depends_on_ledger(step: Step) -> bool:
    """Holding a volume, and withdrawing one that is unfit, are safe whatever the ledger has."""
    if isinstance(step.action, Withdraw):
        return step.action.routine or (step.facts.pv is not None and step.facts.pv.released)
    return isinstance(step.action, Publish | Offer | ReleaseForWipe | Wipe)
