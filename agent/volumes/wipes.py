"""Keeps the node's wipes going, each on a thread or in a Job, and tells how they stand."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.config.model import Config, Toleration
from agent.ledger.locks import Report, WipeLock
from agent.model.volume import BLOCK, TopFolder, Volume
from agent.model.wipe import Outcome, Refused, WipeError, WipeRequest
from agent.operations import Control, Operation, Operations, percent
from agent.volumes.actions import Step
from agent.volumes.jobs import Job, Jobs
from common.contract import names
from common.contract.conditions import Condition, Status
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change

if TYPE_CHECKING:
    from agent.destroy.attempt import WipeAttempt

QUIET_START = 1.0  # a wipe that ends within this is never announced on its PV


@dataclass(slots=True, kw_only=True)
class WipeProgress:
    """One release's wipe, through all its tries."""

    request: WipeRequest
    operation: Operation[str]  # its result is the level that was achieved, or nothing if it only made a Job
    attempt: WipeAttempt | None = None  # while a thread works on it
    by_job: bool = False
    job: Job | None = None
    job_progress: float | None = None
    job_failure: str = ""  # the last one that was counted
    queued: bool = False  # its PV says that it waits for its turn

    @property
    def job_is_running(self) -> bool:
        return self.job is not None and not self.job.finished

    @property
    def running(self) -> bool:
        return self.attempt is not None or self.job_is_running

    @property
    def share_done(self) -> float | None:
        return attempt.control.share_done if (attempt := self.attempt) else self.job_progress

    @property
    def last_error(self) -> Condition:
        error = self.operation.error
        return (
            Condition(Status.WAITING if isinstance(error, Refused) else Status.FAILED, str(error))
            if error
            else Condition()
        )


def _new_attempt(*arguments: Any) -> WipeAttempt:
    from agent.destroy.attempt import WipeAttempt  # many nodes go for months without a wipe

    return WipeAttempt(*arguments)


