"""What goes and what stays when a Node is deleted."""

import time

from common.contract import names
from common.kube.resources import CLAIMS, NODES, VOLUMES
from lab.wait import until
from tests.cleanup.harness import on_host, on_name, term


def test_a_deleted_nodes_claims_and_volumes_go(scene):
    scene.node("lost")
    scene.node("alive")
    bound, hand_made = scene.pair("bound", "lost"), scene.pair("hand-made", "lost", by_agent=False)
    retained = scene.pair("retained", "lost", policy="Retain")
    free = [scene.volume("free", "lost"), scene.volume("free-retain", "lost", policy="Retain")]
    failed = scene.pair("failed", "lost", by_agent=False)
    scene.cluster.release(failed)
    until(lambda: scene.cluster.volume(failed).phase == "Failed")
    others = [
        scene.pair("elsewhere", "alive"),
        scene.pair("other-class", "lost", storage_class=scene("other")),
        scene.pair("not-local", "lost", hostPath={"path": "/mnt/none"}),
    ]
    controller = scene.start(delay="1s")
    scene.keeps(bound, *free)

    lost_at = time.monotonic()
    scene.lose("lost")
    assert scene.wait_gone(free[0]) - lost_at >= 1
    scene.wait_gone(bound, hand_made, failed, *free)
    assert f"kubectl delete pv {retained}" in scene.wait_status(retained, "Retained: ")
    assert scene.claim(retained) is None
    scene.keeps(*others)
    assert not scene.cluster.volume(retained).deleting

    warning = scene.wait_event(bound, "ReferencedNodeDeleted")
    assert (warning["type"], warning["involvedObject"]["kind"]) == ("Warning", "PersistentVolumeClaim")
    assert scene("lost") in scene.wait_event(bound, "ClaimDeleted")["message"]
    assert controller.figure("persistentvolumeclaim_delete_total") == 3
    assert controller.figure("persistentvolume_delete_total") == 5
    assert controller.figure("persistentvolume_delete_total", phase="Available") == 2
    assert controller.figure("persistentvolume_delete_total", phase="Failed") >= 1
    assert controller.figure("persistentvolume_delete_failed_total") == 0
    assert (controller.figure("stale_volumes"), controller.figure("missing_nodes")) == (1, 0)


