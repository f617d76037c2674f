"""The pure parts of the inventory, and the NVMe commands that QEMU's drive does not have."""

import os
import struct
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.destroy import erase
from agent.destroy.nvme_erase import erase_by_command, finish_earlier_sanitize
from agent.drives.health_logs import from_nvme, from_smartctl
from agent.drives.plan import DriveFacts, judged, plan_drive, take_in
from agent.drives.record import WHOLE, AttachedDrive, Drive, DriveRecord, HealthLog
from agent.drives.usage import Usage, described, name_drives
from agent.host.contents import DIRECT
from agent.host.identify import open_volume
from agent.host.nvme import Rejected
from agent.model.wipe import Stopped, WipeError
from agent.volumes.record import Clean, Offered, Record
from common.contract.drive import DriveSpec, DriveStatus, LocalDrive, readable_size
from common.runtime.flags import is_object_name
from tests.agent.rig import writes_to


def health_page(critical=0, spare=100, threshold=10, used=0, errors=0):
    return struct.pack("<BHBBB154xQ344x", critical, 310, spare, threshold, used, errors)


@pytest.mark.parametrize(
    ("readings", "health"),
    [
        ({}, "Healthy"),
        ({"used": 79}, "Healthy"),
        ({"used": 80}, "Worn"),
        ({"critical": 0x04}, "Failing"),
        ({"critical": 0x04, "used": 79}, "Failing"),
        ({"critical": 0x04, "used": 100}, "Worn"),
        ({"spare": 10}, "Healthy"),
        ({"spare": 9}, "Failing"),
        ({"spare": 0, "threshold": 0}, "Healthy"),
        *(({"critical": 0x04 | bit, "used": 100}, "Failing") for bit in (0x01, 0x08, 0x10, 0x20)),
        ({"critical": 0x02}, "Hot"),
        ({"critical": 0x02 | 0x08}, "Failing"),
    ],
)
def test_an_nvme_health_log(readings, health):
    assert judged(DriveRecord(), from_nvme(health_page(**readings))).health.code == health


def test_a_log_of_zeroes_or_no_smart_tells_nothing():
    assert (from_nvme(bytes(512)), from_smartctl({"smartctl": {"exit_status": 4}})) == (None, None)


def test_only_new_media_errors_count_until_the_drive_is_put_back_into_service():
    def after(record, errors):
        return judged(record, from_nvme(health_page(errors=errors)))

    record = after(DriveRecord(uid="u", token="t"), 7)
    assert record.health.code == "Healthy"
    record = after(after(record, 8), 8)
    assert record.health.code == "Failing"
    for generation, spec, health in ((1, {"cordoned": True}, "Failing"), (2, {}, "Healthy")):
        record = after(take_in(record, local_drive(generation, **spec), True, "new"), 8)
        assert record.health.code == health
    assert after(record, 9).health.code == "Failing"


def attribute(number, name, value=100, raw=0, threshold=0):
    return {"id": number, "name": name, "value": value, "thresh": threshold, "raw": {"value": raw}}


def sata_log(*attributes, endurance_statistic=None):
    report = {"smart_status": {"passed": True}, "ata_smart_attributes": {"table": attributes}}
    if endurance_statistic:
        other_page = {"number": 1, "table": [{"offset": 8, "value": 99}]}
        ssd_page = {"number": 7, "table": [{"offset": 8} | endurance_statistic]}
        report["ata_device_statistics"] = {"pages": [other_page, ssd_page]}
    return from_smartctl(report)


