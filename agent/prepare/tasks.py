"""Runs one slow step at a time for each group, and spaces out the tries of a step that does not get anywhere."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass

import structlog

from agent.model.wipe import Stopped, Tick, WipeError
from agent.prepare.work import Result
from common.kube.errors import ApiError
from common.runtime.clock import Clock
from common.runtime.pacing import backoff

log = structlog.get_logger()


@dataclass(slots=True)
class Step:
    """One thing to be done, through all its tries."""

    longest_wait: float
    tries: int = 0
    not_before: float = 0
    problem: str = ""  # why the last try failed


@dataclass(slots=True)
class Task:
    key: Hashable
    step: Step
    share_done: float | None = None
    called_off: bool = False
    outcome: Result | str | None = None  # a string says why it failed

    def tick(self, share_done: float | None) -> None:
        if self.called_off:
            raise Stopped("it was called off, since the config or a drive's cordon has changed")
        self.share_done = self.share_done if share_done is None else share_done


class GroupTasks:
    """A thread is not waited for at exit. The ledger has its intent, and the next agent finishes or undoes that."""

    def __init__(self, clock: Clock, wake: Callable[[], None]) -> None:
        self.running: dict[str, Task] = {}  # by the group's name
        self._clock = clock
        self._wake = wake
        self._steps: dict[Hashable, Step] = {}

    def is_due(self, key: Hashable) -> bool:
        return key not in self._steps or self._steps[key].not_before <= self._clock.monotonic()

    def problem(self, key: Hashable) -> str:
        return self._steps[key].problem if key in self._steps else ""

    def start(self, group: str, key: Hashable, longest_wait: float, call: Callable[[Tick], Result]) -> None:
        task = self.running[group] = Task(key, self._steps.setdefault(key, Step(longest_wait)))
        threading.Thread(target=self._work, args=(group, task, call), name="prepare", daemon=True).start()

    def collect(self) -> Iterator[tuple[str, Result | None]]:
        """The groups whose task has ended, each with its result unless it failed."""
        for group, task in list(self.running.items()):
            if (outcome := task.outcome) is not None:
                del self.running[group]
                step = task.step
                step.tries += 1
                step.not_before = self._clock.monotonic() + backoff(step.tries, 1, step.longest_wait)
                step.problem = outcome if isinstance(outcome, str) and not task.called_off else ""
                yield group, outcome if isinstance(outcome, Result) else None

    def keep_only(self, wanted: Collection[Hashable]) -> None:
        """Steps that failed are remembered, since a failed build is undone before it is wanted again."""
        running = {task.key for task in self.running.values()}
        now = self._clock.monotonic()
        self._steps = {
            key: step
            for key, step in self._steps.items()
            if key in wanted or key in running or (step.problem and now < step.not_before + step.longest_wait)
        }

    def _work(self, group: str, task: Task, call: Callable[[Tick], Result]) -> None:
        outcome: Result | str
        try:
            outcome = call(task.tick)
        except (WipeError, ApiError, OSError) as error:
            outcome = str(error)
            log.warning("a step of preparing drives failed", group=group, error=outcome)
        except Exception as error:
            outcome = f"{error!r}; see the agent's log"
            log.exception("a step of preparing drives broke", group=group)
        task.outcome = outcome
        self._wake()
