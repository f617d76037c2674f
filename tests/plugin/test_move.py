"""What `move` checks and plans before it changes anything. tests/e2e has the moves themselves."""

import json
import re

import pytest

from common.contract import names
from common.contract.on_demand import Pools, pools_annotation, room_label
from common.kube.resources import CLAIMS, CONFIG_MAPS, NODES, PODS, STATEFUL_SETS, VOLUMES, Resource
from kubectl_localpv.model import own_names
from kubectl_localpv.move.plan import carried_over
from kubectl_localpv.move.record import End, Move, Phase
from lab.cluster import rule
from lab.wait import until
from tests.plugin.sandbox import Keyboard
from tests.plugin.sets import Web

BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", "PodDisruptionBudget")


def move(sandbox, *arguments, **how):
    return sandbox.run("move", *arguments, "--image=agent", **how)


def test_the_destination_is_a_free_volume_or_a_pool_where_the_pod_can_run(sandbox):
    a, b, c = (sandbox.node(name) for name in "abc")
    sandbox.bound(a, "db", size="2Gi")
    sandbox.volume(b, "1Gi")
    sandbox.volume(b, "2Gi", notes={names.LAST_CLAIM: "an-earlier-claim/0123456789abcdef"})
    sandbox.volume(b, "2Gi", notes={names.HEALTH: "Failing: errors"})
    sandbox.volume(b, "2Gi", volumeMode="Block")
    assert "the largest is 1Gi; if the data fits in that, pass --size 1Gi" in move(sandbox, "db").error
    assert f"on {b}." in move(sandbox, "db", "--size=1Gi", "--dry-run").ok
    far, near = sandbox.volume(c, "2Gi"), sandbox.volume(a, "4Gi")
    assert f"to {near} " in move(sandbox, "--dry-run", "pvc/db").ok
    assert f"to {far} " in move(sandbox, f"node/{a}", "--dry-run").ok
    assert "nothing to move" in move(sandbox, "db", "--to-node", a).ok
    sandbox.bound(a, "logs", size="2Gi")
    assert f"{sandbox.name}/logs: " in move(sandbox, f"node/{a}", "--yes").error  # Both would need the one volume.
    sandbox.api.patch(NODES, c, {"spec": {"unschedulable": True}})
    assert f"{c} is cordoned" in move(sandbox, "db", "--to-node", c).error

    pool = f"{sandbox.name}-pool"
    sandbox.cluster.add_class(pool, provisioner="pool.example.com", volumeBindingMode="WaitForFirstConsumer")
    assert "is not a class of local volumes" in move(sandbox, "db", "--class", pool).error
    pools = Pools(size=3 << 30, free=3 << 30, largest=3 << 30).encode()
    metadata = {"labels": {room_label(pool): "3Gi"}, "annotations": {pools_annotation(pool): pools}}
    sandbox.api.patch(NODES, b, {"metadata": metadata})
    assert f"to a new volume (2Gi, {pool}) on {b}" in move(sandbox, "db", "--class", pool, "--dry-run").ok
    assert f"{sandbox.name}/logs: " in move(sandbox, f"node/{a}", "--class", pool, "--yes").error
    assert "pass --yes" in move(sandbox, "db").error
    assert [len(list(sandbox.api.items(kind, sandbox.name))) for kind in (CLAIMS, CONFIG_MAPS)] == [2, 0]


