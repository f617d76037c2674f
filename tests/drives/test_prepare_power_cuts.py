"""The power is cut while a pool is built or taken down, or while a key is replaced.

With PREPARE_CUTS=all, it is cut at every flush of each piece of work, and not only at a few.
"""

import os

import pytest

from tests.drives.case import SECRET, is_zero, on_offer
from tests.drives.prepared import (
    drives,
    has_blank_ends,
    level,
    path,
    reconfigure,
    restart,
    start,
    when_the_taint_lifts,
)


def cuts(flushes, *usual):
    every = [(number, fate) for number in range(flushes) for fate in ("lost", "lands")]
    return pytest.mark.parametrize(("flushes", "fate"), every if os.environ.get("PREPARE_CUTS") == "all" else usual)


def hang(case, drive, flushes):
    case.run(f"echo 3600 >/sys/block/{case.machine.kernel_name(drive)}/device/timeout")
    drive.medium.flushes_to_pass, drive.medium.hangs_in = flushes, "flush"


def cut_power_in_the_flush(case, drive, fate):
    case.wait(lambda: drive.medium.hung, "the flush")
    if fate == "lands":
        drive.medium.finish_flush()
    case.cut_power()


@cuts(7, (0, "lost"), (3, "lands"), (6, "lost"))
def test_a_power_cut_while_building(case, flushes, fate):
    _, second = drives(case, 2, stripe=True, minDrives=2, encrypt=True)
    case.boot()
    hang(case, second, flushes)
    start(case)
    cut_power_in_the_flush(case, second, fate)
    assert not case.history()
    was_offered = when_the_taint_lifts(case, lambda: any(map(on_offer, case.volumes())))
    restart(case)
    assert was_offered()
    assert has_blank_ends(case, case.offered(path(case)))
    assert not any(pv.held for pv in case.history())


@cuts(5, (0, "lost"), (1, "lost"))
def test_a_power_cut_while_replacing_a_key(case, flushes, fate):
    (drive,) = drives(case, 1, encrypt=True)
    case.boot()
    start(case)
    used = case.use(path(case))
    hang(case, drive, flushes)
    case.release(used)
    cut_power_in_the_flush(case, drive, fate)
    assert not case.offers_since(used)
    restart(case)
    fresh = case.offered(used.path)
    assert (level(fresh), has_blank_ends(case, fresh)) == ("key-destroyed", True)
    assert SECRET not in case.read(fresh.path)


@cuts(2, (0, "lands"))
def test_a_power_cut_while_taking_down(case, flushes, fate):
    _, second = drives(case, 2, stripe=True, minDrives=2)
    case.boot()
    start(case)
    case.offered(path(case))
    hang(case, second, flushes)
    reconfigure(case, prepare=None)
    cut_power_in_the_flush(case, second, fate)
    restart(case)
    case.wait(lambda: [pv.capacity for pv in case.volumes() if on_offer(pv)] == [case.size] * 2, "two whole drives")
    assert is_zero(second.medium)
