"""The planner as tables: the decision table row by row, overlaps, names and capacities."""

import itertools
from dataclasses import replace
from uuid import UUID

import pytest

from agent.config.model import Config
from agent.ledger.history import History
from agent.model.pvs import PvChange, long_name, upstream_name
from agent.model.volume import BLOCK, FILESYSTEM, GIB, MIB, Entry, Sample, Skip, SkipReason, Volume, capacity
from agent.volumes import manifest, tokens
from agent.volumes.actions import Keep, Publish, SkipEntry
from agent.volumes.catch_up import catch_up
from agent.volumes.facts import Fetched, Snapshot
from agent.volumes.health import health
from agent.volumes.pairing import pair
from agent.volumes.plan import plan
from agent.volumes.record import Contents, Offered, Origin, Record, Used, Wiped, Wiping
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
NONCES = map(str, itertools.count())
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
    state, claims = (Used(claim=pv.claim, holds=Contents.CLAIMS), (pv.claim,)) if pv.claim_uid else (Offered(), ())
    record = Record(state=state, claims=claims, path=pv.path, pv_name=pv.name, pv_uid=pv.uid)
    cleared = {} if pv.claim_uid else {"origin": Origin.ACCEPTED, "sample": DATA}
    return replace(record, **cleared | fields)


def terms_of(pv, **fields):
    """The record of a PV that has been seen as it is."""
    return {pv.uid: replace(tokens.adopted(pv, pv.annotations[names.DISK]), **{"spent": False} | fields)}


def planned(disks, volumes=(), deleted=(), records=None, pvs=None, classes=True, fetched=None, blank=False, **settings):
    """The ledger, and the step for each path. Unless told otherwise, the ledger has followed each PV."""
    in_config = {"fast-disks": {"hostDir": "/mnt/fast", **settings}} if classes else {}
    if records is None:
        records = {pv.annotations[names.DISK]: record_of(pv) for pv in (*volumes, *deleted)}
    if isinstance(records, History):
        records, pvs = records.volumes, records.pvs
    if pvs is None:
        followed = {record.pv_uid for record in records.values()}
        pvs = {uid: each for pv in (*volumes, *deleted) if pv.uid in followed for uid, each in terms_of(pv).items()}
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
        history=History(volumes=records, pvs=pvs),
        nonce=next(NONCES),
    )
    usual = Fetched(blank=blank, all_zero=blank, free_name=NAME, live_claims={}, searched=True, retain_sticks=True)
    usual = replace(usual, sample=Sample() if blank is True else DATA, other_pvs=(), server_version=5)
    snapshot = replace(snapshot, history=(history := catch_up(snapshot)))
    steps = [plan(replace(facts, fetched=replace(usual, **fetched or {}))) for facts in pair(snapshot)]
    history.volumes.update({step.recorded_identity: step.record for step in steps if step.record})
    history.pvs.update({step.facts.pv.uid: step.pv_record for step in steps if step.facts.pv and step.pv_record})
    return history, {step.facts.path: step for step in steps}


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


STAMP, OLD_STAMP = f"{CLAIM.uid}/token/Retain", f"{CLAIM.uid}/earlier"
KEPT_DATA = remembering(RETAINED, state=Used(claim=CLAIM, retained=True))
CONFIRMED = {"records": KEPT_DATA, "pvs": terms_of(stamped(RETAINED, STAMP))}
REQUESTED = {"records": KEPT_DATA, "pvs": terms_of(stamped(RETAINED, STAMP), held="why", previous_stamp=OLD_STAMP)}
FREED = stamped(volume(policy="Retain"), STAMP)
HANDED_ON = {
    "records": remembering(FREED, state=Offered(holds=Contents.KEPT), origin=Origin.ACCEPTED, sample=None),
    "pvs": terms_of(FREED),
}
DEVICE_PV = volume("Released", disk=DEVICE)
HELD_FOR_ITS_MIDDLE = {"records": remembering(DEVICE_PV, claims=()), "blank": True, "fetched": {"all_zero": False}}
MISSING = {OTHER.identity: record_of(volume("Bound", disk=OTHER), size=20 * GIB, path="/mnt/fast/gone")}
MISSING_WITH_SIGNATURE = {OTHER.identity: replace(MISSING[OTHER.identity], had_signature=True)}
PUBLISH = {"unknownData": "Publish"}
SET_ASIDE = volume(disk=DEVICE, claim=NOT_OFFERED)
NEW_DEVICE = remembering(SET_ASIDE, origin=Origin.UNKNOWN, sample=None)

