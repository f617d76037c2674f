"""With no setting changed, data that nobody gave up is neither offered nor wiped, wherever its disk turns up."""

import os
import shutil
import subprocess
from urllib.parse import quote

import pytest

from agent.cluster.other_pvs import OtherPvs, Sought
from agent.ledger.file import Ledger
from agent.model.pvs import mark_label, upstream_name
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import watch_events
from common.kube.resources import NODES, VOLUMES
from lab.wait import stays, until
from tests.agent.rig import CANARY, MIB, has_canary, is_empty, relink, write_canary, writes_to

LARGE = 256 << 30  # sparse, and too large to be read before a test looks
under_any_setting = pytest.mark.parametrize(
    "settings", [{}, {"unknownData": "Publish"}, {"unknownData": "Wipe"}], ids=["default", "Publish", "Wipe"]
)


def write_at(device, offset, data=CANARY):
    with device.open("r+b", buffering=0) as file:
        file.seek(offset)
        file.write(data)
        os.fsync(file.fileno())


def used_filesystem(rig):
    device = rig.disks.filesystem()
    path = rig.disks.mount(device, rig.folder / "a")
    rig.start()
    return device, path, rig.use(path)


def retained(rig, pv):
    rig.set_policy(pv, "Retain")
    rig.says(pv.path, "Retain", names.LAST_CLAIM)
    rig.release(pv)
    return rig.wait(pv.path, lambda now: now.released)


@pytest.fixture
def other(make_rig, rig):
    """A second node with the same class."""
    return make_rig(f"{rig.node}-other", rig.storage_class)


@under_any_setting
@pytest.mark.parametrize("arrives_as", ["mount", "device"])
def test_a_bound_disk_that_is_moved_to_another_node_is_held_for_as_long_as_its_pv_exists(
    rig, other, history, settings, arrives_as
):
    device, path, bound = used_filesystem(rig)
    rig.disks.unmount(path)
    rig.says(path, "Missing", names.HEALTH)
    other.configure(**settings)
    moved = other.link(device=device) if arrives_as == "device" else other.disks.mount(device, other.folder / "a")
    other.start("--discovery-period=300ms")
    held = other.held(moved)
    assert bound.name in held.held

    other.set_policy(held, "Delete")
    other.says(moved, bound.name)
    assert CANARY in device.read_bytes() or has_canary(moved)
    assert not history.offers(moved)

    rig.release(bound)
    rig.delete(bound)
    other.offered(moved)
    assert is_empty(moved)


