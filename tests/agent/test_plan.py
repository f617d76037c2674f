"""The planner as tables: the decision table row by row, overlaps, names and capacities."""

from dataclasses import replace
from uuid import UUID

import pytest

from agent.config.model import Config
from agent.model.lifecycle import History, Offered, Origin, Record, Retention, Used, Wiped, Wiping
from agent.model.naming import long_name, upstream_name
from agent.model.ownership import PvChange
from agent.model.reasons import Skip, SkipReason
from agent.model.sample import Sample
from agent.model.volume import BLOCK, FILESYSTEM, GIB, MIB, Entry, Volume, capacity
from agent.plan import manifest
from agent.plan.actions import Keep, Publish, SkipEntry
from agent.plan.decide import plan
from agent.plan.facts import Fetched, Snapshot
from agent.plan.health import health
from agent.plan.history import catch_up
from agent.plan.pairing import pair
from common.contract import names
from common.contract.conditions import Condition
from common.contract.objects import Node, StorageClass
from common.contract.volume import NOT_OFFERED, ClaimRef, PersistentVolume

NODE = Node(name="node-1", uid=str(UUID(int=1)), labels={names.HOSTNAME: "node-1"})
CLAIM = ClaimRef("db", "data-0", "claim-uid")
OTHER_CLAIM = ClaimRef("db", "data-1", "another")
HEIR = ClaimRef("db", "heir")
PATH, NAME = "/mnt/fast/ssd0", "local-pv-eb137fb0"
DATA = Sample(digest="of some data")
UNREADABLE = Skip(SkipReason.UNREADABLE, "Input/output error")


def device(number, *below):
    return Volume(
        identity=f"wwid:{number}",
        marks=(f"wwid:{number}",),
        kind=BLOCK,
        size=20 * GIB,
        device=number,
        below=frozenset(below),
    )


def mount(number, root="/", *below):
    return replace(
        device(number, *below),
        identity=f"fs{number}:{root}",
        marks=(f"fs{number}:{root}",),
        kind=FILESYSTEM,
        filesystem=f"fs{number}",
        root=root,
    )


DISK, OTHER, DEVICE = mount(1), mount(2), device(3)


def volume(phase="Available", policy="Delete", disk=DISK, path=PATH, **fields):
    name = upstream_name(path.rpartition("/")[2], NODE.name, "fast-disks")
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [NODE.name]}]}
    notes = {names.PROVISIONED_BY: "local-volume-provisioner-node-1", names.DISK: disk.identity}
    claim = None if phase == "Available" else CLAIM
    pv = PersistentVolume(
        name=name,
        uid=f"{name}-uid",
        version=5,
        storage_class="fast-disks",
        path=path,
        capacity=disk.size,
        policy=policy,
        phase=phase,
        claim=claim,
        terms=(here,),
    )
    return replace(pv, **{"labels": {names.NODE: NODE.name}, "annotations": notes} | fields)


def record_of(pv, **fields):
    state, claims = (Used(claim=pv.claim), (pv.claim,)) if pv.claim_uid else (Offered(), ())
    record = Record(state=state, claims=claims, path=pv.path, pv_name=pv.name, pv_uid=pv.uid, version=pv.version)
    cleared = {} if pv.claim_uid else {"origin": Origin.ACCEPTED, "sample": DATA}
    return replace(record, **cleared | fields)


