"""Only the disk that was released is wiped."""

import subprocess

import pytest

from agent.destroy.live_check import no_claim_is_left
from agent.ledger.file import Ledger
from agent.model.wipe import Refused
from agent.volumes.record import Wiping
from common.contract import names
from common.kube.resources import CLAIMS, VOLUMES
from lab.disks import Disks
from lab.wait import stays, until
from tests.agent.rig import CANARY, alive, has_canary, is_empty, relink, wipe_request, write_canary


def test_a_link_that_now_leads_to_another_disk_is_held_and_untouched(rig):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    original = path.resolve()
    rig.start()
    used = rig.use(path)
    relink(path, rig.disks.filesystem())
    rig.says(path, "Different", names.HEALTH)
    assert "is now loop:" in rig.event(used.claim.uid, "VolumeUnhealthy")
    rig.release(used)
    assert "no longer the disk" in rig.held(path).held
    assert rig.runs() == []
    assert has_canary(original)


def test_a_swap_that_no_event_announces_is_caught_on_the_open_descriptor(rig, tmp_path):
    rig.configure(blockCleanerCommand=rig.cleaner())
    (by_id := tmp_path / "by-id" / "disk").parent.mkdir()
    by_id.symlink_to(rig.disks.device())
    other = rig.disks.filesystem()
    path = rig.link("a", by_id)
    rig.start()
    used = rig.use(path)
    relink(by_id, other)
    rig.release(used)
    rig.held(path)
    assert rig.runs() == []


def test_a_blank_replacement_under_a_released_pv_is_published_without_a_wipe(rig):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    agent = rig.start()
    used = rig.use(path)
    agent.stop()
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    relink(path, rig.disks.device())
    rig.start()
    assert rig.offered(path, after=used).annotations[names.DISK] != used.annotations[names.DISK]
    assert rig.runs() == []


