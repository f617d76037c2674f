"""Volumes that are like new, that grow, and that come from several folders."""

import os
import struct
import subprocess
import time

import pytest

from common.kube.resources import CLAIMS
from lab.wait import until
from tests.agent.rig import MIB, is_empty

SIZES = {"ext4": 32, "xfs": 300, "btrfs": 128}


def acl(user):
    """Lets that user in, besides the owner."""
    entries = ((0x01, 7, -1), (0x02, 7, user), (0x04, 0, -1), (0x10, 7, -1), (0x20, 0, -1))
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def appearance(folder):
    """As the usual tools show it, with its lost+found."""
    status = folder.stat()
    attributes = {name: os.getxattr(folder, name) for name in os.listxattr(folder)}
    flags = subprocess.run(["lsattr", "-pd", folder], capture_output=True, text=True, check=True).stdout.split()[:2]
    return (
        status.st_uid,
        status.st_gid,
        status.st_mode,
        attributes,
        flags,
        {e.name: appearance(e) for e in folder.iterdir()},
    )


def make_it_ones_own(folder):
    os.chown(folder, 999, 999)
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        os.setxattr(folder, name, acl(999))
    folder.chmod(0o2700)
    subprocess.run(["chattr", "+SA", folder], check=True)


def mounted(rig, kind):
    return rig.disks.mount(rig.disks.filesystem(SIZES[kind] * MIB, kind), rig.folder / "a", kind)


@pytest.mark.parametrize(("kind", "cleaner"), [*((kind, None) for kind in SIZES), ("ext4", "custom")])
def test_a_wipe_restores_the_top_folder_as_the_operator_made_it(rig, kind, cleaner):
    if cleaner:
        rig.configure(filesystemCleanerCommand=["sh", "-c", 'rm "$LOCAL_PV_FILESYSTEM/secret"'])
    path = mounted(rig, kind)
    os.chown(path, 1, 2)
    os.setxattr(path, "system.posix_acl_default", acl(7))
    path.chmod(0o2775)
    subprocess.run(["chattr", "+d", path], check=True)
    if kind == "xfs":
        subprocess.run(["chattr", "+P", "-p", "42", path], check=True)
    before = appearance(path)
    rig.start()
    used = rig.use(path)
    make_it_ones_own(path)
    if kind == "xfs":
        subprocess.run(["chattr", "-p", "43", path], check=True)
    rig.agent.stop()
    rig.start()
    rig.release(used)
    rig.offered(path, after=used)
    assert appearance(path) == before


@pytest.mark.parametrize("kind", SIZES)
def test_an_adopted_volume_becomes_as_mkfs_made_it(rig, kind):
    path = mounted(rig, kind)
    before = appearance(path)
    used = rig.cluster.bind("claim", rig.upstream_pv(f"{rig.node}-old", path))
    make_it_ones_own(path)
    (path / "data").touch()
    rig.release(used)
    rig.start()
    rig.offered(path, after=used)
    assert appearance(path) == before


def test_a_class_names_its_own_top_folder(rig):
    rig.configure(topFolder={"group": 26, "mode": "2770"})
    path = rig.mount()
    rig.start()
    rig.release(used := rig.use(path))
    rig.offered(path, after=used)
    assert (path.stat().st_uid, path.stat().st_gid, oct(path.stat().st_mode)) == (0, 26, "0o42770")


def test_kubectl_sees_a_deleted_free_pv_go(rig, plane, proxy):
    """It checks the UID once, and then waits until no PV has the name. The new PV must not come between the two."""
    path = rig.mount()
    rig.start()
    pv = rig.offered(path)
    forward = proxy.pass_gate

    def slow_link(line):
        if "fieldSelector=metadata.name" in line:
            time.sleep(0.1)
        forward(line)

    proxy.pass_gate = slow_link
    kubeconfig = plane.write_kubeconfig(rig.host.folder / "slow", server=proxy.url)
    for _ in range(2):
        subprocess.run(["kubectl", f"--kubeconfig={kubeconfig}", "delete", "pv", pv.name, "--timeout=30s"], check=True)
        pv = rig.offered(path, after=pv)


def test_a_claim_gets_what_its_grown_disk_has_and_is_told_why_not_more(make_rig, cluster, unique):
    cluster.add_class(unique, allowVolumeExpansion=True)
    rig = make_rig(unique)
    rig.configure({"minResyncPeriod": "1s"})
    path = rig.mount()
    rig.start("--discovery-period=200ms")
    used = rig.use(path)
    rig.api.patch(
        CLAIMS, used.claim.name, {"spec": {"resources": {"requests": {"storage": "40Mi"}}}}, cluster.namespace
    )
    assert f"asks for 40Mi, but {path} on {unique} has 16Mi" in rig.event(used.claim.uid, "VolumeNotExpanded")
    assert rig.pv(path).capacity == used.capacity
    subprocess.run(["mount", "-o", "remount,size=48m", path], check=True)
    assert "now has 48Mi" in rig.event(used.claim.uid, "VolumeExpanded")
    assert (rig.pv(path).uid, rig.pv(path).capacity) == (used.uid, 48 * MIB)


def test_one_class_with_several_folders_and_rules(rig):
    slow, by_rule = rig.host.discovery_folder("slow"), rig.host.discovery_folder("rule")
    device = rig.disks.device(12 * MIB)
    more = [
        {"hostDir": slow, "labels": {"tier": "slow"}},
        {"hostDir": rig.folder, "namePattern": "b*", "labels": {"tier": "spare"}},
        {"hostDir": by_rule, "deviceSelector": {"types": ["loop"], "paths": [device], "settleTime": "0s"}},
    ]
    rig.configure(namePattern="a*", labels={"tier": "fast", "team": "db"}, moreFolders=more)
    tiers = {rig.mount("a"): "fast", rig.disks.tmpfs(slow / "a"): "slow", rig.mount("b"): "spare"}
    tiers[by_rule / device.name] = "fast"
    rig.start()
    pvs = {path: rig.offered(path) for path in tiers}
    assert {path: (pv.labels["tier"], pv.labels["team"]) for path, pv in pvs.items()} == {
        path: (tier, "db") for path, tier in tiers.items()
    }
    rig.release(used := rig.use(slow / "a"))
    assert rig.offered(slow / "a", after=used).name == used.name
    assert is_empty(slow / "a")

    rig.configure(namePattern="a*", labels={"tier": "fast", "team": "db"})
    until(lambda: [pv.uid for pv in rig.volumes()] == [pvs[rig.folder / "a"].uid])
