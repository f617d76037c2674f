"""Volumes on multipath, LVM, md, LUKS, partitions and filesystems, when a layer is added, removed or renamed."""

import pytest

from tests.drives import layers
from tests.drives.case import MIB, SECRET, is_zero, thorough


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


@pytest.mark.parametrize("linked_by", ["rule", thorough("operator")])
@pytest.mark.parametrize("turned", ["on", "off"])
def test_a_used_disk_is_held_after_multipath_is_turned(case, turned, linked_by):
    disk = case.plug("scsi")
    if linked_by == "rule":
        case.select_by_rule(types=["disk", "mpath"])
    case.boot()
    device = layers.multipath(case, disk) if turned == "off" else disk.path
    if linked_by == "operator":
        case.link(device)
    pv = used_until_a_reboot(case)
    case.abandon(pv)
    if turned == "on":
        case.second_path(disk)
    case.boot()
    device = layers.multipath(case, disk) if turned == "on" else disk.path
    if linked_by == "operator":
        case.link(device)
    case.start_agent()
    held = case.held_and_never_offered(pv)
    assert pv.claim.name in held.held, "the agent does not know whose data it is"
    case.set_policy(held, "Delete")
    case.offered()
    assert is_zero(disk.medium)


def test_a_bound_disk_stays_healthy_when_multipath_takes_over_its_wwn(case):
    disk = case.plug("scsi")
    case.boot()
    pv = used_until_a_reboot(case, case.link(f"/dev/disk/by-id/wwn-{disk.wwn:#x}"))
    case.second_path(disk)
    case.boot()
    case.link(layers.multipath(case, disk))
    is_still_the_same_volume(case, pv)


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


def test_a_partition_is_the_same_volume_under_multipath(case):
    disk = case.plug("scsi", size=case.size + 4 * MIB)
    case.boot()
    pv = used_until_a_reboot(case, case.link(layers.partition(case, disk.path)))
    case.boot()
    case.run(f"kpartx -a -s -p -part $(realpath {layers.multipath(case, disk)})")
    case.link(layers.appears(case, f"/dev/disk/by-id/dm-uuid-part1-mpath-3{disk.wwn:x}"))
    is_still_the_same_volume(case, pv)


def test_a_partition_with_a_new_number_and_uuid_is_the_same_volume(case):
    disk = case.plug("scsi", size=case.size + 4 * MIB)
    case.boot()
    pv = used_until_a_reboot(case, case.link(layers.partition(case, disk.path)))
    case.boot()
    case.link(layers.partitions(case, disk.path, {2: (2048, case.size // 512)})[0])
    is_still_the_same_volume(case, pv)


def test_a_renamed_logical_volume_is_the_same_volume(case):
    disk = case.plug("scsi", size=case.size + 4 * MIB)
    case.boot()
    pv = used_until_a_reboot(case, case.link(layers.logical_volume(case, disk.path)))
    case.boot()
    layers.lvm(case, f"lvrename {case.word} data renamed", disk.path)
    layers.lvm(case, f"vgchange --activate y {case.word}", disk.path)
    case.link(f"/dev/{case.word}/renamed")
    is_still_the_same_volume(case, pv)


def test_an_array_with_a_new_number_and_a_member_less_is_the_same_volume(case):
    disks = [case.plug("scsi", size=case.size + MIB) for _ in range(2)]
    case.boot()
    pv = used_until_a_reboot(case, case.link(layers.array(case, *(disk.path for disk in disks))))
    case.machine.pull(disks[0])
    case.boot()
    case.run(f"""
        for holder in /sys/block/{case.machine.kernel_name(disks[1])}/holders/md*; do
            if [ -e $holder ]; then mdadm --stop /dev/${{holder##*/}}; fi
        done
        mdadm --assemble --run /dev/md7 {disks[1].path}
    """)
    case.link("/dev/md7")
    is_still_the_same_volume(case, pv)


def test_a_luks_volume_that_is_opened_under_another_name_is_the_same_volume(case):
    """The mapping's name is a part of its dm/uuid."""
    disk = case.plug("scsi", size=case.size + 2 * MIB)
    case.boot()
    device = layers.encrypted(case, disk.path)
    case.run(f"dd if=/dev/zero of={device} bs=1M count={case.size // MIB} conv=fsync status=none")
    pv = used_until_a_reboot(case, case.link(device))
    case.boot()
    case.link(layers.unlocked(case, disk.path, f"{case.word}-renamed"))
    is_still_the_same_volume(case, pv)


def test_a_used_mapping_with_no_uuid_is_held_under_another_name(case):
    disk = case.plug("scsi")

    def mapped(name):
        case.run(f"dmsetup create {name} --table '0 {case.size // 512} linear {disk.path} 0'")
        return case.link(f"/dev/mapper/{name}")

    case.boot()
    pv = used_until_a_reboot(case, mapped(case.word))
    case.abandon(pv)
    case.boot()
    mapped(f"{case.word}-renamed")
    case.start_agent()
    case.held_and_never_offered(pv)


@pytest.mark.parametrize("kind", ["ext4", thorough("xfs"), thorough("btrfs")])
def test_a_filesystem_on_a_drive_with_all_new_marks_is_the_same_volume(case, kind):
    drive = case.plug("virtio", size=case.size + 300 * MIB)
    case.boot()
    pv = used_until_a_reboot(case, case.mount(drive.path, kind))
    case.machine.pull(drive)
    case.plug("scsi", medium=drive.medium)
    case.boot()
    is_still_the_same_volume(case, pv)


def test_a_used_filesystem_with_a_new_uuid_is_held(case):
    disk = case.plug("scsi")
    case.boot()
    pv = used_until_a_reboot(case, case.mount(disk.path))
    case.abandon(pv)
    case.boot()
    case.run(f"""
        umount {pv.path}
        e2fsck -fp {disk.path}
        tune2fs -U random {disk.path}
        mount {disk.path} {pv.path}
    """)
    case.start_agent()
    case.held_and_never_offered(pv)


def test_a_used_folder_that_is_renamed_and_bound_again_is_held(case):
    disk = case.plug("scsi")
    case.boot()
    pool, path = case.mount(disk.path, point=f"/srv/{case.word}"), f"{case.folder}/a"
    case.run(f"mkdir {pool}/before {path}; mount --bind {pool}/before {path}")
    pv = used_until_a_reboot(case, path)
    case.abandon(pv)
    case.boot()
    case.run(f"mv {pool}/before {pool}/after; mount --bind {pool}/after {path}")
    case.start_agent()
    case.held_and_never_offered(pv)
