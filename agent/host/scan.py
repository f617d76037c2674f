"""Turns the discovery folders into entries."""

import errno
import math
import os
import posixpath
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Set
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent.config.model import ClassSettings, sources
from agent.host import contents, mounts
from agent.host.health import OWN_ERRORS, cannot_be_read, check_health, read_device_by_number
from agent.host.identify import open_volume, opened
from agent.host.mount_events import MountEvents
from agent.host.mounts import Mount, MountTable
from agent.host.samples import Samples, WholeReads, boot_id
from agent.host.spot_checks import SpotChecks
from agent.host.sysfs import Readings, Sysfs
from agent.model.volume import BLOCK, FILESYSTEM, Entry, Marks, NotAVolume, Sample, Skip, SkipReason, Volume
from agent.model.wipe import FSCLEAN, BuiltIn
from agent.pools.record import PoolSpace
from common.contract.conditions import Condition, Health
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.tasks import HUNG_AFTER, OUTLASTS_A_PASS, Late, Tasks

T = TypeVar("T")
_HANGS = Condition(Health.FAILING, f"it has not answered a read for {HUNG_AFTER:g} s")
_READ_ONLY = Condition(Health.READ_ONLY, "it cannot be written")
_ABORTED = Condition(Health.FAILING, "its filesystem has aborted or was shut down")
_GONE = (errno.ENOENT, errno.ENXIO, errno.ENODEV, errno.ENOMEDIUM)
READ_ERRORS = (OSError, NotAVolume)
TABLE_GOOD_FOR = 1.0  # Some changes to the mount table raise no event, such as the deletion of a bound folder.


@frozen(kw_only=True)
class Scan:
    entries: tuple[Entry, ...] = ()
    problems: tuple[str, ...] = ()  # these fail /ready
    notices: tuple[str, ...] = ()
    unlisted_folders: frozenset[str] = frozenset()  # host folders whose first listing is still under way
    unreadable_folders: Mapping[str, str] = field(default_factory=dict)  # host folders, each with its problem
    attached_drives: frozenset[str] = frozenset()  # by the names of their LocalDrives
    more_to_come: bool = False  # an entry may be about to appear
    duplicated_marks: frozenset[str] = frozenset()  # those that several drives have, if that can matter
    unselected: Mapping[str, int] = field(default_factory=dict)  # devices that a rule left for having data, with sizes
    pools: tuple[PoolSpace, ...] = ()  # those that make volumes on demand
    pool_on: Mapping[int, str] = field(default_factory=dict)  # by device number: the group that is using that device
    boot_id: str = ""


@frozen
class _Listing:
    names: list[str]
    mount_id: int  # of the mount that the folder is on
    real_path: str
    mount: Mount | None  # that mount, if the kernel can describe it without the table

    def mounted_on_it(self, table: MountTable) -> Mount | None:
        mount = self.mount or table.get(self.mount_id)
        return mount if mount and mount.point == self.real_path else None


class _CannotBeRead(OSError):
    """A volume failed its check, and its device does not read either."""


