"""Turns the discovery folders into entries."""

import errno
import math
import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agent.config.model import ClassSettings
from agent.host import contents, mounts
from agent.host.disk import BLOCK, FILESYSTEM, Disk, Entry, NotAVolume, Skip
from agent.host.identify import open_disk, opened
from agent.host.mounts import Mount
from agent.host.probes import HUNG_AFTER, Failure, Late, Probes
from agent.host.sysfs import Sysfs
from common.runtime.clock import Clock

_HANGS = f"Failing: it has not answered a read for {HUNG_AFTER:g} s"


@dataclass(frozen=True, slots=True)
class Scan:
    entries: tuple[Entry, ...] = ()
    problems: tuple[str, ...] = ()  # these fail /ready
    notices: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Listing:
    names: list[str]
    mount: Mount | None  # the one that the folder is on
    is_mount_point: bool


class Scanner:
    def __init__(self, clock: Clock, health_period: float, on_late_answer: Callable[[], None]) -> None:
        self._clock = clock
        self._health_period = health_period
        self._listings: Probes[_Listing] = Probes(clock, on_late_answer, lasting=True)
        self._disks: Probes[Disk] = Probes(clock, on_late_answer, lasting=True)
        self._contents: Probes[bool] = Probes(clock, on_late_answer)
        self._whole_reads: Probes[bool] = Probes(clock, on_late_answer, good_for=math.inf)
        self._table: dict[int, Mount] = {}
        self._under_mounts = Sysfs()  # a mounted device stays what it is, and describing it is most of a scan's cost
        self._last_listing: dict[str, _Listing] = {}
        self._last_disk: dict[str, Disk] = {}
        self._last_read: dict[str, float] = {}  # by identity: when a small read last worked

    def scan(self, classes: Mapping[str, ClassSettings], published: Collection[str] = (), afresh: bool = True) -> Scan:
        """Entries that a name pattern leaves out are looked at only if their host path is in `published`.

        Unless `afresh`, it takes in the late answers to the last scan, and does not ask those disks again.
        """
        if afresh:
            self._listings.expire()
            self._disks.expire()
        table = mounts.read()
        listings = self._listings.run({c.folder: partial(_list, c.folder, table) for c in classes.values()})
        entries: list[Entry] = []
        problems = []
        around_folders = {str(p) for c in classes.values() for p in (Path(c.folder), *Path(c.folder).parents)}
        for name, settings in sorted(classes.items()):
            listing = listings[settings.folder]
            if isinstance(listing, Late):
                if listing.hung or settings.folder not in self._last_listing:
                    problems.append(f'class "{name}": {settings.folder} does not answer; check the disk that it is on')
                listing = self._last_listing.get(settings.folder, _Listing([], None, False))
            if isinstance(listing, Exception):
                problem = f'class "{name}": cannot read {settings.folder}: {_cause(listing)}'
                problems.append(f"{problem}; create {settings.host_dir} on the node and mount it into the pod")
                continue
            self._last_listing[settings.folder] = listing
            entries += [_entry(name, settings, entry, around_folders) for entry in listing.names]

        if table != self._table:
            self._table, self._under_mounts = table, Sysfs()
        fresh = Sysfs()
        points = {mount.point for mount in table.values()}
        sysfs = {
            p: self._under_mounts for p, disk in self._last_disk.items() if disk.kind == FILESYSTEM and p in points
        }
        wanted = {e.path for e in entries if not e.skip or (e.skip.reason == "pattern" and e.host_path in published)}
        probed = self._disks.run(
            {path: partial(self._probe, path, table, sysfs.get(path, fresh)) for path in sorted(wanted)}
        )
        entries = [
            self._finish(e, classes[e.storage_class], probed[e.path]) if e.path in probed else e for e in entries
        ]
        self._last_disk = {entry.path: entry.disk for entry in entries if entry.disk}
        present = {disk.identity for disk in self._last_disk.values()}
        self._last_read = {key: at for key, at in self._last_read.copy().items() if key in present}
        notices = [
            notice
            for name, settings in classes.items()
            if isinstance(listing := listings[settings.folder], _Listing)
            for notice in _notices(name, settings, listing, any(e.disk for e in entries if e.storage_class == name))
        ]
        return Scan(tuple(entries), tuple(problems), tuple(notices))

    def blank(self, entries: Collection[Entry]) -> dict[str, bool | Skip]:
        """By host path: whether each is blank right now, or why that cannot be told."""
        table = mounts.read() if entries else {}
        keyed = {f"{e.path}\0{e.disk.identity}": (e, e.disk.identity) for e in entries if e.disk}
        found = self._contents.run({k: partial(contents.is_blank, e.path, i, table) for k, (e, i) in keyed.items()})
        return {keyed[k][0].host_path: r if isinstance(r, bool) else _unreadable(r) for k, r in found.items()}

    def all_zero(self, entry: Entry, version: int) -> bool | Skip:
        """It can take hours, so the answer waits to be used, once, while the disk's record has that version."""
        assert entry.disk
        key = f"{entry.path}\0{entry.disk.identity}\0{version}"
        result = self._whole_reads.run({key: partial(contents.is_all_zero, entry.path, entry.disk.identity)})[key]
        if isinstance(result, Late):
            return Skip("reading", "its PV vanished unseen, so all of it is being read for a tenant's data")
        return result if isinstance(result, bool) else _unreadable(result)

    def _probe(self, path: str, table: Mapping[int, Mount], sysfs: Sysfs) -> Disk:
        with open_disk(path, os.O_RDONLY | contents.DIRECT, table, sysfs) as (descriptor, disk):
            now = self._clock.monotonic()
            if disk.identity not in self._last_read or now - self._last_read[disk.identity] >= self._health_period:
                device = sysfs.by_number(disk.device) if disk.device else None
                contents.small_read(descriptor, disk, sysfs.node(device) if device else "")
                self._last_read[disk.identity] = now
            return disk

    def _finish(self, entry: Entry, settings: ClassSettings, result: Disk | Failure | Late) -> Entry:
        if isinstance(result, Disk):
            if result.kind == FILESYSTEM and settings.volume_mode == BLOCK and not entry.skip:
                detail = "it is a mount, and the class has volumeMode Block; link a device, or use Filesystem"
                entry = replace(entry, skip=Skip("wrong-mode", detail))
            return replace(entry, disk=result, fault="ReadOnly: it cannot be written" if result.read_only else "")
        if isinstance(result, NotAVolume):
            return replace(entry, skip=entry.skip or result.skip)
        last = self._last_disk.get(entry.path)  # it still stands in the way of entries that overlap it
        if isinstance(result, Late):
            return replace(entry, disk=last, pending=not result.hung, fault=_HANGS if result.hung else "")
        if result.errno in (errno.ENOENT, errno.ENXIO, errno.ENODEV, errno.ENOMEDIUM):
            return replace(entry, skip=entry.skip or Skip("no-medium", "its disk is gone; attach it again"))
        if isinstance(result, PermissionError):
            return replace(entry, skip=Skip("no-access", f"{_cause(result)}; devices need a privileged pod"))
        return replace(entry, disk=last, fault=f"Failing: a read gave: {_cause(result)}")