def test_only_a_volume_that_is_pinned_to_absent_hosts_is_stale(scene):
    """No Node named "lost" ever exists, as when it was deleted while no controller ran."""
    rack, machine = "example.com/rack", "example.com/machine"
    scene.node("alive", {rack: scene("r1"), machine: scene("m1"), names.HOSTNAME: scene("alias")})
    scene.api.request(
        "patch", NODES, scene("alive"), subresource="status",
        body={"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}},
    )  # fmt: skip
    lost = scene("lost")
    kept = {
        "rack": [term(rack, scene("r1"))],
        "empty-rack": [term(rack, scene("r2"))],
        "host-or-rack": [on_host(lost), term(rack, scene("r1"))],
        "not-in": [term(names.HOSTNAME, lost, operator="NotIn")],
        "either-host": [on_host(lost, scene("alias"))],
        "second-term": [on_host(lost), on_name(scene("alive"))],
        "label-differs": [on_host(scene("alias"))],
        "name-as-label": [on_host(scene("alive"))],
        "identity": [term(machine, scene("m1"))],
    }
    stale = {
        "by-field": [on_name(lost)],
        "both-hosts": [on_host(lost, scene("lost2"))],
        "host-in-live-rack": [
            {"matchExpressions": [*on_host(lost)["matchExpressions"], *kept["rack"][0]["matchExpressions"]]}
        ],
        "lost-identity": [term(machine, scene("m2"))],
    }
    for word, terms in (kept | stale).items():
        scene.pair(word, terms=terms)
    recorded = [
        scene.pair("annotated", terms=[on_host(lost)], annotations={names.NODE_NAME: scene("alive")}),
        scene.pair("upstreams", "alive", terms=[on_host(lost)]),
    ]
    scene.start(f"--node-identity-labels={machine}")
    scene.wait_gone(*map(scene, stale))
    scene.keeps(*map(scene, kept), *recorded)
    assert [scene.status(name) for name in [*map(scene, kept), *recorded]] == [""] * (len(kept) + 2)


def test_a_changed_hostname_label_is_not_a_lost_node_even_after_a_restart(scene):
    scene.node("a", {names.HOSTNAME: scene("before")})
    hand_made = scene.pair("pv", terms=[on_host(scene("before"))])
    first = scene.start()
    scene.api.patch(NODES, scene("a"), {"metadata": {"labels": {names.HOSTNAME: scene("after")}}})
    until(lambda: scene.cluster.volume(hand_made).annotations.get(names.NODE_NAME) == scene("a"))
    first.stop()
    scene.start()
    scene.canary()
    scene.keeps(hand_made)
    scene.lose("a")
    scene.wait_gone(hand_made)


def test_a_returning_node_or_an_opt_out_calls_it_off(scene):
    scene.node("a")
    back, spared = scene.pair("back", "a"), scene.pair("spared", "lost")
    controller = scene.start(delay="1h")
    scene.lose("a")
    assert "unless it returns" in scene.wait_status(back, "Waiting: ")
    assert (
        f"kubectl annotate pvc -n {scene.namespace} {back}"
        in scene.wait_event(back, "ReferencedNodeDeleted")["message"]
    )
    assert (controller.figure("stale_volumes"), controller.figure("missing_nodes")) == (2, 2)

    scene.node("a")
    assert "is back" in scene.wait_event(back, "CleanupCalledOff")["message"]
    until(lambda: scene.status(back) == "")
    scene.wait_event(spared, "ReferencedNodeDeleted")
    scene.annotate(CLAIMS, spared, "never")
    assert "=never" in scene.wait_event(spared, "CleanupCalledOff")["message"]

    scene.lose("a")
    scene.wait_status(back, "Waiting: ")
    controller.stop()
    scene.node("a")
    scene.start(delay="1h")
    until(lambda: scene.status(back) == "")
    assert scene.untouched(back, spared)


def test_a_volume_that_appears_or_binds_late_gets_a_whole_delay(scene):
    early = scene.volume("early", "lost")
    reserved = {"namespace": scene.namespace, "name": scene("binds")}
    binds = scene.volume("binds", "lost", policy="Retain", claimRef=reserved)
    scene.start(delay="1.5s")
    scene.wait_gone(early)
    created_at = time.monotonic()
    late = scene.volume("late", "lost")
    assert scene.wait_gone(late) - created_at >= 1.5

    scene.wait_status(binds, "Retained: ")
    bound_at = time.monotonic()
    scene.cluster.add_claim(binds, scene.storage_class)
    scene.wait_event(binds, "ReferencedNodeDeleted")
    until(lambda: scene.claim_is_deleted(binds))
    assert time.monotonic() - bound_at >= 1.5


def test_a_claim_recreated_under_the_same_name_stays(scene):
    scene.node("alive")
    old = scene.pair("data", "lost")
    scene.cluster.release(old)
    until(lambda: not scene.claim(old))
    fresh = scene.volume("fresh", "alive")
    scene.cluster.bind(old, scene.cluster.volume(fresh))
    scene.start()
    until(lambda: not scene.cluster.volume(old))
    scene.keeps(fresh)


def test_never_opts_out_until_it_is_removed(scene):
    by_volume, by_claim, typo = (scene.pair(word, "lost") for word in ("by-volume", "by-claim", "typo"))
    free = scene.volume("free", "lost", annotations={names.CLEANUP: "never"})
    scene.annotate(VOLUMES, by_volume, "never")
    scene.annotate(CLAIMS, by_claim, "never")
    scene.annotate(CLAIMS, typo, "Nevr")
    scene.start()
    for name in (by_volume, by_claim, typo, free):
        scene.wait_status(name, "OptedOut: ")
    scene.keeps(by_volume, by_claim, typo, free)
    scene.annotate(CLAIMS, by_claim, None)
    scene.annotate(VOLUMES, by_volume, None)
    scene.wait_gone(by_claim, by_volume)


def test_a_claim_that_a_finalizer_keeps_is_explained_once_that_has_lasted(scene, proxy):
    """The delete is late, as in a backlog. That alone must not cost a write."""
    name = scene.pair("pv", "lost")
    scene.api.patch(CLAIMS, name, {"metadata": {"finalizers": ["example.com/keep"]}}, scene.namespace)
    proxy.stall("^DELETE ")
    controller = scene.start("--stale-pv-discovery-interval=1s", proxy=proxy)
    until(lambda: proxy.seen("^DELETE "))
    time.sleep(1)
    deleted = time.monotonic()
    proxy.heal()
    assert "kubectl describe pvc" in scene.wait_status(name, "Waiting: claim ")
    assert proxy.seen(f"^PATCH .*/{name}")[-1].time >= deleted + 1
    assert not scene.cluster.volume(name).deleting
    scene.cluster.delete(CLAIMS, name, scene.namespace, force=True)
    scene.wait_gone(name)
    assert controller.figure("persistentvolumeclaim_delete_total") == 1


def test_a_released_shared_volume_with_no_agent_is_kept_with_a_warning(scene):
    scene.node("agent")
    scene.node("peer", {"rack": scene("r")})
    shared = scene.pair("shared", "agent", terms=[on_host(scene("agent")), term("rack", scene("r"))])
    scene.start()
    scene.lose("agent")
    scene.keeps(shared)
    assert scene.status(shared) == ""
    scene.cluster.release(shared)
    scene.wait_status(shared, "Unattended: ")
    assert scene.wait_event(shared, "CleanupUnattended")["type"] == "Warning"
    scene.node("agent")
    until(lambda: scene.status(shared) == "")


def test_a_dry_run_reports_and_changes_nothing(scene, proxy):
    bound, free = scene.pair("bound", "lost"), scene.volume("free", "lost")
    controller = scene.start("--dry-run", proxy=proxy)
    assert (
        f"Would delete claim {scene.namespace}/{bound} and PV {bound}"
        in scene.wait_event(bound, "CleanupDryRun")["message"]
    )
    scene.wait_event(free, "CleanupDryRun")
    scene.keeps(bound, free)
    assert f"Would delete PV {free}" in controller.log()
    assert proxy.seen("^(DELETE|PATCH)") == []


def test_without_classes_nothing_is_deleted_and_the_log_says_so(scene):
    bound = scene.pair("bound", "lost")
    controller = scene.start(classes=[])
    controller.wait_leading()
    scene.keeps(bound)
    assert "no --storageclass-names were given, so nothing will be deleted" in controller.log()
