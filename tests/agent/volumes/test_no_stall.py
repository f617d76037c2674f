"""A volume moves on, or says why it cannot."""

import os
import subprocess
import time

import pytest

from agent.model.pvs import upstream_name
from common.contract import names
from common.kube.resources import NODES, VOLUMES
from lab.wait import stays, until
from tests.agent.rig import MIB, alive, has_canary, is_empty


def test_immutable_files_are_wiped(rig):
    path = rig.mount(kind="ext4")
    rig.start()
    used = rig.use(path)
    subprocess.run(["chattr", "+i", path / "secret", path], check=True)
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_node_that_is_created_anew_adopts_and_wipes(rig, cluster):
    path = rig.mount()
    agent = rig.start()
    used = rig.use(path)
    cluster.delete(NODES, rig.node)
    until(lambda: "there is no Node" in agent.get("/ready")[1])
    rig.release(used)
    new = rig.mount("new")
    stays(lambda: not rig.pv(new), seconds=0.5)
    uid = cluster.add_node(rig.node)["metadata"]["uid"]
    assert rig.offered(path, after=used).annotations[names.PROVISIONED_BY].endswith(uid)
    assert is_empty(path)
    rig.offered(new)


def test_two_disks_whose_names_collide_both_get_stable_names(make_rig, cluster):
    cluster.add_class("fast-disks")
    first, second = make_rig("ip-10-0-91-100", "fast-disks"), make_rig("ip-10-0-97-0", "fast-disks")
    paths = first.mount("nvme6n1"), second.mount("nvme1n1")
    first.start()
    short = first.offered(paths[0])
    second.start()
    long = second.use(paths[1])
    assert short.name == "local-pv-4c6fcc34"
    assert long.name.startswith("local-pv-4c6fcc34-")

    first.disks.unmount(paths[0])
    first.gone(short)
    second.release(long)
    assert second.offered(paths[1], after=long).name == long.name


def test_an_available_volume_that_is_unmounted_is_withdrawn_and_comes_back(rig):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    pv = rig.offered(path)
    rig.disks.unmount(path)
    rig.gone(pv)
    assert "plain folder" in rig.event(pv.uid, "VolumeWithdrawn")
    rig.disks.mount(device, path)
    rig.offered(path, after=pv)


def test_a_deleted_available_pv_is_published_again(rig):
    path = rig.mount()
    rig.start()
    rig.delete(pv := rig.offered(path))
    rig.offered(path, after=pv)


def test_a_grown_filesystem_updates_only_an_unbound_pv(rig):
    free, taken = rig.mount("free"), rig.mount("taken")
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    for path in (taken, free):
        subprocess.run(["mount", "-o", "remount,size=48m", path], check=True)
    assert rig.wait(free, lambda pv: pv.capacity == 48 * MIB).uid == before.uid
    assert rig.pv(taken).capacity == used.capacity


def test_a_finalizer_that_keeps_a_wiped_pv_causes_no_second_wipe(rig):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    agent = rig.start()
    used = rig.use(path)
    rig.api.patch(VOLUMES, used.name, {"metadata": {"finalizers": [*used.finalizers, "example.com/backup"]}})
    rig.release(used)
    rig.says(path, "finalizer example.com/backup")
    agent.kill()
    rig.start()
    rig.api.patch(VOLUMES, used.name, {"metadata": {"finalizers": None}})
    rig.offered(path, after=used)
    assert len(rig.runs()) == 1


@pytest.mark.parametrize("request_line", ["DELETE", "POST /api/v1/persistentvolumes"])
@pytest.mark.parametrize("after_sending", [False, True])
def test_a_write_that_fails_after_a_wipe_is_tried_again_without_a_second_wipe(rig, proxy, request_line, after_sending):
    rig.behind(proxy)
    # It leaves the device not blank, as a cleaner that makes a filesystem does.
    rig.configure(
        blockCleanerCommand=rig.cleaner("open(os.environ['LOCAL_PV_BLKDEVICE'], 'r+').write('x'); sys.exit()")
    )
    path = rig.link()
    rig.start()
    used = rig.use(path)
    fault = proxy.fail(request_line, 500, times=1, after_sending=after_sending)
    rig.release(used)
    fresh = rig.offered(path, after=used)
    assert (fault.times, len(rig.runs())) == (0, 1)
    assert fresh.annotations[names.WIPED].startswith("custom (does not read as zero)")


def test_a_failing_cleaner_backs_off_says_why_and_never_publishes(rig):
    rig.configure(blockCleanerCommand=rig.cleaner("if not (here / 'finish').exists(): sys.exit('no $(such) key')"))
    path = rig.link()
    agent = rig.start()
    used = rig.use(path)
    rig.release(used)
    assert "exited with 1: no $(such) key" in rig.says(path, "Failed").annotations[names.STATUS]
    assert '"line": "no $(such) key"' in agent.log()
    before = len(rig.runs())
    stays(lambda: rig.pv(path).uid == used.uid, seconds=1.5)
    assert len(rig.runs()) - before <= 4
    assert rig.metric("persistentvolume_delete_failed_total", mode="Block") >= 1
    assert rig.metric("wipe_failures", pv=used.name) >= 1
    rig.finish()
    rig.offered(path, after=used)


def test_a_failed_wipe_with_no_pv_left_gets_one_to_report_on(rig, proxy):
    rig.behind(proxy)
    rig.configure(blockCleanerCommand=["/no/such/cleaner"])
    path = rig.link()
    rig.start()
    used = rig.use(path)
    rig.delete_while_stalled(used, proxy)
    back = rig.says(path, "cannot run /no/such/cleaner")
    rig.configure()
    rig.offered(path, after=back)
    assert is_empty(path)


