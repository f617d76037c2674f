"""An approval lifts the brake for one absence of the Node and for one claim, and for nothing else."""

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import until
from tests.cleanup.harness import BRAKE


@pytest.fixture
def lost(scene):
    """Three bound PVs whose Nodes are gone, which is enough to engage the brake."""
    return [scene.pair(word, word) for word in "abc"]


def test_an_approval_outlasts_a_restart_but_not_an_unseen_return_of_its_node(scene, lost):
    returned, restarted, approved_while_down = lost
    first = scene.start(BRAKE, delay="1h")
    scene.approve(returned)
    scene.approve(restarted)
    scene.wait_status(approved_while_down, "Paused: ")
    first.stop()
    scene.node("a")
    scene.lose("a")
    scene.annotate(VOLUMES, approved_while_down, "approved")
    for name in lost:
        scene.api.patch(VOLUMES, name, {"metadata": {"labels": {"team": "db"}}})

    scene.start(BRAKE)
    scene.wait_gone(restarted, approved_while_down)
    scene.wait_approval_removed(returned)
    assert scene.status(returned).startswith("Paused: ")
    assert "approve it again" in scene.wait_event(returned, "CleanupApprovalExpired")["message"]
    scene.annotate(VOLUMES, returned, "approved")
    scene.wait_gone(returned)


def test_with_no_controller_running_only_an_approval_that_follows_the_loss_counts(scene, lost):
    too_early, in_time, _ = lost
    scene.node("a")
    scene.node("alive")
    needless = scene.pair("alive", "alive", annotations={names.CLEANUP: "approved"})
    scene.annotate(VOLUMES, too_early, "approved")
    scene.lose("a")
    scene.annotate(VOLUMES, in_time, "approved")
    scene.start(BRAKE)
    scene.wait_gone(in_time)
    scene.wait_approval_removed(too_early)
    scene.wait_approval_removed(needless)


def test_an_old_manifest_and_a_later_claim_do_not_reuse_an_approval(scene, lost):
    reapplied, rebound, _ = lost
    scene.start(BRAKE, delay="1h")
    scene.approve(reapplied)
    saved = dict(scene.cluster.volume(reapplied).annotations)
    scene.node("a")
    scene.wait_approval_removed(reapplied)
    scene.lose("a")
    scene.wait_status(reapplied, "Paused: ")
    scene.api.patch(VOLUMES, reapplied, {"metadata": {"annotations": saved}})

    scene.approve(rebound)
    scene.cluster.release(rebound)
    until(lambda: not scene.claim(rebound))
    scene.api.patch(VOLUMES, rebound, {"spec": {"claimRef": None}})
    scene.bind(rebound)
    for name in reapplied, rebound:
        scene.wait_approval_removed(name)
        scene.wait_status(name, "Paused: ")


def test_an_approval_that_overtakes_the_news_of_the_loss_stays(scene, lost, proxy):
    name = lost[0]
    scene.node("a")
    scene.start(BRAKE, delay="1h", proxy=proxy)
    proxy.stall(r"/nodes\?.*watch=true")
    scene.lose("a")
    scene.annotate(VOLUMES, name, "approved")
    until(lambda: proxy.seen(f"^GET .*/nodes/{scene('a')}$"))
    proxy.heal()
    scene.wait_status(lost[1], "Paused: ")
    scene.wait_status(name, "Waiting: ")
    assert scene.cluster.volume(name).annotations[names.CLEANUP] == "approved"
