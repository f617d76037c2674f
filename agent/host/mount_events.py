"""Tells a change of the mount table that concerns the volumes from the many that do not, such as each pod's.

The kernel says only that the table has changed, and reading it takes as long as the node has mounts. So this looks at
where the discovery folders and their entries lead, and compares that with where they led at the last scan.
"""

import os
import select
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from agent.host.identify import opened
from agent.host.mounts import MOUNTINFO, mount_id
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks


class Destination(NamedTuple):
    """All that mounting, unmounting or remounting can change about a path. The kernel reuses a mount's ID at once."""

    mount: int
    device: int
    inode: int
    filesystem: int
    blocks: int
    flags: int


_Looks = dict[str, Destination | int | Late]  # by path; an int is the number of an error


class MountEvents:
    """A scan calls `begin`, then `note` for each path before it reads anything about that path, and then `end`."""

    def __init__(self, clock: Clock) -> None:
        self._changed_during_scan = False
        self._findings: object = None
        self._findings_before: object = None
        self._noted: _Looks = {}
        self._noted_before: _Looks = {}
        self._looks: Tasks[str, Destination | int] = Tasks(clock, lambda: None, good_for=0)
        self._changes = select.poll()
        self._changes.register(os.open(MOUNTINFO, os.O_RDONLY), select.POLLPRI)

    def begin(self) -> None:
        self._changes.poll(0)  # each poll reports the changes since the last
        self._changed_during_scan, self._findings_before = False, self._findings
        self._noted_before, self._noted = self._noted, {}

    def note(self, paths: Iterable[str]) -> None:
        self._noted |= self._look(path for path in paths if path not in self._noted)

    def end(self, findings: object) -> None:
        """`findings` is all that the scan concluded from the mounts."""
        self._findings = findings
        self._changed_during_scan |= bool(self._changes.poll(0))

    @property
    def needs_confirming(self) -> bool:
        """Whether the scan may have seen a state that was gone again before the next look.

        On a busy node the table changes during most scans. One that found what the last one found saw no such state.
        """
        return self._changed_during_scan and (self.moved or self._findings != self._findings_before)

    @property
    def moved(self) -> bool:
        """Whether any path leads elsewhere than at the scan before."""
        return self._noted != self._noted_before

    def concern_volumes(self) -> bool:
        return self.lead_elsewhere(self._noted)

    def lead_elsewhere(self, paths: Iterable[str]) -> bool:
        """Whether any does since the scan. One that is slow to tell may, but one that hangs is beyond any scan."""
        return any(now != self._noted.get(path) or now == Late(hung=False) for path, now in self._look(paths).items())

    def _look(self, paths: Iterable[str]) -> _Looks:
        found = self._looks.run({path: partial(_destination, path) for path in paths})
        return {path: Late(hung=False) if isinstance(each, Exception) else each for path, each in found.items()}


def _destination(path: str) -> Destination | int:
    try:
        with opened(path, os.O_PATH) as descriptor:
            status, space = os.fstat(descriptor), os.fstatvfs(descriptor)
            mount = mount_id(descriptor)
    except OSError as error:
        return error.errno or 0
    return Destination(mount, status.st_dev, status.st_ino, space.f_fsid, space.f_blocks, space.f_flag)