def planned(disks, volumes=(), deleted=(), records=None, classes=True, fetched=None, blank=False, **settings):
    """The records, and the step for each path. Unless told otherwise, the ledger has followed each PV."""
    in_config = {"fast-disks": {"hostDir": "/mnt/fast", **settings}} if classes else {}
    if records is None:
        records = {pv.annotations[names.DISK]: record_of(pv) for pv in (*volumes, *deleted)}
    entries = [
        Entry(storage_class="fast-disks", name=path.rpartition("/")[2], host_path=path, path=path, volume=disk)
        for path, disk in disks.items()
        if disk
    ]
    snapshot = Snapshot(
        node=NODE,
        config=Config.model_validate({"storageClassMap": in_config}),
        classes={"fast-disks": StorageClass(name="fast-disks")},
        entries=entries,
        pvs=volumes,
        pv_changes=[PvChange(pv, deleted=True) for pv in deleted],
        history=History(volumes=records, pvs={pv.uid: pv.annotations[names.DISK] for pv in volumes}),
    )
    usual = Fetched(blank=blank, all_zero=blank, free_name=NAME, live_claims={}, searched=True, retain_sticks=True)
    usual = replace(usual, sample=Sample() if blank is True else DATA, other_pvs=())
    records = catch_up(snapshot)
    steps = [plan(replace(facts, fetched=replace(usual, **fetched or {}))) for facts in pair(snapshot, records)]
    records |= {step.recorded_identity: step.record for step in steps if step.record}
    return records, {step.facts.path: step for step in steps}


def outcome(step):
    """The action in a word or two, and the code of the PV's health."""
    match action := step.action:
        case Publish():
            word = "hold" if action.held else {None: "publish", NOT_OFFERED: "publish in two steps"}[action.claim]
        case Keep():
            word = "waiting" if action.waiting_for else "keep"
        case SkipEntry():
            word = action.reason
        case _:
            word = type(action).__name__.lower()
    return f"{word}, {problem.code}" if (problem := health(step)) else word


def case(disk=DISK, pv=None, deleted=None, **rest):
    return {"disks": {PATH: disk}, "volumes": [pv] if pv else [], "deleted": [deleted] if deleted else [], **rest}


def remembering(pv, **fields):
    return {pv.annotations[names.DISK]: record_of(pv, **fields)}


AVAILABLE, BOUND, RELEASED, RETAINED = volume(), volume("Bound"), volume("Released"), volume("Released", "Retain")
HELD = replace(RETAINED, annotations=RETAINED.annotations | {names.HELD: "why", names.HELD_FOR: CLAIM.uid})
WIPED = remembering(RELEASED, state=Wiped(claim=CLAIM, last_wipe="files"), claims=())
KEPT = {"deleting": True, "finalizers": ("example.com/backup",)}
UNLABELLED = {"finalizers": ("kubernetes.io/pv-protection",)}  # how the watch reports a removed label
EARLIER = remembering(BOUND, pv_uid="another", state=Used(claim=OTHER_CLAIM))
CLAIM_LIVES = {"live_claims": {CLAIM.uid: NAME}}


def stamped(pv, stamp):
    return replace(pv, annotations=pv.annotations | {names.LAST_CLAIM: stamp})


RETAIN_STAMP = f"{CLAIM.uid}/Retain"
CONFIRMED = remembering(RETAINED, state=Used(claim=CLAIM, retention=Retention.CONFIRMED), stamp=RETAIN_STAMP)
REQUESTED = remembering(RETAINED, state=Used(claim=CLAIM, retention=Retention.REQUESTED), stamp=RETAIN_STAMP)
HANDED_ON = remembering(AVAILABLE, stamp=RETAIN_STAMP)
DEVICE_PV = volume("Released", disk=DEVICE)
HELD_FOR_ITS_MIDDLE = {"records": remembering(DEVICE_PV, claims=()), "blank": True, "fetched": {"all_zero": False}}
MISSING = {OTHER.identity: record_of(volume("Bound", disk=OTHER), size=20 * GIB, path="/mnt/fast/gone")}
MISSING_WITH_SIGNATURE = {OTHER.identity: replace(MISSING[OTHER.identity], had_signature=True)}
PUBLISH = {"unknownData": "Publish"}
SET_ASIDE = volume(disk=DEVICE, claim=NOT_OFFERED)
NEW_DEVICE = remembering(SET_ASIDE, origin=Origin.UNKNOWN, sample=None)

