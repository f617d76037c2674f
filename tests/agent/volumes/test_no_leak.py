"""A claim never receives an earlier claim's data unless an operator said so."""

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, VOLUMES
from lab.wait import stays, until
from tests.agent.rig import has_canary, is_empty, write_canary

both_kinds = pytest.mark.parametrize("kind", ["mount", "device"])


def retained_and_deleted(rig, path):
    used = rig.use(path)
    rig.set_policy(used, "Retain")
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    rig.delete(used)
    return used, rig.held(path)


@both_kinds
def test_deleting_a_bound_pv_and_then_its_claim_wipes(rig, kind):
    path = rig.add(kind)
    rig.start()
    used = rig.use(path)
    rig.delete(used)
    stays(lambda: has_canary(path), seconds=0.3)
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_deletion_that_is_only_seen_once_it_is_complete_still_wipes(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.delete_while_stalled(used, proxy)
    rig.offered(path, after=used)
    assert is_empty(path)


@both_kinds
def test_a_deleted_retained_pv_is_held_until_its_policy_is_set_to_delete(rig, cluster, kind):
    rig.configure({"setPVOwnerRef": True})
    path = rig.add(kind)
    rig.start()
    used, held = retained_and_deleted(rig, path)
    assert (held.claim, held.policy, held.owners) == (used.claim, "Retain", ())
    assert f"data of {used.claim}" in held.held
    assert f"kubectl localpv release {held.name}" in rig.event(held.uid, "VolumeHeld")
    until(lambda: rig.metric("volumes", state="held") == 1)
    cluster.add_claim(used.claim.name, rig.storage_class)
    stays(lambda: cluster.claim_phase(used.claim.name) == "Pending" and has_canary(path), seconds=1.2)

    rig.set_policy(held, "Delete")
    until(lambda: cluster.claim_phase(used.claim.name) == "Bound")
    assert is_empty(path)


def test_removing_the_claim_ref_hands_a_held_volume_on_with_its_data(rig):
    path = rig.mount()
    rig.start()
    _, held = retained_and_deleted(rig, path)
    rig.patch(held, claimRef=None)
    rig.wait(path, lambda pv: names.HELD not in pv.annotations)
    assert rig.cluster.bind("heir", rig.offered(path)).uid == held.uid
    assert has_canary(path)


def test_data_handed_to_one_claim_is_not_offered_to_all_when_the_pv_is_deleted(rig):
    path = rig.mount()
    rig.start()
    _, held = retained_and_deleted(rig, path)
    rig.patch(held, claimRef={"name": "heir", "uid": None})
    rig.wait(path, lambda pv: names.HELD not in pv.annotations)
    rig.set_policy(held, "Delete")
    rig.delete(held)
    rig.gone(held)
    rig.held(path)
    assert has_canary(path)


def test_a_held_filesystem_that_is_emptied_is_offered_again(rig):
    path = rig.mount()
    rig.start("--discovery-period=200ms")
    _, held = retained_and_deleted(rig, path)
    (path / "secret").unlink()
    assert rig.offered(path, after=held).policy == "Delete"


def test_an_unmounted_folder_is_never_a_finished_wipe(rig):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    used = rig.use(path)
    rig.disks.unmount(path)
    rig.release(used)
    assert f"kubectl delete pv {used.name}" in rig.says(path, "Waiting").annotations[names.STATUS]
    rig.disks.mount(device, path)
    rig.offered(path, after=used)
    assert is_empty(path)


@both_kinds
def test_everything_vanishing_from_etcd_unseen_holds_the_data(rig, kind):
    path, unused = rig.add(kind), rig.add(kind, "unused")
    agent = rig.start()
    used, spare = rig.use(path), rig.offered(unused)
    agent.kill()
    for pv in (used, spare):
        rig.delete(pv, force=True)
    rig.cluster.delete(CLAIMS, used.claim.name, rig.cluster.namespace, force=True)
    rig.gone(used)
    rig.gone(spare)
    rig.start()
    rig.offered(unused, after=spare)
    assert rig.held(path).claim == used.claim
    assert has_canary(path)


@both_kinds
def test_a_claim_that_came_and_went_while_the_agent_was_down(rig, kind):
    path = rig.add(kind)
    agent = rig.start()
    pv = rig.offered(path)
    agent.kill()
    used = rig.cluster.bind("unseen", pv)
    write_canary(path)
    rig.delete(used)
    rig.release(used)
    rig.gone(used)
    rig.start()
    rig.held(path)
    assert has_canary(path)


def test_a_device_with_data_between_its_ends_stays_held_whatever_becomes_of_its_pv(rig, proxy):
    rig.behind(proxy)
    path = rig.link()
    agent = rig.start()
    pv = rig.offered(path)
    agent.kill()
    used = rig.cluster.bind("unseen", pv)
    write_canary(path)
    rig.delete(used, force=True)
    rig.release(used)
    rig.gone(used)
    fault = proxy.fail("POST /api/v1/persistentvolumes", 403, times=1)
    rig.start(ready=False)
    rig.delete(held := rig.held(path))
    rig.gone(held)
    rig.held(path)
    assert (fault.times, has_canary(path)) == (0, True)


def test_a_pv_forced_away_from_a_live_claim_comes_back_to_that_claim(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.delete(used, force=True)
    back = rig.wait(path, lambda pv: pv.uid != used.uid and pv.phase == "Bound")
    assert (back.claim, back.policy, bool(back.held)) == (used.claim, "Retain", True)
    assert has_canary(path)


@pytest.mark.parametrize("released", [False, True])
def test_a_used_disk_is_held_under_another_name(rig, released):
    path = rig.link()
    rig.start()
    used = rig.use(path)
    if released:
        rig.set_policy(used, "Retain")
        rig.release(used)
        rig.wait(path, lambda pv: pv.released)
    moved = path.rename(rig.folder / "b")
    held = rig.held(moved)
    stays(lambda: rig.pv(moved).held, seconds=1.2)  # the binder has been over it, and it is still reserved
    if not released:
        rig.set_policy(held, "Delete")
        rig.says(moved, f"overlaps the volume at {path}")
    assert has_canary(moved)


def test_an_unused_disk_moves_to_its_new_name(rig):
    path = rig.link()
    rig.start()
    rig.offered(path)
    moved = path.rename(rig.folder / "b")
    rig.offered(moved)
    assert len(rig.volumes()) == 1


@pytest.mark.parametrize("failed_offers", [0, 1])
def test_unknown_data_is_offered_with_a_warning_if_its_class_asks_for_that(rig, proxy, failed_offers):
    rig.behind(proxy)
    proxy.fail("PATCH /api/v1/persistentvolumes", 500, times=failed_offers)
    rig.configure(unknownData="Publish")
    write_canary(path := rig.mount())
    rig.start()
    assert "unknownData: Publish" in rig.event(rig.offered(path).uid, "UnknownData")
    assert has_canary(path)


def test_unknown_data_can_be_held(rig):
    rig.configure(unknownData="Hold")
    write_canary(mount := rig.mount())
    formatted, blank = rig.link("b", rig.disks.filesystem()), rig.mount("c", "ext4")
    rig.start()
    rig.held(mount)
    rig.offered(blank)
    rig.set_policy(held := rig.held(formatted), "Delete")
    rig.offered(formatted, after=held)
    assert is_empty(formatted)
    assert has_canary(mount)


def test_a_pv_restored_from_before_the_disk_was_used_is_held(rig):
    path = rig.mount()
    agent = rig.start()
    backup = rig.api.get(VOLUMES, rig.offered(path).name)
    used = rig.use(path)
    agent.kill()
    rig.release(used)
    rig.delete(used)
    rig.gone(used)
    del backup["metadata"]["resourceVersion"]
    rig.api.create(VOLUMES, backup)
    rig.start()
    rig.held(path)
    assert has_canary(path)


def test_two_links_to_one_device_are_one_volume(rig):
    device = rig.disks.device()
    first = rig.link("nvme-eui.1", device)
    rig.start()
    pv = rig.offered(first)
    rig.link("a-link-that-sorts-first", device)
    until(lambda: rig.metric("skipped_entries", reason="overlap") == 1)
    assert [each.uid for each in rig.volumes()] == [pv.uid]


def test_a_device_and_its_mount_and_nested_bind_mounts_overlap(rig):
    device = rig.disks.filesystem()
    whole = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    pv = rig.offered(whole)
    rig.link("b", device)
    rig.disks.bind(whole / "lost+found", rig.folder / "c")
    until(lambda: rig.metric("skipped_entries", reason="overlap") == 2)
    assert [each.uid for each in rig.volumes()] == [pv.uid]


def test_two_classes_on_one_folder_publish_each_disk_once(rig, cluster, unique):
    cluster.add_class(f"{unique}-b")
    classes = {unique: {"hostDir": rig.folder, "namePattern": "a,c"}, f"{unique}-b": {"hostDir": rig.folder}}
    rig.host.configure({"storageClassMap": classes})
    paths = [rig.mount(name) for name in "abc"]
    rig.start()
    assert [rig.offered(path).storage_class for path in paths] == [unique, f"{unique}-b", unique]
    assert len(rig.volumes()) == 3


def test_two_nodes_that_see_one_shared_disk_publish_it_once(make_rig, cluster, unique):
    cluster.add_class(unique)
    rigs = [make_rig(f"{unique}-{n}", unique) for n in "ab"]
    device = rigs[0].disks.device()
    for rig in rigs:
        rig.configure(selector=[{"matchExpressions": [{"key": "rack", "operator": "In", "values": [7]}]}])
        rig.start("--discovery-period=200ms")
    for rig in rigs:
        rig.link("a", device)

    def offers():
        return [(rig, pv) for rig in rigs for pv in rig.volumes() if not pv.claim]

    ((owner, pv),) = until(offers)
    other = rigs[1 - rigs.index(owner)]
    assert pv.terms[1] == {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["7"]}]}
    used = owner.use(owner.folder / "a")
    other.ledger_has(used.claim.uid)
    twin = other.upstream_pv(f"{unique}-twin", "/elsewhere", uid="", storage_class="other")
    owner.api.patch(VOLUMES, twin.name, {"metadata": {"labels": {names.SHARED_DISK: pv.labels[names.SHARED_DISK]}}})
    owner.release(used)
    owner.says(owner.folder / "a", "is a PV for the same shared disk")
    assert has_canary(device)
    owner.delete(twin)
    owner.offered(owner.folder / "a", after=used)
    assert is_empty(device)
    assert other.volumes() == []


