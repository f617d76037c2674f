"""The decisions about on-demand pools. Real LVM is in tests/drives/test_on_demand.py."""

import itertools
import math
import threading
import uuid
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config.model import Config
from agent.host import lvm
from agent.ledger.file import Ledger
from agent.ledger.history import History
from agent.model.volume import GIB, MIB
from agent.model.wipe import WipeError
from agent.operations import Operations
from agent.pools import allocation
from agent.pools.allocator import Allocator
from agent.pools.facts import GroupFacts, NodeFacts, Result, SliceState
from agent.pools.record import ON_DEMAND_METADATA, Demand, Group, Layout, Member, Order, Slice, Stage
from agent.pools.steps import Steps
from agent.volumes.eligibility import awaits_its_pools_list, is_gone_from_its_pool
from agent.volumes.facts import Snapshot
from agent.volumes.record import Offered, Record
from common.contract import names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.on_demand import offered_bytes, offered_size, provisioner_of
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.clock import Clock

NODE = Node(name="node-1", labels={})
SETTINGS = {"hostDir": "/mnt/fast", "deviceSelector": {"types": ["disk"]}, "prepare": {"onDemand": True}}
CLASSES = {"fast": StorageClass(name="fast", provisioner=provisioner_of("fast"))}
UID = str(uuid.UUID(int=1))
NUMBERS = itertools.count(1000)


def pool(letter, size=10 * GIB, drives=1, encrypt=False, **fields):
    return Group(
        name=f"localpv-{letter * 16}",
        stage=Stage.READY,
        host_dir="/mnt/fast",
        stem=f"fast-{letter}",
        layout=Layout(on_demand=True, stripe=drives > 1, encrypt=encrypt),
        members=tuple(Member(label=f"{letter}{number}", size=size) for number in range(drives)),
        slice_size=0,
        **{"metadata_size": ON_DEMAND_METADATA} | fields,
    )


def volume(group, number, uid=UID, **fields):
    order = Order(claim_uid=uid, mode="Block", access_mode="ReadWriteOnce")
    alike = {"group": group.name, "number": number, "link": f"{group.stem}-{number}", "logical_uuid": f"LVM-{number}"}
    return Slice(**alike, **{"size": 4 * MIB, "encrypted": False, "order": order} | fields)


def claim(size, mode="Block"):
    return Claim(
        namespace="db", name="data", uid=UID, storage_class="fast", size=size, mode=mode, selected_node="node-1"
    )


def pv_of(of, **fields):
    notes = {names.DISK: of.identity, names.POOL: of.group}
    return PersistentVolume(name="pv", uid="pv", version=1, storage_class="fast", path="/", annotations=notes, **fields)


def facts_of(*groups, unlisted=(), records=None, pvs=(), **settings):
    return NodeFacts(
        config=Config.model_validate({"storageClassMap": {"fast": SETTINGS | settings}}),
        history=History(groups={group.name: group for group in groups}, volumes=records or {}),
        pvs=pvs,
        groups={g.name: GroupFacts(group=g, members=(), surveyed=g not in unlisted) for g in groups},
    )


def allocated(node, wanted, troubled=(), settling=()):
    problems = {name: "it has trouble" * (facts.group in (*troubled, *settling)) for name, facts in node.groups.items()}
    demand = Demand(node=NODE, classes=CLASSES, claims=[wanted])
    return allocation.allocate(node, demand, problems, [group.name for group in settling], (), lambda: next(NUMBERS))


def unmade(result):
    return [each for group in result.groups.values() for each in group.unmade]


A, B = pool("a"), pool("b", 20 * GIB)
IN_A, IN_B = replace(A, slices=(volume(A, 1),)), replace(B, slices=(volume(B, 2),))


@given(st.integers(MIB, 1 << 52))
def test_a_node_offers_at_least_95_percent_of_its_room_and_never_more_than_it_has(room):
    room -= room % MIB
    assert 0.95 * room - MIB < offered_bytes(offered_size(room)) <= room


