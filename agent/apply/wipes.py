"""Keeps the node's wipes going, each on a thread or in a Job, and tells how they stand."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from agent.apply.jobs import Job, Jobs
from agent.config.model import Config, Toleration
from agent.ledger.wipe_lock import Report, WipeLock
from agent.model.volume import BLOCK, Volume
from agent.model.wipe import Outcome, Refused, Stopped, WipeError, WipeRequest
from common.contract import names
from common.contract.conditions import Condition, Status
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.errors import ApiError
from common.runtime.pacing import backoff

if TYPE_CHECKING:
    from agent.destroy.attempt import WipeAttempt

log = structlog.get_logger()

QUIET_START = 1.0  # a wipe that ends within this is never announced on its PV
TURN_PATIENCE = 0.1  # a pass waits this long for a running wipe to end, since that is cheaper than another pass
MOST_WAITING = 0.5  # and this long in all
LONGEST_WAIT = 10.0  # between tries after a refusal, which costs two reads
LONGEST_RETRY = 300.0  # between tries after a failure, which may cost a whole pass over the drive


@dataclass(slots=True, kw_only=True)
class WipeProgress:
    """One release's wipe, through all its tries."""

    request: WipeRequest
    attempt: WipeAttempt | None = None  # while a thread works on it
    thread: threading.Thread | None = None
    job: Job | None = None
    job_progress: float | None = None
    job_failure: str = ""  # the last one that was counted
    error: WipeError | None = None
    failures: int = 0
    not_before: float = 0
    finished: bool = False  # its thread has wiped the volume, and that is yet to be collected
    queued: bool = False  # its PV says that it waits for its turn

    @property
    def running(self) -> bool:
        return self.attempt is not None or (self.job is not None and not self.job.finished)

    @property
    def share_done(self) -> float | None:
        return attempt.progress if (attempt := self.attempt) else self.job_progress

    @property
    def last_error(self) -> Condition:
        code = Status.WAITING if isinstance(self.error, Refused) else Status.FAILED
        return Condition(code, str(self.error)) if self.error else Condition()


def _new_attempt(*arguments: Any) -> WipeAttempt:
    from agent.destroy.attempt import WipeAttempt  # many nodes go for months without a wipe

    return WipeAttempt(*arguments)


