"""One pass over the node's groups. It saves each intent in the ledger, and leaves the slow work to threads."""

import math
import os
import posixpath
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from agent.config.model import Config
from agent.drives.selector import SELECTED, WAITING, Selection, Verdict
from agent.host.scan import Scan
from agent.ledger.file import Ledger
from agent.model.volume import Entry, Link, Skip, SkipReason
from agent.pools import links, messages, new_groups, plan
from agent.pools.allocation import Allocation, problem_of_class
from agent.pools.allocator import Allocator, Work
from agent.pools.entries import Standing, prepared_entries
from agent.pools.facts import GroupFacts, NodeFacts, SliceState, keeps_crypt_queues, source_of, wants_recovery
from agent.pools.new_groups import Obstacle, Proposal
from agent.pools.observe import Observer
from agent.pools.plan import Action
from agent.pools.record import MAPPER, Demand, Offer, PoolSpace, Stage
from agent.pools.steps import LONGEST_BUILD_WAIT, Steps
from agent.pools.work import Workshop
from common.contract.volume import PersistentVolume

log = structlog.get_logger()


@dataclass(slots=True, kw_only=True)
class Preparation:
    """What a pass leaves for the rest of the agent."""

    node: NodeFacts
    allocation: Allocation
    standings: list[Standing] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)  # by host path: those to make, change or remove
    right_links: set[str] = field(default_factory=set)  # the host paths of those that already lead to their slices
    old_links: Collection[str] = ()  # to whole drives, in a class that now has `prepare`
    verdicts: dict[tuple[str, str], Verdict] = field(default_factory=dict)  # by class and device
    notices: list[str] = field(default_factory=list)
    pools: tuple[PoolSpace, ...] = ()
    pool_on: dict[int, str] = field(default_factory=dict)  # as in Scan
    offers: Mapping[str, Offer] = field(default_factory=dict)  # by class
    busy: bool = False  # volumes may be about to appear
    next_due: float = math.inf  # the time at which a step that was put off can start

    def amend(self, scan: Scan, before: Sequence[Entry] = ()) -> Scan:
        """For a scan that was made after the links were. `before` are the entries that the last call returned."""
        slice_links = {path for path in self.node.slice_links if path not in self.links}
        slice_links |= {path for path, link in self.links.items() if link.target}
        return replace(
            scan,
            entries=prepared_entries(scan.entries, self.node, self.standings, self.old_links, slice_links, before),
            notices=(*scan.notices, *self.notices),
            pools=self.pools,
            pool_on=self.pool_on,
            more_to_come=scan.more_to_come or self.busy,
        )

    def tell(self, storage_class: str, nodes: Collection[str], code: str, detail: str) -> None:
        for node in nodes:
            self.verdicts[storage_class, node] = Verdict(
                storage_class=storage_class, device=node, code=code, detail=detail
            )

    def warn(self, storage_class: str, notice: str) -> None:
        self.notices.append(f'class "{storage_class}": {notice}' if storage_class else notice)


