"""Stripes whose drives go away, for a while or for good, or come back blank.

Each test takes the first so many of these steps: `start`, `cut_power` and `restart`.
"""

import pytest

from common.contract.drive import DRIVES
from common.kube.resources import VOLUMES
from lab.guest.medium import Medium
from tests.drives.case import SECRET, is_zero, on_offer, thorough
from tests.drives.prepared import (
    OTHER,
    ask,
    drives,
    listed,
    notice,
    path,
    raw,
    restart,
    start,
)


def test_a_stripe_that_lacks_a_member_is_left_alone_until_that_is_back(case):
    first, second = drives(case, 2, stripe=True, minDrives=2, slices=2)
    case.boot()
    start(case)
    used, free = case.use(path(case, 0)), case.offered(path(case, 1))
    case.machine.pull(second)
    case.health(used, "Missing", "Failing")
    case.machine.plug(second)
    case.health(used, "")
    assert case.read(used.path) == SECRET

    case.cut_power()
    case.machine.pull(second)
    before = raw(first)
    restart(case)
    assert "is not attached" in case.health(used, "Missing").message
    notice(case, "is left alone", second.serial)
    case.wait(lambda: not any(map(on_offer, case.volumes())), "the free PV to be withdrawn")
    assert raw(first) == before
    case.machine.plug(second)
    case.health(used, "")
    assert case.read(used.path) == SECRET
    case.offered(free.path)


@pytest.mark.parametrize("rebooted", [False, thorough(True)], ids=["still active", "after a reboot"])
def test_a_stripe_that_lost_a_drive_for_good_is_rebuilt_as_the_manual_says(case, rebooted):
    first, second = drives(case, 2, stripe=True)
    case.boot()
    start(case)
    used = case.use(path(case))
    lost = listed(case, second)
    case.machine.pull(second)
    if rebooted:
        case.cut_power()
        restart(case)
    case.health(used, "Missing", "Failing")
    new = case.plug("scsi")
    notice(case, "what is left of a broken stripe")

    case.release(used)
    case.cluster.delete(VOLUMES, used.name)
    ask(case, second, forget=listed(case, second, lambda status: status.state == "Missing").status.token)
    case.wait(lambda: not case.cluster.api.get(DRIVES, lost.name), "the lost drive to be forgotten")
    ask(case, first, retire=True, erase=listed(case, first).status.token)
    listed(case, first, lambda status: status.state == "Retired")
    case.settle()
    assert is_zero(first.medium) and is_zero(new.medium)
    ask(case, first, cordoned=None, retire=None, erase=None)
    fresh = case.offered()
    assert (fresh.capacity, case.read(fresh.path)) == (used.capacity, "")


@pytest.mark.parametrize("serials", [thorough("the same"), "new"])
def test_a_stripe_that_comes_back_blank_is_rebuilt(case, serials):
    members = drives(case, 2, stripe=True, minDrives=2, encrypt=serials == "new")
    case.boot()
    start(case)
    used = case.use(path(case))
    case.cut_power()
    for drive in members:
        drive.medium = Medium(case.size)
        if serials == "new":
            drive.serial, drive.wwn = case.serial(), case.world_wide_name()
    restart(case)
    case.health(used, "Replaced")
    case.write(used.path, OTHER)
    assert case.read(used.path) == OTHER
    assert [pv.uid for pv in case.volumes()] == [used.uid]
