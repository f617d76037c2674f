"""Pairs each PV with what is at its path, and settles which of two overlapping entries is the volume."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from agent.config.model import ClassSettings
from agent.host.disk import BLOCK, Disk, Entry, Skip
from agent.plan.learn import GATE
from agent.plan.records import Record
from agent.plan.world import Question, Rivals, Vacancy, World
from common.contract.volume import PersistentVolume

T = TypeVar("T")


class Unknown(Exception):
    """The decision needs a fact that has not been observed."""

    def __init__(self, question: Question) -> None:
        self.question = question


class Unreadable(Exception):
    def __init__(self, skip: Skip) -> None:
        self.skip = skip


@dataclass(frozen=True, slots=True)
class Slot:
    """A PV, an entry, or both at one path."""

    world: World
    path: str
    entry: Entry | None
    pv: PersistentVolume | None = None
    ours: bool = True  # of the PV: this installation may change it
    record: Record | None = None  # of the disk that is there now
    misplaced: bool = False  # the PV's path is outside its class's folder
    overlaps: str = ""  # the host path of the volume that has the better right to this disk
    twins: tuple[PersistentVolume, ...] = ()  # other PVs of this node that stand for the disk that is here

    @property
    def key(self) -> str:
        return f"{self.path}\0{self.pv.name if self.pv else ''}"

    @property
    def disk(self) -> Disk | None:
        return self.entry.disk if self.entry else None

    @property
    def settings(self) -> ClassSettings:
        assert self.entry
        return self.world.config.classes[self.entry.storage_class]

    @property
    def same(self) -> bool:
        """The disk here is the one that the PV stands for, or there is no telling otherwise."""
        if not (self.pv and self.disk):
            return False
        if self.world.identity_of(self.pv) in ("", self.disk.identity):
            return True
        return bool(self.pv.claim_uid) and not self.settings.verify_disk_identity  # an unclaimed PV is just replaced

    @property
    def blank(self) -> bool:
        if self.disk and self.disk.kind == BLOCK and self.record and self.record.bound:
            return False  # a tenant may have written anywhere
        return _read(_known(self.world.facts.blank, self.path, "blank"))

    @property
    def unwritten(self) -> bool:
        """A device whose PV went unseen may have had a tenant who wrote only between its ends, so all of it is read."""
        disk, record = self.disk, self.record
        if not (disk and disk.kind == BLOCK and record and record.state == "offered"):
            return True
        return disk.identity in self.world.not_created or _read(_known(self.world.facts.zero, self.path, "zero"))

    @property
    def surely_blank(self) -> bool:
        """For a decision that cannot wait until the disk is readable."""
        try:
            return self.blank
        except Unreadable:
            return False

    @property
    def vacancy(self) -> Vacancy:
        return _known(self.world.facts.vacancy, self.path, "vacancy")

    @property
    def rivals(self) -> Rivals:
        return _known(self.world.facts.rivals, self.path, "rivals") if self.settings.shared else Rivals()

    @property
    def stale(self) -> bool:
        """The ledger has seen a later state of things than this view of the PV."""
        if not (self.pv and self.record and self.pv.version < self.record.version):
            return False
        return _known(self.world.facts.current, self.pv.uid, "current") != self.pv.version


def _read(answer: bool | Skip) -> bool:
    if isinstance(answer, Skip):
        raise Unreadable(answer)
    return answer


def _known(answers: Mapping[str, T], key: str, question: Question) -> T:
    if key not in answers:
        raise Unknown(question)
    return answers[key]


def ownership(world: World, volumes: Sequence[PersistentVolume]) -> list[PersistentVolume]:
    """Those that are this installation's. One of upstream's at an entry's path is, even if its class was renamed."""
    node = world.node
    paths = {entry.host_path for entry in world.entries if entry.disk and not entry.skip}

    def is_ours(pv: PersistentVolume) -> bool:
        if not node.provisioned(pv):
            return False
        if pv.uid in world.history.volumes:
            return True
        if node.labelled(pv):
            return pv.storage_class in world.config.classes
        return node.pinned(pv) and (pv.storage_class in world.config.classes or pv.path in paths)

    return [pv for pv in volumes if is_ours(pv)]


