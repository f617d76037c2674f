"""Replacing a claim whose drive is dead, by hand and by the controller, under the real StatefulSet controller."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from common.contract import names
from common.contract.pod import Pod
from common.contract.replacement import Workload
from common.kube.resources import CLAIMS, NAMESPACES, PODS, VOLUMES
from lab.cluster import rule
from lab.process import Program
from lab.wait import stays, until
from tests.cleanup.dead_drives import Agents
from tests.plugin.sandbox import Keyboard
from tests.plugin.sets import Web

DEAD = {names.HEALTH: "Missing: it is unmounted"}


def report(sandbox, volume, health="Failing: a read failed"):
    sandbox.api.patch(VOLUMES, volume, {"metadata": {"annotations": {names.HEALTH: health}}})


def volume_of(web, replica):
    return web.claims.get(f"data-{replica}", {}).get("spec", {}).get("volumeName")


def test_a_replica_comes_back_on_a_spare_and_only_after_every_check(sandbox):
    web = Web(sandbox)
    old, pods = volume_of(web, "web-1"), web.pod_uids

    def refusal(*flags, **how):
        error = sandbox.run("replace", "pvc/data-web-1", *flags, **how).error
        assert (web.pod_uids, "deletionTimestamp" in web.claims["data-web-1"]["metadata"]) == (pods, False)
        return error

    assert "is healthy" in refusal("--yes")
    report(sandbox, old, "Different: another disk")
    assert "may be whole" in refusal("--yes")
    report(sandbox, old)
    assert "--yes" in refusal()
    assert "not yes" in refusal(keyboard=Keyboard("n\n"))
    assert "is healthy" in refusal(keyboard=Keyboard("y\n", lambda: report(sandbox, old, None)))
    report(sandbox, old)
    assert "changed meanwhile" in refusal("--force", keyboard=Keyboard("y\n", lambda: report(sandbox, old, None)))
    report(sandbox, old)
    assert "(web-0)" in refusal(keyboard=Keyboard("y\n", lambda: sandbox.set_ready("web-0", False)))
    sandbox.set_ready("web-0", True)
    cluster_rules = [rule("", "persistentvolumes", "get list delete"), rule("", "nodes", "list")]
    cluster_rules += [rule("storage.k8s.io", "storageclasses", "list")]
    rules = [rule("", "persistentvolumeclaims", "get list delete"), rule("", "pods", "list")]
    token = sandbox.cluster.account("operator", cluster_rules, [*rules, rule("apps", "statefulsets", "list")])
    limited = sandbox.plane.write_kubeconfig(sandbox.folder / "limited", {"token": token}, sandbox.name)
    until(lambda: '"delete" on "pods"' in refusal("--yes", kubeconfig=limited), "the missing permission to be named")
    sandbox.cluster.grant("operator", namespace_rules=[rule("", "pods", "delete")])
    until(lambda: "--yes" in refusal(kubeconfig=limited), "the new permission to count")

    done = sandbox.run("replace", "data-web-1", keyboard=Keyboard("y\n"), kubeconfig=limited)

    assert all(words in done.ok for words in ("a read failed", "data is lost", "web-1", "the StatefulSet web makes"))
    assert 'Context "lab", server https://' in done.err
    assert sandbox.cluster.volume(old) is None
    until(lambda: (pod := web.pods.get("web-1")) and pod.ready, "the replica to come back")
    assert volume_of(web, "web-1") not in (None, old)
    assert web.pod_uids["web-0"] == pods["web-0"]


def test_warnings_retain_force_and_bad_input(sandbox):
    node, silent = sandbox.node("a"), sandbox.node("silent", agent=False)
    sandbox.lease(silent, renewed=datetime(2020, 1, 1, tzinfo=UTC))
    retained = sandbox.bound(node, "retained", notes=DEAD, persistentVolumeReclaimPolicy="Retain")
    stale, sound = sandbox.bound(silent, "stale", notes=DEAD), sandbox.bound(node, "sound")
    aborted = sandbox.bound(node, "aborted", notes={names.HEALTH: "Failing: it aborted", names.RECOVERABLE: "it reads"})
    sandbox.claim("pending")
    sandbox.pod("bare", "retained")
    sandbox.start_pods()
    until(lambda: sandbox.api.get(PODS, "bare", sandbox.name)["status"]["phase"] == "Running")
    for name, words in (
        ("pvc/stale", "no live agent"),
        ("pvc/aborted", "may be whole"),
        ("pvc/pending", "not bound"),
        ("pvc/absent", "there is no claim"),
        (f"pv/{stale}", "is not pvc/NAME"),
    ):
        assert words in sandbox.run("replace", name, "--yes").error

    done = sandbox.run("replace", "pvc/retained", "--yes")
    assert "stays with its data" in done.ok
    assert "nothing will make the claim" in done.err
    assert "no controller: bare" in done.err
    assert "is wiped" in sandbox.run("replace", "pvc/sound", "--yes", "--force").ok
    assert sandbox.run("replace", "pvc/stale", "--yes", "--force").ok
    assert "so is the PV" in sandbox.run("replace", "pvc/aborted", "--yes", "--force").ok

    assert [claim["metadata"]["name"] for claim in sandbox.api.items(CLAIMS, sandbox.name)] == ["pending"]
    assert [sandbox.cluster.volume(name).deleting for name in (retained, sound)] == [False, False]
    assert sandbox.cluster.volume(stale) is None and sandbox.cluster.volume(aborted) is None


def test_running_it_again_finishes_after_each_step(sandbox, proxy):
    volume = sandbox.bound(sandbox.node("a"), "data", notes=DEAD)
    sandbox.pod("user", "data")
    until(lambda: sandbox.api.get(PODS, "user", sandbox.name)["spec"].get("nodeName"))
    proxied = sandbox.plane.write_kubeconfig(sandbox.folder / "proxied", namespace=sandbox.name, server=proxy.url)

    def attempt(*flags, **how):
        return sandbox.run("replace", "pvc/data", *flags, kubeconfig=proxied, **how)

    def fails_at(resource):
        answer = Keyboard("y\n", lambda: proxy.fail(f"DELETE .*/{resource}/", 500))
        assert "HTTP 500" in attempt(keyboard=answer).err
        proxy.heal()

    fails_at("pods")
    report(sandbox, volume, None)
    assert "localpv restore pv/" in attempt("--yes").error
    report(sandbox, volume)
    assert "still there after" in attempt("--yes", "--timeout=0.1s").error  # No kubelet has stopped the pod yet.

    # This pod comes too early for a new claim, as an operator's may.
    early = sandbox.api.get(PODS, "user", sandbox.name)["spec"] | {"nodeName": ""}
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": sandbox.name, "controller": True}
    owner["uid"] = sandbox.api.get(NAMESPACES, sandbox.name)["metadata"]["uid"]
    sandbox.api.create(PODS, {"metadata": {"name": "early", "ownerReferences": [owner]}, "spec": early}, sandbox.name)
    sandbox.start_pods()
    until(lambda: not sandbox.api.get(CLAIMS, "data", sandbox.name), "the claim to go")
    fails_at("persistentvolumes")
    assert list(sandbox.api.items(PODS, sandbox.name)) == []

    sound = sandbox.bound(sandbox.node("b"), "data")
    assert attempt("--yes", "--force").ok
    assert sandbox.cluster.volume(volume) is None
    assert sandbox.cluster.volume(sound).phase == sandbox.cluster.claim_phase("data") == "Bound"


def test_the_controller_takes_one_replica_at_a_time(sandbox, tmp_path):
    web = Web(sandbox, podManagementPolicy="Parallel")
    old = {replica: volume_of(web, replica) for replica in ("web-0", "web-1")}
    sandbox.never_ready.add("app")
    flags = [f"--storageclass-names={sandbox.name}", "--replace-dead-after=0.2s", "--stale-pv-discovery-interval=0.3s"]
    with closing(Agents(sandbox.cluster)) as agents, closing(web.witness()) as witness:
        for node, volume in zip(web.nodes, old.values(), strict=True):
            agents.add(node)
            agents.report(volume)
        env = {"KUBECONFIG": str(sandbox.kubeconfig)}
        controller = Program(["local-volume-node-cleanup", *flags], tmp_path / "cleanup.log", env)
        try:
            first = until(lambda: witness.replaced, "a replica to be replaced")[0]
            (second,) = old.keys() - {first}
            until(lambda: sandbox.api.get(PODS, first, sandbox.name)["status"]["phase"] == "Running", "its new pod")
            agents.wait_status(old[second], f"not ready ({first})")
            assert first in sandbox.explain(f"pvc/data-{second}")["DiskMissing"]["message"]
            stays(lambda: web.pods[second].ready, seconds=0.7)

            sandbox.never_ready.clear()
            sandbox.set_ready(first, True)
            until(lambda: not any(map(sandbox.cluster.volume, old.values())), "both dead PVs to go")
            until(lambda: [pod.ready for pod in web.pods.values()] == [True, True], "both replicas to be Ready")
        finally:
            controller.kill()
    assert witness.most_down == 1


def pod(name, claim="", controller="StatefulSet db", ready=True, **fields):
    volume = {"name": "v", "persistentVolumeClaim": {"claimName": claim or f"data-{name}"}}
    return Pod(**{"name": name, "spec": {"volumes": [volume]}, "controller": controller, "ready": ready} | fields)


def db(replicas=2, **metadata):
    spec = {"replicas": replicas, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]}
    return {"metadata": {"name": "db", **metadata}, "spec": spec}


EPHEMERAL = {"volumes": [{"name": "0", "ephemeral": {}}]}


@pytest.mark.parametrize(
    ("pods", "sets", "deleted", "made_again", "down"),
    [
        ([pod("db-0", ready=False), pod("db-1")], [db()], ["data-db-0"], True, ()),
        ([pod("db-1")], [db()], [], True, ()),
        ([pod("db-0")], [db()], [], True, ("db-1",)),
        ([], [db()], [], True, ("db-1",)),
        ([pod("db-0"), pod("db-1")], [db()], ["data-db-1"], True, ("db-1",)),
        ([pod("db-0"), pod("db-1"), pod("db-2", ready=False)], [db()], [], True, ("db-2",)),
        ([], [db(0)], [], False, ()),
        ([pod("db-0")], [db(1, deletionTimestamp="now")], [], False, ()),
        ([pod("db-0"), pod("other-0", controller="StatefulSet other", ready=False)], [db(1)], [], True, ()),
        ([pod("db-0", controller="Cluster x"), pod("y", controller="Cluster x", ready=False)], [], [], False, ("y",)),
        ([pod("db-0"), pod("job", ready=False, finished=True)], [], [], False, ()),
        ([pod("db-0", controller=""), pod("y", controller="", ready=False)], [], [], False, ()),
        ([pod("data-db", controller="ReplicaSet x", spec=EPHEMERAL)], [], [], True, ()),
    ],
)
def test_who_makes_a_claim_again_and_which_replicas_are_down(pods, sets, deleted, made_again, down):
    workload = Workload.of("data-db-0", pods, sets, deleted)
    assert (bool(workload.made_again_by), workload.replicas_down) == (made_again, down)
