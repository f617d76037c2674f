"""The API shows the past, through a restored etcd or an old manifest, and the ledger outranks it."""

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, STORAGE_CLASSES, VOLUMES
from lab.cluster import Cluster
from lab.control_plane import ControlPlane
from lab.wait import stays, until
from tests.agent.rig import Rig, has_canary, is_empty, write_canary

pytestmark = pytest.mark.slow


@pytest.fixture
def restorable(disks, tmp_path):
    """A rig on a control plane that no other test uses."""
    plane = ControlPlane(tmp_path / "plane")
    rig = Rig(plane, Cluster(plane.api), disks, tmp_path / "node", "node")
    rig.cluster.add_node("node")
    rig.cluster.add_class("node")
    yield rig
    rig.host.close()
    plane.close()


def label(rig, path):
    rig.api.patch(VOLUMES, rig.pv(path).name, {"metadata": {"labels": {"any": "label"}}})


def manifest_of(rig, path):
    """What `kubectl get -o yaml` gave, less what would keep it from being applied."""
    saved = rig.api.get(VOLUMES, rig.pv(path).name)
    return {"metadata": {key: saved["metadata"][key] for key in ("labels", "annotations")}, "spec": saved["spec"]}


def retain(rig, pv):
    rig.set_policy(pv, "Retain")
    rig.says(pv.path, "/Retain", names.LAST_CLAIM)


@pytest.mark.parametrize("bump_revision", [False, True], ids=["agent-running", "agent-down-and-revision-bumped"])
def test_a_restored_etcd_leaks_and_loses_nothing(restorable, bump_revision):
    """One restore meets each volume at another point of its life."""
    rig = restorable
    used_since, device_used_since = rig.mount("used"), rig.link("device")
    rebound, wiped_since, retained_since, untouched = (rig.mount(name) for name in ("b", "w", "r", "u"))
    rig.start()
    earlier = {path: rig.use(path) for path in (rebound, wiped_since, retained_since)}
    free = {path: rig.settled(path) for path in (used_since, device_used_since, untouched)}
    backup = rig.plane.backup()

    for path in (rebound, wiped_since):
        rig.release(earlier[path])
        rig.offered(path, after=earlier[path])
    later = {path: rig.use(path) for path in (used_since, device_used_since, rebound)}
    retain(rig, earlier[retained_since])
    if bump_revision:
        rig.agent.kill()
    rig.plane.restore(backup, bump_revision)
    for path in (*earlier, *free):
        label(rig, path)
    if bump_revision:
        rig.start()

    for path in (used_since, device_used_since):
        assert f"data of {later[path].claim}" in rig.held(path).held
        assert has_canary(path)
    for path in (rebound, retained_since):
        pv = rig.wait(path, lambda pv: pv.held)
        assert (pv.phase, pv.claim, pv.policy) == ("Bound", earlier[path].claim, "Retain")
        assert pv.held in rig.event(pv.claim.uid, "VolumeHeld")
        rig.release(pv)
        rig.held(path)
    assert rig.says(wiped_since, "Replaced", names.HEALTH).claim == earlier[wiped_since].claim
    assert rig.offered(untouched).uid == free[untouched].uid
    stays(lambda: has_canary(rebound) and has_canary(retained_since), seconds=0.5)

    for path in (used_since, device_used_since, rebound, retained_since):
        rig.set_policy(held := rig.held(path), "Delete")
        rig.offered(path, after=held)
        assert is_empty(path)


@pytest.mark.parametrize("what", ["whole manifest", "claimRef alone", "whole manifest, agent down"])
def test_an_earlier_claims_manifest_never_wipes_a_live_claim(rig, cluster, what):
    path = rig.mount()
    rig.start()
    first = rig.use(path)
    saved = manifest_of(rig, path)
    rig.release(first)
    rig.offered(path, after=first)
    live = rig.use(path)
    if "down" in what:
        rig.agent.kill()
    rig.api.patch(VOLUMES, live.name, saved if "whole" in what else {"spec": {"claimRef": saved["spec"]["claimRef"]}})
    if "down" in what:
        rig.wait(path, lambda pv: pv.released)
        rig.start()

    rig.wait(path, lambda pv: pv.held and pv.claim == live.claim and pv.phase == "Bound")
    until(lambda: cluster.claim_phase(live.claim.name) == "Bound")
    assert has_canary(path)


@pytest.mark.parametrize("stamped", [True, False])
@pytest.mark.parametrize("kind", ["mount", "device"])
def test_nor_does_it_wipe_a_claim_that_came_while_the_agent_was_down(rig, cluster, kind, stamped):
    path = rig.add(kind)
    rig.start()
    first = rig.use(path)
    saved = manifest_of(rig, path)
    saved["metadata"]["annotations"] |= {names.WIPED: None} | ({} if stamped else {names.LAST_CLAIM: None})
    rig.release(first)
    fresh = rig.offered(path, after=first)
    rig.agent.stop()
    cluster.bind("unseen", fresh)
    write_canary(path)
    rig.api.patch(VOLUMES, fresh.name, saved)
    rig.wait(path, lambda pv: pv.released)
    rig.start()
    rig.held(path)
    assert has_canary(path)


