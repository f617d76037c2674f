"""Drives whose serial, WWN or EUI is shared with another drive, or changes at a reboot."""

import pytest

from tests.drives.case import SECRET


@pytest.mark.parametrize("kind", ["nvme", "scsi", "virtio"])
def test_a_drive_that_moves_to_another_bay_keeps_its_link(case, kind):
    drive = case.plug(kind)
    case.select_by_rule()
    case.boot()
    case.start_agent()
    pv = case.use()
    case.power_off()
    drive.slot = case.node.slots(1)[0]
    case.boot()
    case.start_agent()
    assert case.read(pv.path) == SECRET
    case.health(pv, "")
    case.recycled(pv)
