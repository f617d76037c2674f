"""Volumes on demand under a real scheduler and kubelet, with the chart's permissions and policies.

The agent and the controller run as plain processes, and the pods have only busybox, since emulation is slow.
"""

import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import yaml

from common.contract.objects import Node
from common.contract.on_demand import Pools
from common.kube.resources import CLAIMS, NODES, PODS, STATEFUL_SETS, VOLUMES
from common.runtime.units import parse_bytes
from lab import images
from lab.guest import kubelet
from lab.guest.agent import GuestAgent
from lab.guest.drives import Nvme
from lab.guest.image import agent_disk, container_runtime, system_image
from lab.guest.kubelet import NODE
from lab.guest.machine import Machine
from lab.guest.medium import Medium
from lab.kubelets import KubeletLab
from lab.process import Program
from lab.wait import until
from tests.e2e.installation import CHART

PATIENCE = 900  # The seconds after which a wait has failed.
MIB = 1 << 20
NAME = "local-volumes"  # of the release, its namespace and its agent
CLASSES = {"ext4": {"onDemand": True, "encrypt": True, "recoveryKey": False}, "xfs": {"onDemand": True}}
COUNT_STARTS = "for volume in /ext4 /xfs; do echo started >>$volume/starts; done; sync; exec sleep 999999"


@pytest.fixture
def guest(tmp_path):
    """A cluster, and its one Node, which has a blank NVMe drive for each class."""
    disks, runtime = (system_image(), agent_disk(tmp_path)), container_runtime()
    with ExitStack() as stack:
        store = stack.enter_context(closing(images.ImageStore(tmp_path / "images")))
        store.add_busybox(runtime / "bin/busybox")
        lab = stack.enter_context(closing(KubeletLab(tmp_path / "lab", ())))
        lab.start()
        machine = stack.enter_context(closing(Machine(tmp_path, *disks, api_port=443, memory="2G")))
        for slot, name in enumerate(CLASSES, 6):
            machine.plug(Nvme(Medium(600 * MIB), slot, name))
        kubelet.join(machine, lab.plane, [store.archive(images.BASE)])
        yield lab, machine, stack
        print(lab.kubectl("get", "nodes,pods,pv,pvc,localdrives,csistoragecapacities,events", "--all-namespaces"))
        print(machine.run("tail -n 30 /run/node/kubelet.log || true"))