ROWS = {
    "just created, then an old manifest": (
        case(pv=stamped(RELEASED, CLAIM.uid), records=remembering(AVAILABLE, pv_uid="")),
        "hold",
    ),
    "retained, freed with the latest stamp": (case(pv=stamped(AVAILABLE, RETAIN_STAMP), records=CONFIRMED), "keep"),
    "retained, freed with no stamp": (case(pv=AVAILABLE, records=CONFIRMED), "hold"),
    "retained, Delete with an older stamp": (case(pv=stamped(RELEASED, CLAIM.uid), records=CONFIRMED), "hold"),
    "retained, Delete that a webhook forces": (
        case(pv=stamped(RELEASED, RETAIN_STAMP), records=CONFIRMED, fetched={"retain_sticks": False}),
        "hold",
    ),
    "retained and away, Delete that a webhook forces": (
        case(None, stamped(RELEASED, RETAIN_STAMP), records=CONFIRMED, fetched={"retain_sticks": False}),
        "hold, Missing",
    ),
    "retained and away, Delete with an older stamp": (
        case(None, stamped(RELEASED, CLAIM.uid), records=CONFIRMED),
        "hold, Missing",
    ),
    "retained, another disk at the path, Delete with an older stamp": (
        case(OTHER, stamped(RELEASED, CLAIM.uid), records=CONFIRMED),
        "hold, Different",
    ),
    "retained and away, an operator's Delete": (
        case(None, stamped(RELEASED, RETAIN_STAMP), records=CONFIRMED),
        "keep, Missing",
    ),
    "held under another PV, back under one with Delete": (
        case(pv=stamped(replace(RELEASED, uid="earlier"), RETAIN_STAMP), records=CONFIRMED),
        "hold",
    ),
    "a hold that never stood, Delete": (case(pv=stamped(RELEASED, RETAIN_STAMP), records=REQUESTED), "hold"),
    "handed on, then an old manifest with Delete": (case(pv=stamped(RELEASED, CLAIM.uid), records=HANDED_ON), "hold"),
    "wiped, then bound again": (case(pv=stamped(BOUND, CLAIM.uid), records=WIPED, blank=True), "keep, Replaced"),
    "half wiped, then bound again": (case(pv=BOUND, records=remembering(BOUND, state=Wiping(claim=CLAIM))), "hold"),
    "held for data between its ends, no PV": (case(DEVICE, **HELD_FOR_ITS_MIDDLE), "hold"),
    "held for data between its ends, a free PV": (
        case(DEVICE, volume(disk=DEVICE, uid="old"), **HELD_FOR_ITS_MIDDLE),
        "hold",
    ),
    "like a missing one, with data": (case(records=MISSING, **PUBLISH), "hold"),
    "like a missing one, blank": (case(records=MISSING, blank=True), "publish"),
    "another size than a missing one": (
        case(replace(DISK, size=GIB), records=MISSING, **PUBLISH),
        "publish in two steps",
    ),
    "like a missing one, data between its ends": (
        case(DEVICE, SET_ASIDE, records=MISSING | NEW_DEVICE, blank=True, fetched={"all_zero": False}, **PUBLISH),
        "hold",
    ),
    "like a missing one that had a signature, blank ends": (
        case(
            DEVICE,
            SET_ASIDE,
            records=MISSING_WITH_SIGNATURE | NEW_DEVICE,
            blank=True,
            fetched={"all_zero": None},
            **PUBLISH,
        ),
        "offer",
    ),
    "new, blank": (case(blank=True), "publish"),
    "new, with data": (case(), "hold"),
    "new, with data, unknownData: Publish": (case(**PUBLISH), "publish in two steps"),
    "new, with data of another node's PV": (case(fetched={"other_pvs": (BOUND,)}, **PUBLISH), "hold"),
    "new device, not read yet": (
        case(DEVICE, SET_ASIDE, records=NEW_DEVICE, blank=True, fetched={"all_zero": None}),
        "fetch",
    ),
    "new, not offered yet": (case(pv=volume(claim=NOT_OFFERED)), "offer"),
    "same, Available": (case(pv=AVAILABLE), "keep"),
    "same, Bound": (case(pv=BOUND), "keep"),
    "same, Released, Delete": (case(pv=RELEASED), "wipe"),
    "same, Released, Delete, wiped": (case(pv=RELEASED, records=WIPED), "withdraw"),
    "same, wiped, kept by a finalizer": (case(pv=replace(RELEASED, **KEPT), records=WIPED), "waiting"),
    "same, Released, Retain": (case(pv=RETAINED, blank=True), "keep"),
    "same, Retain, kept by a finalizer": (case(pv=replace(RETAINED, **KEPT)), "waiting"),
    "same, held": (case(pv=HELD), "keep"),
    "same, held, emptied": (case(pv=HELD, blank=True), "withdraw"),
    "same, seen deleted with Delete, claim gone": (case(deleted=RELEASED), "wipe"),
    "same, gone, claim exists": (case(deleted=BOUND, fetched=CLAIM_LIVES, blank=True), "hold"),
    "same, seen deleted, never bound": (case(deleted=AVAILABLE), "publish in two steps"),
    "same, deleted with Retain, blank": (case(deleted=RETAINED, blank=True), "publish"),
    "same, deleted with Retain, with data": (case(deleted=RETAINED), "hold"),
    "same, deleted with Retain, no ledger": (case(deleted=RETAINED, records={}), "hold"),
    "same, gone unseen, blank": (case(records=remembering(RELEASED), blank=True), "publish"),
    "same, gone unseen, with data": (case(records=remembering(RELEASED)), "hold"),
    "same, gone unseen, a used device": (
        case(DEVICE, records=remembering(volume("Bound", disk=DEVICE)), blank=True),
        "hold",
    ),
    "same, unlabelled while Released, then gone": (case(deleted=replace(RELEASED, **UNLABELLED)), "hold"),
    "same, unlabelled while Available, then gone": (case(deleted=replace(AVAILABLE, **UNLABELLED)), "hold"),
    "used under another PV, Available": (case(pv=AVAILABLE, records=EARLIER), "hold"),
    "used under another PV, unreadable": (case(pv=AVAILABLE, records=EARLIER, blank=UNREADABLE), "hold"),
    "used under another PV, set aside": (case(pv=volume(claim=HEIR), records=EARLIER), "hold"),
    "used under another PV, Released": (case(pv=RELEASED, records=EARLIER), "hold"),
    "gone, Available": (case(None, AVAILABLE), "withdraw, Missing"),
    "different, Available": (case(OTHER, AVAILABLE), "withdraw, Different"),
    "different, Available, unverified": (case(OTHER, AVAILABLE, verifyDiskIdentity=False), "withdraw, Different"),
    "class removed, Available": (case(None, AVAILABLE, classes=False), "withdraw"),
    "gone, Bound": (case(None, BOUND), "keep, Missing"),
    "different, Bound, with data": (case(OTHER, BOUND), "keep, Different"),
    "different, Bound, blank": (case(OTHER, BOUND, blank=True), "keep, Replaced"),
    "different, set aside, with data": (case(OTHER, volume(claim=HEIR)), "hold, Different"),
    "gone, Released": (case(None, RELEASED), "waiting, Missing"),
    "different, Released, blank": (case(OTHER, RELEASED, blank=True), "withdraw, Different"),
    "different, Released, with data": (case(OTHER, RELEASED), "hold"),
}


