"""The elector, on a clock that the test moves."""

import threading

import pytest

from common.kube.api import Api
from common.kube.election import Elector, LeaseSettings
from common.kube.resources import LEASES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.wait import stays, until


class ManualClock(Clock):
    time = 0.0

    def monotonic(self):
        return self.time


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def candidate(plane, cluster, clock, tmp_path):
    started = []

    def start(server="", duration=60):
        kubeconfig = plane.write_kubeconfig(tmp_path / f"kubeconfig{len(started)}", server=server)
        api = Api(Transport("test", clock, str(kubeconfig)), clock)
        elector = Elector(api, LeaseSettings(cluster.namespace, "lease", duration, 40, 0.05), lambda: None)
        started.append(elector)
        threading.Thread(target=elector.run, daemon=True).start()
        until(lambda: not elector.problems())
        return elector

    yield start
    for elector in started:
        elector.resign()


def test_a_stalled_leader_stops_before_a_rival_starts(candidate, clock, proxy):
    first = candidate(proxy.url)
    second = candidate(duration=41)  # it has to go by the holder's 60 s
    proxy.stall()
    stays(lambda: first.leading and not second.leading, seconds=0.7)
    clock.time = 40
    assert not first.leading
    clock.time = 59
    stays(lambda: not second.leading, seconds=0.4)

    def a_term_later():
        clock.time += 0 if second.leading else 5
        return second.leading

    until(a_term_later, pause=0.3)
    proxy.heal()
    stays(lambda: not first.leading and second.leading, seconds=0.5)


def test_a_renewal_is_one_write_and_a_lost_answer_costs_no_term(candidate, proxy):
    leader = candidate(proxy.url)
    until(lambda: len(proxy.seen("PUT")) > 3)
    assert len(proxy.seen("GET")) == 1
    proxy.fail("PUT", 500, times=1, after_sending=True)
    writes = len(proxy.seen("PUT"))
    until(lambda: len(proxy.seen("PUT")) > writes + 3)
    assert (leader.leading, leader.term) == (True, 1)


def test_a_clean_stop_hands_over_with_no_wait(candidate):
    first, second = candidate(), candidate()
    first.resign()
    until(lambda: second.leading)
    assert not first.leading


def test_a_deleted_lease_does_not_make_two_leaders(candidate, cluster, proxy):
    first, second = candidate(proxy.url), candidate()
    proxy.stall()
    cluster.delete(LEASES, "lease", cluster.namespace)
    stays(lambda: first.leading and not second.leading, seconds=0.6)
    proxy.heal()
    until(lambda: cluster.api.get(LEASES, "lease", cluster.namespace))
    assert not second.leading
