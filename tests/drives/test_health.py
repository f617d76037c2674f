"""Filesystems that abort or shut down, and drives that fail or are pulled."""

import pytest

from common.contract.replacement import is_dead
from lab.commands import CommandFailed
from tests.drives.case import MIB, SECRET, thorough

UNHEALTHY = ("Failing", "ReadOnly", "Missing")
FILESYSTEMS = ["ext4", "xfs", "btrfs"]


def bound_and_free_folders(case, filesystem, kind="scsi"):
    """The drive, the mount of its filesystem, and the PVs of two folders in that."""
    drive = case.plug(kind, size=case.size + (0 if filesystem == "ext4" else 300 * MIB))
    case.boot()
    pool = case.mount(drive.path, filesystem, f"/srv/{case.word}")
    case.run(f"for name in a b; do mkdir {pool}/$name; mount -m --bind {pool}/$name {case.folder}/$name; done")
    case.start_agent()
    bound, free = case.use(f"{case.folder}/a"), case.offered(f"{case.folder}/b")
    case.run(f"sync -f {pool}")
    return drive, pool, bound, free


def is_reported(case, bound, free):
    """It settles first, so that a fault which was seen only for a moment does not count."""
    case.settle()
    case.health(bound, *UNHEALTHY)
    case.wait(lambda: not case.now(free), "the free PV to be withdrawn")
    case.wait(lambda: case.cluster.events(bound.claim.uid, "VolumeUnhealthy"), "an Event on the claim")
    case.settle()
    assert [(pv.uid, pv.health.code in UNHEALTHY) for pv in case.volumes()] == [(bound.uid, True)]


def refuses_writes(case, pool):
    with pytest.raises(CommandFailed):
        case.write(pool)


@pytest.mark.parametrize("filesystem", FILESYSTEMS)
def test_a_sound_filesystem_is_healthy_and_its_checks_leave_nothing(case, filesystem):
    _, _, bound, free = bound_and_free_folders(case, filesystem)
    case.settle()
    assert not any(pv.health for pv in case.history())
    assert case.now(free)
    assert case.run(f"ls -A {bound.path}; ls -A {free.path}").split() == ["secret"]


@pytest.mark.parametrize("filesystem", FILESYSTEMS)
def test_a_filesystem_that_aborted_is_unhealthy_though_its_drive_works_again(case, filesystem):
    drive, pool, bound, free = bound_and_free_folders(case, filesystem)
    drive.medium.failing = True
    refuses_writes(case, pool)
    drive.medium.failing = False
    refuses_writes(case, pool)
    is_reported(case, bound, free)
    assert not is_dead(case.now(bound))


@pytest.mark.parametrize("filesystem", ["ext4", "xfs"])  # The guest's btrfs has no such call.
def test_a_filesystem_that_was_shut_down_is_unhealthy(case, filesystem):
    _, pool, bound, free = bound_and_free_folders(case, filesystem)
    case.run(f"xfs_io -x -c shutdown {pool}")
    refuses_writes(case, pool)
    is_reported(case, bound, free)


@pytest.mark.parametrize(
    ("filesystem", "kind"), [("ext4", "nvme"), ("ext4", "virtio"), *((name, "scsi") for name in FILESYSTEMS)]
)
def test_an_idle_mount_whose_drive_was_pulled_is_unhealthy(case, filesystem, kind):
    drive, _, bound, free = bound_and_free_folders(case, filesystem, kind)
    case.machine.pull(drive)
    is_reported(case, bound, free)
    assert is_dead(case.now(bound))


@pytest.mark.parametrize("fault", ["failing", "pulled"])
@pytest.mark.parametrize("kind", ["nvme", thorough("scsi"), thorough("virtio")])
def test_a_device_is_unhealthy_while_its_drive_is_out_of_order_and_then_recovers(case, kind, fault):
    drives = [case.plug(kind), case.plug(kind)]
    case.boot()
    paths = [case.link(drive.path, name) for drive, name in zip(drives, "ab", strict=True)]
    case.start_agent()
    bound, free = case.use(paths[0]), case.offered(paths[1])
    case.settle()
    for drive in drives:
        drive.medium.failing = True
        if fault == "pulled":
            case.machine.pull(drive)
    case.health(bound, "Missing" if fault == "pulled" else "Failing")
    case.wait(lambda: is_dead(case.now(bound)), "the volume to count as dead")
    case.wait(lambda: not case.now(free), "the free PV to be withdrawn")
    for drive in drives:
        drive.medium.failing = False
        if fault == "pulled":
            case.machine.plug(drive)
    case.health(bound, "")
    case.offered(free.path)
    assert case.read(bound.path) == SECRET
