"""A node with a real kubelet and containerd, as seen from outside it."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lab.binaries import find
from lab.commands import CommandFailed, run
from lab.disks import MIB, Disks
from lab.node_files import address_of, write_node_files
from lab.node_plane import BRIDGE, NodePlane
from lab.wait import until


class Machine:
    """Its /dev holds no disk but those added here, and its /mnt is its own."""

    def __init__(self, folder: Path, number: int, plane: NodePlane) -> None:
        self.name = f"node{number}"
        self.folder = folder / self.name
        run("ip", "address", "replace", f"{address_of(number)}/32", "dev", BRIDGE)
        write_node_files(self.folder, self.name, number, plane)

        self._disks = Disks(self.folder / "disks")
        with (self.folder / "boot.log").open("w") as log:
            self._machine = subprocess.Popen(
                [sys.executable, "-m", "lab.node_boot", self.folder, self.name],
                env=os.environ | {"KUBELET": find("kubelet"), "PYTHONPATH": str(Path(__file__).parents[1])},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C must not interrupt its cleaning up
            )
        assert self._machine.stdout
        init = self._machine.stdout.readline().decode().strip()
        self._enter = ("nsenter", f"--target={init}", "--mount", "--pid", "--uts")

    @property
    def running(self) -> bool:
        return self._machine.poll() is None

    def check_running(self) -> None:
        if not self.running:
            logs = [log.read_text(errors="replace")[-1500:] for log in sorted(self.folder.glob("*.log"))]
            raise RuntimeError("\n".join([f"{self.name} has stopped:", *logs]))

    def start_kubelet(self, archives: Sequence[Path]) -> None:
        """With those images on the node."""

        def runtime_answers() -> bool:
            self.check_running()
            with suppress(CommandFailed):
                # The log shows that the node has its own /run, and so that the socket is not the machine's.
                return (self.folder / "containerd.log").exists() and bool(self.run("ctr", "version"))
            return False

        until(runtime_answers, f"containerd on {self.name}", pause=0.1)
        for archive in archives:
            self.load_image(archive)
        (self.folder / "images-loaded").touch()

    def load_image(self, archive: Path) -> None:
        """From standard input, because the node may not see the file."""
        run("sh", "-c", 'exec "$@" <"$0"', archive, *self._enter, "ctr", "-n", "k8s.io", "images", "import", "-")

    def run(self, *command: str | Path) -> str:
        """As root on the node."""
        self.check_running()
        return run(*self._enter, *command)

    def add_filesystem(self, path: str, size: int = 32 * MIB) -> Path:
        """Mounts a new ext4 disk there. Gives its device's name."""
        device = self._plug_in(self._disks.filesystem(size))
        self.run("mkdir", "-p", path)
        self.run("mount", device, path)
        return device

    def add_device(self, path: str, size: int = 32 * MIB) -> Path:
        """Links a new, blank device there. Gives its name, which opens both on the node and here."""
        device = self._plug_in(self._disks.device(size))
        self.run("mkdir", "-p", os.path.dirname(path))
        self.run("ln", "-s", device, path)
        return device

    def kill_drive(self, device: Path) -> None:
        self._disks.kill(device)

    def power_off(self) -> None:
        """Ends all its processes at once and discards its disks. The Node object stays."""
        if self.running:
            self._machine.communicate(timeout=120)
        self._disks.close()

    def _plug_in(self, device: Path) -> Path:
        number = device.stat().st_rdev
        self.run("rm", "-f", device)
        self.run("mknod", device, "b", str(os.major(number)), str(os.minor(number)))
        return device