def test_a_blank_replacement_under_a_bound_pv_is_recorded_and_reported(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.disks.unmount(path)
    rig.says(path, "Missing", names.HEALTH)
    until(lambda: rig.metric("volume_unhealthy", pv=used.name, problem="Missing"))
    rig.mount()
    replaced = rig.says(path, "Replaced", names.HEALTH)
    assert (replaced.uid, replaced.phase, replaced.capacity) == (used.uid, "Bound", used.capacity)
    rig.unchanged(replaced)
    write_canary(path)
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_blank_new_device_is_reported_as_such_though_the_first_write_of_that_fails(rig, proxy):
    rig.behind(proxy)
    path = rig.link()
    agent = rig.start()
    used = rig.use(path)
    agent.stop()
    relink(path, rig.disks.device())
    fault = proxy.fail(f"PATCH .*/{used.name}", 500, times=1)
    rig.start(ready=False)
    replaced = rig.wait(path, lambda pv: pv.health)
    assert (fault.times, replaced.health.code) == (0, "Replaced")
    write_canary(path)
    rig.release(used)
    rig.offered(path, after=used)
    assert not has_canary(path)


def test_a_class_can_accept_whatever_disk_is_at_the_path(rig):
    rig.configure(verifyDiskIdentity=False)
    path = rig.link()
    rig.start()
    used = rig.use(path)
    relink(path, rig.disks.filesystem())
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_device_that_is_still_mounted_waits(rig, tmp_path):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link("a", device := rig.disks.device())
    rig.start()
    used = rig.use(path)
    subprocess.run(["mkfs.ext4", "-q", device], check=True)
    rig.disks.mount(device, tmp_path / "kubelet")
    rig.release(used)
    rig.says(path, "still mounted")
    assert "still mounted" in rig.event(used.uid, "VolumeFailedDelete")
    assert rig.runs() == []
    rig.disks.unmount(tmp_path / "kubelet")
    rig.offered(path, after=used)
    assert len(rig.runs()) == 1


def test_a_device_with_a_loop_stacked_on_it_waits(rig, tmp_path):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    rig.start()
    used = rig.use(path)
    kubelet = Disks(tmp_path / "kubelet")
    stacked = kubelet.attach(path.resolve())
    rig.release(used)
    rig.says(path, f"in use by {stacked.name}")
    assert rig.runs() == []
    kubelet.close()
    rig.offered(path, after=used)


def test_a_mount_inside_the_volume_is_never_entered(rig, tmp_path):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    inside = rig.disks.bind(tmp_path / "precious", path / "deep" / "inside")
    write_canary(inside)
    rig.release(used)
    rig.says(path, f'"{inside}" is another mount')
    rig.disks.unmount(inside)
    rig.offered(path, after=used)
    assert is_empty(path)
    assert has_canary(tmp_path / "precious")


def test_a_pv_whose_path_is_outside_its_folder_is_not_wiped(rig, tmp_path):
    write_canary(outside := rig.disks.tmpfs(tmp_path / "outside"))
    path = rig.mount()
    agent = rig.start()
    used = rig.use(path)
    agent.stop()
    edited = rig.api.get(VOLUMES, used.name)
    rig.release(used)
    rig.delete(used)
    rig.gone(used)
    edited["spec"]["local"]["path"] = str(outside)
    del edited["metadata"]["resourceVersion"]
    rig.api.create(VOLUMES, edited)
    rig.start()
    rig.says(outside, f"is outside {rig.folder}")
    rig.held(path)
    assert has_canary(outside)
    assert has_canary(path)


def test_a_stale_cache_does_not_wipe_what_is_now_retained(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    proxy.stall("GET .*/persistentvolumeclaims/")
    rig.release(used)
    until(lambda: proxy.seen("GET .*/persistentvolumeclaims/"))
    proxy.stall("GET .*/persistentvolumeclaims/|persistentvolumes.*watch=true")
    rig.set_policy(used, "Retain")
    proxy.stall("persistentvolumes.*watch=true")
    assert "no longer released with policy Delete" in rig.event(used.uid, "VolumeFailedDelete")
    assert has_canary(path)


def test_a_pv_marked_released_while_its_claim_lives_is_not_wiped(rig):
    """The binder mends such a status at once, so the claim is asked about without the agent's loop."""
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    request = wipe_request(pv_name=used.name, claim=used.claim)
    with pytest.raises(Refused, match="still exists"):
        no_claim_is_left(rig.api, [request.claim], request.pv_name)
    no_claim_is_left(rig.api, [used.claim], "another-pv")
    rig.release(used)
    until(lambda: not rig.api.get(CLAIMS, used.claim.name, used.claim.namespace))
    rig.cluster.add_claim(used.claim.name, "none")
    no_claim_is_left(rig.api, [request.claim], request.pv_name)


def test_a_removed_label_is_not_a_deletion(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.api.patch(VOLUMES, used.name, {"metadata": {"labels": {names.NODE: None}}})
    assert rig.wait(path, lambda pv: pv.version > used.version + 1).uid == used.uid
    assert has_canary(path)


def test_a_wipe_is_not_resumed_on_a_remembered_policy(rig):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    agent = rig.start()
    used = rig.use(path)
    rig.release(used)
    (cleaner,) = until(rig.runs)
    agent.kill()
    until(lambda: not alive(cleaner), "the cleaner to die with the agent")
    rig.set_policy(used, "Retain")
    rig.delete(used)
    rig.gone(used)
    rig.finish()
    rig.start()
    rig.held(path)
    assert has_canary(path)


@pytest.mark.parametrize("change", [{"claimRef": None}, {"persistentVolumeReclaimPolicy": "Retain"}])
def test_a_wipe_stops_when_its_pv_is_handed_on_or_retained(rig, change):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    rig.start()
    used = rig.use(path)
    rig.release(used)
    (cleaner,) = until(rig.runs)
    rig.patch(used, **change)
    assert "partly wiped" in rig.event(used.uid, "WipeStopped")
    assert not alive(cleaner)
    rig.finish()
    stays(lambda: has_canary(path) and rig.pv(path).uid == used.uid, seconds=0.6)


def test_a_second_release_of_one_pv_is_wiped_again(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    proxy.fail("DELETE", 500)
    rig.release(used)
    until(lambda: proxy.seen("DELETE"))
    proxy.stall("persistentvolumes.*watch=true")
    rig.patch(used, claimRef=None)
    again = rig.cluster.bind("second", rig.offered(path))
    write_canary(path)
    rig.release(again)
    rig.wait(path, lambda pv: pv.released)
    proxy.heal()
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_cleaner_is_stopped_when_its_path_comes_to_lead_elsewhere(rig):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    rig.start()
    rig.release(rig.use(path))
    (cleaner,) = until(rig.runs)
    with open(other := rig.disks.device(), "r+b") as device:
        device.write(CANARY)
    relink(path, other)
    rig.held(path)
    until(lambda: not alive(cleaner))
    assert other.read_bytes().startswith(CANARY)


def test_a_disk_that_is_renamed_during_its_wipe_gets_no_pv_until_that_ends(rig):
    rig.configure(blockCleanerCommand=["/scripts/shred.sh", "100000"])
    path = rig.link()
    rig.start()
    rig.release(used := rig.use(path))
    rig.says(path, "Wiping")
    moved = path.rename(rig.folder / "b")
    assert "is not published" in rig.event(rig.node_uid, "VolumeWaiting")
    assert rig.pv(moved) is None
    rig.set_policy(used, "Retain")
    rig.held(moved)


@pytest.mark.parametrize("then", ["its PV is deleted", "the other is handed on", "the other is deleted"])
def test_a_wipe_that_another_pvs_retain_has_kept_back_does_not_start_by_itself(rig, then):
    old = rig.link("old")
    rig.start()
    used = rig.use(old)
    rig.set_policy(used, "Retain")
    rig.says(old, "/Retain", names.LAST_CLAIM)
    new = old.rename(old.with_name("new"))
    second = rig.held(new)
    rig.release(used)
    rig.wait(old, lambda pv: pv.released)
    rig.set_policy(second, "Delete")
    rig.says(new, f"{used.name} retained data", names.HELD)

    if then == "the other is handed on":
        rig.patch(used, claimRef=None)
    else:
        rig.delete(second if then == "its PV is deleted" else used)
    rig.gone(second if then == "its PV is deleted" else used)
    held = rig.held(new)
    stays(lambda: has_canary(new) and rig.pv(new).held)
    rig.delete(used)
    rig.gone(used)
    rig.set_policy(held, "Delete")
    rig.offered(new, after=held)
    assert is_empty(new)


@pytest.mark.parametrize("pv_deleted", [False, True])
def test_a_copy_of_the_released_filesystem_on_another_drive_is_held(rig, pv_deleted):
    path = rig.disks.mount(original := rig.disks.filesystem(), rig.folder / "a")
    agent = rig.start()
    used = rig.use(path)
    rig.disks.tmpfs(inside := path / "in-the-way")
    rig.release(used)
    rig.says(path, "another mount inside")
    agent.kill()
    rig.disks.unmount(inside)
    rig.disks.unmount(path)
    (copy := rig.disks.device(len(data := original.read_bytes()))).write_bytes(data)
    rig.disks.mount(copy, path)
    if pv_deleted:
        rig.delete(used)
        rig.gone(used)
        ledger = Ledger(rig.host.state_dir, rig.api.clock)  # It is put as if the agent had seen that deletion.
        ledger.load()
        ((identity, record),) = ledger.history.volumes.items()
        ledger.put_volumes({identity: record.become(Wiping(claim=used.claim, pv_deleted=True))})
        assert ledger.save()
    rig.start()
    assert "on another drive, so it may be a copy" in rig.held(path).held
    assert has_canary(path)