@given(st.integers(4 * MIB, 9 * GIB), st.integers(1, 8), st.booleans())
def test_a_claim_is_rounded_up_by_less_than_a_mib_for_each_drive(size, drives, encrypt):
    (made,) = unmade(allocated(facts_of(pool("a", drives=drives, encrypt=encrypt)), claim(size)))
    assert size <= made.size < size + drives * MIB


@pytest.mark.parametrize(
    ("fs_type", "mode", "size"),
    [("xfs", "Filesystem", 300), ("btrfs", "Filesystem", 109), ("ext4", "Filesystem", 4), ("xfs", "Block", 4)],
)
def test_a_small_claim_gets_the_least_that_its_filesystem_needs(fs_type, mode, size):
    (made,) = unmade(allocated(facts_of(A, B, fsType=fs_type), claim(1, mode)))
    assert (made.size, made.group) == (size * MIB, B.name)


@pytest.mark.parametrize(("metadata", "limit"), [(ON_DEMAND_METADATA, 1024), (MIB, 256)])
def test_a_pool_refuses_a_claim_beyond_its_limit(metadata, limit):
    def with_volumes(count):
        return facts_of(replace(A, metadata_size=metadata, slices=tuple(volume(A, n, "other") for n in range(count))))

    assert unmade(allocated(with_volumes(limit - 1), claim(1)))
    full = allocated(with_volumes(limit), claim(1))
    assert not unmade(full) and not full.room_in(A.name)
    assert f"its limit of {limit} volumes; delete a claim there, or add a drive" in full.refused[UID][1]
    assert f"its limit of {limit} volumes" in full.obstacle(A.name)


def of_one_pod(node, *wishes, troubled=()):
    uids = tuple(f"uid-{number}" for number in range(len(wishes)))
    claims = [
        replace(claim(size * GIB), uid=uid, storage_class=name, together=uids)
        for uid, (name, size) in zip(uids, wishes, strict=True)
    ]
    classes = {name: StorageClass(name=name, provisioner=provisioner_of(name)) for name, _ in wishes}
    demand = Demand(node=NODE, classes=classes, claims=claims)
    problems = {name: "it has trouble" * (name in troubled) for name in node.groups}
    return allocation.allocate(node, demand, problems, (), (), lambda: next(NUMBERS))