def test_an_unreadable_ledger_is_set_aside_and_data_is_held(rig):
    path, bound, blank = rig.mount(), rig.mount("bound"), rig.mount("blank")
    agent = rig.start()
    used, kept = rig.use(path), rig.use(bound)
    agent.kill()
    rig.delete(used)
    rig.release(used)
    rig.gone(used)
    ledger = rig.host.state_dir / "ledger.json"
    ledger.write_bytes(broken := ledger.read_bytes()[:100])
    rig.start().kill()
    rig.start()  # the doubt outlasts a restart

    assert "ledger was unreadable" in rig.held(path).held
    assert "unreadable" in rig.event(rig.node_uid, "ProvisionerNotice")
    assert [file.read_bytes() for file in rig.host.state_dir.glob("ledger.unreadable-*")] == [broken]
    rig.offered(blank)
    rig.unchanged(kept)


def test_nothing_is_offered_or_wiped_while_the_ledger_cannot_be_written(rig):
    state = rig.disks.tmpfs(rig.host.state_dir, size=1 << 20)
    path = rig.mount()
    agent = rig.start("--discovery-period=200ms")
    used = rig.use(path)
    agent.kill()
    rig.disks.remount(state, read_only=True)
    agent = rig.start("--discovery-period=200ms", ready=False)
    rig.release(used)
    new = rig.mount("new")
    rig.says(path, "cannot write")
    until(lambda: "cannot write" in agent.get("/ready")[1])
    stays(lambda: has_canary(path) and not rig.pv(new), seconds=0.6)

    rig.disks.remount(state, read_only=False)
    rig.offered(path, after=used)
    rig.offered(new)
    assert is_empty(path)
