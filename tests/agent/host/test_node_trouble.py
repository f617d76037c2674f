"""The node is full, slow or missing a mount, and every bad state ends when its cause does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from common.contract import names
from common.kube.resources import NODES
from lab.wait import stays, until
from tests.agent.rig import MIB, has_canary, is_empty

pytestmark = pytest.mark.slow
SLOW_AGENT = [sys.executable, Path(__file__).with_name("slow_agent.py")]


def start_slow(rig, function, *flags):
    """An agent in which that function waits for as long as the file that this returns exists."""
    (stall := rig.host.folder / "stall").touch()
    rig.start(*flags, command=[*SLOW_AGENT, f"{function}={stall}"], ready=False)
    until(lambda: stall.read_text(), f"{function} to be called")
    return stall


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_wipe_frees_the_full_disk_that_the_state_folder_is_on(rig, tmp_path, kind):
    disk = tmp_path / "system"
    rig.disks.tmpfs(disk, 2 * MIB) if kind == "tmpfs" else rig.disks.mount(rig.disks.filesystem(8 * MIB), disk)
    rig.disks.bind(disk / "state", rig.host.state_dir)
    path = rig.disks.bind(disk / "volume", rig.folder / "a")
    rig.start()
    used = rig.use(path)
    with pytest.raises(OSError, match="No space"), (path / "log").open("wb", buffering=0) as log:
        while True:
            log.write(bytes(1024))
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)
    assert shutil.disk_usage(disk).free > MIB
    assert not rig.cluster.events(rig.node_uid, "LedgerUnwritable")


@pytest.mark.parametrize("leaves", ["files", "nothing", "an attribute", "files for a custom cleaner"])
def test_a_btrfs_top_that_a_tenant_made_read_only(rig, leaves):
    if "custom" in leaves:
        rig.configure(filesystemCleanerCommand=["sh", "-c", 'rm "$LOCAL_PV_FILESYSTEM/secret"'])
    path = rig.disks.mount(rig.disks.filesystem(128 * MIB, "btrfs"), rig.folder / "a", "btrfs")
    rig.start()
    used = rig.use(path)
    if "files" not in leaves:
        (path / "secret").unlink()
    if leaves == "an attribute":
        os.setxattr(path, "user.secret", b"x")
    subprocess.run(["btrfs", "property", "set", "-ts", path, "ro", "true"], check=True)
    rig.release(used)
    rig.offered(path, after=used)
    assert (is_empty(path), os.listxattr(path)) == (True, [])
    (path / "the-next-tenant-can-write").touch()


def test_a_slow_first_listing_withdraws_nothing(rig):
    path = rig.mount()
    rig.start()
    pv = rig.settled(path)
    rig.agent.stop()
    stall = start_slow(rig, "agent.host.scan._list")
    until(lambda: "does not answer" in rig.agent.get("/ready")[1])
    rig.unchanged(pv)
    stall.unlink()
    rig.agent.wait_ready()
    rig.unchanged(pv, 0.2)


@pytest.mark.parametrize("function", ["agent.host.contents.is_blank", "agent.drives.inspection.device_is_blank"])
def test_the_start_up_taint_waits_for_a_slow_blank_check(rig, function):
    def taints():
        return rig.api.get(NODES, rig.node)["spec"].get("taints")

    rig.api.patch(NODES, rig.node, {"spec": {"taints": [{"key": "a/not-ready", "effect": "NoSchedule"}]}})
    rule = {"types": ["loop"], "paths": [rig.disks.device()], "settleTime": "0s"}
    rig.configure(
        {"removeNodeNotReadyTaint": "yes", "provisionerNotReadyNodeTaintKey": "a/not-ready"}, deviceSelector=rule
    )
    stall = start_slow(rig, function)
    rig.agent.wait_ready()
    stays(taints, seconds=0.7)
    stall.unlink()
    until(lambda: not taints())
    assert [pv.claim for pv in rig.volumes()] == [None]


def test_the_answers_of_a_slow_drive_outlast_a_slow_pass(rig):
    """The drive is read to select it, to publish it, and to see its tenant's data."""
    rig.configure(deviceSelector={"types": ["loop"], "paths": [rig.disks.device()], "settleTime": "0s"})
    reads = ("agent.host.contents.is_blank", "agent.drives.inspection.device_is_blank")
    slow = [*(f"{read}=0.4" for read in reads), "agent.volumes.reconcile._next_records=1.3"]
    rig.start("--discovery-period=1s", "--health-check-period=1s", command=[*SLOW_AGENT, *slow], ready=False)
    (pv,) = until(rig.volumes, "a PV", timeout=60)
    rig.use(path := Path(pv.path))
    path.write_bytes(b"a superblock")
    rig.wait(path, lambda pv: names.DATA_SEEN in pv.annotations)


def test_the_wipe_of_a_shared_disk_does_not_keep_listing_pvs(rig, proxy):
    rig.behind(proxy)
    selector = [{"matchExpressions": [{"key": "rack", "operator": "Exists"}]}]
    rig.configure(selector=selector, blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    rig.start()
    rig.release(used := rig.use(path))
    rig.says(path, "Wiping")
    lists = len(proxy.seen("shared-disk"))
    stays(lambda: len(proxy.seen("shared-disk")) == lists, seconds=2.2)
    rig.finish()
    rig.offered(path, after=used)


@pytest.mark.parametrize("seen_unmounted", [True, False])
def test_files_written_to_the_bare_folder_are_reported_and_reach_no_later_claim(rig, seen_unmounted):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start("--discovery-period=300ms")
    used = rig.use(path)
    if not seen_unmounted:
        rig.agent.kill()
    rig.disks.unmount(path)
    (path / "table.db").write_text("rows")
    if seen_unmounted:
        rig.says(path, "files that a pod may have written", names.HEALTH)
    rig.disks.mount(device, path)
    if not seen_unmounted:
        rig.start()
    assert "not on its disk" in rig.event(used.claim.uid, "StrandedFiles")
    assert not (rig.folder / ".stranded").exists(), "the pod may still be using them"

    rig.release(used)
    rig.offered(path, after=used)
    (kept,) = (rig.folder / ".stranded").iterdir()
    assert str(kept) in rig.event(rig.node_uid, "StrandedFiles")
    assert (kept / "table.db").read_text() == "rows"
    rig.disks.unmount(path)
    assert list(path.iterdir()) == []


def test_files_that_come_beneath_a_mount_unnoticed_are_moved_before_the_next_offer(rig):
    (rig.folder / "a").mkdir()
    bare = os.open(rig.folder / "a", os.O_RDONLY)  # as a pod has it that started before the mount
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    os.mkdir("table", dir_fd=bare)
    rig.release(used)
    rig.offered(path, after=used)
    assert os.listdir(bare) == []
    os.close(bare)


def test_a_folder_that_is_bound_onto_itself_has_no_stranded_files(rig):
    path = rig.disks.bind(rig.disks.tmpfs(rig.folder) / "a", rig.folder / "a")
    rig.start("--discovery-period=100ms", "--health-check-period=100ms")
    rig.set_policy(used := rig.use(path), "Retain")
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    stays(lambda: has_canary(path), seconds=0.7)
    assert not rig.cluster.events(used.uid, "StrandedFiles")
