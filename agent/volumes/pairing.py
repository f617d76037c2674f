"""Pairs the node's entries with its PVs and records, and gathers the facts about each.

Of two entries that overlap, such as a drive and its partition, only the one with more to lose is a volume.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum, auto

from agent.ledger.history import History
from agent.model.marks import agree, lasting
from agent.model.pvs import labelled_for, pinned_to, published_on
from agent.model.volume import BLOCK, Entry, Marks, Volume
from agent.volumes.facts import Snapshot, VolumeFacts
from agent.volumes.record import Record
from common.contract.volume import PersistentVolume


def identified(
    entries: Sequence[Entry], history: History, pvs: Iterable[PersistentVolume], duplicated: Collection[str] = ()
) -> list[Entry]:
    """The entries, with each volume under the identity by which it is already known."""
    known = history.known_volumes(pvs)

    def identify(entry: Entry) -> Entry:
        if not (volume := entry.volume):
            return entry
        identity = known.identify(volume.identity, volume.marks, duplicated)
        return entry if identity == volume.identity else replace(entry, volume=replace(volume, identity=identity))

    return [identify(entry) for entry in entries]


def ownership(snapshot: Snapshot) -> Callable[[PersistentVolume], bool]:
    """Returns a test for whether this installation may change a PV.

    A PV from upstream passes if it is at an entry's path, even if its class was renamed. So does a PV of an earlier
    installation, once it is Released and nobody else has begun to wipe it.
    """
    node, classes = snapshot.node, snapshot.config.classes
    paths = {entry.host_path for entry in snapshot.entries if entry.volume and not entry.skip}

    def is_ours(pv: PersistentVolume) -> bool:
        if not published_on(node, pv):
            return False
        if pv.uid in snapshot.history.pvs:
            return True
        if labelled_for(node, pv):
            return pv.storage_class in classes or (pv.uid in snapshot.abandoned and pv.path in paths)
        return pinned_to(node, pv) and (pv.storage_class in classes or pv.path in paths)

    return is_ours


def pair(snapshot: Snapshot) -> list[VolumeFacts]:
    """The facts for each of our PVs, each other PV at an entry's path, and each entry that has no PV."""
    is_ours, records = ownership(snapshot), snapshot.history.volumes
    entries_at: dict[str, list[Entry]] = defaultdict(list)
    for entry in snapshot.entries:
        entries_at[entry.host_path].append(entry)
    pvs_of: dict[str, list[PersistentVolume]] = defaultdict(list)
    for pv in snapshot.pvs:
        pvs_of[snapshot.identity_of(pv)].append(pv)

    present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
    missing = {identity: record for identity, record in records.items() if record.is_used and identity not in present}

    shares_drive = _shares_drive(missing)
    folders = {name: {each.host_dir for each in settings.sources} for name, settings in snapshot.config.classes.items()}

    def facts(path: str, entry: Entry | None, pv: PersistentVolume | None) -> VolumeFacts:
        identity = entry.volume.identity if entry and entry.volume else None
        its_folders = folders.get(pv.storage_class) if pv else None
        claim = snapshot.claims.get(pv.claim_uid) if pv else None
        shared_with = shares_drive(entry.volume) if missing and entry and entry.volume else {}
        siblings = [other for each in (identity, *shared_with) if each for other in pvs_of[each] if other is not pv]
        return VolumeFacts(
            snapshot=snapshot,
            path=path,
            entry=entry,
            pv=pv,
            ours=not pv or is_ours(pv),
            record=records.get(identity) if identity else None,
            own_record=records.get(snapshot.identity_of(pv)) if pv else None,
            pv_record=snapshot.history.pvs.get(pv.uid) if pv else None,
            misplaced=its_folders is not None and posixpath.dirname(path) not in its_folders,
            shares_drive_with=shared_with,
            siblings=tuple(siblings),
            last_sample=snapshot.samples.get(entry.volume.marks) if entry and entry.volume else None,
            missing=missing,
            growing_claim=claim if pv and claim and claim.size > pv.capacity else None,
        )

    volumes = []
    for pv in snapshot.pvs:
        path = posixpath.normpath(pv.path)
        if path in entries_at or is_ours(pv):
            # Classes that share a folder each have an entry at this path.
            here = entries_at.get(path, ())
            best = min(here, key=lambda e: (bool(e.skip), e.storage_class != pv.storage_class), default=None)
            volumes.append(facts(path, best, pv))
    paired = {id(each.entry) for each in volumes}
    volumes += [facts(entry.host_path, entry, None) for entry in snapshot.entries if id(entry) not in paired]
    return mark_overlaps(volumes)