def test_a_copy_of_a_filesystem_that_another_node_is_using_proves_nothing(rig, other):
    device, _, bound = used_filesystem(rig)
    rig.api.request(
        "patch",
        NODES,
        rig.node,
        subresource="status",
        body={"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
    )
    os.sync()
    (copy := other.disks.device()).write_bytes(device.read_bytes())
    path = other.disks.mount(copy, other.folder / "a")
    other.start()
    held = other.held(path)
    assert bound.name not in held.held
    other.set_policy(held, "Delete")
    other.offered(path)
    assert has_canary(rig.folder / "a")


@pytest.mark.parametrize("kind", ["mount", "device"])
@pytest.mark.parametrize("what", ["another node name", "another release", "cleanup ran"])
def test_a_used_disk_is_held_after_a_reinstall(make_rig, rig, cluster, history, kind, what):
    path = rig.link() if kind == "device" else rig.mount(kind="ext4")
    rig.start()
    used = rig.use(path)
    rig.agent.stop()
    shutil.rmtree(rig.host.state_dir)
    rig.host.state_dir.mkdir()
    if what == "another node name":
        rig = make_rig(f"{rig.node}-renamed", rig.storage_class)
        rig.folder = path.parent
    elif what == "another release":
        rig.storage_class = cluster.add_class(f"{rig.node}-renamed")["metadata"]["name"]
        rig.folder = rig.folder.rename(rig.folder.with_name("renamed")) if kind == "device" else rig.folder
        path = rig.folder / path.name
    else:
        rig.release(used)
        rig.delete(used)
        rig.gone(used)
    rig.configure()
    rig.start()
    if what == "another release" and kind == "mount":  # its PV is still there, at the same path
        until(lambda: rig.metric("skipped_entries", reason="foreign-pv"))
    else:
        rig.held(path)
    assert has_canary(path)
    assert not history.offers(path, after=used)


@under_any_setting
@pytest.mark.parametrize("pv", ["kept", "deleted"])
def test_a_retained_mount_is_recognised_when_its_device_is_linked_instead(rig, history, settings, pv):
    rig.configure(**settings)
    device, path, bound = used_filesystem(rig)
    kept = retained(rig, bound)
    rig.disks.unmount(path)
    if pv == "deleted":
        rig.says(path, "Missing", names.HEALTH)
        rig.delete(kept)
        rig.gone(kept)
    link = rig.link("b", device)
    assert f"same drive as {path}" in rig.held(link).held
    assert CANARY in device.read_bytes()
    assert not history.offers(link)


def test_a_mount_that_was_held_while_it_was_away_is_still_recognised_under_its_device(rig, history):
    rig.configure(unknownData="Wipe")
    device, path, bound = used_filesystem(rig)
    kept = retained(rig, bound)
    rig.disks.unmount(path)
    rig.says(path, "Missing", names.HEALTH)
    old_stamp = {"annotations": {names.LAST_CLAIM: bound.annotations[names.LAST_CLAIM]}}
    rig.api.patch(VOLUMES, kept.name, {"metadata": old_stamp, "spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    rig.held(path)
    assert f"same drive as {path}" in rig.held(link := rig.link("b", device)).held
    assert CANARY in device.read_bytes()
    assert not history.offers(link)


@pytest.mark.parametrize("pv_deleted", [False, True])
def test_the_wipe_of_a_device_ends_the_record_of_the_filesystem_on_it(rig, pv_deleted):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    device, path, bound = used_filesystem(rig)
    kept = retained(rig, bound)
    rig.disks.unmount(path)
    rig.says(path, "Missing", names.HEALTH)
    rig.delete(kept)
    rig.gone(kept)
    rig.set_policy(held := rig.held(link := rig.link("b", device)), "Delete")
    until(rig.runs, "the wipe to begin")
    if pv_deleted:
        rig.delete(held)
        rig.ledger_has('"pv_deleted":true')
    rig.finish()
    rig.offered(link, after=held)
    assert list(Ledger(rig.host.state_dir, rig.api.clock).read().volumes) == [held.annotations[names.DISK]]


def test_a_retained_device_is_recognised_when_its_tenants_filesystem_is_mounted_instead(rig, history):
    rig.configure(unknownData="Publish")
    link = rig.link(device=(device := rig.disks.device()))
    rig.start()
    bound = rig.use(link)
    subprocess.run(["mkfs.ext4", "-q", device], check=True)
    write_canary(elsewhere := rig.disks.mount(device, rig.host.folder / "elsewhere"))
    rig.disks.unmount(elsewhere)
    retained(rig, bound)
    link.unlink()
    path = rig.disks.mount(device, rig.folder / "b")
    assert f"same drive as {link}" in rig.held(path).held
    assert not history.offers(path)


@pytest.mark.parametrize("cleaner", [None, "dd_zero.sh", "blkdiscard.sh", "shred.sh", "its own"])
def test_a_device_that_is_moved_in_mid_wipe_does_not_look_blank(rig, other, history, cleaner):
    """The other node would take it by a rule, and would read only its ends."""
    device = rig.disks.device(64 * MIB)
    if cleaner == "its own":
        zero_the_start = "os.pwrite(os.open(os.environ['LOCAL_PV_BLKDEVICE'], os.O_WRONLY), bytes(1 << 20), 0)"
        rig.configure(blockCleanerCommand=rig.cleaner(f"{zero_the_start}; time.sleep(60)"))
    else:
        rig.configure(wipeRate="4Mi", **{"blockCleanerCommand": [f"/scripts/{cleaner}"]} if cleaner else {})
    link = rig.link(device=device)
    rig.start()
    bound = rig.use(link)
    write_at(device, 0)
    write_at(device, 60 * MIB)
    rig.release(bound)
    until(lambda: not device.read_bytes().startswith(CANARY), "the wipe to begin")
    rig.agent.kill()
    link.unlink()
    assert CANARY in device.read_bytes()

    other.configure(deviceSelector={"types": ["loop"], "paths": [str(device)], "settleTime": "0s"})
    other.start("--discovery-period=300ms")
    until(lambda: other.metric("devices", verdict="not-blank"))
    assert not other.volumes()


@pytest.mark.parametrize("offset", [2 * MIB, 33 * MIB + 512, 62 * MIB])
def test_a_device_with_data_only_between_its_ends_is_held_and_never_written(rig, history, offset):
    write_at(device := rig.disks.device(64 * MIB), offset, b"\1")
    link, blank = rig.link(device=device), rig.link("blank")
    writes = [writes_to(each.resolve()) for each in (link, blank)]
    rig.start()
    rig.held(link)
    rig.offered(blank)
    assert not history.offers(link)
    assert [writes_to(each.resolve()) for each in (link, blank)] == writes


def test_a_device_that_is_being_read_shows_the_time_left_and_can_be_wiped_instead(rig, history):
    link = rig.link(device=rig.disks.device(LARGE))
    write_at(link, LARGE - 8 * MIB)
    rig.start()
    pv = rig.says(link, " is left")
    assert (pv.status.code, pv.phase) == ("Reading", "Available")
    assert f"kubectl localpv release {pv.name} --wipe" in pv.status.message
    assert not history.offers(link)
    plugin = ["kubectl-localpv", f"--kubeconfig={rig.plane.kubeconfig}", "release", pv.name, "--wipe", "--yes"]
    subprocess.run(plugin, check=True)
    assert names.WIPED in rig.offered(link).annotations
    with link.open("rb") as device:
        assert os.pread(device.fileno(), len(CANARY), LARGE - 8 * MIB) == bytes(len(CANARY))


@pytest.mark.parametrize("settings", [{"unknownData": "Publish"}, {"blockCleanerCommand": ["/scripts/quick_reset.sh"]}])
def test_a_class_that_does_not_mind_unknown_data_reads_no_device_whole(rig, settings):
    rig.configure(**settings)
    write_canary(link := rig.link(device=rig.disks.device(LARGE)))
    rig.start()
    rig.offered(link)


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_upstreams_free_pv_is_held_if_its_volume_has_data(rig, kind):
    path = rig.mount() if kind == "mount" else rig.link(device=rig.disks.filesystem())
    write_canary(path)
    pv = rig.upstream_pv(f"{rig.node}-old", path)
    rig.start()
    assert rig.held(path).uid == pv.uid
    assert has_canary(path)


@pytest.mark.parametrize("left_by", ["quick_reset.sh", "shred.sh", "dd_zero.sh"])
def test_upstreams_free_device_is_adopted_with_what_its_cleaner_left(rig, left_by):
    link = rig.link(device=(device := rig.disks.filesystem()))
    if left_by == "quick_reset.sh":
        subprocess.run(["wipefs", "-aq", device], check=True)
    else:
        device.write_bytes(b"\x5a\x17\xc3" * (10 * MIB) if left_by == "shred.sh" else bytes(32 * MIB))
    left = device.read_bytes()
    pv = rig.upstream_pv(upstream_name("a", rig.node, rig.storage_class), link)
    rig.start("--discovery-period=200ms")
    assert rig.says(link, "loop", names.DISK).uid == pv.uid
    rig.agent.stop()
    rig.start("--discovery-period=200ms")
    stays(lambda: (now := rig.pv(link)).uid == pv.uid and not now.claim)
    assert device.read_bytes() == left

    write_at(device, 0)
    assert "while no claim had it" in rig.held(link).held


@pytest.mark.parametrize("kind", ["tmpfs", "device"])
@pytest.mark.parametrize("when", ["on offer", "agent down", "disk away"])
def test_a_free_volume_that_something_writes_to_is_held(rig, history, kind, when):
    disk = rig.disks.device(12 * MIB) if kind == "device" else rig.disks.tmpfs(rig.host.folder / "disk")
    path = rig.folder / "a"

    def attach():
        rig.link(device=disk) if kind == "device" else rig.disks.bind(disk, path)

    attach()
    rig.start("--discovery-period=200ms")
    rig.release(used := rig.use(path))
    free = rig.offered(path, after=used)
    if when == "agent down":
        rig.agent.kill()
    elif when == "disk away":
        path.unlink() if kind == "device" else rig.disks.unmount(path)
        rig.gone(free)
    write_canary(disk)
    if when == "agent down":
        rig.start()
    elif when == "disk away":
        last = history[-1]
        attach()
        rig.held(path)
        assert not history.offers(path, after=last)
    rig.held(path)
    assert has_canary(path)


@pytest.mark.parametrize("kind", ["tmpfs", "device"])
def test_a_volume_that_was_handed_on_stays_on_offer_whatever_is_written(rig, kind):
    path = rig.add(kind)
    rig.start("--discovery-period=200ms")
    rig.patch(retained(rig, rig.use(path)), claimRef=None)
    free = rig.offered(path)
    (path / "more").touch() if kind == "tmpfs" else write_at(path, 0)
    stays(lambda: (now := rig.pv(path)).uid == free.uid and not now.claim, seconds=1.5)


@pytest.mark.parametrize("made", ["before the agent's PV", "after it"])
def test_no_wipe_happens_while_a_hand_made_pv_has_the_same_node_and_path(rig, cluster, made):
    path = rig.folder / "a"

    def make_by_hand():
        return cluster.bind("by-hand", rig.upstream_pv(f"{rig.node}-by-hand", path, uid=""))

    rig.start()
    by_hand = make_by_hand() if made == "before the agent's PV" else None
    rig.mount()
    own = rig.use(path)
    by_hand = by_hand or make_by_hand()
    rig.release(own)
    assert by_hand.name in rig.says(path, "same node and path").status.message
    assert has_canary(path)


@pytest.mark.parametrize("kind", ["mount", "device"])
def test_unknown_data_that_was_handed_on_is_held_again_when_its_drive_is_to_be_erased(rig, cluster, kind):
    cluster.install_drives_crd()
    device = rig.disks.filesystem() if kind == "mount" else rig.disks.device()
    write_canary(path := rig.link(device=device) if kind == "device" else rig.disks.mount(device, rig.folder / "a"))
    rig.start()
    rig.patch(rig.held(path), claimRef=None)
    rig.offered(path)
    rig.ask(device, retire=True, erase=True)
    held = rig.held(path)
    rig.drive(device, "Retiring", f"{held.name} keeps its data")
    assert has_canary(path)


def test_the_usual_cycle_searches_no_other_pvs(rig, proxy):
    paths = [rig.link("a"), rig.mount("b")]
    rig.behind(proxy)
    rig.start()

    def cycle():
        for path in paths:
            rig.release(used := rig.use(path))
            rig.offered(path, after=used)
        return [request.line for request in proxy.seen(r"GET /api/v1/persistentvolumes\?(?!.*watch=)")]

    assert all("labelSelector" in line for line in cycle())
    proxy.requests.clear()
    assert cycle() == []


def test_a_claim_gets_its_own_disk_back_from_a_replacement_that_nobody_wrote_to(rig, history):
    own, blank = rig.disks.device(12 * MIB), rig.disks.device(12 * MIB)
    link = rig.link(device=own)
    rig.start()
    bound = rig.use(link)
    relink(link, blank)
    rig.says(link, "Replaced", names.HEALTH)
    relink(link, own)
    assert rig.wait(link, lambda pv: not pv.health).annotations[names.DISK] == bound.annotations[names.DISK]
    assert has_canary(link)
    rig.offered(rig.link("b", blank))
    rig.release(bound)
    rig.offered(link, after=bound)
    assert is_empty(link)


@pytest.mark.parametrize("written", [False, True], ids=["unwritten", "written"])
def test_a_mount_comes_back_under_its_claim_only_if_its_replacement_has_nothing_to_lose(rig, written):
    own, path, bound = used_filesystem(rig)
    rig.disks.unmount(path)
    rig.disks.mount(rig.disks.filesystem(), path)
    rig.says(path, "Replaced", names.HEALTH)
    if written:
        (path / "new").touch()
        rig.seen_with_data(path)
    rig.disks.unmount(path)
    rig.disks.mount(own, path)
    now = rig.wait(path, lambda pv: pv.health.code == ("Different" if written else ""))
    assert (now.annotations[names.DISK] == bound.annotations[names.DISK]) != written
    assert has_canary(path)


def test_a_device_with_data_between_its_ends_does_not_pass_for_a_blank_replacement(rig):
    write_canary(foreign := rig.disks.device(64 * MIB))
    link = rig.link(device=(own := rig.disks.device(64 * MIB)))
    rig.start()
    rig.use(link)
    write_at(own, 0)
    rig.seen_with_data(link)
    relink(link, foreign)
    rig.wait(link, lambda pv: pv.health.code == "Different" and not pv.status)
    relink(link, own)
    rig.wait(link, lambda pv: not pv.health)
    rig.held(rig.link("b", foreign))


@pytest.mark.parametrize(("kind", "conflicts"), [("mount", 0), ("device", 0), ("device", 3)])
def test_a_bound_disk_is_held_on_another_node_though_its_claim_has_written_nothing(
    rig, other, cluster, history, proxy, kind, conflicts
):
    """A device's hold is a patch, which can lose a race with the first status that Kubernetes gives the PV."""
    other.behind(proxy)
    proxy.fail("PATCH /api/v1/persistentvolumes/", 409, times=conflicts)
    device = rig.disks.filesystem() if kind == "mount" else rig.disks.device()

    def attach(node):
        return node.disks.mount(device, node.folder / "a") if kind == "mount" else node.link(device=device)

    path = attach(rig)
    rig.start()
    bound = cluster.bind("claim", rig.offered(path))
    rig.disks.unmount(path) if kind == "mount" else path.unlink()
    moved = attach(other)
    other.start("--discovery-period=200ms")
    held = other.held(moved)
    assert bound.name in held.held
    stays(lambda: other.pv(moved).uid == held.uid and not history.offers(moved))


def test_new_disks_share_a_slow_search_and_each_gets_its_own_answer(rig, other, cluster, history, proxy):
    """The claims have written nothing, so only the search tells their disks from the new ones."""
    devices = [rig.disks.device() for _ in range(2)]
    links = [rig.link(f"used{number}", device) for number, device in enumerate(devices)]
    rig.start()
    bound = [cluster.bind(link.name, rig.offered(link)) for link in links]
    for link in links:
        link.unlink()
    search = rf"GET /api/v1/persistentvolumes\?.*{quote(f'!{names.DISK}', safe='')}"
    other.behind(proxy)
    proxy.stall(search)
    moved, new = [other.link("early", devices[0])], [other.mount(f"new{number}", "ext4") for number in range(4)]
    new += [other.link(f"new{number}") for number in range(4, 8)]
    other.start()
    moved.append(other.link("late", devices[1]))
    other.wait(moved[1], lambda pv: pv.phase == "Available")
    other.offered(other.mount("needs-no-search"))
    assert len(proxy.seen(search)) == 1
    assert not any(map(history.offers, (*moved, *new)))

    proxy.heal()
    for path, pv in zip(moved, bound, strict=True):
        assert pv.name in other.held(path).held
    for path in new:
        other.offered(path)
    assert not any(map(history.offers, moved))
    assert len(proxy.seen(search)) < len(new)


def test_a_release_for_unknown_data_names_its_own_disk_whatever_an_old_manifest_left_on_the_pv(rig, proxy):
    rig.configure(unknownData="Wipe")
    write_canary(link := rig.link())
    rig.behind(proxy)
    proxy.fail("PATCH /api/v1/persistentvolumes/", 500)
    rig.start(ready=False)
    pv = rig.wait(link, lambda pv: pv.phase == "Available")
    rig.agent.stop()
    other_disk = {"annotations": {names.DISK: "wwid:naa.other"}, "labels": {names.DISK: mark_label("wwid:naa.other")}}
    rig.api.patch(VOLUMES, pv.name, {"metadata": other_disk})
    proxy.heal()
    since = {"resourceVersion": str(pv.version), "fieldSelector": f"metadata.name={pv.name}", "timeoutSeconds": "60"}
    rig.start()
    states = (PersistentVolume.decode(each) for _, each in watch_events(rig.api.watch(VOLUMES, "", since)))
    released = next(state for state in states if state.claim_uid)
    assert released.policy == "Delete"
    assert released.annotations[names.DISK] == pv.annotations[names.DISK]
    assert released.labels[names.DISK] == pv.labels[names.DISK]


def test_a_search_for_more_disks_than_one_selector_takes_finds_each(rig):
    marks = sorted((f"wwid:naa.{rig.node}-{number}" for number in range(250)), key=mark_label)
    expected = {mark: [] for mark in marks}
    for number in (0, 99, 100, 249):
        pv = rig.upstream_pv(f"{rig.node}-{number}", rig.folder / str(number))
        labels = {names.NODE: "another", names.DISK: mark_label(marks[number])}
        rig.api.patch(VOLUMES, pv.name, {"metadata": {"labels": labels, "annotations": {names.DISK: marks[number]}}})
        expected[marks[number]] = [pv.name]
    found = OtherPvs(rig.api, rig.node, None).search_each({mark: Sought((mark,)) for mark in marks})
    assert {mark: [pv.name for pv in pvs] for mark, pvs in found.items()} == expected


@pytest.mark.parametrize("meanwhile", ["bound", "being wiped"])
def test_a_disk_that_comes_back_is_not_wiped_while_the_node_that_it_visited_has_a_claim_on_it(rig, other, meanwhile):
    link = rig.link(device=(device := rig.disks.device(64 * MIB)))
    rig.start()
    rig.release(first := rig.use(link))
    rig.offered(link, after=first)
    bound = rig.use(link)
    if meanwhile == "being wiped":
        rig.agent.stop()
        rig.configure(wipeRate="4Mi")
        rig.start()
        rig.delete(bound)
        rig.release(bound)
        rig.ledger_has('"pv_deleted":true')
        rig.agent.kill()
        link.unlink()
        rig.configure()
        rig.start()
    else:
        link.unlink()
        rig.says(link, "Missing", names.HEALTH)
    moved = other.link(device=device)
    other.start()
    other.patch(other.held(moved), claimRef=None)
    second = other.use(moved)
    moved.unlink()
    rig.link(device=device)
    if meanwhile == "bound":
        rig.release(bound)
    rig.says(link, second.name)
    assert has_canary(device)


def test_a_wiped_disk_that_moves_to_the_path_of_a_hand_made_pv_is_not_wiped_there(rig, cluster):
    device, first_path, used = used_filesystem(rig)
    rig.release(used)
    rig.offered(first_path, after=used)
    by_hand = cluster.bind("by-hand", rig.upstream_pv(f"{rig.node}-by-hand", path := rig.folder / "b", uid=""))
    rig.agent.stop()
    rig.disks.unmount(first_path)
    rig.disks.mount(device, path)
    rig.start()
    rig.release(rig.use(path))
    rig.says(path, by_hand.name)
    assert has_canary(path)
