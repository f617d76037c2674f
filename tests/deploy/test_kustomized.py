"""The plain manifests' policies go on working, and restricting, when a kustomization changes the install."""

import json
import re

import pytest
import yaml

from common.contract import names
from common.kube.api import Api
from common.kube.resources import JOBS, VOLUMES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.admission import wait_for_policies
from lab.cluster import rule
from tests.deploy.agents import DRY_RUN, RACK, Agent
from tests.deploy.chart import ROOT, Objects, Release, run
from tests.deploy.manifests import affinity, merged, term


def kustomize(folder, changes):
    (folder / "checkout").symlink_to(ROOT)
    (folder / "mine").mkdir()
    kustomization = changes | {"resources": ["../checkout/deploy/manifests/cleanup"]}
    (folder / "mine/kustomization.yaml").write_text(json.dumps(kustomization))
    return Objects(yaml.safe_load_all(run("kubectl", "kustomize", folder / "mine")))


def documented(start):
    [text] = re.findall(rf"```yaml\n({start}:.*?)```", (ROOT / "docs/chart.md").read_text(), re.DOTALL)
    return yaml.safe_load(text)


@pytest.fixture
def kustomized(plane, cluster, unique, tmp_path):
    """In another namespace, with other names, images and classes, and with the permissions for Jobs and taints."""
    classes = {"own": {"hostDir": "/mnt/own"}, "shared": {"hostDir": "/srv/shared", "selector": [RACK]}}
    patch = [{"op": "replace", "path": "/data/storageClassMap", "value": json.dumps(classes)}]
    changes = {"namespace": unique, "namePrefix": f"{unique}-", "nameSuffix": "-b"}
    changes["patches"] = [{"target": {"kind": "ConfigMap"}, "patch": json.dumps(patch)}]
    objects = kustomize(tmp_path, documented("resources") | changes)
    lasting = ("Namespace", "CustomResourceDefinition")
    text = yaml.safe_dump_all(item for item in objects if item["kind"] not in lasting)
    release = Release(plane, unique)
    release.fullname = objects.one("DaemonSet")["metadata"]["name"]
    cluster.install_drives_crd()
    cluster.grant(release.fullname, [rule("", "nodes", "patch")], [rule("batch", "jobs", "create delete")])
    run("kubectl", "apply", f"--kubeconfig={plane.kubeconfig}", "--filename=-", text=text)
    yield release
    run("kubectl", "delete", f"--kubeconfig={plane.kubeconfig}", "--wait=false", "--filename=-", text=text)
    cluster.remove_drives_crd()


def test_a_kustomized_agent_is_confined_and_other_accounts_are_not(plane, cluster, kustomized, unique, tmp_path):
    thief, victim = (Agent(kustomized, unique + suffix, tmp_path / suffix) for suffix in ("-1", "-2"))
    wait_for_policies(plane.api)
    assert thief.env["JOB_SERVICE_ACCOUNT"] == kustomized.fullname
    thief.assert_confined(victim)

    def volume(path, *terms):
        spec = {"storageClassName": "shared", "local": {"path": path}, "nodeAffinity": affinity(*terms)}
        return "create", VOLUMES, "", merged(thief.new_volume(), {"spec": spec})

    assert thief.write(*volume("/srv/shared/a", term(names.HOSTNAME, thief.hostname), RACK))
    assert thief.write(*volume("/run/disks/a", term(names.HOSTNAME, thief.node)))
    for path in ("/", "/var", "/etc/kubernetes", "//etc/kubernetes", "/./etc", "/var/lib", "/var/lib/kubelet/pods"):
        assert "system directory" in thief.refused(*volume(path, term(names.HOSTNAME, victim.hostname)))
        assert "system directory" in thief.refused(*volume(path, term(names.HOSTNAME, thief.node), RACK))

    def job(source):
        volumes = {"spec": {"template": {"spec": {"volumes": [{"name": "a"} | source]}}}}
        return "create", JOBS, "", merged(thief.new_job(), volumes)

    assert thief.write(*job({"hostPath": {"path": "/srv/shared"}}))
    assert "only host paths" in thief.refused(*job({"secret": {"secretName": "a"}}))

    for suffix, grant in (("admin", rule("*", "*", "*")), ("other", rule("", "persistentvolumes", "delete"))):
        token = cluster.account(f"local-volumes-{suffix}", [grant])
        kubeconfig = plane.write_kubeconfig(tmp_path / suffix, {"token": token})
        api = Api(Transport("test", Clock(), str(kubeconfig)), Clock())
        wait_for_policies(plane.api)  # and so for the account's role
        assert api.request("delete", VOLUMES, victim.pv, query=DRY_RUN)


def test_a_prefix_alone_keeps_each_binding_with_its_policy(tmp_path):
    objects = kustomize(tmp_path, {"namePrefix": "a-"})
    policies = {item["metadata"]["name"] for item in objects.of("ValidatingAdmissionPolicy")}
    assert "a-local-volumes-secrets" in policies
    assert {item["spec"]["policyName"] for item in objects.of("ValidatingAdmissionPolicyBinding")} == policies
    assert {"name": "JOB_SERVICE_ACCOUNT", "value": "a-local-volumes"} in objects.container()["env"]


def test_the_documented_patch_leaves_the_policies_out(tmp_path):
    objects = kustomize(tmp_path, documented("patches"))
    assert objects.of("DaemonSet") and not any("admissionregistration" in item["apiVersion"] for item in objects)
