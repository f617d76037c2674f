"""deviceSelector: on loop devices under the real agent, and on simulated sysfs trees for other drive."""

import errno
import os
import random
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest

from agent.check import check
from agent.config.model import ClassSettings, Config
from agent.discovery import make_links
from agent.drives import inspection
from agent.drives.selector import Selector, Taken
from agent.host import contents
from agent.host.devices import DriveReader
from agent.host.sysfs import Sysfs, attribute
from agent.host.wakeups import Wakeups
from agent.ledger.history import History
from agent.model.marks import KnownVolumes, as_mark
from agent.volumes.record import Record, Used
from common.contract import names
from common.runtime.clock import Clock
from lab.wait import until
from tests.agent.rig import MIB, has_canary, is_empty, write_behind
from tests.agent.simulated_node import NVME, SATA, VIRTIO, VIRTUAL, SimulatedNode
from tests.agent.sleepless_clock import SleeplessClock

EC2 = {"device/model": "Amazon EC2 NVMe Instance Storage   ", "device/serial": "AWS1 "}
DATA, BIOS_BOOT = "0fc63daf-8483-4772-8e79-3d69d8477de4", "21686148-6449-6e6f-744e-656564454649"


class Bench(SimulatedNode):
    """Selects and links as the agent does, remembering the links between calls."""

    def __init__(self, folder, disks):
        super().__init__(folder, disks)
        self.folder = folder / "class"
        self.folder.mkdir()
        self.clock = SleeplessClock()
        self.links, self.used, self.taken, self.details = {}, set(), {}, {}
        self.selector = Selector(self.clock, lambda: None, sysfs=self.sysfs, proc=str(self.proc))

    def sysfs(self):
        return Sysfs(str(self.sys), str(self.dev))

    def select(self, hung=(), unknown_data="Hold", **rule):
        rule = {"types": ["disk", "part", "mpath"], "settleTime": "0s"} | rule
        settings = ClassSettings.model_validate(
            {"hostDir": str(self.folder), "deviceSelector": rule, "unknownData": unknown_data}
        )

        known = KnownVolumes({identity: (as_mark(identity),) for identity in (*self.used, *self.links.values())})

        def answered():
            selection = self.selector.select({"c": settings}, Taken(self.links, self.used, (), known, **self.taken))
            slow = {os.path.basename(verdict.device) for verdict in selection.verdicts if "slow" in verdict.detail}
            return slow == set(hung) and selection

        selection = until(answered)
        self.links = {path: link.identity for path, link in selection.links.items()}
        self.details = {os.path.basename(verdict.device): verdict.detail for verdict in selection.verdicts}
        assert make_links(selection.links)[1] == []
        return {os.path.basename(verdict.device): verdict.code for verdict in selection.verdicts}

    def linked(self):
        return {link.name: link.resolve().name for link in self.folder.iterdir()}


@pytest.fixture
def node(tmp_path, disks):
    return Bench(tmp_path, disks)


