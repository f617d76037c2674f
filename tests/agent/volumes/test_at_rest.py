"""Which volumes a pass may leave out. The model compares each such pass with a whole one, but has no overlaps."""

from dataclasses import replace

import pytest

from agent.config.model import Config
from agent.ledger.history import History
from agent.model.volume import Entry, Sample
from agent.volumes import manifest
from agent.volumes.at_rest import AtRest
from agent.volumes.catch_up import catch_up
from agent.volumes.facts import Snapshot
from agent.volumes.pairing import pair
from agent.volumes.plan import plan
from agent.volumes.record import PvRecord, Record, Used
from common.contract import names
from common.contract.conditions import Condition
from common.contract.objects import Claim
from tests.agent.volumes.test_plan import CLAIM, NODE, PAIRS, SDA, SDB, A, B, record_of, terms_of, volume


def entry(path, disk):
    return Entry(storage_class="fast-disks", name=path.rpartition("/")[2], host_path=path, path=path, volume=disk)


def resting(disk):
    """A node whose one volume is bound, and needs nothing."""
    pv = volume("Bound", disk=disk, path=A)
    node = Snapshot(
        node=NODE,
        config=Config.model_validate({"storageClassMap": {"fast-disks": {"hostDir": "/mnt/fast"}}}),
        history=History(volumes={disk.identity: record_of(pv)}, pvs=terms_of(pv, spent=True)),
        entries=[entry(A, disk)],
        pvs=[pv],
    )
    at_rest = AtRest()
    for _ in range(4):
        node = replace(node, history=catch_up(at_rest.leave_out(node)))
        (step,) = map(plan, pair(node))
        if not at_rest.take_in([step]):
            assert at_rest.leave_out(node).at_rest == {disk.identity: pv.uid}
            return at_rest, node
        changes = manifest.patch(step, step.action, Condition()).get("metadata", {})
        pv = replace(pv, **{key: getattr(pv, key) | changed for key, changed in changes.items()})
        node = replace(node, pvs=[pv])
    raise AssertionError(f"it does not come to rest: {step}")


@pytest.mark.parametrize(("one", "other", "overlap"), PAIRS.values(), ids=PAIRS)
def test_a_new_entry_is_planned_beside_a_resting_volume_only_if_they_overlap(one, other, overlap):
    for old, new in (one, other), (other, one):
        at_rest, node = resting(old)
        planned = pair(at_rest.leave_out(replace(node, entries=[*node.entries, entry(B, new)])))
        assert {facts.path: facts.overlaps for facts in planned} == ({A: "", B: A} if overlap else {B: ""})


def with_record(node, **fields):
    volumes = {**node.history.volumes, "missing": Record(state=Used(), **fields)}
    return replace(node, history=replace(node.history, volumes=volumes))


def with_pv(node, **fields):
    return replace(node, pvs=[*node.pvs, volume("Released", **{"disk": SDB, "path": B} | fields)])


ASKS_FOR_MORE = Claim(namespace="db", name=CLAIM.name, uid=CLAIM.uid, storage_class="fast-disks", size=2 * SDA.size)
CHANGES = {
    "another volume's PV": (with_pv, False),
    "another volume's record": (lambda node: with_record(node, path=B, marks=SDB.marks), False),
    "a second PV for it": (lambda node: with_pv(node, disk=SDA), True),
    "a second PV at its path": (lambda node: with_pv(node, path=A, uid="second"), True),
    "a PV that it was the original of": (lambda n: with_pv(n, annotations={names.REPLACED_DISK: SDA.identity}), True),
    "a missing volume that had its path": (lambda node: with_record(node, path=A), True),
    "a missing volume that lay on it": (lambda node: with_record(node, lies_on=(SDA.marks,)), True),
    "a record of a PV for it": (
        lambda n: replace(n, history=replace(n.history, pvs={**n.history.pvs, "new": PvRecord(identity=SDA.identity)})),
        True,
    ),
    "its PV is released": (lambda node: replace(node, pvs=[replace(node.pvs[0], phase="Released")]), True),
    "its PV has gone": (lambda node: replace(node, pvs=[]), True),
    "another disk at its path": (lambda node: replace(node, entries=[entry(A, SDB)]), True),
    "a new sample of it": (lambda node: replace(node, samples={SDA.marks: Sample(digest="new")}), True),
    "its claim asks for more": (lambda node: replace(node, claims={CLAIM.uid: ASKS_FOR_MORE}), True),
    "a reboot": (lambda node: replace(node, boot_id="next"), True),
}


@pytest.mark.parametrize(("change", "wakes"), CHANGES.values(), ids=CHANGES)
def test_what_ends_a_rest(change, wakes):
    at_rest, node = resting(SDA)
    assert (SDA.identity in at_rest.leave_out(change(node)).history.volumes) == wakes
