"""The device mapper's control calls, for what sysfs does not tell. They need no dmsetup and no udev."""

import errno
import fcntl
import os
import struct

REMOVE, _STATUS, _TABLE_STATUS, _TARGET_VERSION = 4, 7, 12, 17
_HEADER = struct.Struct("=3IIIIiIIIQ128s136x")  # struct dm_ioctl
_TARGET = struct.Struct("=QQiI16s")  # struct dm_target_spec, which its parameters follow
_WANT_TABLE = 1 << 4
_BUFFER_SIZE = 1024  # with a larger one, Python would keep every other thread waiting until the call returns


def call(command: int, device: int, flags: int = 0, dev: str = "/dev", name: str = "") -> bytearray:
    """It is about a device number or a name, and not both."""
    buffer = bytearray(_BUFFER_SIZE)
    _HEADER.pack_into(buffer, 0, 4, 0, 0, len(buffer), _HEADER.size, 0, 0, flags, 0, 0, device, name.encode())
    control = os.open(f"{dev}/mapper/control", os.O_RDONLY)
    try:
        fcntl.ioctl(control, 0xC138FD00 + command, buffer)
    finally:
        os.close(control)
    return buffer


def has_target(name: str) -> bool:
    """Asking makes the kernel load the target's module. One before 5.4 cannot be asked, and is taken to have it."""
    try:
        call(_TARGET_VERSION, 0, name=name)
    except PermissionError:
        raise
    except OSError as error:
        return error.errno == errno.ENOTTY
    return True


def number_of(name: str) -> int:
    """The device number of the mapping with that name, or 0 if there is none."""
    try:
        return int(_HEADER.unpack_from(call(_STATUS, 0, name=name))[10])
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return 0


def open_count(device: int) -> int:
    """How many processes, mounts and other devices have it open."""
    return int(_HEADER.unpack_from(call(_STATUS, device))[6])


def linear_start(device: int, dev: str) -> int | None:
    """The first sector of a mapping that is one stretch of one device, as a partition of a multipath device is."""
    try:
        answer = call(_TABLE_STATUS, device, _WANT_TABLE, dev)
    except OSError:
        return None
    start, targets = _HEADER.unpack_from(answer)[4:6]
    if targets != 1 or _TARGET.unpack_from(answer, start)[4].rstrip(b"\0") != b"linear":
        return None
    return int(answer[start + _TARGET.size :].partition(b"\0")[0].split()[1])
