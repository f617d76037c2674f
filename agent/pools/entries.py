"""Adds to the entries what a scan of the folders cannot tell: why a slice is not there, and what is out of date."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter

from agent.model.marks import as_mark
from agent.model.volume import Entry, Skip, SkipReason
from agent.pools.allocation import Allocation
from agent.pools.facts import GroupFacts, NodeFacts, SliceState, source_of
from agent.pools.plan import is_being_rekeyed, is_outdated, unchecked
from agent.pools.record import Prepared, Slice, Stage
from common.contract.conditions import Condition, Health
from common.runtime.frozen import frozen

_AS_SCANNED = attrgetter(*(each.name for each in fields(Entry) if each.name != "prepared"))


@frozen(kw_only=True)
class Standing:
    """How a group stands after a pass."""

    facts: GroupFacts
    problem: Skip | None = None  # why it stays inactive. With none, it is about to be active
    closing: bool = False  # the last checks before it is taken down are under way
    allocation: Allocation


def prepared_entries(
    scanned: Sequence[Entry],
    node: NodeFacts,
    standings: Sequence[Standing],
    old_links: Collection[str],
    slice_links: Collection[str],
    before: Sequence[Entry],
) -> tuple[Entry, ...]:
    """`old_links` are those to whole drives that are to be prepared, and `slice_links` those that lead to a slice.

    A slice that is unchanged keeps its entry from `before`, which is quicker both to get and to compare.
    """
    found = {(entry.storage_class, entry.host_path): entry for entry in scanned}
    last, own = {entry.host_path: entry for entry in before}, {}
    for entry, prepared in (pair for each in standings for pair in _slices(node, each, found)):
        old = last.get(entry.host_path, entry)
        is_unchanged = old.prepared == prepared and _AS_SCANNED(old) == _AS_SCANNED(entry)
        own[entry.storage_class, entry.host_path] = old if is_unchanged else replace(entry, prepared=prepared)
    members = {m.device.number: each.facts.group for each in standings for m in each.facts.members if m.device}

    def other(entry: Entry) -> Entry:
        prepare, volume = node.config.classes[entry.storage_class].prepare, entry.volume
        if entry.skip:
            return entry
        if entry.host_path in slice_links:
            if node.reading or node.unrecorded:
                return replace(entry, pending=True)
            return replace(entry, volume=None, skip=Skip(SkipReason.PREPARING, "its volume group is not ready"))
        if volume and (group := members.get(volume.device)):  # while that is inactive, nothing else shows the overlap
            problem = f"it is a drive of the volume group {group.name}"
            return replace(entry, skip=Skip(SkipReason.OVERLAP, problem, "remove it from the folder"))
        if prepare and (prepare.encrypt or entry.host_path in old_links):
            rebuilt_with = (entry.host_path,) if entry.host_path in old_links else ()
            return replace(entry, prepared=Prepared(rebuilt_with=rebuilt_with, too_weak=prepare.encrypt))
        return entry

    return (*(other(entry) for key, entry in found.items() if key not in own), *own.values())


def _slices(
    node: NodeFacts, standing: Standing, scanned: Mapping[tuple[str, str], Entry]
) -> Iterator[tuple[Entry, Prepared]]:
    group = standing.facts.group
    if group.stage is not Stage.READY or not (source := source_of(node.config, group)):
        return
    name, number, settings = source
    paths = tuple(group.path_of(volume) for volume in group.slices) if is_outdated(node, group) else ()
    too_weak = bool(settings.prepare and settings.prepare.encrypt and not group.layout.encrypt)
    waiting_for_check = unchecked(node, standing.facts)
    for volume in group.slices:
        host_path = group.path_of(volume)
        path = f"{settings.folder}/{volume.link}"
        bare = partial(Entry, storage_class=name, source=number, name=volume.link, host_path=host_path, path=path)
        entry = _slice(node, standing, volume, bare, scanned.get((name, host_path)))
        prepared = Prepared(
            slice=volume,
            rebuilt_with=paths,
            too_weak=too_weak,
            on_demand=group.layout.on_demand,
            wanted_by=standing.allocation.wanted.get(volume.number),
            growth_problem=standing.allocation.growth_problems.get(volume.identity, ""),
        )
        if (check := standing.facts.key_checks.get(volume.number)) and not is_being_rekeyed(node, volume):
            prepared = replace(prepared, key_problem=check.problem, recovery_problem=check.recovery_problem)
            if check.read_error:
                entry = replace(entry, fault=entry.fault or Condition(Health.FAILING, check.read_error))
        elif volume.number in waiting_for_check and standing.problem:
            prepared = replace(prepared, recovery_problem=standing.problem.problem)
        elif volume.number in waiting_for_check and not (entry.fault or entry.skip):
            entry = replace(entry, pending=True)
        yield entry, prepared


def _slice(
    node: NodeFacts, standing: Standing, volume: Slice, bare: Callable[..., Entry], scanned: Entry | None
) -> Entry:
    state, check = standing.facts.slices[volume.number], standing.facts.key_checks.get(volume.number)
    if scanned and (
        scanned.host_path in node.others_paths or (scanned.skip and scanned.skip.reason is SkipReason.PATTERN)
    ):
        problem = "another file has the name that its link needs"
        return bare(skip=scanned.skip or Skip(SkipReason.PREPARING, problem, "remove that"))
    if standing.closing or volume.number in standing.allocation.put_off:
        return bare(pending=True)
    marks = (as_mark(volume.identity),)
    if state is SliceState.OPEN and scanned and (scanned.volume.marks == marks if scanned.volume else scanned.fault):
        return scanned
    # A volume that is locked, or closed for a new key, is still itself, and can be held or wiped.
    stays_closed = (state is SliceState.CLOSED and check and (check.problem or check.read_error)) or is_being_rekeyed(
        node, volume
    )
    if stays_closed and (logical := standing.facts.logical_volumes.get(volume.number)):
        return bare(volume=replace(logical, identity=volume.identity, marks=marks, size=volume.size))
    if state is SliceState.CLOSED and check and check.recovery_problem:
        return bare(skip=Skip(SkipReason.PREPARING, check.recovery_problem))
    if standing.problem and (state is not SliceState.OPEN or volume.number in standing.facts.misleading):
        return bare(skip=standing.problem)
    return bare(pending=True)
