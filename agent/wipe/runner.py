"""Keeps the node's wipes going, each on a thread or in a Job, and tells how they stand."""

import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import structlog

from agent.config.model import Toleration
from agent.host.disk import BLOCK
from agent.wipe.jobs import Job, Jobs
from agent.wipe.lock import DiskLock, Report
from agent.wipe.order import Order, Refused, Stopped, WipeError
from agent.wipe.perform import Attempt
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.errors import ApiError
from common.runtime.pacing import backoff

log = structlog.get_logger()

QUIET_START = 1.0  # a wipe that ends within this is never announced on its PV
LONGEST_WAIT = 10.0  # between tries after a refusal, which costs two reads
LONGEST_RETRY = 300.0  # between tries after a failure, which may cost a whole pass over the disk


@dataclass(frozen=True, slots=True)
class Outcome:
    order: Order
    by_job: bool
    seconds: float
    level: str = ""
    error: WipeError | None = None


@dataclass(slots=True)
class Wipe:
    """One release's wipe, through all its tries."""

    order: Order
    attempt: Attempt | None = None  # while a thread works on it
    thread: threading.Thread | None = None
    job: Job | None = None
    progress: float | None = None  # a Job's
    error: WipeError | None = None
    failures: int = 0
    not_before: float = 0

    @property
    def running(self) -> bool:
        return self.attempt is not None or (self.job is not None and not self.job.finished)

    @property
    def share_done(self) -> float | None:
        return attempt.progress if (attempt := self.attempt) else self.progress