@pytest.mark.parametrize(
    ("attributes", "statistic", "used"),
    [
        ([], {"value": 91}, 91),
        ([attribute(177, "Wear_Leveling_Count", 9)], {"value": 0}, 0),
        ([attribute(177, "Wear_Leveling_Count", 9, raw=2730)], {"flags": {"valid": False}}, 91),
        ([attribute(233, "Media_Wearout_Indicator", 9)], None, 91),
        ([attribute(202, "Percent_Lifetime_Remain", 9, raw=91, threshold=1)], None, 91),
        ([attribute(202, "Percent_Lifetime_Remain", 99, raw=1)], None, 1),
        ([attribute(231, "SSD_Life_Left", 9, threshold=5)], None, 91),
        ([attribute(231, "SSD_Life_Left", 100, raw=1, threshold=10)], None, 0),
        ([attribute(231, "SSD_Life_Left", 2, raw=98)], None, 2),
        ([attribute(177, "Wear_Leveling_Count"), attribute(169, "Remaining_Lifetime_Perc", raw=9)], None, 91),
        ([attribute(230, "Media_Wearout_Indicator", 1)], None, None),  # under this number, it counts up
        ([attribute(233, "Media_Wearout_Indicator", 0), attribute(173, "Wear_Leveling_Count", 190)], None, None),
        ([attribute(231, "Temperature_Celsius", 9), attribute(177, "Wear_Range_Delta", 9)], None, None),
    ],
)
def test_the_wear_of_a_sata_ssd(attributes, statistic, used):
    log = sata_log(*attributes, endurance_statistic=statistic)
    assert log.endurance_used == used
    assert judged(DriveRecord(), log).health.code == ("Worn" if used == 91 else "Healthy")


@pytest.mark.parametrize(
    ("number", "name", "health"),
    [
        (198, "Offline_Uncorrectable", "Failing"),
        (187, "Uncorrectable_Error_Cnt", "Failing"),
        (187, "Reported_UE_Counts", "Failing"),
        (198, "Host_Reads_GiB", "Healthy"),
        (198, "Read_Sectors_Tot_Ct", "Healthy"),
        (187, "Unknown_JMF_Attribute", "Healthy"),
    ],
)
def test_a_rising_attribute_counts_only_if_it_is_named_for_uncorrectable_errors(number, name, health):
    before = judged(DriveRecord(), sata_log(attribute(number, name, raw=5)))
    assert judged(before, sata_log(attribute(number, name, raw=6))).health.code == health


def test_what_smartctl_says_of_sata_and_sas():
    rows = [attribute(9, "Power_On_Hours", raw=40000), attribute(187, "Reported_Uncorrect", raw=2)]
    rows.append(attribute(198, "Offline_Uncorrectable", raw=1))
    sata = {"smart_status": {"passed": False}, "ata_smart_attributes": {"table": rows}, "temperature": {"current": 41}}
    assert from_smartctl(sata) == HealthLog(warnings=("it predicts its own failure",), temperature=41, media_errors=3)
    errors = {"read": {"total_uncorrected_errors": 4}, "write": {"total_uncorrected_errors": 0}}
    sas = {"smart_status": {"passed": True}, "scsi_error_counter_log": errors}
    sas["scsi_percentage_used_endurance_indicator"] = 85
    assert from_smartctl(sas) == HealthLog(endurance_used=85, media_errors=4)


def local_drive(generation, uid="u", observed=0, **spec):
    status = DriveStatus(observed_generation=observed)
    return LocalDrive(
        name="d", uid=uid, version=1, generation=generation, node_uid="", spec=DriveSpec(**spec), status=status
    )


@settings(max_examples=500)
@given(st.lists(st.tuples(st.sampled_from(["erase", "uncordon", "restore", "apply", "recreate"]), st.integers(0, 99))))
def test_no_replay_asks_for_an_erase_or_lifts_a_cordon(events):
    """The operator's last word is the oracle. After each event, the agent puts the object right, as it does."""
    record, now = DriveRecord(uid="u", generation=1, token="t0"), local_drive(1, observed=1)
    past, erase_wanted = [now], False
    for number, (event, choice) in enumerate(events, 1):
        old, was_out = past[choice % len(past)], record.out_of_service
        edits = {"erase": DriveSpec(retire=True, erase=record.token), "uncordon": DriveSpec(), "apply": old.spec}
        if event == "restore":
            now = old
        elif event == "recreate":
            now = replace(local_drive(1, uid=f"u{number}"), spec=old.spec)
        elif edits[event] != now.spec:
            now = replace(now, generation=now.generation + 1, spec=edits[event])
        if event in edits:
            erase_wanted = event == "erase" or (erase_wanted and now.spec.retire)
        record = take_in(record, now, True, f"t{number}")
        assert erase_wanted or not record.erase_requested
        assert event != "erase" or record.erase_requested
        assert record.out_of_service or not was_out or event in edits
        if now.spec != record.spec:
            now = replace(now, generation=now.generation + 1, spec=record.spec)
            record = take_in(record, now, True, f"t{number}b")
        past.append(now := replace(now, status=DriveStatus(observed_generation=now.generation)))


