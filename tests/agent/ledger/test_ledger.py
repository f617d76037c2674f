"""The ledger's file, its migrations and the lifecycle. tests/upgrade has the same with the first release's agent."""

import json
import random
import shutil
from dataclasses import replace

import pytest

from agent.ledger.file import Ledger, LedgerError
from agent.ledger.history import FORMAT, History
from agent.ledger.migrations import MIGRATIONS
from agent.volumes.record import Clean, Contents, Offered, Origin, PvRecord, Record, Used, Wiped, WipeDue, Wiping
from common.contract.volume import ClaimRef
from common.runtime.clock import Clock

CLAIM = ClaimRef("db", "data-0", "claim-uid")
PV = {"path": "/mnt/a", "pv_name": "pv", "pv_uid": "pv-uid", "version": 7}
USED = {"state": "used", "claim": {"namespace": "db", "name": "data-0", "uid": "claim-uid"}, "bound": True}
BEGUN = {"pv_uid": "pv-uid", "claim_uid": "claim-uid", "result": ""}
FINISHED = {"wipe": BEGUN | {"result": "zeroed"}, "wiped": "zeroed", "bound": False}


def loaded(folder, document):
    (folder / "ledger.json").write_text(json.dumps(document))
    (ledger := Ledger(folder, Clock())).load()
    return ledger


def format_1(record):
    unset = {"claim": None, "bound": False, "condemned": False, "wipe": None, "wiped": ""}
    node = {"searched": True, "volumes": {"pv-uid": "id"}, "pv_names": ["pv"], "links": {"/mnt/a": "id"}}
    return {"format": 1, "disks": {"id": PV | unset | record}, **node}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"state": "cleared", "wiped": "files"}, {"state": Clean(last_wipe="files"), "origin": Origin.WIPED}),
        ({"state": "offered", "wiped": "files"}, {"state": Offered(last_wipe="files"), "origin": Origin.WIPED}),
        (
            {"state": "offered", "bound": True},
            {
                "state": Offered(holds=Contents.KEPT),
                "claims": (ClaimRef("local-volume-provisioner", "unknown"),),
                "origin": Origin.ACCEPTED,
            },
        ),
        ({"state": "used"}, {"state": Used()}),
        (USED, {"state": Used(claim=CLAIM, holds=Contents.CLAIMS), "claims": (CLAIM,)}),
        (USED | {"bound": False}, {"state": Used(claim=CLAIM)}),
        (USED | {"condemned": True}, {"state": WipeDue(claim=CLAIM), "claims": (CLAIM,)}),
        (USED | {"wipe": BEGUN}, {"state": Wiping(claim=CLAIM), "claims": (CLAIM,)}),
        (
            USED | {"wipe": BEGUN, "condemned": True},
            {"state": Wiping(claim=CLAIM, pv_deleted=True), "claims": (CLAIM,)},
        ),
        (USED | FINISHED, {"state": Wiped(claim=CLAIM, last_wipe="zeroed"), "origin": Origin.WIPED}),
        (
            USED | FINISHED | {"condemned": True},
            {"state": Clean(last_wipe="zeroed"), "pv_uid": "", "origin": Origin.WIPED},
        ),
    ],
)
def test_format_1_opens_whole_and_is_kept(tmp_path, old, new):
    ledger = loaded(tmp_path, format_1(old))
    record = Record(**{key: PV[key] for key in ("path", "pv_name", "pv_uid")} | new)
    terms = {"claim": record.claim, "policy": "Delete", "version": 7} if record.pv_uid else {}
    node = History(pvs={"pv-uid": PvRecord(identity="id", **terms)}, pv_names=("pv",), links={"/mnt/a": "id"})
    assert ledger.history == replace(node, volumes={"id": record}, searched=True)
    for name in "aba":  # enough for each file to have been overwritten
        ledger.put_owner(name, "")
        assert ledger.save()
    assert (ledger.read(), ledger.lost) == (ledger.history, "")
    assert json.loads((tmp_path / "ledger.json").read_text())["format"] == FORMAT
    assert (tmp_path / "ledger.format-1.json").read_text() == json.dumps(format_1(old))


