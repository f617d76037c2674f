"""`restore`, and what `list`, `explain` and `release` do with a volume whose wipe is delayed."""

import json
import signal
from contextlib import closing

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, NAMESPACES, PODS, STATEFUL_SETS, VOLUMES
from kubectl_localpv.classify.release import awaited_stamp
from kubectl_localpv.model import own_names
from lab.admission import policy
from lab.cluster import Cluster
from lab.host import Host
from lab.wait import until
from tests.plugin.interruption import Guillotine
from tests.plugin.sandbox import Keyboard
from tests.plugin.sets import Web

DEADLINE = "2099-01-02T03:04:05Z"
IN_WINDOW = {names.WIPE_AT: DEADLINE, names.STATUS: "Waiting: it is wiped later"}


def test_the_agent_keeps_a_released_volume_for_a_restore_and_wipes_it_when_asked(sandbox, disks, tmp_path):
    cluster, storage_class = sandbox.cluster, f"{sandbox.name}-disks"
    cluster.add_class(storage_class)
    with closing(Host(tmp_path / "host", sandbox.node("a", agent=False), sandbox.kubeconfig, sandbox.name)) as host:
        folder = host.discovery_folder("fast")
        for name in "ab":
            disks.mount(disks.filesystem(32 << 20), folder / name)
        host.configure({"storageClassMap": {storage_class: {"hostDir": folder, "wipeAfter": "24h"}}})
        host.start_agent("--discovery-period=200ms")

        def all_are(state):
            def reached():
                found = sorted(cluster.volumes(host.node), key=lambda volume: volume.path)
                return [volume.state for volume in found] == [state, state] and found

            return until(reached, f"both PVs to be {state}")

        def release_heir():
            until(lambda: cluster.claim_phase("heir") == "Bound", "the heir to bind")
            until(lambda: not awaited_stamp(cluster.volume(a.name)), "the agent to see that")
            cluster.release("heir")
            until(lambda: cluster.volume(a.name).state == "retained", "the PV to be retained")

        for name, volume in zip("ab", all_are("available"), strict=True):
            cluster.bind(name, volume)
            (folder / name / "rows").write_text(name)
            cluster.release(name)
        a, b = all_are("released")
        header, row, _ = sandbox.run("list", "--class", storage_class).ok.splitlines()
        assert (header.split()[-1], row.split()[-1]) == ("WIPE-AT", a.wipe_at)
        cause, finding = next(iter(sandbox.explain("pvc/a").items()))
        assert (cause, a.wipe_at in finding["message"]) == ("DataAtRisk", True)
        assert sandbox.shell(finding["remedies"][0]["command"]).ok
        assert sandbox.run("restore", "--all").ok
        assert [(volume.uid, volume.policy) for volume in all_are("bound")] == [(a.uid, "Delete"), (b.uid, "Delete")]
        assert "no earlier claim" in sandbox.run("restore", "pvc/a").ok

        for name in "ab":
            cluster.release(name)
        all_are("released")
        assert sandbox.run("release", a.name, "--keep-data", f"--claim={sandbox.name}/heir", "--yes").ok
        cluster.add_claim("heir", storage_class)
        release_heir()
        cluster.delete(VOLUMES, a.name)
        until(lambda: (volume := cluster.volume(a.name)) and volume.held and volume.released, "the PV to be held")
        assert "pass --yes" in sandbox.run("restore", "heir").error
        assert "whose reclaim policy is Retain" in sandbox.run("restore", "heir", "--yes").ok
        assert [(folder / name / "rows").read_text() for name in "ab"] == ["a", "b"]

        release_heir()
        assert "pass --yes" in sandbox.run("release", b.name, "--wipe").error
        assert sandbox.run("release", a.name, b.name, "--wipe", "--yes").ok
        all_are("available")
        assert not list(folder.glob("*/rows"))