class Wipes:
    """`notice` and `snapshot` may be called from any thread; the rest belongs to the agent's loop."""

    def __init__(self, api: Api, jobs: Jobs, state_dir: Path, limit: int, wake: Callable[[], None]) -> None:
        self._api = api
        self._clock = api.clock
        self._jobs = jobs
        self._state_dir = state_dir
        self._limit = limit
        self._wake = wake
        self._wipes: dict[str, Wipe] = {}  # by identity
        self._looked = 0.0
        self._outcomes: queue.SimpleQueue[tuple[Wipe, Outcome]] = queue.SimpleQueue()

    def snapshot(self) -> list[Wipe]:
        return list(self._wipes.copy().values())

    def notice(self, change: Change[PersistentVolume]) -> None:
        """Stops a wipe at once if its PV no longer allows it, without waiting for the agent's loop."""
        for wipe in self.snapshot():
            if attempt := wipe.attempt:
                attempt.notice(change)

    def ensure(self, order: Order, job_tolerations: Sequence[Toleration] | None) -> str:
        """Starts the wipe unless it runs or has to wait, and returns its status. With tolerations, in a Job."""
        wipe = self._wipes.get(order.identity)
        if wipe and wipe.order.release != order.release and wipe.attempt:
            wipe.attempt.stop("its PV was released again")
            return "Waiting: an earlier wipe is stopping"
        if wipe is None or wipe.order.release != order.release:
            wipe = self._wipes[order.identity] = Wipe(order)
        if attempt := wipe.attempt:
            return self._running_status(wipe, attempt)
        if wipe.order != order:  # such as a corrected cleaner
            wipe.order, wipe.not_before = order, 0
        wipe.job = self._jobs.find(order.pv_name) if order.kind == BLOCK else None
        if wipe.job:
            return self._follow_job(wipe, wipe.job)
        if self._clock.monotonic() < wipe.not_before:
            return _error_status(wipe)
        if sum(other.running for other in self._wipes.values()) >= self._limit:
            return f"Waiting: {self._limit} other wipes are running; see --max-concurrent-wipes"
        wipe.attempt = attempt = Attempt(order, self._api, self._state_dir)
        wipe.thread = threading.Thread(
            target=self._work, args=(wipe, attempt, job_tolerations), name="wipe", daemon=True
        )
        wipe.thread.start()
        return _error_status(wipe)

    def collect(self) -> Iterator[Outcome]:
        """What has ended since the last call."""
        while not self._outcomes.empty():
            wipe, outcome = self._outcomes.get()
            wipe.attempt = None
            wipe.job = None if outcome.level else wipe.job
            if not isinstance(outcome.error, Stopped):
                wipe.error = outcome.error
            if outcome.error:
                wipe.failures += 1
                longest = LONGEST_WAIT if isinstance(outcome.error, Refused | Stopped) else LONGEST_RETRY
                wipe.not_before = self._clock.monotonic() + backoff(wipe.failures, 0.5, longest)
            if outcome.level or outcome.error:
                yield outcome

    def blocker(self, identity: str, host_path: str, pv_name: str, kind: str) -> str:
        """What may still write to that disk. Until there is nothing, it is not published and its PV stays."""
        if any(
            w.attempt and (w.order.identity == identity or w.order.host_path == host_path) for w in self._wipes.values()
        ):
            return "a wipe is still stopping"
        if kind == BLOCK and (job := self._jobs.find(pv_name)):
            self._jobs.delete(job)
            if not job.finished:
                return f"the pod of Job {job.name} is still there; see kubectl get pods -n {self._jobs.namespace}"
        return "a cleaner is still running; end it on the node" if DiskLock(self._state_dir, identity).is_held() else ""

    def retain(self, wanted: Collection[str], volumes: Collection[PersistentVolume]) -> None:
        """Forgets the wipes of other identities, and deletes each Job that its PV no longer allows."""
        jobs = {job.uid: job for job in self._jobs.known()}
        for identity, wipe in list(self._wipes.items()):
            if identity not in wanted and not wipe.attempt:
                del self._wipes[identity]
                jobs |= {wipe.job.uid: wipe.job} if wipe.job else {}
        by_name = {names.label_value(pv.name): pv for pv in volumes} if jobs else {}
        for job in jobs.values():
            pv = by_name.get(job.pv_name)
            if pv and not (job.is_for(pv.uid, pv.claim_uid) and pv.released and pv.policy == "Delete"):
                self._jobs.delete(job)

    def recorded(self, identity: str) -> None:
        """The ledger has the result, so the report in the lock file must not excuse another wipe."""
        DiskLock(self._state_dir, identity).write_report(Report(""))

    def retry_refused(self) -> None:
        """Something was unmounted, perhaps what a wipe was waiting for."""
        for wipe in self._wipes.values():
            if isinstance(wipe.error, Refused):
                wipe.not_before = min(wipe.not_before, self._clock.monotonic() + 0.5)

    def failed(self) -> frozenset[str]:
        return frozenset(identity for identity, wipe in self._wipes.items() if wipe.error and not wipe.attempt)

    def next_look(self) -> float | None:
        """In how many seconds something will have changed without a wake-up."""
        now = self._clock.monotonic()
        since, self._looked = self._looked, now  # a retry may have fallen due in this pass, after its `ensure`
        times = [now + QUIET_START if w.running else w.not_before for w in self._wipes.values()]
        return min((max(time - now, 0) for time in times if time > since), default=None)

    def stop(self) -> None:
        """A Job goes on. An interrupted wipe is in the ledger, and the next agent starts it again."""
        for wipe in self._wipes.values():
            if wipe.attempt:
                wipe.attempt.stop("the agent is stopping")
        for wipe in self._wipes.values():
            if wipe.thread:
                wipe.thread.join()

    def _work(self, wipe: Wipe, attempt: Attempt, job_tolerations: Sequence[Toleration] | None) -> None:
        level, error = "", None
        try:
            if job_tolerations is None:
                level = attempt.perform(self._api.may_write or (lambda: True))
            else:
                attempt.check()
                self._jobs.create(attempt.order, job_tolerations)
        except WipeError as failure:
            error = failure
        except ApiError as failure:
            error = Refused(str(failure))
        except Exception as failure:
            log.exception("a wipe broke", pv=attempt.order.pv_name)
            error = WipeError(f"{failure!r}; see the agent's log")
        seconds = self._clock.monotonic() - attempt.started
        self._outcomes.put((wipe, Outcome(attempt.order, job_tolerations is not None, seconds, level, error)))
        self._wake()

    def _running_status(self, wipe: Wipe, attempt: Attempt) -> str:
        if overdue := attempt.overdue:  # it may be stuck in the kernel, where it cannot notice
            return f"Failed: {overdue}"
        if self._clock.monotonic() - attempt.started < QUIET_START:
            return _error_status(wipe)
        return _progress_status(attempt.progress, "in the agent")

    def _follow_job(self, wipe: Wipe, job: Job) -> str:
        order = wipe.order
        if job.deleting or not job.is_for(order.pv_uid, order.claim.uid):
            self._jobs.delete(job)
            wipe.not_before = self._clock.monotonic() + 0.5
            return f"Waiting: the earlier Job {job.name} is being deleted"
        report = DiskLock(self._state_dir, order.identity).read_report(order.release)
        seconds = (self._clock.now() - datetime.fromisoformat(job.started)).total_seconds()
        if job.succeeded:
            level = report.level or "custom (by an earlier Job)"
            self._outcomes.put((wipe, Outcome(order, True, seconds, level)))
            self._wake()
        elif job.failure or report.error:
            retry = f"to try again, run kubectl delete job -n {self._jobs.namespace} {job.name}"
            error = WipeError(f"Job {job.name}: {report.error or job.failure}; {retry}")
            if str(error) != str(wipe.error):
                self._outcomes.put((wipe, Outcome(order, True, seconds, error=error)))
                self._wake()
            return f"Failed: {error}"
        wipe.progress = report.progress
        return _progress_status(report.progress, f"in Job {self._jobs.namespace}/{job.name}")


def _progress_status(progress: float | None, where: str) -> str:
    """In steps of 5%, so that a long wipe costs twenty writes."""
    return f"Wiping: {where}" if progress is None else f"Wiping: {int(progress * 20) * 5}% done {where}"


def _error_status(wipe: Wipe) -> str:
    return f"{'Waiting' if isinstance(wipe.error, Refused) else 'Failed'}: {wipe.error}" if wipe.error else ""
