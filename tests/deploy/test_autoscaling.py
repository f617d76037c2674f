"""A class with scaleUp under the real scheduler, whose filters the cluster autoscaler runs on its template Nodes."""

import pytest

from common.kube.resources import NODES, STORAGE_CLASSES, Resource
from lab.wait import until
from tests.deploy.chart import Refused
from tests.deploy.workloads import TEMPLATE

CSI_DRIVERS = Resource("storage.k8s.io", "v1", "csidrivers", "CSIDriver")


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