def _list(folder: str, table: Mapping[int, Mount]) -> _Listing:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        mount = table.get(mounts.mount_id(descriptor))
        return _Listing(sorted(os.listdir(descriptor)), mount, bool(mount and mount.point == os.path.realpath(folder)))


def _entry(storage_class: str, settings: ClassSettings, name: str, around_folders: Collection[str]) -> Entry:
    path, skip = posixpath.join(settings.folder, name), None
    if path in around_folders:  # inside a pod, another class's folder is a mount point too
        skip = Skip("class-folder", "it is, or holds, the folder of another class")
    elif not settings.includes(name):
        skip = Skip("pattern", f'it does not match namePattern "{",".join(settings.name_pattern)}"')
    elif any("\ud800" <= character <= "\udfff" for character in name):
        skip = Skip("bad-name", "its name is not UTF-8, which a PV cannot hold; rename it")
    return Entry(storage_class, name, posixpath.join(settings.host_dir, name), path, skip=skip)


def _notices(name: str, settings: ClassSettings, listing: _Listing, has_disks: bool) -> list[str]:
    mount, notices = listing.mount, []
    if mount and listing.is_mount_point:
        if mount.root == "/" and mount.source.startswith("/dev/") and not has_disks:
            fix = f"mount it one level down, such as {settings.host_dir}/disk0"
            notices.append(f'class "{name}": hostDir {settings.host_dir} is itself the mounted disk; {fix}')
        if not mount.propagates and settings.volume_mode == FILESYSTEM:
            fix = "set mountPropagation: HostToContainer on its volumeMount"
            notices.append(
                f'class "{name}": mount propagation is off for {settings.folder}, so new mounts stay unseen; {fix}'
            )
    return notices


def _unreadable(result: Failure | Late) -> Skip:
    return Skip("unreadable", "it is slow to answer a read" if isinstance(result, Late) else _cause(result))


def _cause(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else "") or str(error)
