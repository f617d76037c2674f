"""The node gets a new system disk and a new Node of its old name, so the ledger and all links are gone."""

import pytest

from lab.guest.medium import Medium
from tests.drives.case import MIDDLE, SECRET, is_zero


def used_by_rule(case, *texts):
    case.select_by_rule()
    case.boot()
    case.start_agent()
    return [case.use(text=text) for text in texts]


def reinstall(case):
    case.reinstall()
    case.boot()


def says_replaced(case, pv):
    case.health(pv, "Replaced")

    def told_the_claim():
        return any("Replaced" in event["message"] for event in case.cluster.events(pv.claim.uid, "VolumeUnhealthy"))

    case.wait(told_the_claim, "an Event on the claim")
    case.settle()
    assert case.now(pv).health.code == "Replaced"


@pytest.mark.parametrize("kind", ["nvme", "scsi", "virtio"])
def test_a_rules_links_are_made_again_each_for_its_own_drive(case, kind):
    first, second = case.plug(kind), case.plug(kind)
    volumes = used_by_rule(case, "first", "second")
    case.write(volumes[0].path, "header", at=0)
    case.power_off()
    bay = "target" if kind == "scsi" else "slot"
    vars(first)[bay], vars(second)[bay] = vars(second)[bay], vars(first)[bay]
    reinstall(case)
    case.start_agent()
    case.wait(lambda: [case.read(pv.path) for pv in volumes] == ["first", "second"], "both links")
    for pv in volumes:
        case.health(pv, "")
    assert not case.offers_since(volumes[1])


def test_no_link_is_made_to_another_drive_in_the_bay_of_one_that_is_gone(case):
    drive = case.plug("virtio")
    (pv,) = used_by_rule(case, SECRET)
    case.power_off()
    drive.medium, drive.serial = Medium(case.size), case.serial()
    drive.medium.write(MIDDLE, b"someone-elses")
    reinstall(case)
    case.start_agent()
    case.health(pv, "Missing")
    assert case.read(pv.path) == ""


def test_a_drive_that_was_released_meanwhile_is_linked_and_wiped(case):
    drive = case.plug("scsi")
    (pv,) = used_by_rule(case, SECRET)
    case.write(pv.path, "header", at=0)
    case.power_off()
    case.release(pv)
    reinstall(case)
    case.start_agent()
    case.offered()
    assert is_zero(drive.medium)


def test_a_retained_drive_is_linked_and_not_offered(case):
    case.plug("scsi")
    (pv,) = used_by_rule(case, SECRET)
    case.set_policy(pv, "Retain")
    case.release(pv)
    case.power_off()
    reinstall(case)
    case.start_agent()
    case.wait(lambda: case.read(pv.path) == SECRET, "the link")
    assert not case.offers_since(pv)


@pytest.mark.parametrize("linked_by", ["rule", "operator"])
@pytest.mark.parametrize("kind", ["nvme", "scsi"])
def test_a_blank_drive_with_the_old_wwid_says_replaced(case, kind, linked_by):
    drive = case.plug(kind)
    if linked_by == "rule":
        case.select_by_rule()
    case.boot()
    if linked_by == "operator":
        case.link(drive.path)
    case.start_agent()
    pv = case.use()
    case.run(f"mkfs.ext4 -q {pv.path}")
    case.power_off()
    drive.medium = Medium(case.size)
    reinstall(case)
    if linked_by == "operator":
        case.link(drive.path)
    case.start_agent()
    says_replaced(case, pv)


@pytest.mark.parametrize("uuid", ["new", "same"])
def test_a_filesystem_that_was_made_anew_says_replaced(case, uuid):
    drive = case.plug("scsi")
    case.boot()
    path = case.mount(drive.path)
    old = case.run(f"blkid -p -o value -s UUID {drive.path}").strip()
    case.start_agent()
    pv = case.use(path)
    case.power_off()
    drive.medium = Medium(case.size)
    reinstall(case)
    case.run(f"mkfs.ext4 -q -U {old if uuid == 'same' else 'random'} {drive.path}; mount -m {drive.path} {path}")
    case.start_agent()
    says_replaced(case, pv)


@pytest.mark.parametrize("contents", ["never written", "written"])
def test_a_drive_that_was_kept_stays_healthy(case, contents):
    drive = case.plug("scsi")
    case.boot()
    path = case.link(drive.path)
    case.start_agent()
    pv = case.bind(case.offered(path))
    if contents == "written":
        case.run(f"mkfs.ext4 -q {path}")
    case.power_off()
    reinstall(case)
    case.link(drive.path)
    case.start_agent()
    assert not case.now(pv).health
    case.recycled(pv)
    assert is_zero(drive.medium)
