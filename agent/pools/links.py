"""Gives each slice the name of its link. A PV's path cannot change, so the PVs decide, and not the drives.

Two groups can have the same stem on their drives, as when one was built while the other had dropped out. The name that
a slice has in the ledger may also be lost with that.
"""

import itertools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from agent.pools.facts import GroupFacts, NodeFacts, SliceState, source_of
from agent.pools.record import Group, Slice, Stage
from agent.volumes.eligibility import is_free, original_of
from common.contract.volume import PersistentVolume


class _Place(NamedTuple):
    facts: GroupFacts
    volume: Slice

    @property
    def path(self) -> str:
        return self.facts.group.path_of(self.volume)


def relinked(node: NodeFacts) -> dict[str, Group]:
    """The groups, each with the names that its links are to have."""
    ready = [facts for facts in node.groups.values() if facts.group.stage is Stage.READY]
    if _nothing_is_disputed(node, ready):
        return {name: facts.group for name, facts in node.groups.items()}
    places = {volume.identity: _Place(facts, volume) for facts in ready for volume in facts.group.slices}
    pvs = {posixpath.normpath(pv.path): pv for pv in node.pvs}
    staying = ((identity, place.path) for identity, place in places.items())
    wishes = [
        *_originals(node, places),
        *_named_by_pvs(node, places),
        *((identity, path) for identity, path in staying if path not in pvs or _may_stay(node, identity, pvs[path])),
    ]
    paths: dict[str, str] = {}
    taken: set[str] = set()
    for identity, path in wishes:
        if identity not in paths and path not in taken and _may_link(node, places[identity], path):
            paths[identity] = path
            taken.add(path)
    taken |= {*pvs, *node.others_paths}
    for identity in (each for each in places if each not in paths):
        paths[identity] = next(path for path in _spare_paths(node, places[identity]) if path not in taken)
        taken.add(paths[identity])
    named = {facts.group.name: _with_paths(facts.group, paths) for facts in ready}
    return {name: named.get(name, facts.group) for name, facts in node.groups.items()}


def _nothing_is_disputed(node: NodeFacts, ready: Sequence[GroupFacts]) -> bool:
    """As in nearly every pass: each slice has a path of its own, and is the volume of the PV that is there, if any."""
    at = {facts.group.path_of(volume): volume.identity for facts in ready for volume in facts.group.slices}
    identities = set(at.values())
    if len(at) < sum(len(facts.group.slices) for facts in ready) or any(r.original for r in node.history.pvs.values()):
        return False
    named = ((pv.path, node.history.identity_of(pv)) for pv in node.pvs)
    return all(
        at.get(path) == identity or not (identity in identities or posixpath.normpath(path) in at)
        for path, identity in named
    )


def _originals(node: NodeFacts, places: dict[str, _Place]) -> Iterator[tuple[str, str]]:
    """A slice takes its path back from a blank one that replaced it, as soon as no pod has that one open."""
    for pv in node.pvs:
        if original := places.get(original_of(pv, node.history, node.pvs)):
            replacement = places.get(node.history.identity_of(pv))
            busy = replacement and replacement.volume.number in replacement.facts.busy_replacements
            if original.path == pv.path or (
                original.facts.slices[original.volume.number] is SliceState.OPEN and not busy
            ):
                yield original.volume.identity, pv.path


def _named_by_pvs(node: NodeFacts, places: dict[str, _Place]) -> Iterator[tuple[str, str]]:
    """Of several PVs for one slice, a bound one wins. A PV from a backup does not draw it away from a later tenant."""
    named = [(pv, place) for pv in node.pvs if (place := places.get(node.history.identity_of(pv)))]
    for pv, place in sorted(named, key=lambda pair: (pair[0].phase != "Bound", pair[0].path != pair[1].path)):
        if pv.path == place.path or _may_stay(node, place.volume.identity, pv):
            yield place.volume.identity, pv.path


def _may_stay(node: NodeFacts, identity: str, pv: PersistentVolume) -> bool:
    """Whether the slice has nothing on it but what that PV's claim put there. Only a new one has no record."""
    record = node.history.volumes.get(identity)
    named = node.history.identity_of(pv)
    if not named or record is None or record.pv_uid == pv.uid:
        return True
    if named == identity:
        return pv.claim in record.claims or is_free(record, None)
    # A claim is also recorded if its PV, which is for another volume, merely had this one at its path for a moment.
    return record.claims == (pv.claim,) and record.claim == pv.claim


def _may_link(node: NodeFacts, place: _Place, path: str) -> bool:
    if path == place.path:
        return True
    source, (folder, name) = source_of(node.config, place.facts.group), posixpath.split(path)
    in_its_class = source is not None and folder == source[2].host_dir and source[2].includes(name)
    return in_its_class and path not in node.others_paths


def _spare_paths(node: NodeFacts, place: _Place) -> Iterator[str]:
    group = place.facts.group
    being_built = {each.stem for each in node.history.groups.values() if each.stage is Stage.BUILDING}
    stems = (f"{group.stem.rpartition('-')[0]}-{number}" for number in itertools.count())
    return (f"{group.host_dir}/{stem}-{place.volume.number}" for stem in stems if stem not in being_built)


def _with_paths(group: Group, paths: dict[str, str]) -> Group:
    links = ((volume, posixpath.basename(paths[volume.identity])) for volume in group.slices)
    return replace(group, slices=tuple(v if v.link == link else replace(v, link=link) for v, link in links))
