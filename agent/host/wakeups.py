"""Hears of changes on the host as they happen."""

import os
import select
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog
from inotify_simple import Event, INotify, flags

from agent.host.mounts import MOUNTINFO
from agent.host.sysfs import attribute
from agent.pools.record import MAPPER, MAPPING_PREFIX
from common.runtime.clock import Clock
from common.runtime.tasks import Tasks

log = structlog.get_logger()

_NAMES = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE_SELF | flags.MOVE_SELF
_NETLINK_KOBJECT_UEVENT, _KERNEL_GROUP = 15, 1
_SETTLE_MS = 50  # an editor's rename-and-write is one change to the config


class Wakeups:
    """Each source is optional: without it, the periodic rescan still finds the change."""

    def __init__(self, config_dir: Path, on_host_change: Callable[[], None], on_config: Callable[[], None]) -> None:
        self.on_mount_event = on_host_change  # for any change of the mount table, whatever it concerns
        self._on_host_change = on_host_change
        self._on_config = on_config
        self._poll = select.poll()
        self._watches: dict[int, str] = {}  # each with the folder that it is for
        self._lookups: Tasks[str, int] = Tasks(
            Clock(), on_host_change
        )  # the way to a folder may lead over a disk that hangs
        # inotify never reports a mount. The table is always readable, so only POLLPRI means a change.
        self._poll.register(os.open(MOUNTINFO, os.O_RDONLY), select.POLLPRI)
        self._folders = self._config = self._kernel = None
        try:
            self._folders, self._config = INotify(), INotify()
            self._config.add_watch(config_dir, flags.MOVED_TO | flags.CLOSE_WRITE | flags.DELETE | flags.MOVED_FROM)
            self._poll.register(self._folders, select.POLLIN)
            self._poll.register(self._config, select.POLLIN)
        except OSError as error:
            log.warning(
                "no inotify, so changes wait for a rescan; raise fs.inotify.max_user_instances", error=str(error)
            )
        try:
            self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT)
            self._kernel.bind((0, _KERNEL_GROUP))
            self._poll.register(self._kernel, select.POLLIN)
        except OSError as error:
            log.info("no kernel device events, so new devices wait for a rescan", error=str(error))

    def watch(self, folders: Collection[str]) -> None:
        """Call before a scan. For a folder that does not exist yet, it watches the nearest parent that does."""
        if self._folders is None:
            return
        found = self._lookups.run({folder: partial(_watch_nearest, self._folders, Path(folder)) for folder in folders})
        watches = {watch: folder for folder, watch in found.items() if isinstance(watch, int)}
        if not all(isinstance(watch, int) for watch in found.values()):
            watches = self._watches | watches  # one of them may be the slow folder's
        for unwanted in self._watches.keys() - watches:
            with suppress(OSError):
                self._folders.rm_watch(unwanted)
        self._watches = watches

    def run(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                if self._config and descriptor == self._config.fileno():
                    self._config.read(read_delay=_SETTLE_MS)
                    self._on_config()
                elif self._kernel and descriptor == self._kernel.fileno():
                    if _calls_for_a_scan(self._kernel):
                        self._on_host_change()
                elif self._folders and descriptor == self._folders.fileno():
                    if not all(map(self._is_new_link_to_a_slice, self._folders.read(timeout=0))):
                        self._on_host_change()
                else:
                    self.on_mount_event()

    def _is_new_link_to_a_slice(self, event: Event) -> bool:
        """The pass that made such a link has scanned it already."""
        with suppress(OSError):
            if event.mask == flags.CREATE and (folder := self._watches.get(event.wd)):
                return os.readlink(f"{folder}/{event.name}").startswith(f"{MAPPER}/{MAPPING_PREFIX}")
        return False


def _watch_nearest(inotify: INotify, folder: Path) -> int:
    try:
        return int(inotify.add_watch(folder, _NAMES | flags.ONLYDIR))
    except OSError:
        if folder == folder.parent:
            raise
        return _watch_nearest(inotify, folder.parent)


def _calls_for_a_scan(kernel: socket.socket) -> bool:
    """Any event of a block device does, but for those that making a slice raises. That step tells of its own end."""
    try:
        event = kernel.recv(1 << 14)
        if b"\0SUBSYSTEM=block\0" not in event:
            return False
        action, _, path = os.fsdecode(event.partition(b"\0")[0]).partition("@")
        if "/dm-" in path and action in ("add", "change"):  # A new mapping is of no use until its first "change".
            return action == "change" and not _is_a_slice(f"/sys{path}")
        if action == "change" and b"\0SYNTH_UUID=0\0" in event:  # udev raises this when LVM closes a drive.
            with os.scandir(f"/sys{path}/holders") as holders:
                return not any(_is_a_slice(holder.path) for holder in holders)
    except OSError:
        pass  # The device has gone, or the buffer overflowed and events were lost.
    return True


def _is_a_slice(folder: str) -> bool:
    return attribute(folder, "dm/name").startswith(MAPPING_PREFIX)
