"""What going back to the old release takes, once today's agent has migrated the ledger."""

import json
import shutil
from pathlib import Path

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import stays, until
from tests.upgrade.server import has_secret

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("old_release", ["0.2.0"], indirect=True)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_refusing(server):
    old = server.start("old", ready=False)
    until(lambda: "from a later release; run that release again" in old.get("/ready")[1], "the refusal")
    return old


def test_the_old_agent_refuses_the_new_ledger_and_touches_nothing(server):
    ledger, copy = (server.host.state_dir / name for name in ("ledger.json", "ledger.format-2.json"))
    path = server.add("mount", "used")
    old = server.start("old")
    used = server.recorded(server.use(path))
    assert old.stop() == 0
    format_2 = ledger.read_bytes()
    new = server.start("new")
    until(lambda: json.loads(ledger.read_bytes())["format"] > 2, "the migration")
    assert new.stop() == 0
    assert copy.read_bytes() == format_2

    server.add("mount", "added")
    server.release(used)
    server.wait(path, lambda pv: pv.released, "released")
    before = files(server.host.state_dir), server.volumes()
    start_refusing(server)
    stays(lambda: (files(server.host.state_dir), server.volumes()) == before and has_secret(path), "nothing is touched")


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_with_the_copy_put_back_nothing_that_happened_since_leaks_or_is_lost(server, kind):
    states = ("untouched", "bound-since", "reused-since", "wiped-since", "held-since", "pv-lost-since")
    paths = {state: server.add(kind, state) for state in states}
    old = server.start("old")
    first = {state: server.recorded(server.use(paths[state])) for state in ("reused-since", "wiped-since")}
    for state in set(states) - first.keys():
        server.offered(paths[state])
    assert old.stop() == 0

    new = server.start("new")
    for state, pv in first.items():
        server.release(pv)
        server.renewed(paths[state], pv)
    pvs = {
        state: server.recorded(server.use(paths[state]))
        for state in states
        if state not in ("untouched", "wiped-since")
    }
    for state in ("held-since", "pv-lost-since"):
        server.set_policy(pvs[state], "Retain")
        server.release(pvs[state])
    server.cluster.delete(VOLUMES, pvs["held-since"].name)
    server.held(paths["held-since"])
    assert new.stop() == 0
    server.cluster.delete(VOLUMES, pvs["pv-lost-since"].name)
    until(lambda: paths["pv-lost-since"] not in server.volumes(), "the PV to go")
    runs, untouched = server.cleaner_runs(), server.offered(paths["untouched"])

    old = start_refusing(server)
    shutil.copy(server.host.state_dir / "ledger.format-2.json", draft := server.host.state_dir / "ledger.tmp")
    draft.rename(server.host.state_dir / "ledger.json")
    old.wait_ready()
    held = [server.held(paths[state]) for state in ("held-since", "pv-lost-since")]
    # The old agent last saw this one in use, and knows of no wipe since. It can tell only of a mount that it is empty.
    if kind == "device":
        held.append(server.held(paths["wiped-since"]))
    stays(lambda: all(has_secret(paths[state]) for state in pvs), "all data is there")
    assert server.cleaner_runs() == runs
    assert server.offered(paths["untouched"]).uid == untouched.uid

    for pv in held:
        server.set_policy(pv, "Delete")
        server.renewed(Path(pv.path), pv)
    for state in ("bound-since", "reused-since"):  # The old agent does not know their stamps.
        server.set_policy(server.wait(paths[state], lambda pv: pv.held and pv.phase == "Bound", "held"), "Delete")
        server.wait(paths[state], lambda pv: not pv.annotations[names.LAST_CLAIM].endswith("/Retain"), "let go")
    server.release(pvs["bound-since"])
    server.renewed(paths["bound-since"], pvs["bound-since"])
    server.offered(paths["wiped-since"])

    assert old.stop() == 0
    server.start("new")
    server.release(pvs["reused-since"])
    server.renewed(paths["reused-since"], pvs["reused-since"])


def test_with_no_copy_the_ledger_is_set_aside_and_data_with_no_pv_is_held(server):
    bound, lost = server.add("mount", "bound"), server.disks.tmpfs(server.folders["rule"] / "lost")
    new = server.start("new")
    pvs = {path: server.recorded(server.use(path)) for path in (bound, lost)}
    assert new.stop() == 0
    server.release(pvs[lost])
    server.cluster.delete(VOLUMES, pvs[lost].name)
    until(lambda: lost not in server.volumes(), "the PV to go")

    old = start_refusing(server)
    (server.host.state_dir / "ledger.json").rename(server.host.state_dir / "ledger.unreadable-rollback")
    old.wait_ready()
    server.held(lost)  # Its class alone would publish unknown data.
    assert has_secret(lost) and has_secret(bound)
    server.release(pvs[bound])
    server.renewed(bound, pvs[bound])
