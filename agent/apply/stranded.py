"""Moves the files that a pod wrote beneath a mount, so that no later claim finds them if it is unmounted again."""

import os
import posixpath
from contextlib import suppress

from agent.host.mount_points import beneath_mount
from agent.model.volume import Entry

FOLDER = ".stranded"


def move_stranded_files(entry: Entry, timestamp: str) -> str:
    """The host path that they went to, or nothing if there were none. Nothing is deleted."""
    with beneath_mount(entry.path) as (bare, names):
        if not names:
            return ""
        root = f"/proc/self/fd/{bare}"
        os.makedirs(f"{root}/{FOLDER}", 0o700, exist_ok=True)
        target = f"{FOLDER}/{entry.name[:200]}-{timestamp}"
        os.mkdir(f"{root}/{target}")
        try:
            for name in names:
                os.rename(f"{root}/{entry.name}/{name}", f"{root}/{target}/{name}")
        except OSError as error:
            with suppress(OSError):
                os.rmdir(f"{root}/{target}")
            problem = f"the folder beneath its mount has files that cannot be moved ({error.strerror})"
            raise OSError(f"{problem}; unmount the disk, and empty that folder") from None
    return posixpath.join(posixpath.dirname(entry.host_path), target)
