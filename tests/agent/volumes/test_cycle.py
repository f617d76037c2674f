"""Mount, PV, claim, release, wipe, fresh PV."""

import os
import subprocess

import pytest

from agent.model.pvs import upstream_name
from common.contract import names
from common.kube.resources import LEASES, NODES, VOLUMES
from lab.wait import stays, until
from tests.agent.rig import CLUSTER_RULES, MIB, NAMESPACE_RULES, is_empty


@pytest.mark.parametrize(("kind", "mode"), [("ext4", "Filesystem"), ("device", "Block"), ("device", "Filesystem")])
@pytest.mark.oldest_kubernetes
def test_the_cycle_under_least_privilege(rig, cluster, proxy, kind, mode):
    rig.behind(proxy, {"token": cluster.account("agent", CLUSTER_RULES, NAMESPACE_RULES)})
    rig.configure(volumeMode=mode)
    rig.start()
    path = rig.link() if kind == "device" else rig.mount(kind=kind)
    used = rig.use(path)
    assert used.mode == mode
    rig.release(used)
    fresh = rig.offered(path, after=used)

    assert is_empty(path)
    assert fresh.name == used.name
    assert fresh.annotations[names.WIPED].startswith("zeroed" if kind == "device" else "files")
    assert "wiped" in rig.event(used.uid, "VolumeDelete")
    own_kind = "Block" if kind == "device" else "Filesystem"
    assert rig.metric("persistentvolume_delete_total", mode=own_kind, type="process") == 1
    assert rig.metric("persistentvolume_delete_duration_seconds_count", capacity="500G") == 1
    assert rig.metric("proctable_succeeded") == 1
    until(lambda: rig.metric("persistentvolume_discovery_total", mode=mode) == 2)
    assert rig.metric("apiserver_requests_total", method="create") == 2
    assert all(request.authorization.startswith("Bearer ") for request in proxy.requests)


def test_a_pv_has_upstreams_fields(make_rig, cluster, unique):
    rig = make_rig(unique)
    cluster.add_class(unique, mountOptions=["noatime"])
    shared = {"nodeLabelsForPV": [names.HOSTNAME, "absent"], "labelsForPV": {"a": 1, "b": "all"}, "setPVOwnerRef": True}
    rig.configure(shared, hostDir="/mnt/on-host/", mountDir=rig.folder, fsType="ext4", labels={"b": "class"})
    rig.link("ssd 0", rig.disks.device(12 * MIB + 4096))
    rig.start()
    pv = rig.offered("/mnt/on-host/ssd 0")

    assert pv.name == upstream_name("ssd 0", unique, unique)
    assert (pv.capacity, pv.fs_type, pv.mount_options, pv.policy) == (12 * MIB, "ext4", ("noatime",), "Delete")
    assert pv.terms == (
        {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [f"{unique}.host"]}]},
    )
    assert pv.annotations[names.PROVISIONED_BY] == f"local-volume-provisioner-{unique}-{rig.node_uid}"
    assert pv.annotations[names.DISK].startswith("loop:")
    wanted = {names.HOSTNAME: f"{unique}.host", "a": "1", "b": "class", names.KIND: "loop"}
    assert wanted.items() <= pv.labels.items()
    assert [owner["uid"] for owner in pv.owners] == [rig.node_uid]
    lease = rig.api.get(LEASES, f"local-volume-provisioner-{unique}", cluster.namespace)
    assert lease["metadata"]["ownerReferences"][0]["uid"] == rig.node_uid
    assert lease["spec"]["leaseDurationSeconds"] == 120


def test_sibling_bind_mounts_are_separate_volumes(rig, tmp_path):
    disk = rig.disks.mount(rig.disks.filesystem(), tmp_path / "disk")
    rig.start()
    first, second = (rig.disks.bind(disk / name, rig.folder / name) for name in ("one", "tw o"))
    used, kept = rig.use(first), rig.use(second)
    rig.release(used)
    rig.offered(first, after=used)
    assert is_empty(first)
    assert not is_empty(second)
    assert rig.pv(second).uid == kept.uid


def test_classes_are_served_side_by_side_and_a_late_storage_class_is_picked_up(rig, cluster, unique):
    other = rig.host.discovery_folder("other")
    classes = {unique: {"hostDir": rig.folder}, f"{unique}-late": {"hostDir": other, "volumeMode": "Block"}}
    rig.host.configure({"storageClassMap": classes})
    (other / "d").symlink_to(rig.disks.device())
    path = rig.mount()
    agent = rig.start(ready=False)
    rig.offered(path)
    until(lambda: f'no StorageClass "{unique}-late"' in agent.get("/ready")[1])
    cluster.add_class(f"{unique}-late", "Retain")
    assert rig.offered(other / "d").policy == "Retain"
    agent.wait_ready()


