"""Calls that return late."""

import threading

from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks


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
