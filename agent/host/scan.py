"""Turns the discovery folders into entries."""

import errno
import math
import os
import posixpath
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from agent.config.model import ClassSettings, sources
from agent.host import contents, mounts
from agent.host.health import check_health
from agent.host.identify import open_volume, opened
from agent.host.mount_events import MountEvents
from agent.host.mounts import Mount, MountTable
from agent.host.notices import notices_for
from agent.host.spot_checks import SpotChecks
from agent.host.sysfs import Sysfs
from agent.model.reasons import Skip, SkipReason
from agent.model.volume import BLOCK, FILESYSTEM, Entry, NotAVolume, Volume
from common.contract.conditions import Condition, Health
from common.runtime.clock import Clock
from common.runtime.tasks import HUNG_AFTER, OUTLASTS_A_PASS, Late, Tasks

_HANGS = Condition(Health.FAILING, f"it has not answered a read for {HUNG_AFTER:g} s")
_READ_ONLY = Condition(Health.READ_ONLY, "it cannot be written")
_ABORTED = Condition(Health.FAILING, "its filesystem has aborted or was shut down")
READ_ERRORS = (OSError, NotAVolume)
TABLE_GOOD_FOR = 1.0  # Some changes to the mount table raise no event, such as the deletion of a bound folder.


@dataclass(frozen=True, slots=True, kw_only=True)
class Scan:
    entries: tuple[Entry, ...] = ()
    problems: tuple[str, ...] = ()  # these fail /ready
    notices: tuple[str, ...] = ()
    unlisted_folders: frozenset[str] = frozenset()  # host folders whose first listing is still under way
    more_to_come: bool = False  # an entry may be about to appear
    duplicated_marks: frozenset[str] = frozenset()  # those that several drives have, if that can matter
    unselected: Mapping[str, int] = field(default_factory=dict)  # devices that a rule left for having data, with sizes
    boot_id: str = ""


@dataclass(frozen=True, slots=True)
class _Listing:
    names: list[str]
    mount_id: int  # of the mount that the folder is on
    real_path: str

    def mounted_on_it(self, table: MountTable) -> Mount | None:
        return mount if (mount := table.get(self.mount_id)) and mount.point == self.real_path else None


