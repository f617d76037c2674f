"""Two PVs for one path on one node would give two claims the same disk."""

from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import until
from tests.cleanup.harness import on_host, on_name


def test_two_volumes_on_one_node_and_path_are_reported_until_one_goes(scene):
    scene.node("a", {names.HOSTNAME: scene("host")})
    scene.node("b")
    here, other_class = [on_host(scene("host"))], scene("other")
    ours = scene.volume("ours", "a", terms=here, local={"path": "/mnt/ssd0"})
    scene.volume("other-path", "a", terms=here, local={"path": "/mnt/ssd1"})
    scene.volume("other-node", "b", local={"path": "/mnt/ssd0"})
    for word in "not-ours-1", "not-ours-2":
        scene.volume(word, terms=here, storage_class=other_class, local={"path": "/mnt/shared"})
    controller = scene.start()
    assert controller.figure("duplicate_volumes") == 0

    hand_made = scene.volume("hand-made", terms=here, storage_class=other_class, local={"path": "/mnt//ssd0/"})
    event = scene.wait_event(ours, "DuplicateVolume")
    assert event["type"] == "Warning"
    assert f"{hand_made} is also /mnt/ssd0 on Node {scene('a')}" in event["message"]
    assert controller.figure("duplicate_volumes") == 1
    by_name = scene.volume("by-name", terms=[on_name(scene("a"))], local={"path": "/mnt/ssd0"})
    assert ours in scene.wait_event(by_name, "DuplicateVolume")["message"]
    assert controller.figure("duplicate_volumes") == 2

    scene.cluster.delete(VOLUMES, hand_made)
    scene.cluster.delete(VOLUMES, by_name)
    until(lambda: controller.figure("duplicate_volumes") == 0)
    assert scene.untouched(ours)
