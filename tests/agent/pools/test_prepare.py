"""What can be tested of `prepare` without a device mapper. The rest is in tests/drives/test_prepare.py."""

import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config.model import Config
from agent.drives.record import DriveRecord
from agent.host import lvm
from agent.ledger.file import Ledger
from agent.ledger.history import History
from agent.model.volume import GIB, MIB, capacity
from agent.operations import Operations
from agent.pools import new_groups, plan
from agent.pools.allocator import Allocator
from agent.pools.facts import (
    Candidates,
    Device,
    GroupFacts,
    KeyCheck,
    MemberFacts,
    NodeFacts,
    Presence,
    Result,
    SliceState,
)
from agent.pools.links import relinked
from agent.pools.new_groups import Obstacle, cut, fits
from agent.pools.observe import Observer
from agent.pools.plan import Action
from agent.pools.preparer import Preparer
from agent.pools.record import Group, Layout, Member, Stage
from agent.pools.steps import Steps
from agent.pools.work import Workshop
from agent.volumes.record import Clean, Offered, Record, Used, Wiping
from common.contract import names
from common.contract.drive import DriveSpec
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.clock import Clock
from lab.wait import until
from tests.agent.equal_slices import with_equal_slices
from tests.agent.rig import is_empty

LABELLED, ABSENT, BLANK = Presence.LABELLED, Presence.ABSENT, Presence.BLANK
OPEN, CLOSED, INACTIVE = SliceState.OPEN, SliceState.CLOSED, SliceState.INACTIVE
CLAIM = ClaimRef("db", "data-0", "uid")
PREPARE = {"stripe": True, "slices": 2, "encrypt": True}
GROUP = Group(
    name="localpv-0123456789abcdef",
    stage=Stage.READY,
    host_dir="/mnt/fast",
    stem="fast-0",
    layout=Layout(stripe=True, slices=2, encrypt=True),
    members=tuple(Member(label=f"label{n}", size=GIB, marks=(f"wwid:{n}",)) for n in range(2)),
    slice_size=1021 * MIB,
)
GROUP = with_equal_slices(GROUP, ("LVM-a", "LVM-b"))
FIRST_PATH = GROUP.path_of(GROUP.slices[0])
FIRST = GROUP.slices[0].identity
SERVING = DriveRecord(marks=("wwid:0",), token="t")
CORDONED = replace(SERVING, spec=DriveSpec(cordoned=True))
TO_ERASE = replace(SERVING, spec=DriveSpec(retire=True, erase="t"))
OTHER_MEMBER = DriveRecord(marks=("wwid:1",), token="u")
RESLICED = PREPARE | {"slices": 3}


def device(number, size=GIB):
    return Device(node=f"/dev/sd{number}", number=number + 1, marks=(f"wwid:{number}",), size=size)


def pv(claim=None, path=FIRST_PATH, identity=FIRST):
    fields = {"name": "pv", "uid": "uid", "version": 1, "storage_class": "fast"}
    return PersistentVolume(**fields, path=path, claim=claim, annotations={names.DISK: identity})


def node_with(
    *,
    prepare=PREPARE,
    stage=Stage.READY,
    members=(LABELLED, LABELLED),
    slices=(OPEN, OPEN),
    keyless=(),
    unchecked=(),
    state=None,
    claims=(),
    pvs=(),
    drives=(SERVING, OTHER_MEMBER),
    blank=(),
    **more,
):
    """`state` and `claims` are those of the first slice."""
    settings = {"hostDir": "/mnt/fast", "deviceSelector": {"types": ["disk"]}, "prepare": prepare}
    config = Config.model_validate({"storageClassMap": {"fast": settings}})
    group = replace(GROUP, stage=stage)
    found = [
        MemberFacts(member, presence, None if presence is ABSENT else device(number))
        for number, (member, presence) in enumerate(zip(group.members, members, strict=True))
    ]
    check = KeyCheck(version=(), wants_recovery=True, at=0)
    checks = {n: replace(check, problem="no key" * (n in keyless)) for n in range(2) if n not in unchecked}
    return NodeFacts(
        config=config,
        history=History(
            groups={group.name: group},
            volumes={FIRST: Record(state=state, claims=claims)} if state else {},
            drives=dict(enumerate(drives)),
        ),
        pvs=pvs,
        groups={group.name: GroupFacts(group=group, members=found, slices=dict(enumerate(slices)), key_checks=checks)},
        candidates=[Candidates(storage_class="fast", settings=config.classes["fast"], blank=blank)] if prepare else (),
        **more,
    )