class Scanner:
    def __init__(self, clock: Clock, health_period: float, on_late_result: Callable[[], None]) -> None:
        self.mount_events = MountEvents(clock)
        self._clock = clock
        self._health_period = health_period
        self._listings: Tasks[str, _Listing] = Tasks(clock, on_late_result, lasting=True)
        self._volumes: Tasks[str, Volume] = Tasks(clock, on_late_result, READ_ERRORS, lasting=True)
        self._contents: Tasks[Hashable, bool] = Tasks(clock, on_late_result, READ_ERRORS, good_for=OUTLASTS_A_PASS)
        self._whole_reads: Tasks[str, bool] = Tasks(clock, on_late_result, READ_ERRORS, good_for=math.inf)
        self._under_mounts = Sysfs()  # a mounted device stays what it is, and describing it is most of a scan's cost
        self._table: MountTable | None = None  # as the last scan read it
        self._table_read_at = 0.0
        self._last_listing: dict[str, _Listing] = {}
        self._last_volume: dict[str, Volume] = {}
        self._spot_checks = SpotChecks(clock, health_period, on_late_result)
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._last_read: dict[str, float] = {}  # by identity: when a small read last worked

    def scan(
        self,
        classes: Mapping[str, ClassSettings],
        published: Collection[str] = (),
        bound: Collection[str] = (),
        afresh: bool = True,
    ) -> Scan:
        """Entries that a name pattern leaves out are looked at only if their host path is in `published`.
        Those in `bound` are also looked at for data.

        Unless `afresh`, it takes in the late answers to the last scan, and does not ask those disks again.
        """
        folders = sources(classes)
        if afresh:
            self._listings.expire()
            self._volumes.expire()
            self.mount_events.begin()
        self.mount_events.note(settings.folder for _, _, settings in folders)
        listings = self._listings.run({c.folder: partial(_list, c.folder) for _, _, c in folders})
        entries: list[Entry] = []
        problems, unlisted = [], set()
        around_folders = {str(p) for _, _, c in folders for p in (Path(c.folder), *Path(c.folder).parents)}
        for name, source, settings in folders:
            listing = listings[settings.folder]
            if isinstance(listing, Late):
                if listing.hung or settings.folder not in self._last_listing:
                    problems.append(f'class "{name}": {settings.folder} does not answer; check the disk that it is on')
                if settings.folder not in self._last_listing:
                    if not listing.hung:
                        unlisted.add(settings.host_dir)
                    continue
                listing = self._last_listing[settings.folder]
            if isinstance(listing, Exception):
                problem = f'class "{name}": cannot read {settings.folder}: {_cause(listing)}'
                problems.append(f"{problem}; create {settings.host_dir} on the node and mount it into the pod")
                continue
            self._last_listing[settings.folder] = listing
            entries += [_entry(name, source, settings, entry, around_folders) for entry in listing.names]

        wanted = {
            e.path for e in entries if not e.skip or (e.skip.reason is SkipReason.PATTERN and e.host_path in published)
        }
        self.mount_events.note(wanted)
        self._table, self._table_read_at = None, self._clock.monotonic()  # so that two are never in memory at once
        table = self._table = mounts.read()
        fresh = Sysfs()
        if self.mount_events.moved:
            self._under_mounts = Sysfs()
        sysfs = {path: self._under_mounts for path, volume in self._last_volume.items() if volume.kind == FILESYSTEM}
        probed = self._volumes.run(
            {path: partial(self._probe, path, table, sysfs.get(path, fresh)) for path in sorted(wanted)}
        )
        entries = [
            self._finish(e, classes[e.storage_class], probed[e.path]) if e.path in probed else e for e in entries
        ]
        entries = self._spot_checks.annotate(entries, published, bound, table)
        self._last_volume = {entry.path: entry.volume for entry in entries if entry.volume}
        present = {volume.identity for volume in self._last_volume.values()}
        self._last_read = {key: at for key, at in self._last_read.copy().items() if key in present}
        notices = [
            notice
            for name, source, settings in folders
            if isinstance(listing := listings[settings.folder], _Listing)
            for own in [[e.volume for e in entries if e.volume and (e.storage_class, e.source) == (name, source)]]
            for notice in notices_for(name, settings, listing.mounted_on_it(table), own)
        ]
        self.mount_events.end((notices, [_without_usage(entry) for entry in entries]))
        return Scan(
            entries=tuple(entries),
            problems=tuple(problems),
            notices=tuple(notices),
            unlisted_folders=frozenset(unlisted),
            more_to_come=bool(unlisted),
            boot_id=self._boot_id,
        )

    def blank(self, entries: Mapping[Hashable, Entry]) -> dict[str, bool | Skip]:
        """By host path: whether each is blank, or why that cannot be told.

        A late answer counts only under the same key, so a key has to change whenever a tenant may have written.
        """
        table = self._table_for([e.path for e in entries.values() if e.volume and e.volume.kind == FILESYSTEM])
        keyed = {key: (entry, entry.volume.marks) for key, entry in entries.items() if entry.volume}
        found = self._contents.run({k: partial(contents.is_blank, e.path, i, table) for k, (e, i) in keyed.items()})
        return {keyed[k][0].host_path: r if isinstance(r, bool) else _unreadable(r) for k, r in found.items()}

    def all_zero(self, entry: Entry, version: int) -> bool | Skip:
        """It can take hours, so the answer waits to be used, once, while the disk's record has that version."""
        assert entry.volume
        key = f"{entry.path}\0{entry.volume.identity}\0{version}"
        result = self._whole_reads.run({key: partial(contents.is_all_zero, entry.path, entry.volume.marks)})[key]
        if isinstance(result, Late):
            return Skip(SkipReason.READING, "it may have had a tenant, so all of it is being read")
        return result if isinstance(result, bool) else _unreadable(result)

    def _table_for(self, mount_points: Collection[str]) -> MountTable | None:
        """The last scan's if that still holds for these, since reading the table is most of a busy node's delay."""
        if not mount_points:
            return None
        recent = self._clock.monotonic() - self._table_read_at < TABLE_GOOD_FOR
        if recent and not self.mount_events.needs_confirming and not self.mount_events.lead_elsewhere(mount_points):
            return self._table
        return mounts.read()

    def _probe(self, path: str, table: MountTable, sysfs: Sysfs) -> Volume:
        with open_volume(path, os.O_RDONLY | contents.DIRECT, table, sysfs) as (descriptor, volume):
            now = self._clock.monotonic()
            if volume.identity not in self._last_read or now - self._last_read[volume.identity] >= self._health_period:
                device = sysfs.by_number(volume.device) if volume.device else None
                check_health(descriptor, volume, sysfs.node(device) if device else "")
                self._last_read[volume.identity] = now
            return volume

    def _finish(self, entry: Entry, settings: ClassSettings, result: Volume | Exception | Late) -> Entry:
        if isinstance(result, Volume):
            if result.kind == FILESYSTEM and settings.volume_mode == BLOCK and not entry.skip:
                problem = "it is a mount, and the class has volumeMode Block"
                entry = replace(entry, skip=Skip(SkipReason.WRONG_MODE, problem, "link a device, or use Filesystem"))
            fault = _ABORTED if result.aborted else _READ_ONLY if result.read_only else None
            return replace(entry, volume=result, fault=fault)
        if isinstance(result, NotAVolume):
            return replace(entry, skip=entry.skip or result.skip)
        last = self._last_volume.get(entry.path)  # it still stands in the way of entries that overlap it
        if isinstance(result, Late):
            return replace(entry, volume=last, pending=not result.hung, fault=_HANGS if result.hung else None)
        if isinstance(result, OSError) and result.errno in (errno.ENOENT, errno.ENXIO, errno.ENODEV, errno.ENOMEDIUM):
            return replace(entry, skip=entry.skip or Skip(SkipReason.NO_MEDIUM, "its disk is gone", "attach it again"))
        if isinstance(result, PermissionError):
            return replace(entry, skip=Skip(SkipReason.NO_ACCESS, f"{_cause(result)}", "devices need a privileged pod"))
        return replace(entry, volume=last, fault=Condition(Health.FAILING, f"a check of it gave: {_cause(result)}"))


