"""Taking over from upstream, and living beside PVs that are not ours."""

import shutil

import pytest

from agent.model.pvs import upstream_name
from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import stays, until
from tests.agent.rig import Rig, has_canary, is_empty, write_canary


def upstreams(rig, entry, **spec):
    return rig.upstream_pv(upstream_name(entry, rig.node, rig.storage_class), rig.folder / entry, **spec)


def test_upstreams_pvs_are_adopted_in_every_phase(rig, cluster):
    paths = {entry: rig.mount(entry) for entry in ("available", "bound", "released", "retained")}
    pvs = {entry: upstreams(rig, entry) for entry in (*paths, "unmounted")}
    rig.set_policy(pvs["retained"], "Retain")
    for entry in ("bound", "released", "retained"):
        pvs[entry] = cluster.bind(entry, pvs[entry])
        write_canary(paths[entry])
    cluster.release("released")
    cluster.release("retained")
    bound = rig.api.get(VOLUMES, pvs["bound"].name)
    rig.start()

    rig.offered(paths["released"], after=pvs["released"])
    rig.gone(pvs["unmounted"])
    for entry in ("available", "bound", "retained"):
        assert rig.wait(paths[entry], lambda pv: names.DISK in pv.annotations).uid == pvs[entry].uid
    now = rig.api.get(VOLUMES, pvs["bound"].name)
    assert (now["spec"], now["status"]) == (bound["spec"], bound["status"])
    assert [has_canary(path) for path in paths.values()] == [False, True, False, True]
    assert len(rig.volumes()) == 4


def test_a_young_node_with_blank_disks_adopts_by_name_without_a_search(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    pv = rig.cluster.bind("claim", upstreams(rig, "a"))
    rig.start()
    assert rig.wait(path, lambda pv: names.DISK in pv.annotations).uid == pv.uid
    assert not proxy.seen(r"GET /api/v1/persistentvolumes\?.*labelSelector=%21")


def test_the_search_finds_a_pv_of_a_renamed_class_and_happens_once(rig, proxy):
    rig.behind(proxy)
    write_canary(path := rig.mount())
    old = rig.cluster.bind("claim", rig.upstream_pv(f"{rig.node}-old", path, storage_class="old-name"))
    rig.start()
    rig.wait(path, lambda pv: names.DISK in pv.annotations)
    rig.agent.stop()
    rig.start()
    assert [pv.uid for pv in rig.volumes()] == [old.uid]
    assert len(proxy.seen(r"GET /api/v1/persistentvolumes\?.*labelSelector=%21")) == 1
    rig.cluster.release("claim")
    assert rig.offered(path, after=old).storage_class == rig.storage_class
    assert is_empty(path)


def test_a_hand_made_pv_keeps_its_disk_and_is_never_changed(rig):
    write_canary(path := rig.mount())
    handmade = rig.cluster.bind("claim", rig.upstream_pv(f"{rig.node}-mine", path, uid=""))
    rig.start().stop()
    rig.start("--discovery-period=200ms")
    until(lambda: rig.metric("skipped_entries", reason="foreign-pv") == 1)
    rig.unchanged(handmade)
    assert rig.volumes() == []
    rig.delete(handmade)
    rig.cluster.release("claim")
    rig.held(path)
    assert has_canary(path)


def test_two_installations_on_a_node_leave_each_others_pvs_alone(rig, plane, cluster, disks, tmp_path):
    other = Rig(plane, cluster, disks, tmp_path / "other", rig.node, f"{rig.storage_class}-b")
    cluster.add_class(other.storage_class)
    ours, theirs = rig.mount(), other.mount()
    rig.start()
    other.start("--leader-elect-resource-name=other")
    free, used = rig.settled(ours), other.use(theirs)
    other.host.close()
    other.release(used)
    released = other.wait(theirs, lambda pv: pv.released)
    stays(lambda: rig.pv(theirs) == released and rig.pv(ours) == free and has_canary(theirs))


@pytest.mark.parametrize("unknown_data", ["Publish", "Hold"])
def test_a_disk_that_is_mounted_late_does_not_get_a_second_pv(rig, tmp_path, unknown_data):
    """Its hand-made PV comes after the agent has started, and after a search for another disk."""
    rig.configure(unknownData=unknown_data)
    write_canary(first := rig.mount("first"))
    rig.start()
    rig.wait(first, lambda pv: pv.phase != "Pending")
    path = rig.folder / "late"
    rig.cluster.bind("claim", rig.upstream_pv(f"{rig.node}-mine", path, uid=""))
    write_canary(staging := rig.disks.tmpfs(tmp_path / "staging"))
    rig.disks.bind(staging, path)
    until(lambda: rig.metric("skipped_entries", reason="foreign-pv") == 1)
    assert [pv.path for pv in rig.volumes()] == [str(first)]


def test_a_new_installation_with_another_class_name_wipes_what_an_old_claim_releases(rig, cluster):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.agent.stop()
    shutil.rmtree(rig.host.state_dir)
    rig.storage_class = cluster.add_class(f"{rig.node}-new")["metadata"]["name"]
    rig.configure()
    rig.start("--discovery-period=300ms")
    rig.unchanged(used)
    rig.release(used)
    assert "another release published it" in rig.event(used.uid, "VolumeWaiting")
    assert rig.offered(path, after=used).storage_class == rig.storage_class
    assert is_empty(path)
