"""An agent never answers for a drive that another installation or another node serves."""

import json
import shutil
import subprocess

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from lab.wait import stays, until
from tests.agent.rig import MIB, Rig, has_canary, is_empty

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def crd(cluster):
    cluster.install_drives_crd()


@pytest.fixture
def second(rig, cluster, tmp_path):
    """Another installation on the same node."""
    cluster.add_class(storage_class := f"{rig.node}-second")
    second = Rig(rig.plane, cluster, rig.disks, tmp_path / "second", rig.node, storage_class)
    yield second
    second.host.close()
    assert not any("Traceback" in agent.log() for agent in second.host.agents)


def start_second(second):
    second.start("--leader-elect-resource-name=second", "--discovery-period=200ms")


def retire_and_wait(rig, drive):
    command = ["kubectl-localpv", f"--kubeconfig={rig.plane.kubeconfig}", "retire", f"drive/{drive.name}"]
    return subprocess.Popen([*command, "--erase", "--wait", "--yes"], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kind", ["device", "mount"])
@pytest.mark.parametrize("first_to_start", ["the one that serves it", "the other"])
def test_only_the_installation_that_serves_a_drive_writes_its_object(rig, second, kind, first_to_start):
    device = rig.disks.filesystem()
    if first_to_start == "the other":
        start_second(second)
        rig.drive(device, "Unused")
    if kind == "device":
        device.write_bytes(bytes(32 * MIB))
    path = rig.link(device=device) if kind == "device" else rig.disks.mount(device, rig.folder / "a")
    rig.start("--discovery-period=200ms")
    bound = rig.use(path)
    if first_to_start != "the other":
        start_second(second)
    until(lambda: rig.drive(device, "Serving").status.claims)
    drive = rig.drive(device)
    stays(lambda: rig.drive(device).version == drive.version, "nobody writes it again", 1.5)

    with retire_and_wait(rig, drive) as retiring:
        try:
            rig.drive(device, "Retiring", bound.claim.name)
            stays(lambda: retiring.poll() is None and rig.drive(device).status.state == "Retiring", seconds=1.5)
            assert has_canary(path)
            rig.release(bound)
            until(lambda: not rig.pv(path))
            rig.disks.unmount(path)
            assert retiring.wait(60) == 0
        finally:
            retiring.kill()
    assert rig.drive(device, "Retired").status.erasure
    assert is_empty(device)


def test_an_installation_that_once_served_a_drive_does_not_answer_for_it_while_its_new_one_is_down(rig, second):
    link = rig.link(device=(device := rig.disks.device()))
    rig.start("--discovery-period=200ms")
    free = rig.offered(link)
    rig.drive(device, "Serving")
    link.unlink()
    rig.gone(free)
    start_second(second)
    second.use(path := second.link(device=device))
    until(lambda: rig.drive(device).status.claims)
    second.agent.kill()
    drive = rig.ask(device, retire=True, erase=True)
    status = rig.api.get(DRIVES, drive.name)["status"]
    stays(lambda: rig.api.get(DRIVES, drive.name)["status"] == status, "only the second may answer", 2)
    assert (status["state"], has_canary(path)) == ("Serving", True)


def test_a_drive_that_another_node_uses_is_not_called_retired_or_erased(make_rig, rig):
    path = rig.disks.mount(device := rig.disks.filesystem(), rig.folder / "a")
    rig.start("--discovery-period=200ms")
    free = rig.offered(path)
    rig.drive(device, "Serving")
    rig.disks.unmount(path)
    rig.gone(free)
    other = make_rig(f"{rig.node}-other", rig.storage_class)
    other.start()
    bound = other.use(moved := other.disks.mount(device, other.folder / "a"))
    other.disks.unmount(moved)
    other.says(moved, "Missing", names.HEALTH)
    rig.ask(device, retire=True, erase=True)
    rig.drive(device, "Retiring", bound.name)
    assert has_canary(other.disks.mount(device, moved))


@pytest.mark.parametrize("written_by", ["this version", "a version that recorded no node"])
def test_a_ledger_from_another_node_does_not_make_the_agent_write_that_nodes_objects(make_rig, rig, written_by):
    link = rig.link(device=(device := rig.disks.device()))
    rig.start()
    rig.use(link)
    until(lambda: rig.drive(device).status.claims)
    drive = rig.drive(device)
    rig.agent.kill()
    clone = make_rig(f"{rig.node}-clone", rig.storage_class)
    ledger = shutil.copy(rig.host.state_dir / "ledger.json", clone.host.state_dir / "ledger.json")
    if written_by != "this version":
        document = json.loads(ledger.read_text())
        del document["node"]
        ledger.write_text(json.dumps(document))
    clone.start("--discovery-period=200ms")
    assert clone.drive(device).name != drive.name
    assert rig.drive(device) == drive
