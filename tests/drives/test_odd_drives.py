"""Pools on drives that are unlike the usual ones, or that change or misbehave.

Each test takes the first so many of these steps: `boot`, `start`, `power_off`, `boot` and `start` again.
With PREPARE_SLICES=256, one test cuts a drive into that many, which takes much longer.
"""

import errno
import os
import random
import threading

import pytest

from common.contract import names
from lab.guest.medium import Medium
from tests.drives import layers
from tests.drives.case import MIB, SECRET, is_zero, on_offer, thorough
from tests.drives.prepared import OTHER, drives, key_file, level, path, recycled, start

LUKS_HEADER = range(MIB, 2 * MIB)  # of a drive's first slice
SLICES = int(os.environ.get("PREPARE_SLICES", 5))


def noise(size):
    medium = Medium(size)
    medium.write(0, random.Random(size).randbytes(size))
    medium.flush()
    return medium


def at_the_luks_header(drive, fault):
    drive.medium.before_read = lambda read: read.start in LUKS_HEADER and fault()


def started_and_used(case):
    case.boot()
    start(case)
    return case.use(path(case))


def is_back(case, used):
    start(case)
    case.wait(lambda: case.read(used.path) == SECRET, "the volume to be back")
    case.health(used, "")


def test_drives_that_read_as_noise_are_prepared_when_new_and_again_after_a_stop(case):
    members = drives(case, 2, stripe=True, minDrives=2)
    case.settings["unknownData"] = "Wipe"
    for drive in members:
        drive.medium = noise(case.size)
    used = started_and_used(case)
    assert case.read(used.path) == SECRET
    case.power_off()
    for drive in members:
        drive.medium = noise(case.size)
    case.boot()
    start(case)
    case.health(used, "Replaced")
    assert case.read(used.path) == ""


def test_a_refused_drive_is_taken_once_nvme_format_has_blanked_it(case):
    drive = case.plug("nvme", medium=noise(case.size))
    case.select_by_rule()
    case.boot()
    start(case)
    verdict = {"class": case.name, "verdict": "not-blank"}
    case.wait(lambda: case.node.agent.metric("local_volume_provisioner_devices", **verdict), "the refusal")
    case.run(f"nvme format --force --ses=1 $(realpath {drive.path})")
    assert names.WIPED not in case.offered().annotations
    assert is_zero(drive.medium)


@pytest.mark.parametrize(
    ("sector_sizes", "expected"),
    [([(512, 4096)], 512), thorough([(512, 512), (4096, 4096)], 4096)],
    ids=["512e", "mixed"],
)
def test_an_encrypted_volume_has_the_largest_logical_sector_of_its_drives(case, sector_sizes, expected):
    members = drives(case, len(sector_sizes), stripe=True, minDrives=len(sector_sizes), encrypt=True)
    for drive, sizes in zip(members, sector_sizes, strict=True):
        drive.sector_sizes = sizes
    used = started_and_used(case)
    assert int(case.run(f"busybox blockdev --getss {used.path}")) == expected
    case.power_off()
    case.boot()
    is_back(case, used)
    assert int(case.run(f"busybox blockdev --getss {recycled(case, used).path}")) == expected


@pytest.mark.thorough
def test_a_member_that_grows_serves_on_and_is_used_whole_when_it_is_next_built_on(case):
    (drive,) = drives(case, 1, slices=1)
    case.settings["deviceSelector"]["paths"] = [drive.path]
    del case.settings["deviceSelector"]["maxSize"]
    used = started_and_used(case)
    case.power_off()
    drive.medium.size += 100 * MIB
    case.boot()
    is_back(case, used)
    case.settings["prepare"] = {"slices": 2}
    case.node.agent.configure(case.node.classes)
    case.release(used)
    assert case.offered(path(case, 1)).capacity == (used.capacity // MIB + 100) // 2 * MIB


@pytest.mark.thorough
def test_a_member_that_multipath_takes_over_serves_on(case):
    (drive,) = drives(case, 1, slices=1)
    used = started_and_used(case)
    case.power_off()
    case.second_path(drive)
    case.boot()
    layers.multipath(case, drive)
    is_back(case, used)
    assert level(case.recycled(used)) == "zeroed"


@pytest.mark.thorough
def test_a_tenants_own_luks_that_is_left_open_is_named_and_not_wiped_under(case):
    drives(case, 1, encrypt=True)
    used = started_and_used(case)
    case.write(inner := layers.encrypted(case, used.path), OTHER)
    case.release(used)
    waiting = case.find(lambda pv: "dmsetup remove" in pv.status.message, "the PV to name the mapping")
    assert case.read(inner) == OTHER
    case.run(waiting.status.message.partition("run this on the node: ")[2])
    assert level(case.offered(used.path)) == "key-destroyed"


def test_a_tenants_array_does_not_reach_the_end_of_its_drive(case):
    (drive,) = drives(case, 1, slices=1)
    used = started_and_used(case)
    layers.array_with_its_signature_at_the_end(case, used.path)
    case.power_off()
    assert not drive.medium.read(case.size - 2 * MIB, 2 * MIB).strip(b"\0")
    case.boot()
    is_back(case, used)


@pytest.mark.thorough
def test_a_drive_that_hangs_while_it_is_activated_holds_up_no_other(case):
    hung, answers = threading.Event(), threading.Event()
    members = drives(case, 2, encrypt=True)
    used = [started_and_used(case), case.use(path(case, group=1))]
    case.power_off()
    case.boot()
    case.run(f"echo 3600 >/sys/block/{case.machine.kernel_name(members[0])}/device/timeout")
    at_the_luks_header(members[0], lambda: (hung.set(), answers.wait()))
    try:
        start(case)
        case.wait(hung.is_set, "the drive to hang")
        case.wait(lambda: sorted(case.read(pv.path) for pv in used) == ["", SECRET], "the other drive's volume")
    finally:
        answers.set()
    case.wait(lambda: [case.read(pv.path) for pv in used] == [SECRET] * 2, "both volumes")
    assert not any(pv.held or pv.health.code == "Replaced" for pv in case.history())


def test_a_header_that_cannot_be_read_is_not_taken_for_a_wrong_key(case):
    def fail():
        raise OSError(errno.EIO, "a bad sector")

    (drive,) = drives(case, 1, encrypt=True)
    used = started_and_used(case)
    at_the_luks_header(drive, fail)
    case.run(f"touch {key_file(case, used)}")  # the agent then checks that key again
    assert "LUKS header cannot be read (Input/output error)" in case.health(used, "Failing").message
    assert names.RECOVERABLE in case.now(used).annotations
    at_the_luks_header(drive, lambda: None)
    case.health(used, "")
    assert not any("restore" in pv.health.message for pv in case.history())


@pytest.mark.thorough
def test_many_slices(case):
    case.size += 4 * SLICES * MIB
    drives(case, 1, slices=SLICES)
    case.boot()
    start(case)
    case.wait(lambda: sum(map(on_offer, case.volumes())) == SLICES, "every slice to be offered")
    last = case.bind(case.offered(path(case, SLICES - 1)))
    case.write(last.path, at=0)
    case.power_off()
    case.boot()
    start(case)
    case.wait(lambda: case.run(f"head -c {len(SECRET)} {last.path} || true") == SECRET, "the last slice to be back")
    case.health(last, "")