@pytest.mark.parametrize(("given", "expected"), ROWS.values(), ids=ROWS)
def test_the_decision_table(given, expected):
    assert outcome(planned(**given)[1][PATH]) == expected


@pytest.mark.parametrize(("pv", "spec"), [(AVAILABLE, {"capacity": {"storage": "30Gi"}}), (BOUND, {})])
def test_only_an_available_pv_follows_a_resize(pv, spec):
    step = planned(**case(replace(DISK, size=30 * GIB + MIB), pv))[1][PATH]
    assert manifest.patch(step, step.action, Condition())["spec"] == spec


def test_a_pv_for_a_living_claim_is_reserved_for_it_and_retained():
    step = planned(**case(deleted=BOUND, fetched=CLAIM_LIVES))[1][PATH]
    spec = manifest.new_pv(step, step.action)["spec"]
    assert (spec["claimRef"]["uid"], spec["persistentVolumeReclaimPolicy"]) == (CLAIM.uid, "Retain")


def test_a_disk_that_stood_in_under_a_bound_pv_is_held_afterwards():
    records, _ = planned(**case(OTHER, BOUND))
    assert outcome(planned(**case(OTHER, deleted=RELEASED, records=records))[1][PATH]) == "hold"


@pytest.mark.parametrize("phase", ["Available", "Bound", "Released"])
@pytest.mark.parametrize(
    "since",
    [{"state": Offered(last_wipe="files at noon")}, {"claims": (CLAIM,)}],
    ids=["wiped", "emptied or handed on"],
)
def test_a_manifest_from_before_its_stamp_is_believed_only_while_its_claim_uses_the_pv(phase, since):
    old = {"pv": volume(phase, claim=CLAIM), "records": remembering(AVAILABLE, **since)}
    assert outcome(planned(**case(**old))[1][PATH]) == "hold"
    assert outcome(planned(**case(**old, fetched={"live_claims": {CLAIM.uid: "another-pv"}}))[1][PATH]) == "hold"
    assert outcome(planned(**case(**old, fetched=CLAIM_LIVES))[1][PATH]) == "keep"