def attached(*marks, **fields):
    return AttachedDrive(drive=Drive(kind="scsi", serial="Ab/ç 1"), marks=marks, size=1, node="/dev/sda", **fields)


def test_each_drive_keeps_its_name():
    twins = [attached("serial:x", f"weak:slot{number}", ambiguous=True) for number in (1, 2)]
    named = name_drives("n" * 253, {}, [*twins, attached("serial:y", "weak:slot3")])
    assert len(named) == 3
    assert all(map(is_object_name, named))
    first, second, third = named
    records = {name: described(DriveRecord(), drive) for name, drive in named.items()}
    moved = attached("serial:y", "weak:slot1", "wwid:z")
    assert name_drives("n", records, [moved, twins[1]]) == {third: moved, second: twins[1]}
    assert not name_drives("n", records, [attached("serial:new", "weak:slot1")]).keys() & {first, second, third}


@pytest.mark.parametrize(
    ("own", "partitions", "fields", "erased"),
    [
        ((WHOLE,), (), {}, "whole"),
        ((2048,), (2048,), {}, "whole"),
        ((2048,), (2048, 4096), {}, {2048}),
        ((2048,), (), {}, None),  # someone else has removed the table, and may be using the whole drive
        ((2048,), (), {"erasing_whole": True}, "whole"),
        ((), (), {}, None),
        ((WHOLE,), (), {"boot_id": "this"}, "whole"),
        ((WHOLE,), (), {"boot_id": "an earlier one"}, None),
        ((WHOLE,), (), {"token": "later"}, None),
    ],
)
def test_what_an_erase_covers(own, partitions, fields, erased):
    record = DriveRecord(**{"volumes": {"v": own}, "spec": DriveSpec(retire=True, erase="t"), "token": "t"} | fields)
    usage = Usage(record=record, steps=(), pvs=(), volumes={})
    drive = attached("serial:x", partitions=frozenset(partitions))
    plan = plan_drive(DriveFacts(name="d", node_name="n", boot_id="this", attached=drive, usage=usage))
    assert (plan.erase and ("whole" if plan.erase.whole else plan.erase.partitions)) == erased
    assert erased or (plan.status.state, "not erased" in plan.status.reason) == ("Retired", True)


def test_an_erase_waits_for_the_pool_on_its_drive():
    record = DriveRecord(volumes={"v": (WHOLE,)}, spec=DriveSpec(retire=True, erase="t"), token="t")
    usage = Usage(record=record, steps=(), pvs=(), volumes={})
    facts = DriveFacts(name="d", node_name="n", boot_id="this", attached=attached("serial:x"), usage=usage)
    waiting = plan_drive(replace(facts, pool="localpv-1"))
    assert (waiting.erase, waiting.status.state, "localpv-1" in waiting.status.reason) == (None, "Retiring", True)
    assert plan_drive(facts).erase


@pytest.mark.parametrize(
    ("volume", "state"),
    [
        (Record(state=Clean(), path="/mnt/a"), "Retired"),
        (Record(state=Offered(), path="/mnt/a", pv_uid="uid"), "Retiring"),
        (Record(state=Offered()), "Retiring"),  # a slice of a pool that was found with no ledger
    ],
)
def test_a_drive_is_not_retired_while_a_volume_may_have_had_an_unseen_tenant(volume, state):
    record = DriveRecord(volumes={"v": (WHOLE,)}, spec=DriveSpec(retire=True))
    usage = Usage(record=record, steps=(), pvs=(), volumes={"v": volume})
    facts = DriveFacts(name="d", node_name="n", boot_id="this", attached=attached("serial:x"), usage=usage)
    assert plan_drive(facts).status.state == state