def test_a_pods_claims_are_packed_if_they_do_not_fit_in_the_pools_with_the_most_room():
    large, small = pool("a", 101 * GIB), pool("b", 61 * GIB)
    result = of_one_pod(facts_of(large, small), ("fast", 60), ("fast", 50), ("fast", 50))
    assert sorted((each.group, each.size // GIB) for each in unmade(result)) == [
        *[(large.name, 50)] * 2,
        (small.name, 60),
    ]


def test_a_pod_gets_no_pv_until_all_its_volumes_are_made_and_is_refused_whole_if_one_cannot_be():
    first, second = volume(A, 1, "uid-0", size=9 * GIB), volume(B, 2, "uid-1", size=9 * GIB)
    with_first, wishes = replace(A, slices=(first,)), [("fast", 9)] * 2

    waiting = of_one_pod(facts_of(with_first, replace(B, unmade=(second,))), *wishes)
    assert (set(waiting.wanted), 1 in waiting.put_off, waiting.refused) == ({1, 2}, True, {})
    made = of_one_pod(facts_of(with_first, replace(B, slices=(second,))), *wishes)
    assert (set(made.wanted), made.put_off) == ({1, 2}, set())

    failed = of_one_pod(facts_of(with_first, B), *wishes, troubled=[B.name])
    assert (failed.put_off, set(failed.refused), failed.would_fit) == ({1}, {"uid-0", "uid-1"}, {"uid-0"})
    assert "its pod's claim data cannot be served there: the pool" in failed.refused["uid-0"][1]

    # A volume that may have had a PV already is not taken from its claim.
    published = facts_of(with_first, B, records={first.identity: Record(state=Offered())})
    late = of_one_pod(published, *wishes, troubled=[B.name])
    assert (late.put_off, set(late.refused)) == (set(), {"uid-1"})


class CannotGrow:
    def survey(self, group, drives):
        return Result(group, volumes=group.slices)

    def grow(self, group, drives, volume):
        raise WipeError("lvextend exited with 5")


def test_a_growth_that_fails_or_cannot_begin_is_told_for_its_volume(tmp_path):
    (growing,), clock, ended = IN_A.slices, Clock(), threading.Semaphore(0)
    ledger, steps = Ledger(tmp_path, clock), Steps(clock, Operations(clock, 1), ended.release, ended.release)
    allocator = Allocator(ledger, CannotGrow(), steps, clock)
    pv = pv_of(growing, phase="Bound", claim=ClaimRef("db", "data", UID), capacity=growing.size)
    demand = Demand(node=NODE, classes=CLASSES, claims=[replace(claim(GIB), volume=pv.name)])

    def allocate():
        allocator.take_in_surveys([pv])
        node = facts_of(ledger.history.groups[A.name], pvs=[pv])
        facts = replace(node.groups[A.name], slices={1: SliceState.OPEN}, sizes={1: growing.size})
        return allocator.allocate(replace(node, groups={A.name: facts}), demand)

    ledger.put_group(IN_A)
    for _ in "survey", "grow":
        node, found = allocate()
        assert not found.growth_problems.get(growing.identity)
        allocator.work_on(node, node.groups[A.name])
        assert ended.acquire(timeout=60)
        for _, key, result in steps.collect():
            allocator.record(A.name, key, result)
    assert "lvextend exited with 5" in allocate()[1].growth_problems[growing.identity]

    # Its space was promised before someone used LVM by hand.
    blocked = replace(ledger.history.groups[A.name], has_unknown_bytes=True)
    found = allocation.allocate(facts_of(blocked, pvs=[pv]), demand, {A.name: "by hand"}, (), (), None)
    assert (blocked.slices[0].size, found.growth_problems) == (GIB, {growing.identity: "by hand"})


def test_a_refusal_tells_which_claims_had_room_in_their_own_class():
    classes = {"fast": SETTINGS, "logs": SETTINGS | {"hostDir": "/mnt/logs"}}
    node = facts_of(A, replace(B, host_dir="/mnt/logs"))
    node = replace(node, config=Config.model_validate({"storageClassMap": classes}))
    result = of_one_pod(node, ("fast", 6), ("fast", 6), ("logs", 1))
    assert (unmade(result), len(result.refused), result.would_fit) == ([], 3, {"uid-2"})


@pytest.mark.parametrize(
    ("of_claim", "of_class", "words"),
    [
        ({}, {"waits_for_pod": False}, "volumeBindingMode: WaitForFirstConsumer"),
        ({"selector": {"matchLabels": {"a": "b"}}}, {}, "it has a selector"),
        ({"attributes_class": "gold"}, {}, "volumeAttributesClassName"),
        ({}, {"topologies": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]}, "allowedTopologies"),
    ],
)
def test_a_claim_that_may_not_be_served_here_is_told_why(of_claim, of_class, words):
    classes = {"fast": replace(CLASSES["fast"], **of_class)}
    demand = Demand(node=NODE, classes=classes, claims=[replace(claim(1), **of_claim)])
    result = allocation.allocate(facts_of(A), demand, {A.name: ""}, (), (), lambda: next(NUMBERS))
    ((_, why),) = *result.unserved, *result.refused.values()
    assert words in why and not unmade(result)


def test_a_claim_waits_for_a_pool_that_is_being_listed_but_not_for_one_whose_listing_fails():
    node, large = facts_of(A, B, unlisted=[B]), claim(15 * GIB)
    assert not allocated(node, large, settling=[B]).refused
    assert "it has trouble" in allocated(node, large, troubled=[B]).refused[UID][1]


