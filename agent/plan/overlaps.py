"""Of two entries that overlap, such as a drive and its partition, only the one with more to lose is a volume."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum, auto

from agent.model.volume import BLOCK, WEAK, Volume
from agent.plan.facts import VolumeFacts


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
    """The same volumes in order of precedence, each loser with the winner's path in `overlaps`."""
    occupied: dict[object, str] = {}
    marked = []
    for facts in sorted(volumes, key=_sort_key):
        if facts.entry and (volume := facts.volume) and (facts.pv or not facts.entry.skip):
            if winner := next((occupied[key] for key in _conflicts(facts.path, volume) if key in occupied), ""):
                facts = replace(facts, overlaps=winner)
            # A loser that has a tenant is still in use, so it goes on standing in the way of others.
            if not winner or (facts.pv and (facts.pv.claim_uid or not facts.ours)):
                for key in _occupies(facts.path, volume):
                    occupied.setdefault(key, facts.path)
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


def _occupies(path: str, volume: Volume) -> Iterator[object]:
    """What a volume uses. Two volumes may each use a part of one thing, but not the whole and a part."""
    yield from (("whole", path), ("whole", volume.identity), ("whole", _name(volume)), ("whole", _itself(volume)))
    yield from (("part", container) for container in _containers(volume))


def _conflicts(path: str, volume: Volume) -> Iterator[object]:
    """What no other volume may use."""
    yield from (("whole", path), ("whole", volume.identity), ("whole", _name(volume)))
    yield from (("whole", container) for container in _containers(volume))
    yield from (("whole", _itself(volume)), ("part", _itself(volume)))


def _name(volume: Volume) -> object:
    """Two drives that differ only in their slots may be two paths to one."""
    return tuple(mark for mark in volume.marks if not mark.startswith(WEAK)) or volume.marks


def _itself(volume: Volume) -> object:
    return volume.device if volume.kind == BLOCK else (volume.filesystem, volume.root)


def _containers(volume: Volume) -> Iterator[object]:
    """Each thing that the volume is a part of: devices by number, and folders of a filesystem."""
    yield from volume.below
    if volume.kind != BLOCK:
        if volume.device:
            yield volume.device
        folder = volume.root
        while folder != (folder := posixpath.dirname(folder)):
            yield volume.filesystem, folder