class Wipes:
    """`notice` and `all` may be called from any thread. The rest belongs to the agent's loop."""

    def __init__(
        self,
        api: Api,
        jobs: Jobs,
        operations: Operations,
        state_dir: Path,
        wake: Callable[[], None],
        new_attempt: Callable[..., WipeAttempt] = _new_attempt,
    ) -> None:
        self._api = api
        self._clock = api.clock
        self._jobs = jobs
        self._operations = operations
        self._state_dir = state_dir
        self._wake = wake
        self._new_attempt = new_attempt
        self._wipes: dict[str, WipeProgress] = {}  # by identity
        self._active: dict[str, WipeProgress] = {}  # those that may have a thread or a Job
        self._prepared: set[str] = set()
        self._ended_in_jobs: list[Outcome] = []

    def all(self) -> list[WipeProgress]:
        return list(self._wipes.copy().values())

    def notice(self, change: Change[PersistentVolume]) -> None:
        """Stops a wipe at once if its PV no longer allows it, without waiting for the agent's loop."""
        for wipe in self._active.copy().values():
            if attempt := wipe.attempt:
                attempt.notice(change)

    def prepare(self, identities: set[str]) -> None:
        """Begins a pass, and creates these volumes' lock files now, in case the disk is full when a wipe needs them."""
        self._active = {identity: wipe for identity, wipe in self._wipes.items() if wipe.running}
        self._count_jobs()
        self._operations.begin_pass()
        for identity in identities - self._prepared:
            WipeLock(self._state_dir, identity).reserve_room()
        self._prepared = identities

    def ensure(self, request: WipeRequest, job_tolerations: Sequence[Toleration] | None) -> Condition:
        """Starts the wipe unless it is running or has to wait, and returns its status.

        The wipe runs in the agent if `job_tolerations` is None, and otherwise in a Job, even if the list is empty.
        """
        wipe = self._wipes.get(request.identity)
        if wipe and wipe.request.release != request.release and wipe.attempt:
            wipe.attempt.control.stop("its PV was released again")
            return Condition(Status.WAITING, "an earlier wipe is stopping")
        if wipe is None or wipe.request.release != request.release:
            wipe = self._wipes[request.identity] = WipeProgress(request=request, operation=Operation(self._clock))
        if attempt := wipe.attempt:
            return _running_status(wipe, attempt.control)
        if wipe.request != request:  # such as a corrected cleaner
            wipe.request, wipe.operation.not_before = request, 0
        had_a_job, wipe.job = wipe.job, self._jobs.find(request.pv_name) if request.kind == BLOCK else None
        if wipe.job or had_a_job:
            self._active[request.identity] = wipe
            self._count_jobs()
        if wipe.job:
            return self._follow_job(wipe, wipe.job)
        wipe.job_failure = ""
        if not wipe.operation.is_due:
            return wipe.last_error
        if not self._operations.has_room():
            # Report the wait only if the queue has stalled, because that costs two writes to each queued PV.
            wipe.queued |= self._clock.monotonic() - self._operations.last_heavy_start >= QUIET_START
            return Condition(Status.WAITING, self._operations.queue_message) if wipe.queued else wipe.last_error
        self._active[request.identity] = wipe
        wipe.queued, wipe.by_job = False, job_tolerations is not None
        wipe.attempt = attempt = self._new_attempt(request, self._api, self._state_dir, self._due)
        work = partial(self._work, attempt, job_tolerations)
        self._operations.start(wipe.operation, attempt.control, work, self._wake, heavy=True)
        return wipe.last_error

    def collect(self) -> Iterator[Outcome]:
        """What has ended since the last call."""
        outcomes, self._ended_in_jobs = self._ended_in_jobs, []
        yield from outcomes
        for wipe in self._active.values():
            if wipe.attempt and (ended := wipe.operation.collect()):
                request, wipe.attempt, level = wipe.attempt.request, None, ended.result or ""
                if level or ended.error:
                    yield Outcome(
                        request=request, by_job=wipe.by_job, seconds=ended.seconds, level=level, error=ended.error
                    )

    def blocker(self, volume: Volume, host_path: str, pv_name: str) -> str:
        """Says what may still write to the volume, if anything. Until that ends, its PV is not created or deleted."""
        running = (wipe.request for wipe in self._active.values() if wipe.attempt)
        if any(request.identity == volume.identity or request.host_path == host_path for request in running):
            return "a wipe is still stopping"
        if volume.kind == BLOCK and (job := self._jobs.find(pv_name)):
            self._jobs.delete(job)
            if not job.finished:
                return f"the pod of Job {job.name} is still there; see kubectl get pods -n {self._jobs.namespace}"
        if WipeLock(self._state_dir, volume.identity).is_held():
            return "a cleaner is still running; end it on the node"
        return ""

    def keep_only(self, wanted: Collection[str], pvs: Collection[PersistentVolume], config: Config) -> None:
        """Forgets the wipes of other identities, stops those of a removed class, and deletes Jobs that lost their PV.

        A running wipe is otherwise left to finish, since its volume may only be slow to answer or have a new name.
        """
        jobs = {job.uid: job for job in self._jobs.known()}
        for identity, wipe in list(self._wipes.items()):
            if identity in wanted:
                continue
            if not wipe.attempt:
                del self._wipes[identity]
                jobs |= {wipe.job.uid: wipe.job} if wipe.job else {}
            elif not config.serves(wipe.request.host_path):
                wipe.attempt.control.stop("its class was removed from the config")
        being_wiped = {wipe.request.pv_name for wipe in self._wipes.values()}
        by_name = {names.label_value(pv.name): pv for pv in pvs} if jobs else {}
        for job in jobs.values():
            if pv := by_name.get(job.pv_name):
                allowed = job.is_for(pv.uid, pv.claim_uid) and pv.released and pv.policy == "Delete"
                if not (allowed and (pv.name in being_wiped or config.serves(pv.path))):
                    self._jobs.delete(job)

    def discard_report(self, identity: str) -> None:
        """Call this before the ledger asks for a new wipe, so that an old report of success cannot pass for its own."""
        WipeLock(self._state_dir, identity).discard_success()

    def retry_refused(self) -> float:
        """Retries refused wipes soon, since an unmount may have freed their volumes. Returns when the first is due."""
        idle = (wipe.operation for wipe in self._wipes.values() if not wipe.running)
        refused = [operation for operation in idle if isinstance(operation.error, Refused)]
        for operation in refused:
            operation.not_before = min(operation.not_before, self._clock.monotonic() + 0.5)
        return min((operation.not_before for operation in refused), default=math.inf)

    def failed(self) -> frozenset[str]:
        return frozenset(key for key, wipe in self._wipes.items() if wipe.operation.error and not wipe.attempt)

    def next_look(self) -> float | None:
        """In how many seconds the status of a wipe may have changed without a wake-up."""
        now = self._clock.monotonic()
        soon = (wipe.running or now < wipe.operation.not_before < now + QUIET_START for wipe in self._wipes.values())
        return QUIET_START if any(soon) else None

    def stop(self) -> None:
        """A Job goes on. An interrupted wipe is in the ledger, and the next agent starts it again."""
        self._operations.stop_and_wait_for([wipe.operation for wipe in self.all()], "the agent is stopping")

    def _count_jobs(self) -> None:
        self._operations.running_in_jobs = sum(wipe.job_is_running for wipe in self._active.values())

    def _due(self) -> list[WipeRequest]:
        return [wipe.request for wipe in self.all()]

    def _work(self, attempt: WipeAttempt, job_tolerations: Sequence[Toleration] | None) -> str:
        if job_tolerations is None:
            return attempt.perform(self._api.may_write or (lambda: True))
        attempt.check()
        if not attempt.lock.read_report(attempt.request.release).level:
            attempt.lock.write_report(Report(""))  # or an earlier Job's error would pass for this one's
        self._jobs.create(attempt.request, job_tolerations)
        return ""

    def _follow_job(self, wipe: WipeProgress, job: Job) -> Condition:
        """Returns the Job's status.

        Success counts only with a report in this volume's lock file, which proves that the Job wiped this very volume.
        """
        request, where = wipe.request, f"Job {self._jobs.namespace}/{job.name}"
        lock = WipeLock(self._state_dir, request.identity)
        is_for_it = job.is_for(request.pv_uid, request.claim.uid) and not job.deleting
        if job.foreign and is_for_it and not job.finished:
            way_out = f"to begin sooner, run kubectl delete job -n {self._jobs.namespace} {job.name}"
            return Condition(Status.WAITING, f"the wipe begins once the earlier one in {where} has ended; {way_out}")
        if job.foreign:
            lock.write_report(Report(""))
        report = lock.read_report(request.release)
        if job.foreign or not is_for_it or (job.succeeded and not report.level):
            self._jobs.delete(job)
            wipe.operation.not_before = self._clock.monotonic() + 0.5
            return Condition(Status.WAITING, f"the earlier Job {job.name} is being deleted")
        seconds = (self._clock.now() - datetime.fromisoformat(job.started)).total_seconds()
        if job.succeeded:
            wipe.job = None
            self._job_ended(wipe, Outcome(request=request, by_job=True, seconds=seconds, level=report.level))
        elif failure := report.error or job.failure:
            retry = f"to try again, run kubectl delete job -n {self._jobs.namespace} {job.name}"
            error = WipeError(f"Job {job.name}: {failure}; {retry}")
            if failure != wipe.job_failure:
                wipe.job_failure = failure
                self._job_ended(wipe, Outcome(request=request, by_job=True, seconds=seconds, error=error))
            return Condition(Status.FAILED, str(error))
        wipe.job_progress = report.progress
        if not (job.pod_is_running or report.level) and (why := self._jobs.why_not_started(job)):
            way_out = f"see kubectl describe job -n {self._jobs.namespace} {job.name}"
            return Condition(Status.WAITING, f"the wipe in {where} has not started: {why}; {way_out}")
        return _progress_status(report.progress, f"in {where}")

    def _job_ended(self, wipe: WipeProgress, outcome: Outcome) -> None:
        wipe.operation.count(outcome.error)
        self._ended_in_jobs.append(outcome)
        self._wake()


