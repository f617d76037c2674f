"""Pairs the attached drives with their records, and works out which volumes are on which drive. It has no effects."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from agent.drives.record import WHOLE, AttachedDrive, DriveRecord, Placement, Withheld
from agent.model.marks import agree, as_mark, lasting, marks_of_drive, merged
from agent.model.volume import BLOCK, WEAK, Entry, Marks, Volume
from agent.pools.record import PoolSpace
from agent.volumes.actions import Step
from agent.volumes.facts import VolumeFacts
from agent.volumes.record import Record
from common.contract import names
from common.contract.conditions import Condition, Health
from common.contract.drive import DriveHealth
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen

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


class Layout:
    """Finds the drives under a volume."""

    def __init__(
        self,
        drives: Mapping[str, AttachedDrive],
        placements: Mapping[int, Sequence[Placement]],
        marks: Mapping[int, Marks],
    ) -> None:
        """`placements` and `marks` are those of each block device, by its number."""
        self._placements = placements
        self._names = {drive.number or drive.marks: name for name, drive in drives.items()}
        self._marks_on: dict[str, set[str]] = defaultdict(set)
        for number, places in placements.items():
            for place in (each for each in places if each.drive in self._names):
                self._marks_on[self._names[place.drive]].update(marks.get(number, ()))

    def marks_on(self, name: str, record: DriveRecord) -> Marks:
        """All that a PV may know that drive by: its own marks, and those of its devices and its volumes."""
        return tuple(sorted({*record.marks, *self._marks_on.get(name, ()), *map(as_mark, record.volumes)}))

    def under(self, volume: Volume) -> list[tuple[str, Placement]]:
        if not volume.device:
            name = self._names.get(stand_in_marks(volume))
            return [(name, Placement(0, WHOLE, alone=False))] if name else []
        return self.under_device(volume.device)

    def under_device(self, number: int) -> list[tuple[str, Placement]]:
        return [(self._names[p.drive], p) for p in self._placements.get(number, ()) if p.drive in self._names]


def withhold(
    entries: tuple[Entry, ...], layout: Layout, records: Mapping[str, DriveRecord], erasing: Collection[str]
) -> tuple[Entry, ...]:
    """The entries, with each one marked that lies on a drive which is out of service or failing."""
    unfit = {name: record for name, record in records.items() if record.is_unfit or name in erasing}

    def marked(entry: Entry, volume: Volume) -> Entry:
        # If sysfs has not told yet where the volume lies, the ledger may.
        drives = {name for name, _ in layout.under(volume)} or {
            name
            for name, record in unfit.items()
            if volume.identity in record.volumes or agree(record.marks, marks_of_drive(volume.marks))
        }
        for name in sorted(drives & unfit.keys()):
            record = unfit[name]
            if record.health.code == DriveHealth.FAILING:
                warning = Condition(Health.FAILING, f"its drive {name} warns that {record.health.message}")
                entry = replace(entry, drive_warning=warning, withheld=entry.withheld or Withheld.FAILING)
            if (record.out_of_service or name in erasing) and entry.withheld is not Withheld.RETIRING:
                entry = replace(entry, withheld=Withheld.RETIRING if record.spec.retire else Withheld.CORDONED)
        return entry

    return tuple(marked(entry, entry.volume) if entry.volume else entry for entry in entries) if unfit else entries


@frozen(kw_only=True)
class Usage:
    """What is on one drive."""

    record: DriveRecord
    steps: Sequence[Step]  # of the entries that lie on it
    pvs: Sequence[PersistentVolume]  # those that stand for one of its volumes, or lead to it
    volumes: Mapping[str, Record]  # the ledger's records of its volumes, by identity
    pools: Sequence[PoolSpace] = ()  # the on-demand pools that it is in, which may have no volume


def usage_of(
    records: Mapping[str, DriveRecord],
    layout: Layout,
    steps: Sequence[Step],
    volumes: Mapping[str, Record],
    pools: Sequence[PoolSpace],
    boot_id: str,
) -> dict[str, Usage]:
    """By the drive's name, with its record brought up to date."""
    lying_on: dict[str, list[tuple[Step, Placement]]] = defaultdict(list)
    pvs_of: dict[str, list[PersistentVolume]] = defaultdict(list)
    for step in steps:
        facts = step.facts
        for name, placement in layout.under(facts.volume) if facts.volume else ():
            lying_on[name].append((step, placement))
        if facts.pv and (identity := facts.snapshot.identity_of(facts.pv)):
            pvs_of[identity].append(facts.pv)

    pooled: dict[str, list[tuple[PoolSpace, Placement]]] = defaultdict(list)
    for pool in pools:
        for name, placement in (each for device in pool.devices for each in layout.under_device(device)):
            pooled[name].append((pool, placement))

    usages = {}
    for name, record in records.items():
        unfinished = {i for i in record.volumes if i in pvs_of or (i in volumes and not volumes[i].is_idle)}
        record = _with_volumes(record, lying_on[name], pooled[name], unfinished, boot_id)
        on_it = list({id(step): step for step, _ in lying_on[name]}.values())
        identities = {*record.volumes, *(step.facts.volume.identity for step in on_it if step.facts.volume)}
        pvs = [pv for identity in identities for pv in pvs_of.get(identity, ())]
        pvs += [step.facts.pv for step in on_it if step.facts.pv]
        usages[name] = Usage(
            record=record,
            steps=on_it,
            pvs=sorted({pv.name: pv for pv in pvs}.values(), key=lambda pv: pv.name),
            volumes={identity: volumes[identity] for identity in sorted(identities) if identity in volumes},
            pools=[pool for pool, _ in pooled[name]],
        )
    return usages


def _with_volumes(
    record: DriveRecord,
    lying_on: Sequence[tuple[Step, Placement]],
    pooled: Sequence[tuple[PoolSpace, Placement]],
    unfinished: set[str],
    boot_id: str,
) -> DriveRecord:
    """A pool counts as a volume, so that its drive is known to be the agent's while the pool is empty."""
    served: dict[str, tuple[int, ...]] = {f"pool:{pool.name}": (at.start,) if at.alone else () for pool, at in pooled}
    others: set[int] = set()  # the parts that now have some other volume
    for step, placement in lying_on:
        facts = step.facts
        assert facts.volume
        identity = facts.volume.identity
        if not facts.ours or facts.overlaps or not (facts.same_volume or identity in record.volumes):
            others.add(placement.start)
            continue
        own = (placement.start,) if placement.alone and _fills_its_device(facts) else ()
        served[identity] = tuple(sorted({*served.get(identity, ()), *own}))
    if served:
        record = replace(record, boot_id=boot_id if all(mark.startswith(WEAK) for mark in record.marks) else "")

    # While a drive is in service, an operator may take a part of it back. One that is cordoned is unmounted bit by bit.
    remembered = record.volumes.keys() if record.out_of_service or not served else unfinished
    taken = others | {start for starts in served.values() for start in starts}
    absent = {
        identity: tuple(start for start in record.volumes[identity] if not _overlaps(start, taken))
        for identity in sorted(remembered - served.keys())
    }
    return replace(record, volumes=absent | served)


def _fills_its_device(facts: VolumeFacts) -> bool:
    """A folder of a filesystem may have other files beside it, and another node may be using a shared volume."""
    assert facts.volume
    return (facts.volume.kind == BLOCK or facts.volume.root == "/") and not facts.settings.shared


def _overlaps(start: int, others: set[int]) -> bool:
    return start in others or WHOLE in others or (start == WHOLE and bool(others))
