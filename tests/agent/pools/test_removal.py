"""Taking a group down, on a loop device that has an LVM label and no volumes. tests/drives has whole pools."""

import pytest

from agent.cluster.other_pvs import OtherPvs
from agent.destroy import groups
from agent.destroy.keys import write_key
from agent.host import lvm
from agent.host.identify import open_volume
from agent.model.volume import MIB
from agent.model.wipe import Refused, Stopped
from agent.pools.record import Group, Layout, Member, Stage
from agent.pools.work import Workshop

SIZE, LABEL = 12 * MIB, "l" * 32


def group_on(device, **fields):
    with open_volume(str(device)) as (_, volume):
        member = Member(label=LABEL, size=SIZE, marks=volume.marks)
    alike = {"name": f"localpv-{'a' * 16}", "host_dir": "/mnt/a", "stem": "a-0", "layout": Layout(), "slice_size": 0}
    return Group(**alike, members=(member,), **fields), {member: str(device)}


def test_an_unfinished_group_is_not_removed_from_under_a_pv(rig, tmp_path):
    group, drives = group_on(device := rig.disks.device(SIZE), stage=Stage.BUILDING)
    pv = rig.upstream_pv(f"{rig.node}-by-hand", str(device), uid="")
    workshop = Workshop(tmp_path, rig.node, rig.api, OtherPvs(rig.api, rig.node, None), None)
    with pytest.raises(Refused, match=f"{pv.name} is still on it"):
        workshop.recover(group, drives)


@pytest.mark.parametrize(("stage", "kept"), [(Stage.BUILDING, True), (Stage.REMOVING, False)])
def test_a_group_that_an_old_ledger_calls_unfinished_keeps_its_keys_while_its_drives_are_away(
    disks, tmp_path, stage, kept
):
    group, _ = group_on(disks.device(SIZE), stage=stage)
    write_key(key := tmp_path / "keys" / f"{group.name}-slice0")
    groups.remove_group(tmp_path, group, {}, 0, lambda _: None)
    assert key.exists() == kept


def test_zeroing_a_broken_group_heeds_the_rate_can_be_stopped_and_leaves_the_label_to_the_last(
    disks, tmp_path, monkeypatch
):
    def stop_halfway(share):
        if share and share > 0.5:
            raise Stopped

    (device := disks.device(SIZE)).write_bytes((b"\x01" * 512 + b"LABELONE".ljust(32) + LABEL.encode()).ljust(SIZE))
    group, drives = group_on(device, stage=Stage.REMOVING, unwiped=True)
    monkeypatch.setattr(lvm, "report", lambda _: lvm.Report(name=group.name, tags=(), members=(), volumes={}))
    with pytest.raises(Stopped):
        groups.remove_group(tmp_path, group, drives, 16 * MIB, stop_halfway)
    assert lvm.contents_of(str(device), SIZE).label == LABEL
    assert (device.read_bytes()[2 * MIB], device.read_bytes()[-MIB]) == (0, ord(" "))

    shares = []
    groups.remove_group(tmp_path, group, drives, 16 * MIB, shares.append)
    assert device.read_bytes() == bytes(SIZE)
    assert len(set(shares) - {None}) == 6  # At that rate, a step is 2 MiB.