def action(node):
    return plan.plan_group(node, node.groups[GROUP.name])


DOWN = {"slices": (INACTIVE, INACTIVE)}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, Action.SERVE),
        (DOWN, Action.ACTIVATE),
        ({"slices": (CLOSED, OPEN)}, Action.CHECK_KEYS),
        ({"keyless": {0}}, Action.CHECK_KEYS),
        ({"now": 3601}, Action.CHECK_KEYS),
        ({"unchecked": {1}, "prepare": RESLICED}, Action.CHECK_KEYS),
        ({"keyless": {0}, "prepare": RESLICED}, Action.GIVE_UP),
        ({"slices": (CLOSED, OPEN), "state": Wiping(claim=CLAIM)}, Action.SERVE),
        ({"members": (BLANK, BLANK)}, Action.SERVE),  # someone has zeroed the labels under running volumes
        (DOWN | {"members": (LABELLED, Presence.SLOW)}, Action.WAIT),
        *[(DOWN | {"members": (LABELLED, p)}, Action.LEAVE) for p in Presence if p not in (LABELLED, Presence.SLOW)],
        (DOWN | {"members": (BLANK, Presence.UNREADABLE)}, Action.LEAVE),
        (DOWN | {"members": (BLANK, BLANK), "pvs": [pv(CLAIM)]}, Action.FORGET),
        (DOWN | {"members": (ABSENT, ABSENT)}, Action.LEAVE),
        (DOWN | {"members": (ABSENT, ABSENT), "drives": ()}, Action.FORGET),
        ({"stage": Stage.BUILDING, "members": (LABELLED, BLANK)}, Action.RECOVER),
        ({"stage": Stage.BUILDING, "members": (LABELLED, Presence.CLONED)}, Action.LEAVE),
        ({"stage": Stage.REMOVING, "members": (BLANK, LABELLED)}, Action.REMOVE),
        ({"prepare": RESLICED, "state": Clean()}, Action.GIVE_UP),
        ({"prepare": None}, Action.GIVE_UP),
        ({"prepare": PREPARE | {"minDrives": 2}}, Action.SERVE),
        ({"prepare": PREPARE | {"minDrives": 3}}, Action.GIVE_UP),
        (DOWN | {"prepare": RESLICED}, Action.ACTIVATE),  # so that its volumes can be looked at first
        ({"prepare": RESLICED, "slices": (CLOSED, OPEN), "keyless": {0}}, Action.CHECK_KEYS),
        ({"prepare": RESLICED, "drives": [CORDONED]}, Action.SERVE),
        ({"drives": [TO_ERASE]}, Action.GIVE_UP),
        ({"drives": [replace(TO_ERASE, token="newer")]}, Action.SERVE),
        (DOWN | {"members": (LABELLED, ABSENT), "drives": [TO_ERASE, OTHER_MEMBER]}, Action.GIVE_UP),
        (DOWN | {"members": (LABELLED, ABSENT), "drives": [TO_ERASE, OTHER_MEMBER], "state": Used()}, Action.LEAVE),
        (DOWN | {"members": (LABELLED, ABSENT), "drives": [TO_ERASE], "state": Used()}, Action.GIVE_UP),
    ],
    ids=str,
)
def test_what_happens_to_a_group(facts, expected):
    assert action(node_with(**facts)) is expected


@given(
    prepare=st.sampled_from([PREPARE, RESLICED, None]),
    members=st.tuples(*[st.sampled_from(Presence)] * 2),
    slices=st.tuples(*[st.sampled_from(SliceState)] * 2),
    first=st.sampled_from([SERVING, CORDONED, TO_ERASE]),
    in_use=st.sampled_from(
        [
            *({"state": state} for state in (Offered(), Used(), Wiping(claim=CLAIM))),
            {"state": Clean(), "claims": (CLAIM,)},
            *({"pvs": [each]} for each in (pv(), pv(CLAIM), pv(CLAIM, path="/elsewhere"), pv(CLAIM, identity="other"))),
        ]
    ),
)
def test_a_group_that_may_have_data_is_never_taken_down(prepare, members, slices, first, in_use):
    node = node_with(prepare=prepare, members=members, slices=slices, drives=(first, OTHER_MEMBER), **in_use)
    assert action(node) not in (Action.GIVE_UP, Action.REMOVE, Action.RECOVER)
    assert action(node) is not Action.FORGET or set(members) <= {BLANK, ABSENT}


