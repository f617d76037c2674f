"""The inventory on real drives: their health logs, their erases, and a cordon through a reboot."""

from dataclasses import dataclass

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from lab.guest.drives import Drive
from lab.guest.medium import Medium
from tests.drives.case import MIB, MIDDLE, SECRET, is_zero, on_offer
from tests.drives.layers import partitions


@dataclass(eq=False)
class Sata(Drive):
    """The one kind of QEMU's drives that has SMART. It sits on the machine's own controller."""

    @property
    def path(self):
        """The controller's, since a boot does not load the driver that finds the drive."""
        return "/sys/bus/pci/devices/0000:00:01.1"

    def devices(self):
        return [self._device("ide-hd", bus="ide.0", drive=f"{self.name}-medium", model="Acme Solid State Drive 870")]


def start(case):
    case.cluster.install_drives_crd()
    case.start_agent()


def listed(case, drive, condition=lambda status: True, size=0):
    def found():
        for each in case.cluster.drives(case.node.name):
            is_it = each.status.serial == drive.serial and size in (0, each.status.size)
            if is_it and each.status.observed_generation == each.generation and condition(each.status):
                return each
        return None

    return case.wait(found, f"the LocalDrive of {drive.serial}")


def in_state(case, drive, state, reason=""):
    return listed(case, drive, lambda status: status.state == state and reason in status.reason, case.size).status


def retire_and_erase(case, drive):
    found = listed(case, drive, lambda status: status.served, case.size)
    case.cluster.api.patch(DRIVES, found.name, {"spec": {"retire": True, "erase": found.status.token}})


def warn(case, drive, bits):
    setting = {"path": f"/machine/peripheral/{drive.name}", "property": "smart_critical_warning", "value": bits}
    case.machine.monitor.execute("qom-set", setting)


def test_a_critical_warning_withdraws_free_volumes_and_warns_claims_and_heat_does_not(case):
    bound_drive, free_drive = case.plug("nvme"), case.plug("nvme")
    case.boot()
    paths = [case.link(bound_drive.path, "a"), case.link(free_drive.path, "b")]
    start(case)
    bound, free = case.use(paths[0]), case.offered(paths[1])
    name = listed(case, free_drive, lambda status: status.health.code == "Healthy").name
    assert case.node.agent.metric("local_volume_provisioner_drive_temperature_celsius", drive=name) == 50

    for drive in (bound_drive, free_drive):
        warn(case, drive, 0x02)
        listed(case, drive, lambda status: status.health.code == "Hot")
    case.settle()
    assert (case.now(free).health.code, case.now(bound).health.code) == ("", "")
    warn(case, bound_drive, 0x10)
    warn(case, free_drive, 0x04)  # QEMU's drive has used none of its endurance
    assert "power loss" in case.health(bound, "Failing").message
    assert names.RECOVERABLE in case.now(bound).annotations
    case.wait(lambda: case.cluster.events(bound.claim.uid, "VolumeUnhealthy"), "an Event on the claim")
    case.wait(lambda: not case.now(free), "the free PV to be withdrawn")

    # A failing drive can still be wiped and erased.
    case.release(bound)
    retire_and_erase(case, bound_drive)
    assert in_state(case, bound_drive, "Retired").erasure
    assert is_zero(bound_drive.medium)
    assert case.offers_since(bound) <= {paths[1]}
    warn(case, free_drive, 0)
    case.offered(paths[1])


def test_a_sata_drive_is_selected_by_its_whole_model_and_asked_through_smartctl(case):
    case.machine.plug(sata := Sata(Medium(case.size), 1, case.serial()))
    case.select_by_rule(vendors=["Acme"], models=["Solid State Drive 870"])
    without_smart = case.plug("virtio")
    case.node.has_smartctl = True
    case.boot()
    node = f"/dev/disk/by-id/ata-Acme_Solid_State_Drive_870_{sata.serial}"
    case.run(f"modprobe ata_piix; until [ -e {node} ]; do sleep 0.5; done")
    case.link(without_smart.path, "b")
    start(case)
    listed(case, sata, lambda status: status.health.code == "Healthy")
    assert in_state(case, without_smart, "Serving").health.code == "Unknown"
    system = next(each for each in case.cluster.drives(case.node.name) if each.status.serial == "system")
    assert (system.status.state, system.status.served) == ("Unused", False)


