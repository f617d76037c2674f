"""Takes the actions of a plan, and turns each outcome into a retry, a metric and a log line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import structlog

from agent.cluster import ClusterView
from agent.host.disk import BLOCK
from agent.metrics import Metrics
from agent.plan import manifest
from agent.plan.actions import Hold, Idle, Keep, Open, Publish, Step, Wipe, Withdraw
from agent.report import Reporter
from agent.wipe.order import Order
from agent.wipe.runner import Wipes
from common.kube.api import Api
from common.kube.errors import ApiError, Conflict, NotFound, NotLeading, Unavailable
from common.kube.resources import VOLUMES
from common.runtime.pacing import backoff

log = structlog.get_logger()


class _Blocked(Exception):
    """Something may still be writing to the disk."""


@dataclass(frozen=True, slots=True)
class _Setback:
    count: int
    retry_at: float
    problem: str  # for /ready


class Applier:
    def __init__(self, api: Api, view: ClusterView, wipes: Wipes, reporter: Reporter, metrics: Metrics) -> None:
        self._api = api
        self._clock = api.clock
        self._view = view
        self._wipes = wipes
        self._reporter = reporter
        self._metrics = metrics
        self._setbacks: dict[str, _Setback] = {}
        self._failed_now: set[str] = set()
        self._began = 0.0
        self.not_created: set[str] = set()  # see World

    def problems(self) -> list[str]:
        return [setback.problem for setback in self._setbacks.values() if setback.problem]

    def next_retry(self) -> float | None:
        return min((setback.retry_at - self._clock.monotonic() for setback in self._setbacks.values()), default=None)

    def due(self, step: Step) -> bool:
        setback = self._setbacks.get(step.slot.key)
        return setback is None or setback.retry_at <= self._clock.monotonic()

    def set_back(self, step: Step, error: Exception) -> None:
        """Raises the error again if the other volumes would fare no better."""
        slot = step.slot
        count = self._setbacks[slot.key].count + 1 if slot.key in self._setbacks else 1
        routine = isinstance(error, _Blocked) or (isinstance(error, Conflict | NotFound) and count < 5)
        delay = backoff(count, 0.02 if routine else 0.2, 2 if isinstance(error, _Blocked) else 15)
        delay = max(delay, error.retry_after if isinstance(error, ApiError) else 0)
        self._setbacks[slot.key] = _Setback(count, self._clock.monotonic() + delay, "" if routine else str(error))
        self._failed_now.add(slot.key)
        (log.debug if routine else log.warning)("will try again", path=slot.path, error=str(error))
        if slot.pv and isinstance(error, Conflict | NotFound):
            self._view.doubt([slot.pv.name])
        if isinstance(error, NotLeading) or (isinstance(error, Unavailable) and error.status in (0, 401, 429)):
            raise error

    def apply(self, steps: Sequence[Step], began: float, unsaved: str) -> None:
        """`unsaved` says why the steps' records are not on disk. Then nothing is offered, wiped or let go."""
        self._began = began
        self._setbacks = {step.slot.key: s for step in steps if (s := self._setbacks.get(step.slot.key))}
        self.not_created = {
            disk.identity
            for step in steps
            if (disk := step.slot.disk)
            and not step.slot.pv
            and (isinstance(step.action, Publish) or disk.identity in self.not_created)
        }
        failed, self._failed_now = self._failed_now, set()
        for step in steps:
            if step.slot.key not in failed and self.due(step):
                try:
                    self._take(_without_ledger(step, unsaved) if unsaved else step)
                    self._setbacks.pop(step.slot.key, None)
                except (ApiError, _Blocked) as error:
                    self.set_back(step, error)
        self._failed_now = set()

    def _take(self, step: Step) -> None:
        match action := step.action:
            case Publish():
                self._publish(step, action)
            case Withdraw():
                self._withdraw(step, action)
            case Wipe():
                self._wipe(step)
            case Keep() | Open() | Hold():
                self._patch(step, action)

    def _publish(self, step: Step, action: Publish) -> None:
        self._await_cleaners(step, action.name)
        assert step.slot.disk
        self.not_created.discard(identity := step.slot.disk.identity)
        try:
            with self._metrics.request("create"):
                pv = self._view.absorb(self._api.create(VOLUMES, manifest.new_volume(step, action)))
        except ApiError as error:
            if isinstance(error, NotLeading) or 400 <= error.status < 500:  # any other may have landed
                self.not_created.add(identity)
            raise
        self._metrics.published(pv.mode, self._clock.monotonic() - self._began)
        self._reporter.published(step, pv)

    def _withdraw(self, step: Step, action: Withdraw) -> None:
        pv = step.slot.pv
        assert pv
        if pv.released:
            self._await_cleaners(step, pv.name)
        with self._metrics.request("delete"):
            answer = self._api.delete(VOLUMES, pv.name, uid=pv.uid, version=pv.version)
        if "deletionTimestamp" in answer.get("metadata", {}):
            self._view.absorb(answer)
        self._reporter.withdrawn(pv, action)

    def _wipe(self, step: Step) -> None:
        slot, record = step.slot, step.record
        assert slot.entry and slot.disk and record and record.claim
        settings, config, device = slot.settings, slot.world.config, slot.disk.kind == BLOCK
        order = Order(
            record.pv_name,
            record.pv_uid,
            record.claim,
            slot.disk.identity,
            slot.disk.kind,
            settings.folder,
            slot.entry.path,
            slot.path,
            settings.block_cleaner_command if device else settings.filesystem_cleaner_command,
            settings.wipe_timeout,
            pv_deleted=slot.pv is None,
            shared=settings.shared,
            size=slot.disk.size,
        )
        status = self._wipes.ensure(order, config.job_tolerations if config.use_job_for_cleaning and device else None)
        if slot.pv:
            self._patch(step, Keep(status))

    def _patch(self, step: Step, action: Keep | Open | Hold) -> None:
        if changes := manifest.changes(step, action):
            assert step.slot.pv
            self._reporter.patched(
                step, action, self._view.absorb(self._api.patch(VOLUMES, step.slot.pv.name, changes))
            )

    def _await_cleaners(self, step: Step, pv_name: str) -> None:
        slot = step.slot
        assert slot.disk
        if blocker := self._wipes.blocker(slot.disk.identity, slot.path, pv_name, slot.disk.kind):
            if slot.pv:
                self._patch(step, Keep(f"Waiting: {blocker}"))
            else:
                self._reporter.node_warning("VolumeWaiting", f"{slot.path} is not published: {blocker}")
            raise _Blocked(blocker)


def _without_ledger(step: Step, why: str) -> Step:
    pv, action = step.slot.pv, step.action
    if isinstance(action, Publish | Open | Wipe) or (
        isinstance(action, Withdraw) and (action.routine or not pv or pv.released)
    ):
        return replace(step, action=Keep(f"Waiting: {why}") if pv else Idle())
    return step
