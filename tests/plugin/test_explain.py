"""Each way of being stuck is named, and where a command resolves it, that very command is run."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from common.contract import names
from common.contract.objects import LEGACY_CLASS, Claim
from common.contract.ownership import PROVISIONER
from common.contract.volume import NOT_OFFERED
from common.kube.resources import CLAIMS, EVENTS, NODES, PODS, STATEFUL_SETS, VOLUMES
from lab.cluster import rule
from lab.wait import until
from tests.plugin.sandbox import claim_spec
from tests.plugin.sets import Web

pytestmark = pytest.mark.slow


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
    assert "To keep the claim as it is, give the class a Filesystem volume of 1Gi or more" in lines[1]
    assert "975Mi" in sandbox.shell(lines[2]).ok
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


def test_a_pod_may_name_one_claim_in_two_volumes(sandbox):
    sandbox.volume(sandbox.node("a"))
    sandbox.claim("data")
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": "data"}} for name in ("one", "two")]
    spec = {"containers": [{"name": "c", "image": "app"}], "volumes": volumes, "schedulerName": "none"}
    sandbox.api.create(PODS, {"metadata": {"name": "app"}, "spec": spec}, sandbox.name)
    assert (causes := sandbox.explain("pvc/data").keys()) and "OtherClaim" not in causes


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
            "explain",
        ),
        (sandbox.released(node, "Delete", {names.STATUS: "Failed: \x1b[2J"}), "WipeFailed", r"\x1b[2J", "explain"),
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


def test_every_suggested_command_returns_and_succeeds_while_pods_use_the_claims(sandbox):
    node, lost = sandbox.node("a"), sandbox.node("lost")
    dead = sandbox.bound(node, "dead", notes={names.HEALTH: "Failing: I/O errors"})
    deleted, stranded = sandbox.bound(node, "deleted"), sandbox.bound(lost, "stranded")
    opted_out = sandbox.bound(lost, "kept", notes={names.CLEANUP: "never", names.CLEANUP_STATUS: "OptedOut: x"})
    vanished = sandbox.bound(node, "vanished")
    for claim in "dead", "deleted", "stranded", "vanished":
        sandbox.pod(claim, claim)
    until(lambda: all(pod["spec"].get("nodeName") for pod in sandbox.api.items(PODS, sandbox.name)), "scheduling")
    sandbox.cluster.delete(VOLUMES, deleted)
    sandbox.cluster.delete(VOLUMES, vanished, force=True)
    sandbox.cluster.delete(NODES, lost)
    hand_made = sandbox.released(node, "Delete", {names.PROVISIONED_BY: ""})
    finalized = sandbox.volume(node)
    sandbox.api.patch(VOLUMES, finalized, {"metadata": {"finalizers": ["example.com/keep"]}})
    sandbox.cluster.delete(VOLUMES, finalized)
    for subject, cause in [
        (f"pv/{deleted}", "Terminating"),
        ("pvc/deleted", "Terminating"),
        (f"pv/{stranded}", "NodeGone"),
        (f"pv/{opted_out}", "CleanupOptedOut"),
        ("pvc/vanished", "VolumeLost"),
        (f"pv/{hand_made}", "NotManaged"),
        (f"pv/{finalized}", "Terminating"),
    ]:
        for remedy in sandbox.explain(subject)[cause]["remedies"]:
            assert sandbox.shell(remedy["command"]).status == 0, remedy
    shell, replace = (remedy["command"] for remedy in sandbox.explain(f"pv/{dead}")["DiskFailing"]["remedies"])
    # No kubelet runs here, so the shell on the node is created and not attached to.
    assert sandbox.shell(shell.replace(" -it ", " -it --attach=false ")).status == 0
    sandbox.start_pods()
    assert f"Deleted the PV {dead}" in sandbox.shell(f"{replace} --yes").ok


def test_a_claim_for_an_unknown_class_is_made_again_in_one_that_has_a_volume_for_it(sandbox):
    node, elsewhere = sandbox.node("a"), sandbox.node("b")
    sandbox.bound(node, "data")
    sandbox.volume(node, "100Mi", storageClassName=f"a-{sandbox.name}")
    sandbox.volume(elsewhere, storageClassName=f"b-{sandbox.name}")
    sandbox.volume(node)
    metadata = {"name": "logs", "annotations": {LEGACY_CLASS: f"c-{sandbox.name}"}}
    sandbox.api.create(CLAIMS, {"metadata": metadata, "spec": claim_spec(None)}, sandbox.name)
    sandbox.pod("app", "data", "logs")
    run_remedy(sandbox, sandbox.explain("pvc/logs")["NoClass"])
    assert Claim.decode(sandbox.api.get(CLAIMS, "logs", sandbox.name)).storage_class == sandbox.name

    sandbox.claim("named", volumeName=sandbox.volume(elsewhere, storageClassName=f"b-{sandbox.name}"))
    run_remedy(sandbox, sandbox.explain("pvc/named")["WrongClass"])
    wait_bound(sandbox, "named")


def test_pods_sets_nodes_bare_names_and_several_at_once(sandbox):
    node, empty = sandbox.node("a"), sandbox.node("empty")
    sandbox.bound(node, "app")
    held = sandbox.held(node, size="10Mi")
    Web(sandbox, 0)
    sandbox.claim("logs")
    sandbox.pod("app", "app", "logs")
    sandbox.pod("typo", "absent")
    sandbox.api.patch(STATEFUL_SETS, "web", {"spec": {"replicas": 2}}, sandbox.name)
    until(lambda: sandbox.api.get(PODS, "web-0", sandbox.name))

    def causes(*subjects):
        items = json.loads(sandbox.run("explain", *subjects, "-ojson").ok)["items"]
        return {item["subject"]: [entry["cause"] for entry in item["findings"]] for item in items}

    assert causes("pod/typo", "statefulset.apps/web", f"node/{node}", empty, held) == {
        "pod/typo": ["NoClaim"],
        "sts/web": ["NoneFree"],
        f"node/{node}": ["Held"],
        f"node/{empty}": ["NoVolumes"],
        f"pv/{held}": ["Held"],
    }
    assert causes("app") == {"pvc/app": ["OK"], "pod/app": ["NoneFree"]}
    assert list(causes("pvc", "app", "logs")) == ["pvc/app", "pvc/logs"]
    partly = sandbox.run("explain", "pvc/absent", "pvc/app")
    assert partly.out.startswith("# pvc/app\nOK: ")
    assert "there is no claim absent" in partly.error
    sandbox.cluster.delete(NODES, node)
    assert list(sandbox.explain(f"node/{node}")) == ["NodeGone"]


def test_two_volumes_on_one_node_and_path_are_reported_with_a_safe_way_out(sandbox):
    node, other = sandbox.node("a"), sandbox.node("b")
    by_hand = {"notes": {names.NODE_NAME: "", names.PROVISIONED_BY: ""}, "local": {"path": "/mnt//ssd0/"}}
    ours = sandbox.volume(node, local={"path": "/mnt/ssd0"})
    sandbox.volume(other, local={"path": "/mnt/ssd0"})
    spare = sandbox.volume(node, storageClassName=f"{sandbox.name}-other", **by_hand)
    assert [item["health"] for item in sandbox.items("list")] == [
        f"Duplicate: it has the same node and path as {spare}",
        "OK",
    ]
    run_remedy(sandbox, sandbox.explain(f"pv/{ours}")["Duplicate"])
    assert list(sandbox.explain(f"pv/{ours}")) == ["OK"]

    in_use = sandbox.bound(node, "old", **by_hand)
    run_remedy(sandbox, sandbox.explain("pvc/old")["Duplicate"])
    assert sandbox.cluster.volume(ours).claim.name == "do-not-use"
    sandbox.api.patch(VOLUMES, ours, {"spec": {"claimRef": None}})
    sandbox.cluster.bind("new", sandbox.cluster.volume(ours))
    run_remedy(sandbox, sandbox.explain(f"pv/{in_use}")["Duplicate"])
    assert sandbox.cluster.volume(ours).policy == "Retain"


def reject(sandbox, kind, name, message, uid="", age=timedelta()):
    """Records the Event that an agent does when the server refuses its write."""
    event = {
        "metadata": {"generateName": "rejected-"},
        "involvedObject": {"kind": kind, "name": name, "uid": uid},
        "reason": names.WRITE_REJECTED,
        "message": message,
        "lastTimestamp": (datetime.now(UTC) - age).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    sandbox.api.create(EVENTS, event, "default")


def test_a_refused_write_to_a_volume_is_quoted_until_the_agent_has_written_again(sandbox):
    node, refusal = sandbox.node("a"), {names.STATUS: "Waiting: denied by policy"}
    for volume in sandbox.volume(node, notes=refusal), sandbox.bound(node, "db", notes=refusal):
        assert "denied by policy" in sandbox.explain(f"pv/{volume}")["AgentWaiting"]["message"]

    name = sandbox.volume(node)
    uid = sandbox.cluster.volume(name).uid
    reject(sandbox, "PersistentVolume", name, "of an earlier PV", "another-uid")
    reject(sandbox, "PersistentVolume", name, "long ago", uid, timedelta(hours=2))
    assert list(sandbox.explain(f"pv/{name}")) == ["OK"]
    reject(sandbox, "PersistentVolume", name, "denied by webhook", uid)
    finding = sandbox.explain(f"pv/{name}")["WriteRejected"]
    assert finding["message"].endswith(": denied by webhook")
    assert sandbox.shell(finding["remedies"][0]["command"]).status == 0
    touch = {"metadata": {"annotations": {names.OFFERED: "now"}}}
    sandbox.api.request("patch", VOLUMES, name, body=touch, query={"fieldManager": PROVISIONER})
    assert list(sandbox.explain(f"pv/{name}")) == ["OK"]


def test_a_refused_create_is_quoted_to_a_waiting_claim_until_that_path_has_a_volume(sandbox):
    node = sandbox.node("a")
    sandbox.claim("db")
    sandbox.pod("app", "db")
    reject(sandbox, "Node", node, "cannot publish /mnt/ssd10: denied by policy")
    other_class = f"{sandbox.name}-other"  # The scheduler would give the pod a volume of its own class.
    sandbox.volume(node, local={"path": "/mnt/ssd1"}, storageClassName=other_class)
    assert "/mnt/ssd10: denied by policy" in sandbox.explain("pvc/db")["WriteRejected"]["message"]
    assert list(sandbox.explain(f"node/{node}")) == ["WriteRejected"]
    sandbox.volume(node, local={"path": "/mnt/ssd10"}, storageClassName=other_class)
    assert list(sandbox.explain("pvc/db")) == ["NoneFree"]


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
    assert "that needs list on events" in result.err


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
    until(lambda: (sandbox.cluster.volume(volume), sandbox.api.get(CLAIMS, "db", sandbox.name)) == (None, None))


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