def _shares_drive(missing: Mapping[str, Record]) -> Callable[[Volume], dict[str, Record]]:
    """Finds the missing volumes whose data a volume would show, as a device shows that of a filesystem on it."""
    with_mark: dict[str, set[str]] = defaultdict(set)
    for identity, record in missing.items():
        for marks in (record.marks, *record.lies_on):
            for mark in marks:
                with_mark[mark].add(identity)

    def find(volume: Volume) -> dict[str, Record]:
        near = {each for marks in (volume.marks, *volume.lies_on) for mark in marks for each in with_mark.get(mark, ())}
        return {
            identity: missing[identity]
            for identity in sorted(near)
            if lies_in(missing[identity], volume.marks)
            or any(agree(missing[identity].marks, each) for each in volume.lies_on)
        }

    return find


def lies_in(record: Record, marks: Marks) -> bool:
    """Whether the recorded volume lies wholly on the one with those marks, as a filesystem does on its device."""
    return any(agree(each, marks) for each in record.lies_on)


class Precedence(IntEnum):
    """From the most to lose to the least."""

    IN_USE = auto()  # bound, or under a PV that is not ours
    RETAINED = auto()
    IN_USE_BY_PV_OF_OTHER_VOLUME = auto()
    RESERVED = auto()
    DUE_FOR_A_WIPE = auto()
    AVAILABLE = auto()
    UNDER_PV_OF_OTHER_VOLUME = auto()
    UNDER_MISPLACED_PV = auto()
    PUBLISHED_HERE_BEFORE = auto()
    NEW = auto()


def mark_overlaps(volumes: list[VolumeFacts]) -> list[VolumeFacts]:
    """The same volumes in order of precedence, each loser with the winner's path in `overlaps`.

    Two volumes may each use a part of one thing, but not the whole and a part.
    """
    whole: dict[object, str] = {}  # what is used, with the path of its first user
    in_part: dict[object, str] = {}
    marked = []
    for facts in sorted(volumes, key=_sort_key):
        if facts.entry and (volume := facts.entry.volume) and (facts.pv or not facts.entry.skip):
            names = (facts.path, volume.identity, _name(volume))
            own, around = itself(volume), tuple(containers(volume))
            if winner := next(filter(None, map(whole.get, (*names, *around, own))), in_part.get(own)):
                facts = replace(facts, overlaps=winner)
            # A loser that has a tenant is still in use, so it goes on standing in the way of others.
            if not winner or (facts.pv and (facts.pv.claim_uid or not facts.ours)):
                for key in (*names, own):
                    whole.setdefault(key, facts.path)
                for key in around:
                    in_part.setdefault(key, facts.path)
        marked.append(facts)
    return marked


def _sort_key(facts: VolumeFacts) -> tuple[Precedence, str, str]:
    tie_breaker = facts.pv.name if facts.pv else facts.entry.storage_class if facts.entry else ""
    return _precedence(facts), facts.path, tie_breaker


def _precedence(facts: VolumeFacts) -> Precedence:
    if (pv := facts.pv) is None:
        return Precedence.PUBLISHED_HERE_BEFORE if facts.record and facts.record.path == facts.path else Precedence.NEW
    if not facts.ours or (pv.claim_uid and not pv.released):
        return Precedence.IN_USE if facts.same_volume else Precedence.IN_USE_BY_PV_OF_OTHER_VOLUME
    if facts.misplaced:
        return Precedence.UNDER_MISPLACED_PV
    if not facts.same_volume:
        return Precedence.UNDER_PV_OF_OTHER_VOLUME
    if pv.released:
        return Precedence.DUE_FOR_A_WIPE if pv.policy == "Delete" else Precedence.RETAINED
    return Precedence.AVAILABLE if pv.unclaimed else Precedence.RESERVED


def _name(volume: Volume) -> object:
    """The marks without the slot, because two devices that differ only in their slots may be two paths to one drive."""
    return (len(volume.marks) > 1 and tuple(lasting(volume.marks))) or volume.marks


def itself(volume: Volume) -> object:
    """The volume, in the terms of `containers`."""
    return volume.device if volume.kind == BLOCK else (volume.filesystem, volume.root)


def containers(volume: Volume) -> Iterator[object]:
    """Each thing that the volume is a part of: devices by number, and folders of a filesystem."""
    yield from volume.below
    if volume.kind != BLOCK:
        if volume.device:
            yield volume.device
        folder = volume.root
        while folder != (folder := posixpath.dirname(folder)):
            yield volume.filesystem, folder