class Controller:
    """Answers as the NVMe specification has it, and keeps the commands that destroy."""

    def __init__(self, active=(1,), allocated=None, sanitize=0, shared=0, statuses=(2, 1)):
        self.sent, self.statuses, self.refuses = [], list(statuses), ()
        controller, namespace = bytearray(4096), bytearray(4096)
        controller[76], controller[328] = shared, sanitize
        controller[256] = 0x02 | (0x08 if allocated else 0)
        namespace[26], namespace[29] = 0b0011_0011, 0b1001  # format 19 with extended metadata; protection type 1, first
        listings = (struct.pack(f"<{len(each)}I4000x", *each) for each in (active, allocated or ()))
        self.structures = dict(zip((0x00, 0x01, 0x02, 0x10), (namespace, controller, *listings), strict=True))

    def namespace(self):
        return 1

    def identify(self, structure, namespace=0):
        return self.structures[structure]

    def log(self, page):
        return struct.pack("<HH", 0x8000, self.statuses.pop(0))

    def command(self, opcode, namespace, dword10, timeout=0):
        if opcode in self.refuses or (opcode, dword10) in self.refuses:
            raise Rejected(0, "invalid opcode")
        self.sent.append((opcode, namespace, dword10))


FORMAT = (0x80, 1, 0b01_001_1_001_1_0011)


@pytest.mark.parametrize(
    ("drive", "method", "sent"),
    [
        ({"sanitize": 0b011}, "nvme-sanitize", [(0x84, 0, 0b1010)]),
        ({"sanitize": 0b001, "allocated": (1,), "shared": 2}, "nvme-sanitize", [(0x84, 0, 0b1100)]),
        ({}, "nvme-format", [FORMAT]),
        ({"sanitize": 0b010, "active": (1, 2)}, "", []),
        ({"sanitize": 0b010, "allocated": (1, 2)}, "", []),
        ({"sanitize": 0b010, "shared": 2}, "", []),
    ],
)
def test_no_nvme_command_destroys_or_stalls_another_namespace(drive, method, sent):
    def called_off(share):
        raise Stopped("which cannot end a sanitize")

    controller = Controller(**drive)
    assert (erase_by_command(controller, called_off, lambda seconds: None), controller.sent) == (method, sent)


def test_a_refused_command_gives_way_to_the_next_and_a_failed_sanitize_is_an_error():
    for refused, method in (((0x84,), "nvme-format"), ((0x84, 0x80), "")):
        controller = Controller(sanitize=0b010)
        controller.refuses = refused
        assert erase_by_command(controller, print) == method
    with pytest.raises(WipeError, match="failed to sanitize"):
        erase_by_command(Controller(sanitize=0b010, statuses=(3,)), print)


LEAVE_FAILURE = (0x84, 0, 1)


@pytest.mark.parametrize(
    ("statuses", "refuses", "method", "sent"),
    [
        ((0,), (), "", []),
        ((1,), (), "", []),  # that one may be years old
        ((2, 2, 4), (), "nvme-sanitize", []),
        ((3,), (), "", [LEAVE_FAILURE]),
        ((2, 2, 3), (), "", [LEAVE_FAILURE]),
        ((3, 2, 1), ((0x84, 1),), "nvme-sanitize", [(0x84, 0, 0b1010)]),
    ],
)
def test_an_earlier_sanitize_is_waited_for_or_recovered_from(statuses, refuses, method, sent):
    controller = Controller(sanitize=0b010, statuses=statuses)
    controller.refuses = refuses
    assert (finish_earlier_sanitize(controller, print, lambda seconds: None), controller.sent) == (method, sent)
    assert not controller.statuses


def test_an_erase_writes_nothing_until_an_earlier_sanitize_has_ended(disks, monkeypatch):
    class Sanitizing(Controller):
        def log(self, page):
            assert writes_to(device) == writes
            return super().log(page)

    device, controller = disks.device(), Sanitizing(sanitize=0b010, statuses=(2, 1))
    writes = writes_to(device)
    monkeypatch.setattr(erase, "Nvme", lambda _: controller)
    with open_volume(str(device), os.O_RDWR | DIRECT) as (descriptor, volume):
        method = erase._erase(descriptor, replace(volume, drive=Drive(kind="nvme")), True, print)
    assert (method, controller.sent, controller.statuses) == ("nvme-sanitize", [], [])


def test_sizes_are_rounded_for_a_table():
    assert [readable_size(size) for size in (0, 1023, 12 << 20, 1000204886016)] == ["0", "1023", "12Mi", "931.5Gi"]
