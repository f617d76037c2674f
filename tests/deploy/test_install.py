"""The chart and the plain manifests on a real control plane."""

import json
import re

import pytest
import yaml

from common.kube.errors import ApiError
from common.kube.resources import NAMESPACES, PODS, Resource
from lab.wait import until
from tests.deploy.chart import CLEANUP, DAEMON_SETS, DEPLOYMENTS, EXAMPLES, ROOT, render, run

pytestmark = pytest.mark.slow

CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")
MONITORS = Resource("monitoring.coreos.com", "v1", "servicemonitors", "ServiceMonitor")
PROMETHEUS_RULES = Resource("monitoring.coreos.com", "v1", "prometheusrules", "PrometheusRule")


def try_apply(plane, *source, text=""):
    """The objects that the server would make. It refuses unknown fields."""
    flags = [f"--kubeconfig={plane.kubeconfig}", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return json.loads(run("kubectl", "apply", *flags, "--output=json", *source, text=text))["items"]


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.oldest_kubernetes
def test_the_server_accepts_each_example(plane, cluster, example):
    more = {"serviceMonitor": {"enabled": True}, "grafanaDashboard": {"enabled": True}}
    objects = render(EXAMPLES[example] | more, namespace=cluster.namespace)
    objects = [each for each in objects if each["kind"] != "ServiceMonitor"]  # This server lacks that CRD.
    assert len(try_apply(plane, "--filename=-", text=yaml.safe_dump_all(objects))) == len(objects)


@pytest.mark.parametrize(("folder", "workloads"), [("agent", {"DaemonSet"}), ("cleanup", {"DaemonSet", "Deployment"})])
@pytest.mark.oldest_kubernetes
def test_the_server_accepts_the_plain_manifests(plane, folder, workloads):
    run("kubectl", "apply", f"--kubeconfig={plane.kubeconfig}", "-f", ROOT / "deploy/manifests/agent/namespace.yaml")
    made = try_apply(plane, "--kustomize", ROOT / "deploy/manifests" / folder)
    assert {item["kind"] for item in made if item["apiVersion"] == "apps/v1"} == workloads
    assert [item["spec"]["names"]["kind"] for item in made if item["kind"] == CRDS.kind] == ["LocalDrive"]
    (kept,) = (item["metadata"]["annotations"] for item in made if item["kind"] == CRDS.kind)
    assert kept["argocd.argoproj.io/sync-options"] == "Delete=false,Prune=false"
    assert kept["kustomize.toolkit.fluxcd.io/prune"] == "disabled"


def test_the_controller_meets_the_restricted_pod_security_standard(plane, cluster, unique):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    plane.api.patch(NAMESPACES, unique, {"metadata": {"labels": labels}})
    objects = render({"cleanup": CLEANUP})

    def admit(kind):
        pod = {"metadata": {"name": "trial"}, "spec": objects.pod(kind)["spec"]}
        try:
            return bool(plane.api.create(PODS, pod, unique, query={"dryRun": "All"}))
        except ApiError as error:
            assert "violates PodSecurity" in str(error)
            return False

    until(lambda: not admit("DaemonSet"), "the standard to be enforced")
    assert admit("Deployment")


def test_only_a_new_folder_restarts_pods(release):
    a, b = {"name": "a", "hostDir": "/mnt/a"}, {"name": "b", "hostDir": "/mnt/b"}
    release.apply({"classes": [a, b], "cleanup": CLEANUP})
    before = release.config()
    changed = {
        "classes": [b | {"name": "renamed", "hostDir": "/mnt/b/"}, a | {"fsType": "xfs"}, a | {"name": "added"}],
        "labelsForPV": {"tier": "gold"},
        "nodeLabels": ["zone"],
        "setPVOwnerRef": True,
        "useNodeNameOnly": True,
        "useJobForCleaning": True,
        "jobTolerations": [{"operator": "Exists"}],
        "removeNodeNotReadyTaint": True,
        "minResyncPeriod": "1h",
        "cleanup": CLEANUP,
    }
    release.apply(changed)
    assert release.config() != before
    assert release.get(DAEMON_SETS)["metadata"]["generation"] == 1
    assert release.get(DEPLOYMENTS, "-cleanup")["metadata"]["generation"] == 1

    release.apply(changed | {"classes": [a, b | {"hostDir": "/mnt/c"}]})
    assert release.get(DAEMON_SETS)["metadata"]["generation"] == 2


def test_the_notes_name_the_plugin_the_crd_and_what_the_controller_does(cluster, release):
    cluster.remove_drives_crd()
    notes = release.apply({})
    assert "kubectl localpv status" in notes and "Cleanup is off" in notes
    notes = release.apply({"cleanup": CLEANUP}, crds=True)
    assert "deletes that Node's claims and PVs of: fast-disks" in notes
    assert "lacks the LocalDrive CRD" in notes and "kubectl apply -k deploy/manifests/crd" in notes


def test_monitoring_objects_appear_with_their_crds(plane, release):
    values = {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}
    notes = release.apply(values)
    assert "no ServiceMonitor was made" in notes and "no PrometheusRule was made" in notes

    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for resource, absent in ((MONITORS, ["PrometheusRule"]), (PROMETHEUS_RULES, [])):
        spec = {
            "group": resource.group,
            "scope": "Namespaced",
            "names": {"plural": resource.plural, "kind": resource.kind},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        plane.api.create(CRDS, {"metadata": {"name": str(resource)}, "spec": spec})
        served = ["api-resources", f"--kubeconfig={plane.kubeconfig}", "--output=name"]
        until(lambda name=str(resource), served=served: name in run("kubectl", *served), f"{resource} to be served")
        assert re.findall(r"no (\w+) was made", release.apply(values)) == absent
        assert release.get(resource)


def test_the_documented_kustomization_renames_every_image(tmp_path):
    [text] = re.findall(r"```yaml\n(resources:.*?)```", (ROOT / "docs/chart.md").read_text(), re.DOTALL)
    (tmp_path / "local-volume-provisioner").symlink_to(ROOT)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(text.replace("manifests/agent", "manifests/cleanup"))
    images = re.findall(r"\S+:v\d\S*", run("kubectl", "kustomize", tmp_path / "mine"))
    assert len(images) == 3 and all(image.startswith("localhost:5000/") for image in images)