def test_what_cannot_be_restored_is_refused_and_what_can_wait_is_kept(sandbox):
    node, cluster = sandbox.node("a"), sandbox.cluster
    wiping = sandbox.released(node, "Delete", {names.STATUS: "Wiping: 1%"})
    bound, free = sandbox.bound(node, "db"), sandbox.volume(node, "1Mi")
    unknown = sandbox.released(node, notes={own_names.RESTORE: '{"version": 2}'})
    for arguments, words in [
        ("", "give either"),
        ("pvc/db --all", "give either"),
        ("pod/db", "is not pvc/NAME or pv/NAME"),
        (f"pv/{wiping}", "its wipe may have begun"),
        (f"pv/{unknown}", "is not of version 1"),
    ]:
        assert words in sandbox.run("restore", *arguments.split()).error
    cluster.delete(VOLUMES, unknown, force=True)
    assert "has not been deleted" in sandbox.run("restore", f"pv/{bound}").error
    assert "has no deleted claim" in sandbox.run("restore", f"pv/{free}").error
    assert "no volume has the data" in sandbox.run("restore", "pvc/typo").error
    first, second = sandbox.released(node, "Delete", IN_WINDOW), sandbox.released(node)
    assert f"restore one of pv/{first}, pv/{second}" in sandbox.run("restore", "pvc/gone").error
    assert "still exists" in sandbox.run("release", first, bound, "--wipe", "--yes").error
    assert [cluster.volume(name).policy for name in (wiping, bound, first)] == ["Delete"] * 3
    assert names.WIPE_NOW not in cluster.volume(first).annotations

    sandbox.claim("waiting")
    assert DEADLINE in sandbox.explain("pvc/waiting")["SpaceKept"]["message"]

    missing = f"{sandbox.name}-missing"
    orphan = sandbox.volume(node, notes=IN_WINDOW, claimRef={"namespace": missing, "name": "db", "uid": "old"})
    until(lambda: cluster.volume(orphan).released, "the PV to be released")
    assert f"kubectl create namespace {missing}" in sandbox.run("restore", "--all", "-n", missing).error
    assert (cluster.volume(orphan).policy, "Restoring" in sandbox.explain(f"pv/{orphan}")) == ("Retain", True)
    sandbox.api.create(NAMESPACES, {"metadata": {"name": missing}})
    assert sandbox.run("restore", "--all", "-n", missing).ok
    assert (cluster.volume(orphan).phase, cluster.volume(orphan).policy) == ("Bound", "Delete")


def test_one_refused_write_does_not_leave_the_other_volumes_to_be_wiped(sandbox):
    node, cluster = sandbox.node("a"), sandbox.cluster
    refused, other = (
        sandbox.volume(node, notes=IN_WINDOW, claimRef={"namespace": sandbox.name, "name": name, "uid": f"old-{name}"})
        for name in "ab"
    )
    until(lambda: cluster.volume(refused).released and cluster.volume(other).released, "the PVs to be released")
    with policy(sandbox.api, f"object.metadata.name == '{refused}'", "it is frozen", "UPDATE"):
        assert f"{refused} may not be retained" in sandbox.run("restore", "--all", "--yes").error
    assert cluster.volume(other).phase == "Bound"


def test_a_restore_loses_no_other_volume_and_binds_none_whose_disk_is_away(sandbox):
    node, cluster = sandbox.node("a"), sandbox.cluster
    away = sandbox.released(node, "Delete", IN_WINDOW | {names.HEALTH: "Missing: it is a plain folder"})
    assert "once its disk is back" in sandbox.run("restore", "pvc/gone", "--yes").error
    assert (cluster.volume(away).policy, list(sandbox.api.items(CLAIMS, sandbox.name))) == ("Retain", [])
    newer = sandbox.released(node, "Delete", IN_WINDOW)
    assert f"{newer} is wiped at {DEADLINE}" in sandbox.run("restore", "pvc/gone", "--yes").error

    sandbox.bound(node, "db")
    remote = sandbox.bound(node, "wal", local=None, csi={"driver": "disks.example.com", "volumeHandle": "wal"})
    sandbox.pod("db", "db", "wal")
    until(lambda: sandbox.api.get(PODS, "db", sandbox.name)["spec"].get("nodeName"), "the pod to be scheduled")
    for name in "db", "wal":
        cluster.release(name)
    assert f"would go with the pod db; run kubectl patch pv {remote}" in sandbox.run("restore", "db", "--yes").error
    assert "deletionTimestamp" not in sandbox.api.get(PODS, "db", sandbox.name)["metadata"]


def test_a_newer_claim_of_a_statefulset_gives_way_only_when_asked_and_keeps_its_volume(sandbox):
    web, cluster = Web(sandbox, 1), sandbox.cluster
    newer = web.claims["data-web-0"]["spec"]["volumeName"]
    reference = {"namespace": sandbox.name, "name": "data-web-0", "uid": "old"}
    older = sandbox.volume(web.nodes[0], notes=IN_WINDOW, claimRef=reference)
    until(lambda: cluster.volume(older).released, "the PV to be released")
    assert [list(sandbox.explain(subject)) for subject in ("pvc/data-web-0", "sts/web")] == [["DataAtRisk"]] * 2

    pods = web.pod_uids
    declined = sandbox.run("restore", "pvc/data-web-0", keyboard=Keyboard("no\n"))
    assert (declined.status, web.pod_uids) == (1, pods)
    assert f"Its volume {newer} is retained" in declined.out
    assert sandbox.run("restore", "pvc/data-web-0", keyboard=Keyboard("yes\n")).ok
    web.wait_ready(1)
    assert sandbox.run("restore", "pvc/data-web-0", "--yes").ok  # This must not swap them back.
    claim = web.claims["data-web-0"]
    assert (claim["spec"]["volumeName"], claim["metadata"]["labels"]) == (older, {"app": "web"})
    assert (cluster.volume(older).policy, cluster.volume(newer).state) == ("Delete", "retained")