def credentials(lab, account, *flags):
    config = json.loads(lab.plane.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": lab.kubectl("create", "token", account, "-n", NAME, *flags).strip()}
    config["contexts"][0]["context"]["namespace"] = NAME
    (file := lab.folder / f"{account}.conf").write_text(json.dumps(config))
    return SimpleNamespace(certificate=lab.plane.authority, kubeconfig=file)


def claim(storage_class, size, **more):
    spec = {"storageClassName": storage_class, "accessModes": ["ReadWriteOnce"], **more}
    return {"spec": spec | {"resources": {"requests": {"storage": size}}}}


def pod(script, **container):
    container |= {"name": "main", "image": images.BASE, "command": ["sh", "-ec", script]}
    return {"containers": [container], "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": False}


def test_pods_get_their_sizes_grow_online_and_outlast_a_reboot(guest):
    lab, machine, stack = guest
    api = lab.api

    def wait(check, what):
        return until(check, what, PATIENCE, 1)

    def pools(name):
        return Pools.of(Node.decode(api.get(NODES, NODE)).pools, name) or Pools()

    def mount_of(name):
        volume = api.get(CLAIMS, f"{name}-db-0", "default")["spec"].get("volumeName")
        return f"/var/lib/kubelet/pods/*/volumes/*/{volume}"

    def has_started(times):
        counts = (machine.run(f"cat {mount_of(name)}/starts 2>/dev/null || true") for name in CLASSES)
        return all(count == "started\n" * times for count in counts)

    def filesystem_size(name):
        blocks, size = machine.run(f"stat -f -c '%b %S' {mount_of(name)}").split()
        return int(blocks) * int(size)

    def add_scratch_pod(name, size):
        """It fails if its raw device is not all zero, and otherwise leaves data on all of it."""
        script = f"cmp -n {size} /dev/scratch /dev/zero; yes secret | head -c {size} >/dev/scratch; sync /dev/scratch"
        spec = pod(script, volumeDevices=[{"name": "scratch", "devicePath": "/dev/scratch"}])
        template = claim("xfs", str(size), volumeMode="Block")
        spec |= {"restartPolicy": "Never"}
        spec["volumes"] = [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]
        api.create(PODS, {"metadata": {"name": name}, "spec": spec}, "default")

    def phase(name):
        return api.get(PODS, name, "default")["status"]["phase"]

    classes = [
        {"name": name, "hostDir": f"/mnt/{name}", "fsType": name, "storageClass": True, "prepare": prepare}
        | {"deviceSelector": {"paths": [f"/dev/disk/by-id/nvme-*_{name}"], "settleTime": "0s"}}
        for name, prepare in CLASSES.items()
    ]
    nowhere = {"nodeSelector": {"no": "node"}}
    values = {"classes": classes, "fullnameOverride": NAME, "cleanup": nowhere, **nowhere}
    lab.helm("install", NAME, CHART, f"--namespace={NAME}", "--create-namespace", values=values)
    config = yaml.safe_load(lab.kubectl("get", "configmap", f"{NAME}-config", "-n", NAME, "-oyaml"))["data"]
    wait(lambda: api.get(NODES, NODE), "the Node")
    token = credentials(lab, NAME, "--bound-object-kind=Node", f"--bound-object-name={NODE}")
    agent = GuestAgent(machine, token, NODE, f"--leader-elect-resource-name={NAME}-agent")
    flags = [f"--kubeconfig={credentials(lab, f'{NAME}-cleanup').kubeconfig}", "--on-demand-classes=ext4,xfs"]
    flags += [f"--leader-elect-resource-name={NAME}-cleanup", f"--agent-timeout={PATIENCE}s"]
    stack.callback(Program(["local-volume-node-cleanup", *flags], lab.folder / "controller.log").kill)
    machine.run("mkdir " + " ".join(each["hostDir"] for each in classes))
    agent.start(yaml.safe_load(config["storageClassMap"]))

    # An XFS filesystem needs 300Mi, so its claim gets that.
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in CLASSES]
    template = {"metadata": {"labels": {"app": "db"}}, "spec": pod(COUNT_STARTS, volumeMounts=mounts)}
    spec = {"selector": {"matchLabels": {"app": "db"}}, "template": template}
    spec["volumeClaimTemplates"] = [{"metadata": {"name": name}, **claim(name, "33Mi")} for name in CLASSES]
    api.create(STATEFUL_SETS, {"metadata": {"name": "db"}, "spec": spec}, "default")
    wait(lambda: api.get(CLAIMS, "xfs-db-0", "default") and has_started(1), "the database to start")
    assert sorted(parse_bytes(pv["spec"]["capacity"]["storage"]) for pv in api.items(VOLUMES)) == [33 * MIB, 300 * MIB]

    sizes = {"ext4": 100 * MIB, "xfs": 570 * MIB}
    before = {name: filesystem_size(name) for name in CLASSES}
    for name, size in sizes.items():
        api.patch(CLAIMS, f"{name}-db-0", {"spec": {"resources": {"requests": {"storage": str(size)}}}}, "default")
    wait(lambda: pools("xfs").free == 20 * MIB, "the volumes to grow")

    # The pool now has room for only one of these pods at a time, so the second gets the first one's extents.
    scratch = {"small": 12 * MIB, "large": 19 * MIB}
    for name, size in scratch.items():
        add_scratch_pod(name, size)
    while scratch:
        name = wait(lambda: next((each for each in scratch if phase(each) in ("Succeeded", "Failed")), None), "a pod")
        assert phase(name) == "Succeeded"
        del scratch[name]
        api.request("delete", PODS, name, "default")
    for name, size in sizes.items():
        status = lambda name=name: api.get(CLAIMS, f"{name}-db-0", "default")["status"]  # noqa: E731
        wait(lambda status=status, size=size: parse_bytes(status()["capacity"]["storage"]) == size, f"{name} to grow")
        assert filesystem_size(name) > before[name] + 60 * MIB
    assert has_started(1)
    grown = {name: filesystem_size(name) for name in CLASSES}

    machine.power_off()
    kubelet.boot(machine)
    agent.start(yaml.safe_load(config["storageClassMap"]))
    wait(lambda: has_started(2), "the database to start again on its data")
    assert {name: filesystem_size(name) for name in CLASSES} == grown
    wait(lambda: pools("xfs").free == 20 * MIB and len(list(api.items(VOLUMES))) == 2, "the scratch space to be free")
