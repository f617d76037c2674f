"""Volumes on demand, with real LVM and LUKS. Every test has the same reboot and reinstall, so that they share them."""

import pytest

from common.contract import names
from common.contract.on_demand import offered_bytes, room_label
from common.kube.resources import CLAIMS, VOLUMES
from lab.guest.agent import STATE_DIR
from tests.drives import demand, prepared
from tests.drives.case import MIB, SECRET, is_zero
from tests.drives.demand import OVERHEAD, all_free, ask, bound, fill, grown, pools, served, shows, told
from tests.drives.prepared import OTHER, raw


def reinstall(case):
    case.power_off()
    case.reinstall()
    case.boot()
    prepared.start(case)


@pytest.mark.parametrize("prepare", [{}, {"stripe": True, "minDrives": 2, "encrypt": True}], ids=["plain", "luks"])
def test_a_volume_has_its_claims_size_grows_and_never_shows_an_earlier_ones_bytes(case, prepare):
    members = demand.pool_drives(case, 2 if prepare else 1, **prepare)
    case.boot()
    for drive in members:  # A drive with blank ends can have anything between them.
        case.run(f"yes {OTHER} | dd of={drive.path} bs=1M seek=2 count=50 iflag=fullblock conv=fsync status=none")
    prepared.start(case)
    whole = all_free(case).size
    assert whole == len(members) * (case.size - OVERHEAD) - MIB * bool(prepare)
    assert 0.95 * whole <= offered_bytes(demand.node_of(case).labels[room_label(case.name)]) <= whole

    first_claim, second_claim = ask(case, 10 * MIB + 1, whole - 20 * MIB)
    first, second = bound(case, first_claim), bound(case, second_claim)
    assert (first.name, first.mode, first.policy) == (f"pvc-{first_claim.uid}", "Block", "Delete")
    assert first.capacity == demand.device_size(case, first) == 11 * MIB
    assert not shows(case, second, OTHER)
    fill(case, first, "kept")
    fill(case, second, SECRET)
    assert (SECRET.encode() in raw(*members)) == (not prepare)

    demand.ask_for_more(case, first, 40 * MIB)
    most = whole - second.capacity - MIB * bool(prepare)
    assert f"the most that it can have is {most // MIB}Mi" in told(case, first_claim.uid, "VolumeNotExpanded")
    case.find(lambda pv: pv.uid == first.uid and "the most" in pv.status.message, "the PV to say so")
    case.cluster.release(second_claim.name)
    first = grown(case, first, 40 * MIB)
    assert 40 * MIB <= first.capacity == demand.device_size(case, first) <= 41 * MIB
    third = served(case, pools(case, lambda found: not found.zeroing, "the rest").largest, mode="Filesystem")
    assert third.mode == "Filesystem"
    assert (shows(case, first, "kept"), shows(case, first, SECRET), shows(case, third, SECRET)) == (True, False, False)
    assert prepare or (demand.reads_as_zero(case, first, start=11 * MIB) and demand.reads_as_zero(case, third))
    fill(case, third, SECRET)
    case.abandon(third)

    reinstall(case)
    held = case.find(lambda pv: pv.held and pv.path == third.path, "the abandoned volume to be held")
    assert (held.capacity, held.mode) == (third.capacity, "Filesystem")
    case.wait(lambda: shows(case, held, SECRET) and shows(case, first, "kept"), "both volumes to be back")
    case.health(first, "")
    assert demand.device_size(case, first) == first.capacity
    case.set_policy(held, "Delete")
    case.release(first)
    all_free(case)
    assert (demand.logical_volumes(case, *members), case.volumes(), case.run(f"ls {case.folder}")) == ([], [], "")
    assert prepare or not any(members[0].medium.read(OVERHEAD, case.size - OVERHEAD))
    assert first.annotations[names.POOL] not in case.run(f"ls {STATE_DIR}/keys 2>/dev/null || true")


@pytest.mark.parametrize(
    ("kind", "prepare", "has_queues"),
    [
        pytest.param("nvme", {}, False, id="flash"),
        pytest.param("nvme", {"cryptQueues": True}, True, id="opted-out", marks=pytest.mark.thorough),
        pytest.param("scsi", {}, True, id="hard-disk", marks=pytest.mark.thorough),
    ],
)
def test_an_encrypted_stripe_is_tuned_for_its_drives_also_after_it_has_grown(case, kind, prepare, has_queues):
    members = demand.pool_drives(case, 2, kind, stripe=True, minDrives=2, encrypt=True, recoveryKey=False, **prepare)
    case.boot()
    prepared.start(case)
    all_free(case)
    pv = grown(case, served(case, 9 * MIB), 49 * MIB)

    table = case.run(f"dmsetup table $(readlink {pv.path})")
    assert ("no_read_workqueue" not in table, "no_write_workqueue" not in table) == (has_queues, has_queues)
    layout = case.run(f"mkfs.ext4 -n -b 4096 -v {pv.path}")
    assert "Stride=64 blocks, Stripe width=128 blocks" in layout

    def sectors_written():
        return [int(case.run(f"cat /sys/block/$(basename $(realpath {d.path}))/stat").split()[6]) for d in members]

    for start in 0, 40:  # in the first part, and in the part that was added
        before = sectors_written()
        case.run(f"dd if=/dev/zero of={pv.path} bs=512k seek={2 * start} count=1 oflag=direct status=none")
        assert [now - then for now, then in zip(sectors_written(), before, strict=True)] == [512, 512]