def test_the_claims_of_a_namespace_that_is_being_deleted_are_kept_before_their_own_deletion(sandbox):
    """Kubernetes deletes them only once the pods are gone. This control plane never gets that far by itself."""
    doomed = Cluster(sandbox.api, f"{sandbox.name}-doomed")
    name = sandbox.volume(sandbox.node("a"))
    doomed.bind("db", doomed.volume(name))
    doomed.delete(NAMESPACES, doomed.namespace)
    for subject in f"pv/{name}", "pvc/db":
        assert sandbox.run("explain", subject, "-n", doomed.namespace).ok.startswith("DataAtRisk")
    problems = json.loads(sandbox.run("status", "-ojson").out)["problems"]
    assert (f"pv/{name}", "DataAtRisk") in {(each["subject"], each["cause"]) for each in problems}
    assert "is being deleted; run" in sandbox.run("restore", "--all", "-n", doomed.namespace, "--yes").error
    assert doomed.volume(name).policy == "Retain"

    doomed.release("db")
    until(lambda: doomed.volume(name).released, "the PV to be released")
    emptied = sandbox.api.get(NAMESPACES, doomed.namespace) | {"spec": {}}
    sandbox.api.request("update", NAMESPACES, doomed.namespace, subresource="finalize", body=emptied)
    sandbox.api.create(NAMESPACES, {"metadata": {"name": doomed.namespace}})
    assert sandbox.run("restore", "--all", "-n", doomed.namespace).ok
    assert (doomed.volume(name).phase, doomed.volume(name).policy) == ("Bound", "Delete")


@pytest.mark.parametrize("partial", [False, True])
def test_a_pod_whose_claims_were_all_made_again_gets_all_its_old_data_unless_told_otherwise(sandbox, partial):
    web, cluster = Web(sandbox, 1, volumes=("data", "wal")), sandbox.cluster
    older = {
        name: sandbox.volume(
            web.nodes[0], notes=IN_WINDOW, claimRef={"namespace": sandbox.name, "name": name, "uid": f"old-{name}"}
        )
        for name in web.claims
    }
    until(lambda: all(cluster.volume(name).released for name in older.values()), "the PVs to be released")
    pods = web.pod_uids
    sandbox.api.patch(VOLUMES, older["wal-web-0"], {"metadata": {"annotations": {names.HEALTH: "Missing: unmounted"}}})
    refused = sandbox.run("restore", "pvc/data-web-0", "--yes")
    assert "once its disk is back" in refused.error and "without its pod's other claim wal-web-0" in refused.err
    assert (web.pod_uids, [cluster.volume(name).policy for name in older.values()]) == (pods, ["Retain"] * 2)
    if partial:
        assert "once its disk is back" in sandbox.run("restore", "pvc/data-web-0", "--yes", "--partial").error
        assert [claim["spec"]["volumeName"] == older[name] for name, claim in web.claims.items()] == [True, False]
        return

    sandbox.api.patch(VOLUMES, older["wal-web-0"], {"metadata": {"annotations": {names.HEALTH: None}}})
    assert sandbox.run("restore", "pvc/data-web-0", "--yes").ok
    assert {name: claim["spec"]["volumeName"] for name, claim in web.claims.items()} == older


@pytest.mark.slow
def test_deleted_claims_under_a_running_pod_are_restored_although_the_plugin_is_killed_after_each_write(sandbox):
    web = Web(sandbox, 1, spare=2, volumes=("data", "logs"))
    before = {name: claim["spec"]["volumeName"] for name, claim in web.claims.items()}
    spares = [item["name"] for item in sandbox.items("list") if item["state"] == "available"]
    sandbox.api.patch(CLAIMS, "data-web-0", {"metadata": {"annotations": {"backup": "daily"}}}, sandbox.name)
    for name in before:
        sandbox.cluster.release(name)
    for subject in "pvc/data-web-0", f"pv/{before['data-web-0']}", "pod/web-0", f"node/{web.nodes[0]}":
        assert next(iter(sandbox.explain(subject))) == "DataAtRisk"

    with closing(Guillotine(sandbox.plane)) as guillotine:
        kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "cut", None, sandbox.name, guillotine.url)
        command = ["kubectl-localpv", "restore", "pvc/data-web-0", "--yes", f"--kubeconfig={kubeconfig}"]
        while (result := guillotine.run(command))[0] == -signal.SIGKILL:
            assert len(guillotine.writes) < 60, guillotine.writes
            assert [sandbox.cluster.volume(name).claim for name in spares] == [None, None], guillotine.writes
        assert result[0] == 0, result[1]
        assert len(guillotine.writes) > 10

    web.wait_ready(1)
    assert {name: claim["spec"]["volumeName"] for name, claim in web.claims.items()} == before
    assert web.claims["data-web-0"]["metadata"]["annotations"]["backup"] == "daily"
    assert [sandbox.cluster.volume(name).policy for name in before.values()] == ["Delete", "Delete"]
    left = [list(sandbox.api.items(resource, sandbox.name)) for resource in (CLAIMS, PODS, STATEFUL_SETS)]
    left.append([dict(sandbox.cluster.volume(name).annotations) for name in before.values()])
    assert not any(name in json.dumps(left) for name in (own_names.WAKE, own_names.REBINDING, own_names.RESTORE))
