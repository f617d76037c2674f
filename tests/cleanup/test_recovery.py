"""On a control plane of their own, with the scheduler and the workload controllers."""

import pytest

from common.kube.resources import CLAIMS, NODES, PODS, STATEFUL_SETS, VOLUMES
from lab.control_plane import STORAGE_CONTROLLERS, ControlPlane
from lab.wait import stays, until
from tests.cleanup.harness import BRAKE, CORE_RULES, POD_RULES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    controllers = [*STORAGE_CONTROLLERS, "statefulset", "pod-garbage-collector-controller"]
    plane = ControlPlane(tmp_path_factory.mktemp("workloads"), controllers, scheduler=True)
    yield plane
    plane.close()


def pod_spec(**fields):
    return {"containers": [{"name": "db", "image": "db"}], **fields}


def add_worker(scene, word):
    scene.node(word)
    status = {"allocatable": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]}
    scene.api.request("patch", NODES, scene(word), subresource="status", body={"status": status})
    return scene.volume(word, word)


def test_a_statefulset_replica_moves_to_a_fresh_volume(scene):
    """Nothing helps: Kubernetes's own collector removes the pod of the deleted Node, which takes it about a minute."""
    scene.cluster.add_class(scene.storage_class, volumeBindingMode="WaitForFirstConsumer")
    old = add_worker(scene, "a")
    claim = {
        "storageClassName": scene.storage_class,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Mi"}},
    }
    spec = {
        "selector": {"matchLabels": {"app": "db"}},
        "template": {"metadata": {"labels": {"app": "db"}}, "spec": pod_spec()},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }
    scene.api.create(STATEFUL_SETS, {"metadata": {"name": "db"}, "spec": spec}, scene.namespace)

    def runs_on():
        pod = scene.api.get(PODS, "db-0", scene.namespace)
        return pod and pod["spec"].get("nodeName")

    scene.start()
    until(lambda: runs_on() == scene("a"))
    fresh = add_worker(scene, "b")
    scene.lose("a")
    until(lambda: runs_on() == scene("b"), "the replica to move", timeout=200, pause=0.5)
    assert scene.claim("data-db-0")["spec"]["volumeName"] == fresh
    scene.wait_gone(old)


def add_pod(scene, name, claim, controller=True, **fields):
    owner = {"apiVersion": "example.com/v1", "kind": "Database", "name": "db", "uid": "1", "controller": controller}
    spec = pod_spec(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}], **fields)
    scene.api.create(PODS, {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}, scene.namespace)


def pods(scene):
    found = scene.api.items(PODS, scene.namespace)
    return {pod["metadata"]["name"] for pod in found if "deletionTimestamp" not in pod["metadata"]}


def test_only_pods_that_are_stuck_on_the_deleted_claim_go_and_only_once(scene):
    scene.node("alive")
    lost, retained = scene.pair("pv", "lost"), scene.pair("retained", "lost", policy="Retain")
    scene.api.patch(VOLUMES, lost, {"metadata": {"finalizers": ["example.com/keep"]}})  # so it is looked at again
    remade = scene.pair("remade", "lost")
    scene.cluster.release(remade)
    until(lambda: not scene.claim(remade))
    scene.cluster.add_claim(remade, scene("empty-class"))
    forced = scene.pair("forced", "lost")
    add_pod(scene, "scheduled", forced, nodeName=scene("alive"))
    scene.cluster.delete(CLAIMS, forced, scene.namespace, force=True)
    add_pod(scene, "stuck", lost)
    add_pod(scene, "stuck-retained", retained)
    add_pod(scene, "no-controller", lost, controller=False)
    add_pod(scene, "other-claim", "absent")
    add_pod(scene, "claim-remade", remade)
    everyone = pods(scene)

    dry = scene.start("--delete-stuck-pods", "--dry-run", rules=CORE_RULES + POD_RULES)
    scene.wait_event("stuck", "CleanupDryRun")
    dry.stop()
    assert pods(scene) == everyone

    scene.start("--delete-stuck-pods", "--stale-pv-discovery-interval=0.2s", rules=CORE_RULES + POD_RULES)
    scene.wait_event("stuck", "StuckPodDeleted")
    scene.wait_event("stuck-retained", "StuckPodDeleted")
    add_pod(scene, "successor", lost)
    add_pod(scene, "successor-retained", retained)
    spared = {"scheduled", "no-controller", "other-claim", "claim-remade", "successor", "successor-retained"}
    stays(lambda: pods(scene) == spared, seconds=5)


def test_without_the_flag_pods_are_not_even_read(scene, proxy):
    name = scene.pair("pv", "lost")
    add_pod(scene, "stuck", name)
    scene.start(proxy=proxy, rules=CORE_RULES + POD_RULES)
    scene.wait_gone(name)
    stays(lambda: not proxy.seen("/pods"), seconds=3)


def test_the_server_may_be_down_at_the_start_and_restart_later(scene, plane):
    scene.node("a")
    scene.node("b")
    first, second = scene.volume("first", "lost"), scene.volume("second", "a")
    alive = scene.pair("alive", "b")
    controller = scene.start("--dry-run")
    controller.stop()
    controller.command.remove("--dry-run")

    def deleted(name):
        volume = scene.cluster.volume(name)  # kube-controller-manager may be slow to reconnect and lift its finalizer
        return not volume or volume.deleting

    plane.apiserver.kill()
    controller.start()
    until(lambda: "no answer from" in controller.get("/ready")[1])
    assert controller.get("/healthz")[0] == 200
    plane.restart_apiserver()
    until(lambda: deleted(first))

    plane.restart_apiserver()
    scene.lose("a")
    until(lambda: deleted(second))
    assert controller.running
    assert scene.untouched(alive)


def test_a_restored_backup_does_not_bring_an_approval_back(scene, plane):
    name, *_ = (scene.pair(word, word) for word in "abc")
    scene.start(BRAKE, "--leader-elect=false", delay="1h")
    scene.approve(name)
    backup = plane.backup()
    scene.node("a")
    scene.wait_approval_removed(name)
    plane.restore(backup, bump_revision=True)
    scene.wait_approval_removed(name)
    scene.wait_status(name, "Paused: ")
