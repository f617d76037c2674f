"""docs/upgrading.md, from each earlier release, under a database that keeps committing rows."""

import json
import os
import subprocess

import pytest

from common.contract.drive import DRIVES
from common.kube.resources import PODS
from lab import images
from lab.wait import until
from tests.e2e.database import Database
from tests.e2e.installation import CHART, PATIENCE
from tests.upgrade.old_release import COMMITS, OldRelease


@pytest.mark.parametrize("version", COMMITS)
def test_a_database_runs_on_through_an_upgrade_and_its_volume_is_wiped_later(
    lab, store, chart, tenants, version, tmp_path
):
    release, node, namespace = OldRelease(version, tmp_path), lab.nodes[0], f"--namespace={chart.name}"
    agent, cleanup = (release.image(store, name) for name in (images.AGENT, images.CLEANUP))
    for each in lab.nodes:
        each.load_image(store.archive(agent))
        each.load_image(store.archive(cleanup))
    lab.kubectl("delete", "crd", str(DRIVES), "--ignore-not-found")
    node.add_filesystem(f"{chart.folder}/used")
    controller = {"image": cleanup, "enabled": True, "storageClassNames": [chart.name]}
    chart.install(source=release.chart(), image=agent, cleanup=controller)
    assert f'"version": "{version}"' in chart.kubectl("logs", chart.agent_on(node))
    (used,) = chart.available()
    database = Database(chart, tenants)
    database.check(node, used)
    node.add_device(f"{chart.folder}/spare")
    (spare,) = chart.available()

    def containers():
        return lab.api.get(PODS, "db-0", chart.name)["status"]["containerStatuses"]

    before = containers()
    lab.kubectl("apply", "-k", images.CHECKOUT / "deploy/manifests/crd")
    new_images = {"image": images.AGENT, "cleanup": {"image": images.CLEANUP}}
    lab.helm("upgrade", chart.name, CHART, namespace, "--reset-then-reuse-values", values=new_images)
    chart.await_rollout()

    state = f"/var/lib/local-volume-provisioner/{chart.name}/{chart.name}"
    assert "ledger.format-" in node.run("ls", state)
    database.check(node, used)
    assert containers() == before
    assert {(pv.uid, pv.state) for pv in chart.volumes()} == {(used.uid, "bound"), (spare.uid, "available")}
    status = subprocess.run(["kubectl-localpv", "status", "-ojson"], env=os.environ | lab.env, capture_output=True)
    problems = json.loads(status.stdout)["problems"]  # The cluster may still have volumes of other tests.
    assert not [each for each in problems if each["cause"] == "AgentNotReady" or chart.name in json.dumps(each)]

    chart.kubectl("delete", "statefulset/db", f"pvc/{database.claim}")
    chart.successor(used)
    for name in ("first", "second"):
        tenants.arrive(name)
    until(lambda: tenants.finished("first") and tenants.finished("second"), "both pods to finish", PATIENCE, pause=0.2)
    assert (tenants.leave("first"), tenants.leave("second")) == (0, 0)