def test_identities_and_descriptions(node):
    node.add("nvme0n1", NVME, EC2 | {"wwid": "eui.0025385b", "nsid": 1})
    node.add("nvme0n2", NVME, EC2 | {"nsid": 2})
    sata = {"device/model": "WDC WD40", "device/vendor": "ATA ", "queue/rotational": 1}
    node.add("sda", SATA, sata | {"device/wwid": "naa.50014ee2", "device/vpd_pg80": b"\0\x80\0\x08  WD-123"})
    node.add("sda1", f"{SATA}/sda", {"partition": 1, "start": 2048, "uevent": "PARTN=1\nPARTUUID=AB-01"})
    node.add("sda2", f"{SATA}/sda", {"partition": 2, "start": 4096})
    node.add("vda", VIRTIO, {"serial": "vol-1"})
    node.add("vdb", VIRTIO.replace("05", "03"))
    node.add("vdb1", f"{VIRTIO.replace('05', '03')}/vdb", {"partition": 1, "start": 2048, "uevent": "PARTUUID=AB-02"})
    node.add("md0", VIRTUAL, {"md/uuid": "1-2"}, slaves=["sda2", "vda"])
    node.add("dm-0", VIRTUAL, {"dm/uuid": "LVM-abc", "dm/name": "vg-lv"}, slaves=["md0"])
    sysfs = node.sysfs()
    devices = {name: sysfs.by_name(name) for name in sysfs.names()}

    assert {name: (device.type, device.identity) for name, device in devices.items()} == {
        "nvme0n1": ("disk", "wwid:eui.0025385b"),
        "nvme0n2": ("disk", "serial:Amazon%20EC2%20NVMe%20Instance%20Storage:AWS1:2"),
        "sda": ("disk", "wwid:naa.50014ee2"),
        "sda1": ("part", "wwid:naa.50014ee2:start:2048"),
        "sda2": ("part", "wwid:naa.50014ee2:start:4096"),
        "vda": ("disk", "serial::vol-1"),
        "vdb": ("disk", "weak:pci0000:00/0000:00:03.0"),
        "vdb1": ("part", "part:ab-02"),
        "md0": ("md", "md:1-2"),
        "dm-0": ("dm", "dm:LVM-abc"),
    }
    assert devices["dm-0"].below == {devices[name].number for name in ("md0", "sda2", "sda", "vda")}
    drive = devices["sda1"].drive
    assert (drive.kind, drive.model, drive.serial, drive.rotational) == ("scsi", "WDC WD40", "WD-123", True)


@pytest.mark.parametrize(
    ("rule", "selected"),
    [
        ({"models": ["ec2 nvme"]}, {"nvme0n1"}),
        ({"vendors": ["ata", "x"]}, {"sda"}),
        ({"rotational": "true"}, {"sda"}),
        ({"rotational": "false"}, {"nvme0n1", "vda"}),
        ({"minSize": "8Mi"}, {"nvme0n1"}),
        ({"maxSize": "4Mi"}, {"sda", "vda"}),
        ({"paths": ["{dev}/disk/by-id/ata-*"]}, {"sda"}),
        ({"excludePaths": ["{dev}/disk/by-id/ata-*", "{dev}/vd?"]}, {"nvme0n1"}),
        ({"types": ["part"]}, set()),
        ({"maxCount": "2"}, {"sda", "vda"}),
    ],
)
def test_each_part_of_a_rule(node, rule, selected):
    node.add("nvme0n1", NVME, EC2, size=8 * MIB)
    node.add("sda", SATA, {"device/vendor": "ATA", "queue/rotational": 1}, by_id=["ata-WDC"])
    node.add("vda", VIRTIO)
    rule = {key: [v.format(dev=node.dev) for v in value] if "aths" in key else value for key, value in rule.items()}
    node.select(**rule)
    node.select(**rule)
    assert set(node.linked().values()) == selected


