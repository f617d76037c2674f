"""One pass: observe, plan, save, apply."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from agent import taint
from agent.apply import Applier
from agent.cluster import ClusterView
from agent.config.model import Config
from agent.host.disk import Skip
from agent.host.scan import Scan, Scanner
from agent.ledger import Ledger, LedgerError
from agent.metrics import Metrics
from agent.plan.actions import Ask, Step, Wipe
from agent.plan.decide import plan
from agent.plan.learn import after_wipe
from agent.plan.world import Facts, World
from agent.report import Reporter
from agent.selection.links import make_links
from agent.selection.selector import Selection, Selector, Taken
from agent.wipe.runner import Wipes
from common.kube.api import Api
from common.kube.errors import ApiError, Conflict

YOUNG_NODE = timedelta(minutes=10)
MOST_ROUNDS = 7  # of questions in one pass; a volume has at most five


@dataclass
class Reconciler:
    api: Api
    ledger: Ledger
    view: ClusterView
    scanner: Scanner
    selector: Selector
    wipes: Wipes
    applier: Applier
    reporter: Reporter
    metrics: Metrics
    heartbeat: Callable[[], None]

    scan: Scan = field(default_factory=Scan)
    selection: Selection = field(default_factory=Selection)
    _link_problems: list[str] = field(default_factory=list)
    _known_rivals: Facts = field(default_factory=Facts)

    def resync(self) -> None:
        """Has the next pass read each PV that the ledger knows and the watch does not bring."""
        self.view.doubt([name for name in self.ledger.history.pv_names if not self.view.volumes.get(name)])

    def rescan(self, config: Config, afresh: bool = True) -> None:
        """Observes the host, and first mends the links of selected disks so that no stale one is believed."""
        volumes, _ = self.view.snapshot()
        paths = {posixpath.normpath(pv.path) for pv in volumes}
        self.scan = self.scanner.scan(config.classes, paths, afresh)
        history = self.ledger.history
        self.selection = self.selector.select(config.classes, Taken.of(history, self.scan.entries, volumes))
        self.metrics.verdicts = self.selection.verdicts
        folders = {settings.host_dir for settings in config.classes.values()}
        unmanaged = {path: disk for path, disk in history.links.items() if posixpath.dirname(path) not in folders}
        known = history.links
        history.links = unmanaged | {path: link.identity for path, link in self.selection.links.items()}
        if history.links != known and self._save():
            history.links = known  # a link that is not in the ledger would never be mended
        links = {path: link for path, link in self.selection.links.items() if path in history.links}
        changed, self._link_problems = make_links(links)
        if changed:
            self.scan = self.scanner.scan(config.classes, paths)
        self._known_rivals = Facts()

    def record_wipes(self) -> bool:
        """Also while standing by: a wipe outlasts the Lease. True if one failed, perhaps on a change that we missed."""
        disks, failed = self.ledger.history.disks, False
        for outcome in self.wipes.collect():
            self.metrics.wipe_ended(outcome)
            self.reporter.wipe_ended(outcome)
            order, failed = outcome.order, failed or outcome.error is not None
            if outcome.level and (record := disks.get(order.identity)):
                result = f"{outcome.level} at {self.api.clock.timestamp()}"
                disks[order.identity] = after_wipe(record, order.pv_uid, order.claim.uid, result)
                if not self._save():
                    self.wipes.recorded(order.identity)
        return failed

    def reconcile(self, config: Config, began: float) -> list[str]:
        """Returns what keeps the agent from being ready."""
        facts = Facts(rivals=dict(self._known_rivals.rivals))
        if not self.ledger.history.searched:
            self._search_once(facts)
        for _ in range(MOST_ROUNDS):
            world = self._observe(config, facts)
            records, steps = plan(world)
            if not self._answer(steps, facts):
                break
        history = self.ledger.history
        history.volumes = {pv.uid: world.identity_of(pv) for s in steps if (pv := s.slot.pv) and s.slot.ours}
        history.disks, history.pv_names = records, sorted(pv.name for pv in world.volumes)
        self.view.forget(world.deleted)
        unsaved = self._save()

        self.metrics.steps = steps
        self.applier.apply(steps, began, unsaved)
        wiping = {step.slot.disk.identity for step in steps if isinstance(step.action, Wipe) and step.slot.disk}
        self.wipes.retain(wiping, [pv for pv in world.volumes if pv.uid in history.volumes])
        self.reporter.standing(steps)

        problems = [*self.scan.problems, *self._link_problems, *self.applier.problems(), *filter(None, [unsaved])]
        problems += [f'there is no StorageClass "{name}"; create it' for name in config.classes.keys() - world.classes]
        problems += {s.action.detail for s in steps if isinstance(s.action, Skip) and s.action.reason == "no-hostname"}
        notices = list(self.scan.notices)
        if world.lost_ledger:
            notices.append(f"the ledger was unreadable, so disks with unknown data are held; see {world.lost_ledger}")
        if taint.is_tainted(world) and not problems and taint.all_published(steps) and not self.selection.settles_in:
            notices += (missing := taint.missing_volumes(world, steps))
            if not missing:
                taint.lift(self.api, world)
        self.reporter.notices(notices)
        return problems

    def _observe(self, config: Config, facts: Facts) -> World:
        volumes, deleted = self.view.snapshot()
        if (node := self.view.node) is None:
            raise Conflict("the Node has just been deleted")
        classes = {storage_class.name: storage_class for storage_class in self.view.classes.values()}
        return World(
            node,
            config,
            classes,
            self.scan.entries,
            volumes,
            self.ledger.history,
            deleted,
            facts,
            self.ledger.lost,
            self.wipes.failed(),
            frozenset(self.applier.not_created),
        )

    def _answer(self, steps: list[Step], facts: Facts) -> bool:
        """Observes what the planner asked for. False if it asked nothing."""
        asked = [
            (step, step.action.question) for step in steps if isinstance(step.action, Ask) and self.applier.due(step)
        ]
        entries = [step.slot.entry for step, question in asked if question == "blank" and step.slot.entry]
        facts.blank |= self.scanner.blank(entries)
        for step, question in asked:
            slot = step.slot
            try:
                if question == "vacancy" and (vacancy := self.view.vacancy(slot)):
                    facts.vacancy[slot.path] = vacancy
                elif question == "zero" and slot.entry and slot.record:
                    facts.zero[slot.path] = self.scanner.all_zero(slot.entry, slot.record.version)
                elif question == "current" and slot.pv:
                    facts.current[slot.pv.uid] = self.view.current_version(slot.pv)
                elif question == "rivals":
                    facts.rivals[slot.path] = rivals = self.view.rivals(slot)
                    if rivals.volumes and not slot.pv:  # the answer that makes us wait can last until the next rescan
                        self._known_rivals.rivals[slot.path] = rivals
            except ApiError as error:
                self.applier.set_back(step, error)
        return bool(asked)

    def _search_once(self, facts: Facts) -> None:
        """A young Node with only blank volumes is spared the search, so that a scale-up costs the server little."""
        node = self.view.node
        young = node and self.api.clock.now() - datetime.fromisoformat(node.created) < YOUNG_NODE
        if young and not self.ledger.lost:
            facts.blank |= self.scanner.blank(self.scan.entries)
        unsure = any(entry.pending or entry.fault for entry in self.scan.entries)
        if not young or self.ledger.lost or unsure or any(blank is not True for blank in facts.blank.values()):
            self.view.search(self.heartbeat)
            facts.blank.clear()
        elif self.scan.problems:
            return  # decide again once every folder can be read
        self.ledger.history.searched = True

    def _save(self) -> str:
        """Why the ledger is not on disk, or nothing."""
        try:
            self.ledger.save()
        except LedgerError as error:
            self.reporter.node_warning("LedgerUnwritable", str(error))
            return str(error)
        return ""