def test_nor_if_the_agent_sees_the_old_manifest_before_kubernetes_releases_the_pv(restorable):
    """The manifests were saved before their PVs had a stamp. The honest PV has only lost an annotation."""
    rig = restorable
    *misled, honest = paths = [rig.mount("wiped"), rig.link("device"), rig.mount("emptied"), rig.mount("honest")]
    rig.start("--discovery-period=200ms")
    saved = {}
    for path in paths:
        first = rig.use(path)
        saved[path] = manifest_of(rig, path)
        saved[path]["metadata"]["annotations"] |= {names.WIPED: None, names.LAST_CLAIM: None}
        if path.name == "emptied":
            retain(rig, first)
            rig.release(first), rig.delete(first), rig.held(path)
            (path / "secret").unlink()
        else:
            rig.release(first)
        rig.offered(path, after=first)
    rig.agent.stop()
    unseen = {path: rig.cluster.bind(f"unseen-{path.name}", rig.offered(path)) for path in paths}
    rig.plane.manager.kill()
    for path in paths:
        write_canary(path)
    for path in misled:
        rig.api.patch(VOLUMES, unseen[path].name, saved[path])
    rig.api.patch(VOLUMES, unseen[honest].name, {"metadata": {"annotations": {names.WIPED: None}}})

    rig.start()
    for path in paths:
        rig.wait(path, lambda pv: names.LAST_CLAIM in pv.annotations)
    assert [rig.pv(path).policy for path in paths] == ["Retain", "Retain", "Retain", "Delete"]
    rig.plane.manager.start()
    for path in misled:
        assert "old manifest" in rig.held(path).held
        assert has_canary(path)
    rig.release(unseen[honest])
    rig.offered(honest, after=unseen[honest])
    assert is_empty(honest)


def test_a_live_claim_gets_its_pv_back_while_its_disk_is_away_though_the_first_write_fails(rig, proxy):
    rig.behind(proxy)
    path = rig.link()
    rig.start()
    live = rig.use(path)
    path.unlink()
    rig.says(path, "Missing", names.HEALTH)
    fault = proxy.fail(f"PATCH .*/{live.name}", 500, times=1)
    rig.patch(live, claimRef={"name": "earlier", "uid": "of-a-claim-that-is-gone"})
    pv = rig.wait(path, lambda pv: pv.held and pv.phase == "Bound")
    assert (fault.times, pv.claim, pv.policy) == (0, live.claim, "Retain")


def test_a_claim_on_a_restored_pv_is_remembered_though_its_volume_is_away(restorable):
    """The restored PVs name no wipe, so each claim on them looks like one from an old manifest."""
    rig = restorable
    living, gone = paths = [rig.link("living"), rig.link("gone")]
    devices = {path: path.readlink() for path in paths}
    rig.start()
    free = {path: rig.settled(path) for path in paths}
    backup = rig.plane.backup()
    for path in paths:
        rig.release(used := rig.use(path))
        rig.offered(path, after=used)
    rig.plane.restore(backup, True)
    for pv in free.values():
        rig.ledger_has(pv.uid)

    rig.agent.stop()
    unseen = {path: rig.cluster.bind(f"unseen-{path.name}", rig.offered(path)) for path in paths}
    for path in paths:
        write_canary(path)
        path.unlink()
    rig.release(unseen[gone])
    rig.start()
    assert rig.says(living, "Missing", names.HEALTH).policy == "Delete"
    rig.says(gone, "Missing", names.HEALTH)

    rig.plane.restore(backup, True)
    for path in paths:
        rig.gone(free[path])
        path.symlink_to(devices[path])
    for path in paths:
        assert rig.wait(path, lambda pv: pv.held or pv.claim is None).held
        assert has_canary(path)


def test_a_wipe_waits_for_every_claim_since_the_last_one(rig, cluster):
    path = rig.mount()
    rig.start()
    first = rig.use(path)
    heir = cluster.add_claim("heir", rig.storage_class, volume=first.name)["metadata"]["uid"]
    rig.patch(first, claimRef={"name": "heir", "uid": heir})
    rig.says(path, heir, names.LAST_CLAIM)
    cluster.release("heir")
    rig.says(path, f"the claim {first.claim} still exists")
    assert has_canary(path)
    cluster.delete(CLAIMS, first.claim.name, cluster.namespace)
    rig.offered(path, after=first)
    assert is_empty(path)