def test_each_refusal_has_its_name(node):
    def add(name, attributes=None, place=SATA, **options):
        return node.add(name, place, {"device/wwid": name} | (attributes or {}), **options)

    add("sda", {"ro": 1})
    add("sdb", {"removable": 1})
    add("sdc", place="pci0000:00/0000:00:14.0/usb2/2-1/host1/block")
    add("nvme0c0n1", {"hidden": 1}, NVME)
    add("sdd", {"device/state": "offline"})
    add("sde")
    node.write_gpt("sde", (BIOS_BOOT, ""), (DATA, "Boot"), (DATA, "data"))
    for number in (1, 2, 3):
        add(f"sde{number}", {"partition": number, "start": number}, f"{SATA}/sde")
    add("mmcblk0boot0")
    add("sdf")
    (node.proc / "77/ns").mkdir(parents=True)
    (node.proc / "77/ns/mnt").symlink_to("mnt:[1]")
    (node.proc / "77/mountinfo").write_text(f"5 1 {node.numbers('sdf')} / /data rw - xfs /dev/sdf rw\n")
    (node.proc / "swaps").write_text(f"Filename Type\n/{add('sdg').name} partition 1 0 -2\n")
    add("sdh", {"device/wwid": "naa.1"})
    add("sdi", {"device/wwid": "naa.1"})
    node.add("dm-0", VIRTUAL, {"dm/uuid": "mpath-1", "dm/suspended": 1}, slaves=["sdh", "sdi"])
    with add("sdj").open("r+b") as device:
        device.write(b"LABELONE")
    exclusive = os.open(add("sdk"), os.O_RDONLY | os.O_EXCL)
    add("sdl").unlink()
    add("sdm")
    node.used = {"wwid:sdm"}

    verdicts = node.select()
    os.close(exclusive)
    assert verdicts == {
        "sda": "read-only",
        "sdb": "removable",
        "sdc": "removable",
        "nvme0c0n1": "hidden",
        "sdd": "suspended",
        "dm-0": "suspended",
        "sde": "partitioned",
        "sde1": "boot-partition",
        "sde2": "boot-partition",
        "sde3": "selected",
        "mmcblk0boot0": "boot-partition",
        "sdf": "mounted",
        "sdg": "swap",
        "sdh": "held",
        "sdi": "held",
        "sdj": "not-blank",
        "sdk": "busy",
        "sdl": "error",
        "sdm": "already-a-volume",
    }
    assert node.linked() == {"sde3": "sde3"}


def sata(model, removable_medium=False):
    """Its attributes in sysfs, on a port that the firmware marks as external."""
    words = [0x80 * removable_medium, *[0] * 26, *struct.unpack(">20H", model.ljust(40).encode())]
    page = (bytes(60) + struct.pack("<47H", *words)).ljust(572, b"\0")
    return {"device/vendor": "ATA     ", "device/model": model[:16], "device/vpd_pg89": page, "removable": 1}


@pytest.mark.parametrize("rule", [{"vendors": ["Samsung"]}, {"models": ["Samsung SSD 870 EVO"]}])
def test_a_sata_drive_matches_by_what_lsblk_shows_and_keeps_its_marks(node, rule):
    node.add("sda", SATA, sata("Samsung SSD 870 EVO 1TB") | {"device/vpd_pg80": b"\0\x80\0\x02S1"})
    node.add("sdb", SATA, sata("WDC WD40EFRX-68N32N0") | {"device/wwid": "naa.2"})
    assert node.select(**rule) == {"sda": "selected", "sdb": "no-match"}
    assert list(node.links.values()) == ["serial:Samsung%20SSD%20870:S1"]


def test_on_an_external_sata_port_only_a_removable_medium_is_refused(node):
    node.add("sda", SATA, sata("A disk") | {"device/wwid": "naa.1"})
    node.add("sdb", SATA, sata("A card reader", removable_medium=True) | {"device/wwid": "naa.2"})
    node.add("sdc", "pci0000:00/0000:00:14.0/usb2/2-1/host1/block", sata("A disk") | {"device/wwid": "naa.3"})
    assert node.select() == {"sda": "selected", "sdb": "removable", "sdc": "removable"}


@pytest.mark.parametrize("filling", [b"\xff" * 4 * MIB, random.Random(0).randbytes(4 * MIB)], ids=["ones", "noise"])
def test_a_drive_that_is_not_zero_is_taken_only_under_wipe_and_with_no_signature(node, filling):
    for name in ("vda", "vdb"):
        node.add(name, VIRTIO, {"serial": name}).write_bytes(filling)
    subprocess.run(["mkswap", "-q", node.dev / "vdb"], check=True)
    for setting in ("Hold", "Publish"):
        assert node.select(unknown_data=setting) == {"vda": "not-blank", "vdb": "not-blank"}
        assert "unknownData: Wipe" in node.details["vda"]
        assert "signature" in node.details["vdb"] and f"blkdiscard -z {node.dev}/vdb" in node.details["vdb"]
    same_size, on_it = Record(state=Used(), size=4 * MIB), Record(state=Used(), lies_on=(("serial::vda",),))
    for node.taken in ({"lost_ledger": "ledger.unreadable-1"}, {"missing": [same_size]}, {"missing": [on_it]}):
        assert node.select(unknown_data="Wipe") == {"vda": "not-blank", "vdb": "not-blank"}
    node.taken = {"missing": [Record(state=Used(), size=8 * MIB)]}
    assert node.select(unknown_data="Wipe") == {"vda": "selected", "vdb": "not-blank"}


