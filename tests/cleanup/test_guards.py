"""The checks before a delete. Most tests stall one watch, so that the cache says "delete" and the server does not."""

import time

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, VOLUMES
from lab.wait import until
from tests.cleanup.harness import on_host, term


def test_the_server_is_asked_for_the_node(scene, proxy):
    controller = scene.start("--node-identity-labels=machine", proxy=proxy)
    proxy.stall(r"/nodes\?.*watch=true")
    scene.node("a", {names.HOSTNAME: scene("alias"), "machine": scene("m")})
    unseen = [
        scene.volume("by-name", "a", terms=[on_host(scene("old-label"))]),
        scene.volume("by-hostname", terms=[on_host(scene("alias"))]),
        scene.volume("by-identity", terms=[term("machine", scene("m"))]),
    ]
    until(lambda: controller.log().count("the server has a Node that the watch has not shown") >= 3)
    scene.canary()
    assert scene.untouched(*unseen)


def test_one_search_answers_for_many_nodes_and_spares_the_one_that_it_finds(scene, proxy):
    """The list of PVs is held back, so that all of them join the queue together."""
    proxy.stall(volume_list := r"/persistentvolumes\?")
    controller = scene.start("--worker-threads=1", delay="0s", proxy=proxy, ready=False)
    until(lambda: controller.get("/ready")[1].splitlines() == ["persistentvolumes are not listed yet"])
    watch = r"/nodes\?.*watch=true"
    proxy.stall(f"{watch}|{volume_list}")
    scene.node("a", {names.HOSTNAME: scene("alias")})
    hosts = [scene("before"), "", "in", scene("alias"), scene("after")]
    volumes = [scene.volume(f"pv{number}", terms=[on_host(host)]) for number, host in enumerate(hosts)]
    proxy.stall(watch)
    spared = volumes.pop(3)
    scene.wait_gone(*volumes)
    assert scene.untouched(spared)
    assert proxy.seen(f"labelSelector=.*{scene('after')}.*{scene('alias')}.*{scene('before')}")


@pytest.mark.parametrize("request_for", ["/nodes/{}$", "labelSelector=.*{}"], ids=["by name", "by label"])
def test_a_stalled_read_of_one_node_holds_up_no_other(scene, proxy, request_for):
    proxy.stall(read := "^GET .*" + request_for.format(scene("slow")))
    slow = scene.volume("slow", "slow")
    controller = scene.start("--worker-threads=1", proxy=proxy)
    until(lambda: proxy.seen(read))
    scene.canary()
    assert "will try again" not in controller.log()  # so that read has not timed out
    assert scene.untouched(slow)
    proxy.heal()
    scene.wait_gone(slow)


def test_odd_text_in_a_recorded_name_stays_out_of_requests(scene, proxy):
    scene.node("alive")
    odd = [
        scene.volume("dots", "lost", annotations={names.NODE_NAME: ".."}),
        scene.volume("empty", terms=[on_host("")]),
    ]
    scene.start(proxy=proxy)
    scene.wait_gone(*odd)
    assert proxy.seen(r"/nodes/?(\.\.)?$") == []


@pytest.mark.parametrize("resource", [VOLUMES, CLAIMS], ids=str)
def test_an_opt_out_that_the_cache_has_not_seen_keeps_the_claim(scene, proxy, resource):
    scene.node("a")
    name = scene.pair("pv", "a", annotations={names.CLEANUP_STATUS: "Waiting: left over"})
    controller = scene.start(proxy=proxy, delay="0s")
    until(lambda: scene.status(name) == "")  # so the controller has read the claim
    proxy.stall(rf"/{resource}\?.*watch=true")
    scene.annotate(resource, name, "never")
    scene.lose("a")
    until(lambda: len(proxy.seen(f"^GET .*/persistentvolumes/{name}")) > 2 or not scene.untouched(name))
    assert scene.untouched(name)
    proxy.heal()
    scene.wait_status(name, "OptedOut: ")
    assert controller.figure("persistentvolumeclaim_delete_failed_total") == 0


def test_only_the_claims_of_stale_volumes_are_read_and_each_once(scene, proxy):
    scene.node("alive")
    sound, stale = scene.pair("sound", "alive"), scene.pair("stale", "lost")
    scene.start(proxy=proxy, delay="1h")
    scene.wait_status(stale, "Waiting: ")
    scene.annotate(CLAIMS, stale, "never")
    scene.wait_status(stale, "OptedOut: ")
    assert len(proxy.seen(f"/persistentvolumeclaims.*{stale}")) == 1
    assert not proxy.seen(f"/persistentvolumeclaims.*{sound}")
    assert (
        len(proxy.seen(r"/v1/persistentvolumeclaims\?(?!.*watch=true)")) == len(proxy.seen(r"claims\?limit=1\b")) == 1
    )


