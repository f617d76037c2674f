"""`python -m lab.node_boot FOLDER NAME`: a node, from boot until its standard input closes.

The node has its own processes, mounts, cgroups, host name and /dev, and shares the lab's network. The machine's root
filesystem is read-only to it, but for FOLDER, which it sees as /run/node and which lab.nodes fills with its settings.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

from lab.cgroups import Cgroups
from lab.confine import confine

HOME = Path("/run/node")
_NEW_CGROUPS, _NEW_HOST_NAME, _NEW_IPC, _NEW_PIDS = 0x02000000, 0x04000000, 0x08000000, 0x20000000
_OWN_FOLDERS = ("/var/log", "/mnt")
# The kubelet sets these for the whole machine unless they read like this already.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def unshare(namespaces: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(namespaces):
        raise OSError(ctypes.get_errno(), f"cannot make namespaces: {os.strerror(ctypes.get_errno())}")


def _mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", *arguments], check=True)


def _mount_kernel(cgroups: Cgroups) -> None:
    _mount("-t", "proc", "proc", "/proc")
    subprocess.run(["umount", "--lazy", "/sys"], check=True)
    _mount("-t", "sysfs", "sysfs", "/sys")
    cgroups.mount()
    os.symlink("null", "/dev/kmsg")  # the kubelet insists on a kernel log


def _mount_folders(folder: Path) -> None:
    # The folder may lie under one that is about to be covered, so it is reached through /dev.
    (passage := Path("/dev/.node")).mkdir()
    _mount("--rbind", folder, passage)
    _mount("-t", "tmpfs", "tmpfs", "/run")
    HOME.mkdir()
    _mount("--move", passage, HOME)
    passage.rmdir()
    for target in ("/var/lib", "/tmp"):  # on a disk, unpacking and removing the images takes many times as long
        _mount("-t", "tmpfs", "tmpfs", target)
    for target in _OWN_FOLDERS:
        (own := HOME / target.lstrip("/")).mkdir(parents=True)
        _mount("--bind", own, target)
    for name, value in _SYSCTLS.items():
        (stand_in := Path("/run") / name.replace("/", ".")).write_text(f"{value}\n")
        _mount("--bind", stand_in, f"/proc/sys/{name}")
    _mount("-o", "remount,bind,ro", "/")
    # Only now, or each bind would repeat its source's mounts, and the kubelet cannot unmount a disk that shows twice.
    _mount("--make-rshared", "/")


def _boot(folder: Path, name: str, cgroups: Cgroups) -> None:
    """Becomes process 1. When that ends, the kernel ends the rest of the node."""
    cgroups.join()
    unshare(_NEW_CGROUPS | _NEW_HOST_NAME | _NEW_IPC)
    confine()
    socket.sethostname(name)
    _mount_kernel(cgroups)
    (folder / "kubelet").touch()
    _mount("--bind", os.environ["KUBELET"], folder / "kubelet")
    _mount_folders(folder)
    os.chdir(HOME)
    os.execve("init", ["init"], {"PATH": f"{HOME}/bin:/usr/sbin:/usr/bin:/sbin:/bin"})


def main(folder: Path, name: str) -> None:
    cgroups = Cgroups()
    try:
        cgroups.create()
        unshare(_NEW_PIDS)
        if not (child := os.fork()):
            try:
                _boot(folder, name, cgroups)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(child, flush=True)
        select.select([sys.stdin, os.pidfd_open(child)], [], [])
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    finally:
        cgroups.remove()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
