"""Classes whose volumes are made on demand. The tests write the labels, annotations and PVs that an agent would."""

import json

import pytest

from common.contract import names
from common.contract.on_demand import Pools, offered_size, pools_annotation, provisioner_of, room_label
from common.kube.resources import CAPACITIES, CLAIMS, NODES, PODS, STORAGE_CLASSES, VOLUMES, Resource
from lab.wait import until
from tests.plugin.sets import Web

GIB = 1 << 30
DRIVERS = Resource("storage.k8s.io", "v1", "csidrivers", "CSIDriver")
POOLED = {names.POOL: "group"}


@pytest.fixture
def pool(sandbox):
    """Makes the sandbox's class one on demand, and gives a way to set what a node reports."""
    driver = provisioner_of(sandbox.name)
    sandbox.api.create(DRIVERS, {"metadata": {"name": driver}, "spec": {"storageCapacity": True}})
    sandbox.cluster.delete(STORAGE_CLASSES, sandbox.name)
    sandbox.cluster.add_class(
        sandbox.name, provisioner=driver, volumeBindingMode="WaitForFirstConsumer", allowVolumeExpansion=True
    )

    def report(node, free, **more):
        pools = Pools(size=10 * GIB, free=free, largest=free, **more)
        labels, notes = {room_label(sandbox.name): offered_size(free)}, {pools_annotation(sandbox.name): pools.encode()}
        sandbox.api.patch(NODES, node, {"metadata": {"labels": labels, "annotations": notes}})

    return report


def test_capacity_shows_pools_and_explain_follows_a_claim_from_no_room_to_growth(sandbox, pool):
    a, b = sandbox.node("a"), sandbox.node("b")
    pool(a, 2 * GIB, zeroing=GIB)
    pool(b, 0, problem="its drive is cordoned")
    small = sandbox.bound(a, "small", size="3Gi", notes=POOLED)
    kept = sandbox.released(a, "Delete", POOLED | {names.WIPE_AT: "2099-01-01T00:00:00Z"}, size="4Gi")
    keys = "totalBytes", "usedBytes", "freeBytes", "unavailableBytes", "largestFreeBytes"
    items = sandbox.items("capacity")
    assert [[item[key] / GIB for key in keys] for item in items] == [[10, 3, 2, 5, 2], [10, 0, 0, 10, 0]]
    assert [item["pools"]["zeroingBytes"] for item in items] == [GIB, 0]
    table = sandbox.run("capacity", "--node", a, "--node", b)
    assert table.ok.splitlines()[-1].split()[2:] == [*["2", "0", "20Gi", "3Gi", "2Gi", "15Gi", "2Gi", "1Gi"]]
    assert "its drive is cordoned" in table.err

    sandbox.claim("shared", accessModes=["ReadWriteMany"])
    assert "only ReadWriteOnce" in sandbox.explain("pvc/shared")["NotServed"]["message"]
    uid = sandbox.claim("db", "4Gi")["metadata"]["uid"]
    findings = sandbox.explain("pvc/db")
    assert list(findings) == ["NoRoom", "PoolProblem", "SpaceKept"]
    assert f"is 2Gi, on {a}. This becomes free once it has been zeroed: 1Gi on {a}" in findings["NoRoom"]["message"]
    assert kept in findings["SpaceKept"]["remedies"][0]["command"]
    pool(a, 4 * GIB)
    assert list(sandbox.explain("pvc/db")) == ["NoController"]
    capacity = {"metadata": {"name": "room"}, "storageClassName": sandbox.name, "capacity": "4Gi"}
    capacity["nodeTopology"] = {"matchLabels": {room_label(sandbox.name): "4Gi"}}
    sandbox.api.create(CAPACITIES, capacity, sandbox.name)
    assert list(sandbox.explain("pvc/db")) == ["NoPod"]

    sandbox.claim("pinned")
    spec = {"nodeName": a, "containers": [{"name": "c", "image": "app"}]}
    spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "pinned"}}]
    sandbox.api.create(PODS, {"metadata": {"name": "pinned"}, "spec": spec}, sandbox.name)
    assert list(sandbox.explain("pod/pinned")) == ["NodeNameSet"]
    sandbox.pod("app", "db")
    until(lambda: list(sandbox.explain("pod/app")) == ["Provisioning"], "the scheduler to select a node")
    pool(a, GIB, refused=(uid,))
    assert "can make is 1Gi" in sandbox.explain("pvc/db")["NodeRefused"]["message"]

    sandbox.api.patch(CLAIMS, "small", {"spec": {"resources": {"requests": {"storage": "5Gi"}}}}, sandbox.name)
    assert list(sandbox.explain("pvc/small")) == ["Growing"]
    for notes, words in [
        ({names.STATUS: "Waiting: it can have at most 4Gi"}, "at most 4Gi"),
        ({names.STATUS: None, names.POOL: None}, "A slice has a fixed size"),
    ]:
        sandbox.api.patch(VOLUMES, small, {"metadata": {"annotations": notes}})
        (finding,) = json.loads(sandbox.run("explain", "pvc/small", "-ojson").ok)["findings"]
        assert (finding["cause"], words in finding["message"]) == ("CannotGrow", True)
        assert "--size 5Gi" in finding["remedies"][0]["command"]


def test_statefulset_and_replace_count_the_room_in_a_pool(sandbox, pool):
    web = Web(sandbox, 1, spare=0)
    (node,), volume = web.nodes, web.claims["data-web-0"]["spec"]["volumeName"]
    sandbox.api.patch(VOLUMES, volume, {"metadata": {"annotations": {names.HEALTH: "Missing: unplugged"}}})
    pool(node, 0)
    assert "no pool of the class" in sandbox.run("replace", "pvc/data-web-0").err
    pool(node, GIB)
    assert "will be Pending" not in sandbox.run("replace", "pvc/data-web-0").err
    assert "logs-web-0 can have a new volume" in web.apply(web.manifest("data", "logs"), "--dry-run").ok
    assert "lacks room for the 1Gi of" in web.refuses(web.manifest("data", "logs", "cache"))