@pytest.mark.parametrize("at_its_path", [None, OTHER], ids=["nothing", "another disk"])
@pytest.mark.parametrize(("fetched", "retention"), [(CLAIM_LIVES, Retention.NONE), (None, Retention.REQUESTED)])
def test_such_a_claim_marks_its_volume_as_used_though_that_is_away(at_its_path, fetched, retention):
    wiped = remembering(AVAILABLE, state=Offered(last_wipe="files at noon"))
    records, _ = planned(**case(at_its_path, BOUND, records=wiped, fetched=fetched))
    assert (records[DISK.identity].has_data, records[DISK.identity].retention) == (True, retention)


@pytest.mark.parametrize("at_its_path", [DISK, None, OTHER], ids=["its own disk", "nothing", "another disk"])
@pytest.mark.parametrize(("fetched", "owner"), [(None, OTHER_CLAIM), (CLAIM_LIVES, CLAIM)], ids=["gone", "displaced"])
def test_a_switch_of_claims_is_a_hand_over_unless_the_first_needs_the_pv(at_its_path, fetched, owner):
    switched = stamped(volume("Bound", claim=OTHER_CLAIM), CLAIM.uid)
    used = remembering(BOUND, stamp=CLAIM.uid)
    records, _ = planned(**case(at_its_path, switched, records=used, fetched=fetched))
    assert records[DISK.identity].claim == owner
    assert (records[DISK.identity].retention is Retention.REQUESTED) == (owner == CLAIM)


@pytest.mark.parametrize(("claim", "expected"), [(CLAIM, "hold"), (OTHER_CLAIM, "wipe")])
def test_a_wiped_pv_that_was_freed_by_hand_is_wiped_again_only_for_a_new_claim(claim, expected):
    freed = remembering(AVAILABLE, state=Offered(last_wipe="files at noon"), stamp=CLAIM.uid)
    pv = stamped(volume("Released", claim=claim), CLAIM.uid)
    assert outcome(planned(**case(pv=pv, records=freed))[1][PATH]) == expected


def test_a_claim_that_is_back_after_its_wipe_is_wiped_again():
    records, _ = planned(**case(pv=BOUND, records=WIPED, blank=True))
    assert outcome(planned(**case(pv=RELEASED, records=records))[1][PATH]) == "wipe"


