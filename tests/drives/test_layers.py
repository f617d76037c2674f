"""Volumes on multipath, LVM, md, LUKS, partitions and filesystems, when a layer is added, removed or renamed."""

import pytest

from tests.drives import layers
from tests.drives.case import MIB, SECRET


def used_until_a_reboot(case, path=""):
    case.start_agent()
    pv = case.use(path)
    case.power_off()
    return pv


def is_still_the_same_volume(case, pv):
    case.start_agent()
    assert case.read(pv.path) == SECRET
    assert not case.now(pv).health
    assert not case.offers_since(pv)
    case.recycled(pv)


def test_two_paths_to_one_disk_are_never_two_volumes(case):
    disk = case.plug("scsi")
    paths = [disk.path, case.second_path(disk).path]
    case.boot()
    for name, path in zip("ab", paths, strict=True):
        case.link(path, name)
    case.start_agent()
    case.offered()
    assert len({pv.name for pv in case.history()}) == 1


def test_a_multipath_device_that_loses_a_path_is_the_same_volume(case):
    disk = case.plug("scsi")
    second = case.second_path(disk)
    case.boot()
    pv = used_until_a_reboot(case, case.link(layers.multipath(case, disk)))
    case.machine.pull(disk)
    case.boot()
    layers.multipath(case, second)
    is_still_the_same_volume(case, pv)


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_a_filesystem_on_a_drive_with_all_new_marks_is_the_same_volume(case, kind):
    drive = case.plug("virtio", size=case.size + 300 * MIB)
    case.boot()
    pv = used_until_a_reboot(case, case.mount(drive.path, kind))
    case.machine.pull(drive)
    case.plug("scsi", medium=drive.medium)
    case.boot()
    is_still_the_same_volume(case, pv)
