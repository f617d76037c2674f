"""Asks whether other nodes have PVs on the drives that are being retired, without holding up a pass."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

from agent.cluster.other_pvs import OtherPvs
from agent.model.volume import Marks
from common.contract.volume import PersistentVolume
from common.kube.errors import ApiError
from common.runtime.clock import Clock
from common.runtime.tasks import OUTLASTS_A_PASS, Late, Tasks

ASK_AGAIN_AFTER = 5.0


class _Answer(NamedTuple):
    pvs: list[PersistentVolume] | str | None
    good_until: float


_UNASKED = _Answer(None, 0)


class PvsElsewhere:
    """A search is dear, so there is one for each request. The PVs that it finds are then only read again by name."""

    def __init__(self, other_pvs: OtherPvs, clock: Clock, wake: Callable[[], None]) -> None:
        self._other_pvs = other_pvs
        self._clock = clock
        self._tasks: Tasks[Hashable, list[PersistentVolume]] = Tasks(clock, wake, (ApiError,), good_for=OUTLASTS_A_PASS)
        self._answers: dict[Hashable, _Answer] = {}

    def find(self, requests: Mapping[Hashable, Marks]) -> dict[Hashable, list[PersistentVolume] | str | None]:
        """An answer is None until the server has given it, and a string if the server gave an error."""
        now = self._clock.monotonic()
        answers = self._answers = {key: self._answers.get(key, _UNASKED) for key in requests}
        due = [key for key, answer in answers.items() if answer.good_until <= now]
        results = self._tasks.run({key: partial(self._ask, requests[key], answers[key].pvs) for key in due})
        for key, result in results.items():
            if isinstance(result, list):
                answers[key] = _Answer(result, now + ASK_AGAIN_AFTER if result else math.inf)
            elif not isinstance(result, Late):
                answers[key] = _Answer(f"cannot ask whether another node uses it: {result}", now + ASK_AGAIN_AFTER)
        return {key: answer.pvs for key, answer in answers.items()}

    def _ask(self, marks: Marks, earlier: object) -> list[PersistentVolume]:
        still_there = self._other_pvs.as_they_are_now(earlier) if isinstance(earlier, list) else []
        found = still_there or self._other_pvs.search(marks)
        return [pv for pv in found if not self._other_pvs.is_on_this_node(pv)]