def test_an_opt_out_is_seen_across_a_gap_in_the_watch_of_claims(scene, proxy):
    name = scene.pair("pv", "lost")
    scene.start(proxy=proxy, delay="1h")
    scene.wait_status(name, "Waiting: ")
    proxy.fail(r"/persistentvolumeclaims\?.*watch=true", 410)
    proxy.cut_watches()
    scene.annotate(CLAIMS, name, "never")
    lists = len(proxy.seen(listing := r"claims\?limit=1\b"))
    until(lambda: len(proxy.seen(listing)) > lists + 1)  # The next watch then begins after the opt-out.
    proxy.heal()
    scene.wait_status(name, "OptedOut: ")


def test_a_claim_that_changes_while_it_is_being_read_is_seen(scene, proxy):
    name = scene.pair("pv", "lost")
    proxy.stall(read := f"/persistentvolumeclaims.*{name}")
    scene.start(proxy=proxy, delay="0s")
    until(lambda: proxy.seen(read))
    scene.canary()
    assert scene.untouched(name)
    scene.annotate(CLAIMS, name, "never")
    proxy.heal()
    scene.wait_status(name, "OptedOut: ")


def test_a_volume_that_changed_unseen_is_not_deleted(scene, proxy):
    scene.node("a")
    scene.node("b")
    retained, replaced = scene.pair("retained", "a"), scene.volume("replaced", "a")
    scene.cluster.release(retained)
    until(lambda: scene.cluster.volume(retained).released)
    scene.start(proxy=proxy, delay="0s")
    proxy.stall(r"/persistentvolumes\?.*watch=true")
    scene.api.patch(VOLUMES, retained, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    scene.cluster.delete(VOLUMES, replaced, force=True)
    scene.volume("replaced", "b")
    scene.lose("a")
    for name in (retained, replaced):
        until(lambda name=name: len(proxy.seen(f"^DELETE .*/{name}")) > 1 or not scene.cluster.volume(name))
        assert not scene.cluster.volume(name).deleting


def test_a_node_that_returns_during_the_checks_keeps_the_claim(scene, proxy):
    name = scene.pair("pv", "a")
    proxy.stall(last_check := f"^GET .*/persistentvolumes/{name}")
    controller = scene.start(proxy=proxy)
    until(lambda: proxy.seen(last_check))
    scene.node("a")
    until(lambda: controller.figure("stale_volumes") == 0)
    proxy.heal()
    until(lambda: scene.status(name) == "")
    assert scene.untouched(name)


def test_nothing_is_deleted_while_any_cache_is_out_of_step(scene, proxy):
    """Each watch in turn is the only broken one. The first is broken from the start."""
    kinds = ["nodes", "persistentvolumeclaims", "persistentvolumes"]
    proxy.fail(r"/nodes\?(?!.*labelSelector)", 500)
    controller = scene.start(proxy=proxy, delay="0s", ready=False)
    controller.wait_ready("/healthz")
    for kind in kinds:
        scene.node(kind)
        name = scene.volume(kind, kind, annotations={names.CLEANUP_STATUS: "Waiting: left over"})
        if kind != "nodes":
            until(lambda name=name: scene.status(name) == "")  # so the controller has seen it
            proxy.fail(rf"/{kind}\?", 500)
            proxy.cut_watches()
        until(
            lambda kind=kind: (lines := controller.get("/ready")[1].splitlines())[1:] == [] and f" {kind}:" in lines[0]
        )
        scene.lose(kind)
        scene.keeps(name)
        proxy.heal()
        scene.wait_gone(name)


def test_the_delay_starts_anew_when_the_node_was_back_for_a_moment(scene, proxy):
    """The only worker is kept busy meanwhile, so it never sees the Node present."""
    name = scene.volume("pv", "a")
    controller = scene.start("--worker-threads=1", delay="1h", proxy=proxy)
    first = scene.wait_status(name, "Waiting: ")
    proxy.stall(busy := f"^PATCH .*/{scene('other')}")
    scene.volume("other", "b")
    until(lambda: proxy.seen(busy))
    time.sleep(1)  # deadlines are told in whole seconds
    scene.node("a")
    until(lambda: controller.figure("stale_volumes") == 1)
    scene.lose("a")
    until(lambda: controller.figure("stale_volumes") == 2)
    proxy.heal()
    until(lambda: scene.status(name) > first)


def test_the_delay_starts_anew_after_a_long_outage(scene, proxy):
    name = scene.volume("pv", "a")
    controller = scene.start(delay="20s", proxy=proxy)
    first = scene.wait_status(name, "Waiting: ")
    proxy.fail("/nodes", 500)
    proxy.cut_watches()
    until(lambda: "HTTP 500" in controller.get("/ready")[1])
    time.sleep(2)
    proxy.heal()
    until(lambda: scene.status(name) > first)


def test_the_delay_starts_anew_after_a_gap_in_the_watch_of_nodes(scene, proxy):
    name = scene.volume("pv", "a")
    scene.start(delay="1h", proxy=proxy)
    first = scene.wait_status(name, "Waiting: ")
    time.sleep(1)
    proxy.fail(r"/nodes\?.*watch=true", 410, times=1)
    proxy.cut_watches()
    until(lambda: scene.status(name) > first)
