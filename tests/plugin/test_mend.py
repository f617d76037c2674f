"""What `release` and `approve-cleanup` refuse, and what they write."""

from common.contract import names
from common.contract.volume import ClaimRef
from common.kube.resources import CLAIMS, NODES, VOLUMES
from tests.plugin.site import Keyboard


def test_release_refuses_what_is_not_its_to_free(site):
    node = site.node("a")
    held, bound = site.held(node), site.bound(node, "db")
    site.claim("big", "2Gi")
    for volume, flags, words in [
        (site.volume(node), "--wipe -y", "already available"),
        (bound, "--wipe -y", "still exists"),
        (bound, "--keep-data -y", "still exists"),
        (site.released(node, "Delete"), "--keep-data -y", "its wipe may have begun"),
        (site.released(node, notes={names.PROVISIONED_BY: ""}), "--wipe -y", "none would wipe it"),
        (site.volume(node, claimRef={"namespace": "a", "name": "b"}), "--wipe -y", "set aside for a/b"),
        (site.released(node, local=None, hostPath={"path": "/x"}), "--wipe -y", "not a local volume"),
        (held, f"--keep-data -y --claim {site.name}/db", f"already has the volume {bound}"),
        (held, f"--keep-data -y --claim {site.name}/big", "1Gi less"),
        (held, "--wipe", "pass --yes"),
        (held, "--keep-data", "pass --yes"),
    ]:
        before = site.cluster.volume(volume)
        assert words in site.run("release", volume, *flags.split()).error
        after = site.cluster.volume(volume)
        assert (after.claim, after.policy) == (before.claim, before.policy)
    assert "not yes" in site.run("release", held, "--wipe", keyboard=Keyboard("no\n")).error
    assert site.cluster.volume(held).held


def test_a_volume_that_is_bound_while_the_question_is_open_is_left_alone(site):
    volume = site.held(site.node("a"))

    def hand_on():
        site.api.patch(VOLUMES, volume, {"spec": {"claimRef": None}})
        site.cluster.bind("heir", site.cluster.volume(volume))

    result = site.run("release", volume, "--wipe", keyboard=Keyboard("y\n", hand_on))
    assert (result.status, site.cluster.volume(volume).policy) == (1, "Retain")
    assert "changed meanwhile" in result.err


def test_a_new_label_does_not_stop_a_release_and_a_misspelt_claim_can_be_corrected(site):
    volume = site.held(site.node("a"))
    keyboard = Keyboard("yes\n", lambda: site.api.patch(VOLUMES, volume, {"metadata": {"labels": {"a": "b"}}}))
    assert site.run("release", f"pv/{volume}", "--keep-data", "--claim=shop/bd", keyboard=keyboard).ok
    assert site.run("release", volume, "--keep-data", "--claim=shop/db", "--yes").ok
    assert site.cluster.volume(volume).claim == ClaimRef("shop", "db")
    assert site.run("release", volume, "--keep-data", "--yes").ok
    assert site.cluster.volume(volume).claim is None


def test_approval_covers_only_the_named_gone_nodes_and_respects_an_opt_out(site):
    gone, other, alive = site.node("gone"), site.node("other"), site.node("alive")
    plain, on_claim = site.bound(gone, "plain"), site.bound(gone, "precious")
    on_volume = site.bound(gone, "kept", notes={names.CLEANUP: "never"})
    bystanders = [site.bound(other, "other"), site.bound(alive, "alive")]
    site.api.patch(CLAIMS, "precious", {"metadata": {"annotations": {names.CLEANUP: "never"}}}, site.name)
    for node in gone, other:
        site.cluster.delete(NODES, node)

    def marks():
        volumes = [plain, on_claim, on_volume, *bystanders]
        return [site.cluster.volume(volume).annotations.get(names.CLEANUP) for volume in volumes]

    for name in alive, f"host-{alive}":
        assert "still has or reaches" in site.run("approve-cleanup", gone, name, "--yes").error
    assert "no local volume is on tpyo" in site.run("approve-cleanup", gone, "tpyo", "--yes").error
    assert "pass --yes" in site.run("approve-cleanup", gone).error
    assert marks() == [None, None, "never", None, None]
    assert f"its claim {site.name}/plain will be deleted" in site.run("approve-cleanup", gone, "--yes").ok
    assert marks() == ["approved", None, "never", None, None]
