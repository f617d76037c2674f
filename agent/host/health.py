"""The small check that shows whether a volume still works."""

import errno
import os

from agent.host.contents import DIRECT, PAGE, read_at
from agent.host.identify import device_under, opened
from agent.host.mounts import MountTable
from agent.host.sysfs import Sysfs
from agent.model.volume import BLOCK, Volume

# The agent gets these when it is itself short of something, so they say nothing about the volume.
OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def check_health(descriptor: int, volume: Volume, node: str) -> None:
    """Raises OSError if the volume fails. A listing may come from memory, so a mount's device is read too."""
    if volume.kind == BLOCK:
        read_at(descriptor, 0, min(PAGE, volume.size))
        return
    with os.scandir(descriptor) as entries:
        next(entries, None)
    if volume.filesystem.startswith("ext:") and not volume.read_only:
        _ext_takes_writes(descriptor)
    _read_device(node, volume.device)


def cannot_be_read(path: str, table: MountTable, sysfs: Sysfs) -> bool:
    """For a volume that failed its check. A filesystem that gave up on a sound device can be mounted again."""
    if os.path.islink(path):
        return True
    try:
        with opened(path, os.O_PATH) as descriptor:
            mount = table.of(descriptor)
        if not (mount and mount.point == os.path.realpath(path) and (device := device_under(mount, sysfs))):
            return True  # the check itself was the only way to read it
        _read_device(sysfs.node(device), device.number)
    except OSError as error:
        return error.errno not in OWN_ERRORS
    return False


def read_device_by_number(number: int) -> None:
    sysfs = Sysfs()
    if device := sysfs.by_number(number):
        _read_device(sysfs.node(device), number)


def _read_device(node: str, number: int) -> None:
    try:
        with opened(node, os.O_RDONLY | os.O_NONBLOCK | DIRECT) as device:
            if os.fstat(device).st_rdev == number:
                read_at(device, 0, PAGE)
    except (FileNotFoundError, PermissionError):
        return  # an unprivileged pod has no devices. A drive that is gone shows in sysfs, where every scan looks


def _ext_takes_writes(folder: int) -> None:
    """An ext4 that has aborted or was shut down may still list, and show as writable. XFS fails and btrfs turns ro."""
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder))  # the file never has a name
    except OSError as error:
        if error.errno in (errno.EIO, errno.EROFS, errno.EUCLEAN):  # one that is only full or immutable is sound
            raise OSError(error.errno, f"{error.strerror}, so its filesystem has aborted or was shut down") from None
