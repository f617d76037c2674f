"""All the controller's wiring."""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

import structlog

from cleanup_controller import metrics
from cleanup_controller.apply.annotator import Annotator
from cleanup_controller.apply.backoff import WriteBackoff
from cleanup_controller.apply.deleter import Deleter
from cleanup_controller.apply.node_check import NodeCheck
from cleanup_controller.apply.pods import StuckPods
from cleanup_controller.apply.replacer import Replacer
from cleanup_controller.apply.reporter import Reporter
from cleanup_controller.observe.observer import ALL_VOLUMES, Observer
from cleanup_controller.observe.replacements import ReplacementObserver
from cleanup_controller.on_demand.wiring import OnDemand
from cleanup_controller.options import PROGRAM, parse
from cleanup_controller.reconciler import Reconciler
from cleanup_controller.workers import Workers
from common.contract import names
from common.contract.self_report import SelfReport
from common.daemon import Daemon, run_program
from common.kube.api import Api
from common.kube.election import Elector
from common.kube.events import Recorder
from common.kube.workqueue import WorkQueue
from common.runtime import flags
from common.runtime.clock import Clock

log = structlog.get_logger()


def main() -> NoReturn:
    run_program(PROGRAM, lambda: build(parse(sys.argv[1:]), Clock()).run())


def build(options: argparse.Namespace, clock: Clock) -> Daemon:
    daemon = Daemon(PROGRAM, metrics.PREFIX, options, clock)
    if not (options.storageclass_names or options.on_demand_classes):
        log.warning("no --storageclass-names were given, so nothing will be deleted")
    if options.dry_run:
        log.info("this is a dry run, so nothing will be deleted")

    on_election: list[Callable[[], None]] = []

    def leadership_changed() -> None:
        for look_at_everything in on_election:
            look_at_everything()

    def lease_metadata() -> Mapping[str, object]:
        problems = (line for check in daemon.ready_checks if check != elector.problems for line in check())
        report = SelfReport(version=version, problems=tuple(problems))
        return {"labels": {names.CONTROLLER: ""}, "annotations": report.annotations()}

    version = flags.version()
    elector = Elector(daemon.api, daemon.lease, leadership_changed, lease_metadata)
    api = daemon.api.guarded(lambda: elector.leading)
    figures, recorder = metrics.Metrics(daemon.registry), Recorder(api, PROGRAM)
    daemon.export_leadership(lambda: elector.leading)
    daemon.ready_checks.append(elector.problems)
    daemon.add_loop("election", elector.run, elector.resign)
    daemon.add_loop("events", recorder.run, recorder.stop)
    if options.storageclass_names or not options.on_demand_classes:
        on_election.append(_add_cleanup(daemon, api, options, elector, recorder, figures))
    if options.on_demand_classes:
        on_demand = OnDemand(api, options, lambda: elector.leading, recorder, figures)
        on_election.append(on_demand.look_at_everything)
        daemon.ready_checks.append(on_demand.problems)
        for watch in on_demand.watches:
            daemon.add_loop(f"on-demand {watch.resource.plural}", watch.run)
        _add_workers(daemon, "on-demand", on_demand.queue, on_demand.reconcile, options.worker_threads)
    return daemon


def _add_cleanup(
    daemon: Daemon,
    api: Api,
    options: argparse.Namespace,
    elector: Elector,
    recorder: Recorder,
    figures: metrics.Metrics,
) -> Callable[[], None]:
    """Returns the function that has every PV looked at."""
    clock = api.clock
    queue, dead_queue = WorkQueue(clock), WorkQueue(clock)

    def look_at_everything() -> None:
        queue.add(ALL_VOLUMES)
        dead_queue.add(ALL_VOLUMES)

    observer = Observer(api, options, elector, queue.add, dead_queue.add)
    pods = StuckPods(api, observer.claims, recorder, options.dry_run) if options.delete_stuck_pods else None
    reporter = Reporter(recorder, clock, options.dry_run)
    backoff, deleter = WriteBackoff(clock), Deleter(api, figures)
    reconciler = Reconciler(
        options=options,
        queue=queue,
        observer=observer,
        node_check=NodeCheck(api, lambda count: observer.missing_aliases(queue.upcoming(count))),
        deleter=deleter,
        annotator=Annotator(api, observer, backoff, recorder),
        backoff=backoff,
        reporter=reporter,
        recorder=recorder,
        pods=pods,
    )
    replacer = Replacer(
        api=api,
        options=options,
        queue=dead_queue,
        observer=observer,
        reader=ReplacementObserver(
            api=api,
            options=options,
            observer=observer,
            elector=elector,
            nodes_braked=lambda: observer.braked() or reporter.any_paused(),
        ),
        deleter=deleter,
        backoff=WriteBackoff(clock),
        recorder=recorder,
        metrics=figures,
    )

    figures.paused.set_function(lambda: elector.leading and reporter.any_paused())
    figures.missing_nodes.set_function(observer.missing_nodes)
    figures.stale_volumes.set_function(observer.stale_volumes)
    figures.duplicate_volumes.set_function(observer.duplicate_volumes)
    figures.dead_volumes.set_function(lambda: len(observer.dead_drives))
    figures.replacements_paused.set_function(lambda: len(replacer.paused) if elector.leading else 0)
    daemon.ready_checks.insert(0, observer.problems)

    # Loops that only read need no stop, so a stalled request of theirs cannot keep the Lease from being given up.
    daemon.add_loop("nodes", observer.nodes.run)
    daemon.add_loop("volumes", observer.volumes.run)
    daemon.add_loop("claims", observer.claims.run)
    for machines in observer.machines:
        figures.crd_in_use.labels(str(machines.kind)).set_function(machines.in_use)
        daemon.add_loop(str(machines.kind), machines.run)
    if pods:
        _add_workers(daemon, "pods", pods.queue, pods.sweep, 1)
    if options.replace_dead_after:
        daemon.add_loop("replacer", lambda: dead_queue.work(replacer.reconcile), dead_queue.close)
    _add_workers(daemon, "worker", queue, reconciler.reconcile, options.worker_threads)
    return look_at_everything


def _add_workers(
    daemon: Daemon, name: str, queue: WorkQueue, handle: Callable[[str], float | None], count: int
) -> None:
    workers = Workers(queue, handle, count)
    daemon.add_loop(f"{name}-pool", workers.supervise, workers.stop)
    for number in range(count):
        daemon.add_loop(f"{name}-{number}", workers.work, queue.close)
