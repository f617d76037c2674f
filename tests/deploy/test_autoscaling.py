"""A class with scaleUp under the real scheduler, whose filters the cluster autoscaler runs on its template Nodes."""

import pytest

from common.kube.resources import CLAIMS, NODES, PODS, STORAGE_CLASSES, Resource
from lab.binaries import find
from lab.process import Process
from lab.wait import until
from tests.deploy.chart import Refused

CSI_DRIVERS = Resource("storage.k8s.io", "v1", "csidrivers", "CSIDriver")
TEMPLATE = {"cluster-autoscaler.kubernetes.io/template-node": "true"}
SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Workloads:
    """Pods that run only on this test's Nodes, each with claims of the class that is named after the namespace."""

    def __init__(self, cluster):
        self.cluster, self.api, self.name = cluster, cluster.api, cluster.namespace

    def add_node(self, name, labels):
        self.cluster.add_node(name, labels | {"pool": self.name})
        status = {"allocatable": {"pods": "20"}, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.request("patch", NODES, name, subresource="status", body={"status": status})

    def add_pod(self, name, *sizes):
        volumes = []
        for number, size in enumerate(sizes):
            claim = {"storageClassName": self.name, "accessModes": ["ReadWriteOnce"]}
            claim["resources"] = {"requests": {"storage": size}}
            self.api.create(CLAIMS, {"metadata": {"name": f"{name}-{number}"}, "spec": claim}, self.name)
            volumes.append({"name": f"v{number}", "persistentVolumeClaim": {"claimName": f"{name}-{number}"}})
        spec = {"containers": [{"name": "a", "image": "a"}], "volumes": volumes, "nodeSelector": {"pool": self.name}}
        self.api.create(PODS, {"metadata": {"name": name}, "spec": spec}, self.name)

    def remove_pod(self, name):
        self.api.request("delete", PODS, name, self.name, query={"gracePeriodSeconds": "0"})
        self.cluster.release(f"{name}-0")

    def runs_on(self, name):
        return self.api.get(PODS, name, self.name)["spec"].get("nodeName")

    def awaits_provisioner_on(self, name):
        return self.api.get(CLAIMS, f"{name}-0", self.name)["metadata"].get("annotations", {}).get(SELECTED_NODE)

    def wait_unschedulable(self, name, *causes):
        def refused():
            conditions = self.api.get(PODS, name, self.name)["status"].get("conditions", ())
            return any(all(cause in condition.get("message", "") for cause in causes) for condition in conditions)

        until(refused, f"the scheduler to say {causes} of {name}")
        assert not self.awaits_provisioner_on(name)


@pytest.fixture
def workloads(plane, cluster, tmp_path):
    flags = [f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    scheduler = Process([find("kube-scheduler"), *flags], tmp_path / "scheduler.log")
    yield Workloads(cluster)
    scheduler.kill()


def test_a_real_node_needs_a_free_pv_and_a_template_node_does_not(cluster, release, kubelet, disks, workloads, unique):
    no_volume = "didn't find available persistent volumes"
    folder = kubelet.host.discovery_folder("fast")
    mount = disks.mount(disks.filesystem(), folder / "disk")
    workloads.add_node(kubelet.node, {})
    workloads.add_node(f"{unique}-diskless", {})

    def values(settings):
        return {"classes": [{"name": unique, "hostDir": str(folder), "storageClass": settings}]}

    # The class is made anew under a running agent and a bound claim, as docs/autoscaling.md says.
    kubelet.configure(values(True))
    kubelet.start_agent()
    kubelet.volume_at(mount)
    workloads.add_pod("first", "1Mi")
    until(lambda: workloads.runs_on("first") == kubelet.node)
    [used] = cluster.volumes(kubelet.node)
    scaling = values({"scaleUp": True, "scaleUpMaxSize": "1Gi"})
    with pytest.raises(Refused, match=f"kubectl delete storageclass {unique}"):
        release.apply(scaling)
    cluster.delete(STORAGE_CLASSES, unique)
    release.apply(scaling)
    assert cluster.volume(used.name).claim_uid == used.claim_uid

    workloads.add_pod("second", "1Mi")
    workloads.wait_unschedulable("second", f"2 node(s) {no_volume}")
    (mount / "data").touch()
    workloads.remove_pod("first")
    until(lambda: workloads.runs_on("second") == kubelet.node, "the waiting pod to get the wiped volume")
    assert not (mount / "data").exists()

    workloads.add_pod("third", "1Mi")
    workloads.add_pod("too-large", "2Gi")
    workloads.wait_unschedulable("third", f"2 node(s) {no_volume}")
    workloads.add_node(template := f"{unique}-template", TEMPLATE)
    assert until(lambda: workloads.awaits_provisioner_on("third")) == template
    workloads.wait_unschedulable("too-large", "1 node(s) did not have enough free storage")

    # Without the CSIDriver, as in the middle of an install, the scheduler checks no capacity.
    cluster.delete(CSI_DRIVERS, cluster.api.get(STORAGE_CLASSES, unique)["provisioner"])
    workloads.add_pod("unchecked", "2Gi")
    assert until(lambda: workloads.awaits_provisioner_on("unchecked")) == template
    cluster.delete(NODES, template)
    workloads.add_pod("early", "1Mi")
    workloads.wait_unschedulable("early", f"2 node(s) {no_volume}")
