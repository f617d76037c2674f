"""With unknownData: Wipe, what would be held or read whole for its unknown data is wiped, and nothing else is."""

import shutil
import subprocess

import pytest

from common.contract import names
from common.kube.resources import NODES
from lab.wait import stays, until
from tests.agent.rig import MIB, has_canary, is_empty, write_canary


@pytest.fixture
def rig(rig):
    rig.configure(unknownData="Wipe")
    return rig


def test_new_volumes_are_wiped_before_their_first_offer(rig, history):
    with_data = [rig.mount("files"), rig.link("middle"), rig.link("filesystem", rig.disks.filesystem())]
    adopted, blank_mount, blank_device = rig.mount("adopted"), rig.mount("blank"), rig.link("zero")
    for path in (*with_data, adopted):
        write_canary(path)
    old = rig.upstream_pv(f"{rig.node}-old", adopted)
    told = subprocess.check_output(
        [
            "local-volume-provisioner",
            "--check",
            f"--config-dir={rig.host.config_dir}",
            f"--state-dir={rig.host.state_dir}",
        ]
    )
    assert (told.count(b"  wipe  "), told.count(b"  publish ")) == (5, 1)
    rig.start()
    for path in (*with_data, blank_device, adopted):
        assert names.WIPED in rig.offered(path, after=old).annotations
        assert is_empty(path)
    assert all(names.WIPED in pv.annotations for path in with_data for pv in history.offers(path))
    assert names.WIPED not in rig.offered(blank_mount).annotations


def test_a_rule_takes_a_drive_of_noise_and_the_taint_stays_until_it_is_wiped(rig, cluster):
    """No other test's loop devices have this size."""
    size, taint = 17 * MIB, [{"key": "starting", "effect": "NoSchedule"}]
    (device := rig.disks.device(size)).write_bytes(b"\xff" * size)
    rig.api.patch(NODES, rig.node, {"spec": {"taints": taint}})
    rig.configure(
        {"removeNodeNotReadyTaint": True, "provisionerNotReadyNodeTaintKey": "starting"},
        unknownData="Wipe",
        deviceSelector={"types": ["loop"], "minSize": size, "maxSize": size, "settleTime": "0s"},
        blockCleanerCommand=rig.cleaner(wait=True),
    )
    rig.start()
    until(rig.runs)
    stays(lambda: rig.api.get(NODES, rig.node)["spec"].get("taints") == taint)
    rig.finish()
    rig.offered(rig.folder / device.name)
    assert is_empty(device)
    until(lambda: not rig.api.get(NODES, rig.node)["spec"].get("taints"))


def test_a_hold_from_before_stays(rig):
    rig.configure()
    write_canary(path := rig.mount())
    rig.start()
    held = rig.held(path)
    rig.configure(unknownData="Wipe")
    write_canary(later := rig.mount("later"))
    rig.wait(later, lambda pv: pv.held or names.WIPED in pv.annotations)
    rig.unchanged(held)
    assert has_canary(path)


@pytest.mark.parametrize("what", ["the ledger is unreadable", "it is written to while free", "it was handed on"])
def test_it_is_still_held_if(rig, what):
    path = rig.mount()
    rig.start()
    free = rig.offered(path)
    if what == "it was handed on":
        used = rig.use(path)
        rig.set_policy(used, "Retain")
        rig.says(path, "Retain", names.LAST_CLAIM)
        rig.release(used)
        rig.patch(rig.wait(path, lambda pv: pv.released), claimRef=None)
        rig.wait(path, lambda pv: "Retain" not in pv.annotations[names.LAST_CLAIM])
    rig.agent.stop()
    write_canary(path)
    if what == "the ledger is unreadable":
        (rig.host.state_dir / "ledger.json").write_text("{")
    elif what == "it was handed on":
        shutil.rmtree(rig.host.state_dir)
        rig.host.state_dir.mkdir()
    rig.start()
    assert rig.held(path).uid == free.uid
    assert has_canary(path)
