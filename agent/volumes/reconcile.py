"""One pass over the node's volumes: observe, plan, save the ledger, act, and lift the start-up taint if it is time."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry

from agent.cluster.other_pvs import OtherPvs
from agent.cluster.retries import Retries
from agent.cluster.view import ClusterView
from agent.config.model import Config
from agent.host.scan import Scan, Scanner
from agent.ledger.file import Ledger
from agent.model.volume import SkipReason
from agent.volumes import messages, transitions
from agent.volumes.actions import Fetch, Idle, Keep, SkipEntry, Step, Wipe
from agent.volumes.applier import Applier
from agent.volumes.at_rest import AtRest
from agent.volumes.catch_up import catch_up
from agent.volumes.counters import Counters
from agent.volumes.events import Reporter
from agent.volumes.facts import Snapshot
from agent.volumes.fetch import GOOD_FOR, Fetcher
from agent.volumes.jobs import Jobs
from agent.volumes.pairing import identified, pair
from agent.volumes.pv_writes import PvWrites
from agent.volumes.record import PvRecord, Record, Wiping
from agent.volumes.situations import WipeDelayed
from agent.volumes.startup_taint import all_published, is_tainted, lift, missing_volumes
from agent.volumes.undo_window import seconds_left
from agent.volumes.wipes import Wipes
from agent.volumes.writer import Writer
from common.contract.self_report import no_storage_class
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.errors import ApiError, Conflict
from common.kube.events import Recorder
from common.runtime.tasks import Tasks

YOUNG_NODE = timedelta(minutes=10)
ABANDONED_AFTER = 10.0
WRITES_AT_ONCE = 4
T = TypeVar("T")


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
    new_nonce: Callable[[], str] = secrets.token_hex
    steps: Sequence[Step] = ()  # of the last pass, with those of the volumes at rest
    _released_since: dict[tuple[str, int], float] = field(default_factory=dict)

    def reconcile(self, config: Config, scan: Scan, began: float) -> list[str] | None:
        """Returns what keeps the agent from being ready, or None if the pass has to be made again."""
        discoveries = self.view.discoveries
        whole = self._observe(config, scan)
        self.retries.begin_pass()
        if not self._first_search_is_done(whole):
            return None

        before = self.at_rest.leave_out(whole)
        snapshot = replace(before, history=catch_up(before))
        steps = self.fetcher.plan_all(pair(snapshot), snapshot.at_rest)
        if self.view.discoveries != discoveries:  # a PV has turned up that may overlap any of these volumes
            self.wake()
            return None

        steps = [self._without_old_report(step) for step in self.applier.wait_for_kubectl(snapshot.pv_changes, steps)]
        volumes, pvs = _next_records(snapshot, steps)
        self.ledger.put_pass(
            _with_changes(whole.history.volumes, before.history.volumes, volumes),
            _with_changes(whole.history.pvs, before.history.pvs, pvs),
            sorted(pv.name for pv in whole.pvs),
            whole.boot_id,
        )
        self.view.forget(snapshot.pv_changes)
        self._save_ledger()

        steps = self.at_rest.take_in(steps)
        self.steps = [*steps, *self.at_rest.steps]
        self._apply(whole, steps, began)
        if any(isinstance(step.action, Keep) and _changes_a_record(step) for step in steps):
            self.wake()  # a PV that has just been adopted needs another pass, even if no write to it causes one
        return self._conclude(whole, scan, self.steps)

    def resync(self) -> None:
        """Makes the next pass get each PV that the ledger knows by name but that is missing from the watch cache."""
        history = self.ledger.history
        # The agent may have stopped between creating one of these and first seeing it.
        unseen = [record.name for record in history.unseen_pvs().values()]
        self.view.reread(
            [name for name in sorted({*history.pv_names, *unseen}) if name and not self.view.pvs.get(name)]
        )

    def next_deadline(self) -> float | None:
        """In how many seconds the first delayed wipe is due."""
        delayed = ((step.facts, step.situation) for step in self.steps if isinstance(step.situation, WipeDelayed))
        return min((seconds_left(facts, situation.window) for facts, situation in delayed), default=None)

    def record_wipes(self) -> bool:
        """Records the wipes that have ended. This runs on a standby too, since a wipe goes on after the Lease is lost.

        Returns True if one failed. The cause may be a change that the agent missed, so the caller scans again.
        """
        failed = False
        finished: dict[str, Record] = {}
        covered: list[str] = []
        for outcome in self.wipes.collect():
            self.counters.wipe_ended(outcome)
            self.reporter.wipe_ended(outcome)
            failed |= outcome.error is not None
            identity = outcome.request.identity
            if outcome.level and (record := finished.get(identity) or self.ledger.history.volumes.get(identity)):
                result = f"{outcome.level} at {self.api.clock.timestamp()}"
                finished[identity] = transitions.wipe_finished(record, outcome.request, result)
                if not finished[identity].is_used:
                    covered += transitions.covered_by_wipe(self.ledger.history, outcome.request)
        if finished:
            self.ledger.forget_volumes(covered)
            self.ledger.put_volumes(finished)
            self._save_ledger()
        return failed

    def _without_old_report(self, step: Step) -> Step:
        """A restored claim can be released twice. Its second wipe waits until the report of its first is gone."""
        facts = step.facts
        if (
            isinstance(step.action, Wipe)
            and facts.volume
            and not (facts.record and isinstance(facts.record.state, Wiping))
        ):
            try:
                self.wipes.discard_report(facts.volume.identity)
            except OSError as error:
                problem = f"{facts.path} is not wiped yet: {error}; give the state folder write access"
                self.reporter.node_warning("VolumeWaiting", problem)
                return replace(step, action=Idle(), record=None)
        return step

    def _save_ledger(self) -> bool:
        if not (saved := self.ledger.save()):
            self.reporter.node_warning("LedgerUnwritable", self.ledger.problem)
        return saved

    def _observe(self, config: Config, scan: Scan) -> Snapshot:
        # Read this before the PVs. Otherwise a create that finishes between the two reads would be in neither.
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
            uptime=self.api.clock.monotonic(),
            now=self.api.clock.now(),
            nonce=self.new_nonce(),
            unlisted_folders=scan.unlisted_folders,
            unreadable_folders=scan.unreadable_folders,
            samples=self.scanner.samples.latest(),
            attached_drives=scan.attached_drives,
            listed_pools=frozenset(pool.name for pool in scan.pools if pool.is_listed),
            pvs=pvs,
            claims={claim.uid: claim for claim in self.view.claims.values()} if self.view.claims is not None else {},
            pv_changes=pv_changes,
            lost_ledger=self.ledger.lost,
            abandoned=self._abandoned(pvs),
            unshared=self.fetcher.elsewhere.unshared(),
            failed_wipes=self.wipes.failed(),
            being_created=being_created,
            rejected=self.retries.rejected_names(),
        )

    def _abandoned(self, pvs: Sequence[PersistentVolume]) -> frozenset[str]:
        """The UIDs of Released PVs with the policy Delete that are not in the ledger and that nobody is wiping.

        A running installation sets the status annotation within a second or two, so a longer silence means that it is
        gone.
        """
        now, ours = self.api.clock.monotonic(), self.ledger.history.pvs
        due = (pv for pv in pvs if pv.uid not in ours and pv.released and pv.policy == "Delete" and not pv.status)
        seen = {(pv.uid, pv.version): self._released_since.get((pv.uid, pv.version), now) for pv in due}
        self._released_since = seen
        return frozenset(uid for (uid, _), since in seen.items() if now - since > ABANDONED_AFTER)

    def _first_search_is_done(self, snapshot: Snapshot) -> bool:
        """With no ledger, search once for PVs that upstream left. A new Node skips this, to keep a scale-up cheap."""
        if snapshot.history.searched:
            return True
        young = self.api.clock.now() - datetime.fromisoformat(snapshot.node.created) < YOUNG_NODE
        if young and not snapshot.lost_ledger and not any(entry.fault for entry in snapshot.entries):
            return True
        return self.fetcher.search(snapshot)

    def _apply(self, snapshot: Snapshot, steps: Sequence[Step], began: float) -> None:
        self.wipes.prepare(set(self.ledger.history.volumes))
        writes = self.applier.writes_for(steps, began, self.ledger.problem)
        # A volume that is undecided for now keeps what is known of its wipe, such as that it keeps failing.
        wiping = {
            s.facts.volume.identity for s in steps if s.facts.volume and isinstance(s.action, Wipe | Fetch | Idle)
        }
        self.wipes.keep_only(wiping, [pv for pv in snapshot.pvs if pv.uid in self.ledger.history.pvs], snapshot.config)
        self.writer.send([*([write] for write in self.jobs.deletions()), *writes])
        self.reporter.lasting_conditions(steps)

    def _conclude(self, snapshot: Snapshot, scan: Scan, steps: Sequence[Step]) -> list[str]:
        """Returns the readiness problems, emits the Node's Events, and removes the start-up taint once all is ready."""
        problems = [*scan.problems, *self.retries.problems(), *filter(None, [self.ledger.problem])]
        missing_classes = snapshot.config.classes.keys() - snapshot.classes
        problems += map(no_storage_class, missing_classes)
        unnamed = SkipEntry(SkipReason.NO_HOSTNAME)
        no_hostname = (step for step in steps if step.action == unnamed)
        problems += {messages.skip(SkipReason.NO_HOSTNAME, step.facts).detail for step in no_hostname}
        notices = list(scan.notices)
        if lost := snapshot.lost_ledger:
            notices.append(f"the ledger was unreadable, so disks with unknown data are held until you delete {lost}")
        if is_tainted(snapshot) and not problems and not scan.more_to_come and all_published(steps):
            notices += (missing := missing_volumes(snapshot, steps, scan.pools))
            if not missing:
                self.writer.send([[lift(self.api, snapshot)]])
                problems += self.retries.problems()
        self.reporter.notices(notices)
        return problems


