"""A guest whose kubelet runs the project's own images."""

from contextlib import ExitStack, closing, contextmanager

from lab import images
from lab.guest.drives import Nvme
from lab.guest.image import agent_disk, container_runtime, system_image
from lab.guest.kubelet import join
from lab.guest.machine import Machine
from lab.guest.medium import Medium
from lab.kubelets import KubeletLab

PATIENCE = 900  # The seconds after which a wait has failed.
GIB = 1 << 30
VALUES = {
    "image": images.AGENT,
    "startupProbe": {"failureThreshold": PATIENCE // 2},
    "cleanup": {"image": images.CLEANUP, "replicas": 1, "extraArgs": [f"--agent-timeout={PATIENCE}s"]},
}


@contextmanager
def guest(tmp_path):
    """A cluster, and its one Node, which has two blank NVMe drives."""
    disks = system_image(), agent_disk(tmp_path)
    container_runtime()  # The cluster cuts this process off from the network.
    with ExitStack() as stack:
        store = stack.enter_context(closing(images.ImageStore(tmp_path / "images")))
        store.add_base()
        store.build("Dockerfile.agent", images.AGENT)
        store.build("Dockerfile.cleanup", images.CLEANUP)
        lab = stack.enter_context(closing(KubeletLab(tmp_path / "lab", ())))
        lab.start()
        machine = stack.enter_context(closing(Machine(tmp_path, *disks, api_port=443, memory="4G")))
        for slot in 6, 7:
            machine.plug(Nvme(Medium(3 * GIB), slot, f"raw{slot}"))
        join(machine, lab.plane, [store.archive(name) for name in (images.BASE, images.AGENT, images.CLEANUP)])
        try:
            yield lab, machine
        finally:
            print(lab.kubectl("get", "nodes,pods,pv,localdrives,events", "--all-namespaces"))
            print(machine.run("tail -n 30 /run/node/kubelet.log /var/log/pods/*/*/*.log || true"))