def test_an_old_manifest_does_not_undo_the_retain_of_a_hand_over_to_one_claim():
    records, _ = planned(**case(pv=stamped(volume(claim=HEIR, policy="Retain"), RETAIN_STAMP), records=CONFIRMED))
    assert outcome(planned(**case(pv=stamped(RELEASED, CLAIM.uid), records=records))[1][PATH]) == "hold"


BACK_AGAIN = stamped(volume("Bound", "Retain"), RETAIN_STAMP)
FREED = stamped(volume(policy="Retain"), RETAIN_STAMP)
NEXT_TENANT = stamped(volume("Bound", "Retain", claim=OTHER_CLAIM), RETAIN_STAMP)
SET_ASIDE = stamped(volume(claim=HEIR, policy="Retain"), RETAIN_STAMP)


@pytest.mark.parametrize("since", [FREED, SET_ASIDE, NEXT_TENANT], ids=["freed", "set aside", "taken"])
def test_a_hand_over_counts_once_though_a_restore_brings_its_claim_back(since):
    records, steps = planned(**case(pv=since, records=CONFIRMED))
    assert outcome(steps[PATH]) == "keep"
    records, steps = planned(**case(pv=BACK_AGAIN, records=records, fetched=CLAIM_LIVES))
    stamp = records[DISK.identity].stamp
    records, _ = planned(**case(pv=stamped(BACK_AGAIN, stamp), records=records))
    assert outcome(planned(**case(pv=FREED, records=records))[1][PATH]) == "hold"
    assert outcome(planned(**case(pv=stamped(FREED, stamp), records=records))[1][PATH]) == "keep"


@pytest.mark.parametrize("blank", [False, True])
def test_nor_does_one_count_that_the_agent_missed_before_its_pv_was_replaced(blank):
    records = {DISK.identity: replace(CONFIRMED[DISK.identity], pv_uid="later", state=Used(claim=OTHER_CLAIM))}
    records, _ = planned(**case(pv=BACK_AGAIN, records=records, blank=blank, fetched=CLAIM_LIVES))
    records, _ = planned(**case(pv=stamped(BACK_AGAIN, records[DISK.identity].stamp), records=records))
    assert outcome(planned(**case(pv=FREED, records=records))[1][PATH]) == "hold"


@pytest.mark.parametrize("since", [{"pv_uid": "later"}, {}], ids=["under its next PV", "under the same PV"])
def test_a_restored_claim_is_told_of_its_wipe_though_the_first_write_of_that_fails(since):
    restored = stamped(BOUND, CLAIM.uid)
    records = remembering(AVAILABLE, state=Offered(last_wipe="files at noon"), **since)
    for _ in range(3):
        records, steps = planned(**case(pv=restored, records=records, blank=True, fetched=CLAIM_LIVES))
        assert health(steps[PATH]).code == "Replaced"
    # The write that brings the new stamp brings the warning, and from then on the PV keeps it.
    records, steps = planned(**case(pv=stamped(BOUND, records[DISK.identity].stamp), records=records))
    assert not health(steps[PATH])
    assert not records[DISK.identity].emptied


@pytest.mark.parametrize("new", [OTHER, DEVICE], ids=["mount", "device"])
@pytest.mark.parametrize(("still_blank", "expected"), [(True, "keep, Replaced"), (False, "keep, Different")])
def test_a_blank_new_disk_is_looked_at_again_if_its_pv_could_not_be_told(new, still_blank, expected):
    records, _ = planned(**case(new, BOUND, blank=True))
    assert outcome(planned(**case(new, BOUND, records=records, blank=still_blank))[1][PATH]) == expected


def test_a_device_that_comes_back_to_its_claim_does_not_pass_for_new_by_its_blank_ends():
    records, _ = planned(**case(DEVICE, BOUND, blank=True))
    records, _ = planned(**case(DEVICE, volume("Bound", disk=DEVICE), records=records))
    assert outcome(planned(**case(DEVICE, BOUND, records=records, blank=True))[1][PATH]) == "keep, Different"


