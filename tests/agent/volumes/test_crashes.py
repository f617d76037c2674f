"""The real agent is killed at every step of a wipe and of publishing."""

import itertools
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from lab.wait import until
from tests.agent.rig import has_canary, is_empty, write_canary

pytestmark = pytest.mark.slow


def start_dying(rig, step):
    """An agent that counts its steps from when the file that this returns exists."""
    (armed := rig.host.folder / "armed").unlink(missing_ok=True)
    rig.start(command=[sys.executable, Path(__file__).with_name("dying_agent.py"), str(step), armed])
    return armed


def dies_before(rig, finished):
    until(lambda: not rig.agent.running or finished())
    with suppress(subprocess.TimeoutExpired):
        rig.agent.child.wait(0.5)  # the last step is just after the write that shows
    return not rig.agent.running


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_a_crash_during_a_wipe_leaks_and_loses_nothing(rig, kind):
    path, bystander = rig.add(kind), rig.add(kind, "bystander")
    rig.start()
    kept = rig.use(bystander)
    rig.agent.stop()

    used = None
    for step in itertools.count(1):
        armed = start_dying(rig, step)  # it also recovers from the last crash
        rig.offered(path, after=used)
        assert is_empty(path)
        used = rig.use(path)
        armed.touch()
        rig.release(used)
        if not dies_before(rig, lambda old=used: (pv := rig.pv(path)) and pv.uid != old.uid):
            break
    assert step > 10, "the steps are no longer being counted"
    assert has_canary(bystander)
    assert rig.pv(bystander) == kept


def test_a_crash_while_publishing_never_leaks_what_a_claim_wrote_unseen(rig):
    """After each crash, whatever is on offer is used and deleted before an agent runs again."""
    rig.configure(unknownData="Publish")
    for step in itertools.count(1):
        armed = start_dying(rig, step)
        path, staging = rig.folder / f"d{step}", rig.disks.tmpfs(rig.host.folder / f"staging{step}")
        (staging / "from-the-operator").touch()
        armed.touch()
        rig.disks.bind(staging, path)

        def on_offer(path=path):
            return (pv := rig.pv(path)) and not pv.claim

        died = dies_before(rig, on_offer)
        rig.agent.kill()
        if was_offered := on_offer():
            used = rig.cluster.bind(f"unseen-{step}", rig.offered(path))
            write_canary(path)
            rig.delete(used)
            rig.release(used)
            rig.gone(used)
        rig.start()
        rig.held(path) if was_offered else rig.offered(path)
        assert (path / "from-the-operator").exists()
        rig.agent.kill()
        if not died:
            break
    assert step > 6, "the steps are no longer being counted"
