"""Finds each group's drives and mappings. While nothing changes, it reads only sysfs and runs no program."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from agent.config.model import Config, sources
from agent.drives.inspection import activity, look_again_after
from agent.drives.selector import ALREADY_A_VOLUME, Selection
from agent.host import device_mapper, luks, lvm, mappings, tools
from agent.host.devices import HostDevices
from agent.host.identify import as_volume
from agent.host.sysfs import BlockDevice, attribute
from agent.ledger.history import History
from agent.model.marks import agree
from agent.model.volume import Entry, Marks
from agent.pools.facts import (
    Candidates,
    Device,
    GroupFacts,
    KeyCheck,
    MemberFacts,
    NodeFacts,
    Presence,
    SliceState,
    source_of,
    wants_recovery,
)
from agent.pools.record import MAPPER, MAPPING_PREFIX, Group, Member, Slice, Stage
from common.contract.volume import PersistentVolume
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks

T = TypeVar("T")
_SLOW = Late(hung=False)
_Read = Mapping[str, lvm.Contents | Exception | Late]  # by the kernel's name


class _Remembered(Generic[T]):
    """Keeps each answer for as long as it is asked for under the same key."""

    def __init__(self, clock: Clock, wake: Callable[[], None]) -> None:
        self._tasks: Tasks[Hashable, T] = Tasks(clock, wake, (OSError, tools.ToolFailed), good_for=math.inf)
        self._answers: dict[Hashable, T] = {}

    def ask(self, calls: Mapping[Hashable, Callable[[], T]]) -> dict[Hashable, T | Exception | Late]:
        found = self._tasks.run({key: call for key, call in calls.items() if key not in self._answers})
        found |= {key: answer for key, answer in self._answers.items() if key in calls}
        self._answers = {key: answer for key, answer in found.items() if not isinstance(answer, Exception | Late)}
        return found


class Observer:
    def __init__(self, clock: Clock, wake: Callable[[], None], state_dir: Path, node_name: str) -> None:
        self.key_checks: dict[str, KeyCheck] = {}  # by the slice's identity
        self._clock = clock
        self._state_dir = state_dir
        self._node_name = node_name
        self._contents: _Remembered[lvm.Contents] = _Remembered(clock, wake)
        self._reports: _Remembered[lvm.Report] = _Remembered(clock, wake)
        self._writes = 0
        self._host: HostDevices | None = None
        self._mappings: dict[str, mappings.Mapping] = {}
        self._supported: set[bool] = set()

    def drives_were_written(self) -> None:
        self._writes += 1

    def missing_support(self, encrypt: bool) -> str:
        if encrypt in self._supported or not (missing := tools.what_is_missing(encrypt)):
            self._supported.add(encrypt)
            return ""
        return missing

    def observe(
        self,
        config: Config,
        history: History,
        pvs: Sequence[PersistentVolume],
        entries: Iterable[Entry],
        selection: Selection,
    ) -> NodeFacts:
        host = selection.host
        assert host
        members = [member for group in history.groups.values() for member in group.members]
        drives = _drives(
            host,
            [member.marks for member in members],
            [device for found in selection.to_prepare.values() for device in found.in_use],
        )
        now = self._clock.monotonic()
        takes_noise = any(settings.wipes_unknown_data for _, _, settings in sources(config.classes))
        keys = {drive.name: (drive.name, self._writes, _version(drive, now), takes_noise) for drive in drives}
        answers = self._contents.ask(
            {
                keys[each.name]: partial(lvm.contents_of, host.sysfs.node(each), each.size, takes_noise)
                for each in drives
            }
        )
        read = {name: answers[key] for name, key in keys.items()}
        unrecorded, reading = self._unrecorded(config, selection, read, {member.label for member in members})
        # While the selector has had no reason to read the devices again, mappings have only been added.
        found = mappings.read_mappings(self._mappings.values() if host is self._host else ())
        self._host, self._mappings, slow = host, found, host.slow or _SLOW in read.values()
        slices = {volume.identity for group in history.groups.values() for volume in group.slices}
        self.key_checks = {identity: check for identity, check in self.key_checks.items() if identity in slices}
        linked = {entry.host_path: name for entry in entries if (name := _slice_at(entry.path)) is not None}
        return NodeFacts(
            config=config,
            history=history,
            now=now,
            pvs=pvs,
            groups={
                name: replace(
                    _group(group, _members(config, group, host, drives, read, slow), host, found),
                    key_checks=self._key_checks(config, group),
                    busy_replacements=[each.number for each in group.slices if _is_busy(each, history, found)],
                )
                for name, group in history.groups.items()
            },
            candidates=[
                Candidates(
                    storage_class=name,
                    settings=settings,
                    blank=[_device(host, drive) for drive in selection.to_prepare[name, number].blank],
                    settling=selection.to_prepare[name, number].settling or selection.slow,
                    passed_over=selection.to_prepare[name, number].passed_over,
                    missing_support=self.missing_support(settings.prepare.encrypt),
                )
                for name, number, settings in sources(config.classes)
                if settings.prepare and (name, number) in selection.to_prepare
            ],
            survivors={
                folder: [_device(host, drive) for drive in _drives(host, its_marks, ())]
                for folder, its_marks in history.survivors.items()
            },
            unrecorded=[group for group in unrecorded if group.name not in history.groups],
            matched_by_a_rule={
                each.device
                for each in selection.verdicts
                if each.code == ALREADY_A_VOLUME and each.storage_class not in config.paused
            },
            reading=reading or slow or selection.slow,
            others_paths={path for path, name in linked.items() if not name},
            slice_links={path: name for path, name in linked.items() if name},
        )

    def _unrecorded(
        self, config: Config, selection: Selection, read: _Read, recorded_labels: set[str]
    ) -> tuple[list[Group], bool]:
        """Only drives that a rule matches and that are no volume are asked, so a tenant's metadata is never read."""
        assert selection.host
        asked = {
            (found.label, selection.host.sysfs.node(drive), config.classes[name].sources[number].host_dir)
            for (name, number), pool in selection.to_prepare.items()
            for drive in pool.in_use
            if isinstance(found := read.get(drive.name), lvm.Contents)
            if found.has_our_names and found.label not in recorded_labels
        }
        reports = self._reports.ask({key: partial(lvm.report, [key[1]]) for key in asked})
        groups = [
            group
            for key in sorted(asked)
            if isinstance(report := reports[key], lvm.Report) and (group := report.as_group(self._node_name, key[2]))
        ]
        groups.sort(key=lambda group: group.stage is Stage.BUILDING)  # it is ready only if all its drives say so
        return list({group.name: group for group in groups}.values()), _SLOW in reports.values()

    def _key_checks(self, config: Config, group: Group) -> dict[int, KeyCheck]:
        wanted = wants_recovery(config, group)
        return {
            volume.number: check
            for volume in group.slices
            if (check := self.key_checks.get(volume.identity))
            if (check.version, check.wants_recovery) == (luks.key_version(self._state_dir, volume), wanted)
        }


