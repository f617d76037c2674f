"""Webhooks and policies that refuse, alter or hang the controller's writes."""

import itertools
import time

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.admission import Webhook, of_class, policy
from lab.wait import stays, until


@pytest.fixture
def user(scene):
    return f"system:serviceaccount:{scene.namespace}:cleanup-0"


@pytest.fixture
def webhook(scene, user):
    with Webhook(scene.plane, of_class(scene.storage_class), user) as webhook:
        yield webhook


def test_a_refused_delete_is_quoted_and_backs_off_however_often_the_pv_changes(scene, user, proxy):
    name = scene.volume("pv", "lost")
    with policy(scene.api, of_class(scene.storage_class), "PVs are kept here", "DELETE", user):
        scene.start(delay="0s", proxy=proxy)
        assert "PVs are kept here" in scene.wait_status(name, "Waiting: will try again")
        assert "PVs are kept here" in scene.wait_event(name, "CleanupFailed")["message"]
        for number in range(30):
            scene.api.patch(VOLUMES, name, {"metadata": {"labels": {"edit": str(number)}}})
            time.sleep(0.03)
        assert len(proxy.seen("^DELETE")) < 10
    scene.wait_gone(name)


@pytest.mark.parametrize("fault", ["altered", "refused"])
def test_a_status_that_is_not_stored_is_reported_and_backs_off(scene, webhook, fault):
    name, numbers = scene.volume("pv", "lost"), itertools.count()
    if fault == "altered":
        webhook.mutate(lambda pv: pv["metadata"]["annotations"].update({names.CLEANUP_STATUS: f"No{next(numbers)}"}))
    else:
        webhook.deny("annotations are frozen")
    scene.start(delay="1h")
    until(webhook.seen)
    stays(lambda: len(webhook.seen()) < 10, "few writes")
    words = names.CLEANUP_STATUS if fault == "altered" else "annotations are frozen"
    assert words in scene.wait_event(name, "CleanupFailed")["message"]
    webhook.release()
    scene.wait_status(name, "Waiting: ")


def test_more_hanging_writes_than_workers_hold_up_no_other_volume(scene, webhook):
    hanging = [scene.volume(f"pv{number}", "lost") for number in range(3)]
    webhook.hang(when=lambda review: review.name in hanging)
    controller = scene.start("--worker-threads=2", delay="0s")
    until(lambda: len(webhook.hanging) >= 2)
    scene.canary()
    assert "will try again" not in controller.log()  # No request has timed out yet.
    assert len(webhook.hanging) == 3
    webhook.release()
    scene.wait_gone(*hanging)
