"""The inventory, cordons and erases, with the real agent on loop devices. tests/drives has NVMe and partitions."""

import json
import subprocess
import time

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import VOLUMES
from lab.disks import Disks
from lab.wait import stays, until
from tests.agent.rig import CANARY, MIB, has_canary, is_empty, relink, write_canary, writes_to


@pytest.fixture(autouse=True)
def crd(cluster):
    cluster.install_drives_crd()


def not_offered(rig, path):
    until(lambda: not rig.pv(path), f"{path} to be withdrawn")
    stays(lambda: not rig.pv(path), f"{path} is not published", 0.5)


def listed(rig):
    return {drive.status.device for drive in rig.cluster.drives(rig.node)}


def test_each_drive_is_listed_with_its_volumes_or_why_it_is_unused(rig):
    served, with_data = rig.disks.device(12 * MIB), rig.disks.filesystem(12 * MIB)
    rig.configure(deviceSelector={"types": ["loop"], "paths": [str(served), str(with_data)], "settleTime": "0s"})
    rig.start()
    pv = rig.use(rig.folder / served.name)
    until(lambda: rig.drive(served, "Serving").status.claims == (str(pv.claim),))
    drive = rig.drive(served)
    assert (drive.status.volumes, drive.status.classes) == ((pv.name,), (rig.storage_class,))
    assert (drive.status.size, drive.status.health.code, drive.node_uid) == (12 * MIB, "Unknown", rig.node_uid)
    assert not rig.drive(with_data, "Unused", "it has a signature").status.served
    assert rig.metric("drive_state", drive=drive.name, state="Serving") == 1
    table = rig.api.request("get", DRIVES, drive.name, accept="application/json;as=Table;g=meta.k8s.io;v=v1")
    assert table["rows"][0]["cells"][:6] == [drive.name, rig.node, str(served), "12Mi", "Serving", "Unknown"]

    # Neither a cordon nor an erase makes it the agent's.
    rig.ask(with_data, cordoned=True)
    rig.drive(with_data, "Cordoned")
    rig.ask(with_data, retire=True, erase=True)
    assert not rig.drive(with_data, "Retired", "never served").status.erasure
    assert not is_empty(with_data)
    subprocess.run(["dd", "if=/dev/zero", f"of={with_data}", "bs=1M", "count=12", "conv=fsync"], check=True)
    (rig.folder / "rescan").touch()
    until(lambda: rig.metric("devices", verdict="cordoned"))
    rig.ask(with_data)
    rig.offered(rig.folder / with_data.name)


@pytest.mark.parametrize("kind", ["device", "tmpfs"])
def test_a_cordon_withdraws_and_wipes_and_outlasts_a_restart_a_new_name_and_its_object(rig, kind):
    path = rig.add(kind)
    device = path.resolve() if kind == "device" else ""
    rig.start()
    pv = rig.use(path)
    drive = rig.ask(device, cordoned=True)
    rig.drive(device, "Cordoned")
    assert rig.pv(path).phase == "Bound"
    rig.release(pv)
    not_offered(rig, path)
    assert is_empty(path)
    until(lambda: rig.drive(device).status.withdrawn_volumes == (pv.name,))
    assert rig.metric("skipped_entries", reason="cordoned") == 1

    rig.agent.kill()
    rig.cluster.delete(DRIVES, drive.name)
    path = path.rename(rig.folder / "b") if kind == "device" else path
    rig.start()
    again = rig.drive(device, "Cordoned")
    assert (again.name, again.spec.cordoned, again.status.token) == (drive.name, True, rig.drive(device).status.token)
    not_offered(rig, path)

    rig.ask(device)
    assert names.WIPED in rig.offered(path).annotations
    assert rig.drive(device, "Serving").status.token != again.status.token
    rig.ask(device, cordoned=True)
    not_offered(rig, path)


