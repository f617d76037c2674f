"""Sends writes, each as a task of its own, and turns every outcome into a retry, an Event and a log line."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import structlog

from agent.cluster.retries import Retries, RetryKey
from agent.volumes.events import Reporter
from common.kube.documents import Json
from common.kube.errors import ApiError
from common.kube.events import Subject
from common.runtime.frozen import frozen
from common.runtime.tasks import Tasks

log = structlog.get_logger()

# The server may spell a capacity differently, and changes the resourceVersion at each write.
_NOT_COMPARED = ("capacity", "resourceVersion")


class Altered(Exception):
    """The server stored, or would store, something else than was sent."""

    def __init__(self, what: str, differences: Iterable[str], subject: Subject | None = None) -> None:
        way_out = "exempt the agent's PVs from the mutating admission webhook or policy"
        super().__init__(f"when asked to {what}, the API server {' and '.join(differences)}; {way_out}")
        self.subject = subject


@frozen(kw_only=True)
class Write:
    key: RetryKey
    content: str  # the same each time that the same write is made again
    send: Callable[[], object]
    subject: Subject | None = None  # what an Event about its failure goes on; otherwise the Node
    quiet: bool = False  # it only reports another write's failure, so its own is not worth an Event


class Writer:
    def __init__(self, tasks: Tasks[RetryKey, None], retries: Retries, reporter: Reporter, wake: Callable[[], None]):
        self._tasks = tasks
        self._retries = retries
        self._reporter = reporter
        self._wake = wake

    def unanswered(self) -> set[RetryKey]:
        return self._tasks.running()

    def send(self, choices: Iterable[Iterable[Write]]) -> None:
        """Of each group, it sends the first write that is due, because two to one object would conflict."""
        calls, unanswered = {}, self.unanswered()
        for writes in choices:
            due = [w for w in writes if self._retries.due(w.key, w.content) and w.key not in unanswered]
            if due:
                calls[due[0].key] = partial(self._send, due[0], len(due) > 1)
        self._tasks.run(calls)
        if self.unanswered() - unanswered:
            self._wake()  # the next pass may send a fallback for the write that hangs

    def _send(self, write: Write, more_are_due: bool) -> None:
        try:
            write.send()
        except Altered as altered:
            self._failed(write, altered.subject or write.subject, str(altered), None)
        except (ApiError, OSError) as error:
            self._failed(write, write.subject, str(error), error)
        else:
            self._retries.succeeded(write.key, write.content)
        if more_are_due:
            self._wake()

    def _failed(self, write: Write, subject: Subject | None, cause: str, error: ApiError | OSError | None) -> None:
        before = self._retries.problem(write.key)
        problem = self._retries.failed(write.key, ": ".join(filter(None, (write.key.path, cause))), error)
        log.debug("will try again", path=write.key.path, name=write.key.name, error=cause)
        if isinstance(error, OSError):
            self._reporter.node_warning("VolumeWaiting", problem)
        elif problem and not write.quiet:
            self._reporter.write_rejected(subject, problem)
        if problem != before:
            self._wake()  # so that the next pass puts the problem in the PV's status annotation


def differences(sent: Json, stored: Json, where: str = "") -> Iterator[str]:
    """Each way in which the server's answer to a create or a merge patch is not what was sent."""
    for key, value in sent.items():
        name, found = f"{where}.{key}".lstrip("."), stored.get(key)
        if key in _NOT_COMPARED:
            continue
        if isinstance(value, dict) and (found or name != "spec.claimRef"):
            yield from differences(value, found or {}, name)
        elif (value or None) != (found or None):
            yield f"set {name} to {found}" if found else f"removed {name}"
