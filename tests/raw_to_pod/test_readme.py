"""The README's way from raw drives to a running pod, with the project's own images under a real kubelet and udev."""

import re

import pytest
import yaml

from common.contract.objects import Node
from common.contract.on_demand import Pools
from common.contract.volume import PersistentVolume
from common.kube.resources import CLAIMS, NODES, PODS, VOLUMES
from lab import images
from lab.guest.kubelet import NODE
from lab.wait import until
from tests.e2e.installation import CHART
from tests.raw_to_pod import shipped
from tests.raw_to_pod.shipped import PATIENCE

pytestmark = pytest.mark.thorough


@pytest.fixture
def guest(tmp_path):
    with shipped.guest(tmp_path) as running:
        yield running


def test_from_raw_drives_to_a_pod_and_to_the_next(guest):
    lab, machine = guest
    values = yaml.safe_load(re.search(r"<<EOF\n(.*?)^EOF", (images.CHECKOUT / "README.md").read_text(), re.S | re.M)[1])
    (settings,) = values["classes"]
    settings["deviceSelector"]["models"] = ["QEMU NVMe"]
    settings["prepare"] |= {"stripe": True, "minDrives": 2, "encrypt": True}
    values |= shipped.VALUES
    first_pod = (images.CHECKOUT / "deploy/first-pod.yaml").read_text().replace("busybox", images.BASE)

    def is_all_free():
        node = lab.api.get(NODES, NODE)
        return node and (pools := Pools.of(Node.decode(node).pools, settings["name"])) and pools.free == pools.size > 0

    def run_the_pod():
        """Gives its PV, and what is in its file."""
        lab.kubectl("apply", "--filename=-", stdin=first_pod)
        until(lambda: lab.api.get(PODS, "writer", "default")["status"]["phase"] == "Running", "the pod", PATIENCE, 2)
        name = lab.api.get(CLAIMS, "data", "default")["spec"]["volumeName"]
        read = f"cat /var/lib/kubelet/pods/*/volumes/*/{name}/hello 2>/dev/null || true"
        return PersistentVolume.decode(lab.api.get(VOLUMES, name)), until(lambda: machine.run(read), "it", PATIENCE, 1)

    lab.helm("install", "local-volumes", CHART, "--namespace=local-volumes", "--create-namespace", values=values)
    until(is_all_free, "the pool", PATIENCE, 2)
    used, written = run_the_pod()
    drives = yaml.safe_load(lab.kubectl("localpv", "drives", "--node", NODE, "-oyaml"))["items"]
    assert {drive["serial"] for drive in drives if drive["state"] == "Serving"} == {"raw6", "raw7"}
    assert len(written.splitlines()) == 1
    assert " striped 2 512 " in machine.run(f"dmsetup table $(readlink {used.path} | sed s/-crypt$//)")
    lab.kubectl("delete", "--filename=-", "--wait=false", stdin=first_pod)
    until(lambda: lab.api.get(CLAIMS, "data", "default") is None, "the claim to go", PATIENCE, 2)
    until(is_all_free, "the wipe", PATIENCE, 2)
    assert not list(lab.api.items(VOLUMES))

    again, found = run_the_pod()
    assert again.path != used.path
    assert len(found.splitlines()) == 1
    assert found != written
