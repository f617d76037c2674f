import threading

import pytest

from agent.model.wipe import Refused, Stopped, WipeError
from agent.operations import Control, Operation, Operations
from common.runtime.clock import Clock
from lab.wait import until


def start(operations, work, heavy=True, timeout=0):
    operation, control = Operation(Clock()), Control(Clock(), timeout)
    operations.start(operation, control, lambda: work(control), lambda: None, heavy)
    return operation


def tick_for_ever(control):
    until(lambda: control.tick(0.5))


def test_only_heavy_work_and_jobs_count_towards_the_limit():
    operations, finish = Operations(Clock(), 2), threading.Event()
    start(operations, lambda _: finish.wait(), heavy=False)
    heavy = start(operations, lambda _: finish.wait())
    assert operations.has_room()
    operations.running_in_jobs = 1
    assert not operations.has_room()
    finish.set()
    assert until(heavy.collect).result is True
    assert operations.has_room()


@pytest.mark.parametrize(("timeout", "error"), [(0, Stopped), (0.05, WipeError)], ids=["stopped", "timed out"])
def test_work_ends_at_its_next_tick(timeout, error):
    operation = start(Operations(Clock(), 1), tick_for_ever, timeout=timeout)
    if not timeout:
        operation.control.stop("it was called off")
    assert type(until(operation.collect).error) is error


def test_a_failure_is_tried_again_later_and_a_refusal_sooner():
    delays = {}
    for error in (Refused("no"), WipeError("broken")):
        operation = Operation(Clock())
        for _ in range(20):
            operation.count(error)
        assert (operation.is_due, operation.failures) == (False, 20)
        delays[type(error)] = operation.not_before - Clock().monotonic()
    assert delays[Refused] < 20 < delays[WipeError]
