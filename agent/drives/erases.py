"""Keeps the erases of retired drives going, through all their tries."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import structlog

from agent.cluster.other_pvs import OtherPvs
from agent.drives.record import EraseProgress, EraseRequest
from agent.model.wipe import Refused, Stopped
from agent.operations import Control, Operation, Operations, percent
from common.contract.drive import Erasure

log = structlog.get_logger()


@dataclass(slots=True)
class _Erase:
    request: EraseRequest
    operation: Operation[Erasure]
    between_tries: EraseProgress

    @property
    def progress(self) -> EraseProgress:
        share_done = self.operation.control.share_done if self.operation.control else None
        if share_done is None:
            return self.between_tries
        return EraseProgress(share_done=percent(share_done) / 100, failures=self.between_tries.failures)


class Erases:
    """By the drive's name. It belongs to the agent's loop."""

    def __init__(self, other_pvs: OtherPvs, operations: Operations, wake: Callable[[], None]) -> None:
        self._api = other_pvs.api
        self._other_pvs = other_pvs
        self._operations = operations
        self._wake = wake
        self._erases: dict[str, _Erase] = {}

    def progress(self) -> dict[str, EraseProgress]:
        return {name: erase.progress for name, erase in self._erases.items()}

    def collect(self) -> Iterator[tuple[EraseRequest, Erasure]]:
        """Gives those that have finished."""
        for name, erase in list(self._erases.items()):
            if not (ended := erase.operation.collect()):
                continue
            if ended.result or isinstance(ended.error, Stopped):
                del self._erases[name]
                yield from [(erase.request, ended.result)] if ended.result else []
            elif ended.control.share_done is None:
                problem = str(ended.error) if isinstance(ended.error, Refused) else f"it waits: {ended.error}"
                erase.between_tries = replace(erase.between_tries, problem=problem)
            else:
                log.error("an erase failed", drive=name, error=str(ended.error))
                failures = erase.between_tries.failures + 1
                erase.between_tries = EraseProgress(problem=f"the erase failed: {ended.error}", failures=failures)

    def stop_all_but(self, requested: Collection[str]) -> None:
        for name in self._erases.keys() - requested:
            self._call_off(name)

    def ensure(self, due: Mapping[str, EraseRequest]) -> None:
        """One that is under way goes on, since it is itself what makes the drive's volumes vanish or hang."""
        for name, erase in list(self._erases.items()):
            if due.get(name) != erase.request and erase.progress.share_done is None:
                self._call_off(name)
        for name, request in due.items():
            erase = self._erases.setdefault(name, _Erase(request, Operation(self._api.clock), EraseProgress()))
            if not erase.operation.is_due:
                continue
            if self._operations.has_room():
                control = Control(self._api.clock, on_progress=self._wake)
                self._operations.start(
                    erase.operation, control, partial(self._erase, request, control), self._wake, heavy=True
                )
            else:
                erase.between_tries = replace(erase.between_tries, problem=self._operations.queue_message)

    def _call_off(self, name: str) -> None:
        if control := self._erases[name].operation.control:
            control.stop("the erase was called off")
        else:
            del self._erases[name]
            self._wake()

    def _erase(self, request: EraseRequest, control: Control) -> Erasure:
        from agent.destroy.erase import erase_drive  # few agents ever need it

        return erase_drive(self._api, self._other_pvs, request, self._api.may_write or (lambda: True), control.tick)