def test_the_crd_may_come_and_go(rig):
    rig.cluster.remove_drives_crd()
    path, other = rig.link(), rig.link("b")
    rig.start()
    rig.offered(path)
    rig.cluster.install_drives_crd()
    rig.ask(path.resolve(), cordoned=True)
    not_offered(rig, path)
    rig.cluster.remove_drives_crd()
    rig.agent.kill()
    rig.start()
    used = rig.use(other)
    rig.release(used)
    rig.offered(other, after=used)
    not_offered(rig, path)
    rig.cluster.install_drives_crd()
    assert rig.drive(path.resolve(), "Cordoned").spec.cordoned


def test_retiring_waits_for_claims_kept_data_and_the_unmount_and_then_erases_everything(rig):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    pv = rig.use(path)
    subprocess.run(["sync", "-f", path], check=True)
    rig.set_policy(pv, "Retain")
    rig.ask(device, retire=True, erase=True)
    rig.drive(device, "Retiring", f"the claim {pv.claim}")
    rig.release(pv)
    rig.drive(device, "Retiring", f"release {pv.name} --wipe")

    # Neither deleting the PV nor handing it on gives the data up.
    rig.delete(pv)
    rig.gone(pv)
    rig.patch(handed_on := rig.held(path), claimRef=None)
    rig.gone(handed_on)
    held = rig.held(path)
    assert "out of service" in held.held
    assert has_canary(path)

    rig.set_policy(held, "Delete")
    rig.drive(device, "Retiring", "is unmounted")
    assert CANARY in device.read_bytes()
    rig.disks.unmount(path)
    drive = rig.drive(device, "Retired")
    erasure = drive.status.erasure
    assert (erasure.method, erasure.bytes_verified, erasure.partitions) == ("zeroes", 32 * MIB, ())
    assert erasure.token == drive.spec.erase
    assert is_empty(device)
    assert drive.name in rig.event(rig.node_uid, "DriveErased")

    rig.cluster.delete(DRIVES, drive.name)
    until(lambda: rig.drive(device, "Retired").uid != drive.uid)
    assert rig.drive(device).status.erasure == erasure
    rig.ask(device, retire=True, erase=True, forget=True)
    until(lambda: str(device) not in listed(rig), "the drive to be forgotten")
    not_offered(rig, rig.link("b", device))


def test_folders_of_a_filesystem_and_data_that_is_out_of_sight_are_not_erased(rig, tmp_path):
    pooled, hidden = rig.disks.filesystem(), rig.disks.device(12 * MIB)
    pool = rig.disks.mount(pooled, tmp_path / "pool")
    write_canary(pool)
    folder, link = rig.disks.bind(pool / "a", rig.folder / "a"), rig.link("b", hidden)
    rig.start()
    rig.offered(folder)
    pv = rig.use(link)
    rig.drive(hidden, "Serving")
    rig.ask(pooled, retire=True, erase=True)
    rig.drive(pooled, "Retired", "may have other data")
    rig.disks.unmount(folder)
    rig.disks.unmount(pool)

    rig.set_policy(pv, "Retain")
    rig.release(pv)
    link.unlink()
    rig.says(link, "Missing", names.HEALTH)
    rig.delete(pv)
    rig.gone(pv)
    rig.ask(hidden, retire=True, erase=True)
    rig.drive(hidden, "Retiring", "nobody gave up")
    stays(lambda: has_canary(hidden) and CANARY in pooled.read_bytes(), "nothing is erased", 1)


def test_an_old_manifest_never_erases_a_drive_that_went_back_into_service(rig):
    device = (path := rig.link()).resolve()
    rig.start()
    rig.offered(path)
    rig.ask(device, retire=True, erase=True)
    saved = rig.drive(device, "Retired")
    assert saved.status.erasure
    rig.ask(device)
    rig.offered(path)
    assert not rig.drive(device, "Serving").status.erasure

    rig.api.patch(DRIVES, saved.name, {"spec": saved.spec.encode()})
    assert not rig.drive(device, "Retired", "before the drive last went into service").status.erasure
    rig.ask(device)
    rig.offered(path)

    # The same, as a whole object that is applied while the agent is down.
    rig.agent.kill()
    writes = writes_to(device)
    rig.cluster.delete(DRIVES, saved.name)
    body = {"apiVersion": DRIVES.api_version, "kind": DRIVES.kind, "metadata": {"name": saved.name}}
    rig.api.create(DRIVES, body | {"spec": saved.spec.encode()})
    rig.start()
    assert not rig.drive(device, "Retired").status.erasure
    assert writes_to(device) == writes