class Scanner:
    def __init__(self, clock: Clock, health_period: float, on_late_result: Callable[[], None]) -> None:
        self.mount_events = MountEvents(clock)
        self.readings = Readings()
        self.samples = Samples()
        self.whole_reads = WholeReads(clock, on_late_result)
        self._clock = clock
        self._health_period = health_period
        self._listings: Tasks[str, _Listing] = Tasks(clock, on_late_result, lasting=True)
        self._volumes: Tasks[str, Volume] = Tasks(clock, on_late_result, READ_ERRORS, lasting=True)
        self._contents: Tasks[Hashable, bool] = Tasks(clock, on_late_result, READ_ERRORS, good_for=OUTLASTS_A_PASS)
        self._signatures: Tasks[Hashable, bool] = Tasks(clock, on_late_result, READ_ERRORS, good_for=OUTLASTS_A_PASS)
        self._sampling: Tasks[Hashable, Sample] = Tasks(clock, on_late_result, READ_ERRORS, good_for=OUTLASTS_A_PASS)
        self._device_reads: Tasks[int, None] = Tasks(clock, lambda: None, good_for=OUTLASTS_A_PASS)
        self._under_mounts = Sysfs()  # a mounted device stays what it is, and describing it is most of a scan's cost
        self._table: MountTable | None = None  # as the last scan read it
        self._table_read_at = 0.0
        self._last_listing: dict[str, _Listing] = {}
        self._last_volume: dict[str, Volume] = {}
        self._sound: dict[tuple[str, int, str], Entry] = {}  # the last scan's entries that answered and had no fault
        self._spot_checks = SpotChecks(clock, health_period, on_late_result)
        self._boot_id = boot_id()
        self._last_read: dict[str, float] = {}  # by identity: when a small read last worked

    def scan(
        self,
        classes: Mapping[str, ClassSettings],
        published: Collection[str] = (),
        bound: Collection[str] = (),
        afresh: bool = True,
        unwritten: Collection[str] = (),
    ) -> Scan:
        """Entries that a name pattern leaves out are looked at only if their host path is in `published`.
        Those in `bound` are also looked at for data. Those in `unwritten`, which names each by its host path or by a
        mark, are looked at for any change to their contents.

        Unless `afresh`, it only takes in the late answers to the last scan, and the entries that are new since.
        """
        folders = sources(classes)
        if afresh:
            self._listings.expire()
            self._volumes.expire()
            self.mount_events.begin()
            self.readings.forget()
        reusable = {} if afresh else self._sound
        self.mount_events.note(settings.folder for _, _, settings in folders)
        listings = self._listings.run({c.folder: partial(_list, c.folder) for _, _, c in folders})
        entries: list[Entry] = []
        problems, unlisted, unreadable = [], set(), {}
        around_folders = {str(p) for _, _, c in folders for p in (Path(c.folder), *Path(c.folder).parents)}
        for name, source, settings in folders:
            listing = listings[settings.folder]
            if isinstance(listing, Late):
                if listing.hung or settings.folder not in self._last_listing:
                    problems.append(f'class "{name}": {settings.folder} does not answer; check the disk that it is on')
                if settings.folder not in self._last_listing:
                    if not listing.hung:
                        unlisted.add(settings.host_dir)
                    unreadable[settings.host_dir] = f"{settings.folder} does not answer"
                    continue
                listing = self._last_listing[settings.folder]
            if isinstance(listing, Exception):
                problem = f"cannot read {settings.folder}: {_cause(listing)}"
                unreadable[settings.host_dir] = problem
                remedy = f"create {settings.host_dir} on the node and mount it into the pod"
                problems.append(f'class "{name}": {problem}; {remedy}')
                continue
            self._last_listing[settings.folder] = listing
            entries += [
                reusable.get((name, source, entry)) or _entry(name, source, settings, entry, around_folders)
                for entry in listing.names
            ]

        wanted = {
            e.path
            for e in entries
            if not e.volume and (not e.skip or (e.skip.reason is SkipReason.PATTERN and e.host_path in published))
        }
        self.mount_events.note(wanted)
        self._table, self._table_read_at = None, self._clock.monotonic()  # so that two are never in memory at once
        table = self._table = mounts.read()
        fresh = self.readings.since_the_scan() if afresh else self.readings.current()
        if self.mount_events.moved:
            self._under_mounts = Sysfs()
        sysfs = {path: self._under_mounts for path, volume in self._last_volume.items() if volume.kind == FILESYSTEM}
        sampled = {entry.path for entry in entries if entry.host_path in unwritten}
        sampled.update(name for name in unwritten if not name.startswith("/"))
        probed = self._volumes.run(
            {path: partial(self._probe, path, table, sysfs.get(path, fresh), sampled) for path in sorted(wanted)}
        )
        entries = [
            self._finish(e, classes[e.storage_class], probed[e.path]) if e.path in probed and not e.volume else e
            for e in entries
        ]
        entries = self._spot_checks.annotate(entries, published, bound, table, None if afresh else wanted)
        entries = [_same_if_equal(self._sound.get((e.storage_class, e.source, e.name)), e) for e in entries]
        self._last_volume = {entry.path: entry.volume for entry in entries if entry.volume}
        sound = (entry for entry in entries if entry.volume and not (entry.pending or entry.fault or entry.skip))
        self._sound = {(entry.storage_class, entry.source, entry.name): entry for entry in sound}
        seen = self._last_volume.items()
        self.samples.keep_only({volume.marks for path, volume in seen if not sampled.isdisjoint((path, *volume.marks))})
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
            unreadable_folders=unreadable,
            more_to_come=bool(unlisted),
            boot_id=self._boot_id,
        )

    def blank(self, entries: Mapping[Hashable, Entry]) -> dict[str, bool | Skip]:
        """By host path: whether each is blank, or why that cannot be told.

        A late answer counts only under the same key, so a key has to change whenever a tenant may have written.
        """
        return self._read_each(entries, self._contents, contents.is_blank)

    def sample(self, entries: Mapping[Hashable, Entry]) -> dict[str, Sample | Skip]:
        return self._read_each(entries, self._sampling, self.samples.take)

    def signature(self, entries: Mapping[Hashable, Entry]) -> dict[str, bool | Skip]:
        return self._read_each(entries, self._signatures, lambda path, marks, *_: contents.has_signature(path, marks))

    def partitions(self, volume: Volume) -> list[Marks]:
        """The marks of each. This may hang, so call it from a task."""
        sysfs = Sysfs()
        device = sysfs.by_number(volume.device) if volume.kind == BLOCK else None
        return [partition.marks for partition in sysfs.partitions(device)] if device else []

    def all_zero(self, entry: Entry) -> bool | Skip:
        result = self.whole_reads.all_zero(entry)
        return _unreadable(result) if isinstance(result, Exception) else result

    def _read_each(
        self,
        entries: Mapping[Hashable, Entry],
        tasks: Tasks[Hashable, T],
        read: Callable[[str, Marks, MountTable | None, Sysfs], T],
    ) -> dict[str, T | Skip]:
        table = self._table_for([e.path for e in entries.values() if e.volume and e.volume.kind == FILESYSTEM])
        found = tasks.run(
            {
                key: partial(read, e.path, e.volume.marks, table, self.readings.current())
                for key, e in entries.items()
                if e.volume
            }
        )
        return {
            entries[k].host_path: _unreadable(r) if isinstance(r, Exception | Late) else r for k, r in found.items()
        }

    def _table_for(self, mount_points: Collection[str]) -> MountTable | None:
        """The last scan's if that still holds for these, since reading the table is most of a busy node's delay."""
        if not mount_points:
            return None
        recent = self._clock.monotonic() - self._table_read_at < TABLE_GOOD_FOR
        if recent and not self.mount_events.needs_confirming and not self.mount_events.lead_elsewhere(mount_points):
            return self._table
        return mounts.read()

    def _probe(self, path: str, table: MountTable, sysfs: Sysfs, sampled: Set[str]) -> Volume:
        try:
            with open_volume(path, os.O_RDONLY | contents.DIRECT, table, sysfs) as (descriptor, found):
                volume = _same_if_equal(self._last_volume.get(path), found)
                now = self._clock.monotonic()
                if due := now - self._last_read.get(volume.identity, -math.inf) >= self._health_period:
                    device = sysfs.by_number(volume.device) if volume.device else None
                    check_health(descriptor, volume, sysfs.node(device) if device else "")
                    self._last_read[volume.identity] = now
                if not sampled.isdisjoint((path, *volume.marks)):
                    self.samples.check(descriptor, volume, may_read=due)
                return volume
        except OSError as error:
            proves_nothing = error.errno in (*OWN_ERRORS, *_GONE, errno.EACCES, errno.EPERM)
            if proves_nothing or not cannot_be_read(path, table, sysfs):
                raise
            raise _CannotBeRead(error.errno, error.strerror) from None

    def _device_hangs_too(self, entry: Entry, last: Volume | None) -> bool:
        """A filesystem also hangs while it is frozen, as for a backup, and its device then still answers."""
        if last is None or last.kind == BLOCK or not last.device:
            return last is not None and last.kind == BLOCK
        result = self._device_reads.run({last.device: partial(read_device_by_number, last.device)})[last.device]
        return result.hung if isinstance(result, Late) else isinstance(result, OSError) and result.errno == errno.EIO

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
            fault, unreadable = _HANGS if result.hung else None, result.hung and self._device_hangs_too(entry, last)
            return replace(entry, volume=last, pending=not result.hung, fault=fault, unreadable=unreadable)
        if isinstance(result, OSError) and result.errno in _GONE:
            return replace(entry, skip=entry.skip or Skip(SkipReason.NO_MEDIUM, "its disk is gone", "attach it again"))
        if isinstance(result, PermissionError):
            return replace(entry, skip=Skip(SkipReason.NO_ACCESS, f"{_cause(result)}", "devices need a privileged pod"))
        code = Health.FAILING if isinstance(result, OSError) and result.errno not in OWN_ERRORS else Health.UNKNOWN
        fault = Condition(code, f"checking it failed: {_cause(result)}")
        return replace(entry, volume=last, fault=fault, unreadable=isinstance(result, _CannotBeRead))


