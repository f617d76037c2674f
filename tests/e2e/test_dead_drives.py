"""A drive goes from under a running replica, and the plugin or the controller gives the replica a sound one."""

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.commands import CommandFailed
from lab.wait import until
from tests.e2e.installation import PATIENCE
from tests.e2e.replica import Replica


@pytest.mark.parametrize("by", ["the plugin", "the controller"])
def test_the_replica_of_a_missing_drive_comes_back_on_a_spare(lab, chart, tenants, by):
    other, node = lab.nodes
    drive = node.add_filesystem(f"{chart.folder}/disk")
    cleanup = {"storageClassNames": [chart.name], "replaceDeadAfter": "3s", "replicas": 1}
    chart.install(cleanup=cleanup | {"enabled": by == "the controller"})
    (dead,) = chart.available()
    replica = Replica(chart, tenants)
    other.add_filesystem(f"{chart.folder}/disk")
    (spare,) = chart.available()
    replace = ("localpv", "replace", f"pvc/{replica.claim}", f"--namespace={chart.name}", "--yes")
    with pytest.raises(CommandFailed, match="--force"):
        lab.kubectl(*replace)

    node.run("umount", "--lazy", dead.path)
    until(
        lambda: names.RECOVERABLE in lab.api.get(VOLUMES, dead.name)["metadata"]["annotations"], "the report", PATIENCE
    )
    with pytest.raises(CommandFailed, match="still attached"):
        lab.kubectl(*replace)

    node.kill_drive(drive)
    if by == "the plugin":
        until(lambda: not any(names.RECOVERABLE in pv.annotations for pv in chart.volumes()), "its death", PATIENCE)
        lab.kubectl(*replace)

    assert replica.runs_on(other, spare) == ""
    until(lambda: [volume.name for volume in chart.volumes()] == [spare.name], "the dead PV to go", PATIENCE, pause=0.2)
    chart.kubectl("delete", "statefulset/db")
