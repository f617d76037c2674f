"""Each way of being stuck is named, and where a command resolves it, that very command is run."""

from datetime import UTC, datetime, timedelta

from common.contract import names
from common.contract.volume import NOT_OFFERED
from common.kube.resources import CLAIMS, NODES, PODS, VOLUMES
from lab.cluster import rule
from lab.wait import until


def run_remedy(sandbox, finding, extra=""):
    return sandbox.shell(finding["remedies"][-1]["command"] + extra).ok


def wait_bound(sandbox, claim):
    until(lambda: sandbox.cluster.claim_phase(claim) == "Bound", f"{claim} to bind")


def test_too_small_says_by_how_much(sandbox):
    node = sandbox.node("a")
    sandbox.volume(node, "100Mi")
    sandbox.volume(node, "975Mi")
    sandbox.claim("db")
    lines = sandbox.run("explain", "pvc/db").ok.splitlines()
    assert "holds 975Mi, 49Mi less than the 1Gi asked for. A filesystem is smaller than its disk" in lines[0]
    assert sandbox.shell(lines[-1]).ok
    assert list(sandbox.explain("pvc/db")) == ["NoPod"]
    sandbox.pod("app", "db")
    wait_bound(sandbox, "db")
    assert list(sandbox.explain("pvc/db")) == ["OK"]


def test_wrong_mode_access_mode_and_labels_are_corrected_together(sandbox):
    sandbox.volume(sandbox.node("a"), volumeMode="Block")
    sandbox.claim("db", accessModes=["ReadWriteMany"], selector={"matchLabels": {"fast": "yes"}})
    finding = sandbox.explain("pvc/db")["WrongMode"]
    for words in "volumeMode Block, not Filesystem", "not ReadWriteMany", "lacks the labels":
        assert words in finding["message"]
    run_remedy(sandbox, finding)
    assert list(sandbox.explain("pvc/db")) == ["NoPod"]


def test_none_free_on_the_pods_node_although_another_has_one(sandbox):
    here, there = sandbox.node("here", agent=False), sandbox.node("there")
    sandbox.bound(here, "data")
    sandbox.volume(there)
    sandbox.claim("logs")
    sandbox.pod("app", "data", "logs")
    findings = sandbox.explain("pvc/logs")
    assert list(findings) == ["NoneFree", "NoAgent"]
    assert f"on {here}, where the pod app must run" in findings["NoneFree"]["message"]
    assert all(sandbox.shell(finding["remedies"][-1]["command"]).status == 0 for finding in findings.values())

    sandbox.lease(here)
    held = sandbox.held(here)
    hand_over = sandbox.explain("pvc/logs")["Held"]["remedies"][0]["command"]
    assert sandbox.shell(f"{hand_over} --yes").ok
    wait_bound(sandbox, "logs")
    assert sandbox.cluster.volume(held).claim.name == "logs"


def test_two_claims_of_one_pod_cannot_share_the_last_volume(sandbox):
    sandbox.volume(sandbox.node("a"))
    sandbox.claim("one")
    sandbox.claim("two")
    sandbox.pod("app", "one", "two")
    assert "other claims need the 1 free" in run_remedy(sandbox, sandbox.explain("pvc/one")["OtherClaim"])


def test_a_cordoned_node(sandbox):
    node = sandbox.node("a")
    sandbox.bound(node, "db")
    sandbox.api.patch(NODES, node, {"spec": {"unschedulable": True}})
    sandbox.pod("app", "db")
    run_remedy(sandbox, sandbox.explain("pvc/db")["NodeClosed"])
    until(lambda: sandbox.api.get(PODS, "app", sandbox.name)["spec"].get("nodeName"), "the pod to be scheduled")


def test_claims_that_name_the_wrong_thing(sandbox):
    sandbox.cluster.add_class(f"{sandbox.name}-cloud", provisioner="disks.example.com")
    sandbox.volume(sandbox.node("a"))
    sandbox.claim("typo", storageClassName="fsat")
    sandbox.claim("cloud", storageClassName=f"{sandbox.name}-cloud")
    sandbox.claim("lost", volumeName="absent")
    assert [list(sandbox.explain(f"pvc/{name}")) for name in ("typo", "cloud", "lost")] == [
        ["NoClass"],
        ["NotLocal"],
        ["VolumeLost"],
    ]


