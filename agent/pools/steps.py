"""Keeps track of the slow steps on pools: which are running, and when one that failed is due again.

A step has a key, which is the same through all its tries. It runs in a lane, and each lane runs one step at a time. A
group's name is the lane of all its LVM commands, because those take no lock.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from agent.model.wipe import Tick
from agent.operations import Control, Ended, Operation, Operations
from agent.pools.facts import Result
from common.runtime.clock import Clock

LONGEST_WAIT = 30.0  # between tries of a step that a tenant may be waiting for
LONGEST_BUILD_WAIT = 600.0  # a step that zeroes may get through most of a drive before it fails


class Steps:
    def __init__(
        self, clock: Clock, operations: Operations, wake: Callable[[], None], on_new_volumes: Callable[[], None]
    ) -> None:
        """`wake` has all of the node scanned again, and `on_new_volumes` only what is new on it."""
        self.operations = operations
        self.running: dict[Hashable, Hashable] = {}  # the key of each lane's step
        self._clock = clock
        self._wake = wake
        self._on_new_volumes = on_new_volumes
        self._steps: dict[Hashable, Operation[Result]] = {}
        self._wanted: set[Hashable] = set()
        self._next_due = math.inf

    def want(self, key: Hashable, longest_wait: float = LONGEST_WAIT) -> Operation[Result]:
        self._wanted.add(key)
        new: Operation[Result] = Operation(self._clock, after_refusal=LONGEST_WAIT, after_failure=longest_wait)
        if not (step := self._steps.setdefault(key, new)).control and not step.is_due:
            self._next_due = min(self._next_due, step.not_before)
        return step

    def start(
        self,
        lane: Hashable,
        key: Hashable,
        work: Callable[[Tick], Result],
        heavy: bool = False,
        only_adds: bool = False,
    ) -> None:
        self.running[lane], control = key, Control(self._clock, on_progress=self._wake)
        wake = self._on_new_volumes if only_adds else self._wake
        self.operations.start(self._steps[key], control, partial(work, control.tick), wake, heavy)

    def control(self, lane: Hashable) -> Control | None:
        return self._steps[self.running[lane]].control if lane in self.running else None

    def error(self, key: Hashable) -> str:
        return str(step.error or "") if (step := self._steps.get(key)) else ""

    def collect(self) -> Iterator[tuple[Hashable, Hashable, Ended[Result]]]:
        """The lane, key and outcome of each try that has ended since the last call."""
        for lane, key in list(self.running.items()):
            if ended := self._steps[key].collect():
                del self.running[lane]
                yield lane, key, ended

    def any_first_try_is_running(self) -> bool:
        return any(not self._steps[key].tries for key in self.running.values())

    def end_pass(self) -> float:
        """Returns when the first step that this pass put off is due.

        Steps that failed are remembered for a while, since a failed build is undone before it is wanted again.
        """
        wanted, self._wanted = {*self._wanted, *self.running.values()}, set()
        next_due, self._next_due = self._next_due, math.inf
        recently = self._clock.monotonic() - LONGEST_BUILD_WAIT
        self._steps = {
            key: step
            for key, step in self._steps.items()
            if key in wanted or (step.error and step.not_before > recently)
        }
        return next_due