def survey(world: World, ours: Sequence[PersistentVolume], records: Mapping[str, Record]) -> list[Slot]:
    our_uids = {pv.uid for pv in ours}
    entries: dict[str, list[Entry]] = defaultdict(list)
    for entry in world.entries:
        entries[entry.host_path].append(entry)
    standing_for: dict[str, list[PersistentVolume]] = defaultdict(list)
    for pv in world.volumes:
        standing_for[world.identity_of(pv)].append(pv)

    def slot(path: str, entry: Entry | None, pv: PersistentVolume | None) -> Slot:
        identity = entry.disk.identity if entry and entry.disk else None
        twins = tuple(other for other in standing_for[identity] if other is not pv) if identity else ()
        settings = world.config.classes.get(pv.storage_class) if pv else None
        misplaced = settings is not None and posixpath.dirname(path) != settings.host_dir
        record = records.get(identity) if identity else None
        return Slot(world, path, entry, pv, not pv or pv.uid in our_uids, record, misplaced, "", twins)

    slots = []
    for pv in world.volumes:
        path = posixpath.normpath(pv.path)
        if pv.uid in our_uids or path in entries:
            best = sorted(entries.get(path, ()), key=lambda e: (bool(e.skip), e.storage_class != pv.storage_class))
            slots.append(slot(path, best[0] if best else None, pv))
    paired = {id(each.entry) for each in slots}
    slots += [slot(entry.host_path, entry, None) for entry in world.entries if id(entry) not in paired]
    return _settle_overlaps(slots)


def _precedence(slot: Slot) -> tuple[int, str, str]:
    """Who has most to lose comes first."""
    pv = slot.pv
    if pv is None:
        rank = 8 if slot.record and slot.record.path == slot.path else 9
    elif not slot.ours or (pv.claim_uid and not pv.released):
        rank = 0 if slot.same else 2
    elif slot.misplaced or not slot.same:
        rank = 7 if slot.misplaced else 6
    elif pv.released:
        rank = 4 if pv.policy == "Delete" else 1
    else:
        rank = 5 if pv.claim in (None, GATE) else 3
    return rank, slot.path, pv.name if pv else slot.entry.storage_class if slot.entry else ""


def _settle_overlaps(slots: list[Slot]) -> list[Slot]:
    taken: dict[object, str] = {}
    settled = []
    for slot in sorted(slots, key=_precedence):
        if slot.entry and (disk := slot.disk) and (slot.pv or not slot.entry.skip):
            if winner := next((taken[mark] for mark in _clashes(slot.path, disk) if mark in taken), ""):
                slot = replace(slot, overlaps=winner)
            if not winner or (slot.pv and (slot.pv.claim_uid or not slot.ours)):  # losing does not evict a tenant
                for mark in _marks(slot.path, disk):
                    taken.setdefault(mark, slot.path)
        settled.append(slot)
    return settled


def _marks(path: str, disk: Disk) -> Iterator[object]:
    """What a volume occupies. Two volumes may each use a part of one thing, but not a whole and a part."""
    yield from (("whole", path), ("whole", disk.identity))
    yield from (("part", whole) for whole in _wholes(disk))
    yield "whole", disk.device if disk.kind == BLOCK else (disk.filesystem, disk.root)


def _clashes(path: str, disk: Disk) -> Iterator[object]:
    yield from (("whole", path), ("whole", disk.identity))
    yield from (("whole", whole) for whole in _wholes(disk))
    itself = disk.device if disk.kind == BLOCK else (disk.filesystem, disk.root)
    yield from (("whole", itself), ("part", itself))


def _wholes(disk: Disk) -> Iterator[object]:
    """Each thing that this one is a part of: devices by number, and folders of a filesystem."""
    yield from disk.below
    if disk.kind != BLOCK:
        if disk.device:
            yield disk.device
        folder = disk.root
        while folder != (folder := posixpath.dirname(folder)):
            yield disk.filesystem, folder