def test_a_hold_keeps_its_stamp_while_it_is_tried_again():
    once, _ = planned(**case(pv=AVAILABLE, records=CONFIRMED, fetched=CLAIM_LIVES))
    twice, steps = planned(**case(pv=AVAILABLE, records=once, fetched=CLAIM_LIVES))
    assert (outcome(steps[PATH]), twice[DISK.identity].stamp) == ("hold", f"{CLAIM.uid}/1/Retain")


def test_a_lifted_retain_is_weighed_after_a_reinstall_whatever_the_stamps_serial():
    pv = stamped(RELEASED, f"{CLAIM.uid}/7/Retain")
    records, _ = planned(**case(pv=pv, records={}))
    assert outcome(planned(**case(pv=pv, records=records, fetched={"retain_sticks": False}))[1][PATH]) == "hold"
    assert outcome(planned(**case(pv=pv, records=records))[1][PATH]) != "hold"


@pytest.mark.parametrize(("on_the_server", "expected"), [(None, "fetch"), (60, "idle"), (40, "hold")])
def test_a_stale_view_does_not_cause_a_hold_while_the_volume_is_away(on_the_server, expected):
    records = {DISK.identity: replace(CONFIRMED[DISK.identity], version=50)}
    pv = replace(stamped(RELEASED, CLAIM.uid), version=40)
    step = planned(**case(None, pv, records=records, fetched={"server_version": on_the_server}))[1][PATH]
    assert outcome(step).startswith(expected)


def test_a_half_wiped_device_is_not_blank():
    pv = volume("Released", disk=DEVICE, annotations={**HELD.annotations, names.DISK: DEVICE.identity})
    records, _ = planned(**case(DEVICE, pv, records=remembering(pv, claims=())))
    assert outcome(planned(**case(DEVICE, records=records, blank=True))[1][PATH]) == "hold"


@pytest.mark.parametrize(("phase", "blank"), [("Bound", True), ("Released", False)])
def test_without_a_ledger_a_pv_still_tells_that_its_moved_disk_is_used(phase, blank):
    pv = volume(phase, "Retain", path="/mnt/fast/old")
    assert outcome(planned(**case(pv=pv, records={}, blank=blank))[1][PATH]) == "hold"


SDA, SDB, SDA1, SDA2 = device(10), device(20), device(11, 10), device(12, 10)
PAIRS = {
    "two links to one device": (SDA, SDA, True),
    "two paths to one disk": (SDA, replace(SDA, device=99), True),
    "two disks": (SDA, SDB, False),
    "a disk and its partition": (SDA, SDA1, True),
    "two partitions": (SDA1, SDA2, False),
    "md and one of its disks": (device(30, 10, 20), SDB, True),
    "md over a partition, and the whole disk": (device(30, 11, 10, 20), SDA, True),
    "md over a partition, and the other partition": (device(30, 11, 10, 20), SDA2, False),
    "dm over md, and a disk under both": (device(40, 30, 10, 20), SDA, True),
    "two logical volumes of one disk": (device(40, 10), device(41, 10), False),
    "a device and its mount": (SDA, mount(10), True),
    "a disk and the mount of its partition": (SDA, mount(11, "/", 10), True),
    "a device and a bind mount from it": (SDA, mount(10, "/a"), True),
    "mounts of two partitions": (mount(11, "/", 10), mount(12, "/", 10), False),
    "one filesystem mounted twice": (mount(10), mount(10), True),
    "a mount and a bind mount from it": (mount(10), mount(10, "/a"), True),
    "nested bind mounts": (mount(10, "/a"), mount(10, "/a/b/c"), True),
    "sibling bind mounts": (mount(10, "/a"), mount(10, "/b"), False),
    "siblings whose names share a start": (mount(10, "/a"), mount(10, "/ab"), False),
    "one folder name on two filesystems": (mount(10, "/a"), mount(20, "/a/b"), False),
}
A, B, C = (f"/mnt/fast/{name}" for name in "abc")