def test_of_the_missing_volumes_only_slices_cannot_be_on_a_drive_with_no_signature():
    crypt, slice_ = Record(state=Used(), lies_on=(("serial::vda",),)), Record(state=Used())
    history = History(volumes={"dm:CRYPT-PLAIN-data": crypt, "dm:LVM-slice": slice_})
    assert Taken.of(history, (), (), Config(), "").missing == [crypt]


def test_a_drive_of_noise_settles_although_another_class_refuses_it(node):
    node.add("vda", VIRTIO).write_bytes(b"\xff" * 4 * MIB)
    for node.clock.time, verdict in ((0, "settling"), (60, "selected")):
        assert node.select(settleTime="60s") == {"vda": "not-blank"}
        assert node.select(settleTime="60s", unknown_data="Wipe") == {"vda": verdict}


def test_a_refused_drive_that_is_blanked_with_no_write_counted_is_looked_at_again(node):
    write_behind(device := node.add("nvme0n1", NVME, EC2), 0, b"data")
    assert node.select() == {"nvme0n1": "not-blank"}
    write_behind(device, 0, bytes(4))
    node.clock.time = 10
    assert node.select() == {"nvme0n1": "selected"}


def test_a_write_that_is_not_counted_begins_the_settle_time_again(node):
    device = node.add("nvme0n1", NVME, EC2)
    assert node.select(settleTime="60s") == {"nvme0n1": "settling"}
    node.clock.time = 59
    assert node.select(settleTime="60s") == {"nvme0n1": "settling"}
    write_behind(device, 2 * MIB, b"\1" * (MIB // 2))
    for node.clock.time, verdict in ((60, "settling"), (119, "settling"), (120, "selected")):
        assert node.select(settleTime="60s") == {"nvme0n1": verdict}


def test_a_multipath_disk_is_taken_once(node):
    subsystem = "virtual/nvme-subsystem/nvme-subsys0"
    node.add("nvme0n1", subsystem, {"wwid": "eui.1"}, by_id=["nvme-Model_1", "nvme-eui.1"])
    node.add("nvme0c0n1", NVME, {"wwid": "eui.1", "hidden": 1, "dev": ""})
    for leg in ("sda", "sdb"):
        node.add(leg, SATA, {"device/wwid": "naa.1"})
    node.add("dm-0", VIRTUAL, {"dm/uuid": "mpath-1"}, slaves=["sda", "sdb"], by_id=["dm-name-a", "wwn-0x1"])
    for leg in ("sdc", "sdd"):  # nothing has put these two together, and udev gives their names to one
        node.add(leg, SATA, {"device/wwid": "naa.2"}, by_id=["scsi-0_2", "wwn-0x2"] if leg == "sdc" else [])
    node.select()
    node.select()
    assert node.linked() == {"nvme-eui.1": "nvme0n1", "wwn-0x1": "dm-0", "wwn-0x2": "sdc"}


def test_a_link_follows_its_disk_to_a_new_kernel_name(node):
    node.add("vda", VIRTIO, {"serial": "one"})
    node.select()
    node.used = {"serial::one"}
    node.remove("vda")
    node.select()
    assert node.linked() == {}

    node.add("vda", VIRTIO.replace("05", "03"), {"serial": "two"})
    with node.add("vdb", VIRTIO, {"serial": "one"}).open("r+b") as device:
        device.write(b"a tenant's filesystem")
    node.select()
    linked = node.linked()
    assert linked.pop("vda") == "vdb"
    assert list(linked.values()) == ["vda"]


def test_a_link_never_goes_by_a_name_that_a_tenant_wrote(node):
    node.add("vda", VIRTIO, {"serial": "one"}, by_id=["virtio-one"])
    node.select()
    (node.dev / "disk/by-id/lvm-pv-uuid-abc").symlink_to("../../vda")
    node.select()
    assert (node.folder / "virtio-one").readlink().name == "virtio-one"


def test_a_disk_whose_link_was_never_made_is_checked_again(node):
    with node.add("vda", VIRTIO, {"serial": "one"}).open("r+b") as device:
        device.write(b"formatted since it was selected")
    node.links = {str(node.folder / "vda"): "serial::one"}
    assert (node.select(), node.linked()) == ({"vda": "not-blank"}, {})


def test_a_disk_that_hangs_in_sysfs_holds_up_no_other(node):
    """Reading a virtio disk's serial sends the disk a request."""
    node.add("vda", VIRTIO, {"serial": "one"})
    node.add("vdb", VIRTIO.replace("05", "03"), {"serial": "two"})
    node.select()
    node.used = {"serial::one", "serial::two"}
    (serial := node.sys / "class/block/vda/serial").unlink()
    os.mkfifo(serial)
    node.remove("vdb")
    node.add("vdb", VIRTIO.replace("05", "04"), {"serial": "a stranger", "ro": 1})
    node.add("vdc", VIRTIO.replace("05", "06"))
    verdicts = []
    threading.Thread(target=lambda: verdicts.append(node.select(hung=["vda"])), daemon=True).start()
    assert until(lambda: verdicts) == [{"vda": "error", "vdb": "read-only", "vdc": "selected"}]
    assert node.linked() == {"vda": "vda", "vdc": "vdc"}
    os.close(os.open(serial, os.O_WRONLY))


def test_a_folder_that_hangs_does_not_hold_up_the_watches(disks, tmp_path):
    disks.unanswered_mount(tmp_path / "hung")
    wakeups = Wakeups(tmp_path, lambda: None, lambda: None)
    watching = threading.Thread(target=wakeups.watch, args=([f"{tmp_path}/hung/disks"],), daemon=True)
    watching.start()
    until(lambda: not watching.is_alive())


def test_a_spare_disk_is_not_read_at_every_scan(node):
    node.add("vda", VIRTIO)
    node.add("vdb", VIRTIO.replace("05", "03")).unlink()  # so a read would be an error
    assert node.select(maxCount="1") == {"vda": "selected", "vdb": "max-count"}


def test_a_xen_disk_is_selected(node):
    node.add("xvdb", "vbd-51728/block", {"device/state": "Connected"})
    assert node.select() == {"xvdb": "selected"}


def test_a_hypervisor_that_tells_no_serial(tmp_path, monkeypatch):
    def unsupported(descriptor, size):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    (tmp_path / "serial").touch()
    monkeypatch.setattr(os, "read", unsupported)
    assert attribute(str(tmp_path), "serial") == ""


def test_udev_removes_a_folder_of_names_during_a_scan(node, monkeypatch):
    node.add("vda", VIRTIO, by_id=["virtio-one"])
    listdir = os.listdir

    def too_late(folder):
        (node.dev / "disk").rename(node.dev / "gone")
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", too_late)
    assert node.sysfs().aliases("by-id") == {}


def test_a_loop_device_on_a_partition_keeps_the_whole_disk_in_use(node):
    node.add("sda", SATA)
    partition = node.add("sda1", f"{SATA}/sda", {"partition": 1, "start": 2048})
    loop = node.disks.attach(partition)
    (node.sys / "block" / loop.name / "loop").mkdir(parents=True)
    (node.sys / "block" / loop.name / "loop/backing_file").write_text("/somewhere")
    (node.dev / loop.name).symlink_to(loop)
    sysfs = node.sysfs()
    assert sysfs.loops_on(sysfs.by_name("sda")) == sysfs.loops_on(sysfs.by_name("sda1")) == [loop.name]


def test_a_disk_has_to_be_left_alone_for_the_settle_time(node):
    node.add("vda", VIRTIO)
    assert node.select(settleTime="60s") == {"vda": "settling"}
    node.clock.time = 50
    (node.sys / "class/block/vda/stat").write_text("0 0 0 0 1 0 8 " + "0 " * 10)
    assert node.select(settleTime="60s") == {"vda": "settling"}
    node.clock.time = 109
    assert node.select(settleTime="60s") == {"vda": "settling"}
    node.clock.time = 110
    assert node.select(settleTime="60s") == {"vda": "selected"}


def test_an_operator_retires_a_disk_by_excluding_it_and_removing_its_link(node):
    device = node.add("vda", VIRTIO)
    node.select()
    (node.folder / "vda").unlink()
    assert node.select() == node.select(excludePaths=[str(device)]) == {"vda": "selected"}
    (node.folder / "vda").unlink()
    assert node.select(excludePaths=[str(device)]) == {"vda": "no-match"}
    assert node.linked() == {}


def test_the_check_waits_for_drives_that_are_slow_to_read(rig, monkeypatch, capsys):
    """No other test's loop devices have this size."""

    def slowly(*arguments):
        time.sleep(0.4)
        return is_blank(*arguments)

    size, is_blank = 19 * MIB, contents.device_is_blank
    for module in (contents, inspection):
        monkeypatch.setattr(module, "device_is_blank", slowly)
    rig.configure(unknownData="Publish", deviceSelector={"types": ["loop"], "minSize": size, "maxSize": size})
    devices = [rig.disks.device(size), rig.disks.device(size)]
    rig.link("by-hand")
    assert check(rig.host.config_dir, rig.host.state_dir, "", Clock()) == 0
    told = capsys.readouterr().out
    assert all(f"{device}: selected" in told for device in devices) and "publish  by-hand" in told


def test_the_agent_takes_a_hot_plugged_disk_through_a_whole_cycle(rig, tmp_path):
    """Only this test's own loop devices have nodes in its /dev, and no other test's have this size."""
    size = 13 * MIB
    rule = {"types": ["loop"], "minSize": size, "maxSize": size, "settleTime": "300ms"}
    rig.configure(volumeMode="Block", deviceSelector=rule)
    formatted, mounted = rig.disks.filesystem(size), rig.disks.filesystem(size)
    rig.disks.mount(mounted, tmp_path / "mounted")
    by_hand = rig.link("by-hand", rig.disks.device(size))
    rig.start()
    device = rig.disks.device(size)
    path = rig.folder / device.name
    used = rig.use(path)
    assert (used.labels[names.KIND], names.ROTATIONAL in used.labels) == ("loop", True)
    assert (path.readlink().parent, path.resolve()) == (Path("/dev/local-volume-provisioner"), device)
    for verdict in ("selected", "not-blank", "mounted", "already-a-volume"):
        until(lambda verdict=verdict: rig.metric("devices", verdict=verdict) == 1, verdict)

    for lost in (path.readlink(), path):  # the first goes at a reboot, and the second at a reinstall
        rig.agent.kill()
        lost.unlink()
        assert not path.exists()
        rig.start()
        assert has_canary(path)
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(device)
    assert not is_empty(formatted)
    assert sorted(rig.folder.iterdir()) == [by_hand, path]


@pytest.mark.parametrize("described", [False, True])
def test_a_partition_that_goes_while_it_is_read_is_left_out(node, described):
    node.add("sda", SATA, {"device/wwid": "naa.50014ee2"})
    node.add("sda1", f"{SATA}/sda", {"partition": 1, "start": 2048})
    sysfs = node.sysfs()
    if described:
        sysfs.by_name("sda1")
    (node.sys / "class/block/sda1/start").unlink()
    (drive,) = DriveReader(Clock(), lambda: None, lambda: sysfs).read().drives
    assert (drive.node, drive.partitions) == (str(node.dev / "sda"), frozenset())