@given(
    sizes=st.lists(st.integers(0, 30_000 * GIB), min_size=1, max_size=24),
    slices=st.integers(1, 256),
    slice_size=st.just(0) | st.integers(4 * MIB, 2000 * GIB),
    encrypt=st.booleans(),
)
def test_the_slices_fit_their_drives_and_leave_no_room_for_more(sizes, slices, slice_size, encrypt):
    found = cut(Layout(slices=slices, slice_size=slice_size, encrypt=encrypt), sizes)
    room = max(min(sizes) // MIB - 3, 0) * len(sizes)
    assert found.extents % len(sizes) == 0
    assert found.count * found.extents <= room
    if slice_size:
        assert (found.count + 1) * found.extents > room
        assert capacity(found.size) >= slice_size
    else:
        assert (found.count, slices * (found.extents + len(sizes)) > room) == (slices, True)
    if fits(found):
        assert found.size + MIB <= found.extents * MIB if encrypt else found.size == found.extents * MIB


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("drives", [1, 2, 3, 24])
def test_a_pv_shows_the_slice_size(drives, encrypt):
    assert capacity(cut(Layout(slice_size=500 * GIB, encrypt=encrypt), [1900 * 10**9] * drives).size) == 500 * GIB


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"prepare": {}}, [(1, None), (1, None)]),
        ({"prepare": {"stripe": True}}, [(2, None)]),
        ({"prepare": {"stripe": True, "minDrives": 3}}, [(2, Obstacle.TOO_FEW)]),
        ({"prepare": {"stripe": True}, "reading": True}, [(2, Obstacle.SETTLING)]),
        ({"prepare": {"stripe": True}, "unrecorded": [GROUP]}, [(2, Obstacle.SETTLING)]),
        ({"prepare": {"sliceSize": "2Gi"}}, [(1, Obstacle.DOES_NOT_FIT), (1, None)]),
        ({"prepare": {"sliceSize": "4Mi"}}, [(1, None), (1, Obstacle.DOES_NOT_FIT)]),
    ],
    ids=str,
)
def test_what_is_built(facts, expected):
    node = node_with(
        **facts | {"prepare": {"encrypt": False} | facts["prepare"]}, blank=[device(5), device(6, 3 * GIB)]
    )
    assert [(len(each.drives), each.obstacle) for each in new_groups.proposals(node)] == expected


@pytest.mark.parametrize(
    ("facts", "awaited"),
    [
        ({}, []),
        ({"drives": [CORDONED]}, []),
        ({"members": (LABELLED, ABSENT)}, [0]),
        ({"members": (Presence.UNREADABLE, LABELLED)}, [1]),
        ({"drives": [TO_ERASE]}, [1]),
        ({"members": (ABSENT, ABSENT)}, []),
        ({"survivors": {"/mnt/fast": [device(0)]}}, []),  # its stripe is whole again
        ({"survivors": {"/mnt/fast": [device(7)]}}, [7]),
        ({"survivors": {"/mnt/fast": [device(5)]}}, []),
        ({"survivors": {"/mnt/other": [device(7)]}}, []),
        ({"members": (LABELLED, ABSENT), "prepare": {"slices": 2}}, []),
    ],
    ids=str,
)
def test_a_new_drive_waits_for_what_is_left_of_a_broken_stripe(facts, awaited):
    (proposal,) = new_groups.proposals(node_with(**facts, blank=[device(5)]))
    assert proposal.awaited == [device(number) for number in awaited]
    assert proposal.obstacle is (Obstacle.SURVIVORS if awaited else None)


@pytest.mark.parametrize(("survivor", "awaited"), [(0, True), (7, False)], ids=["in its stripe", "taken by others"])
def test_a_survivor_that_the_rule_passes_over_is_awaited_only_while_it_is_in_its_stripe(survivor, awaited):
    members = (LABELLED, ABSENT) if awaited else (ABSENT, ABSENT)
    node = node_with(members=members, survivors={"/mnt/fast": [device(survivor)]}, blank=[device(5)])
    pool = replace(node.candidates[0], passed_over={device(survivor).node})
    assert [bool(each.awaited) for each in new_groups.proposals(replace(node, candidates=[pool]))] == [awaited]


