"""Loop devices and mounts that exist only for one run."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from lab.confine import is_confined

MIB = 1 << 20
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE, _LOOP_SET_CAPACITY = 0x4C82, 0x4C0A, 0x4C07
_LOOP_CONTROL, _FUSE = 237, 229
_READ_ONLY, _AUTOCLEAR = 1, 4
_REMOUNT, _BIND, _DETACH = 32, 4096, 2


def _open_control(minor: int) -> int:
    """The node exists only for this moment, so that nothing under test can use it."""
    path = f"/dev/.control-{uuid.uuid4().hex}"
    os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(10, minor))
    try:
        return os.open(path, os.O_RDWR)
    finally:
        os.unlink(path)


class Disks:
    """`close` undoes everything. After a crash the kernel does, because each device detaches on its last close."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._undo = ExitStack()
        self._images: dict[Path, Path] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def device(self, size: int = 32 * MIB, folder: Path | None = None) -> Path:
        """A new loop device, all zeroes."""
        image = (folder or self.folder) / f"{uuid.uuid4().hex[:12]}.img"
        image.touch()
        os.truncate(image, size)
        self._undo.callback(image.unlink, missing_ok=True)
        self._images[device := self.attach(image)] = image
        return device

    def kill(self, device: Path) -> None:
        """Its data is gone and its size is zero, as the kernel shows an NVMe drive that has died while in use."""
        os.truncate(self._images[device], 0)
        with device.open("rb") as opened:
            fcntl.ioctl(opened, _LOOP_SET_CAPACITY)

    def attach(self, backing: Path, read_only: bool = False) -> Path:
        if not is_confined():
            raise RuntimeError("call lab.confine.confine() as root before attaching devices")
        with ExitStack() as opened:
            opened.callback(os.close, control := _open_control(_LOOP_CONTROL))
            opened.callback(os.close, source := os.open(backing, os.O_RDWR))
            flags = _AUTOCLEAR | (_READ_ONLY if read_only else 0)
            config = struct.pack("=II52xI240x", source, 0, flags)
            while True:
                name = f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
                major, minor = map(int, Path(f"/sys/block/{name}/dev").read_text().split(":"))
                private = Path(f"/dev/.{uuid.uuid4().hex}")
                os.mknod(private, stat.S_IFBLK | 0o600, os.makedev(major, minor))
                descriptor = os.open(private, os.O_RDWR)
                try:
                    fcntl.ioctl(descriptor, _LOOP_CONFIGURE, config)
                except OSError as error:
                    os.close(descriptor)
                    private.unlink()
                    if error.errno != errno.EBUSY:  # otherwise another process took it first
                        raise
                    continue
                node = private.rename(f"/dev/{name}")
                self._undo.callback(os.close, descriptor)
                self._undo.callback(node.unlink, missing_ok=True)
                return node

    def partitions(self, device: Path, *sizes: int) -> list[Path]:
        """They lie one after another, and only the kernel knows of them, since no table is written."""
        nodes, start = [], 0
        for number, size in enumerate(sizes, 1):
            subprocess.run(["addpart", device, *map(str, (number, start // 512, size // 512))], check=True)
            self._undo.callback(subprocess.call, ["delpart", str(device), str(number)])
            node = Path(f"{device}p{number}")
            major, minor = map(int, Path(f"/sys/class/block/{node.name}/dev").read_text().split(":"))
            os.mknod(node, stat.S_IFBLK | 0o600, os.makedev(major, minor))
            self._undo.callback(node.unlink)
            nodes.append(node)
            start += size
        return nodes

    def filesystem(self, size: int = 32 * MIB, kind: str = "ext4", options: tuple[str, ...] = ()) -> Path:
        """A new loop device with an empty filesystem on it."""
        device = self.device(size)
        subprocess.run([f"mkfs.{kind}", "-q", *options, device], check=True, capture_output=True)
        return device

    def mount(self, source: Path | str, target: Path, kind: str = "ext4", options: str = "", flags: int = 0) -> Path:
        target.mkdir(parents=True, exist_ok=True)
        if self._libc.mount(os.fsencode(source), bytes(target), kind.encode(), flags, options.encode()):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))
        self._undo.callback(self.unmount, target)
        return target

    def tmpfs(self, target: Path, size: int = 16 * MIB) -> Path:
        return self.mount("tmpfs", target, "tmpfs", f"size={size}")

    def bind(self, source: Path, target: Path) -> Path:
        source.mkdir(parents=True, exist_ok=True)
        return self.mount(source, target, flags=_BIND)

    def unanswered_mount(self, target: Path) -> BinaryIO:
        """A mount on which every call hangs until the file that this returns is closed."""
        server = os.fdopen(_open_control(_FUSE), "rb")
        self.mount("hung", target, "fuse", f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0")
        return self._undo.enter_context(server)

    def remount(self, target: Path, read_only: bool) -> None:
        if self._libc.mount(None, bytes(target), None, _REMOUNT | _BIND | read_only, None):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))

    def unmount(self, target: Path) -> None:
        """Lazily, since the agent may be looking at it."""
        self._libc.umount2(bytes(target), _DETACH)

    def close(self) -> None:
        self._undo.close()
