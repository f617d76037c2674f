"""Keeps everything that this process starts away from the machine's own disks and mounts."""

import ctypes
import os
import stat
import subprocess
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x00020000, 0x10000000
_HARMLESS = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_MARK = Path("/dev/.confined")


def is_confined() -> bool:
    return _MARK.exists()


def confine() -> bool:
    """Moves into a private mount namespace, and tells whether loop devices can be had.

    Root gets a /dev with no disk in it. Anyone else becomes root of a user namespace, which can mount tmpfs and
    nothing more. Call this before starting threads.
    """
    user, group = os.geteuid(), os.getegid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)):
        cause = os.strerror(ctypes.get_errno())
        raise SystemExit(f"cannot make a private mount namespace ({cause}); run as root, or allow user namespaces")
    try:
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"cannot mount in a private namespace ({error}); run as root") from None
    if user:
        return False
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev"], check=True)
    for name, numbers in _HARMLESS.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"/dev/{name}", 0o666)
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    os.mkdir("/dev/shm")
    os.chmod("/dev/shm", 0o1777)
    os.mkdir("/dev/pts")
    subprocess.run(["mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", "/dev/pts"], check=True)
    os.symlink("pts/ptmx", "/dev/ptmx")
    _MARK.touch()
    return True