class Preparer:
    def __init__(
        self,
        ledger: Ledger,
        workshop: Workshop,
        observer: Observer,
        steps: Steps,
        allocator: Allocator,
        wake: Callable[[], None],
    ) -> None:
        self._ledger = ledger
        self._workshop = workshop
        self._observer = observer
        self._steps = steps
        self._allocator = allocator
        self._wake = wake

    def record_results(self) -> None:
        for lane, key, ended in self._steps.collect():
            name = str(lane[0] if isinstance(lane, tuple) else lane)
            self._allocator.record(name, key, ended)
            if not (result := ended.result):
                log.warning("a step of preparing drives failed", group=name, error=str(ended.error))
            if isinstance(key, tuple) and isinstance(key[0], Work):
                continue
            self._observer.drives_were_written()
            if not (result and (before := self._ledger.history.groups.get(name))):
                continue  # it failed, or the group was superseded meanwhile
            self._observer.key_checks |= result.key_checks
            if result.group is None:
                log.info("removed a volume group", group=name)
                self._ledger.forget_group(before)
                self._ledger.forget_volumes({volume.identity for volume in before.logical_volumes})
            elif result.group.stage is not before.stage:
                log.info("a volume group has reached its next stage", group=name, stage=result.group.stage.value)
                self._ledger.put_group(result.group)

    def prepare(
        self,
        config: Config,
        pvs: Sequence[PersistentVolume],
        entries: Sequence[Entry],
        selection: Selection,
        demand: Demand,
    ) -> Preparation:
        self._allocator.take_in_surveys(pvs)
        node = self._relink(self._observer.observe(config, self._ledger.history, pvs, entries, selection))
        node, allocation = self._allocator.allocate(node, demand)
        done = Preparation(node=node, allocation=allocation, busy=node.reading or bool(node.unrecorded))
        done.pools = tuple(self._allocator.spaces(node, allocation))
        done.offers = self._allocator.offers(node, demand, allocation)
        if not node.reading:  # a drive that is slow to answer may look detached
            survivors = new_groups.survivors(node).items()
            self._ledger.put_survivors({folder: tuple(each.marks for each in drives) for folder, drives in survivors})
        for facts in node.groups.values():
            self._follow_group(done, facts)
        self._remove_stale_links(done)
        self._give_up_old_links(done, selection)
        for group in node.unrecorded:
            group, records = plan.adopted(self._now(node), group)
            log.info("found a volume group of this node's that the ledger lacks", group=group.name)
            self._ledger.put_group(group, records)
            self._wake()
        for pool in node.candidates:
            if pool.missing_support:
                done.warn(pool.storage_class, messages.cannot_prepare(pool.missing_support))
        for name in config.on_demand_classes:
            if problem := problem_of_class(node, demand, name):
                done.warn(name, f"it makes no volumes, since {problem}")
        for proposal in new_groups.proposals(node):
            self._follow_proposal(done, proposal)
        done.next_due = self._steps.end_pass()
        done.busy |= self._steps.any_first_try_is_running()
        return done

    def _relink(self, node: NodeFacts) -> NodeFacts:
        groups = links.relinked(node)
        for group in groups.values():
            self._ledger.put_group(group)
        return replace(self._now(node), groups={n: replace(each, group=groups[n]) for n, each in node.groups.items()})

    def _follow_group(self, done: Preparation, facts: GroupFacts) -> None:
        node, group = done.node, facts.group
        source = source_of(node.config, group)
        storage_class, running = source[0] if source else "", self._steps.control(group.name)
        action = plan.plan_group(node, facts)
        problem = None
        if running:
            if group.stage is Stage.BUILDING and plan.is_unwanted(node, group):
                running.stop("it was called off, since the config or a drive's cordon has changed")
        elif action is Action.FORGET:
            log.warning("the drives of a volume group are blank or gone for good", group=group.name)
            self._forget(done, facts)
            done.busy = True
            self._wake()
            return
        else:
            self._ledger.put_group(plan.with_present_marks(facts))
        if action is Action.LEAVE and not running:
            problem = Skip(SkipReason.NO_MEDIUM, messages.lacks_a_member(facts), "see Lost drives in docs/prepare.md")
        elif action not in (Action.SERVE, Action.WAIT) and (why := self._take(done, action, facts)):
            problem = Skip(SkipReason.PREPARING, f"the volume group {group.name} {messages.CANNOT[action]}: {why}")
        for recovery_problem in {check.recovery_problem for check in facts.key_checks.values()} - {""}:
            done.warn(storage_class, f"a volume of the volume group {group.name} is not offered: {recovery_problem}")
        converting = plan.is_to_be_converted(node, facts)
        if group.stage is Stage.READY and facts.complete and (group.layout.on_demand or converting):
            self._follow_pool(done, storage_class, facts, action)
        if problem:
            done.warn(storage_class, problem.detail)
        elif group.stage is Stage.READY and plan.is_outdated(node, group) and not converting:
            paths = {group.path_of(volume): volume.identity for volume in group.slices}
            self._warn_of_outdated(
                done, storage_class, paths, facts.drives.values(), "prepare" if source else "hostDir"
            )
        elif not source:
            done.warn("", messages.without_a_folder(group))

        self._set_links(done, facts, wanted=group.stage is Stage.READY)
        running = self._steps.control(group.name)
        closing = self._steps.running.get(group.name) == (Action.GIVE_UP, group.name)
        # An erase must not wait for a group that is broken or cannot be activated, which may never be taken down.
        is_active = facts.complete and any(state is not SliceState.INACTIVE for state in facts.slices.values())
        if is_active or closing or (running and not (problem and group.stage is Stage.READY)):
            done.pool_on |= {each.device.number: group.name for each in facts.members if each.device}
        done.standings.append(Standing(facts=facts, problem=problem, closing=closing, allocation=done.allocation))
        detail = problem.detail if problem else messages.membership(group, running.share_done if running else None)
        done.tell(storage_class, [each.device.node for each in facts.members if each.device], SELECTED, detail)

    def _follow_pool(self, done: Preparation, storage_class: str, facts: GroupFacts, action: Action) -> None:
        """The start-up taint waits until a new pool's space is zero, or an autoscaler would take the node for full."""
        problems = [] if action is Action.GIVE_UP else self._allocator.work_on(done.node, facts)
        for problem in problems:
            done.warn(storage_class, problem)
        is_new = not facts.surveyed or any(volume.is_placeholder for volume in facts.group.spent)
        done.busy |= is_new and not problems

    def _forget(self, done: Preparation, facts: GroupFacts) -> None:
        self._allocator.stop_clearing(facts.group)
        self._set_links(done, facts, wanted=False)
        self._ledger.forget_group(facts.group)
        self._ledger.forget_volumes({volume.identity for volume in facts.group.spent})

    def _take(self, done: Preparation, action: Action, facts: GroupFacts) -> str:
        """Starts the step if it is due. Returns what keeps it from being done."""
        node, group, drives = done.node, facts.group, facts.drives
        unchecked = plan.unchecked(node, facts) if action is Action.CHECK_KEYS else []
        key = (action, group.name, *unchecked)  # so that a new key does not wait for the retry of another
        step, heavy = self._steps.want(key), action is Action.REMOVE and group.unwiped
        if missing := self._observer.missing_support(group.layout.encrypt):
            return missing
        is_written = action is Action.REMOVE and self._allocator.stop_clearing(group)
        if group.name in self._steps.running or is_written or not step.is_due:
            return str(step.error or "")
        if heavy and not self._steps.operations.has_room():
            return self._steps.operations.queue_message
        if not self._ledger.save() and action not in (Action.ACTIVATE, Action.CHECK_KEYS):
            return self._ledger.problem
        wiped = {identity for identity, record in node.history.volumes.items() if record.last_wipe}
        records = (node.history.volumes.get(volume.identity) for volume in group.slices)
        claims, work = {claim for record in records if record for claim in record.claims}, self._workshop
        if action is Action.REMOVE:
            rate = source[2].wipe_rate if (source := source_of(node.config, group)) else 0
            self._steps.start(group.name, key, partial(work.remove, group, drives, claims, rate), heavy)
            return str(step.error or "")
        to_check, queues = unchecked or plan.to_check(node, facts), keeps_crypt_queues(node.config, group)
        call = {
            Action.ACTIVATE: partial(work.activate, group, drives, plan.to_activate(node, facts), queues),
            Action.CHECK_KEYS: partial(work.check_keys, group, to_check, wants_recovery(node.config, group), queues),
            Action.RECOVER: partial(work.recover, group, drives),
            Action.GIVE_UP: partial(work.give_up, group, drives, wiped, claims, not plan.is_vacant(node, group)),
        }[action]
        self._steps.start(group.name, key, lambda _: call())
        return str(step.error or "")

    def _follow_proposal(self, done: Preparation, proposal: Proposal) -> None:
        storage_class, nodes = proposal.pool.storage_class, [drive.node for drive in proposal.drives]
        key = (Stage.BUILDING, frozenset(drive.marks for drive in proposal.drives))
        step, settings = self._steps.want(key, LONGEST_BUILD_WAIT), proposal.pool.settings
        if proposal.obstacle:
            done.tell(storage_class, nodes, WAITING, why := messages.waiting(proposal))
            done.busy |= proposal.obstacle is Obstacle.SETTLING
            if proposal.obstacle not in (Obstacle.SETTLING, Obstacle.NO_SUPPORT):
                done.warn(storage_class, why)
            return
        if step.error:
            done.tell(storage_class, nodes, WAITING, why := f"{', '.join(nodes)} could not be prepared: {step.error}")
            done.warn(storage_class, why)
        if not step.is_due:
            return
        heavy = not (settings.prepare and (settings.prepare.encrypt or settings.prepare.on_demand))  # it zeroes slices
        if heavy and not self._steps.operations.has_room():
            done.tell(storage_class, nodes, WAITING, self._steps.operations.queue_message)
            done.busy = True
            return
        with self._ledger.only_if_saved():
            if old := new_groups.superseded(self._now(done.node), proposal):
                self._ledger.forget_group(old)
                if old.layout.on_demand:  # no new volume takes over these links
                    self._set_links(done, done.node.groups[old.name], wanted=False)
            self._ledger.put_group(group := new_groups.new_group(self._now(done.node), proposal, os.urandom(16).hex()))
        if group.name not in self._ledger.history.groups:
            return
        log.info(
            "preparing drives", group=group.name, drives=nodes, volumes=messages.volumes(group, proposal.cut.count)
        )
        drives = dict(zip(group.members, nodes, strict=True))
        build = partial(self._workshop.build, group, drives, proposal.cut, settings)
        self._steps.start(group.name, key, build, heavy)
        done.tell(storage_class, nodes, SELECTED, messages.membership(group, None))

    def _give_up_old_links(self, done: Preparation, selection: Selection) -> None:
        """Once its link is gone, the selector forgets a free drive, and then finds it blank."""
        old = plan.old_links(done.node)
        done.old_links = old.keys()
        for path, storage_class in old.items():
            if not (link := selection.links.get(path)) or not link.target:
                continue
            if plan.is_link_vacant(done.node, path):
                done.links[path] = replace(link, target="")
            self._warn_of_outdated(done, storage_class, {path: link.identity}, [link.target], "prepare")

    def _warn_of_outdated(
        self, done: Preparation, name: str, paths: dict[str, str], drives: Collection[str], setting: str
    ) -> None:
        if in_use := plan.in_use(done.node, paths):
            done.warn(name, messages.outdated(drives, in_use, setting))
        else:
            done.busy = True

    def _set_links(self, done: Preparation, facts: GroupFacts, wanted: bool) -> None:
        """A link stays while its volume is inactive, and then leads nowhere."""
        group = facts.group
        if not (source := source_of(done.node.config, group)):
            return
        for volume in group.slices:
            safe = volume.number not in facts.misleading or plan.is_being_rekeyed(done.node, volume)
            host_path = group.path_of(volume)
            if wanted and safe and done.node.slice_links.get(host_path) == volume.name:
                done.right_links.add(host_path)
                done.links.pop(host_path, None)
            elif host_path not in done.node.others_paths:
                path = f"{source[2].folder}/{volume.link}"
                done.links[host_path] = Link(
                    volume.identity, path, f"{MAPPER}/{volume.name}" if wanted and safe else ""
                )

    def _remove_stale_links(self, done: Preparation) -> None:
        """A slice that has another name now, or is spent, must not stay within reach of a PV at its old one."""
        node = done.node
        groups = {facts.group.mapping_prefix: facts.group for facts in node.groups.values()}
        for host_path, mapping in node.slice_links.items():
            if host_path in done.links or host_path in done.right_links:
                continue
            if not (group := groups.get(mapping.removesuffix("-crypt").rstrip(string.digits))):
                continue
            folder, name = posixpath.split(host_path)
            is_known = group.stage is Stage.READY and (node.groups[group.name].surveyed or not group.layout.on_demand)
            if (source := source_of(node.config, group)) and folder == group.host_dir and source[2].includes(name):
                done.links |= {host_path: Link("", f"{source[2].folder}/{name}", "")} if is_known else {}

    def _now(self, node: NodeFacts) -> NodeFacts:
        return replace(node, history=self._ledger.history)