def _list(folder: str) -> _Listing:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        return _Listing(sorted(os.listdir(descriptor)), mounts.mount_id(descriptor), os.path.realpath(folder))


def _entry(
    storage_class: str, source: int, settings: ClassSettings, name: str, around_folders: Collection[str]
) -> Entry:
    path, skip = posixpath.join(settings.folder, name), None
    if path in around_folders:  # inside a pod, another class's folder is a mount point too
        skip = Skip(SkipReason.CLASS_FOLDER, "it is, or holds, the folder of another class")
    elif not settings.includes(name):
        skip = Skip(SkipReason.PATTERN, f'it does not match namePattern "{",".join(settings.name_pattern)}"')
    elif any("\ud800" <= character <= "\udfff" for character in name):
        skip = Skip(SkipReason.BAD_NAME, "its name is not UTF-8, which a PV cannot hold", "rename it")
    host_path = posixpath.join(settings.host_dir, name)
    return Entry(storage_class=storage_class, source=source, name=name, host_path=host_path, path=path, skip=skip)


def _without_usage(entry: Entry) -> object:
    """What a mount can change about an entry. Its usage changes all the time."""
    return entry.path, entry.skip, entry.fault, entry.stranded_files, entry.volume and entry.volume.marks


def _unreadable(result: Exception | Late) -> Skip:
    if isinstance(result, Late):
        return Skip(SkipReason.UNREADABLE if result.hung else SkipReason.READING, "it is slow to answer a read")
    return Skip(SkipReason.UNREADABLE, _cause(result))


def _cause(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else "") or str(error)