def test_a_move_that_could_not_end_well_is_refused(sandbox):
    web, api = Web(sandbox, 2, volumes=("data", "logs")), sandbox.api
    source, pods = web.claims["data-web-0"]["spec"]["volumeName"], web.pod_uids

    def refusal(*flags, **how):
        return move(sandbox, "pvc/data-web-0", "--yes", *flags, **how).error

    assert "evicted for the last copy: web-0" in move(sandbox, "data-web-0", "--dry-run").ok
    assert "does not reach the pod's other claim logs-web-0" in refusal("--to-node", web.nodes[1])
    assert "there is no Node typo" in refusal("--to-node=typo")
    assert "is not a size" in refusal("--size=-1")
    assert "with --image" in sandbox.run("move", "data-web-0", "--yes").error
    assert "No move of pvc/data-web-0" in move(sandbox, "data-web-0", "--abort").ok

    reader = [rule("", "nodes persistentvolumes persistentvolumeclaims pods configmaps", "get list")]
    reader += [rule("apps", "statefulsets", "list"), rule("storage.k8s.io", "storageclasses", "list")]
    user = {"token": sandbox.cluster.account("reader", reader)}
    kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "reader", user, sandbox.name)
    until(lambda: '"create" on "pods/eviction"' in refusal(kubeconfig=kubeconfig), "the role to take effect")

    budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}
    api.create(BUDGETS, {"metadata": {"name": "all"}, "spec": budget}, sandbox.name)
    assert "a disruption budget does not let web-0 go" in refusal()
    sandbox.set_ready("web-1", False)
    assert "not every other replica is Ready (web-1)" in refusal()
    owner = {"apiVersion": "example.com/v1", "kind": "Cluster", "name": "pg", "uid": "1"}
    api.patch(STATEFUL_SETS, "web", {"metadata": {"ownerReferences": [owner]}}, sandbox.name)
    assert "Cluster pg manages the workload" in refusal()
    api.patch(VOLUMES, source, {"metadata": {"annotations": {names.HEALTH: "Missing: unmounted"}}})
    assert "it cannot be read" in refusal("--force")
    sandbox.cluster.release("logs-web-0")
    assert "logs-web-0 was deleted" in refusal("--force")

    record = {"metadata": {"name": own_names.move_record("data-web-0"), "labels": {own_names.MOVE: "data-web-0"}}}
    api.create(CONFIG_MAPS, record | {"data": {"version": "2", "move.json": json.dumps({})}}, sandbox.name)
    assert "has version 2, not 1" in refusal()
    api.patch(CONFIG_MAPS, record["metadata"]["name"], {"data": {"version": "1"}}, sandbox.name)
    assert "is damaged" in refusal("--abort")
    assert (web.pod_uids, sandbox.cluster.volume(source).policy) == (pods, "Delete")


def saved_move(sandbox, source, destination, phase, claim="db", **fields):
    """The record that an interrupted move has left."""

    def end(name):
        volume = sandbox.cluster.volume(name)
        node = volume.annotations[names.NODE_NAME]
        return End(node=node, storage_class=sandbox.name, size=1, volume=name, uid=volume.uid, policy="Delete")

    claim = sandbox.api.get(CLAIMS, claim, sandbox.name)
    fields = {"request": 1, "first_copy": True, "keep_source": False, "force": False, "image": "agent"} | fields
    fields |= {"claim": carried_over(claim), "claim_uid": claim["metadata"]["uid"], "namespace": sandbox.name}
    pod = {"securityContext": {"runAsUser": 0}, "resources": {}, "tolerations": [], "imagePullSecrets": []}
    record = Move(phase=phase, source=end(source), destination=end(destination), pod=pod, **fields)
    sandbox.api.create(CONFIG_MAPS, record.encode(), sandbox.name)


