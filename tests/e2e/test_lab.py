"""The nodes are safe to run a disk wiper on."""

from common.kube.resources import PODS
from tests.e2e.installation import PATIENCE


def test_a_privileged_pod_finds_no_disk_but_those_added_to_its_node(lab, tenants):
    here, there = lab.nodes
    own = here.add_device(f"/mnt/{tenants.namespace}/disk")
    foreign = there.add_device(f"/mnt/{tenants.namespace}/disk")
    spec = tenants.pod_spec("find /dev /volume -type b")
    spec["containers"][0]["securityContext"] = {"privileged": True}
    spec |= {
        "nodeName": here.name,
        "restartPolicy": "Never",
        "volumes": [{"name": "data", "hostPath": {"path": "/dev"}}],
    }
    lab.api.create(PODS, {"metadata": {"name": "look"}, "spec": spec}, tenants.namespace)
    namespace = f"--namespace={tenants.namespace}"
    lab.kubectl("wait", namespace, "pod/look", "--for=jsonpath={.status.phase}=Succeeded", f"--timeout={PATIENCE}s")

    seen = {path.rpartition("/")[2] for path in lab.kubectl("logs", namespace, "look").split()}
    assert own.name in seen
    assert foreign.name not in seen
    for name in seen:
        assert here.run("losetup", "--noheadings", "--output=BACK-FILE", f"/dev/{name}").startswith(
            (str(here.folder), "/var/lib/kubelet/")
        )
