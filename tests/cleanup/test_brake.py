from common.contract import names
from common.kube.resources import VOLUMES
from lab.wait import until
from tests.cleanup.harness import BRAKE


def test_each_claim_waits_for_its_own_node_or_approval(scene):
    words = ["a", "b", "c", "d"]
    for word in words:
        scene.node(word)
    a, b, c, d = (scene.pair(word, word) for word in words)
    for word in words:
        scene.lose(word)
    first = scene.start(BRAKE)
    for name in (a, b, c, d):
        assert f"kubectl annotate pv {name} {names.CLEANUP}=approved" in scene.wait_status(name, "Paused: ")
    until(lambda: len(scene.events(a, "CleanupPaused")) == 2, "a warning on the PV and one on the claim")
    scene.canary()  # an unbound PV is not braked
    assert (first.figure("paused"), first.figure("missing_nodes")) == (1, 4)
    assert scene.untouched(a, b, c, d)

    scene.annotate(VOLUMES, a, "approved")
    scene.wait_gone(a)
    scene.node("b")
    until(lambda: scene.status(b) == "")
    scene.canary()
    assert first.figure("missing_nodes") == 2
    assert scene.untouched(b, c, d)

    first.stop()
    second = scene.start(BRAKE)
    scene.canary()
    assert scene.untouched(b, c, d)
    assert second.figure("paused") == 1
    scene.node("c")
    scene.annotate(VOLUMES, d, "approved")
    scene.wait_gone(d)
    until(lambda: second.figure("paused") == 0)
    assert scene.untouched(b, c)


def test_the_third_loss_pauses_the_first_two_and_an_approval_ends_with_the_absence(scene):
    for word in "abc":
        scene.node(word)
    a, b, c = (scene.pair(word, word) for word in "abc")
    scene.start(BRAKE, delay="1h")
    scene.lose("a", "b")
    scene.wait_status(a, "Waiting: ")
    scene.wait_status(b, "Waiting: ")
    scene.lose("c")
    for name in (a, b, c):
        scene.wait_status(name, "Paused: ")
    scene.annotate(VOLUMES, a, "approved")
    scene.wait_status(a, "Waiting: ")
    scene.node("a")
    until(lambda: names.CLEANUP not in scene.cluster.volume(a).annotations)


def test_half_of_the_nodes_may_go(scene):
    for word in "xyz":
        scene.node(word)
    lost = [scene.pair(word, word) for word in "abc"]
    scene.start("--max-missing-fraction=0.5")
    scene.wait_gone(*lost)