ROWS = {
    "retained, freed with the current token": (case(pv=FREED, **CONFIRMED), "keep"),
    "retained, freed with no token": (case(pv=AVAILABLE, **CONFIRMED), "hold"),
    "retained, Delete with the current token": (case(pv=stamped(RELEASED, STAMP), **CONFIRMED), "keep"),
    "retained, Delete with an older token": (case(pv=stamped(RELEASED, OLD_STAMP), **CONFIRMED), "hold"),
    "retained, Delete that a webhook forces": (
        case(pv=stamped(RELEASED, STAMP), fetched={"retain_sticks": False}, **CONFIRMED),
        "hold",
    ),
    "held under another PV, back under one with Delete": (
        case(pv=stamped(replace(RELEASED, uid="earlier"), OLD_STAMP), **CONFIRMED),
        "hold",
    ),
    "a hold that never stood, Delete": (case(pv=stamped(RELEASED, STAMP), **REQUESTED), "hold"),
    "a hold that never stood, freed": (case(pv=FREED, **REQUESTED), "hold"),
    "handed on, then an old manifest with Delete": (case(pv=stamped(RELEASED, OLD_STAMP), **HANDED_ON), "hold"),
    "wiped, then bound again": (case(pv=stamped(BOUND, OLD_STAMP), records=WIPED, blank=True), "keep, Replaced"),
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
    "same, handed on, adopted and deleted before its check": (
        case(deleted=FREED, records=remembering(FREED, origin=Origin.UNKNOWN, sample=None), **PUBLISH),
        "hold",
    ),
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


@pytest.mark.parametrize(
    ("pv", "ledger", "fetched", "wanted"),
    [
        (stamped(RELEASED, STAMP), CONFIRMED, None, (CLAIM.name, "Delete")),
        (stamped(RELEASED, STAMP), CONFIRMED, {"retain_sticks": False}, (CLAIM.name, "Retain")),
        (stamped(RELEASED, OLD_STAMP), CONFIRMED, None, (CLAIM.name, "Retain")),
        (stamped(RELEASED, STAMP), REQUESTED, None, (CLAIM.name, "Retain")),
        (stamped(volume("Bound", "Retain", claim=OTHER_CLAIM), STAMP), CONFIRMED, None, (OTHER_CLAIM.name, "Retain")),
        (stamped(volume("Bound", "Retain", claim=OTHER_CLAIM), STAMP), CONFIRMED, CLAIM_LIVES, (CLAIM.name, "Retain")),
        (stamped(volume("Bound", claim=OTHER_CLAIM), OLD_STAMP), CONFIRMED, None, (CLAIM.name, "Retain")),
    ],
)
@pytest.mark.parametrize("at_its_path", [DISK, None, OTHER], ids=["its own disk", "nothing", "another disk"])
def test_a_change_is_judged_alike_wherever_the_disk_is(at_its_path, pv, ledger, fetched, wanted):
    record = planned(**case(at_its_path, pv, fetched=fetched, **ledger))[0].pvs[pv.uid]
    assert (record.claim.name, record.policy) == wanted
    assert record.stamp not in (STAMP, OLD_STAMP)


def told(pv, ledger):
    """The PV once the agent has written its record's stamp to it."""
    return stamped(pv, ledger.pvs[pv.uid].stamp)


@pytest.mark.parametrize(
    "request_", [FREED, stamped(volume(claim=HEIR, policy="Retain"), STAMP), stamped(RELEASED, STAMP)]
)
def test_a_request_counts_once(request_):
    ledger, _ = planned(**case(pv=request_, **CONFIRMED))
    ledger, _ = planned(**case(pv=told(request_, ledger), records=ledger))
    ledger, _ = planned(**case(pv=told(RETAINED, ledger), records=ledger))
    ledger, _ = planned(**case(pv=told(RETAINED, ledger), records=ledger))
    assert outcome(planned(**case(pv=request_, records=ledger))[1][PATH]) == "hold"


def test_a_token_that_was_seen_with_a_request_is_replaced_though_the_request_was_taken_back():
    ledger, steps = planned(**case(pv=stamped(RELEASED, STAMP), fetched={"retain_sticks": None}, **CONFIRMED))
    assert outcome(steps[PATH]) == "fetch"
    ledger, _ = planned(**case(pv=stamped(RETAINED, STAMP), records=ledger))
    assert outcome(planned(**case(pv=stamped(RELEASED, STAMP), records=ledger))[1][PATH]) == "hold"


def test_a_claim_that_is_back_after_its_wipe_is_told_so_until_that_is_written_and_is_wiped_again():
    ledger = WIPED
    for _ in range(3):
        ledger, steps = planned(**case(pv=stamped(BOUND, OLD_STAMP), records=ledger, blank=True))
        assert health(steps[PATH]).code == "Replaced"
    assert outcome(planned(**case(pv=told(RELEASED, ledger), records=ledger))[1][PATH]) == "wipe"


@pytest.mark.parametrize("new", [OTHER, DEVICE], ids=["mount", "device"])
def test_a_blank_new_disk_stays_the_pvs_though_that_could_not_be_told(new):
    ledger, _ = planned(**case(new, BOUND, blank=True))
    assert outcome(planned(**case(new, BOUND, records=ledger))[1][PATH]) == "keep, Replaced"


def test_a_hold_keeps_its_token_while_it_is_tried_again():
    once, _ = planned(**case(pv=AVAILABLE, fetched=CLAIM_LIVES, **CONFIRMED))
    twice, steps = planned(**case(pv=AVAILABLE, records=once, fetched=CLAIM_LIVES))
    assert (outcome(steps[PATH]), twice.pvs) == ("hold", once.pvs)


def test_a_lifted_retain_is_checked_after_a_reinstall():
    pv = stamped(RELEASED, STAMP)
    assert outcome(planned(**case(pv=pv, records={}, fetched={"retain_sticks": False}))[1][PATH]) == "hold"
    assert outcome(planned(**case(pv=pv, records={}))[1][PATH]) == "keep"


@pytest.mark.parametrize(("on_the_server", "expected"), [(None, "fetch"), (60, "idle"), (40, "hold")])
def test_a_stale_view_does_not_cause_a_hold(on_the_server, expected):
    ledger = CONFIRMED | {"pvs": terms_of(stamped(RETAINED, STAMP), version=50)}
    pv = replace(stamped(RELEASED, OLD_STAMP), version=40)
    step = planned(**case(None, pv, fetched={"server_version": on_the_server}, **ledger))[1][PATH]
    assert outcome(step).startswith(expected)


def test_a_free_volume_that_is_set_aside_keeps_the_sample_that_would_show_a_write():
    pv = volume(disk=DEVICE, claim=HEIR)
    step = planned(**case(DEVICE, pv, records=remembering(pv, origin=Origin.BLANK, sample=Sample())))[1][PATH]
    after_a_write = plan(replace(step.facts, last_sample=DATA))
    assert (outcome(after_a_write), after_a_write.record, step.facts.record.sample) == ("keep", None, Sample())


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
    assert outcome(planned({A: DISK}, [keeper, volume("Released", path=A)])[1][A]) == "hold"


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
