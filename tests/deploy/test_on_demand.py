"""The chart, the controller and the real scheduler, for a class with onDemand.

This machine's kernel has no device mapper, so the tests answer for the agents. tests/raw_to_pod has a real one.
"""

import pytest

from common.contract import names
from common.contract.objects import Claim, Node
from common.contract.on_demand import Pools, offered_size, pools_annotation, provisioner_of, room_label
from common.kube.api import Api
from common.kube.errors import Forbidden
from common.kube.resources import CAPACITIES, CLAIMS, NODES, VOLUMES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.wait import until
from tests.cleanup.harness import on_host, volume_body
from tests.deploy.chart import DAEMON_SETS, DEPLOYMENTS, Refused, render
from tests.deploy.workloads import TEMPLATE

GIB = 1 << 30
NO_SUCH_DRIVE = {"types": ["loop"], "minSize": "900Ti"}


def values(name, folder="/mnt/pool", **settings):
    own = {"name": name, "hostDir": str(folder), "storageClass": True, "deviceSelector": NO_SUCH_DRIVE}
    return {"classes": [own | {"prepare": {"onDemand": True}} | settings]}


class StandIn:
    """What the agent of one Node would read and write."""

    def __init__(self, workloads, word, room):
        self.api, self.storage_class, self.node = workloads.api, workloads.name, f"{workloads.name}-{word}"
        workloads.add_node(self.node, {})
        self.offer(room)

    def offer(self, room, refused=()):
        pools = Pools(refused=tuple(claim.uid for claim in refused)).encode()
        said = {"labels": {room_label(self.storage_class): offered_size(room)}}
        said["annotations"] = {pools_annotation(self.storage_class): pools}
        self.api.patch(NODES, self.node, {"metadata": said})

    def has_its_label(self):
        return room_label(self.storage_class) in Node.decode(self.api.get(NODES, self.node)).labels

    def waiting(self):
        found = self.api.items(CLAIMS, query={"labelSelector": f"{names.NODE}={self.node}"})
        return [claim for claim in map(Claim.decode, found) if not claim.volume]

    def hears_of(self, count):
        return until(lambda: len(found := self.waiting()) == count and found, f"{count} claims for {self.node}")

    def serve(self, claim):
        reference = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
        body = volume_body(f"pvc-{claim.uid}", self.storage_class, [on_host(self.node)], claimRef=reference)
        body["metadata"]["labels"] = {names.NODE: self.node}
        body["spec"]["capacity"] = {"storage": str(claim.size)}
        self.api.create(VOLUMES, body)


@pytest.mark.oldest_kubernetes
def test_a_pod_goes_to_a_node_with_room_for_all_its_claims(cluster, kubelet, workloads, unique):
    def wait_told(uid, words):
        """Kubernetes writes an Event with the same reason when its own edit of the claim meets a conflict."""
        until(lambda: any(words in each["message"] for each in cluster.events(uid, names.NOT_PROVISIONED)), words)

    kubelet.configure(values(unique))
    small, twin = StandIn(workloads, "small", 100 * GIB), StandIn(workloads, "twin", 101 * GIB)
    twin.api.patch(NODES, twin.node, {"spec": {"unschedulable": True}})
    controller = kubelet.start_controller("--agent-timeout=3s")
    until(lambda: len(list(cluster.api.items(CAPACITIES, unique))) == 1, "one object for both Nodes")
    workloads.add_pod("too-large", "102Gi")
    workloads.wait_unschedulable("too-large", "did not have enough free storage")
    wait_told(cluster.api.get(CLAIMS, "too-large-0", unique)["metadata"]["uid"], "the largest new volume that any node")
    workloads.remove_pod("too-large")

    # A claim from a backup has the keys by which an earlier claim was passed on.
    restored = cluster.add_claim("restored", unique)["metadata"]
    keys = {"labels": {names.NODE: small.node}, "annotations": {names.SELECTED_NODE: small.node, names.TOGETHER: "old"}}
    cluster.api.patch(CLAIMS, "restored", {"metadata": keys}, unique)
    until(lambda: small.hears_of(1)[0].together == (restored["uid"],), "the claim to name itself")
    cluster.release("restored")
    until(lambda: not cluster.claim_phase("restored"), "the claim to go")

    # The scheduler checks each claim alone. The agent hears of both at once, and refuses.
    workloads.add_pod("two", "95Gi", "60Gi")
    claims = small.hears_of(2)
    assert {claim.together for claim in claims} == {tuple(sorted(claim.uid for claim in claims))}
    large = StandIn(workloads, "large", 200 * GIB)
    small.offer(94 * GIB, refused=claims)
    for claim in large.hears_of(2):
        large.serve(claim)
    until(lambda: workloads.runs_on("two") == large.node, "the pod to be scheduled")
    large.offer(45 * GIB)

    # An agent that does not put its label back loses the claim, which waits until space is freed elsewhere.
    workloads.add_pod("stranded", "50Gi")
    (claim,) = small.hears_of(1)
    until(lambda: not small.has_its_label(), "the controller to ask for a sign of life")
    wait_told(claim.uid, "does not answer")
    large.offer(60 * GIB)
    large.serve(*large.hears_of(1))
    until(lambda: workloads.runs_on("stranded") == large.node, "the pod to be scheduled")
    assert controller.metric("local_volume_node_cleanup_claims_sent_back_total", cause="refused") >= 1

    # A claim that was bound by hand has no label, and gets one when it asks for more.
    until(lambda: cluster.claim_phase("stranded-0") == "Bound")
    more = {"metadata": {"labels": None}, "spec": {"resources": {"requests": {"storage": "55Gi"}}}}
    cluster.api.patch(CLAIMS, "stranded-0", more, unique)
    until(lambda: cluster.api.get(CLAIMS, "stranded-0", unique)["metadata"].get("labels") == {names.NODE: large.node})

    for name, fields, way_out in (
        ("shared", {"accessModes": ["ReadWriteMany"]}, "only ReadWriteOnce"),
        ("clone", {"dataSource": {"kind": "PersistentVolumeClaim", "name": "two-0"}}, "without dataSource"),
    ):
        workloads.add_pod(name, "1Gi", **fields)
        wait_told(cluster.api.get(CLAIMS, f"{name}-0", unique)["metadata"]["uid"], way_out)
        assert "labels" not in cluster.api.get(CLAIMS, f"{name}-0", unique)["metadata"]


