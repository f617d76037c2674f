"""Keeps each erase going on a thread of its own, through all its tries."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import structlog

from agent.cluster.other_pvs import OtherPvs
from agent.model.erase import EraseProgress, EraseRequest
from agent.model.wipe import Refused, Stopped, WipeError
from common.contract.drive import Erasure
from common.kube.api import Api
from common.kube.errors import ApiError
from common.runtime.pacing import backoff

log = structlog.get_logger()

LONGEST_WAIT = 10.0  # between tries after a refusal
LONGEST_RETRY = 300.0  # after a failure, which may have cost a whole pass over the drive


class _Erase:
    def __init__(self, api: Api, other_pvs: OtherPvs, request: EraseRequest, wake: Callable[[], None]) -> None:
        self.request = request
        self.progress = EraseProgress()
        self.result: Erasure | None = None
        self.ended = False
        self.stopped = threading.Event()
        self._api = api
        self._other_pvs = other_pvs
        self._wake = wake
        threading.Thread(target=self._run, name="erase", daemon=True).start()

    def _run(self) -> None:
        from agent.destroy.erase import erase_drive  # few agents ever need it

        tries, may_begin = 0, self._api.may_write or (lambda: True)
        while not self.result and not self.stopped.is_set():
            try:
                self.result = erase_drive(self._api, self._other_pvs, self.request, may_begin, self._tick)
            except Stopped:
                break
            except Exception as error:
                tries += 1
                self.stopped.wait(backoff(tries, 0.5, self._note(error)))
        self.ended = True
        self._wake()

    def _note(self, error: Exception) -> float:
        """Returns the longest delay before the next try."""
        if not isinstance(error, WipeError | ApiError | OSError):
            log.exception("an erase broke", drive=self.request.name)
        cause = f"{error.strerror}; check the drive" if isinstance(error, OSError) else str(error)
        if self.progress.share_done is None:
            self._report(replace(self.progress, problem=cause if isinstance(error, Refused) else f"it waits: {cause}"))
            return LONGEST_WAIT
        log.error("an erase failed", drive=self.request.name, error=cause)
        self._report(EraseProgress(problem=f"the erase failed: {cause}", failures=self.progress.failures + 1))
        return LONGEST_RETRY

    def _tick(self, share_done: float | None) -> None:
        if self.stopped.is_set():
            raise Stopped("the erase was called off")
        if share_done is not None:
            self._report(EraseProgress(share_done=int(share_done * 20) / 20, failures=self.progress.failures))

    def _report(self, progress: EraseProgress) -> None:
        if progress != self.progress:
            self.progress = progress
            self._wake()


class Erases:
    """By the drive's name. It belongs to the agent's loop."""

    def __init__(self, api: Api, other_pvs: OtherPvs, wake: Callable[[], None]) -> None:
        self._api = api
        self._other_pvs = other_pvs
        self._wake = wake
        self._erases: dict[str, _Erase] = {}

    def progress(self) -> dict[str, EraseProgress]:
        return {name: erase.progress for name, erase in self._erases.items()}

    def collect(self) -> Iterator[tuple[EraseRequest, Erasure]]:
        """Forgets those that have ended, and gives the ones that finished."""
        for name, erase in list(self._erases.items()):
            if erase.ended:
                del self._erases[name]
                if erase.result:
                    yield erase.request, erase.result

    def stop_all_but(self, requested: Collection[str]) -> None:
        for name in self._erases.keys() - requested:
            self._erases[name].stopped.set()

    def ensure(self, due: Mapping[str, EraseRequest]) -> None:
        """One that is under way goes on, since it is itself what makes the drive's volumes vanish or hang."""
        for name, erase in self._erases.items():
            if due.get(name) != erase.request and erase.progress.share_done is None:
                erase.stopped.set()
        for name in due.keys() - self._erases.keys():
            self._erases[name] = _Erase(self._api, self._other_pvs, due[name], self._wake)