def test_an_old_manifest_does_not_undo_a_retain(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    saved = manifest_of(rig, path)
    retain(rig, used)
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    rig.api.patch(VOLUMES, used.name, saved)
    assert "set its policy to Delete" in rig.held(path).held
    assert has_canary(path)


def test_a_hand_over_is_not_reused_for_a_later_claims_data(rig):
    path = rig.mount()
    rig.start()
    retain(rig, first := rig.use(path))
    rig.release(first)
    rig.wait(path, lambda pv: pv.released)
    rig.patch(first, claimRef=None)
    rig.offered(path)
    handed_on = manifest_of(rig, path)
    rig.release(second := rig.use(path))
    rig.wait(path, lambda pv: pv.released)
    rig.api.patch(VOLUMES, second.name, handed_on | {"spec": {"claimRef": None}})
    assert f"data of {second.claim}" in rig.held(path).held


def test_nor_is_it_reused_after_a_restore_has_brought_its_claim_back(restorable):
    """The first restore leaves data under the claim that was handed on, and the second shows that hand-over again."""
    rig = restorable
    with_later_data, emptied, unused = paths = [rig.mount(name) for name in ("later-data", "emptied", "unused")]
    rig.start()
    first = {path: rig.use(path) for path in paths}
    for pv in first.values():
        retain(rig, pv)
    while_bound = rig.plane.backup()
    for path, pv in first.items():
        rig.release(pv)
        rig.wait(path, lambda pv: pv.released)
        rig.patch(pv, claimRef=None)
        rig.offered(path)
    handed_on = rig.plane.backup()
    rig.use(with_later_data)
    rig.release(second := rig.use(emptied))
    rig.set_policy(second, "Delete")
    rig.offered(emptied, after=second)

    rig.plane.restore(while_bound, bump_revision=False)
    rig.wait(with_later_data, lambda pv: pv.held and pv.claim == first[with_later_data].claim)
    rig.says(emptied, "Replaced", names.HEALTH)
    write_canary(emptied)
    rig.wait(unused, lambda pv: pv.held and pv.claim == first[unused].claim)
    rig.plane.restore(handed_on, bump_revision=False)
    for path in paths:
        assert "backup" in rig.held(path).held
        assert has_canary(path)


def test_free_pvs_follow_a_class_that_is_made_anew(rig, cluster):
    rig.configure({"setPVOwnerRef": True})
    free, taken, retained = (rig.mount(name) for name in ("free", "taken", "retained"))
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    rig.set_policy(rig.offered(retained), "Retain")
    for policy, options in (("Retain", ("noatime",)), ("Delete", ())):
        cluster.delete(STORAGE_CLASSES, rig.storage_class)
        cluster.add_class(rig.storage_class, policy, mountOptions=options)
        pv = rig.wait(free, lambda pv, wanted=(policy, options): (pv.policy, pv.mount_options) == wanted)
        assert (pv.uid, bool(pv.owners)) == (before.uid, policy == "Delete")
        assert rig.wait(retained, lambda pv, options=options: pv.mount_options == options).policy == "Retain"
        assert rig.pv(taken) == used


def test_an_operators_retain_outlasts_a_replaced_pv_but_not_a_wipe(rig):
    chosen, handed_on = rig.mount("chosen"), rig.mount("handed-on")
    rig.start()
    rig.set_policy(rig.offered(chosen), "Retain")
    retain(rig, used := rig.use(handed_on))
    rig.release(used)
    rig.wait(handed_on, lambda pv: pv.released)
    rig.patch(used, claimRef=None)
    before = {path: rig.offered(path) for path in (chosen, handed_on)}

    rig.configure(fsType="ext4")
    assert [rig.offered(path, after=pv).policy for path, pv in before.items()] == ["Retain", "Retain"]
    assert has_canary(handed_on)
    rig.release(used := rig.use(chosen))
    rig.set_policy(used, "Delete")
    assert rig.offered(chosen, after=used).policy == "Delete"


def test_a_device_found_with_data_stays_held_under_a_free_pv_from_the_past(rig):
    path = rig.link()
    rig.start()
    free = rig.offered(path)
    saved = rig.api.get(VOLUMES, free.name)
    rig.agent.kill()
    used = rig.cluster.bind("unseen", free)
    write_canary(path)  # in the middle; the ends stay zero
    rig.delete(used), rig.release(used), rig.gone(used)
    rig.start()
    held = rig.held(path)  # after reading all of it
    rig.agent.kill()
    rig.delete(held), rig.gone(held)
    saved["metadata"] = {key: saved["metadata"][key] for key in ("name", "labels", "annotations")}
    rig.api.create(VOLUMES, saved)  # as an etcd restore would
    rig.start()
    rig.held(path)


def test_a_device_found_with_data_is_held_although_its_first_hold_is_not_created(rig, proxy):
    rig.behind(proxy)
    path = rig.link()
    rig.start()
    free = rig.offered(path)
    rig.agent.kill()
    used = rig.cluster.bind("unseen", free)
    write_canary(path)
    rig.delete(used), rig.release(used), rig.gone(used)
    proxy.fail(r"POST /api/v1/persistentvolumes(?!.*dryRun)", 403, times=1)
    rig.start(ready=False)
    assert rig.wait(path, lambda pv: pv.held or not pv.claim).held


def test_an_old_manifest_over_a_pv_whose_creation_was_never_recorded_wipes_nothing(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    rig.start()
    first = rig.use(path)
    saved = rig.api.get(VOLUMES, first.name)
    forward = proxy.pass_gate
    passes = []

    def kill_when_created(line):  # a request passes once on its way in, and again with its answer
        if line.startswith("POST /api/v1/persistentvolumes") and "dryRun" not in line:
            passes.append(line)
            if len(passes) == 2:
                rig.agent.kill()
        forward(line)

    proxy.pass_gate = kill_when_created
    rig.release(first)
    until(lambda: not rig.agent.running)
    rig.cluster.bind("unseen", rig.offered(path, after=first))
    write_canary(path)
    live = rig.api.get(VOLUMES, first.name)
    live["metadata"]["annotations"], live["spec"] = saved["metadata"]["annotations"], saved["spec"]
    rig.api.request("update", VOLUMES, first.name, body=live)
    rig.wait(path, lambda pv: pv.released)
    rig.start()
    until(lambda: not has_canary(path) or ((pv := rig.pv(path)) and pv.held))
    assert has_canary(path)


def test_a_restored_etcd_neither_erases_a_drive_that_serves_again_nor_lifts_a_cordon(restorable):
    rig = restorable
    rig.cluster.install_drives_crd()
    reused, cordoned = rig.link("reused"), rig.link("cordoned")
    rig.start()
    rig.offered(reused)
    rig.drive(cordoned.resolve(), "Serving")
    rig.agent.kill()
    rig.ask(reused.resolve(), retire=True, erase=True)
    backup = rig.plane.backup()  # It has the request, and no record that the request was met.

    rig.start()
    assert rig.drive(reused.resolve(), "Retired").status.erasure
    rig.ask(reused.resolve())
    rig.use(reused)
    rig.ask(cordoned.resolve(), cordoned=True)
    rig.drive(cordoned.resolve(), "Cordoned")
    rig.plane.restore(backup, bump_revision=True)
    rig.held(reused)
    assert rig.drive(cordoned.resolve(), "Cordoned").spec.cordoned
    until(lambda: not rig.pv(cordoned), "the restored PV to be withdrawn")
    assert not rig.drive(reused.resolve(), "Retiring").spec.erase
    assert has_canary(reused)


def test_a_hand_over_that_follows_a_restored_hold_gives_no_later_data_away(restorable):
    rig = restorable
    path = rig.mount()
    rig.start()
    retain(rig, first := rig.use(path))
    rig.release(first)
    rig.delete(rig.wait(path, lambda pv: pv.released))
    held = rig.held(path)
    while_held = rig.plane.backup()
    rig.patch(held, claimRef=None)
    rig.wait(path, lambda pv: pv.claim is None and names.HELD not in pv.annotations)
    handed_on = rig.plane.backup()
    rig.use(path)

    rig.plane.restore(while_held, bump_revision=True)
    again = rig.wait(path, lambda pv: pv.held and pv.claim_uid != held.claim_uid)
    assert again.held == held.held
    rig.plane.restore(handed_on, bump_revision=True)
    rig.wait(path, lambda pv: pv.held and pv.claim_uid != again.claim_uid)
    assert has_canary(path)


@pytest.mark.parametrize("saved", ["before the agent's answer", "after it"])
def test_a_manifest_from_a_lifted_retain_does_not_lift_the_next_one(rig, saved):
    path = rig.mount()
    rig.start()
    retain(rig, used := rig.use(path))
    rig.agent.stop()
    rig.set_policy(used, "Delete")
    manifest = manifest_of(rig, path)
    rig.start()
    rig.wait(path, lambda pv: not pv.annotations[names.LAST_CLAIM].endswith("/Retain"))
    manifest = manifest_of(rig, path) if saved == "after it" else manifest
    retain(rig, used)
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    rig.api.patch(VOLUMES, used.name, manifest)
    rig.held(path)
    assert has_canary(path)


def test_a_manifest_with_no_stamp_does_not_undo_a_hand_over(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    saved = {"spec": manifest_of(rig, path)["spec"]}
    retain(rig, used)
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    rig.patch(used, claimRef=None)
    rig.wait(path, lambda pv: not pv.annotations[names.LAST_CLAIM].endswith("/Retain"))
    rig.api.patch(VOLUMES, used.name, saved)
    rig.held(path)
    assert has_canary(path)