def test_format_2_opens_whole(tmp_path):
    claim = USED["claim"]
    held = PV | {"state": {"name": "used", "claim": claim, "retention": "confirmed"}, "stamp": "claim-uid/2/Retain"}
    group = {"name": "g", "stage": "ready", "host_dir": "/mnt", "stem": "fast-0", "layout": {"encrypt": True}}
    group |= {"members": [], "slice_size": 7, "logical_uuids": ["LVM-a", "LVM-b"]}
    ledger = {"format": 2, "volumes": {"id": held}, "pvs": {"pv-uid": "id"}, "groups": {"g": group}}
    history = loaded(tmp_path, ledger).history
    assert history.volumes["id"].state == Used(claim=CLAIM, retained=True)
    terms = {"claim": CLAIM, "policy": "Retain", "stamp": "claim-uid/2/Retain", "version": 7}
    assert history.pvs == {"pv-uid": PvRecord(identity="id", **terms)}
    slices = [(each.link, each.size, each.encrypted, each.logical_uuid) for each in history.groups["g"].slices]
    assert slices == [("fast-0-0", 7, True, "LVM-a"), ("fast-0-1", 7, True, "LVM-b")]


def test_every_older_format_has_its_migration():
    assert sorted(MIGRATIONS) == list(range(1, FORMAT))


def test_a_ledger_is_not_migrated_without_its_copy(tmp_path):
    (tmp_path / "ledger.format-1.json").mkdir()
    with pytest.raises(LedgerError, match="before migrating"):
        loaded(tmp_path, format_1(USED))


def test_an_unknown_field_is_ignored(tmp_path):
    record = {"state": {"name": "used", "later": 1}, "later": 2}
    ledger = loaded(tmp_path, {"format": FORMAT, "volumes": {"id": record}, "later": 3})
    assert (ledger.history.volumes, ledger.lost) == ({"id": Record(state=Used())}, "")


@pytest.mark.parametrize(
    "document",
    [
        [],
        {"format": 0, "volumes": {}},
        {"format": 1},
        {"format": 1, "disks": {"id": {"state": "new"}}},
        {"format": 1, "disks": []},
        {"format": FORMAT},
        {"format": FORMAT, "volumes": {"id": {"state": {}}}},
        {"format": FORMAT, "volumes": {"id": {"state": {"name": "wiping"}}}},
    ],
)
def test_a_damaged_ledger_is_set_aside(tmp_path, document):
    ledger = loaded(tmp_path, document)
    assert (ledger.history, json.loads((tmp_path / ledger.lost).read_text())) == (History(), document)


def test_each_save_is_whole_whatever_the_last_ones_held(tmp_path):
    """An operator's text can have more spaces in a row than the padding has."""
    chosen, records = random.Random(0), {}
    for _ in range(3):
        ledger = Ledger(tmp_path, Clock())
        ledger.load()
        for _ in range(20):
            records = {key: record for key, record in records.items() if chosen.random() < 0.6}
            records[f'"ü{chosen.randrange(5)}'] = PvRecord(held=" " * chosen.choice([0, 1, 40_000, 100_000]))
            ledger.put_pass({}, records, (), "")
            assert ledger.save() and ledger.read() == ledger.history


def test_a_ledger_can_triple_on_a_full_disk(disks, tmp_path):
    folder = disks.tmpfs(tmp_path / "state", size=1 << 20)
    ledger = Ledger(folder, Clock())

    def save(volumes):
        ledger.put_pass({f"id-{n:04}": Record(state=Clean()) for n in range(volumes)}, {}, (), "")
        return ledger.save()

    assert save(100)
    for volumes in (299, 1, 298):
        with (folder / "filler").open("ab") as filler:  # as a log would, it takes any room that a save sets free
            filler.write(bytes(shutil.disk_usage(folder).free))
        assert save(volumes)
        assert len(ledger.read().volumes) == volumes
    assert not save(3000)
    assert ("No space" in ledger.problem, len(ledger.read().volumes)) == (True, 298)
    assert save(297) and save(296) and len(ledger.read().volumes) == 296


@pytest.mark.parametrize("state", [Clean(), Offered(), Wiped(claim=CLAIM, last_wipe="zeroed")])
def test_only_a_volume_that_was_used_can_be_wiped(state):
    with pytest.raises(ValueError, match="cannot go from"):
        Record(state=state).become(Wiping(claim=CLAIM))
