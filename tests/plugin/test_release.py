"""What `release` and `approve-cleanup` refuse, and what they write."""

from common.contract import names
from common.contract.volume import ClaimRef
from common.kube.resources import CLAIMS, NODES, VOLUMES
from tests.plugin.sandbox import Keyboard


def test_release_refuses_what_is_not_its_to_free(sandbox):
    node = sandbox.node("a")
    held, bound = sandbox.held(node), sandbox.bound(node, "db")
    sandbox.claim("big", "2Gi")
    for volume, flags, words in [
        (sandbox.volume(node), "--wipe -y", "already available"),
        (bound, "--wipe -y", "still exists"),
        (bound, "--keep-data -y", "still exists"),
        (sandbox.released(node, "Delete"), "--keep-data -y", "its wipe may have begun"),
        (sandbox.released(node, notes={names.PROVISIONED_BY: ""}), "--wipe -y", "none would wipe it"),
        (sandbox.volume(node, claimRef={"namespace": "a", "name": "b"}), "--wipe -y", "set aside for a/b"),
        (sandbox.released(node, local=None, hostPath={"path": "/x"}), "--wipe -y", "not a local volume"),
        (held, f"--keep-data -y --claim {sandbox.name}/db", f"already has the volume {bound}"),
        (held, f"--keep-data -y --claim {sandbox.name}/big", "1Gi less"),
        (held, "--wipe", "pass --yes"),
        (held, "--keep-data", "pass --yes"),
    ]:
        before = sandbox.cluster.volume(volume)
        assert words in sandbox.run("release", volume, *flags.split()).error
        after = sandbox.cluster.volume(volume)
        assert (after.claim, after.policy) == (before.claim, before.policy)
    assert "not yes" in sandbox.run("release", held, "--wipe", keyboard=Keyboard("no\n")).error
    assert sandbox.cluster.volume(held).held


def test_a_volume_that_is_bound_while_the_question_is_open_is_left_alone(sandbox):
    volume = sandbox.held(sandbox.node("a"))

    def hand_on():
        sandbox.api.patch(VOLUMES, volume, {"spec": {"claimRef": None}})
        sandbox.cluster.bind("heir", sandbox.cluster.volume(volume))

    result = sandbox.run("release", volume, "--wipe", keyboard=Keyboard("y\n", hand_on))
    assert (result.status, sandbox.cluster.volume(volume).policy) == (1, "Retain")
    assert "changed meanwhile" in result.err


def test_a_new_label_does_not_stop_a_release_and_a_misspelt_claim_can_be_corrected(sandbox):
    volume = sandbox.held(sandbox.node("a"))
    stamp = {names.PREFIX + "last-claim": "old-uid"}
    sandbox.api.patch(VOLUMES, volume, {"metadata": {"annotations": stamp}})
    keyboard = Keyboard("yes\n", lambda: sandbox.api.patch(VOLUMES, volume, {"metadata": {"labels": {"a": "b"}}}))
    assert sandbox.run("release", f"pv/{volume}", "--keep-data", "--claim=shop/bd", keyboard=keyboard).ok
    assert sandbox.run("release", volume, "--keep-data", "--claim=shop/db", "--yes").ok
    assert sandbox.cluster.volume(volume).claim == ClaimRef("shop", "db")
    assert sandbox.run("release", volume, "--keep-data", "--yes").ok
    assert sandbox.cluster.volume(volume).claim is None
    assert stamp.items() <= sandbox.cluster.volume(volume).annotations.items()


def test_approval_covers_only_the_named_gone_nodes_and_respects_an_opt_out(sandbox):
    gone, other, alive = sandbox.node("gone"), sandbox.node("other"), sandbox.node("alive")
    plain, on_claim = sandbox.bound(gone, "plain"), sandbox.bound(gone, "precious")
    on_volume = sandbox.bound(gone, "kept", notes={names.CLEANUP: "never"})
    bystanders = [sandbox.bound(other, "other"), sandbox.bound(alive, "alive")]
    sandbox.api.patch(CLAIMS, "precious", {"metadata": {"annotations": {names.CLEANUP: "never"}}}, sandbox.name)
    for node in gone, other:
        sandbox.cluster.delete(NODES, node)

    def marks():
        volumes = [plain, on_claim, on_volume, *bystanders]
        return [sandbox.cluster.volume(volume).annotations.get(names.CLEANUP) for volume in volumes]

    for name in alive, f"host-{alive}":
        assert "still has or reaches" in sandbox.run("approve-cleanup", gone, name, "--yes").error
    assert "no local volume is on tpyo" in sandbox.run("approve-cleanup", gone, "tpyo", "--yes").error
    assert "pass --yes" in sandbox.run("approve-cleanup", gone).error
    assert marks() == [None, None, "never", None, None]
    assert f"its claim {sandbox.name}/plain will be deleted" in sandbox.run("approve-cleanup", gone, "--yes").ok
    assert marks() == ["approved", None, "never", None, None]


def test_a_node_that_only_provisioned_by_names_can_be_approved(sandbox):
    """So it is with a PV of upstream's, on a Node whose hostname label is not its name."""
    volume = sandbox.bound(node := sandbox.node("a"), "db", notes={names.NODE_NAME: ""})
    sandbox.cluster.delete(NODES, node)
    assert f"{volume} approved" in sandbox.run("approve-cleanup", node, "--yes").ok
