"""Pairs each PV with the entry at its path, which gives the facts about each volume."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from agent.model.lifecycle import History, Record
from agent.model.marks import KnownVolumes, agree
from agent.model.ownership import labelled_for, pinned_to, published_on
from agent.model.volume import Entry, Volume
from agent.plan.facts import Snapshot, VolumeFacts
from agent.plan.overlaps import mark_overlaps
from common.contract.volume import PersistentVolume


def identified(
    entries: Sequence[Entry], history: History, pvs: Iterable[PersistentVolume], duplicated: Collection[str] = ()
) -> list[Entry]:
    """The entries, with each volume under the identity by which it is already known."""
    known = KnownVolumes.of(history, pvs)

    def identify(entry: Entry) -> Entry:
        if not (volume := entry.volume):
            return entry
        identity = known.identify(volume.identity, volume.marks, duplicated)
        return entry if identity == volume.identity else replace(entry, volume=replace(volume, identity=identity))

    return [identify(entry) for entry in entries]


def ownership(snapshot: Snapshot) -> Callable[[PersistentVolume], bool]:
    """A test for this installation's PVs. One of upstream's at an entry's path passes, even with a renamed class."""
    node, classes = snapshot.node, snapshot.config.classes
    paths = {entry.host_path for entry in snapshot.entries if entry.volume and not entry.skip}

    def is_ours(pv: PersistentVolume) -> bool:
        if not published_on(node, pv):
            return False
        if pv.uid in snapshot.history.pvs:
            return True
        if labelled_for(node, pv):
            return pv.storage_class in classes
        return pinned_to(node, pv) and (pv.storage_class in classes or pv.path in paths)

    return is_ours


def pair(snapshot: Snapshot, records: Mapping[str, Record]) -> list[VolumeFacts]:
    """The facts for each of our PVs, each other PV at an entry's path, and each entry that has no PV."""
    is_ours = ownership(snapshot)
    entries_at: dict[str, list[Entry]] = defaultdict(list)
    for entry in snapshot.entries:
        entries_at[entry.host_path].append(entry)
    pvs_of: dict[str, list[PersistentVolume]] = defaultdict(list)
    for pv in snapshot.pvs:
        pvs_of[snapshot.identity_of(pv)].append(pv)

    present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
    missing = {identity: record for identity, record in records.items() if record.has_data and identity not in present}

    shares_drive = _shares_drive(missing)

    def facts(path: str, entry: Entry | None, pv: PersistentVolume | None) -> VolumeFacts:
        identity = entry.volume.identity if entry and entry.volume else None
        settings = snapshot.config.classes.get(pv.storage_class) if pv else None
        shared_with = shares_drive(entry.volume) if entry and entry.volume else {}
        siblings = (other for each in (identity, *shared_with) if each for other in pvs_of[each] if other is not pv)
        return VolumeFacts(
            snapshot=snapshot,
            path=path,
            entry=entry,
            pv=pv,
            ours=not pv or is_ours(pv),
            record=records.get(identity) if identity else None,
            pv_record=records.get(snapshot.identity_of(pv)) if pv else None,
            misplaced=settings is not None and all(posixpath.dirname(path) != s.host_dir for s in settings.sources),
            shares_drive_with=shared_with,
            siblings=tuple(siblings),
            last_sample=snapshot.samples.get(entry.volume.marks) if entry and entry.volume else None,
            missing=missing,
        )

    volumes = []
    for pv in snapshot.pvs:
        path = posixpath.normpath(pv.path)
        if path in entries_at or is_ours(pv):
            # Classes that share a folder each have an entry at this path.
            best = sorted(entries_at.get(path, ()), key=lambda e: (bool(e.skip), e.storage_class != pv.storage_class))
            volumes.append(facts(path, best[0] if best else None, pv))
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
            if lies_in(missing[identity], volume)
            or any(agree(missing[identity].marks, each) for each in volume.lies_on)
        }

    return find


def lies_in(record: Record, volume: Volume) -> bool:
    """Whether all of the recorded volume is on that one."""
    return any(agree(marks, volume.marks) for marks in record.lies_on)