def _same_if_equal(earlier: T | None, now: T) -> T:
    """Whatever still refers to the earlier record would otherwise keep a second copy in memory."""
    return earlier if earlier is not None and earlier == now else now


def _list(folder: str) -> _Listing:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        names = sorted(os.listdir(descriptor))
        return _Listing(names, mounts.mount_id(descriptor), os.path.realpath(folder), mounts.statmount(descriptor))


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


def notices_for(name: str, settings: ClassSettings, mount: Mount | None, volumes: Collection[Volume]) -> list[str]:
    """For one discovery folder. `mount` is the one that is mounted on it, if any."""
    found = [*(_about_mount(settings, mount, volumes) if mount else ()), *_about_cleaners(settings, volumes)]
    return [f'class "{name}": {notice}' for notice in found]


def _about_mount(settings: ClassSettings, mount: Mount, volumes: Collection[Volume]) -> Iterator[str]:
    if mount.root == "/" and mount.source.startswith("/dev/") and not volumes:
        fix = f"mount it one level down, such as {settings.host_dir}/disk0"
        yield f"hostDir {settings.host_dir} is itself the mounted disk; {fix}"
    if not mount.propagates and settings.volume_mode == FILESYSTEM:
        fix = "set mountPropagation: HostToContainer on its volumeMount"
        yield f"mount propagation is off for {settings.folder}, so new mounts stay unseen; {fix}"


