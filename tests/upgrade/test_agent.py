"""Today's agent takes over the old release's state folder and PVs, and every volume goes on from where it was."""

from collections import Counter

import pytest

from common.kube.resources import VOLUMES
from lab.disks import MIB
from lab.wait import stays, until
from tests.upgrade.server import has_secret, write_secret

pytestmark = pytest.mark.slow

USED = ("bound", "retained", "held", "handed-on", "wiping", "deleted-and-wiping", "released-meanwhile")
STATES = ("free", "wiped", "unknown", "bound-meanwhile", *USED)


def summary(pv):
    return pv.uid, pv.phase, pv.claim, pv.policy, bool(pv.held), pv.deleting


def bring_into_every_state(server, kind):
    """With the old agent, which is left running in the middle of two wipes. Gives it, the paths and their last PVs."""
    paths = {state: server.add(kind, state) for state in STATES}
    write_secret(paths["unknown"])
    agent = server.start("old")
    pvs = {state: server.recorded(server.use(paths[state])) for state in ("wiped", *USED)}

    server.release(pvs["wiped"])
    server.renewed(paths["wiped"], pvs["wiped"])
    for state in ("retained", "held", "handed-on"):
        server.set_policy(pvs[state], "Retain")
        server.release(pvs[state])
        server.wait(paths[state], lambda pv: pv.released, "released")
    server.cluster.delete(VOLUMES, pvs["held"].name)
    server.patch(pvs["handed-on"], claimRef=None)
    pvs |= {state: server.held(paths[state]) for state in ("held", "unknown")}
    pvs |= {state: server.offered(paths[state]) for state in ("free", "wiped", "handed-on", "bound-meanwhile")}

    server.pause.touch()
    server.cluster.delete(VOLUMES, pvs["deleted-and-wiping"].name)
    for state in ("wiping", "deleted-and-wiping"):
        server.release(pvs[state])
        until(lambda state=state: server.cleaner_runs()[paths[state]], f"the wipe of {state}")
    return agent, paths, pvs


@pytest.mark.parametrize(("kind", "ending"), [("mount", "stop"), ("device", "kill")])
def test_volumes_in_every_state_go_on(server, kind, ending):
    old, paths, pvs = bring_into_every_state(server, kind)
    getattr(old, ending)()
    server.release(pvs["released-meanwhile"])
    pvs["bound-meanwhile"] = server.use(paths["bound-meanwhile"])
    due = ("wiping", "deleted-and-wiping", "released-meanwhile")
    resting = [paths[state] for state in STATES if state not in due]
    runs = server.cleaner_runs()

    def at_rest():
        volumes = server.volumes()
        return {path.name: (summary(volumes[path]), has_secret(path)) for path in resting}

    before = at_rest()
    server.start("new")
    runs += Counter(paths[state] for state in due)
    until(lambda: server.cleaner_runs() == runs, "the wipes that are due, and no others")
    assert not any(pv.claim is None for path, pv in server.volumes().items() if path.name in due)
    server.pause.unlink()
    for state in due:
        server.renewed(paths[state], pvs[state])
    stays(lambda: at_rest() == before, "the other volumes are as they were")
    assert server.cleaner_runs() == runs

    # The held volume with unknown data is handed on with it. Every other one is used, if it is free, and then wiped.
    server.patch(pvs["unknown"], claimRef=None)
    for state in ("unknown", "handed-on"):
        assert server.offered(paths[state]).uid == pvs[state].uid
        assert has_secret(paths[state])
    for state in ("free", "wiped", "unknown", "handed-on"):
        pvs[state] = server.use(paths[state])
    for state in (path.name for path in resting):
        server.set_policy(pvs[state], "Delete")
        if state not in ("retained", "held"):
            server.release(pvs[state])
    for path in resting:
        server.renewed(path, pvs[path.name])
    assert server.cleaner_runs() == runs + Counter(resting)


def test_devices_that_a_rule_selected_keep_their_links_and_pvs(server):
    server.by_rule += [server.disks.device(12 * MIB) for _ in range(2)]
    old = server.start("old")
    free, bound = until(lambda: len(paths := list(server.volumes())) == 2 and paths, "both devices to be selected")
    server.recorded(server.use(bound))
    server.offered(free)
    assert old.stop() == 0

    def state():
        links = {link: link.resolve() for link in server.folders["rule"].iterdir()}
        return links, {path: summary(pv) for path, pv in server.volumes().items()}

    before = state()
    server.start("new")
    stays(lambda: state() == before and has_secret(bound), "the links, the PVs and the data are as they were")
    for path, pv in ((bound, server.volumes()[bound]), (free, server.use(free))):
        server.release(pv)
        server.renewed(path, pv)
    assert state()[0] == before[0]


def test_the_old_releases_jobs_are_waited_for_and_not_believed(server):
    paths = {state: server.add("device", state) for state in ("finished", "running", "pending")}
    old = server.start("old", useJobForCleaning=True)
    pvs = {state: server.recorded(server.use(path)) for state, path in paths.items()}
    for pv in pvs.values():
        server.release(pv)
    jobs = {state: until(lambda pv=pv: server.job(pv), f"the Job for {state}") for state, pv in pvs.items()}
    assert old.stop() == 0
    assert server.end_job(jobs["finished"], server.start_pod(jobs["finished"])) == 0
    server.pause.touch()
    running = server.start_pod(jobs["running"])
    until(lambda: server.cleaner_runs()[paths["running"]], "the running Job's cleaner")

    server.start("new", useJobForCleaning=True)
    for state in ("running", "pending"):
        server.wait(paths[state], lambda pv: "once the earlier one in Job" in pv.status.message, "waiting for its Job")
        assert server.job(pvs[state])["metadata"]["uid"] == jobs[state]["metadata"]["uid"]
    server.pause.unlink()
    assert server.end_job(jobs["running"], running) == 0
    assert server.end_job(jobs["pending"], server.start_pod(jobs["pending"])) == 1  # it cannot read today's ledger
    for state, pv in pvs.items():
        job = server.next_job(pv, after=jobs[state])
        assert server.end_job(job, server.start_pod(job)) == 0
        server.renewed(paths[state], pv)
    assert server.cleaner_runs() == Counter([*paths.values(), paths["finished"], paths["running"]])