def test_wipes_run_at_once_up_to_the_limit(rig):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    paths = [rig.link(name) for name in "abc"]
    rig.start("--max-concurrent-wipes=2")
    used = [rig.use(path) for path in paths]
    for pv in used:
        rig.release(pv)
    until(lambda: len(rig.runs()) == 2)
    until(lambda: sum("other wipes" in pv.annotations.get(names.STATUS, "") for pv in rig.volumes()) == 1)
    until(lambda: sum(pv.annotations.get(names.STATUS, "").startswith("Wiping") for pv in rig.volumes()) == 2)
    assert (len(rig.runs()), rig.metric("proctable_running"), rig.metric("volumes", state="wiping")) == (2, 2, 3)
    rig.finish()
    for path, pv in zip(paths, used, strict=True):
        rig.offered(path, after=pv)
    assert len(rig.runs()) == 3


def test_other_nodes_pvs_cost_nothing_and_an_idle_agent_writes_nothing(rig, make_rig, proxy, unique):
    def requests():
        """Without those that ask whether the CRD has come. test_drives.py has an idle agent with the CRD."""
        return len(proxy.requests) - len(proxy.seen("^GET .*/localdrives"))

    rig.cluster.remove_drives_crd()
    rig.behind(proxy)
    path = rig.mount()
    rig.start("--discovery-period=100ms")
    rig.settled(path)
    other = make_rig(f"{unique}-b", unique).upstream_pv(f"{unique}-other", "/mnt/x")
    before, received = requests(), proxy.bytes_received
    for index in range(30):
        rig.api.patch(VOLUMES, other.name, {"metadata": {"labels": {"n": str(index)}}})
    stays(lambda: requests() == before)
    assert proxy.bytes_received - received < 3000  # a bookmark or our own PV's phase, against 30 KB of updates


def test_a_node_name_too_long_for_a_label(make_rig, cluster, unique):
    cluster.add_class(unique)
    rig = make_rig(".".join([unique * 6] * 4), unique)
    path = rig.mount()
    rig.start()
    assert rig.offered(path).annotations[names.NODE_NAME] == rig.node


def test_what_is_not_a_volume_is_explained_once_and_does_not_fail_ready(rig):
    (rig.folder / "notes.txt").touch()
    (rig.folder / "lost+found").mkdir()
    (rig.folder / "dangling").symlink_to("/dev/no-such-disk")
    (rig.folder / "null").symlink_to("/dev/null")
    os.mkfifo(rig.folder / "pipe")
    rig.mount(os.fsdecode(b"caf\xe9"))
    agent = rig.start("--discovery-period=50ms")
    path = rig.mount("real")
    rig.offered(path)

    assert agent.get("/ready")[0] == 200
    assert len(rig.volumes()) == 1
    assert agent.log().count("not published") == 6
    reasons = {"not-a-disk": 3, "not-mounted": 1, "dangling-link": 1, "bad-name": 1}
    assert {reason: rig.metric("skipped_entries", reason=reason) for reason in reasons} == reasons
    until(lambda: rig.metric("persistentvolume_capacity_bytes", mode="Filesystem") == 16 * MIB)
    stays(lambda: rig.metric("persistentvolume_capacity_bytes", mode="Filesystem") == 16 * MIB, seconds=0.5)


@pytest.mark.parametrize(("fs_type", "least"), [("xfs", 300), ("btrfs", 109)])
def test_a_device_that_mkfs_would_refuse_is_skipped(rig, fs_type, least):
    rig.configure(fsType=fs_type, unknownData="Publish")
    small, enough = (rig.link(name, rig.disks.device(size * MIB)) for name, size in (("a", least - 1), ("b", least)))
    agent = rig.start()
    rig.offered(enough)
    until(lambda: rig.metric("skipped_entries", reason="too-small") == 1)
    assert f"it has {least - 1}Mi, and mkfs.{fs_type} needs {least}Mi" in agent.log()
    assert not rig.pv(small)
    made = [subprocess.run([f"mkfs.{fs_type}", "-q", each], capture_output=True) for each in (small, enough)]
    assert [bool(each.returncode) for each in made] == [True, False]


def test_a_missing_folder_fails_ready_until_it_is_made(rig):
    rig.folder.rmdir()
    agent = rig.start(ready=False)
    until(lambda: f"cannot read {rig.folder}" in agent.get("/ready")[1])
    rig.folder.mkdir()
    agent.wait_ready()


def test_a_folder_that_is_itself_the_disk_is_pointed_out(rig):
    rig.disks.mount(rig.disks.filesystem(), rig.folder)
    rig.start()
    told = until(lambda: (events := rig.cluster.events(rig.node_uid))[1:] and str(events))
    assert "is itself the mounted disk" in told
    assert "mount propagation is off" in told


def test_the_start_up_taint_is_lifted_once_enough_volumes_are_there(rig):
    other = {"key": "dedicated", "effect": "NoSchedule"}
    rig.api.patch(NODES, rig.node, {"spec": {"taints": [{"key": "a/not-ready", "effect": "NoSchedule"}, other]}})
    rig.configure({"removeNodeNotReadyTaint": "yes", "provisionerNotReadyNodeTaintKey": "a/not-ready"}, minVolumes=2)
    rig.mount("a")
    rig.start()
    assert "has 1 of its minVolumes of 2" in rig.event(rig.node_uid, "ProvisionerNotice")
    assert len(rig.api.get(NODES, rig.node)["spec"]["taints"]) == 2
    rig.mount("b")
    until(lambda: rig.api.get(NODES, rig.node)["spec"]["taints"] == [other])
    assert len(rig.volumes()) == 2