def test_a_claim_gets_no_second_volume_while_the_pool_of_its_first_is_being_listed():
    result = allocated(facts_of(IN_A, B, unlisted=[IN_A]), claim(1), settling=[IN_A])
    assert (unmade(result), list(result.wanted)) == ([], [1])


def test_a_claim_gets_no_second_volume_once_its_first_has_a_pv_for_it():
    published = pv_of(IN_A.slices[0], claim=ClaimRef("db", "data", UID))
    assert not unmade(allocated(facts_of(IN_A, B, pvs=[published]), claim(1), troubled=[IN_A]))
    assert unmade(allocated(facts_of(IN_A, B), claim(1), troubled=[IN_A]))


def test_of_two_volumes_for_one_claim_only_one_is_wanted():
    offered = {IN_B.slices[0].identity: Record(state=Offered())}
    assert list(allocated(facts_of(IN_A, IN_B), claim(1)).wanted) == [1]
    assert list(allocated(facts_of(IN_A, IN_B, records=offered), claim(1)).wanted) == [2]


@pytest.mark.parametrize(
    ("before", "has_strangers", "is_zeroed_again"),
    [
        (A, False, False),
        (A, True, True),
        (IN_A, False, True),
        (replace(A, spent=(volume(A, 1),)), False, True),
        (replace(A, spent=(volume(A, 1, order=None, is_placeholder=True),)), False, True),
        (replace(A, spent=(volume(A, 1, was_cleared=True),)), False, False),
        (replace(A, unmade=(volume(A, 1),)), False, False),
    ],
)
def test_free_space_is_zeroed_again_if_a_volume_went_without_being_cleared(before, has_strangers, is_zeroed_again):
    after, _ = allocation.surveyed(before, Result(before, has_strangers=has_strangers), ())
    assert after == replace(A, has_unknown_bytes=is_zeroed_again)


@pytest.mark.parametrize(
    ("group", "is_listed", "is_gone", "awaits"),
    [(A, True, True, False), (A, False, False, True), (IN_A, True, False, False), (IN_A, False, False, False)],
)
def test_a_volume_that_the_ledger_lacks_is_gone_only_once_lvm_has_said_so(group, is_listed, is_gone, awaits):
    node, pv = facts_of(group), pv_of(IN_A.slices[0])
    listed = frozenset([A.name] * is_listed)
    snapshot = Snapshot(node=NODE, config=node.config, history=node.history, entries=(), listed_pools=listed)
    assert (is_gone_from_its_pool(pv, snapshot), awaits_its_pools_list(pv, snapshot)) == (is_gone, awaits)


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_pool_is_read_back_from_its_tags(encrypt):
    group = pool("a", drives=2, encrypt=encrypt)
    made = volume(group, 10**14, size=9 * MIB, encrypted=encrypt)
    listed = {
        f"slice{made.number}": lvm.LogicalVolume(made.logical_uuid, (9 + encrypt) * MIB, [lvm.order_tag(made.order)])
    }
    tags = [lvm.tag(group, NODE.name), lvm.READY_TAG]
    report = lvm.Report(name=group.name, tags=tags, members=group.members, volumes=listed, metadata_size=8 * MIB)
    assert report.as_group(NODE.name, group.host_dir) == replace(group, slices=(made,))
    with_a_stranger = replace(report, volumes=listed | {"by-hand": lvm.LogicalVolume("LVM-x")})
    assert (with_a_stranger.own_volumes(group), with_a_stranger.volumes_of(group)) == ((made,), None)


def test_a_step_that_is_wanted_again_too_soon_says_when_it_is_due():
    steps = Steps(clock := Clock(), Operations(clock, 1), lambda: None, lambda: None)
    (step := steps.want("survey")).count(None)
    assert steps.end_pass() == math.inf
    step.not_before += 3600
    steps.want("survey")
    assert (steps.end_pass(), steps.end_pass()) == (step.not_before, math.inf)
