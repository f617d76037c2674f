"""The on-demand pools' part of a pass: it saves what allocation.py decides, starts the steps, and makes the offer."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import NamedTuple

from agent.ledger.file import Ledger
from agent.model.wipe import Tick
from agent.operations import Ended
from agent.pools import allocation, plan
from agent.pools.allocation import Allocation, class_of, on_demand_pools
from agent.pools.facts import GroupFacts, NodeFacts, Result, SliceState, keeps_crypt_queues, source_of
from agent.pools.logical_volumes import LogicalVolumes, random_number
from agent.pools.new_groups import layout_of
from agent.pools.record import Demand, Group, Offer, PoolSpace, Slice
from agent.pools.steps import LONGEST_BUILD_WAIT, Steps
from common.contract import names
from common.contract.on_demand import Pools, offered_size
from common.contract.volume import PersistentVolume
from common.runtime.clock import Clock
from common.runtime.pacing import backoff

# The claims of a burst get their PVs in batches of this many. An encrypted volume takes longer to make.
MADE_AT_ONCE, ENCRYPTED_AT_ONCE = 64, 16
MOST_REFUSED = 200  # of the claims that one annotation lists; the others follow once those have been sent back
FIRST_PAUSE, LONGEST_PAUSE = 30.0, 480.0  # for how long a node offers less after a refusal or a failure


class Work(Enum):
    """Each value completes a sentence that starts with the pool's name."""

    SURVEY = "cannot have its volumes listed"
    COVER = "cannot have its free space set aside for zeroing"
    CONVERT = "cannot be changed to volumes on demand"
    MAKE = "cannot make a volume"
    GROW = "cannot grow a volume"
    CLEAR = "cannot zero unused space"
    REMOVE = "cannot remove an unused volume"


class _Pause(NamedTuple):
    until: float
    repeats: int  # how many have followed one another
    why: str = ""
    below: int = 0  # the offer stays below this size
    free: int = 0  # the pause ends early once more than this is free


