"""Drives that the kernel finds in another order after a reboot."""

import pytest

from tests.drives.case import MIB, SECRET, is_zero

NAMELESS = {"virtio": {"serial": ""}, "scsi": {"serial": "", "wwn": 0}}


@pytest.mark.parametrize("linked_by", ["rule", "operator"])
@pytest.mark.parametrize("kind", NAMELESS)
def test_a_used_drive_with_no_serial_is_held_when_it_is_probed_later(case, kind, linked_by):
    """It stays in its slot, but the numbers in `virtio4` and `host0` change."""
    before, own, after = case.node.slots(3)
    drive = case.plug(kind, slot=own, **NAMELESS[kind])
    neighbour = case.plug(kind, size=MIB, slot=after)
    if linked_by == "rule":
        case.select_by_rule()
    case.boot()
    if linked_by == "operator":
        case.link(drive.path)
    case.start_agent()
    pv = case.use()
    case.power_off()
    case.abandon(pv)
    neighbour.slot = before
    case.boot()
    case.start_agent()
    case.held_and_never_offered(pv)


@pytest.mark.parametrize("kind", NAMELESS)
def test_a_used_drive_with_no_serial_is_held_in_another_slot(case, kind):
    first, second = case.node.slots(2)
    drive = case.plug(kind, slot=first, **NAMELESS[kind])
    case.select_by_rule()
    case.boot()
    case.start_agent()
    pv = case.use()
    case.power_off()
    case.abandon(pv)
    drive.slot = second
    case.boot()
    case.start_agent()
    case.held_and_never_offered(pv)


def two_tenants_on_kernel_names(case):
    drives = [case.plug("virtio", slot=slot) for slot in case.node.slots(2)]
    case.boot()
    paths = [
        case.link(f"/dev/{case.machine.kernel_name(drive)}", name) for drive, name in zip(drives, "ab", strict=True)
    ]
    case.start_agent()
    return drives, [case.use(paths[0]), case.use(paths[1], "second")]


def reboot_swapped(case, first, second):
    case.power_off()
    first.slot, second.slot = second.slot, first.slot
    case.boot()


@pytest.mark.parametrize("ends", ["blank", "written"])
def test_bound_drives_that_swap_kernel_names_say_so_and_recover(case, ends):
    drives, volumes = two_tenants_on_kernel_names(case)
    if ends == "written":
        for pv in volumes:
            case.write(pv.path, "header", at=0)
    reboot_swapped(case, *drives)
    case.start_agent()
    assert case.read(volumes[0].path) == "second"
    for pv, leads_to in zip(volumes, reversed(drives), strict=True):
        assert leads_to.serial in case.health(pv, "Different").message
    reboot_swapped(case, *drives)
    case.start_agent()
    for pv in volumes:
        case.health(pv, "")
    case.recycled(volumes[0])
    assert case.read(volumes[1].path) == "second"
    case.recycled(volumes[1])


def test_a_release_while_kernel_names_are_swapped_wipes_the_right_drive_later(case):
    drives, (released, kept) = two_tenants_on_kernel_names(case)
    reboot_swapped(case, *drives)
    case.release(released)
    case.start_agent()
    case.find(lambda pv: pv.path == released.path and (pv.held or pv.status), "the released PV to say why it waits")
    assert [case.read(drive.path) for drive in drives] == [SECRET, "second"]
    assert not case.offers_since(kept)
    reboot_swapped(case, *drives)
    case.start_agent()
    case.health(kept, "")
    case.offered(released.path)
    assert is_zero(drives[0].medium)
    assert case.read(kept.path) == "second"
