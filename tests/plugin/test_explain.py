"""Each way of being stuck is named, and where a command mends it, that very command is run."""

from datetime import UTC, datetime, timedelta

from common.contract import names
from common.kube.resources import CLAIMS, NODES, PODS, VOLUMES
from lab.cluster import rule
from lab.wait import until


def mend(site, finding, extra=""):
    return site.shell(finding["remedies"][-1]["command"] + extra).ok


def wait_bound(site, claim):
    until(lambda: site.cluster.claim_phase(claim) == "Bound", f"{claim} to bind")


def test_too_small_says_by_how_much(site):
    node = site.node("a")
    site.volume(node, "100Mi")
    site.volume(node, "975Mi")
    site.claim("db")
    lines = site.run("explain", "pvc/db").ok.splitlines()
    assert "holds 975Mi, 49Mi less than the 1Gi asked for. A filesystem is smaller than its disk" in lines[0]
    assert site.shell(lines[-1]).ok
    assert list(site.explain("pvc/db")) == ["NoPod"]
    site.pod("app", "db")
    wait_bound(site, "db")
    assert list(site.explain("pvc/db")) == ["OK"]


def test_wrong_mode_access_mode_and_labels_are_mended_together(site):
    site.volume(site.node("a"), volumeMode="Block")
    site.claim("db", accessModes=["ReadWriteMany"], selector={"matchLabels": {"fast": "yes"}})
    finding = site.explain("pvc/db")["WrongMode"]
    for words in "volumeMode Block, not Filesystem", "not ReadWriteMany", "lacks the labels":
        assert words in finding["message"]
    mend(site, finding)
    assert list(site.explain("pvc/db")) == ["NoPod"]


def test_none_free_on_the_pods_node_although_another_has_one(site):
    here, there = site.node("here", agent=False), site.node("there")
    site.bound(here, "data")
    site.volume(there)
    site.claim("logs")
    site.pod("app", "data", "logs")
    findings = site.explain("pvc/logs")
    assert list(findings) == ["NoneFree", "NoAgent"]
    assert f"on {here}, where the pod app must run" in findings["NoneFree"]["message"]
    assert all(site.shell(finding["remedies"][-1]["command"]).status == 0 for finding in findings.values())

    site.lease(here)
    held = site.held(here)
    mend_held = site.explain("pvc/logs")["Held"]["remedies"][0]["command"]
    assert site.shell(f"{mend_held} --yes").ok
    wait_bound(site, "logs")
    assert site.cluster.volume(held).claim.name == "logs"


def test_two_claims_of_one_pod_cannot_share_the_last_volume(site):
    site.volume(site.node("a"))
    site.claim("one")
    site.claim("two")
    site.pod("app", "one", "two")
    assert "other claims need the 1 free" in mend(site, site.explain("pvc/one")["OtherClaim"])


def test_a_cordoned_node(site):
    node = site.node("a")
    site.bound(node, "db")
    site.api.patch(NODES, node, {"spec": {"unschedulable": True}})
    site.pod("app", "db")
    mend(site, site.explain("pvc/db")["NodeClosed"])
    until(lambda: site.api.get(PODS, "app", site.name)["spec"].get("nodeName"), "the pod to be scheduled")


def test_claims_that_name_the_wrong_thing(site):
    site.cluster.add_class(f"{site.name}-cloud", provisioner="disks.example.com")
    site.volume(site.node("a"))
    site.claim("typo", storageClassName="fsat")
    site.claim("cloud", storageClassName=f"{site.name}-cloud")
    site.claim("lost", volumeName="absent")
    assert [list(site.explain(f"pvc/{name}")) for name in ("typo", "cloud", "lost")] == [
        ["NoClass"],
        ["NotLocal"],
        ["VolumeLost"],
    ]


def test_each_state_of_a_volume_ends_in_a_command(site):
    node = site.node("a")
    deleted = site.bound(node, "user")
    site.cluster.delete(VOLUMES, deleted)
    for volume, cause, words, command in [
        (site.held(node), "Held", "it had data", "--wipe"),
        (site.released(node), "Retained", f"{site.name}/gone", "--wipe"),
        (site.released(node, "Delete", {names.STATUS: "Wiping: 40% of 1Gi"}), "Wiping", "40%", "wait"),
        (site.released(node, "Delete", {names.STATUS: "Waiting: it is mounted"}), "WipeWaiting", "mounted", "get pv"),
        (site.released(node, "Delete", {names.STATUS: "Failed: \x1b[2J"}), "WipeFailed", r"\x1b[2J", "get pv"),
        (site.released(node, "Delete", {names.PROVISIONED_BY: ""}), "NotManaged", "no agent", "delete pv"),
        (site.volume(node, notes={names.HEALTH: "Missing: unmounted"}), "DiskMissing", "unmounted", f"node/{node}"),
        (site.volume(node, claimRef={"namespace": "a", "name": "b"}), "Reserved", "a/b", "--keep-data"),
        (deleted, "Terminating", f"{site.name}/user", "delete pvc user"),
    ]:
        first, *_, last = site.run("explain", f"pv/{volume}").ok.splitlines()
        assert first.startswith(f"{cause}: ")
        assert words in first
        assert last.startswith("    kubectl ")
        assert command in last


def test_an_agent_is_live_only_while_it_holds_and_renews_a_lease(site):
    never, stopped, silent, live = (site.node(name, agent=False) for name in ("never", "stopped", "silent", "live"))
    site.lease(stopped, holder="")
    site.lease(silent, renewed=datetime.now(UTC) - timedelta(hours=2))
    site.lease(live)
    volumes = [site.released(node, "Delete") for node in (never, stopped, silent, live)]
    assert ["NoAgent" in site.explain(f"pv/{volume}") for volume in volumes] == [True, True, True, False]

    token = site.cluster.account("viewer", [rule("", "nodes persistentvolumes", "get list")])
    kubeconfig = site.plane.write_kubeconfig(site.folder / "viewer", {"token": token})
    result = until(lambda: (r := site.run("explain", "pv", volumes[0], kubeconfig=kubeconfig)).status == 0 and r)
    assert ("NoAgent" in result.out, "was not checked" in result.err) == (False, True)


def test_a_relabelled_node_is_not_gone_and_a_deleted_one_is(site):
    node = site.node("a")
    volume = site.bound(node, "db")
    site.api.patch(NODES, node, {"metadata": {"labels": {names.HOSTNAME: "other"}}})
    mend(site, site.explain("pvc/db")["NodeRelabelled"])
    assert list(site.explain("pvc/db")) == ["OK"]

    site.cluster.delete(NODES, node)
    finding = site.explain("pvc/db")["NodeGone"]
    assert f"Node {node} is gone" in finding["message"]
    mend(site, finding)
    assert (site.cluster.volume(volume), site.api.get(CLAIMS, "db", site.name)) == (None, None)
