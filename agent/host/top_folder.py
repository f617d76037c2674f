"""Reads the owner, mode, ACLs and flags of a filesystem's top folder."""

import fcntl
import os
import stat
import struct
from contextlib import suppress

from agent.model.volume import TopFolder

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
GET_FLAGS, SET_FLAGS = 0x80086601, 0x40086602
GET_PROJECT, SET_PROJECT = 0x801C581F, 0x401C5820
# The flags that chattr can set and that new files inherit, or that slow them down. Project quotas are not among them.
TENANT_FLAGS = 0xCF | 0x400 | 0x4000 | 0x8000 | 0x10000 | 0x20000 | 0x800000 | 0x2000000 | 0x40000000
_HAS_ATTRIBUTES, _PROTECTED = 0x80000000, 0x18


def read_top_folder(descriptor: int) -> TopFolder:
    status = os.fstat(descriptor)
    return TopFolder(
        owner=status.st_uid,
        group=status.st_gid,
        mode=stat.S_IMODE(status.st_mode),
        access_acl=_acl(descriptor, ACCESS_ACL),
        default_acl=_acl(descriptor, DEFAULT_ACL),
        flags=all_flags(descriptor) & TENANT_FLAGS,
        project=_project(descriptor),
        lost_found=os.access("lost+found", os.F_OK, dir_fd=descriptor, follow_symlinks=False),
    )


def all_flags(descriptor: int) -> int:
    with suppress(OSError):  # not every filesystem has them
        return int(struct.unpack_from("I", fcntl.ioctl(descriptor, GET_FLAGS, bytes(8)))[0])
    return 0


def _acl(descriptor: int, name: str) -> str:
    with suppress(OSError):
        return os.getxattr(descriptor, name).hex()
    return ""


def _project(descriptor: int) -> str:
    """The kernel's struct fsxattr, without what changes by itself."""
    with suppress(OSError):
        flags, extent, _, project, cow_extent = struct.unpack_from(
            "5I", fcntl.ioctl(descriptor, GET_PROJECT, bytes(28))
        )
        return struct.pack("5I8x", flags & ~(_HAS_ATTRIBUTES | _PROTECTED), extent, 0, project, cow_extent).hex()
    return ""
