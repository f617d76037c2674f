import time
from contextlib import closing

from common.kube.resources import LEASES
from lab.proxy import Proxy
from lab.wait import until
from tests.cleanup.harness import PROGRAM

QUICK = ("--leader-elect-lease-duration=5s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=0.3s")
WRITES = "^(DELETE|PATCH|POST .*/events)"


def test_a_standby_takes_over_from_a_clean_stop_and_starts_the_delay_anew(scene, proxy):
    """The Lease lasts an hour, so only giving it up lets the standby in."""
    slow = ("--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m")
    name = scene.pair("pv", "lost")
    leader = scene.start(*slow, delay="1h")
    scene.wait_status(name, "Waiting: ")
    standby = scene.start(*slow, delay="1s", proxy=proxy)
    scene.keeps(name, seconds=1.5)
    assert (leader.figure("leader"), standby.figure("leader"), proxy.seen(WRITES)) == (1, 0, [])
    assert scene.api.get(LEASES, PROGRAM, scene.namespace)["spec"]["holderIdentity"]
    assert scene.api.get(LEASES, PROGRAM, "kube-system") is None

    assert leader.stop() == 0
    until(lambda: not scene.claim(name), timeout=30)
    (took_over, *_), (deleted, *_) = proxy.seen("^PUT .*/leases/"), proxy.seen("^DELETE")
    assert deleted.time - took_over.time >= 1


def test_a_leader_that_is_cut_off_from_its_lease_stops_before_the_other_starts(scene, plane, proxy):
    """It can still reach everything else, and there is always work to do."""
    first = scene.start(*QUICK, proxy=proxy, delay="0s")
    first.wait_leading()
    with closing(Proxy(plane)) as other:
        second = scene.start(*QUICK, proxy=other, delay="0s")
        scene.canary()
        proxy.stall("/leases")
        count = 0
        while not other.seen("^DELETE"):
            scene.volume(f"pv-{(count := count + 1)}", "lost")
            assert count < 600
            time.sleep(0.2)
        scene.canary()
        assert (first.figure("leader"), second.figure("leader")) == (0, 1)
        proxy.heal()
        scene.canary()
        assert proxy.seen(WRITES)[-1].time < other.seen("^PUT .*/leases/")[0].time < other.seen(WRITES)[0].time

        second.kill()
        scene.canary()
        assert first.figure("leader") == 1


def test_a_delete_that_was_being_checked_is_dropped_with_the_lease(scene, proxy):
    name = scene.pair("pv", "lost")
    proxy.stall(last_check := f"^GET .*/persistentvolumes/{name}")
    controller = scene.start(*QUICK, proxy=proxy, delay="1s")
    until(lambda: proxy.seen(last_check))
    proxy.fail("/leases", 500)
    until(lambda: not controller.figure("leader"))
    with proxy.changed:
        proxy.stalled = ""
        proxy.changed.notify_all()
    scene.keeps(name)

    healed = time.monotonic()
    proxy.heal()
    scene.wait_gone(name)
    renewed = next(request.time for request in proxy.seen("^PUT .*/leases/") if request.time > healed)
    assert proxy.seen("^DELETE")[0].time - renewed >= 1, "a new term starts a new delay"


def test_the_lease_goes_where_the_flags_say_or_nowhere(scene):
    scene.start("--leader-elect=false", lease_rules=[])
    scene.canary()
    assert list(scene.api.items(LEASES, scene.namespace)) == []
    elsewhere = scene.start("--leader-elect-resource-namespace=default", "--leader-elect-resource-name=x", ready=False)
    until(lambda: 'on "leases.coordination.k8s.io" in namespace default' in elsewhere.get("/ready")[1])