def _slice_at(path: str) -> str | None:
    """The name of the agent's mapping that the link at that path names. Empty for anything else, None for nothing."""
    try:
        target = os.readlink(path)
    except OSError:
        return "" if os.path.lexists(path) else None
    return target.removeprefix(f"{MAPPER}/") if target.startswith(f"{MAPPER}/{MAPPING_PREFIX}") else ""


def _group(
    group: Group, members: list[MemberFacts], host: HostDevices, found: Mapping[str, mappings.Mapping]
) -> GroupFacts:
    states, misleading, volumes = {}, set(), {}
    sizes: dict[int, int] = {}
    devices = {device.number: device for device in host.devices}
    for volume in group.logical_volumes:
        logical, top = found.get(volume.logical_name), found.get(volume.name)
        top = top if top and top.uuid == volume.uuid else None
        if not logical or logical.uuid != volume.logical_uuid or 0 in logical.lower:
            states[volume.number] = SliceState.INACTIVE
        else:
            states[volume.number] = SliceState.OPEN if top else SliceState.CLOSED
            sizes |= {volume.number: top.size} if top else {}
            if volume.encrypted and logical.number in devices:
                volumes[volume.number] = as_volume(devices[logical.number])
        if mappings.node_number(volume.name) != (top.number if top else 0):
            misleading.add(volume.number)
    return GroupFacts(
        group=group, members=members, slices=states, sizes=sizes, misleading=misleading, logical_volumes=volumes
    )


