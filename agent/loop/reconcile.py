"""One pass over the node: observe, plan, save the ledger, apply."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from agent.apply.applier import Applier
from agent.apply.counters import Counters
from agent.apply.events import Reporter
from agent.apply.jobs import Jobs
from agent.apply.retries import Retries
from agent.apply.wipes import Wipes
from agent.apply.writer import Writer
from agent.cluster.view import ClusterView
from agent.config.model import Config
from agent.host.scan import Scan, Scanner
from agent.ledger.file import Ledger
from agent.loop import taint
from agent.loop.at_rest import AtRest
from agent.loop.fetch import Fetcher
from agent.model.lifecycle import History, Offered, Record, Wiping
from agent.model.reasons import SkipReason
from agent.plan import messages, records
from agent.plan.actions import Fetch, Hold, Idle, Keep, SkipEntry, Step, Wipe
from agent.plan.facts import Snapshot
from agent.plan.history import catch_up
from agent.plan.pairing import identified, pair
from agent.plan.situations import ChangedWhileAway
from common.kube.api import Api
from common.kube.errors import Conflict

YOUNG_NODE = timedelta(minutes=10)


@dataclass(kw_only=True)
class Reconciler:
    api: Api
    ledger: Ledger
    view: ClusterView
    scanner: Scanner
    at_rest: AtRest
    fetcher: Fetcher
    applier: Applier
    writer: Writer
    retries: Retries
    wipes: Wipes
    jobs: Jobs
    reporter: Reporter
    counters: Counters
    wake: Callable[[], None]
    steps: Sequence[Step] = ()  # of the last pass

    def reconcile(self, config: Config, scan: Scan, began: float) -> list[str] | None:
        """Returns what keeps the agent from being ready, or None if the pass has to be made again."""
        discoveries = self.view.discoveries
        snapshot = self._observe(config, scan)
        self.retries.begin_pass()
        if not self._first_search_is_done(snapshot):
            return None

        self.at_rest.begin_pass(snapshot)
        known = catch_up(snapshot, self.at_rest.has_followed)
        steps = self.fetcher.plan_all(pair(snapshot, known), self.at_rest.plan)
        if self.view.discoveries != discoveries:  # a PV has turned up that may overlap any of these volumes
            self.wake()
            return None

        steps = self.applier.wait_for_kubectl(snapshot.pv_changes, steps)
        self.ledger.history = _next_history(snapshot, known, steps)
        self.view.forget(snapshot.pv_changes)
        self.wipes.discard_reports(_wipes_to_begin(steps))
        self._save_ledger()

        self.steps = steps
        self._apply(snapshot, steps, began)
        if any(isinstance(step.action, Keep) and step.record not in (None, step.facts.record) for step in steps):
            self.wake()  # a PV that has just been adopted needs another pass, even if no write to it causes one
        return self._conclude(snapshot, scan, steps)

    def resync(self) -> None:
        """Has the next pass read each PV that the ledger knows and the watch does not bring."""
        history = self.ledger.history
        # The agent may have stopped between creating one of these on offer and first seeing it.
        unseen = [r.pv_name for r in history.volumes.values() if isinstance(r.state, Offered) and not r.pv_uid]
        self.view.reread(
            [name for name in sorted({*history.pv_names, *unseen}) if name and not self.view.pvs.get(name)]
        )

    def record_wipes(self) -> bool:
        """Also while standing by, since a wipe outlasts the Lease. True if one failed, perhaps on a missed change."""
        failed = False
        finished: dict[str, Record] = {}
        for outcome in self.wipes.collect():
            self.counters.wipe_ended(outcome)
            self.reporter.wipe_ended(outcome)
            failed |= outcome.error is not None
            identity = outcome.request.identity
            if outcome.level and (record := finished.get(identity) or self.ledger.history.volumes.get(identity)):
                result = f"{outcome.level} at {self.api.clock.timestamp()}"
                finished[identity] = records.wipe_finished(record, outcome.request, result)
        if finished:
            self.ledger.history = replace(self.ledger.history, volumes={**self.ledger.history.volumes, **finished})
            self._save_ledger()
        return failed

    def _save_ledger(self) -> bool:
        if not (saved := self.ledger.save()):
            self.reporter.node_warning("LedgerUnwritable", self.ledger.problem)
        return saved

    def _observe(self, config: Config, scan: Scan) -> Snapshot:
        # This comes before the PVs. The other way round, a create that ends in between would show in neither.
        being_created = self.applier.being_created()
        pvs, pv_changes = self.view.snapshot()
        if (node := self.view.node) is None:
            raise Conflict("the Node has just been deleted")
        return Snapshot(
            node=node,
            config=config,
            classes={storage_class.name: storage_class for storage_class in self.view.classes.values()},
            history=self.ledger.history,
            entries=identified(scan.entries, self.ledger.history, pvs, scan.duplicated_marks),
            unselected=scan.unselected,
            boot_id=scan.boot_id,
            unlisted_folders=scan.unlisted_folders,
            unreadable_folders=scan.unreadable_folders,
            samples=self.scanner.samples.latest(),
            attached_drives=scan.attached_drives,
            pvs=pvs,
            pv_changes=pv_changes,
            lost_ledger=self.ledger.lost,
            failed_wipes=self.wipes.failed(),
            being_created=being_created,
            rejected=self.retries.rejected_names(),
        )

    def _first_search_is_done(self, snapshot: Snapshot) -> bool:
        """With no ledger, upstream may have left PVs. A young Node is spared, so that a scale-up costs little."""
        if snapshot.history.searched:
            return True
        young = self.api.clock.now() - datetime.fromisoformat(snapshot.node.created) < YOUNG_NODE
        if young and not snapshot.lost_ledger and not any(entry.fault for entry in snapshot.entries):
            return True
        return self.fetcher.search(snapshot)

    def _apply(self, snapshot: Snapshot, steps: Sequence[Step], began: float) -> None:
        self.wipes.prepare(set(self.ledger.history.volumes))
        writes = self.applier.writes_for(self.at_rest.leave_out(steps), began, self.ledger.problem)
        # A volume that is undecided for now keeps what is known of its wipe, such as that it keeps failing.
        wiping = {
            s.facts.volume.identity for s in steps if s.facts.volume and isinstance(s.action, Wipe | Fetch | Idle)
        }
        self.wipes.keep_only(wiping, [pv for pv in snapshot.pvs if pv.uid in self.ledger.history.pvs], snapshot.config)
        self.writer.send([*([write] for write in self.jobs.deletions()), *writes])
        self.reporter.lasting_conditions(steps)

    def _conclude(self, snapshot: Snapshot, scan: Scan, steps: Sequence[Step]) -> list[str]:
        """Tells of the node as a whole, and lifts its start-up taint if nothing is left to wait for."""
        problems = [*scan.problems, *self.retries.problems(), *filter(None, [self.ledger.problem])]
        missing_classes = snapshot.config.classes.keys() - snapshot.classes
        problems += [f'there is no StorageClass "{name}"; create it' for name in missing_classes]
        unnamed = SkipEntry(SkipReason.NO_HOSTNAME)
        no_hostname = (step for step in steps if step.action == unnamed)
        problems += {messages.skip(SkipReason.NO_HOSTNAME, step.facts).detail for step in no_hostname}
        notices = list(scan.notices)
        if lost := snapshot.lost_ledger:
            notices.append(f"the ledger was unreadable, so disks with unknown data are held; see {lost}")
        if taint.is_tainted(snapshot) and not problems and not scan.more_to_come and taint.all_published(steps):
            notices += (missing := taint.missing_volumes(snapshot, steps))
            if not missing:
                self.writer.send([[taint.lift(self.api, snapshot)]])
                problems += self.retries.problems()
        self.reporter.notices(notices)
        return problems


def _wipes_to_begin(steps: Sequence[Step]) -> Iterator[str]:
    for facts in (step.facts for step in steps if isinstance(step.action, Wipe)):
        if facts.volume and facts.record and not isinstance(facts.record.state, Wiping):
            yield facts.volume.identity


def _next_history(snapshot: Snapshot, known: dict[str, Record], steps: Sequence[Step]) -> History:
    volumes, pvs = dict(known), {}
    # A volume that has moved can have a step at each of its paths, and the one where it is now has the last word.
    for step in sorted(steps, key=lambda step: not isinstance(step.situation, ChangedWhileAway)):
        facts, action = step.facts, step.action
        if step.record and step.recorded_identity:
            volumes[step.recorded_identity] = step.record
        if facts.volume and not facts.overlaps and (record := volumes.get(facts.volume.identity)):
            volumes[facts.volume.identity] = records.seen(record, facts)
        if facts.pv and facts.ours:
            # This stands in for the PV's annotation, should the server not keep that.
            identifies = isinstance(action, Keep | Hold) and action.identify
            pvs[facts.pv.uid] = facts.volume.identity if identifies and facts.volume else snapshot.identity_of(facts.pv)
    pv_names = tuple(sorted(pv.name for pv in snapshot.pvs))
    return replace(
        snapshot.history, volumes=volumes, pvs=pvs, pv_names=pv_names, boot_id=snapshot.boot_id, searched=True
    )