def _changes_a_record(step: Step) -> bool:
    return step.record not in (None, step.facts.record) or step.pv_record not in (None, step.facts.pv_record)


def _next_records(snapshot: Snapshot, steps: Sequence[Step]) -> tuple[dict[str, Record], dict[str, PvRecord]]:
    volumes, pvs = dict(snapshot.history.volumes), dict(snapshot.history.pvs)
    unseen = snapshot.history.unseen_pvs()
    # A volume that has moved can have a step at each of its paths. The step at its current path is applied last.
    for step in sorted(
        steps, key=lambda step: bool(step.facts.volume and step.facts.volume.identity == step.recorded_identity)
    ):
        facts = step.facts
        if step.record and step.recorded_identity:
            volumes[step.recorded_identity] = step.record
        if facts.volume and not facts.overlaps and (record := volumes.get(facts.volume.identity)):
            volumes[facts.volume.identity] = transitions.seen(record, facts)
        if step.pv_record and facts.pv:
            pvs[facts.pv.uid] = step.pv_record
        elif step.pv_record:
            if earlier := unseen.get(step.pv_record.identity):
                pvs.pop(earlier.stamp, None)
            pvs[step.pv_record.stamp] = step.pv_record
    return volumes, pvs


def _with_changes(records: Mapping[str, T], before: Mapping[str, T], after: Mapping[str, T]) -> dict[str, T]:
    """All the records, when a part of them has gone from `before` to `after`."""
    changed = {**records, **after}
    for key in before.keys() - after.keys():
        del changed[key]
    return changed


