"""Makes the guest a Node, with a real kubelet and containerd that come on a disk of their own."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from lab.binaries import find
from lab.commands import run
from lab.guest.drives import Virtio
from lab.guest.image import container_runtime
from lab.guest.machine import API_ADDRESS, FREE_SLOTS, Machine
from lab.guest.medium import Medium
from lab.node_boot import HOME
from lab.node_files import address_of, write_node_files
from lab.node_plane import BRIDGE, GATEWAY, NodePlane

NODE = "guest"
_DISK = "/opt/node"
_START = f"""
    mkdir -p {_DISK}; mount -o ro /dev/disk/by-id/virtio-kubelet {_DISK}
    cp -a {_DISK}/home {HOME}; cd {HOME}
    ln -sfn {_DISK}/usr/lib/cni /usr/lib/cni; ln -s {_DISK}/kubelet kubelet
    export PATH=$PATH:{_DISK}/usr/bin:{_DISK}/usr/sbin
    busybox hostname {NODE}; echo 127.0.0.1 localhost >/etc/hosts
    modprobe --all overlay bridge veth loop
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p /var/lib/containerd; mount -t tmpfs -o size=75% tmpfs /var/lib/containerd
    mount --make-rshared /

    busybox ip link add {BRIDGE} address 02:00:00:00:00:01 type bridge; busybox ip link set {BRIDGE} up
    busybox ip address add {GATEWAY}/16 dev {BRIDGE}; busybox ip address add {address_of(1)}/32 dev {BRIDGE}
    busybox nc -ll -p 443 -e busybox nc {API_ADDRESS.replace(":", " ")} >/dev/null 2>&1 &

    ./init >init.log 2>&1 &
    until ctr version >/dev/null 2>&1; do sleep 1; done
"""


def join(machine: Machine, plane: NodePlane, archives: Sequence[Path]) -> None:
    """Boots the guest with those images on it. Its logs are in the guest's HOME."""
    tree, image = machine.folder / "node", machine.folder / "node.img"
    shutil.copytree(container_runtime(), tree, symlinks=True)
    write_node_files(tree / "home", NODE, 1, plane)
    shutil.copy(find("kubelet"), tree)
    for archive in archives:
        shutil.copy(archive, tree)
    run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", tree, image, "2G")
    machine.plug(Virtio(Medium(image.stat().st_size, image), FREE_SLOTS[-1], "kubelet"))
    boot(machine)


def boot(machine: Machine) -> None:
    """For a guest that has joined, and is off."""
    machine.power_on()
    machine.run(_START)
    machine.run(f"for archive in {_DISK}/*.tar; do {_DISK}/usr/bin/ctr -n k8s.io images import $archive; done")
    machine.run(f"touch {HOME}/images-loaded")
