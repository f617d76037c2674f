"""With wipeAfter, a released volume keeps its data until a deadline."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from agent.volumes.record import Record, Used
from agent.volumes.undo_window import open_window
from common.contract import names
from common.contract.volume import ClaimRef, State
from common.kube.resources import VOLUMES
from tests.agent.rig import has_canary, is_empty


def in_its_window(rig, path, after=None):
    return rig.wait(path, lambda pv: pv.wipe_at and not pv.deleting and (not after or pv.uid != after.uid))


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_the_deadline_outlasts_a_restart_a_shorter_setting_and_the_pvs_deletion(rig, kind):
    rig.configure(wipeAfter="24h")
    path = rig.add(kind)
    agent = rig.start()
    rig.release(rig.use(path))
    first = in_its_window(rig, path)
    assert abs(datetime.fromisoformat(first.wipe_at) - datetime.now(UTC) - timedelta(days=1)) < timedelta(minutes=5)
    assert first.state is State.RELEASED
    assert f"kubectl localpv restore pv/{first.name}" in first.status.message

    agent.kill()
    rig.configure(wipeAfter="0s")
    rig.start()
    rig.delete(first)
    second = in_its_window(rig, path, after=first)
    assert (second.wipe_at, second.claim) == (first.wipe_at, first.claim)
    assert has_canary(path)

    rig.api.patch(VOLUMES, second.name, {"metadata": {"annotations": {names.WIPE_NOW: second.claim.uid}}})
    rig.offered(path)
    assert is_empty(path)


def test_the_wipe_begins_at_the_deadline_unless_the_pv_is_retained(rig):
    rig.configure(wipeAfter="24h")
    kept, wiped = rig.mount("kept"), rig.mount("wiped")
    agent = rig.start()
    rig.release(rig.use(kept))
    rig.set_policy(in_its_window(rig, kept), "Retain")
    rig.wait(kept, lambda pv: names.WIPE_AT not in pv.annotations and not pv.status)

    agent.kill()
    rig.configure(wipeAfter="2s")
    rig.start()
    used, began = rig.use(wiped), datetime.now(UTC)
    rig.release(used)
    rig.offered(wiped)
    assert datetime.now(UTC) - began > timedelta(seconds=2)
    assert (has_canary(kept), has_canary(wiped)) == (True, False)

    rig.set_policy(rig.pv(kept), "Delete")  # This opens a new window, of the length that the class has now.
    rig.offered(kept)


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
CLAIM = ClaimRef("db", "data-0", "uid")


@pytest.mark.parametrize(
    ("boot", "uptime", "minutes_by_the_clock", "due"),
    [
        ("first", 1000 + 1800, 30, "2030-01-01T13:00:01Z"),
        ("first", 1000 + 1800, 30 + 24 * 60, "2030-01-02T13:00:01Z"),
        ("first", 1000 + 1800, 30 - 24 * 60, "2029-12-31T13:00:01Z"),
        ("first", 1000 + 3600, -600, None),
        ("second", 99999, 600, "2030-01-01T23:00:01Z"),
    ],
)
def test_only_the_nodes_uptime_counts(boot, uptime, minutes_by_the_clock, due):
    def window(record, **snapshot):
        facts = SimpleNamespace(
            snapshot=SimpleNamespace(**snapshot), pv=None, settings=SimpleNamespace(wipe_after=3600)
        )
        return open_window(facts, record, CLAIM)

    record = Record(state=Used(claim=CLAIM))
    record = replace(record, window=window(record, boot_id="first", uptime=1000, now=NOON))
    later = window(record, boot_id=boot, uptime=uptime, now=NOON + timedelta(minutes=minutes_by_the_clock))
    assert (later and later.due) == due