class Wipes:
    """`notice` and `all` may be called from any thread. The rest belongs to the agent's loop."""

    def __init__(
        self,
        api: Api,
        jobs: Jobs,
        state_dir: Path,
        limit: int,
        wake: Callable[[], None],
        new_attempt: Callable[..., WipeAttempt] = _new_attempt,
        new_thread: Callable[..., threading.Thread] = threading.Thread,
    ) -> None:
        self._api = api
        self._clock = api.clock
        self._jobs = jobs
        self._state_dir = state_dir
        self._limit = limit
        self._wake = wake
        self._new_attempt = new_attempt
        self._new_thread = new_thread
        self._wipes: dict[str, WipeProgress] = {}  # by identity
        self._active: dict[str, WipeProgress] = {}  # those that may have a thread or a Job
        self._finishing = threading.Event()
        self._queue_moved = self._wait_until = 0.0
        self._prepared: set[str] = set()
        self._looked = 0.0
        self._outcomes: queue.SimpleQueue[tuple[WipeProgress, Outcome]] = queue.SimpleQueue()

    def all(self) -> list[WipeProgress]:
        return list(self._wipes.copy().values())

    def notice(self, change: Change[PersistentVolume]) -> None:
        """Stops a wipe at once if its PV no longer allows it, without waiting for the agent's loop."""
        for wipe in self._active.copy().values():
            if attempt := wipe.attempt:
                attempt.notice(change)

    def prepare(self, identities: set[str]) -> None:
        """Begins a pass. It makes what these volumes' wipes will need in the state folder, while that has room."""
        self._active = {identity: wipe for identity, wipe in self._wipes.items() if wipe.running}
        self._wait_until = self._clock.monotonic() + MOST_WAITING
        for identity in identities - self._prepared:
            WipeLock(self._state_dir, identity).reserve_room()
        self._prepared = identities

    def ensure(self, request: WipeRequest, job_tolerations: Sequence[Toleration] | None) -> Condition:
        """Starts the wipe unless it runs or has to wait, and returns its status.

        It runs in a Job if that has tolerations, even none, and in the agent if they are None.
        """
        wipe = self._wipes.get(request.identity)
        if wipe and wipe.request.release != request.release and wipe.attempt:
            wipe.attempt.stop("its PV was released again")
            return Condition(Status.WAITING, "an earlier wipe is stopping")
        if wipe is None or wipe.request.release != request.release:
            wipe = self._wipes[request.identity] = WipeProgress(request=request)
        if attempt := wipe.attempt:
            return self._running_status(wipe, attempt)
        if wipe.request != request:  # such as a corrected cleaner
            wipe.request, wipe.not_before = request, 0
        wipe.job = self._jobs.find(request.pv_name) if request.kind == BLOCK else None
        if wipe.job:
            self._active[request.identity] = wipe
            return self._follow_job(wipe, wipe.job)
        wipe.job_failure = ""
        if self._clock.monotonic() < wipe.not_before:
            return wipe.last_error
        if not self._take_turn():
            return self._queued_status(wipe)
        self._active[request.identity], self._queue_moved = wipe, self._clock.monotonic()
        wipe.queued = False
        wipe.attempt = attempt = self._new_attempt(request, self._api, self._state_dir, self._due)
        wipe.thread = self._new_thread(target=self._work, args=(wipe, attempt, job_tolerations), daemon=True)
        wipe.thread.start()
        return wipe.last_error

    def collect(self) -> Iterator[Outcome]:
        """What has ended since the last call."""
        while not self._outcomes.empty():
            wipe, outcome = self._outcomes.get()
            wipe.attempt, wipe.finished = None, False
            wipe.job = None if outcome.level else wipe.job
            if not isinstance(outcome.error, Stopped):
                wipe.error = outcome.error
            if outcome.error:
                wipe.failures += 1
                longest = LONGEST_WAIT if isinstance(outcome.error, Refused | Stopped) else LONGEST_RETRY
                wipe.not_before = self._clock.monotonic() + backoff(wipe.failures, 0.5, longest)
            if outcome.level or outcome.error:
                yield outcome

    def blocker(self, volume: Volume, host_path: str, pv_name: str) -> str:
        """What may still write to that volume. Until there is nothing, it is not published and its PV stays."""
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
                wipe.attempt.stop("its class was removed from the config")
        being_wiped = {wipe.request.pv_name for wipe in self._wipes.values()}
        by_name = {names.label_value(pv.name): pv for pv in pvs} if jobs else {}
        for job in jobs.values():
            if pv := by_name.get(job.pv_name):
                allowed = job.is_for(pv.uid, pv.claim_uid) and pv.released and pv.policy == "Delete"
                if not (allowed and (pv.name in being_wiped or config.serves(pv.path))):
                    self._jobs.delete(job)

    def discard_reports(self, identities: Iterable[str]) -> None:
        """Call this before the ledger asks for a new wipe, which an earlier one's report must not excuse."""
        for identity in identities:
            WipeLock(self._state_dir, identity).write_report(Report(""))

    def retry_refused(self, refusal: type[Refused] = Refused) -> float:
        """Something was unmounted, perhaps what a wipe was waiting for. Returns when the first is due, if ever."""
        refused = [wipe for wipe in self._wipes.values() if isinstance(wipe.error, refusal) and not wipe.running]
        for wipe in refused:
            wipe.not_before = min(wipe.not_before, self._clock.monotonic() + 0.5)
        return min((wipe.not_before for wipe in refused), default=math.inf)

    def failed(self) -> frozenset[str]:
        return frozenset(identity for identity, wipe in self._wipes.items() if wipe.error and not wipe.attempt)

    def next_look(self) -> float | None:
        """In how many seconds something will have changed without a wake-up."""
        now = self._clock.monotonic()
        since, self._looked = self._looked, now  # so a retry that fell due late in this pass gets the next
        times = [now + QUIET_START if wipe.running else wipe.not_before for wipe in self._wipes.values()]
        return min((max(time - now, 0) for time in times if time > since), default=None)

    def stop(self) -> None:
        """A Job goes on. An interrupted wipe is in the ledger, and the next agent starts it again."""
        for wipe in self._wipes.values():
            if wipe.attempt:
                wipe.attempt.stop("the agent is stopping")
        for wipe in self._wipes.values():
            if wipe.thread:
                wipe.thread.join()

    def _take_turn(self) -> bool:
        """Whether another wipe may start. While short ones keep ending, one pass starts many."""
        while True:
            self._finishing.clear()
            running = [wipe for wipe in self._active.values() if wipe.running and not wipe.finished]
            if len(running) < self._limit:
                return True
            now = self._clock.monotonic()
            worth_waiting = now < min(self._wait_until, self._queue_moved + TURN_PATIENCE)
            if not (worth_waiting and self._finishing.wait(TURN_PATIENCE)):
                self._wait_until = 0
                return False

    def _queued_status(self, wipe: WipeProgress) -> Condition:
        """A queue that keeps moving is not worth two writes to each PV in it."""
        wipe.queued |= self._clock.monotonic() - self._queue_moved >= QUIET_START
        waiting = Condition(Status.WAITING, f"{self._limit} other wipes are running; see --max-concurrent-wipes")
        return waiting if wipe.queued else wipe.last_error

    def _due(self) -> list[WipeRequest]:
        return [wipe.request for wipe in self.all()]

    def _work(self, wipe: WipeProgress, attempt: WipeAttempt, job_tolerations: Sequence[Toleration] | None) -> None:
        level, error = "", None
        try:
            if job_tolerations is None:
                level = attempt.perform(self._api.may_write or (lambda: True))
            else:
                attempt.check()
                if not attempt.lock.read_report(attempt.request.release).level:
                    attempt.lock.write_report(Report(""))  # or an earlier Job's error would pass for this one's
                self._jobs.create(attempt.request, job_tolerations)
        except WipeError as failure:
            error = failure
        except ApiError as failure:
            error = Refused(str(failure))
        except Exception as failure:
            log.exception("a wipe broke", pv=attempt.request.pv_name)
            error = WipeError(f"{failure!r}; see the agent's log")
        seconds = self._clock.monotonic() - attempt.started
        by_job = job_tolerations is not None
        wipe.finished = bool(level)
        self._finishing.set()
        self._end(wipe, Outcome(request=attempt.request, by_job=by_job, seconds=seconds, level=level, error=error))

    def _end(self, wipe: WipeProgress, outcome: Outcome) -> None:
        self._outcomes.put((wipe, outcome))
        self._wake()

    def _running_status(self, wipe: WipeProgress, attempt: WipeAttempt) -> Condition:
        if overdue := attempt.overdue:  # it may be stuck in the kernel, where it cannot notice
            return Condition(Status.FAILED, overdue)
        if self._clock.monotonic() - attempt.started < QUIET_START:
            return wipe.last_error
        return _progress_status(attempt.progress, "in the agent")

    def _follow_job(self, wipe: WipeProgress, job: Job) -> Condition:
        """A Job counts only by its report in the volume's lock file, which shows that it wiped this very volume."""
        request = wipe.request
        report = WipeLock(self._state_dir, request.identity).read_report(request.release)
        failure = report.error or job.failure
        useless = (job.succeeded and not report.level) or (failure and job.outdated)
        if useless or job.deleting or not job.is_for(request.pv_uid, request.claim.uid):
            self._jobs.delete(job)
            wipe.not_before = self._clock.monotonic() + 0.5
            return Condition(Status.WAITING, f"the earlier Job {job.name} is being deleted")
        seconds = (self._clock.now() - datetime.fromisoformat(job.started)).total_seconds()
        if job.succeeded:
            self._end(wipe, Outcome(request=request, by_job=True, seconds=seconds, level=report.level))
        elif failure:
            retry = f"to try again, run kubectl delete job -n {self._jobs.namespace} {job.name}"
            error = WipeError(f"Job {job.name}: {failure}; {retry}")
            if failure != wipe.job_failure:
                wipe.job_failure = failure
                self._end(wipe, Outcome(request=request, by_job=True, seconds=seconds, error=error))
            return Condition(Status.FAILED, str(error))
        wipe.job_progress = report.progress
        return _progress_status(report.progress, f"in Job {self._jobs.namespace}/{job.name}")


def _progress_status(progress: float | None, where: str) -> Condition:
    """In steps of 5%, so that a long wipe costs twenty writes."""
    return Condition(Status.WIPING, where if progress is None else f"{int(progress * 20) * 5}% done {where}")
