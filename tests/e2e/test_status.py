"""An installation by `helm template`, as a GitOps controller makes it, and what `status` and the alerts say of it."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from common.kube.resources import CLAIMS, PODS
from lab import images
from lab.cluster import rule
from lab.wait import until
from tests.deploy.chart import CHART
from tests.deploy.scraper import Prometheus
from tests.e2e.installation import PATIENCE

# It leaves 2% of the space free, and then waits.
FILL = """
read blocks free size <<EOF
$(stat -f -c '%b %a %S' /volume)
EOF
head -c $(( (free - blocks / 60) * size )) /dev/zero >/volume/table; sync -f /volume; exec sleep 900
"""


@pytest.fixture
def manifests(lab, chart):
    for node in lab.nodes:
        node.run("mkdir", "-p", chart.folder)
    cleaner = ["/opt/our-cleaner", "a-drives-password"]
    classes = [{"name": chart.name, "hostDir": chart.folder, "storageClass": True, "fsType": "ext4"}]
    classes[0]["blockCleanerCommand"] = cleaner
    values = {"image": images.AGENT, "fullnameOverride": chart.name, "classes": classes}
    values |= {"readinessProbe": {"periodSeconds": 1}, "nodeSelector": {"kubernetes.io/hostname": lab.nodes[0].name}}
    values["cleanup"] = {"image": images.CLEANUP, "enabled": True, "storageClassNames": [chart.name]}
    flags = [chart.name, CHART, f"--namespace={chart.name}", "--kube-version=1.30.0"]
    yield lab.helm("template", *flags, "--include-crds", values=values)
    lab.kubectl("delete", "--ignore-not-found", "--filename=-", stdin=lab.helm("template", *flags, values=values))


def test_a_rendered_install_stays_as_rendered_and_tells_of_a_full_volume(
    lab, cluster, chart, tenants, manifests, tmp_path
):
    def localpv(*arguments):
        command = ["kubectl-localpv", *arguments, f"--namespace={chart.name}"]
        return subprocess.run(command, env=os.environ | lab.env, capture_output=True, text=True)

    def problems():
        """The cluster may still have volumes of other tests."""
        found = json.loads(localpv("status", "-ojson").stdout)["problems"]
        return {each["cause"]: each for each in found if chart.name in json.dumps(each)}

    apply = ["--server-side", "--field-manager=gitops", "--filename=-"]
    lab.kubectl("apply", *apply, stdin=manifests)
    lab.nodes[0].add_device(f"{chart.folder}/ssd0")
    chart.kubectl("rollout", "status", "daemonsets,deployments", f"--timeout={PATIENCE}s")
    (volume,) = chart.available()
    until(lambda: not problems(), "nothing to be wrong", PATIENCE, 1)
    status = json.loads(localpv("status", "-ojson").stdout)
    assert all(status[each]["liveByVersion"].keys() - {"unknown"} for each in ("agents", "controllers"))

    lab.api.create(CLAIMS, {"metadata": {"name": "data"}, "spec": tenants.claim_spec()}, chart.name)
    spec = tenants.pod_spec(FILL) | {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    lab.api.create(PODS, {"metadata": {"name": "db"}, "spec": spec}, chart.name)
    token = cluster.account("prometheus", [rule("", "nodes/metrics", "get")])
    with ExitStack() as stack:
        stack.callback((prometheus := Prometheus(tmp_path, lab.plane.kubeconfig, chart.name, token)).kill)
        assert "98% full" in until(lambda: problems().get("NearlyFull"), "the volume to fill", PATIENCE, 1)["message"]
        assert localpv("status").returncode == 1
        assert {"98%", "NearlyFull"} <= set(localpv("list").stdout.split())
        assert "98% full" in localpv("explain", "pod/db").stdout
        (alert,) = until(lambda: prometheus.query('ALERTS{alertname="LocalVolumeNearlyFull"}'), "the alert", PATIENCE)
        assert (alert["pv"], alert["claim_namespace"], alert["claim"]) == (volume.name, chart.name, "data")
        panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
        queries = [panel["targets"][0]["expr"] for panel in panels if panel["title"].startswith("Fullest")]
        answers = [prometheus.query(query.replace("$class", ".*").replace("$node", ".*")) for query in queries]
        assert answers == [[{"node": lab.nodes[0].name, "pv": volume.name}]] * 2

    assert lab.kubectl("diff", *apply, stdin=manifests) == ""
    report = localpv("report", "-f", "-").stdout
    assert "a-drives-password" not in report and "blockCleanerCommand" in report
    assert [bool(pod["log"]) for pod in json.loads(report)["pods"] if chart.name in pod["name"]] == [True] * 3

    lab.kubectl("delete", "validatingadmissionpolicybinding", f"{chart.name}-persistentvolumes")
    lab.kubectl("delete", "clusterrolebinding", f"--selector=app.kubernetes.io/instance={chart.name}")
    until(lambda: {"NodeRestrictionOff", "PermissionMissing"} <= problems().keys(), "both findings", PATIENCE, 1)
    lab.kubectl("apply", *apply, stdin=manifests)
    chart.kubectl("delete", "daemonset", chart.name, "--cascade=foreground")
    until(lambda: "reports from there are old" in localpv("list").stderr, "the agent to be missed", PATIENCE, 1)
    assert "NearlyFull" in localpv("list").stdout, "the kubelet still measures the volume"
    assert "NoAgent" in localpv("status").stdout
    chart.kubectl("delete", "pod/db", "pvc/data")
    lab.kubectl("delete", "pv", volume.name)