@pytest.mark.parametrize(
    ("start", "end", "noise"),
    [(b"\xff", b"\xff", True), (b"\xff", b"", False), (bytes(4100) + b" LVM2 x[5A%r0N*>" + b"\1" * 600, b"\1", False)],
    ids=["noise", "an overwritten start", "a zeroed label"],
)
def test_a_damaged_member_is_not_taken_for_noise(disks, start, end, noise):
    (drive := disks.device(8 * MIB)).write_bytes(start.ljust(8 * MIB - len(end), b"\0") + end)
    assert lvm.contents_of(str(drive), 8 * MIB, look_for_noise=True) == lvm.Contents(noise=noise)


@pytest.mark.parametrize(("slices", "obstacle"), [(3, None), (4, Obstacle.TOO_SMALL_TO_FORMAT)])
def test_no_slices_are_built_that_mkfs_would_refuse(slices, obstacle):
    node = node_with(prepare={"slices": slices}, blank=[device(5)])
    pool = replace(node.candidates[0], settings=node.candidates[0].settings.model_copy(update={"fs_type": "xfs"}))
    assert [each.obstacle for each in new_groups.proposals(replace(node, candidates=[pool]))] == [obstacle]


def test_new_drives_take_over_only_from_a_group_of_their_shape_that_is_wholly_gone():
    def superseded(members, *sizes):
        node = node_with(**DOWN, members=members, blank=[device(5 + n, size) for n, size in enumerate(sizes)])
        return new_groups.superseded(node, next(new_groups.proposals(node)))

    assert superseded((ABSENT, ABSENT), GIB, GIB) == GROUP
    assert not superseded((ABSENT, LABELLED), GIB, GIB)
    assert not superseded((ABSENT, ABSENT), GIB, 2 * GIB)
    assert not superseded((ABSENT, ABSENT), GIB)


def test_a_new_group_gets_the_links_that_pvs_wait_at_and_never_anothers():
    def stem(**facts):
        node = node_with(blank=[device(5)], **facts)
        return new_groups.new_group(node, next(new_groups.proposals(node)), "token").stem

    assert stem(pvs=[pv(CLAIM)]) == "fast-1"
    assert stem(pvs=[pv(CLAIM, path="/mnt/fast/fast-7-0")]) == "fast-7"
    assert stem(others_paths={"/mnt/fast/fast-1-3"}) == "fast-2"


def test_an_adopted_volume_with_no_pv_may_have_had_a_tenant():
    found = with_equal_slices(replace(GROUP, name="localpv-fedcba9876543210"), ("LVM-a", "LVM-b"))
    group, records = plan.adopted(node_with(pvs=[pv(CLAIM, identity=found.slices[0].identity)]), found)
    assert (group.stem, records) == ("fast-1", {found.slices[1].identity: Record(state=Offered())})


def test_only_a_group_with_this_nodes_own_tag_is_adopted():
    def adopted(node="n", folder="/mnt/fast", tag=lvm.tag(GROUP, "n"), name=GROUP.name, more=()):  # noqa: B008
        volumes = {"slice1": "LVM-b", "slice0": "LVM-a"} | dict.fromkeys(more, "LVM-c")
        volumes = {name: lvm.LogicalVolume(uuid) for name, uuid in volumes.items()}
        report = lvm.Report(name=name, tags=[lvm.READY_TAG, tag], members=GROUP.members, volumes=volumes)
        return report.as_group(node, folder)

    assert adopted() == GROUP
    climbing = lvm.tag(replace(GROUP, stem="../../etc"), "n")
    changes = [{"node": "m"}, {"folder": "/mnt/b"}, {"tag": ""}, {"tag": climbing}, {"name": "vg"}, {"more": ["root"]}]
    assert [adopted(**change) for change in changes] == [None] * len(changes)


def test_the_ledger_keeps_a_group(tmp_path):
    ledger = Ledger(tmp_path, Clock())
    ledger.put_group(GROUP)
    assert ledger.save()
    assert Ledger(tmp_path, Clock()).read() == ledger.history


def test_an_idle_agent_loads_no_code_that_prepares_or_destroys():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, agent.main; print(*sys.modules)"], text=True)
    assert "agent.discovery" in loaded
    assert "agent.pools.preparer" not in loaded
    assert "agent.destroy" not in loaded