def _about_cleaners(settings: ClassSettings, volumes: Collection[Volume]) -> Iterator[str]:
    for_devices, for_mounts = settings.block_cleaner_command, settings.filesystem_cleaner_command
    kinds = {volume.kind for volume in volumes}
    if for_devices and not for_mounts and FILESYSTEM in kinds:
        yield (
            f"blockCleanerCommand does not apply to the mounts in {settings.host_dir}, whose files are only deleted; "
            "link the devices instead, or set filesystemCleanerCommand"
        )
    if for_mounts and not for_devices and BLOCK in kinds:
        yield (
            f"filesystemCleanerCommand does not apply to the devices in {settings.host_dir}, which get the default "
            "wipe; set blockCleanerCommand"
        )
    if settings.wipe_rate and FILESYSTEM in kinds:
        yield f"wipeRate does not slow the wipes of the mounts in {settings.host_dir}; link the devices instead"
    if settings.wipe_rate and for_devices and not BuiltIn.parse(for_devices):
        yield "wipeRate does not slow your own blockCleanerCommand; limit it in that command, or use a built-in cleaner"
    if for_devices and BuiltIn.parse(for_devices) == BuiltIn(FSCLEAN):
        yield f"{FSCLEAN} cannot clean a device, so those wipes would fail; move it to filesystemCleanerCommand"
    if for_mounts and (cleaner := BuiltIn.parse(for_mounts)) and cleaner.name != FSCLEAN:
        yield f"{cleaner.name} cannot clean a mount, so those wipes would fail; move it to blockCleanerCommand"
