"""`drives`, `cordon`, `uncordon`, `retire` and `forget`, against the real agent on loop devices."""

import json
from contextlib import closing

import pytest
import yaml

from common.contract.drive import DRIVES
from lab.disks import Disks
from lab.wait import until
from tests.agent.rig import MIB, Rig, has_canary, is_empty
from tests.plugin.sandbox import Keyboard


@pytest.fixture
def rig(sandbox, plane, cluster, disks, tmp_path):
    cluster.install_drives_crd()
    node = sandbox.node("a", agent=False)
    cluster.add_class(node)
    with closing((rig := Rig(plane, cluster, disks, tmp_path / "host", node)).host):
        yield rig


def listed(sandbox, rig, *flags):
    answer = json.loads(sandbox.run("drives", "--node", rig.node, "-ojson", *flags).ok)
    return {item["device"]: item for item in answer["items"]}


def test_without_the_crd_the_plugin_gives_the_command_that_installs_it(sandbox, cluster, request):
    cluster.remove_drives_crd()
    for command in ["drives"], ["cordon", "node/a"], ["explain", "drive/a"]:
        assert "apply -k deploy/manifests/crd" in (error := sandbox.run(*command).error)
    assert sandbox.run("list").status == 0
    assert sandbox.shell(f"cd {request.config.rootpath}; {error.partition('run: ')[2]}").ok
    until(lambda: sandbox.run("drives").status == 0, "the CRD to be served")


def test_drives_shows_what_is_served_and_why_the_rest_is_not(sandbox, rig):
    served, with_data = rig.disks.device(12 * MIB), rig.disks.filesystem(12 * MIB)
    rig.configure(deviceSelector={"types": ["loop"], "paths": [str(served), str(with_data)], "settleTime": "0s"})
    rig.start()
    pv = rig.offered(rig.folder / served.name)
    until(lambda: rig.drive(served, "Serving").status.volumes)
    unused = rig.drive(with_data, "Unused", "it has a signature")

    items = listed(sandbox, rig)
    expected = {"name": rig.drive(served).name, "node": rig.node, "sizeBytes": 12 * MIB, "state": "Serving"}
    expected |= {"reason": "", "health": "Unknown", "volumes": [pv.name], "model": "", "serial": ""}
    assert expected.items() <= items[str(served)].items()
    assert items[str(with_data)]["reason"] == unused.status.reason
    assert list(listed(sandbox, rig, "--class", rig.storage_class)) == [str(served)]
    assert pv.name in sandbox.run("drives", "--node", rig.node, "-owide").ok
    assert sandbox.run("drives", "--node", "x) or (y").err == "No drives found.\n"
    assert list(sandbox.explain(f"drive/{unused.name}")) == ["DriveUnused"]
    assert "never served" in sandbox.run("retire", f"drive/{unused.name}", "--erase", "--yes").error

    report = sandbox.run("retire", f"node/{rig.node}", "--erase", "--wait", "--yes").ok
    assert unused.name not in report
    assert (rig.drive(with_data).status.state, is_empty(with_data)) == ("Unused", False)


def test_a_cordon_by_pv_shows_in_list_and_explain_and_is_undone_by_the_same_name(sandbox, rig):
    path, other = rig.link(), rig.link("b")
    rig.start()
    pv, untouched = rig.offered(path), rig.settled(other)
    until(lambda: rig.drive(path.resolve()).status.volumes)
    name = rig.drive(path.resolve()).name

    assert sandbox.run("cordon", f"pv/{pv.name}").ok == f"{name} is Cordoned\n"
    until(lambda: rig.drive(path.resolve()).status.withdrawn_volumes)
    for command in "list", "capacity":
        assert f"no volume is offered on {name} (Cordoned)" in sandbox.run(command, "--node", rig.node).err
    assert "DriveCordoned" in sandbox.explain(f"node/{rig.node}")
    remedy = sandbox.explain(f"pv/{pv.name}")["DriveCordoned"]["remedies"][0]["command"]
    assert f"uncordon drive/{name}" in remedy

    assert sandbox.run("uncordon", f"pv/{pv.name}").ok == f"{name} is Serving\n"
    rig.offered(path)
    assert rig.pv(other) == untouched


def test_retire_names_the_claims_asks_before_an_erase_and_prints_its_record(sandbox, rig):
    device = (path := rig.link()).resolve()
    rig.start()
    pv = rig.use(path)
    until(lambda: rig.drive(device).status.claims)
    target = f"drive/{rig.drive(device).name}"

    assert f"Claims that are still on it: {pv.claim}" in sandbox.run("retire", target).ok
    assert "only a missing or retired drive" in sandbox.run("forget", target).error
    assert "--yes" in sandbox.run("retire", target, "--erase").error
    assert "not yes" in sandbox.run("retire", target, "--erase", keyboard=Keyboard("n\n")).error
    assert not rig.drive(device).spec.erase
    assert "is not retired after" in sandbox.run("retire", target, "--erase", "--wait", "--timeout=1s", "-y").error
    assert has_canary(path)

    rig.release(pv)
    assert f"{12 * MIB} bytes read as zero" in sandbox.run("retire", target, "--erase", "--wait").ok
    items = yaml.safe_load(sandbox.run("drives", "--node", rig.node, "-oyaml").ok)["items"]
    (record,) = [item["erasure"] for item in items if item["erasure"]]
    assert (record["method"], record["bytesVerified"], record["scope"]) == ("zeroes", 12 * MIB, "WholeDrive")
    assert record["time"] in sandbox.run("uncordon", target).ok
    rig.offered(path)


def test_an_erase_is_not_asked_for_if_the_drive_went_back_into_service_during_the_question(sandbox, rig):
    device = (path := rig.link()).resolve()
    rig.start()
    rig.offered(path)
    target = f"drive/{rig.drive(device, 'Serving').name}"

    def cordon_and_uncordon():
        assert sandbox.run("cordon", target).ok
        assert sandbox.run("uncordon", target).ok

    answer = sandbox.run("retire", target, "--erase", keyboard=Keyboard("y\n", cordon_and_uncordon))
    assert "changed meanwhile" in answer.err
    assert not rig.drive(device, "Serving").spec.retire


def test_a_missing_drive_is_explained_and_forgotten(sandbox, rig, tmp_path):
    bay = Disks(tmp_path / "bay")
    path = rig.link("a", device := bay.device(12 * MIB))
    rig.start("--discovery-period=200ms")
    rig.offered(path)
    name = rig.drive(device, "Serving").name
    bay.close()
    path.unlink()
    until(lambda: (status := rig.drive(device, "Missing").status) and not status.volumes)

    assert f"{name} (Missing)" in sandbox.run("list", "--node", rig.node).err
    assert sandbox.shell(sandbox.explain(f"drive/{name}")["DriveMissing"]["remedies"][0]["command"]).ok
    assert not rig.api.get(DRIVES, name)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("a", "is not drive/NAME, pv/NAME or node/NAME"),
        ("pvc/a", "is not drive/NAME"),
        ("drive/a,b", "is not drive/NAME"),
        ("drive/absent", "there is no drive absent"),
        ("pv/absent", "no drive has or had the PV absent"),
        ("node/absent", "no agent serves a drive on a node absent"),
    ],
)
def test_a_bad_target_is_refused(sandbox, cluster, target, error):
    cluster.install_drives_crd()
    assert error in sandbox.run("retire", target).error
