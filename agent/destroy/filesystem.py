"""Wiping a mounted filesystem through an open descriptor, and making its top folder like new."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import structlog

from agent.host import top_folder
from agent.host.contents import folder_is_blank
from agent.host.identify import opened
from agent.host.mounts import mount_id
from agent.host.top_folder import ACCESS_ACL, DEFAULT_ACL, SET_FLAGS, TENANT_FLAGS, all_flags
from agent.host.tree_walk import TreeWalk, mounted_inside
from agent.model.volume import TopFolder
from agent.model.wipe import Tick, WipeError

MOST_WORKERS = 4  # and no more than there are cores, where they would only contend for the folder's lock
WORTH_SHARING = 64
TICK_EVERY = 32

_IMMUTABLE_OR_APPEND = 0x30
_BTRFS_SET_SUBVOLUME_FLAGS = 0x4008941A
log = structlog.get_logger()
_XFS_FD_TO_HANDLE, _XFS_LIST_ATTRIBUTES = 0xC038586A, 0x4058587A
_HANDLE_REQUEST = "IPIPIPP"
_LONGEST_LIST = 1 << 15


def wipe_filesystem(root: int, tick: Tick) -> str:
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))

    def remove_files(folder: int, files: Sequence[str]) -> None:
        if len(files) < WORTH_SHARING:
            _unlink(folder, files, tick)
            return
        share = -(-len(files) // workers)
        parts = [pool.submit(_unlink, folder, files[at : at + share], tick) for at in range(0, len(files), share)]
        wait(parts)
        for part in parts:
            part.result()

    with ThreadPoolExecutor(workers, "unlink") as pool:
        TreeWalk(root, tick, remove_files, lambda parent, name: _remove(os.rmdir, parent, name), _open_up).run()
    return finish_filesystem(root, "files")


def finish_filesystem(root: int, level: str) -> str:
    """Clears the top folder itself, syncs, and makes sure that nothing is left in it."""
    unprotect(root)
    while names := [name for name in some_attribute_names(root) if name.startswith(("user.", "trusted."))]:
        for name in names:
            os.removexattr(root, name)
    if ctypes.CDLL(None, use_errno=True).syncfs(root):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if not folder_is_blank(root):
        raise WipeError("files are left after cleaning; stop whatever writes there, or fix filesystemCleanerCommand")
    return level


def _unlink(folder: int, files: Sequence[str], tick: Tick) -> None:
    for index, name in enumerate(files):
        if not index % TICK_EVERY:
            tick(None)
        _remove(os.unlink, folder, name)


def _remove(call: Callable[..., None], folder: int, name: str) -> None:
    """Removes one name, lifting whatever protects it."""
    for last_try in (False, True):
        try:
            call(name, dir_fd=folder)
            return
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise mounted_inside(name) from None
            if last_try or error.errno not in (errno.EPERM, errno.EACCES, errno.EROFS):
                raise
        unprotect(folder)
        mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):  # opening a device or a pipe could do anything
            with suppress(OSError), opened(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder) as descriptor:
                if mount_id(descriptor) == mount_id(folder):
                    unprotect(descriptor)


def unprotect(descriptor: int) -> None:
    """Each step applies only to some filesystems. If one was needed and failed, the removal says so."""
    mode = os.fstat(descriptor).st_mode
    with suppress(OSError):  # btrfs lets a tenant make a subvolume read-only, the top one too
        if stat.S_ISDIR(mode):
            fcntl.ioctl(descriptor, _BTRFS_SET_SUBVOLUME_FLAGS, bytes(8))
    with suppress(OSError):
        if (flags := all_flags(descriptor)) & _IMMUTABLE_OR_APPEND:
            fcntl.ioctl(descriptor, SET_FLAGS, struct.pack("L", flags & ~_IMMUTABLE_OR_APPEND))
    with suppress(OSError):
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.fchmod(descriptor, stat.S_IMODE(mode) | stat.S_IRWXU)


def _open_up(parent: int, name: str) -> None:
    """Lets an agent without CAP_DAC_OVERRIDE into a folder."""
    with opened(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, parent) as descriptor:
        if mount_id(descriptor) == mount_id(parent):
            os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IRWXU)


def restore_top_folder(root: int, wanted: TopFolder) -> None:
    found = top_folder.read_top_folder(root)
    if wanted.project and wanted.project != found.project:
        fcntl.ioctl(root, top_folder.SET_PROJECT, bytes.fromhex(wanted.project))
    with suppress(FileNotFoundError):
        os.rmdir("lost+found", dir_fd=root)  # a custom cleaner may have left the tenant's own
    _set_flags(root, 0)
    for name, acl in ((ACCESS_ACL, found.access_acl), (DEFAULT_ACL, found.default_acl)):
        if acl:
            os.removexattr(root, name)
    os.fchmod(root, 0o700)  # so that lost+found inherits nothing
    if wanted.lost_found:
        os.mkdir("lost+found", 0o700, dir_fd=root)
    _set_flags(root, wanted.flags)
    if (wanted.owner, wanted.group) != (found.owner, found.group):
        try:
            os.fchown(root, wanted.owner, wanted.group)
        except PermissionError:
            log.warning("a wiped volume keeps its last tenant's owner; give the agent the capability CHOWN")
    for name, acl in ((ACCESS_ACL, wanted.access_acl), (DEFAULT_ACL, wanted.default_acl)):
        if acl:
            os.setxattr(root, name, bytes.fromhex(acl))
    os.fchmod(root, wanted.mode)
    os.fsync(root)


def _set_flags(root: int, wanted: int) -> None:
    if (flags := top_folder.all_flags(root)) & TENANT_FLAGS != wanted:
        fcntl.ioctl(root, top_folder.SET_FLAGS, struct.pack("L", flags & ~TENANT_FLAGS | wanted))


def some_attribute_names(root: int) -> list[str]:
    """All of them, or as many as can be listed at once."""
    try:
        return os.listxattr(root)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return []
        if error.errno != errno.E2BIG:  # past 64 KiB of names, the kernel gives none
            raise
    try:
        if names := _some_xfs_names(root):
            return names
    except OSError:
        pass  # another filesystem, or an unprivileged agent
    raise WipeError("its top folder has more extended attributes than can be listed; make a new filesystem on the disk")


def _some_xfs_names(root: int) -> list[str]:
    handle, length, found = (
        ctypes.create_string_buffer(128),
        ctypes.c_uint32(),
        ctypes.create_string_buffer(_LONGEST_LIST),
    )
    request = struct.pack(_HANDLE_REQUEST, root, 0, 0, 0, 0, ctypes.addressof(handle), ctypes.addressof(length))
    fcntl.ioctl(root, _XFS_FD_TO_HANDLE, request)
    request = struct.pack(_HANDLE_REQUEST, 0, 0, 0, ctypes.addressof(handle), length.value, 0, 0)
    from_the_start = struct.pack("16xIIP", 0, len(found), ctypes.addressof(found))
    fcntl.ioctl(root, _XFS_LIST_ATTRIBUTES, request + from_the_start)
    # A count, a flag, and the offset of each entry, which is its value's length and then its name.
    data = found.raw
    offsets = struct.unpack_from(f"{struct.unpack_from('i', data)[0]}i", data, 8)
    return ["user." + os.fsdecode(data[offset + 4 : data.index(0, offset + 4)]) for offset in offsets]
