"""Pods and Nodes for the real scheduler, with no kubelet."""

from common.contract.names import SELECTED_NODE
from common.kube.resources import CLAIMS, NODES, PODS
from lab.wait import until

TEMPLATE = {"cluster-autoscaler.kubernetes.io/template-node": "true"}  # the labels of a Node that is only simulated


class Workloads:
    """Pods that run only on this test's Nodes, each with claims of the class that is named after the namespace."""

    def __init__(self, cluster):
        self.cluster, self.api, self.name = cluster, cluster.api, cluster.namespace

    def add_node(self, name, labels):
        self.cluster.add_node(name, labels | {"pool": self.name})
        status = {"allocatable": {"pods": "20"}, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.request("patch", NODES, name, subresource="status", body={"status": status})

    def add_pod(self, name, *sizes, **claim_fields):
        volumes = []
        for number, size in enumerate(sizes):
            claim = {"storageClassName": self.name, "accessModes": ["ReadWriteOnce"]} | claim_fields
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
