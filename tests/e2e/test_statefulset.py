"""`kubectl localpv statefulset apply` on real kubelets, with volumes that the agent published."""

import json
import subprocess
from contextlib import closing

from common.kube.resources import CLAIMS, PODS, STATEFUL_SETS
from lab.commands import run
from lab.process import Process
from lab.wait import until
from tests.e2e.installation import PATIENCE
from tests.plugin.interruption import Witness

REPLICAS = ("web-0", "web-1")


def manifest(tenants, *volumes):
    pod = tenants.pod_spec("trap exit TERM; sleep infinity & wait")
    pod["containers"][0]["volumeMounts"] = [{"name": name, "mountPath": f"/{name}"} for name in volumes]
    labels = {"matchLabels": {"app": "web"}}
    apart = {"labelSelector": labels, "topologyKey": "kubernetes.io/hostname"}
    pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    spec = {
        "replicas": len(REPLICAS),
        "podManagementPolicy": "Parallel",
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete", "whenScaled": "Delete"},
        "serviceName": "web",
        "selector": labels,
        "template": {"metadata": {"labels": labels["matchLabels"]}, "spec": pod},
        "volumeClaimTemplates": [{"metadata": {"name": name}, "spec": tenants.claim_spec()} for name in volumes],
    }
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "web"}, "spec": spec}


def test_a_second_volume_is_added_to_a_running_set_although_the_command_is_killed(lab, chart, tenants, tmp_path):
    namespace = tenants.namespace
    first, second = lab.nodes
    for node, name in (first, "a"), (first, "b"), (second, "a"):
        node.add_filesystem(f"{chart.folder}/{name}")
    chart.install()
    chart.available(3)
    tenants.apply(manifest(tenants, "data"))
    chart.kubectl("create", "pdb", "web", "--selector=app=web", "--max-unavailable=1")
    chart.kubectl("wait", "statefulset/web", "--for=jsonpath={.status.readyReplicas}=2", f"--timeout={PATIENCE}s")
    for pod in REPLICAS:
        chart.kubectl("exec", pod, "--", "sh", "-c", f"echo written by {pod} >/data/canary")
    (file := tmp_path / "web.json").write_text(json.dumps(manifest(tenants, "data", "logs")))
    command = ["kubectl-localpv", "statefulset", "apply", "-f", file, "-n", namespace, "--yes"]
    command += [f"--timeout={PATIENCE}s", f"--kubeconfig={lab.plane.kubeconfig}"]

    refusal = subprocess.run(command, capture_output=True, text=True)
    assert refusal.returncode == 1
    assert f"{second.name} lacks a free Filesystem volume" in refusal.stderr
    second.add_filesystem(f"{chart.folder}/b")
    chart.available(2)

    with closing(Witness(lab.api, namespace)) as witness:
        for step in "Deleted the set", "Evicted web-0":
            attempt = Process(command, tmp_path / f"{step}.log")
            until(lambda: step in attempt.log() or not attempt.running, step, PATIENCE, pause=0.005)  # noqa: B023
            assert attempt.running, attempt.log()
            attempt.kill()
        assert "Resuming the change" in run(*command)

    assert (witness.replaced, witness.most_down, witness.claims_deleted) == (list(REPLICAS), 1, [])
    for pod in REPLICAS:
        assert chart.kubectl("exec", pod, "--", "cat", "/data/canary").strip() == f"written by {pod}"
        chart.kubectl("exec", pod, "--", "sh", "-ec", "touch /logs/new; mountpoint /logs; test ! -e /logs/canary")
        volume = lab.api.get(CLAIMS, f"logs-{pod}", namespace)["spec"]["volumeName"]
        (path,) = [entry.path for entry in chart.volumes() if entry.name == volume]
        (node,) = [node for node in lab.nodes if node.name == lab.api.get(PODS, pod, namespace)["spec"]["nodeName"]]
        assert "new" in node.run("ls", path).split()
    spec = lab.api.get(STATEFUL_SETS, "web", namespace)["spec"]
    assert spec["updateStrategy"]["type"] == "RollingUpdate"
    assert spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
