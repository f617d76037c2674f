"""Builds what the guest boots from: a kernel, an initrd, a system disk, and a disk with the checkout's agent."""

import fcntl
import hashlib
import lzma
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lab.binaries import cache_folder
from lab.commands import run
from lab.debian import RELEASE

CHECKOUT = Path(__file__).parents[3]
_FILES = Path(__file__).with_name("files")
_LOCK = CHECKOUT / "requirements/runtime.txt"
_PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4")
_RECIPE = (
    "--variant=apt",
    "--architectures=amd64",
    "--include=linux-image-amd64,udev,kmod,mount,busybox-static,python3",
    "--include=e2fsprogs,xfsprogs,btrfs-progs,fdisk,lvm2,mdadm,cryptsetup-bin,multipath-tools,nvme-cli,smartmontools",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    *(f"--dpkgopt=path-exclude=/lib/modules/*/kernel/{part}/*" for part in ("sound", "drivers/gpu", "drivers/media")),
)


@dataclass(frozen=True, slots=True)
class Image:
    kernel: Path
    initrd: Path
    system: Path


def system_image() -> Image:
    """Builds it once for each version of this recipe, the guest's files and the locked Python packages."""
    packages = _cached("packages", repr((RELEASE, _RECIPE)).encode(), _install_debian)
    sources = [Path(__file__), _LOCK, *sorted(path for path in _FILES.iterdir() if path.is_file())]
    folder = _cached("system", b"".join(path.read_bytes() for path in sources), partial(_assemble, packages))
    return Image(folder / "kernel", folder / "initrd", folder / "system.img")


def agent_disk(folder: Path, earlier_release: Path | None = None) -> Path:
    """The checkout as it is now, installed with its bytecode, since compiling is slow in the guest.

    An installed earlier release is copied into its folder `earlier`.
    """
    run(*_PIP, "--no-build-isolation", f"--target={folder / 'agent'}", CHECKOUT)
    if earlier_release:
        shutil.copytree(earlier_release, folder / "agent" / "earlier")
    run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", folder / "agent", folder / "agent.img", "48M")
    return folder / "agent.img"


def container_runtime() -> Path:
    return unpacked("containerd", "runc", "containernetworking-plugins", "busybox-static")


def unpacked(*packages: str) -> Path:
    """A folder with those of Debian's packages, and all that they depend on."""
    recipe = ("--variant=extract", "--architectures=amd64", f"--include={','.join(packages)}")

    def unpack(folder: Path) -> None:
        run("unshare", "--mount", "mmdebstrap", *recipe, RELEASE, folder, timeout=1800)
        shutil.rmtree(folder / "dev", ignore_errors=True)

    return _cached(packages[0], repr((RELEASE, recipe)).encode(), unpack)


def _cached(name: str, inputs: bytes, build: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "guest" / f"{name}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Making the guest's {name} in {folder}", file=sys.stderr)
            draft = folder.with_name("draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    return folder


def _install_debian(folder: Path) -> None:
    # INITRD=No keeps the kernel's package from making Debian's initrd, which is slow to make and to boot.
    run(
        "unshare",
        "--mount",
        "mmdebstrap",
        *_RECIPE,
        RELEASE,
        folder / "root.tar",
        env={"INITRD": "No"},
        timeout=1800,
    )


def _assemble(packages: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch, "root")
        root.mkdir()
        run("tar", "--extract", "--exclude=./dev/*", f"--file={packages / 'root.tar'}", f"--directory={root}")
        libraries = "/usr/local/lib/python3.11/dist-packages"
        wheels = ("--python-version=3.11", "--only-binary=:all:", "--require-hashes", "--no-compile")
        run(*_PIP, *wheels, f"--target={root}{libraries}", f"--requirement={_LOCK}", timeout=900)
        run("chroot", root, "python3", "-m", "compileall", "-q", libraries, timeout=900)
        (root / "opt/agent").mkdir()
        shutil.copy(_FILES / "init", root / "sbin/lab-init")
        shutil.copy(_FILES / "start_udev.py", root / "sbin/lab-udev")
        shutil.copy(_FILES / "shell_server.py", root / "sbin/lab-shell")
        (kernel,) = root.glob("boot/vmlinuz-*")
        (folder / "kernel").write_bytes(_decompress(kernel.read_bytes()))
        _make_initrd(root, kernel.name.removeprefix("vmlinuz-"), Path(scratch, "initrd"), folder / "initrd")
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", root, folder / "system.img", "2G")


def _decompress(kernel: bytes) -> bytes:
    """The ELF file inside a bzImage. QEMU boots it directly, which saves the guest seconds of unpacking."""
    setup_sectors = kernel[0x1F1]
    (payload,) = struct.unpack_from("<I", kernel, 0x248)
    return lzma.LZMADecompressor().decompress(kernel[(setup_sectors + 1) * 512 + payload :])


def _make_initrd(root: Path, version: str, tree: Path, initrd: Path) -> None:
    """It holds only busybox and the modules that mount the system disk, numbered in the order that they load in."""
    for name in ("modules", "dev", "root"):
        (tree / name).mkdir(parents=True)
    steps = run("chroot", root, "modprobe", f"--set-version={version}", "--show-depends", "--all", *_BOOT_MODULES)
    modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
    for number, module in enumerate(modules):
        shutil.copy(f"{root}{module}", tree / f"modules/{number:02}.ko")
    shutil.copy(root / "bin/busybox", tree)
    shutil.copy(_FILES / "initrd-init", tree / "init")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    run("cpio", "--create", "--format=newc", f"--directory={tree}", f"--file={initrd}", stdin=names)


if __name__ == "__main__":
    system_image()
