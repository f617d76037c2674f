"""Makes the top folder of an emptied filesystem like new, so that one tenant's chown does not lock out the next."""

import fcntl
import os
import struct
from contextlib import suppress

import structlog

from agent.host import top_folder
from agent.host.top_folder import ACCESS_ACL, DEFAULT_ACL, TENANT_FLAGS
from agent.model.top_folder import TopFolder

log = structlog.get_logger()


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