def test_each_state_of_a_volume_ends_in_a_command(sandbox):
    node = sandbox.node("a")
    deleted = sandbox.bound(node, "user")
    sandbox.cluster.delete(VOLUMES, deleted)
    for volume, cause, words, command in [
        (sandbox.held(node), "Held", "it had data", "--wipe"),
        (sandbox.released(node), "Retained", f"{sandbox.name}/gone", "--wipe"),
        (sandbox.released(node, "Delete", {names.STATUS: "Wiping: 40% of 1Gi"}), "Wiping", "40%", "wait"),
        (
            sandbox.released(node, "Delete", {names.STATUS: "Waiting: it is mounted"}),
            "WipeWaiting",
            "mounted",
            "get pv",
        ),
        (sandbox.released(node, "Delete", {names.STATUS: "Failed: \x1b[2J"}), "WipeFailed", r"\x1b[2J", "get pv"),
        (sandbox.released(node, "Delete", {names.PROVISIONED_BY: ""}), "NotManaged", "no agent", "delete pv"),
        (sandbox.volume(node, notes={names.HEALTH: "Missing: unmounted"}), "DiskMissing", "unmounted", f"node/{node}"),
        (sandbox.volume(node, claimRef={"namespace": "a", "name": "b"}), "Reserved", "a/b", "--keep-data"),
        (deleted, "Terminating", f"{sandbox.name}/user", "delete pvc user"),
    ]:
        first, *_, last = sandbox.run("explain", f"pv/{volume}").ok.splitlines()
        assert first.startswith(f"{cause}: ")
        assert words in first
        assert last.startswith("    kubectl ")
        assert command in last


def test_an_agent_is_live_only_while_it_holds_and_renews_a_lease(sandbox):
    never, stopped, silent, live = (sandbox.node(name, agent=False) for name in ("never", "stopped", "silent", "live"))
    sandbox.lease(stopped, holder="")
    sandbox.lease(silent, renewed=datetime.now(UTC) - timedelta(hours=2))
    sandbox.lease(live)
    volumes = [sandbox.released(node, "Delete") for node in (never, stopped, silent, live)]
    assert ["NoAgent" in sandbox.explain(f"pv/{volume}") for volume in volumes] == [True, True, True, False]

    token = sandbox.cluster.account("viewer", [rule("", "nodes persistentvolumes", "get list")])
    kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "viewer", {"token": token})
    result = until(lambda: (r := sandbox.run("explain", "pv", volumes[0], kubeconfig=kubeconfig)).status == 0 and r)
    assert ("NoAgent" in result.out, "was not checked" in result.err) == (False, True)


def test_a_relabelled_node_is_not_gone_and_a_deleted_one_is(sandbox):
    node = sandbox.node("a")
    volume = sandbox.bound(node, "db")
    sandbox.api.patch(NODES, node, {"metadata": {"labels": {names.HOSTNAME: "other"}}})
    run_remedy(sandbox, sandbox.explain("pvc/db")["NodeRelabelled"])
    assert list(sandbox.explain("pvc/db")) == ["OK"]

    sandbox.cluster.delete(NODES, node)
    finding = sandbox.explain("pvc/db")["NodeGone"]
    assert f"Node {node} is gone" in finding["message"]
    run_remedy(sandbox, finding)
    assert (sandbox.cluster.volume(volume), sandbox.api.get(CLAIMS, "db", sandbox.name)) == (None, None)


def test_a_volume_that_the_agent_does_not_offer_is_nobodys_and_not_free(sandbox):
    node = sandbox.node("a")
    publishing = sandbox.volume(node, claimRef=NOT_OFFERED.encode())
    withdrawn = sandbox.volume(
        node, notes={names.STATUS: "Waiting: it may not be deleted"}, claimRef=NOT_OFFERED.encode()
    )
    sandbox.claim("any")
    sandbox.claim("named", volumeName=publishing)
    assert list(sandbox.explain(f"pv/{publishing}")) == list(sandbox.explain("pvc/named")) == ["Publishing"]
    assert "it may not be deleted" in run_remedy(sandbox, sandbox.explain(f"pv/{withdrawn}")["NotOffered"])
    assert list(sandbox.explain("pvc/any")) == ["NoneFree", "Publishing", "NotOffered"]
    assert [(item["state"], item["claim"]) for item in sandbox.items("list")] == [("pending", "")] * 2
    assert [(item["freeBytes"], item["usedBytes"]) for item in sandbox.items("capacity")] == [(0, 0)]
    for way in "--wipe", "--keep-data":
        assert "has withdrawn it" in sandbox.run("release", withdrawn, way, "--yes").error
    assert sandbox.cluster.volume(withdrawn).claim == NOT_OFFERED