def test_claims_go_to_the_drive_with_the_most_room_and_a_pods_are_served_all_or_none(case):
    members = demand.pool_drives(case, 2)
    case.boot()
    prepared.start(case)
    each = pools(case, lambda found: found.free == 2 * (case.size - OVERHEAD), "both pools").largest
    first, second = (served(case, each - left) for left in (20 * MIB, 30 * MIB))
    assert first.annotations[names.POOL] != second.annotations[names.POOL]
    pools(case, lambda found: found.free == 50 * MIB, "both volumes to count")
    labels = {"class": case.name, "pool": first.annotations[names.POOL]}
    figures = [
        case.node.agent.metric(f"local_volume_provisioner_pool_{name}_bytes", **labels)
        for name in ("size", "free", "zeroing")
    ]
    assert figures == [each, 20 * MIB, 0]

    claims = ask(case, 25 * MIB, 25 * MIB)
    assert set(pools(case, lambda found: len(found.refused) == 2, "the refusal").refused) == {c.uid for c in claims}
    assert offered_bytes(demand.node_of(case).labels[room_label(case.name)]) < 25 * MIB
    assert "not for all the claims of the pod" in " ".join(told(case, c.uid, "ProvisioningFailed") for c in claims)
    (shared,) = ask(case, MIB, accessModes=["ReadWriteMany"])
    assert "only ReadWriteOnce" in told(case, shared.uid, "ProvisioningFailed")
    assert len(case.volumes()) == 2
    case.release(first)
    assert {bound(case, claim).capacity for claim in claims} == {25 * MIB}

    for pv in case.volumes():
        case.cluster.release(pv.claim.name)
    all_free(case)
    reinstall(case)
    found = prepared.listed(case, members[0], lambda status: status.state == "Serving" and status.served)
    assert found.status.classes == (case.name,)
    prepared.ask(case, members[0], retire=True, erase=found.status.token)
    prepared.listed(case, members[0], lambda status: status.erasure)
    assert is_zero(members[0].medium)
    pools(case, lambda found: found.free == found.size == each, "one pool to be left")


def test_slices_join_an_on_demand_pool_only_once_they_hold_nothing(case):
    case.size += 32 * MIB
    (drive,) = prepared.drives(case, 1, sliceSize="20Mi")
    case.settings["blockCleanerCommand"] = ["/scripts/quick_reset.sh"]
    case.boot()
    case.write(drive.path, OTHER, at=case.size - 4 * MIB)  # No slice covers this.
    prepared.start(case)
    in_use, retained, reset = (case.use(prepared.path(case, number)) for number in range(3))
    case.set_policy(retained, "Retain")
    case.release(retained)
    case.release(reset)
    case.offered(reset.path)

    del case.settings["blockCleanerCommand"]
    demand.make_class_on_demand(case)
    prepared.reconfigure(case, prepare={"onDemand": True})
    rest = pools(case, lambda found: found.free == case.size - 3 * MIB - 40 * MIB, "the free slice to join").free
    new = served(case, rest)
    assert demand.reads_as_zero(case, new)
    case.cluster.api.patch(CLAIMS, in_use.claim.name, {"metadata": {"labels": {names.NODE: case.node.name}}}, "default")
    demand.ask_for_more(case, in_use, 30 * MIB)
    assert "a slice cannot grow; move it" in told(case, case.now(in_use).claim_uid, "VolumeNotExpanded")

    reinstall(case)
    for pv in in_use, retained:
        case.wait(lambda pv=pv: case.read(pv.path) == SECRET, f"{pv.path} to be back")
    case.release(in_use)
    pools(case, lambda found: found.free == 20 * MIB, "the wiped slice to join")
    case.cluster.api.patch(VOLUMES, retained.name, {"spec": {"claimRef": None}})
    assert case.read(case.bind(case.offered(retained.path)).path) == SECRET


def test_the_space_of_a_volume_that_was_removed_by_hand_is_zeroed_before_it_is_used(case):
    (drive,) = demand.pool_drives(case, 1)
    case.boot()
    prepared.start(case)
    whole = all_free(case).size
    removed = served(case, whole)
    fill(case, removed, SECRET)
    name = f"{removed.annotations[names.POOL]}/slice{removed.path.rpartition('-')[2]}"
    case.run(f"until lvremove -y --devices $(realpath {drive.path}) {name}; do sleep 1; done")
    case.find(lambda pv: "was removed" in pv.health.message, "its PV to say so")
    all_free(case)
    assert demand.reads_as_zero(case, served(case, whole))
    assert names.RECOVERABLE not in case.now(removed).annotations
    case.cluster.release(removed.claim.name)
    case.wait(lambda: not case.now(removed), "its PV to go")
    assert len(case.run(f"ls {case.folder}").split()) == 1
    reinstall(case)
