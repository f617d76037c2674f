"""Shows a disk's life, an undone deletion and a Node's removal, on a real control plane."""

import argparse
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.resources import NODES
from common.runtime.units import format_bytes
from lab.binaries import find
from lab.commands import run
from lab.host import Host
from lab.process import Program
from lab.stage import Stage, stage
from lab.wait import until

T = TypeVar("T")
SECRET = b"a tenant's data"
DELAY = 2


def timed(action: str, check: Callable[[], T | None], result: Callable[[T], str], since: float) -> T:
    value = until(check, f"the result of: {action}", pause=0.005)
    print(f"  {action:<34}{(time.monotonic() - since) * 1000:6.0f} ms  {result(value)}", flush=True)
    return value


class Demo:
    def __init__(self, on: Stage) -> None:
        self.stage = on
        self.cluster = on.cluster
        for storage_class in ("fast-disks", "raw-disks", "kept-disks"):
            self.cluster.add_class(storage_class)
        self.hosts = [self._start_node(name) for name in ("node-1", "node-2")]
        flags = [f"--kubeconfig={on.plane.kubeconfig}", "--storageclass-names=fast-disks"]
        command = ["local-volume-node-cleanup", *flags, f"--pvc-deletion-delay={DELAY}s"]
        self.controller = Program(command, on.folder / "cleanup.log")
        on.cleanup.callback(self.controller.kill)
        for program in (self.controller, *(host.agents[0] for host in self.hosts)):
            program.wait_ready()

    def _start_node(self, name: str) -> Host:
        self.cluster.add_node(name)
        host = Host(self.stage.folder / name, name, self.stage.plane.kubeconfig)
        self.stage.cleanup.callback(host.close)
        classes = {
            "fast-disks": {"hostDir": host.discovery_folder("fast")},
            "raw-disks": {"hostDir": host.discovery_folder("raw"), "volumeMode": "Block"},
            "kept-disks": {"hostDir": host.discovery_folder("kept"), "wipeAfter": "24h"},
        }
        host.configure({"storageClassMap": classes})
        host.start_agent()
        return host

    def offered(self, host: Host, path: Path, after: PersistentVolume | None = None) -> PersistentVolume | None:
        fresh = [pv for pv in self.cluster.volumes(host.node) if not pv.claim and (not after or pv.uid != after.uid)]
        return next((pv for pv in fresh if pv.path == str(path) and pv.phase == "Available"), None)

    def add_disk(self, host: Host, name: str, folder: str = "fast") -> tuple[Path, PersistentVolume]:
        disks, path, device = self.stage.disks, host.discovery_folder(folder) / name, folder == "raw"
        source = disks.device() if device else disks.filesystem() if self.stage.has_devices else None
        began = time.monotonic()
        if source is None:
            disks.tmpfs(path)
        elif device:
            path.symlink_to(source)
        else:
            disks.mount(source, path)
        action = f"{'link' if device else 'mount'} {name} on {host.node}"
        return path, timed(action, lambda: self.offered(host, path), _describe, began)

    def claim(self, name: str, pv: PersistentVolume) -> None:
        began = time.monotonic()
        self.cluster.add_claim(name, pv.storage_class, pv.mode, pv.name)
        timed(
            f"create claim {name}",
            lambda: self.cluster.claim_phase(name) == "Bound",
            lambda _: f"{pv.name} Bound",
            began,
        )

    def cycle(self, name: str, device: bool) -> None:
        host = self.hosts[0]
        path, pv = self.add_disk(host, name, "raw" if device else "fast")
        self.claim(f"{name}-data", pv)
        (path if device else path / "table.db").write_bytes(SECRET)
        began = time.monotonic()
        self.cluster.release(f"{name}-data")
        timed("write data, delete the claim", lambda: self.offered(host, path, after=pv), _describe, began)
        if any(path.read_bytes()) if device else set(os.listdir(path)) - {"lost+found"}:
            sys.exit("the fresh volume is not empty")
        print(f"  {'look at the disk':<43}  {'all zeroes' if device else 'no files'}")

    def undo(self) -> None:
        path, pv = self.add_disk(self.hosts[0], "ssd1", "kept")
        self.claim("orders", pv)
        (path / "table.db").write_bytes(SECRET)
        began = time.monotonic()
        self.cluster.release("orders")

        def deadline() -> str | None:
            now = self.cluster.volume(pv.name)
            return now.annotations.get(names.WIPE_AT) if now else None

        timed("write data, delete the claim", deadline, lambda when: f"{pv.name} is kept until {when}", began)
        began = time.monotonic()
        where = [f"--kubeconfig={self.stage.plane.kubeconfig}", f"--namespace={self.cluster.namespace}"]
        run(Path(sys.executable).with_name("kubectl-localpv"), "restore", "pvc/orders", "--yes", *where)
        action = "kubectl localpv restore pvc/orders"
        timed(action, lambda: self.cluster.claim_phase("orders") == "Bound", lambda _: f"{pv.name} Bound", began)
        if (path / "table.db").read_bytes() != SECRET:
            sys.exit("the data is not whole")
        print(f"  {'look at the disk':<43}  the data is there")

    def remove_node(self) -> None:
        host = self.hosts[1]
        _, pv = self.add_disk(host, "ssd0")
        self.claim("stranded", pv)
        host.close()
        began = time.monotonic()
        self.cluster.delete(NODES, host.node)
        action = f"delete {host.node}; the delay is {DELAY} s"
        timed(action, lambda: not self.cluster.claim_phase("stranded"), lambda _: "claim stranded deleted", began)
        timed("", lambda: not self.cluster.volume(pv.name), lambda _: f"{pv.name} deleted", began)

    def keep(self) -> None:
        folders = f"{Path(find('kubectl')).parent}:{Path(sys.executable).parent}"
        print(
            "\nIt is still running. In another terminal:\n"
            f"  export KUBECONFIG={shlex.quote(str(self.stage.plane.kubeconfig))} PATH=$PATH:{shlex.quote(folders)}\n"
            "  kubectl get pv\n  kubectl localpv status\n"
            f"The logs are under {self.stage.folder}. Ctrl-C stops and removes everything.",
            flush=True,
        )
        with suppress(KeyboardInterrupt):
            while True:
                signal.pause()


def _describe(pv: PersistentVolume) -> str:
    wiped = pv.annotations.get(names.WIPED, "").partition(" at ")[0]
    return f"{pv.name} {pv.phase}, {format_bytes(pv.capacity)} {pv.mode}" + (
        f", fresh; wiped: {wiped}" if wiped else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/demo.sh", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave it running, and show how to point kubectl at it")
    options = parser.parse_args()
    began = time.monotonic()
    print("Starting etcd, kube-apiserver, kube-controller-manager, two agents and the cleanup controller", flush=True)
    with stage("demo") as on:
        demo = Demo(on)
        print(f"\nA mounted disk ({'ext4' if on.has_devices else 'tmpfs'})")
        demo.cycle("ssd0", device=False)
        print("\nA raw device" + ("" if on.has_devices else ": left out, because it needs root"))
        if on.has_devices:
            demo.cycle("nvme0", device=True)
        print("\nA claim that is deleted by mistake, in a class with wipeAfter: 24h")
        demo.undo()
        print("\nA Node that goes away")
        demo.remove_node()
        print(f"\nDone in {time.monotonic() - began:.0f} s.")
        if options.keep:
            demo.keep()


if __name__ == "__main__":
    main()
