"""Pairs the attached drives with their records, and names those that have none."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from agent.model.drive import AttachedDrive, DriveRecord
from agent.model.marks import agree, as_mark, lasting, merged
from agent.model.volume import Entry, Marks, Volume
from common.contract import names

# From the surest to the least sure, so that of two drives with one serial each keeps its own record.
_FITS: tuple[Callable[[Marks, AttachedDrive], bool], ...] = (
    lambda recorded, drive: set(drive.marks) <= set(recorded) and agree(recorded, drive.marks),
    lambda recorded, drive: agree(recorded, drive.marks, same_slot=drive.ambiguous),
)


def name_drives(
    node_name: str, records: Mapping[str, DriveRecord], attached: Sequence[AttachedDrive]
) -> dict[str, AttachedDrive]:
    named: dict[str, AttachedDrive] = {}
    for fits in _FITS:
        unnamed = []
        for drive in attached:
            fitting = (name for name, record in records.items() if name not in named and fits(record.marks, drive))
            if name := next(fitting, None):
                named[name] = drive
            else:
                unnamed.append(drive)
        attached = unnamed
    for drive in attached:
        named[_free_name(node_name, drive, {*named, *records})] = drive
    return named


def renamed(node_name: str, records: Mapping[str, DriveRecord], foreign: Collection[str]) -> dict[str, DriveRecord]:
    """With new names for the `foreign` ones, which were made for another Node. No request to erase carries over."""
    result = {name: record for name, record in records.items() if name not in foreign}
    for record in (records[name] for name in records if name in foreign):
        drive = AttachedDrive(drive=record.drive, marks=record.marks, size=record.size, node=record.node)
        spec = replace(record.spec, erase="", forget="")
        result[_free_name(node_name, drive, {*result, *foreign})] = replace(
            record, spec=spec, uid="", generation=0, token=""
        )
    return result


def described(record: DriveRecord, drive: AttachedDrive) -> DriveRecord:
    """With what will tell of the drive once it has gone."""
    return replace(record, marks=merged(record.marks, drive.marks), drive=drive.drive, node=drive.node, size=drive.size)


def stand_in_marks(volume: Volume) -> Marks:
    return (as_mark(volume.filesystem),)


def stand_ins(entries: Iterable[Entry]) -> list[AttachedDrive]:
    """One for each filesystem that has no device, such as tmpfs or ZFS."""
    volumes = {entry.volume.filesystem: entry.volume for entry in entries if entry.volume and not entry.volume.device}
    return [AttachedDrive(drive=each.drive, marks=stand_in_marks(each), size=each.size) for each in volumes.values()]


def _free_name(node_name: str, drive: AttachedDrive, taken: Collection[str]) -> str:
    name = _name(node_name, drive, *(drive.marks if drive.ambiguous else lasting(drive.marks) or drive.marks))
    return _name(node_name, drive, *drive.marks, drive.node) if name in taken else name


def _name(node_name: str, drive: AttachedDrive, *marks: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", f"{node_name[:40]}-{(drive.drive.serial or drive.drive.kind)[-20:]}".lower())
    return f"{readable.strip('-')}-{names.digest(node_name, *marks)[:8]}"
