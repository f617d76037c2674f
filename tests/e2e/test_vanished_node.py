"""A node goes for good, and the cleanup controller lets its replica start afresh."""

from lab.wait import until
from tests.e2e.installation import PATIENCE
from tests.e2e.replica import Replica


def test_the_replica_of_a_removed_node_runs_on_the_other(lab, chart, tenants):
    survivor, doomed = lab.nodes
    doomed.add_filesystem(f"{chart.folder}/disk")
    chart.install(cleanup={"enabled": True, "storageClassNames": [chart.name], "pvcDeletionDelay": "3s"})
    replica = Replica(chart, tenants)
    lost = replica.volume()
    survivor.add_filesystem(f"{chart.folder}/disk")
    (spare,) = chart.available()

    lab.remove_node(doomed)

    # Most of this is Kubernetes's own wait before it deletes the pods of a Node that is gone.
    assert replica.runs_on(survivor, spare, PATIENCE + 60) == ""
    until(lambda: lost not in [volume.name for volume in chart.volumes()], "the lost PV to go", PATIENCE, pause=0.2)
    controller = next(
        pod["metadata"]["name"] for pod in chart.pods("cleanup") if pod["spec"]["nodeName"] == survivor.name
    )
    user, root_mount = chart.kubectl("exec", controller, "--", "sh", "-c", "id -u; findmnt -no OPTIONS /").split()
    assert user == "65532"
    assert root_mount.startswith("ro,")