def test_an_erase_asks_the_server_and_not_the_ledger_alone(rig):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    free = rig.offered(path)
    rig.ask(device, retire=True, erase=True)
    rig.drive(device, "Retiring", "is unmounted")
    rig.gone(free)
    rig.cluster.remove_drives_crd()
    rig.disks.unmount(path)
    stays(lambda: not is_empty(device), "nothing is erased without its LocalDrive", 3)
    rig.cluster.install_drives_crd()
    assert rig.drive(device, "Retired").status.erasure
    assert is_empty(device)


def test_a_drive_that_has_gone_is_missing_until_it_is_forgotten(rig, tmp_path):
    bay = Disks(tmp_path / "bay")
    spare, cordoned = bay.device(12 * MIB), rig.link("b").resolve()
    path = rig.link("a", spare)
    rig.start()
    rig.offered(path)
    rig.drive(spare, "Serving")
    rig.ask(cordoned, cordoned=True)
    rig.drive(cordoned, "Cordoned")
    bay.close()
    path.unlink()
    drive = rig.drive(spare, "Missing", "forget")
    assert rig.metric("drive_state", drive=drive.name, state="Missing") == 1
    assert drive.name in rig.event(rig.node_uid, "DriveMissing")

    # A reinstalled node has only the objects to go by.
    rig.agent.kill()
    (rig.host.state_dir / "ledger.json").unlink()
    rig.start()
    until(lambda: rig.metric("drive_state", drive=drive.name, state="Missing"))
    rig.drive(cordoned, "Cordoned")
    assert not [pv for pv in rig.api.items(VOLUMES) if pv["spec"].get("local", {}).get("path") == f"{rig.folder}/b"]
    rig.ask(spare, forget=True)
    until(lambda: not rig.api.get(DRIVES, drive.name), "the drive to be forgotten")
    assert drive.name not in json.loads((rig.host.state_dir / "ledger.json").read_text())["drives"]


def test_an_idle_agent_writes_nothing_and_hears_nothing_of_other_nodes_drives(rig, make_rig, proxy, unique):
    other = make_rig(f"{unique}-b", unique)
    theirs = other.add("device").resolve()
    other.start()
    name = other.drive(theirs, "Serving").name
    other.agent.stop()

    rig.behind(proxy)
    path = rig.add("device")
    rig.start("--discovery-period=100ms")
    rig.settled(path)
    until(lambda: rig.drive(path.resolve(), "Serving").status.volumes)

    def quiet():
        before = len(proxy.requests)
        time.sleep(1)
        return len(proxy.requests) == before

    until(quiet, "the agent to come to rest")
    before, received = len(proxy.requests), proxy.bytes_received
    for index in range(30):
        rig.api.patch(DRIVES, name, {"metadata": {"labels": {"n": str(index)}}})
    stays(lambda: len(proxy.requests) == before)
    assert proxy.bytes_received - received < 3000  # This allows for a bookmark, against 30 KB of updates.


def test_a_replacement_that_was_written_to_and_swapped_out_unseen_is_not_erased(rig):
    own, replacement = rig.disks.device(), rig.disks.device()
    path = rig.link(device=own)
    rig.start()
    rig.use(path)
    relink(path, replacement)
    rig.says(path, "Replaced", names.HEALTH)
    until(lambda: rig.drive(replacement).status.served)
    rig.agent.stop()
    write_canary(replacement)
    relink(path, own)
    rig.start()
    rig.wait(path, lambda pv: not pv.health)
    rig.ask(replacement, retire=True, erase=True)
    rig.drive(replacement, "Retiring", "may have data that nobody gave up")
    assert has_canary(replacement)