def build_reconciler(
    *,
    api: Api,
    ledger: Ledger,
    view: ClusterView,
    scanner: Scanner,
    other_pvs: OtherPvs,
    wipes: Wipes,
    jobs: Jobs,
    events: Recorder,
    registry: CollectorRegistry,
    wake: Callable[[], None],
    new_tasks: Callable[..., Tasks[Any, Any]] = Tasks,
) -> Reconciler:
    counters, retries, reporter = Counters(registry), Retries(api.clock), Reporter(events, lambda: view.node)
    # A write records its own outcome, so its late result is of no use.
    writer = Writer(new_tasks(api.clock, wake, good_for=0, lanes=WRITES_AT_ONCE), retries, reporter, wake)
    return Reconciler(
        api=api,
        ledger=ledger,
        view=view,
        scanner=scanner,
        at_rest=AtRest(),
        fetcher=Fetcher(
            api, view, scanner, other_pvs, new_tasks(api.clock, wake, (ApiError,), good_for=GOOD_FOR), retries
        ),
        applier=Applier(writer, PvWrites(api, view, reporter, counters), retries, wipes, reporter),
        writer=writer,
        retries=retries,
        wipes=wipes,
        jobs=jobs,
        reporter=reporter,
        counters=counters,
        wake=wake,
    )
