"""Drives whose serial, WWN or EUI is shared with another drive, or changes at a reboot."""

import pytest

from lab.guest.medium import Medium
from tests.drives.case import MIDDLE, SECRET, is_zero, on_offer
from tests.drives.layers import appears


def announce(case, device):
    """udev gives a name that several devices claim to the one that it heard from last."""
    case.run(f"udevadm trigger --action=change --settle $(realpath {device})")


def probe_in_order(case, *drives):
    """The kernel probes NVMe drives in parallel at a boot, so this settles which comes first."""
    driver = "/sys/bus/pci/drivers/nvme"
    for drive in drives:
        case.run(f"echo 0000:00:{drive.slot:02x}.0 >{driver}/unbind; udevadm settle")
    for drive in drives:
        case.run(f"echo 0000:00:{drive.slot:02x}.0 >{driver}/bind")
        appears(case, drive.path)


def test_a_rule_never_links_through_the_name_that_namespaces_share(case):
    drive = case.plug("nvme", more_namespaces=[Medium(case.size)])
    case.select_by_rule()
    case.boot()
    case.start_agent()
    tenants = {text: case.use(text=text) for text in ("first", "second")}
    for pv in tenants.values():
        assert not case.run(f"readlink {pv.path}").strip().endswith(drive.serial)
    for number in (1, 2):
        announce(case, drive.namespace_path(number))
        assert {text: case.read(pv.path) for text, pv in tenants.items()} == {text: text for text in tenants}


def test_a_rule_never_links_through_a_serial_that_two_drives_have(case):
    first = case.plug("virtio")
    case.plug("virtio", serial=first.serial)
    case.plug("scsi")
    case.select_by_rule()
    case.boot()
    case.start_agent()
    case.offered()  # The SCSI disk at least, which shows that the rule is at work.
    case.settle()
    assert f"/dev/disk/by-id/virtio-{first.serial}" not in case.run(f"readlink {case.folder}/*").split()


def test_a_link_does_not_follow_its_name_to_a_newcomer_with_the_same_serial(case):
    drive = case.plug("virtio")
    case.select_by_rule()
    case.boot()
    case.start_agent()
    pv = case.use()
    other = Medium(case.size)
    other.write(MIDDLE, b"someone-elses")
    announce(case, case.plug("virtio", serial=drive.serial, medium=other).path)
    case.wait(lambda: case.read(pv.path) != "someone-elses", "the link to leave the newcomer")
    case.wait(lambda: case.read(pv.path) == SECRET or case.now(pv).health, "the PV to have its drive, or to say not")
    assert not case.offers_since(pv)


def test_the_other_of_two_drives_with_one_eui_is_not_wiped(case):
    """Linux leaves the EUI to the drive that it probes first, and drops the other's."""
    eui = case.world_wide_name()
    ours, other = case.plug("nvme", eui=eui), case.plug("nvme", eui=eui)
    case.boot()
    probe_in_order(case, ours, other)
    case.write(other.path, "not-a-volume")
    path = case.link(f"/dev/disk/by-id/nvme-eui.{eui:016x}")
    case.start_agent()
    pv = case.use(path)
    case.power_off()
    case.release(pv)
    case.boot()
    probe_in_order(case, other, ours)
    assert case.read(path) == "not-a-volume"
    case.start_agent()
    case.find(lambda now: now.held or now.status.code == "Waiting" or on_offer(now), "the agent to decide")
    assert case.read(other.path) == "not-a-volume"
    assert not case.offers_since(pv)


@pytest.mark.parametrize(
    ("kind", "linked_by"), [("virtio", "rule"), ("nvme", "rule"), ("scsi", "rule"), ("scsi", "operator")]
)
def test_a_bound_drive_whose_serial_changes_is_held_and_its_pv_says_where(case, kind, linked_by):
    drive = case.plug(kind)
    if linked_by == "rule":
        case.select_by_rule()
    case.boot()
    if linked_by == "operator":
        case.link(f"/dev/disk/by-id/wwn-{drive.wwn:#x}", "before")
    case.start_agent()
    pv = case.use()
    case.power_off()
    drive.serial = case.serial()
    if kind == "scsi":
        drive.wwn = case.world_wide_name()
    case.boot()
    if linked_by == "operator":
        case.link(f"/dev/disk/by-id/wwn-{drive.wwn:#x}", "after")
    case.start_agent()
    held = case.held_and_never_offered(pv)
    case.wait(lambda: held.path in case.now(pv).health.message, f"the bound PV to name {held.path}")


@pytest.mark.parametrize("change", ["gained", "lost"])
@pytest.mark.parametrize(("kind", "mark"), [("nvme", "eui"), ("scsi", "wwn")])
def test_a_drive_is_known_by_its_serial_when_its_wwid_comes_or_goes(case, kind, mark, change):
    """A new kernel may start or stop believing a model's EUIs, and new firmware may add a WWN."""
    value = case.world_wide_name()
    before, after = (0, value) if change == "gained" else (value, 0)
    drive = case.plug(kind, **{mark: before})
    case.boot()
    path = case.link(drive.path)
    case.start_agent()
    pv = case.use(path)
    case.power_off()
    setattr(drive, mark, after)
    case.boot()
    case.start_agent()
    assert not case.now(pv).health
    case.recycled(pv)
    assert is_zero(drive.medium)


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


def test_a_bound_drive_that_comes_back_blank_under_its_wwn_says_replaced(case):
    drive = case.plug("scsi")
    case.select_by_rule()
    case.boot()
    case.start_agent()
    pv = case.use()
    case.run(f"mkfs.ext4 -q {pv.path}")
    case.power_off()
    drive.medium = Medium(case.size)
    case.boot()
    case.start_agent()
    case.health(pv, "Replaced")
