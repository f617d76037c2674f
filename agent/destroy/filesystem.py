"""Emptying a filesystem, whatever a tenant left on it.

Everything goes through descriptors, so no path grows long and no link is followed. Memory and descriptors are bounded
by the constants below, not by the number of files or the depth of the tree.
"""

import ctypes
import errno
import fcntl
import itertools
import os
import stat
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from agent.host.contents import folder_is_blank
from agent.host.folder_reader import FolderReader
from agent.host.mounts import mount_id
from agent.host.xattrs import some_attribute_names
from agent.model.wipe import Tick, WipeError

OPEN_FOLDERS = 24  # deeper than this, the way back up is through ".."
MOST_WORKERS = 4  # and no more than there are cores, where they would only contend for the folder's lock
WORTH_SHARING = 64
TICK_EVERY = 32

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_GET_FLAGS, _SET_FLAGS, _IMMUTABLE_OR_APPEND = 0x80086601, 0x40086602, 0x30
_BTRFS_SET_SUBVOLUME_FLAGS = 0x4008941A


def wipe_filesystem(root: int, tick: Tick) -> str:
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(workers, "unlink") as pool:
        _Walk(root, tick, pool, workers).empty()
    return finish_filesystem(root, "files")


def finish_filesystem(root: int, level: str) -> str:
    """Clears the top folder itself, syncs, and makes sure that nothing is left in it."""
    unprotect(root, subvolume=True)
    while names := [name for name in some_attribute_names(root) if name.startswith(("user.", "trusted."))]:
        for name in names:
            os.removexattr(root, name)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syncfs(root):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if not folder_is_blank(root):
        raise WipeError("files are left after cleaning; stop whatever writes there, or mend filesystemCleanerCommand")
    return level


class _Walk:
    def __init__(self, root: int, tick: Tick, pool: ThreadPoolExecutor, workers: int) -> None:
        self._root = root
        self._mount = mount_id(root)
        self._tick = tick
        self._pool = pool
        self._workers = workers
        self._open: list[FolderReader] = []  # from the top down, with gaps
        self._at_start = self._in_use()

    def empty(self) -> None:
        try:
            self._enter(self._root, ".", 0)
            while self._open:
                self._tick(None)
                folder = self._open[-1]
                if folder.subfolders:
                    self._remove_or_enter(folder, folder.subfolders.pop())
                elif (files := folder.read()) is not None:
                    self._unlink_all(folder.descriptor, files)
                    self._tick(max(0, 1 - self._in_use() / self._at_start))
                else:
                    self._leave(folder)
        finally:
            for folder in self._open:
                folder.close()

    def _in_use(self) -> int:
        """Inodes, or blocks where those are not counted. Neighbours on the filesystem make progress look smaller."""
        space = os.fstatvfs(self._root)
        return max(1, space.f_files - space.f_ffree or space.f_blocks - space.f_bfree)

    def _remove_or_enter(self, parent: FolderReader, name: str) -> None:
        try:
            _insist(os.rmdir, parent.descriptor, name)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            parent.entered = name
            self._enter(parent.descriptor, name, parent.depth + 1)
            if len(self._open) > OPEN_FOLDERS:
                self._close_one()

    def _close_one(self) -> None:
        """It will be read again from its start. An ext4 folder never shrinks, so doing that to a large one for each
        deep tree in it would be quadratic: take the one that is smallest beside the next."""
        folder, _ = min(itertools.pairwise(self._open), key=lambda pair: pair[0].size / pair[1].size)
        self._open.remove(folder)
        folder.close()

    def _enter(self, parent: int, path: str, depth: int) -> None:
        try:
            descriptor = os.open(path, _FOLDER, dir_fd=parent)
        except PermissionError:
            _make_accessible(parent, path)
            descriptor = os.open(path, _FOLDER, dir_fd=parent)
        self._open.append(FolderReader(descriptor, depth))
        if mount_id(descriptor) != self._mount:
            raise _mounted_inside(path)

    def _leave(self, folder: FolderReader) -> None:
        self._open.pop()
        try:
            if self._open and (parent := self._open[-1]).depth == folder.depth - 1:
                _insist(os.rmdir, parent.descriptor, parent.entered)
            elif not os.path.samestat(os.fstat(folder.descriptor), os.fstat(self._root)):
                # Read from its start, the parent turns up the folder just emptied.
                self._enter(folder.descriptor, "..", folder.depth - 1)
        finally:
            folder.close()

    def _unlink_all(self, folder: int, files: Sequence[str]) -> None:
        if len(files) < WORTH_SHARING:
            self._unlink(folder, files)
            return
        share = -(-len(files) // self._workers)
        parts = [self._pool.submit(self._unlink, folder, files[at : at + share]) for at in range(0, len(files), share)]
        wait(parts)
        for part in parts:
            part.result()

    def _unlink(self, folder: int, files: Sequence[str]) -> None:
        for index, name in enumerate(files):
            if not index % TICK_EVERY:
                self._tick(None)
            try:
                os.unlink(name, dir_fd=folder)
            except OSError:
                _insist(os.unlink, folder, name)


def _insist(remove: Callable[..., None], folder: int, name: str) -> None:
    """Removes one name, lifting whatever protects it."""
    for last_try in (False, True):
        try:
            remove(name, dir_fd=folder)
            return
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise _mounted_inside(name) from None
            if last_try or error.errno not in (errno.EPERM, errno.EACCES, errno.EROFS):
                raise
        unprotect(folder, subvolume=True)
        mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):  # opening a device or a pipe could do anything
            with suppress(OSError):
                descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                try:
                    if mount_id(descriptor) == mount_id(folder):
                        unprotect(descriptor, subvolume=stat.S_ISDIR(mode))
                finally:
                    os.close(descriptor)


def unprotect(descriptor: int, subvolume: bool = False) -> None:
    """Each step applies only to some filesystems. If one was needed and failed, the removal says so."""
    if subvolume:
        with suppress(OSError):  # btrfs lets a tenant make a subvolume read-only, the top one too
            fcntl.ioctl(descriptor, _BTRFS_SET_SUBVOLUME_FLAGS, bytes(8))
    with suppress(OSError):
        (flags,) = struct.unpack_from("I", fcntl.ioctl(descriptor, _GET_FLAGS, bytes(8)))
        if flags & _IMMUTABLE_OR_APPEND:
            fcntl.ioctl(descriptor, _SET_FLAGS, struct.pack("L", flags & ~_IMMUTABLE_OR_APPEND))
    with suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.fchmod(descriptor, stat.S_IMODE(mode) | stat.S_IRWXU)


def _make_accessible(parent: int, name: str) -> None:
    """For an agent without CAP_DAC_OVERRIDE."""
    descriptor = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        if mount_id(descriptor) == mount_id(parent):
            os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IRWXU)
    finally:
        os.close(descriptor)


def _mounted_inside(name: str) -> WipeError:
    return WipeError(f'"{name}" is another mount inside the volume; unmount it on the node')