@pytest.mark.parametrize(("neighbours", "method"), [(0, "nvme-format"), (1, "zeroes")])
def test_an_nvme_namespace_is_formatted_only_if_it_is_alone(case, neighbours, method):
    drive = case.plug("nvme", more_namespaces=[Medium(case.size + 64 * MIB)] * neighbours)
    case.boot()
    path = case.mount(drive.path)
    if neighbours:
        case.write(drive.namespace_path(2))
    start(case)
    case.recycled(case.use(path))
    retire_and_erase(case, drive)
    in_state(case, drive, "Retiring", "unmounted")
    assert SECRET.encode() in drive.medium.read(0, case.size)
    case.run(f"until umount {path}; do sleep 1; done; sed -i '\\#{path} #d' /etc/fstab")
    erasure = in_state(case, drive, "Retired").erasure
    assert (erasure.serial, erasure.method, erasure.bytes_verified) == (drive.serial, method, case.size)
    assert is_zero(drive.medium)
    assert [each.read(MIDDLE, len(SECRET)).decode() for each in drive.more_namespaces] == [SECRET] * neighbours


@pytest.mark.parametrize("served", [(1,), (1, 2)], ids=["one", "both"])
def test_only_the_agents_own_partitions_are_erased(case, served):
    drive = case.plug("scsi")
    case.settings["unknownData"] = "Publish"
    case.boot()
    for partition in partitions(case, drive.path, {1: (2048, 4096), 2: (6144, 8192)}):
        case.write(partition, at=MIB)
    paths = [case.link(f"{drive.path}-part{number}", f"p{number}") for number in served]
    start(case)
    for path in paths:
        case.offered(path)
    case.settle()
    node = f"/dev/{case.machine.kernel_name(drive)}"
    retire_and_erase(case, drive)
    erasure = in_state(case, drive, "Retired").erasure
    if served == (1, 2):
        assert (erasure.partitions, erasure.bytes_verified) == ((), case.size)
        assert is_zero(drive.medium)
        assert case.run(f"ls {node}?* 2>/dev/null | grep '^{node}[0-9]' || true") == ""
    else:
        assert (erasure.partitions, erasure.bytes_verified) == ((f"{node}1",), 2 * MIB)
        assert drive.medium.read(MIB, 2 * MIB) == bytes(2 * MIB)
        assert drive.medium.read(4 * MIB, len(SECRET)).decode() == SECRET
        assert drive.medium.read(512, 8) == b"EFI PART"


def test_the_members_of_an_operators_volume_group_are_not_erased(case):
    drive = case.plug("scsi", size=case.size + 64 * MIB)
    case.boot()
    case.run(f"vgcreate -q {case.word} {drive.path}; lvcreate -q -L 8m -n ours {case.word}")
    path = case.link(f"/dev/{case.word}/ours")
    start(case)
    pv = case.offered(path)
    found = listed(case, drive, lambda status: status.volumes == (pv.name,))
    case.cluster.api.patch(DRIVES, found.name, {"spec": {"retire": True, "erase": found.status.token}})
    listed(case, drive, lambda status: status.state == "Retired" and "may have other data" in status.reason)
    assert not case.now(pv)


def test_a_cordon_follows_its_drive_through_a_reboot_and_a_pulled_spare_is_missing(case):
    slots = case.node.slots(2)
    cordoned, other = (case.plug("virtio", slot=slot) for slot in slots)
    spare = case.plug("scsi")
    case.select_by_rule()
    case.boot()
    start(case)
    name = listed(case, cordoned, lambda status: status.volumes).name
    listed(case, spare, lambda status: status.volumes)
    case.cluster.api.patch(DRIVES, name, {"spec": {"cordoned": True}})
    case.machine.pull(spare)
    in_state(case, spare, "Missing")
    listed(case, cordoned, lambda status: status.state == "Cordoned" and not status.volumes)
    case.power_off()
    cordoned.slot, other.slot = other.slot, cordoned.slot
    case.cluster.delete(DRIVES, name)
    case.boot()
    case.start_agent()
    assert listed(case, cordoned, lambda status: status.state == "Cordoned").name == name
    assert [pv.name for pv in case.volumes() if on_offer(pv)] == list(in_state(case, other, "Serving").volumes) != []
    in_state(case, spare, "Missing")
