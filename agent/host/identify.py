"""Tells which volume an open descriptor is. Going by the descriptor, no path can be swapped between check and use."""

import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from agent.drives.record import Drive
from agent.host import mounts
from agent.host.mounts import Mount, MountTable
from agent.host.sysfs import BlockDevice, Sysfs, block_number
from agent.host.top_folder import read_top_folder
from agent.model.marks import as_mark, escaped
from agent.model.volume import BLOCK, FILESYSTEM, WEAK, NotAVolume, SkipReason, Usage, Volume
from common.runtime.frozen import shared

# The ioctl, the size of its answer and where the UUID is in it. XFS and btrfs have had their own for ever, so an
# identity does not change with the kernel.
_UUID_CALLS = {"xfs": (0x80705864, 112, 64), "btrfs": (0x8400941F, 1024, 16)}
_GENERIC_UUID_CALL = (0x80111500, 17, 1)
_ABORTED = {"emergency_ro", "shutdown"}  # Newer kernels show these mount options on an ext4 that has given up.


@contextmanager
def opened(path: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def open_volume(
    path: str, device_flags: int = os.O_RDONLY, table: MountTable | None = None, sysfs: Sysfs | None = None
) -> Iterator[tuple[int, Volume]]:
    """Opens an entry of a discovery folder, and never anything but a mount point or a block device."""
    sysfs = sysfs or Sysfs()
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        with opened(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            yield descriptor, _mounted(descriptor, path, table or mounts.read(), sysfs)
        return
    if stat.S_ISLNK(status.st_mode):
        try:
            status = os.stat(path)
        except FileNotFoundError:
            problem = f"it links to {os.readlink(path)}, which is not there"
            raise NotAVolume(SkipReason.DANGLING_LINK, problem, "is the disk attached, and /dev mounted?") from None
    if stat.S_ISDIR(status.st_mode):
        raise NotAVolume(SkipReason.NOT_MOUNTED, "it links to a folder", "bind-mount that folder here instead")
    if not stat.S_ISBLK(status.st_mode):
        what = "a character device" if stat.S_ISCHR(status.st_mode) else "a file"
        raise NotAVolume(SkipReason.NOT_A_DISK, f"it is {what}", "only mount points and block devices are volumes")
    with opened(path, device_flags | os.O_NONBLOCK) as descriptor:
        yield descriptor, _device(descriptor, sysfs)


def _device(descriptor: int, sysfs: Sysfs) -> Volume:
    status = os.fstat(descriptor)
    device = sysfs.by_number(status.st_rdev) if stat.S_ISBLK(status.st_mode) else None
    if not device or not device.size:
        raise NotAVolume(SkipReason.NO_MEDIUM, "the device is detached or has no size", "attach its disk")
    return as_volume(device)


def as_volume(device: BlockDevice) -> Volume:
    return Volume(
        identity=device.identity,
        marks=device.marks,
        kind=BLOCK,
        size=device.size,
        device=device.number,
        below=device.below,
        lies_on=device.lies_on,
        drive=device.drive,
        read_only=device.read_only,
    )


def device_under(mount: Mount, sysfs: Sysfs) -> BlockDevice | None:
    """btrfs gives its mounts a number that is no device's."""
    return sysfs.by_number(mount.device if os.major(mount.device) else block_number(mount.source))


def _mounted(descriptor: int, path: str, table: MountTable, sysfs: Sysfs) -> Volume:
    mount = table.of(descriptor) or mounts.read().of(descriptor)
    if not mount or mount.point != os.readlink(f"/proc/self/fd/{descriptor}"):
        raise NotAVolume(
            SkipReason.NOT_MOUNTED, "it is a plain folder", "mount a disk on it, or bind-mount a folder of one"
        )
    if mount.root.endswith("//deleted"):
        raise NotAVolume(SkipReason.NOT_MOUNTED, "the folder that was bound here is deleted", f"umount {path}")
    space = os.fstatvfs(descriptor)
    if not space.f_blocks:
        raise NotAVolume(SkipReason.NO_MEDIUM, f"its {mount.fs_type} filesystem has no size", "mount a disk instead")
    device = device_under(mount, sysfs)
    filesystem = _filesystem_identity(descriptor, mount, space.f_fsid)
    if sysfs.lost_its_drive(mount, filesystem):
        raise NotAVolume(SkipReason.NO_MEDIUM, "the drive under this mount is gone", "attach it, and mount it again")
    usage = Usage(
        used_bytes=(space.f_blocks - space.f_bfree) * space.f_frsize,
        free_bytes=space.f_bavail * space.f_frsize,
        used_inodes=space.f_files - space.f_ffree,
        free_inodes=space.f_favail,
    )
    return Volume(
        identity=(identity := f"{filesystem}:{escaped(mount.root)}"),
        marks=(as_mark(identity),),
        kind=FILESYSTEM,
        size=space.f_blocks * space.f_frsize,
        drive=device.drive if device else shared(Drive(kind=mount.fs_type)),
        device=device.number if device else 0,
        below=device.below if device else shared(frozenset()),
        lies_on=(
            *((device.marks, *device.lies_on) if device else ()),
            *((as_mark(f"{filesystem}:{escaped(str(folder))}"),) for folder in PurePosixPath(mount.root).parents),
        ),
        filesystem=filesystem,
        root=mount.root,
        read_only=bool(mount.options & {"ro", *_ABORTED} or space.f_flag & os.ST_RDONLY),
        aborted=bool(mount.options & _ABORTED),
        usage=shared(usage),
        top_folder=shared(read_top_folder(descriptor)),
    )


def _filesystem_identity(descriptor: int, mount: Mount, fsid: int) -> str:
    if mount.fs_type in ("ext2", "ext3", "ext4"):
        return f"ext:{fsid:016x}"  # the UUID folded to 64 bits: all that kernels before 6.0 tell without the device
    if mount.fs_type in ("tmpfs", "zfs") and fsid:
        return f"{mount.fs_type}:{fsid:016x}"
    request, size, offset = _UUID_CALLS.get(mount.fs_type, _GENERIC_UUID_CALL)
    try:
        found = uuid.UUID(bytes=fcntl.ioctl(descriptor, request, bytes(size))[offset : offset + 16])
    except OSError:
        if mount.fs_type in _UUID_CALLS:
            raise
        found = uuid.UUID(int=0)
    if found.int:
        return f"{escaped(mount.fs_type)}:{found}"
    where = mount.source if "/" in mount.source else f"{mount.source}:{mount.device:x}"
    return f"{WEAK}{escaped(mount.fs_type)}:{escaped(where)}"