@pytest.mark.parametrize(("one", "other", "overlap"), PAIRS.values(), ids=PAIRS)
def test_overlaps(one, other, overlap):
    for disks in ({A: one, B: other}, {A: other, B: one}):
        _, steps = planned(disks, blank=True)
        first_words = [outcome(steps[path]).split()[0] for path in (A, B)]
        assert first_words == ["publish", "overlap" if overlap else "publish"]


@pytest.mark.parametrize(
    ("part", "whole", "expected"),
    [
        (None, AVAILABLE, "overlap"),
        (AVAILABLE, BOUND, "withdraw, Overlapping"),
        (volume(claim=NOT_OFFERED), BOUND, "withdraw, Overlapping"),
        (volume(claim=HEIR), BOUND, "hold, Overlapping"),
        (AVAILABLE, RELEASED, "withdraw, Overlapping"),
        (RELEASED, BOUND, "waiting, Overlapping"),
        (RELEASED, RETAINED, "waiting, Overlapping"),
        (RELEASED, AVAILABLE, "wipe"),
    ],
)
def test_of_two_overlapping_volumes_the_one_with_more_to_lose_wins(part, whole, expected):
    placed = [(part, SDA1, A), (whole, SDA, B)]
    volumes = [volume(pv.phase, pv.policy, disk, path, claim=pv.claim) for pv, disk, path in placed if pv]
    assert outcome(planned({A: SDA1, B: SDA}, volumes, blank=True)[1][A]) == expected


def test_a_bound_volume_that_lost_one_overlap_still_prevents_a_wipe():
    disks = {A: SDA1, B: SDA, C: SDA2}
    volumes = [volume("Released" if path == C else "Bound", disk=disk, path=path) for path, disk in disks.items()]
    assert outcome(planned(disks, volumes)[1][C]) == "waiting, Overlapping"


def test_a_released_disk_is_not_wiped_while_another_pv_retains_it():
    keeper = volume("Released", "Retain", path=B, claim=ClaimRef("db", "data-1", "another"))
    assert outcome(planned({A: DISK}, [keeper, volume("Released", path=A)])[1][A]) == "waiting"


def test_a_released_disk_is_not_wiped_while_a_bound_pv_leads_to_it():
    volumes = [volume("Released", path=A), volume("Bound", disk=OTHER, path=B)]
    assert outcome(planned({A: DISK, B: DISK}, volumes)[1][A]) == "waiting, Overlapping"


@pytest.mark.parametrize(
    ("entry", "node", "name"),
    [
        ("ssd0", "node-1", "local-pv-eb137fb0"),
        ("disk9", "node-1", "local-pv-310d008"),
        ("nvme6n1", "ip-10-0-91-100", "local-pv-4c6fcc34"),
        ("nvme1n1", "ip-10-0-97-0", "local-pv-4c6fcc34"),
    ],
)
def test_names_are_upstreams(entry, node, name):
    assert upstream_name(entry, node, "fast-disks") == name


def test_long_names_tell_colliding_volumes_apart_and_never_change():
    colliding = [("nvme6n1", "ip-10-0-91-100"), ("nvme1n1", "ip-10-0-97-0")]
    found = [long_name(entry, node, "fast-disks", f"/mnt/fast/{entry}") for entry, node in colliding]
    assert found == ["local-pv-4c6fcc34-c77d08801516eb66", "local-pv-4c6fcc34-bb225998655702c0"]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4097, 4097),
        (10 * MIB - 1, 10 * MIB - 1),
        (10 * MIB + 1, 10 * MIB),
        (GIB + MIB + 1, GIB + MIB),
        (10 * GIB - 1, 10 * GIB - MIB),
        (10 * GIB + MIB, 10 * GIB),
        (11 * GIB - 1, 10 * GIB),
        (3_840_755_982_336, 3576 * GIB),
    ],
)
def test_capacity_is_rounded_down(size, expected):
    assert capacity(size) == expected