class Allocator:
    def __init__(self, ledger: Ledger, work: LogicalVolumes, steps: Steps, clock: Clock) -> None:
        self.new_number = random_number
        self._ledger = ledger
        self._work = work
        self._steps = steps
        self._clock = clock
        self._surveyed: set[str] = set()
        self._listed: dict[str, Result] = {}  # the surveys that the next pass takes in
        self._cleared: set[tuple[str, int]] = set()  # the spent volumes that are ready to be removed
        self._failed: dict[str, _Pause] = {}  # by pool
        self._offering_less: dict[str, _Pause] = {}  # by class
        self._refused: set[str] = set()

    def record(self, name: str, key: Hashable, ended: Ended[Result]) -> None:
        """Takes in the end of any step on that group. Unless its effect is known, LVM is then asked what exists."""
        kind = key[0] if isinstance(key, tuple) else None
        group, result = self._ledger.history.groups.get(name), ended.result
        numbers = {volume.number for volume in (result.volumes if result else ())}
        has_a_known_effect = result and kind in (Work.MAKE, Work.GROW, Work.REMOVE)
        if not has_a_known_effect and kind not in (Work.CLEAR, plan.Action.CHECK_KEYS):
            self._surveyed.discard(name)
        if kind is Work.MAKE and ended.error:
            self._failed[name] = self._pause(self._failed.get(name), why=f"it {kind.value}: {ended.error}")
        if kind is Work.REMOVE:  # if it failed, someone may have opened the volume, so it is cleared again
            self._cleared = {each for each in self._cleared if each[0] != name or (result and each[1] not in numbers)}
        if not (group and result and isinstance(kind, Work)):
            return
        if kind is Work.SURVEY:
            self._listed[name] = result
        elif kind is Work.CLEAR:
            self._cleared |= {(name, number) for number in numbers}
            spent = tuple(replace(v, was_cleared=True) if v.number in numbers else v for v in group.spent)
            self._ledger.put_group(replace(group, spent=spent))
        elif kind is Work.MAKE:
            self._failed.pop(name, None)
            unmade = tuple(volume for volume in group.unmade if volume.number not in numbers)
            self._ledger.put_group(replace(group, slices=(*group.slices, *result.volumes), unmade=unmade))
        elif kind is Work.REMOVE:
            self._ledger.put_group(replace(group, spent=tuple(v for v in group.spent if v.number not in numbers)))
            self._ledger.forget_volumes({volume.identity for volume in result.volumes})
        elif kind in (Work.COVER, Work.CONVERT) and result.group:
            self._ledger.put_group(replace(group, layout=result.group.layout, has_unknown_bytes=False))

    def take_in_surveys(self, pvs: Sequence[PersistentVolume]) -> None:
        listed, self._listed = self._listed, {}
        for name, result in listed.items():
            if before := self._ledger.history.groups.get(name):
                known = {*self._ledger.history.volumes, *(pv.annotations.get(names.DISK, "") for pv in pvs)}
                group, records = allocation.surveyed(before, result, known)
                self._ledger.put_group(group, records)
                self._ledger.forget_volumes({v.identity for v in before.spent} - {v.identity for v in group.spent})
                self._surveyed.add(name)

    def allocate(self, node: NodeFacts, demand: Demand) -> tuple[NodeFacts, Allocation]:
        """The groups in the result are those that the ledger now has."""
        self._surveyed &= node.groups.keys()
        node = replace(node, groups={n: replace(f, surveyed=n in self._surveyed) for n, f in node.groups.items()})
        problems = {name: self._problem(node, demand, facts) for name, facts in on_demand_pools(node).items()}
        busy = [name for name in problems if name in self._steps.running]
        settling = [n for n in problems if allocation.is_settling(node.groups[n]) and not self._is_stuck(n)]
        found = allocation.allocate(node, demand, problems, settling, busy, self.new_number)
        for group in found.groups.values():
            self._ledger.put_group(group)
            for volume in _growing(group, node.groups[group.name]):
                if error := self._steps.error((Work.GROW, group.name, volume)):
                    found.growth_problems[volume.identity] = f"the last try failed: {error}"
        groups = {name: replace(f, group=found.groups.get(name, f.group)) for name, f in node.groups.items()}
        return replace(node, groups=groups, history=self._ledger.history), found

    def work_on(self, node: NodeFacts, facts: GroupFacts) -> list[str]:
        """Starts what is due on a complete pool, or on a group that is to become one. Returns what keeps failing."""
        group, problems = facts.group, []
        for kind, volumes, work in self._lvm_steps(node, facts):
            step = self._steps.want(key := (kind, group.name, *volumes))
            if step.error:
                problems.append(f"the volume group {group.name} {kind.value}: {step.error}")
            if group.name not in self._steps.running and step.is_due and (kind is Work.SURVEY or self._ledger.save()):
                self._steps.start(group.name, key, partial(_without_progress, work), only_adds=kind is Work.MAKE)
        for volume in group.spent if facts.surveyed else ():
            if (group.name, volume.number) not in self._cleared and (error := self._clear(node, facts, volume)):
                problems.append(f"the volume group {group.name} {Work.CLEAR.value}: {error}")
        return problems

    def stop_clearing(self, group: Group) -> bool:
        """For a group that is to go. Returns whether anything still writes to it."""
        controls = [control for each in group.spent if (control := self._steps.control((group.name, each.number)))]
        for control in controls:
            control.stop("its pool is being taken down")
        return bool(controls)

    def spaces(self, node: NodeFacts, found: Allocation) -> Iterator[PoolSpace]:
        for name, group in found.groups.items():
            yield PoolSpace(
                name=name,
                storage_class=class_of(node, group),
                devices=tuple(each.device.number for each in node.groups[name].members if each.device),
                size=group.size_of(group.rows),
                free=found.room_in(name),
                zeroing=sum(volume.size for volume in group.spent),
                problem=found.problems[name],
                is_listed=node.groups[name].surveyed,
            )

    def offers(self, node: NodeFacts, demand: Demand, found: Allocation) -> dict[str, Offer]:
        """By class: what the Node is to tell the scheduler and the controller."""
        offers, spaces = {}, list(self.spaces(node, found))
        no_reason_to_pause = self._refused | found.would_fit
        for name in node.config.on_demand_classes:
            own = [space for space in spaces if space.storage_class == name]
            refused = [claim for claim, _ in found.refused.values() if claim.storage_class == name]
            obstacles = {each.name: found.obstacle(each.name) for each in own}
            problems = (f"the pool {pool} takes no claims, since {why}" for pool, why in obstacles.items() if why)
            pools = Pools(
                size=sum(space.size for space in own),
                free=sum(space.free for space in own),
                largest=max((space.free for space in own), default=0),
                zeroing=sum(space.zeroing for space in own),
                problem=allocation.problem_of_class(node, demand, name) or next(problems, ""),
                refused=tuple(sorted(claim.uid for claim in refused)[:MOST_REFUSED]),
            )
            # The scheduler checks each claim alone, so it would send the same claims to this node again.
            if new := [claim.size for claim in refused if claim.uid not in no_reason_to_pause]:
                last = self._offering_less.get(name)
                still_below = [last.below] if last and self._clock.monotonic() < last.until else []
                self._offering_less[name] = self._pause(last, below=min([max(new), *still_below]), free=pools.free)
            if (pause := self._offering_less.get(name)) and pools.free > pause.free:
                del self._offering_less[name]
            pause = self._offering_less.get(name)
            room = min(pools.largest, pause.below - 1) if pause and self._is_on(pause) else pools.largest
            settling = any(space.name in found.settling for space in own)
            offers[name] = Offer(room=offered_size(room), pools=pools, provisional=settling)
        self._refused = set(found.refused)
        return offers

    def _problem(self, node: NodeFacts, demand: Demand, facts: GroupFacts) -> str:
        if (pause := self._failed.get(facts.group.name)) and self._is_on(pause):
            return pause.why
        return (
            self._is_stuck(facts.group.name) or self._ledger.problem or allocation.problem_of_pool(node, demand, facts)
        )

    def _is_stuck(self, name: str) -> str:
        error = self._steps.error((Work.SURVEY, name))
        return error and f"it {Work.SURVEY.value}: {error}"

    def _pause(self, last: _Pause | None, why: str = "", below: int = 0, free: int = 0) -> _Pause:
        """Each that follows another soon is longer."""
        now = self._clock.monotonic()
        count = last.repeats + (now >= last.until) if last and now < last.until + LONGEST_PAUSE else 1
        return _Pause(now + backoff(count, FIRST_PAUSE, LONGEST_PAUSE), count, why, below, free)

    def _is_on(self, pause: _Pause) -> bool:
        return self._clock.monotonic() < pause.until

    def _lvm_steps(
        self, node: NodeFacts, facts: GroupFacts
    ) -> Iterator[tuple[Work, tuple[Slice, ...], Callable[[], Result]]]:
        """The most urgent comes first. One that keeps failing backs off, and so holds up none of the others."""
        group, drives, work = facts.group, facts.drives, self._work
        if not group.layout.on_demand:
            source = source_of(node.config, group)
            assert source and source[2].prepare
            yield Work.CONVERT, (), partial(work.convert, group, drives, layout_of(source[2].prepare))
            return
        if not facts.surveyed:
            yield Work.SURVEY, (), partial(work.survey, group, drives)
            return
        if group.has_unknown_bytes:
            yield Work.COVER, (), partial(work.cover, group, drives)
        else:
            if unmade := group.unmade[: ENCRYPTED_AT_ONCE if group.layout.encrypt else MADE_AT_ONCE]:
                keep_queues = keeps_crypt_queues(node.config, group)
                yield Work.MAKE, unmade, partial(work.make, group, drives, unmade, keep_queues)
            for volume in _growing(group, facts):
                yield Work.GROW, (volume,), partial(work.grow, group, drives, volume)
        if cleared := tuple(volume for volume in group.spent if (group.name, volume.number) in self._cleared):
            yield Work.REMOVE, cleared, partial(work.remove, group, drives, cleared)

    def _clear(self, node: NodeFacts, facts: GroupFacts, volume: Slice) -> str:
        """A new pool's placeholders are zeroed one at a time, smallest first, so that its first space is free soon."""
        group, lane = facts.group, (facts.group.name, volume.number)

        def is_in_line(each: Slice) -> bool:
            """One that fails is tried again on its own, and holds up none of the others."""
            has_failed = self._steps.error((Work.CLEAR, group.name, each.number))
            return each.is_placeholder and (group.name, each.number) not in self._cleared and not has_failed

        if is_in_line(volume) and volume is not min(filter(is_in_line, group.spent), key=lambda each: each.size):
            return ""
        step = self._steps.want(key := (Work.CLEAR, *lane), LONGEST_BUILD_WAIT)
        active = facts.slices.get(volume.number, SliceState.INACTIVE) is not SliceState.INACTIVE
        # The link goes first, so that nothing opens the volume once it has been zeroed.
        unlinked = group.path_of(volume) not in node.slice_links
        if step.is_due and active and unlinked and self._steps.operations.has_room() and self._ledger.save():
            source, record = source_of(node.config, group), node.history.volumes.get(volume.identity)
            work = partial(self._work.clear, group, volume, record, source[2].wipe_rate if source else 0)
            self._steps.start(lane, key, work, heavy=True)
        return str(step.error or "")


def _growing(group: Group, facts: GroupFacts) -> list[Slice]:
    """The volumes that have been promised more than their devices have."""
    return [each for each in group.slices if facts.sizes.get(each.number, each.size) < each.size and each.order]


def _without_progress(work: Callable[[], Result], _: Tick) -> Result:
    return work()