def test_a_burst_that_overbooks_the_nodes_settles_and_the_rest_asks_for_a_new_node(cluster, kubelet, workloads, unique):
    kubelet.configure(values(unique, storageClass={"scaleUp": True}))
    free = {StandIn(workloads, word, 4 * GIB): 4 * GIB for word in "abc"}
    controller = kubelet.start_controller()
    pods, refused = [f"pod{number}" for number in range(13)], set()
    for pod in pods:
        workloads.add_pod(pod, "1Gi")

    def twelve_have_a_node():
        for node in free:
            waiting = [claim for claim in node.waiting() if not cluster.volume(f"pvc-{claim.uid}")]
            served, excess = waiting[: free[node] // GIB], waiting[free[node] // GIB :]
            free[node] -= len(served) * GIB
            if waiting:
                node.offer(free[node], refused=excess)
            for claim in served:
                node.serve(claim)
            refused.update(claim.uid for claim in excess)
        return not any(node.waiting() for node in free) and sum(bool(workloads.runs_on(pod)) for pod in pods) == 12

    until(lambda: all(map(workloads.awaits_provisioner_on, pods)), "the scheduler to overbook a node")
    until(twelve_have_a_node, "the burst to settle")
    assert refused and set(free.values()) == {0}
    (left,) = (pod for pod in pods if not workloads.runs_on(pod))
    workloads.wait_unschedulable(left, "3 node(s) did not have enough free storage")

    # The autoscaler runs the scheduler's filters on such a Node. If a selected Node goes, the claim is sent back.
    workloads.add_node(template := f"{unique}-template", TEMPLATE)
    assert until(lambda: workloads.awaits_provisioner_on(left)) == template
    cluster.delete(NODES, template)
    new = StandIn(workloads, "new", 4 * GIB)
    new.serve(*new.hears_of(1))
    until(lambda: workloads.runs_on(left) == new.node, "the last pod to be scheduled")
    assert controller.metric("local_volume_node_cleanup_claims_sent_back_total", cause="no-node") >= 1


@pytest.mark.oldest_kubernetes
def test_the_agent_and_the_controller_may_write_only_their_own_keys(cluster, release, kubelet, unique):
    def client(workload, *suffix):
        _, env = kubelet.add_pod(release.get(workload, *suffix)["spec"]["template"])
        return Api(Transport("test", Clock(), env["KUBECONFIG"]), Clock())

    cluster.add_node(kubelet.node)
    cluster.add_node(other := f"{unique}-other")
    kubelet.configure(values(unique, kubelet.host.discovery_folder("pool")))
    kubelet.start_agent()
    label = room_label(unique)
    until(lambda: Node.decode(cluster.api.get(NODES, kubelet.node)).labels.get(label) == "0", "the agent's label")
    agent, controller = client(DAEMON_SETS), client(DEPLOYMENTS, "-cleanup")
    controller.patch(NODES, kubelet.node, {"metadata": {"labels": {label: None}}})
    until(lambda: label in Node.decode(cluster.api.get(NODES, kubelet.node)).labels, "the agent to put it back")

    cluster.add_claim("data", unique)
    for api, resource, name, change in (
        (agent, NODES, other, {"metadata": {"labels": {label: "1Pi"}}}),
        (agent, NODES, kubelet.node, {"metadata": {"labels": {"zone": "a"}}}),
        (agent, NODES, kubelet.node, {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}),
        (controller, NODES, other, {"metadata": {"annotations": {"a": "b"}}}),
        (controller, NODES, other, {"spec": {"unschedulable": True}}),
        (controller, CLAIMS, "data", {"spec": {"volumeName": "another-tenants"}}),
        (controller, CLAIMS, "data", {"metadata": {"finalizers": None}}),
    ):
        with pytest.raises(Forbidden, match="nodeRestriction: "):
            api.patch(resource, name, change, unique if resource is CLAIMS else "")
    with pytest.raises(Forbidden, match='"delete"'):
        controller.request("delete", CLAIMS, "data", unique)


@pytest.mark.parametrize("name", ["fast", "a-name-that-is-too-long-for-a-csi-driver"])
def test_the_chart_makes_what_scheduling_needs(name):
    objects = render(values(name, storageClass={"scaleUp": True}))
    storage_class = objects.one("StorageClass")
    assert storage_class["provisioner"] == objects.one("CSIDriver")["metadata"]["name"] == provisioner_of(name)
    assert (storage_class["allowVolumeExpansion"], storage_class.get("allowedTopologies")) == (True, None)
    assert objects.one("CSIStorageCapacity")["storageClassName"] == name
    assert objects.container("Deployment")["args"][1:] == [f"--on-demand-classes={name}"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prepare": {"onDemand": True, "slices": 2}}, "remove slices and sliceSize"),
        ({"blockCleanerCommand": ["/scripts/quick_reset.sh"]}, "may leave data"),
        ({"storageClass": {"provisioner": "mine"}}, "names the provisioner itself"),
    ],
)
def test_the_chart_refuses_what_does_not_go_with_it(settings, message):
    with pytest.raises(Refused, match=message):
        render(values("fast", **settings))