def _running_status(wipe: WipeProgress, control: Control) -> Condition:
    if overdue := control.overdue:
        return Condition(Status.FAILED, overdue)
    return wipe.last_error if control.seconds < QUIET_START else _progress_status(control.share_done, "in the agent")


def _progress_status(share_done: float | None, where: str) -> Condition:
    return Condition(Status.WIPING, where if share_done is None else f"{percent(share_done)}% done {where}")


def wipe_request(step: Step) -> WipeRequest:
    facts, record = step.facts, step.record
    assert facts.entry and facts.volume and record and record.claim
    settings, is_device = facts.settings, facts.volume.kind == BLOCK
    top_folder = replace(
        record.top_folder or _as_made(facts.volume), **settings.top_folder.model_dump(exclude_none=True)
    )
    return WipeRequest(
        pv_name=record.pv_name,
        pv_uid=record.pv_uid,
        claim=record.claim,
        earlier_claims=tuple(claim for claim in record.claims if claim != record.claim),
        stamps=(own.stamp, own.previous_stamp or own.stamp) if (own := facts.pv_record) else (),
        identity=facts.volume.identity,
        marks=facts.volume.marks,
        kind=facts.volume.kind,
        folder=settings.folder,
        path=facts.entry.path,
        host_path=facts.path,
        command=settings.block_cleaner_command if is_device else settings.filesystem_cleaner_command,
        top_folder=None if is_device else top_folder,
        timeout=settings.wipe_timeout,
        rate=settings.wipe_rate,
        pv_deleted=facts.pv is None,
        shared=settings.shared,
        size=facts.volume.size,
        slice=facts.entry.slice,
        crypt_queues=settings.keeps_crypt_queues,
    )


def _as_made(volume: Volume) -> TopFolder:
    """For a volume that was never seen blank: what mkfs or mount gives a filesystem, or mkdir a folder."""
    whole = volume.root == "/"
    if whole and volume.filesystem.startswith("tmpfs:"):
        return TopFolder(mode=0o1777)
    return TopFolder(lost_found=whole and volume.filesystem.startswith("ext:"))
