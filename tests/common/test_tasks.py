"""Calls that return late."""

import threading

from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks
from lab.wait import until


def test_two_slow_disks_are_both_heard():
    answered, answers_now, asked = threading.Semaphore(0), {key: threading.Event() for key in "ab"}, []
    tasks = Tasks(Clock(), answered.release, lasting=True)
    jobs = {key: lambda key=key: (asked.append(key), answers_now[key].wait(), key)[2] for key in answers_now}

    assert tasks.run(jobs) == {"a": Late(False), "b": Late(False)}
    answers_now["a"].set()
    answered.acquire()
    assert tasks.run(jobs) == {"a": "a", "b": Late(False)}
    answers_now["b"].set()
    answered.acquire()
    assert (tasks.run(jobs), asked) == ({"a": "a", "b": "b"}, ["a", "b"])


def test_an_answer_to_a_question_from_before_a_change_is_dropped():
    answered, answer_now = threading.Semaphore(0), threading.Event()
    tasks = Tasks(Clock(), answered.release, lasting=True)
    tasks.run({"a": lambda: answer_now.wait() and "old"})
    tasks.expire()
    answer_now.set()
    answered.acquire()
    assert tasks.run({"a": lambda: "new"})["a"] in ("new", Late(False))


def test_a_late_answer_that_is_not_lasting_is_used_once():
    answered, answer_now = threading.Semaphore(0), threading.Event()
    tasks = Tasks(Clock(), answered.release, good_for=60)
    tasks.run({"a": lambda: answer_now.wait() and "old"})
    answer_now.set()
    answered.acquire()
    assert tasks.run({"a": lambda: "new"}) == {"a": "old"}
    assert tasks.run({"a": lambda: "new"})["a"] in ("new", Late(False))


def test_calls_in_lanes_run_at_once_and_a_stuck_one_holds_up_no_other():
    both, never = threading.Barrier(2), threading.Event()
    calls = {"stuck": never.wait, "a": both.wait, "b": both.wait, "behind the stuck one": lambda: "done"}
    tasks = Tasks(Clock(), lambda: None, lasting=True, lanes=3)
    results = until(lambda: (found := tasks.run(calls)) and tasks.running() == {"stuck"} and found)
    assert ({results["a"], results["b"]}, results["behind the stuck one"]) == ({0, 1}, "done")
    assert isinstance(results["stuck"], Late)
    never.set()
