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