def test_a_cleaner_past_its_timeout_is_killed_with_all_that_it_started(rig):
    child = rig.host.folder / "child"
    rig.configure(blockCleanerCommand=["sh", "-c", f"sleep 600 & echo $! >> {child}; wait"], wipeTimeout="1s")
    path = rig.link()
    rig.start()
    rig.release(rig.use(path))
    rig.says(path, "longer than wipeTimeout")
    until(lambda: child.exists() and child.read_text().endswith("\n"))
    until(lambda: not alive(int(child.read_text().split()[0])))
    assert has_canary(path)


def test_nothing_is_published_while_a_process_that_escaped_the_cleaner_lives(rig):
    finish, escaped = rig.host.folder / "finish", rig.host.folder / "escaped"
    loiter = f"touch {escaped}; for _ in $(seq 2000); do [ -e {finish} ] && break; sleep 0.05; done"
    rig.configure(blockCleanerCommand=["sh", "-c", f"setsid sh -c '{loiter}' & until [ -e {escaped} ]; do :; done"])
    path = rig.link()
    rig.start()
    rig.release(used := rig.use(path))
    assert rig.says(path, "a cleaner is still running").uid == used.uid
    rig.finish()
    rig.offered(path, after=used)


def test_a_filesystem_cleaner_has_to_leave_nothing(rig):
    rig.configure(filesystemCleanerCommand=["true"])
    path = rig.mount("a; touch $HOME")
    rig.start()
    rig.release(used := rig.use(path))
    rig.says(path, "files are left")
    rig.configure(filesystemCleanerCommand=["sh", "-c", 'rm -r "$LOCAL_PV_FILESYSTEM"/*'])
    assert rig.offered(path, after=used).annotations[names.WIPED].startswith("custom")


def test_a_long_wipe_shows_its_progress(rig):
    rig.configure(blockCleanerCommand=["/scripts/shred.sh", "100000"])
    path = rig.link()
    rig.start()
    rig.release(used := rig.use(path))
    rig.says(path, "Wiping: 0% done")
    assert 0 < until(lambda: rig.metric("wipe_progress_ratio", pv=used.name)) < 1
    assert rig.agent.stop() == 0
    rig.configure()
    rig.start()
    rig.offered(path, after=used)
    assert is_empty(path)


def test_an_unsupported_policy_is_reported(rig):
    path = rig.mount()
    rig.start()
    rig.set_policy(used := rig.use(path), "Recycle")
    rig.release(used)
    assert "Recycle" in rig.event(used.uid, "VolumeUnsupportedReclaimPolicy")
    assert has_canary(path)


def test_a_volume_that_goes_read_only(rig):
    free, taken = rig.mount("free"), rig.mount("taken")
    rig.start()
    pv, used = rig.offered(free), rig.use(taken)
    for path in (free, taken):
        rig.disks.remount(path, read_only=True)
    rig.gone(pv)
    rig.says(taken, "ReadOnly", names.HEALTH)
    assert "ReadOnly" in rig.event(used.claim.uid, "VolumeUnhealthy")
    assert "ReadOnly" in rig.event(used.uid, "VolumeUnhealthy")
    until(lambda: rig.metric("volumes", state="unhealthy") == 1)
    assert rig.metric("filesystem_used_bytes", pv=used.name) == 4096
    assert rig.metric("filesystem_used_inodes", pv=used.name) == 2

    for path in (free, taken):
        rig.disks.remount(path, read_only=False)
    rig.offered(free, after=pv)
    assert rig.wait(taken, lambda pv: names.HEALTH not in pv.annotations).uid == used.uid


@pytest.mark.parametrize("filesystem", ["xfs", "ext4"])
def test_a_filesystem_that_was_shut_down_is_failing(rig, filesystem):
    path = rig.disks.mount(rig.disks.filesystem(300 * MIB, filesystem), rig.folder / "a", filesystem)
    rig.start("--discovery-period=200ms", "--health-check-period=200ms")
    used = rig.use(path)
    subprocess.run(["xfs_io", "-x", "-c", "shutdown", path], check=True)
    assert rig.says(path, "Failing", names.HEALTH).uid == used.uid


def test_a_disk_that_hangs_holds_up_nothing_else(rig):
    """A FUSE mount whose server never answers blocks every call on it, as a dead disk does."""
    hung = rig.folder / "a-hung"
    server = rig.disks.unanswered_mount(hung)
    path = rig.mount("b")
    agent = rig.start("--discovery-period=200ms")
    rig.release(used := rig.use(path))
    rig.offered(path, after=used)
    until(lambda: rig.metric("skipped_entries", reason="unhealthy") == 1, "the hang to be reported")
    assert (agent.get("/ready")[0], agent.get("/healthz")[0]) == (200, 200)
    # Each read and each probe has a thread for a moment, so only those that outlast several scans are counted.
    threads = set(os.listdir(tasks := f"/proc/{agent.child.pid}/task"))
    time.sleep(1)
    assert len(threads.intersection(os.listdir(tasks))) < 16
    server.close()


def test_a_pv_with_the_name_and_another_path_is_left_alone(rig):
    other = rig.upstream_pv(upstream_name("a", rig.node, rig.storage_class), "/elsewhere", uid="")
    path = rig.mount()
    rig.start()
    assert rig.offered(path).name != other.name
    rig.unchanged(other, 0.2)


def test_a_pv_that_lost_its_label_and_its_disk_while_the_agent_was_down_is_withdrawn(rig):
    path = rig.mount()
    rig.start()
    pv = rig.offered(path)
    rig.ledger_has(pv.uid)
    rig.agent.stop()
    rig.api.patch(VOLUMES, pv.name, {"metadata": {"labels": {names.NODE: None}}})
    rig.disks.unmount(path)
    rig.start()
    rig.gone(pv)
    assert rig.volumes() == []
