"""A node goes for good, and the cleanup controller lets its replica start afresh."""

from common.kube.resources import CLAIMS, PODS
from lab.wait import until
from tests.e2e.installation import PATIENCE


def test_the_replica_of_a_removed_node_runs_on_the_other(lab, chart, tenants):
    survivor, doomed = lab.nodes
    doomed.add_filesystem(f"{chart.folder}/disk")
    chart.install(cleanup={"enabled": True, "storageClassNames": [chart.name], "pvcDeletionDelay": "3s"})
    labels = {"app": "db"}
    tenants.apply(
        {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": "db"},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": tenants.pod_spec("exec sleep infinity")},
                "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": tenants.claim_spec()}],
            },
        }
    )

    def runs_on(node):
        pod = lab.api.get(PODS, "db-0", chart.name)
        return pod and pod["spec"].get("nodeName") == node.name and pod["status"]["phase"] == "Running"

    until(lambda: runs_on(doomed), "the replica to start", PATIENCE, pause=0.2)
    lost = lab.api.get(CLAIMS, "data-db-0", chart.name)["spec"]["volumeName"]
    survivor.add_filesystem(f"{chart.folder}/disk")
    (spare,) = chart.available()

    lab.remove_node(doomed)

    # Most of this is Kubernetes's own wait before it deletes the pods of a Node that is gone.
    until(lambda: runs_on(survivor), "the replica to move", PATIENCE + 60, pause=0.5)
    assert lab.api.get(CLAIMS, "data-db-0", chart.name)["spec"]["volumeName"] == spare.name
    until(lambda: lost not in [volume.name for volume in chart.volumes()], "the lost PV to go", PATIENCE, pause=0.2)
    controller = next(
        pod["metadata"]["name"] for pod in chart.pods("cleanup") if pod["spec"]["nodeName"] == survivor.name
    )
    user, root_mount = chart.kubectl("exec", controller, "--", "sh", "-c", "id -u; findmnt -no OPTIONS /").split()
    assert user == "65532"
    assert root_mount.startswith("ro,")
