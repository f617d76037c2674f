"""Pods mount and unmount all day. Only the events that concern a volume may cost a scan, and none is missed."""

import itertools
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from agent.config.model import ClassSettings
from agent.host import mounts
from agent.host.identify import opened
from agent.host.scan import Scanner
from common.contract import names
from common.runtime.clock import Clock
from lab.wait import until
from tests.agent.rig import MIB, has_canary, is_empty, write_canary


def pods_come_and_go(disks, folder):
    for _ in range(5):
        disks.unmount(disks.tmpfs(folder / "pod"))
        time.sleep(0.03)
    time.sleep(0.6)  # a refused wipe would be tried again within this


def test_only_mounts_that_concern_a_volume_cost_a_scan_or_a_request(rig, proxy, tmp_path):
    rig.behind(proxy)
    path, by_hand = rig.mount(), rig.mount("by-hand")
    write_canary(by_hand)
    rig.upstream_pv(f"{rig.node}-by-hand", by_hand, uid=None)
    rig.start()
    free, sizes = rig.settled(path), itertools.count(MIB // 16, MIB // 16)

    def cost_nothing():
        """Another test's loop device can cause a scan, so this may take several tries. Each scan updates the gauge."""
        with tempfile.TemporaryFile(dir=path) as nameless:  # a file with a name would get the volume held
            nameless.write(bytes(next(sizes)))
            nameless.flush()
            before = rig.metric("filesystem_used_bytes"), len(proxy.seen("persistentvolume"))
            pods_come_and_go(rig.disks, tmp_path)
            return before == (rig.metric("filesystem_used_bytes"), len(proxy.seen("persistentvolume")))

    until(cost_nothing, "mount events that cost nothing")

    rig.disks.tmpfs(rig.folder.parent)
    rig.gone(free)
    rig.disks.unmount(rig.folder.parent)
    used = rig.use(path)
    rig.disks.remount(path, read_only=True)
    rig.says(path, "ReadOnly", names.HEALTH)
    rig.disks.remount(path, read_only=False)

    inside = rig.disks.tmpfs(path / "inside")
    rig.release(used)
    until(lambda: rig.metric("wipe_failures") >= 2)
    assert has_canary(path)
    rig.disks.unmount(inside)
    rig.offered(path, after=used)
    assert is_empty(path)


class Node:
    def __init__(self, disks, top):
        self.disks, self.top, self.folder = disks, top, top / "parent/disks"
        self.store = disks.tmpfs(top / "store")
        self.volume = disks.bind(self.store / "one", self.folder / "volume")
        (self.folder / "unmounted").mkdir()
        (self.folder / "link").symlink_to(disks.tmpfs(top / "dev") / "drive")
        (top / "dev/drive").touch()
        self.classes = {
            name: ClassSettings.model_validate({"hostDir": str(folder), "namePattern": "[luv]*"})
            for name, folder in (("main", self.folder), ("later", top / "later/disks"))
        }
        (self.folder / "excluded").mkdir()
        (self.store / "later/disks").mkdir(parents=True)

    def swap(self):
        """The new mount gets the old one's ID, and is of the same filesystem."""
        self.disks.unmount(self.volume)
        self.disks.bind(self.store / "two", self.volume)

    def remount_store(self, options):
        subprocess.run(["mount", "-o", f"remount,{options}", self.store], check=True)


@pytest.mark.parametrize(
    ("concerns", "change"),
    [
        pytest.param(False, lambda n: n.disks.tmpfs(n.top / "pod"), id="elsewhere"),
        pytest.param(False, lambda n: n.disks.bind(n.volume, n.top / "pod"), id="a pod takes the volume"),
        pytest.param(False, lambda n: n.disks.tmpfs(n.folder / "excluded"), id="outside the name pattern"),
        pytest.param(True, lambda n: n.disks.tmpfs(n.folder / "unmounted"), id="mount"),
        pytest.param(True, lambda n: n.disks.unmount(n.volume), id="unmount"),
        pytest.param(True, lambda n: n.disks.bind(n.volume, n.volume), id="mount on top"),
        pytest.param(True, Node.swap, id="swap"),
        pytest.param(True, lambda n: n.disks.remount(n.volume, read_only=True), id="read-only"),
        pytest.param(True, lambda n: n.remount_store("ro"), id="read-only through another mount"),
        pytest.param(True, lambda n: n.remount_store("size=48m"), id="grown"),
        pytest.param(True, lambda n: n.disks.bind(n.top / "parent", n.top / "parent"), id="bind over a parent"),
        pytest.param(True, lambda n: n.disks.bind(n.store / "later", n.top / "later"), id="a missing folder appears"),
        pytest.param(True, lambda n: n.disks.unmount(n.top / "dev"), id="a link's target goes"),
    ],
)
def test_which_mount_events_concern_the_volumes(disks, tmp_path, concerns, change):
    node, scanner = Node(disks, tmp_path), Scanner(Clock(), 300, lambda: None)
    scanner.scan(node.classes)
    change(node)
    until(lambda: scanner.mount_events.concern_volumes() == concerns)
    scanner.scan(node.classes)
    assert not scanner.mount_events.needs_confirming
    until(lambda: not scanner.mount_events.concern_volumes())


def scan_while(monkeypatch, scanner, node, before_the_table, after_it):
    def disturbed():
        before_the_table()
        table = mounts.MountTable(Path(mounts.MOUNTINFO).read_bytes())
        after_it()
        return table

    with monkeypatch.context() as patch:
        patch.setattr(mounts, "read", disturbed)
        return scanner.scan(node.classes)


def test_a_change_that_is_undone_during_a_scan_is_still_noticed(disks, tmp_path, monkeypatch):
    node, scanner = Node(disks, tmp_path), Scanner(Clock(), 300, lambda: None)
    scanner.scan(node.classes)

    def remount(read_only):
        return lambda: disks.remount(node.volume, read_only=read_only)

    scan = scan_while(monkeypatch, scanner, node, remount(True), remount(False))
    assert any(entry.fault for entry in scan.entries)
    assert scanner.mount_events.needs_confirming


def test_a_pod_that_starts_during_a_scan_causes_no_other(disks, tmp_path, monkeypatch):
    node, scanner = Node(disks, tmp_path), Scanner(Clock(), 300, lambda: None)

    def confirmed():
        with (node.volume / "growing").open("ab") as file:
            file.write(bytes(8192))
        scan_while(monkeypatch, scanner, node, lambda: disks.tmpfs(tmp_path / "pod"), lambda: None)
        return not scanner.mount_events.needs_confirming

    assert not confirmed()
    until(confirmed)


def test_a_blank_folder_that_is_swapped_in_after_the_scan_does_not_speak_for_the_volume(disks, tmp_path):
    node, scanner = Node(disks, tmp_path), Scanner(Clock(), 300, lambda: None)
    write_canary(node.volume)
    entry = until(lambda: next((entry for entry in scanner.scan(node.classes).entries if entry.volume), None))
    until(lambda: scanner.blank({"before": entry}) == {entry.host_path: False})
    node.swap()
    assert scanner.blank({"after": entry})[entry.host_path] is not True


def test_one_mount_is_described_as_the_table_has_it(disks, tmp_path):
    volume = disks.mount(disks.filesystem(), tmp_path / "a b\\c")
    for name in "in side", "gone":
        disks.bind(volume / name, tmp_path / name)
    (volume / "gone").rmdir()
    disks.remount(tmp_path / "in side", read_only=True)
    table = mounts.MountTable(Path(mounts.MOUNTINFO).read_bytes())
    for path, root, read_only in (
        (volume, "/", False),
        ("in side", "/in side", True),
        ("gone", "/gone//deleted", False),
    ):
        with opened(str(tmp_path / path), os.O_PATH) as descriptor:
            alone, listed = mounts.read().of(descriptor), table.of(descriptor)
        assert (alone.root, alone.point, "ro" in alone.options) == (root, str(tmp_path / path), read_only)
        assert replace(alone, options=listed.options) == listed
        assert alone.options <= listed.options


def test_the_table_is_searched_by_field_and_not_by_text():
    table = mounts.MountTable(
        b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        b"2 1 0:30 /sub /data rw - btrfs /dev/sdb rw\n"
        b"3 2 0:31 / /data/tmp rw - tmpfs 1 rw\n"
        b"44 2 0:32 / /data/run rw - tmpfs 8:1 rw\n"
        b"5 1 8:1 /var /mnt rw - ext4 /dev/sda1 rw\n"
    )
    assert (table.get(4), table.get(5).root) == (None, "/var")
    assert [mount.id for mount in table.children(table.get(1))] == [2, 5]
    assert [mount.id for mount in table.of_device(os.makedev(8, 1))] == [1, 5]
    assert [mount.source for mount in table.of_block_devices()] == ["/dev/sda1", "/dev/sdb"]
