"""Disks that answer late."""

import threading

from agent.host.probes import Late, Probes
from common.runtime.clock import Clock


def test_two_slow_disks_are_both_heard():
    answered, gates, asked = threading.Semaphore(0), {key: threading.Event() for key in "ab"}, []
    probes = Probes(Clock(), answered.release, lasting=True)
    jobs = {key: lambda key=key: (asked.append(key), gates[key].wait(), key)[2] for key in gates}

    assert probes.run(jobs) == {"a": Late(False), "b": Late(False)}
    gates["a"].set()
    answered.acquire()
    assert probes.run(jobs) == {"a": "a", "b": Late(False)}
    gates["b"].set()
    answered.acquire()
    assert (probes.run(jobs), asked) == ({"a": "a", "b": "b"}, ["a", "b"])


def test_an_answer_to_a_question_from_before_a_change_is_dropped():
    answered, gate = threading.Semaphore(0), threading.Event()
    probes = Probes(Clock(), answered.release, lasting=True)
    probes.run({"a": lambda: gate.wait() and "old"})
    probes.expire()
    gate.set()
    answered.acquire()
    assert probes.run({"a": lambda: "new"})["a"] in ("new", Late(False))


def test_a_late_answer_that_is_not_lasting_is_used_once():
    answered, gate = threading.Semaphore(0), threading.Event()
    probes = Probes(Clock(), answered.release, good_for=60)
    probes.run({"a": lambda: gate.wait() and "old"})
    gate.set()
    answered.acquire()
    assert probes.run({"a": lambda: "new"}) == {"a": "old"}
    assert probes.run({"a": lambda: "new"})["a"] in ("new", Late(False))
