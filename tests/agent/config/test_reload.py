"""Changing the config under a running agent."""

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import stays, until
from tests.agent.rig import alive, has_canary, is_empty


def test_a_forgotten_fs_type_replaces_unbound_pvs_only(rig):
    free, taken = rig.link("free"), rig.link("taken")
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    rig.configure(fsType="ext4")
    assert rig.offered(free, after=before).fs_type == "ext4"
    rig.unchanged(used)
    assert rig.metric("config_reloads_total", result="applied") == 1
    rig.release(used)
    assert rig.offered(taken, after=used).fs_type == "ext4"


def test_labels_and_owners_change_in_place_and_an_operators_own_stay(rig):
    rig.configure({"labelsForPV": {"old": "1", "kept": "1"}})
    free, taken = rig.mount("free"), rig.mount("taken")
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    rig.api.patch(VOLUMES, before.name, {"metadata": {"labels": {"mine": "1"}}})
    rig.configure({"labelsForPV": {"kept": "2"}, "setPVOwnerRef": True, "useNodeNameOnly": True}, labels={"new": "1"})
    after = rig.wait(free, lambda pv: "new" in pv.labels)
    assert after.uid == before.uid
    assert {k: v for k, v in after.labels.items() if "/" not in k} == {"kept": "2", "new": "1", "mine": "1"}
    assert after.annotations[names.PROVISIONED_BY] == f"local-volume-provisioner-{rig.node}"
    assert [owner["uid"] for owner in after.owners] == [rig.node_uid]
    rig.unchanged(used, 0.2)
    rig.set_policy(after, "Retain")
    rig.wait(free, lambda pv: not pv.owners)


def test_a_renamed_class_never_gives_a_disk_two_pvs(rig, cluster):
    free, taken = rig.mount("free"), rig.mount("taken")
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    rig.storage_class += "-new"
    cluster.add_class(rig.storage_class)
    rig.configure()

    def renamed():
        volumes = rig.volumes()
        assert len({pv.path for pv in volumes}) == len(volumes)
        return any(pv.storage_class == rig.storage_class for pv in volumes)

    until(renamed)
    assert rig.offered(free, after=before).storage_class == rig.storage_class
    rig.unchanged(used)
    rig.release(used)
    assert rig.offered(taken, after=used).storage_class == rig.storage_class
    assert is_empty(taken)


def test_a_class_is_removed_and_added_again(rig):
    free, taken = rig.mount("free"), rig.mount("taken")
    rig.start()
    before, used = rig.offered(free), rig.use(taken)
    rig.host.configure({"storageClassMap": ""})
    rig.gone(before)
    rig.unchanged(used, 0.3)
    rig.release(used)
    rig.says(taken, "no longer in the config")
    assert has_canary(taken)
    rig.configure()
    rig.offered(free)
    rig.offered(taken, after=used)


def test_a_released_volume_is_still_wiped_after_the_pattern_drops_it(rig):
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.configure(namePattern="nvme*")
    until(lambda: rig.metric("config_reloads_total", result="applied"))
    rig.release(used)
    rig.gone(used)
    assert is_empty(path)
    stays(lambda: not rig.volumes(), seconds=0.3)


def test_a_broken_config_leaves_the_last_good_one(rig):
    agent = rig.start()
    rig.configure(blockCleanerComand=["/scripts/shred.sh"])
    assert "did you mean blockCleanerCommand?" in rig.event(rig.node_uid, "ConfigRejected")
    assert (rig.metric("config_valid"), rig.metric("config_reloads_total", result="rejected")) == (0, 1)
    assert "the new config is rejected" in agent.log()
    rig.offered(rig.mount())
    rig.configure(colour="blue")
    assert '"colour"' in rig.event(rig.node_uid, "ConfigWarning")
    assert rig.metric("config_valid") == 1


def test_a_plain_folder_of_files_is_followed_too(rig, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    path = rig.mount()
    rig.start(f"--config-dir={folder}")
    (folder / "storageClassMap").write_text(f"{rig.storage_class}:\n  hostDir: {rig.folder}\n")
    rig.offered(path)


def test_a_running_wipe_is_neither_interrupted_nor_repeated(rig):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    rig.start(env={"JOB_CONTAINER_IMAGE": "image"})
    rig.release(used := rig.use(path))
    until(rig.runs)
    rig.configure({"useJobForCleaning": "yes"}, blockCleanerCommand=["false"])
    until(lambda: rig.metric("config_reloads_total", result="applied"))
    rig.says(path, "Wiping")
    rig.finish()
    assert rig.offered(path, after=used).annotations[names.WIPED].startswith("custom (reads as zero)")
    assert len(rig.runs()) == 1


@pytest.mark.parametrize("change", ["class removed", "folder changed"])
def test_a_wipe_stops_when_its_class_lets_go_of_the_volume(rig, change):
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    rig.start()
    rig.release(used := rig.use(path))
    (cleaner,) = until(rig.runs)
    rig.host.configure({}) if change == "class removed" else rig.configure(hostDir=rig.host.discovery_folder("other"))
    assert "class was removed" in rig.event(used.uid, "WipeStopped")
    assert not alive(cleaner)
    assert has_canary(path)
    rig.configure()
    rig.offered(path, after=used)
    assert is_empty(path)
