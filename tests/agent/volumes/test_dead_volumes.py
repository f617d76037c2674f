"""The real agent beside the real controller: a claim is given up only if its data cannot be read."""

import subprocess

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, NODES
from lab.disks import Disks
from lab.process import Program
from lab.wait import stays, until
from tests.agent.rig import has_canary, write_canary

pytestmark = pytest.mark.slow


@pytest.fixture
def controller(rig, cluster, tmp_path):
    cluster.install_drives_crd()
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    rig.api.request("patch", NODES, rig.node, subresource="status", body=ready)
    flags = [f"--storageclass-names={rig.storage_class}", "--replace-dead-after=1s", "--max-missing-fraction=1"]
    environment = {"KUBECONFIG": str(rig.plane.kubeconfig), "MY_NAMESPACE": cluster.namespace}
    program = Program(["local-volume-node-cleanup", *flags], tmp_path / "cleanup.log", environment)
    program.wait_ready()
    yield program
    program.kill()


@pytest.fixture
def removable(tmp_path):
    """Closing this detaches its devices."""
    disks = Disks(tmp_path / "removable")
    yield disks
    disks.close()


def used_drive(rig, disks):
    path = rig.disks.mount(device := disks.filesystem(), rig.folder / "a")
    rig.start("--discovery-period=200ms")
    bound = rig.use(path)
    until(lambda: rig.drive(device).status.claims)
    return path, bound


def claim_exists(rig, pv):
    return (claim := rig.api.get(CLAIMS, pv.claim.name, pv.claim.namespace)) and "deletionTimestamp" not in claim[
        "metadata"
    ]


def is_kept(rig, pv):
    stays(lambda: claim_exists(rig, pv), "the claim is kept", 3)
    where = (f"--kubeconfig={rig.plane.kubeconfig}", f"--namespace={pv.claim.namespace}")
    told = subprocess.run(["kubectl-localpv", *where, "replace", f"pvc/{pv.claim.name}", "--yes"], capture_output=True)
    assert (told.returncode, b"--force" in told.stderr) == (1, True), told
    assert claim_exists(rig, pv)


def test_an_unmounted_drive_is_dead_only_once_it_is_detached(rig, controller, removable):
    path, bound = used_drive(rig, removable)
    rig.disks.unmount(path)
    rig.says(path, "still attached", names.RECOVERABLE)
    is_kept(rig, bound)
    removable.close()
    until(lambda: not claim_exists(rig, bound), "the claim to be given up", timeout=180)


@pytest.mark.parametrize("mount_dir", ["absent", "empty"])
def test_a_typo_in_mount_dir_gives_up_nothing(rig, controller, removable, mount_dir):
    path, bound = used_drive(rig, removable)
    rig.configure(mountDir=rig.host.discovery_folder("typo") if mount_dir == "empty" else rig.host.folder / "typo")
    rig.wait(path, lambda pv: pv.health.code == ("Unknown" if mount_dir == "absent" else "Missing"))
    is_kept(rig, bound)
    rig.configure()
    rig.wait(path, lambda pv: not pv.health and names.RECOVERABLE not in pv.annotations)
    assert has_canary(path)


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_a_replacement_that_has_been_filled_again_is_not_dead(rig, request, cluster, removable, kind):
    cluster.install_drives_crd()
    if kind == "mount":
        path, bound = used_drive(rig, removable)
        rig.disks.unmount(path)
    else:
        path = rig.link(device=(device := removable.device()))
        rig.start("--discovery-period=200ms")
        bound = rig.use(path)
        until(lambda: rig.drive(device).status.claims)
        path.unlink()
    removable.close()
    rig.mount(kind="ext4") if kind == "mount" else rig.link()
    rig.wait(path, lambda pv: pv.health.code == "Replaced" and names.RECOVERABLE not in pv.annotations)
    write_canary(path)
    rig.says(path, "written", names.RECOVERABLE)
    request.getfixturevalue("controller")
    is_kept(rig, bound)
    assert has_canary(path)


def test_a_disk_that_was_only_moved_to_another_path_is_not_dead(rig, controller):
    path = rig.link()
    rig.start()
    bound = rig.use(path)
    moved = path.rename(rig.folder / "b")
    rig.says(path, str(moved), names.RECOVERABLE)
    is_kept(rig, bound)


def test_a_folder_that_an_empty_one_of_the_same_filesystem_has_replaced_is_not_dead(rig, controller):
    top = rig.disks.mount(rig.disks.filesystem(), rig.host.folder / "filesystem")
    path = rig.disks.bind(top / "one", rig.folder / "a")
    rig.start("--discovery-period=200ms")
    bound = rig.use(path)
    rig.disks.unmount(path)
    rig.disks.bind(top / "two", path)
    rig.says(path, "Replaced", names.HEALTH)
    is_kept(rig, bound)


@pytest.mark.slow
def test_a_frozen_filesystem_is_not_dead(rig, controller):
    path = rig.mount(kind="ext4")
    rig.start("--discovery-period=300ms", "--health-check-period=1s")
    bound = rig.use(path)
    subprocess.run(["fsfreeze", "--freeze", path], check=True)
    try:
        rig.says(path, "has not answered", names.HEALTH)
        is_kept(rig, bound)
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", path], check=True)
