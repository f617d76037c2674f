"""Work that outlasts a worker's patience."""

import threading

import pytest

from cleanup_controller import workers
from common.kube.errors import Unavailable
from common.kube.workqueue import WorkQueue
from common.runtime.clock import Clock
from lab.wait import stays, until


@pytest.mark.parametrize(
    ("outcome", "changed_meanwhile", "runs"),
    [(None, False, 1), (3600, False, 1), (0.01, False, 2), (3600, True, 2), (Unavailable("down"), False, 2)],
)
def test_slow_work_runs_again_only_if_it_asked_to_or_failed_or_missed_a_change(
    monkeypatch, outcome, changed_meanwhile, runs
):
    monkeypatch.setattr(workers, "PATIENCE", 0.01)
    queue, calls, gate = WorkQueue(Clock()), [], threading.Event()

    def handle(name):
        calls.append(name)
        if calls.count("slow") > 1 or name != "slow":
            return None
        gate.wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    threading.Thread(target=workers.Workers(queue, handle, 1).work, daemon=True).start()
    queue.add("slow")
    until(lambda: calls)
    if changed_meanwhile:
        queue.add("slow")
    queue.add("next")
    until(lambda: "next" in calls, "the worker to go on without the slow item")
    gate.set()
    until(lambda: calls.count("slow") == runs)
    stays(lambda: calls.count("slow") == runs, seconds=0.3)
    queue.close()
