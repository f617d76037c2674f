"""The lab does to drives what the other tests take it to do."""

import pytest

from lab.commands import CommandFailed
from tests.drives.case import MIB, MIDDLE, SECRET

KINDS = ["nvme", "scsi", "virtio"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_power_cut_takes_only_what_a_drive_has_not_flushed(case, kind):
    drive = case.plug(kind)
    case.boot()
    case.write(drive.path)
    case.run(f"head -c 512 /dev/urandom | dd of={drive.path} bs=512 oflag=direct status=none")
    assert any(drive.medium.read(0, 512))
    case.cut_power()
    assert not any(drive.medium.read(0, MIB))
    assert drive.medium.read(MIDDLE, len(SECRET)).decode() == SECRET


@pytest.mark.parametrize("kind", KINDS)
def test_a_drive_is_plugged_failed_pulled_and_plugged_again(case, kind):
    case.boot()
    drive = case.plug(kind)
    case.write(drive.path)
    drive.medium.failing = True
    with pytest.raises(CommandFailed, match="error reading"):
        case.read(drive.path)
    drive.medium.failing = False
    case.machine.pull(drive)
    assert case.read(drive.path) == ""
    case.machine.plug(drive)
    assert case.read(drive.path) == SECRET


def test_the_guest_goes_on_while_its_kernel_patches_code_that_is_in_use(case):
    """Each change of these two settings rewrites branches in the scheduler and the timers, which the sleeper runs."""
    case.boot()
    rounds = case.run("""
        python3 -S -c 'import time\nwhile True: time.sleep(0.0001)' >/dev/null 2>&1 &
        cd /proc/sys/kernel
        for round in $(seq 300); do
            for value in 0 1; do echo $value >sched_schedstats; echo $value >timer_migration; done
        done
        kill $!
        echo $round
    """)
    assert int(rounds) == 300


def test_udev_answers_many_clients_at_once(case):
    case.boot()
    answers = case.run("for client in $(seq 20); do (udevadm control --timeout=300 --ping && echo answered) & done")
    assert answers.split() == ["answered"] * 20