def _is_busy(volume: Slice, history: History, found: Mapping[str, mappings.Mapping]) -> bool:
    record, mapping = history.volumes.get(volume.identity), found.get(volume.name)
    try:
        return bool(record and record.is_unwritten_replacement and mapping and device_mapper.open_count(mapping.number))
    except OSError:
        return True  # the next pass finds out


def _drives(host: HostDevices, members: Sequence[Marks], in_use: Sequence[BlockDevice]) -> list[BlockDevice]:
    """Those that may be members. A multipath device stands for its paths."""
    paths = {number for device in host.devices if device.type == "mpath" for number in device.below}
    names = {device.name for device in in_use}
    return [
        device
        for device in host.devices
        if device.number and device.size and device.number not in paths
        if device.name in names or any(agree(marks, device.marks) for marks in members)
    ]


def _version(drive: BlockDevice, now: float) -> Hashable:
    """Changes when its label may have. Tenants write all the time to a drive that has volumes, but not there."""
    try:
        held = os.listdir(f"{drive.folder}/holders")
        return (
            (attribute(drive.folder, "diskseq"), drive.marks)
            if held
            else (activity(drive), now // max(look_again_after(drive), 60))
        )
    except OSError:
        return None


def _members(
    config: Config, group: Group, host: HostDevices, drives: Sequence[BlockDevice], read: _Read, slow: bool
) -> list[MemberFacts]:
    """A cloud machine's drives may come back from a stop reading as noise, just as they did when they were new."""
    if (source := source_of(config, group)) and source[2].wipes_unknown_data:
        noisy = (name for name, found in read.items() if isinstance(found, lvm.Contents) and found.noise)
        read = {**read, **dict.fromkeys(noisy, lvm.Contents(blank=True))}
    return [_find(member, host, drives, read, slow) for member in group.members]


def _find(member: Member, host: HostDevices, drives: Sequence[BlockDevice], read: _Read, slow: bool) -> MemberFacts:
    labelled = [d for d in drives if isinstance(found := read[d.name], lvm.Contents) and found.label == member.label]
    if len(labelled) > 1 and len(labelled := [each for each in labelled if agree(member.marks, each.marks)]) != 1:
        return MemberFacts(member, Presence.CLONED)
    if labelled:
        return MemberFacts(member, Presence.LABELLED, _device(host, labelled[0]))
    if slow:
        return MemberFacts(member, Presence.SLOW)
    for drive in drives:
        if agree(member.marks, drive.marks, same_slot=not host.duplicated.isdisjoint(drive.marks)):
            return MemberFacts(member, _presence(read[drive.name]), _device(host, drive))
    return MemberFacts(member, Presence.ABSENT)


def _presence(found: lvm.Contents | Exception | Late) -> Presence:
    if not isinstance(found, lvm.Contents):
        return Presence.UNREADABLE
    return Presence.BLANK if found.blank else Presence.TORN if found.torn else Presence.OVERWRITTEN


def _device(host: HostDevices, drive: BlockDevice) -> Device:
    return Device(node=host.sysfs.node(drive), number=drive.number, marks=drive.marks, size=drive.size)
