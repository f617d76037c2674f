"""The folder that a volume is mounted on. A pod that starts while the volume is unmounted writes its files there."""

import ctypes
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agent.host import mounts
from agent.host.mounts import MountTable
from agent.model.volume import Entry

_STRANDED = ".stranded"
_OPEN_TREE, _CLONE, _CURRENT_FOLDER = 428, 1, -100  # the system call has this number on every architecture
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def beneath_mount(path: str, table: MountTable | None = None) -> Iterator[tuple[int, list[str]]]:
    """The discovery folder without the mounts in it, and the names in the folder that the mount at `path` covers.

    There are none if no pod could have written there, or if they belong to a volume that is bound from there. Nor are
    there for an unprivileged agent, or on a kernel before 5.2, which cannot look.
    """
    folder, name = posixpath.split(path)
    bare = _libc.syscall(_OPEN_TREE, _CURRENT_FOLDER, os.fsencode(folder), _CLONE | os.O_CLOEXEC)
    if bare < 0:
        yield bare, []
        return
    try:
        names = os.listdir(f"/proc/self/fd/{bare}/{name}") if os.access(name, os.W_OK, dir_fd=bare) else []
        yield bare, [] if names and _is_source_of_a_mount(path, table or mounts.read()) else names
    finally:
        os.close(bare)


def has_files_beneath(path: str, table: MountTable) -> bool:
    with beneath_mount(path, table) as (_, names):
        return bool(names)


def has_files(path: str) -> bool:
    """For a mount point with nothing mounted on it."""
    with os.scandir(path) as entries:
        return not os.path.islink(path) and any(entries)


def move_stranded_files(entry: Entry, timestamp: str) -> str:
    """Moves away files that were written to the mount point while its disk was unmounted. Nothing is deleted.

    Returns the host path that they went to, or nothing if there were none.
    """
    with beneath_mount(entry.path) as (bare, files):
        if not files:
            return ""
        root = f"/proc/self/fd/{bare}"
        os.makedirs(f"{root}/{_STRANDED}", 0o700, exist_ok=True)
        target = f"{_STRANDED}/{entry.name[:200]}-{timestamp}"
        os.mkdir(f"{root}/{target}")
        try:
            for name in files:
                os.rename(f"{root}/{entry.name}/{name}", f"{root}/{target}/{name}")
        except OSError as error:
            with suppress(OSError):
                os.rmdir(f"{root}/{target}")
            problem = f"the folder beneath its mount has files that cannot be moved ({error.strerror})"
            raise OSError(f"{problem}; unmount the disk, and empty that folder") from None
    return posixpath.join(posixpath.dirname(entry.host_path), target)


def _is_source_of_a_mount(path: str, table: MountTable) -> bool:
    folder = os.open(posixpath.dirname(path), os.O_PATH)
    try:
        parent, real_folder = table.of(folder), os.readlink(f"/proc/self/fd/{folder}")
    finally:
        os.close(folder)
    if parent is None:
        return True  # the mounts are changing, so nothing can be ruled out
    inside = posixpath.relpath(posixpath.join(real_folder, posixpath.basename(path)), parent.point)
    covered = posixpath.join(parent.root, inside, "")
    return any(f"{mount.root}/".startswith(covered) for mount in table.of_device(parent.device))
