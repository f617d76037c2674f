"""The README's way from raw drives to a running pod, with the agent's own image under a real kubelet and udev."""

import re
from contextlib import ExitStack, closing

import pytest
import yaml

from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.resources import CLAIMS, PODS, VOLUMES
from lab import images
from lab.guest.drives import Nvme
from lab.guest.image import agent_disk, container_runtime, system_image
from lab.guest.kubelet import NODE, join
from lab.guest.machine import Machine
from lab.guest.medium import Medium
from lab.kubelets import KubeletLab
from lab.wait import until
from tests.e2e.installation import CHART

PATIENCE = 900  # The seconds after which a wait has failed.
GIB = 1 << 30


@pytest.fixture
def guest(tmp_path):
    """A cluster, and its one Node, which has two blank NVMe drives."""
    disks = system_image(), agent_disk(tmp_path)
    container_runtime()  # The cluster cuts this process off from the network.
    with ExitStack() as stack:
        store = stack.enter_context(closing(images.ImageStore(tmp_path / "images")))
        store.add_base()
        store.build("Dockerfile.agent", images.AGENT)
        lab = stack.enter_context(closing(KubeletLab(tmp_path / "lab", ())))
        lab.start()
        machine = stack.enter_context(closing(Machine(tmp_path, *disks, api_port=443, memory="4G")))
        for slot in 6, 7:
            machine.plug(Nvme(Medium(3 * GIB), slot, f"raw{slot}"))
        join(machine, lab.plane, [store.archive(images.BASE), store.archive(images.AGENT)])
        yield lab, machine
        print(lab.kubectl("get", "nodes,pods,pv,localdrives,events", "--all-namespaces"))
        print(machine.run("tail -n 30 /run/node/kubelet.log /var/log/pods/*/*/*.log || true"))


def test_from_raw_drives_to_a_pod_and_to_the_next(guest):
    lab, machine = guest
    values = yaml.safe_load(re.search(r"<<EOF\n(.*?)^EOF", (images.CHECKOUT / "README.md").read_text(), re.S | re.M)[1])
    (settings,) = values["classes"]
    settings["deviceSelector"]["models"] = ["QEMU NVMe"]
    settings["prepare"]["encrypt"] = True
    values |= {"image": images.AGENT, "startupProbe": {"failureThreshold": PATIENCE // 2}}
    first_pod = (images.CHECKOUT / "deploy/first-pod.yaml").read_text().replace("busybox", images.BASE)

    def offered():
        volumes = [pv for pv in map(PersistentVolume.decode, lab.api.items(VOLUMES)) if not pv.claim]
        return len(volumes) == settings["prepare"]["slices"] and volumes

    def run_the_pod():
        """Gives its PV, and what is in its file."""
        lab.kubectl("apply", "--filename=-", stdin=first_pod)
        until(lambda: lab.api.get(PODS, "writer", "default")["status"]["phase"] == "Running", "the pod", PATIENCE, 2)
        name = lab.api.get(CLAIMS, "data", "default")["spec"]["volumeName"]
        read = f"cat /var/lib/kubelet/pods/*/volumes/*/{name}/hello 2>/dev/null || true"
        return PersistentVolume.decode(lab.api.get(VOLUMES, name)), until(lambda: machine.run(read), "it", PATIENCE, 1)

    lab.helm("install", "local-volumes", CHART, "--namespace=local-volumes", "--create-namespace", values=values)
    until(offered, "the slices' PVs", PATIENCE, 2)
    drives = yaml.safe_load(lab.kubectl("localpv", "drives", "--node", NODE, "-oyaml"))["items"]
    assert {drive["serial"] for drive in drives if drive["state"] == "Serving"} == {"raw6", "raw7"}

    used, written = run_the_pod()
    assert len(written.splitlines()) == 1
    assert " striped 2 512 " in machine.run(f"dmsetup table $(readlink {used.path} | sed s/-crypt$//)")
    lab.kubectl("delete", "--filename=-", "--wait=false", stdin=first_pod)
    until(lambda: lab.api.get(CLAIMS, "data", "default") is None, "the claim to go", PATIENCE, 2)
    (fresh,) = [pv for pv in until(offered, "the wipe", PATIENCE, 2) if pv.name == used.name]
    assert fresh.annotations[names.WIPED].startswith("key-destroyed")

    first_pod = first_pod.replace("  accessModes:", f"  volumeName: {used.name}\n  accessModes:")
    again, found = run_the_pod()
    assert again.uid == fresh.uid
    assert len(found.splitlines()) == 1
    assert found != written