def test_an_abort_keeps_a_retain_that_was_set_meanwhile_and_the_data_of_a_deleted_claim(sandbox):
    node, cluster = sandbox.node("a"), sandbox.cluster
    source = sandbox.bound(node, "db", persistentVolumeReclaimPolicy="Retain")
    saved_move(sandbox, source, sandbox.volume(node), Phase.COPYING)
    assert "pass --yes" in move(sandbox, "db").error
    assert move(sandbox, "db", "--abort").ok
    assert cluster.volume(source).policy == "Retain"

    sandbox.api.patch(VOLUMES, source, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    saved_move(sandbox, source, sandbox.volume(node), Phase.COPYING)
    sandbox.api.patch(CLAIMS, "db", {"metadata": {"finalizers": ["example.com/as-the-copying-pod"]}}, sandbox.name)
    cluster.release("db")
    assert move(sandbox, "db", "--abort").status == 0
    assert cluster.volume(source).policy == "Retain"


@pytest.mark.parametrize(
    ("flags", "health", "policy"),
    [((), "", "Delete"), ((), "Replaced: blank", "Retain"), (("--keep-source",), "", "Retain")],
)
def test_the_source_is_given_up_only_for_a_sound_destination(sandbox, flags, health, policy):
    node = sandbox.node("a")
    source = sandbox.bound(node, own_names.source_claim("db"), persistentVolumeReclaimPolicy="Retain")
    saved_move(sandbox, source, sandbox.bound(node, "db", notes={names.HEALTH: health}), Phase.FINISHING)
    assert re.search("--keep-source .*&& kubectl", move(sandbox, "db", "--abort").error)
    assert move(sandbox, "db", "--yes", *flags).status == 0
    assert sandbox.cluster.volume(source).policy == policy


def test_the_copy_of_an_unfinished_move_is_neither_released_nor_restored(sandbox):
    node, temporary = sandbox.node("a"), own_names.destination_claim("db")
    copy = sandbox.bound(node, temporary, persistentVolumeReclaimPolicy="Retain")
    saved_move(sandbox, sandbox.bound(node, "db"), copy, Phase.VERIFIED)
    sandbox.cluster.release(temporary)
    until(lambda: sandbox.cluster.volume(copy).released, "the copy to be released")
    for flag in "--wipe", "--keep-data":
        assert "the unfinished move" in sandbox.run("release", copy, flag, "--yes").error
    assert "a temporary claim of a move" in sandbox.run("restore", f"pv/{copy}").error
    assert "copy that a move left" in sandbox.explain(f"pv/{copy}")["Retained"]["message"]


def stopped_move(sandbox, phase, health):
    """A move whose workload is down, and whose source has that health. Returns the names of both PVs.

    The server refuses its image, so a last copy fails.
    """
    node, cluster = sandbox.node("a"), sandbox.cluster
    source, copy = (
        sandbox.bound(node, name("db"), persistentVolumeReclaimPolicy="Retain")
        for name in (own_names.source_claim, own_names.destination_claim)
    )
    sandbox.claim("db", volumeName=copy)
    saved_move(sandbox, source, copy, phase, stopped="2030-01-01T00:00:00+00:00", retaining=True, image=" no pod ")
    until(lambda: cluster.volume(source).phase == cluster.volume(copy).phase == "Bound", "both to be bound")
    sandbox.api.patch(VOLUMES, source, {"metadata": {"annotations": {names.HEALTH: health}}})
    return source, copy


def test_a_verified_copy_is_used_although_the_source_has_died_since(sandbox):
    _, copy = stopped_move(sandbox, Phase.VERIFIED, "Missing: its disk is gone")
    assert "The copy is verified" in move(sandbox, "db", "--abort").error
    assert move(sandbox, "db", "--yes").ok
    assert (sandbox.cluster.volume(copy).claim.name, sandbox.cluster.claim_phase("db")) == ("db", "Bound")


@pytest.mark.parametrize(
    ("health", "flag", "copy_policy"),
    [(None, "--abort", "Delete"), ("Failing: errors", "--abort", "Retain"), (None, "--yes", "Retain")],
    ids=["aborted", "aborted with a failing source", "the last copy fails"],
)
def test_an_undone_move_wipes_its_copy_only_if_nothing_speaks_against_the_source(sandbox, health, flag, copy_policy):
    source, copy = stopped_move(sandbox, Phase.STOPPING, health)
    cluster = sandbox.cluster
    assert "--use-copy is only for" in move(sandbox, "db", "--use-copy", "--yes").error
    result = move(sandbox, "db", flag)
    assert (result.status, cluster.claim_phase("db")) == (flag == "--yes", "Bound")
    assert (cluster.volume(source).claim.name, cluster.volume(copy).policy) == ("db", copy_policy)
    assert (names.WIPE_NOW in cluster.volume(copy).annotations) is (copy_policy == "Delete")


@pytest.mark.parametrize("fate", ["comes back", "stays away", "is deleted"])
def test_a_move_whose_source_is_lost_during_the_stop_waits_with_both_volumes(sandbox, fate):
    source, copy = stopped_move(sandbox, Phase.STOPPING, None if fate == "is deleted" else "Missing: unmounted")
    cluster = sandbox.cluster
    if fate == "is deleted":
        cluster.delete(VOLUMES, source)
    assert "--use-copy" in move(sandbox, "db", "--yes").error
    assert not list(sandbox.api.items(PODS, sandbox.name)), "no last copy may begin"
    refusal = move(sandbox, "db", "--abort").error
    assert (cluster.claim_phase("db"), cluster.volume(copy).phase) == ("Pending", "Bound")
    if fate == "comes back":
        sandbox.api.patch(VOLUMES, source, {"metadata": {"annotations": {names.HEALTH: None}}})
        assert move(sandbox, "db", "--abort").ok
    else:
        assert sandbox.shell(f"{refusal.rpartition(' with ')[2]} --yes").ok
    assert cluster.volume(source if fate == "comes back" else copy).claim.name == "db"
    assert (cluster.claim_phase("db"), list(sandbox.api.items(CONFIG_MAPS, sandbox.name))) == ("Bound", [])


@pytest.mark.parametrize("flags", [(), ("--keep-source",)], ids=["its next write is a step", "it saves first"])
def test_a_move_that_another_command_has_undone_meanwhile_stops(sandbox, flags):
    source, _ = stopped_move(sandbox, Phase.STOPPING, None)

    def abort():
        assert move(sandbox, "db", "--abort").ok

    assert "another command has taken over" in move(sandbox, "db", *flags, keyboard=Keyboard("y\n", abort)).error
    claim = sandbox.api.get(CLAIMS, "db", sandbox.name)
    assert (claim["spec"]["volumeName"], claim["metadata"].get("deletionTimestamp")) == (source, None)


def test_a_move_that_goes_on_later_checks_again_before_it_evicts(sandbox):
    web = Web(sandbox, 1, volumes=("data", "logs"))
    source, pods = web.claims["data-web-0"]["spec"]["volumeName"], web.pod_uids
    copy = sandbox.bound(web.nodes[0], own_names.destination_claim("data-web-0"))
    saved_move(sandbox, source, copy, Phase.STOPPING, "data-web-0", stopped="2030-01-01T00:00:00+00:00")
    sandbox.cluster.release("logs-web-0")
    assert "its data would go with the pod web-0" in move(sandbox, "data-web-0", "--yes", "--timeout=1s").error
    assert web.pod_uids == pods

    sandbox.claim(own_names.source_claim("data-web-0"), volumeName=source)
    sandbox.cluster.release("data-web-0")
    assert list(sandbox.explain("pvc/data-web-0")) == ["DataAtRisk", "Moving"]
    assert "is being moved" in sandbox.run("restore", f"pv/{source}").error
    assert sandbox.cluster.volume(source).policy == "Retain"


def test_a_quota_with_room_for_only_one_temporary_claim_is_found_before_anything_changes(sandbox):
    node, quotas = sandbox.node("a"), Resource("", "v1", "resourcequotas", "ResourceQuota")
    sandbox.bound(node, "db")
    sandbox.volume(node)
    key, hard = f"{sandbox.name}.storageclass.storage.k8s.io/requests.storage", "1536Mi"
    sandbox.api.create(quotas, {"metadata": {"name": "disk"}, "spec": {"hard": {key: hard}}}, sandbox.name)

    def set_used(used):
        body = {"status": {"hard": {key: hard}, "used": {key: used}}}
        sandbox.api.request("patch", quotas, "disk", sandbox.name, subresource="status", body=body)

    set_used("512Mi")
    assert f"the ResourceQuota disk is too small; raise its {key} by " in move(sandbox, "db", "--yes").error
    set_used("0")
    assert "moves from" in move(sandbox, "db", "--dry-run").ok