def test_a_typo_or_a_missing_device_mapper_stops_only_that_class(rig):
    """This test's /dev has no mapper, and only its own loop devices. No other test's have this size."""

    def configure(**more):
        own = {"hostDir": rig.folder, "volumeMode": "Block", "deviceSelector": rule, **more}
        rig.host.configure({"storageClassMap": {rig.storage_class: own, other: {"hostDir": other_folder}}})

    size, other, other_folder = 15 * MIB, f"{rig.storage_class}-other", rig.host.discovery_folder("other")
    rule = {"types": ["loop"], "minSize": size, "maxSize": size, "settleTime": "0s"}
    rig.cluster.add_class(other)
    configure()
    path = rig.folder / rig.disks.device(size).name
    agent = rig.start()
    used = rig.use(path)

    configure(prepare={"encrpyt": True})
    until(lambda: "did you mean encrypt?" in agent.log())
    later = rig.disks.device(size)
    rig.release(used)
    until(lambda: rig.metric("skipped_entries", reason="config-rejected") == 1)
    until(lambda: rig.metric("devices", verdict="waiting") == 1)
    assert is_empty(path)

    configure(prepare={"encrypt": True})
    until(lambda: "its drives cannot be prepared" in agent.log() and " is missing; " in agent.log())
    until(lambda: rig.metric("skipped_entries", reason="not-encrypted") == 1)
    mount = rig.disks.tmpfs(other_folder / "a")
    rig.offered(mount)
    agent.wait_ready("/ready")
    assert [pv.path for pv in rig.volumes()] == [str(mount)]
    assert is_empty(later)


SECOND = with_equal_slices(replace(GROUP, name="localpv-fedcba9876543210"), ("LVM-c", "LVM-d"))


def links_with(pvs, records=None):
    """The first link of each of two groups that were both built as `fast-0`."""
    node = node_with(pvs=pvs)
    second = replace(node.groups[GROUP.name], group=SECOND)
    history = replace(node.history, groups={GROUP.name: GROUP, SECOND.name: SECOND}, volumes=records or {})
    groups = relinked(replace(node, history=history, groups=node.groups | {SECOND.name: second}))
    every_link = [volume.link for group in groups.values() for volume in group.slices]
    assert len(set(every_link)) == len(every_link)
    return [groups[group.name].slices[0].link for group in (GROUP, SECOND)]


def test_the_pvs_decide_where_each_slice_is_linked():
    other = SECOND.slices[0].identity
    assert links_with([]) == ["fast-0-0", "fast-1-0"]
    assert links_with([pv(CLAIM, identity=other), pv(CLAIM, path="/mnt/fast/fast-7-0")]) == ["fast-7-0", "fast-0-0"]
    used_elsewhere = {identity: Record(state=Offered()) for identity in (FIRST, other)}
    assert links_with([pv(CLAIM, identity="dm:absent")], used_elsewhere) == ["fast-1-0", "fast-2-0"]


def test_a_restored_pv_of_another_volume_does_not_keep_a_later_tenants_slice_at_its_path():
    tenant, restored = ClaimRef("db", "data-1", "later"), pv(CLAIM, identity="dm:absent")
    taken = {SECOND.slices[0].identity: Record(state=Offered())}
    its_own = taken | {FIRST: Record(state=Used(claim=CLAIM), claims=(CLAIM,))}
    assert links_with([restored], its_own)[0] == "fast-0-0"
    for claims in (tenant, CLAIM), (CLAIM, tenant), (CLAIM,):
        anothers = taken | {FIRST: Record(state=Used(claim=tenant), claims=claims)}
        assert "fast-0-0" not in links_with([restored], anothers)


def test_the_result_for_a_group_that_was_superseded_meanwhile_is_dropped(tmp_path):
    ledger, ended = Ledger(tmp_path, Clock()), threading.Event()
    workshop = Workshop(tmp_path, "node", SimpleNamespace(clock=Clock()), None, None)
    steps, observer = (
        Steps(Clock(), Operations(Clock(), 1), ended.set, ended.set),
        Observer(Clock(), ended.set, tmp_path, "node"),
    )
    preparer = Preparer(ledger, workshop, observer, steps, Allocator(ledger, None, steps, Clock()), ended.set)
    steps.want("recover")
    steps.start(GROUP.name, "recover", lambda _: Result(None))
    ended.wait()
    preparer.record_results()
    assert (ledger.history.groups, steps.running) == ({}, {})
