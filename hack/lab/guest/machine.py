"""The guest as its owner sees it: a power switch, drive bays and a root shell."""

import json
import shlex
import shutil
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common.kube.documents import Json
from lab.guest.channels import TIMEOUT, Monitor, Shell
from lab.guest.drives import Drive, Scsi, Virtio, scsi_controller
from lab.guest.image import Image
from lab.guest.medium import Medium
from lab.guest.nbd import MediaServer
from lab.process import Process
from lab.wait import until

API_ADDRESS = "10.0.2.100:443"  # The one address that the guest can reach.
SCSI_SLOT = 30  # This controller is always there, so that SCSI disks can be plugged into a running guest.
FREE_SLOTS = range(6, SCSI_SLOT)

_KERNEL_FLAGS = (
    "console=ttyS0 loglevel=4 panic=-1 net.ifnames=0 "
    # These only save time. With `norandmaps`, QEMU can reuse its translation of a program for the next run of it.
    "norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 lsm=capability no_timer_check tsc=reliable"
)


class Machine:
    """Power it on from the main thread. `api_port` is the port on our loopback that API_ADDRESS leads to."""

    def __init__(self, folder: Path, image: Image, agent_disk: Path, api_port: int, memory: str = "1G") -> None:
        self.folder = folder
        self.drives: list[Drive] = []
        self._image = image
        self._api_port = api_port
        self._memory = memory
        self._own = [Virtio(_copy_of(image.system), 2, "system"), Virtio(_copy_of(agent_disk), 3, "agent")]
        self._sockets = Path(tempfile.mkdtemp(prefix="guest-"))  # A socket's path has to be short.
        self._media = MediaServer(self._sockets / "media")
        self._bays = threading.Lock()  # One drive is plugged or pulled at a time.
        self._powered = ExitStack()
        self._qemu: Process | None = None

    def power_on(self) -> None:
        """Returns once udev has named the drives and /etc/fstab is mounted."""
        self._qemu = qemu = Process(self._command(), self.folder / "qemu.log")
        self._powered.callback(qemu.kill)
        shell = self._connect(qemu, "shell")
        self.monitor = Monitor(self._connect(qemu, "monitor"))
        try:
            self._shell = Shell(shell)
        except (TimeoutError, EOFError) as error:
            console = (self.folder / "console.log").read_text(errors="replace")[-4000:]
            raise RuntimeError(f"The guest did not boot. Its console ends with:\n{console}{qemu.log()}") from error
        self._await(self.drives)

    def cut_power(self) -> None:
        """The guest's page cache is lost, and so is every write that a drive was not told to flush."""
        self._powered.close()
        self._qemu = None
        self._media.drain()
        for medium in self._media.exports.values():
            medium.lose_power()
        self._media.exports.clear()

    def power_off(self) -> None:
        """Loses nothing that has been written."""
        self.run("sync")
        for medium in self._media.exports.values():
            medium.flush()
        self.cut_power()

    def reinstall(self) -> None:
        """While the guest is off, gives it a new system disk."""
        self._own[0].medium = _copy_of(self._image.system)

    def run(self, script: str) -> str:
        return self._shell.run(script)

    def plug(self, drive: Drive) -> None:
        with self._bays:
            self.drives.append(drive)
            if not self._qemu:
                return
            for backend in self._export(drive):
                self.monitor.execute("blockdev-add", backend)
            for device in drive.devices():
                self.monitor.execute("device_add", device)
            # A slow guest can miss the notice of a card that comes soon after one was ejected.
            self.run("echo 1 >/sys/bus/pci/rescan")
            self._await([drive])

    def pull(self, drive: Drive) -> None:
        """Whatever is mounted from it stays mounted."""
        with self._bays:
            self.drives.remove(drive)
            if not self._qemu:
                return
            self.monitor.execute("device_del", {"id": drive.name})
            self.run(f"while [ -L {drive.path} ]; do sleep 0.2; done")
            for name in drive.media():
                until(partial(self._is_unused, name), f"QEMU to let go of {name}", TIMEOUT, 0.2)
                self.monitor.execute("blockdev-del", {"node-name": name})

    def kernel_name(self, drive: Drive) -> str:
        return self.run(f"readlink {drive.path}").strip().rpartition("/")[2]

    def close(self) -> None:
        self.cut_power()
        self._media.close()
        shutil.rmtree(self._sockets)

    def _is_unused(self, backend: str) -> bool:
        return all(user.get("inserted", {}).get("node-name") != backend for user in self.monitor.execute("query-block"))

    def _await(self, drives: list[Drive]) -> None:
        paths = " ".join(drive.path for drive in drives)
        self.run(
            f"for path in {paths}; do until [ -e $path ]; do sleep 0.2; done; done; udevadm settle --timeout={TIMEOUT}"
        )

    def _connect(self, qemu: Process, name: str) -> socket.socket:
        connection = self._powered.enter_context(socket.socket(socket.AF_UNIX))

        def connected() -> bool:
            if not qemu.running:
                raise RuntimeError(f"QEMU exited:\n{qemu.log()[-2000:]}")
            return not connection.connect_ex(str(self._sockets / name))

        until(connected, f"QEMU's {name} socket")
        connection.settimeout(TIMEOUT)
        return connection

    def _export(self, drive: Drive) -> list[Json]:
        self._media.exports |= drive.media()
        backend = {"driver": "nbd", "server": {"type": "unix", "path": str(self._media.path)}, "discard": "unmap"}
        return [backend | {"node-name": name, "export": name} for name in drive.media()]

    def _command(self) -> list[str]:
        # With `restrict`, the guest has no way out but the one that is forwarded.
        relay = shlex.join((sys.executable, "-IS", str(Path(__file__).with_name("relay.py")), str(self._api_port)))
        forward = f"guestfwd=tcp:{API_ADDRESS}-cmd:{relay.replace(',', ',,')}"
        command = [
            *("qemu-system-x86_64", "-machine", "pc", "-accel", "tcg", "-cpu", "Nehalem"),
            # Linux patches its own code as it runs. With a second CPU, QEMU before 8.1 can keep a translation that was
            # made in the middle of a patch, and the guest then spins for ever on a breakpoint that is no longer there.
            # The empty socket for a second one makes that QEMU keep the guest's memory barriers, which it otherwise
            # drops. Without them, a drive or the network card can miss a request and stall for good.
            *("-smp", "1,maxcpus=2"),
            *("-m", self._memory, "-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", str(self._image.kernel), "-initrd", str(self._image.initrd), "-append", _KERNEL_FLAGS),
            *("-netdev", f"user,id=net,restrict=on,ipv6=off,{forward}"),
            *("-device", "virtio-net-pci,addr=4,netdev=net,romfile="),
            *("-qmp", f"unix:{self._sockets}/monitor,server=on,wait=off"),
            *("-chardev", f"file,id=console,path={self.folder}/console.log,append=on", "-serial", "chardev:console"),
            *("-chardev", f"file,id=log,path={self.folder}/agent.log,append=on"),
            *("-chardev", f"socket,id=shell,path={self._sockets}/shell,server=on,wait=on"),
            *("-device", "virtio-serial-pci,addr=5,max_ports=3"),
            *("-device", "virtserialport,chardev=shell,name=shell", "-device", "virtserialport,chardev=log,name=log"),
        ]
        for slot in sorted({SCSI_SLOT, *(drive.slot for drive in self.drives if isinstance(drive, Scsi))}):
            command += ["-device", json.dumps(scsi_controller(slot))]
        for drive in (*self._own, *self.drives):
            command += [word for backend in self._export(drive) for word in ("-blockdev", json.dumps(backend))]
            command += [word for device in drive.devices() for word in ("-device", json.dumps(device))]
        return command


def _copy_of(image: Path) -> Medium:
    return Medium(image.stat().st_size, image)
