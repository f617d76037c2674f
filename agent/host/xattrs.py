"""Lists a folder's extended attributes, even where a tenant has left more than the kernel will list."""

import ctypes
import errno
import fcntl
import os
import struct

from agent.model.wipe import WipeError

_XFS_FD_TO_HANDLE, _XFS_LIST_ATTRIBUTES = 0xC038586A, 0x4058587A
_HANDLE_REQUEST = "IPIPIPP"
_LONGEST_LIST = 1 << 15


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
