"""The agent's flags, and all its wiring."""

import argparse
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agent.cluster.offers import Offers
from agent.cluster.other_pvs import OtherPvs, lease_name
from agent.cluster.recovery_key import RecoveryKey
from agent.cluster.view import ClusterView
from agent.config.load import LiveConfig
from agent.discovery import Discovery
from agent.drives.inventory import Inventory
from agent.drives.selector import Selector, idle_rules
from agent.host.scan import Scanner
from agent.host.wakeups import Wakeups
from agent.ledger.file import Ledger
from agent.ledger.state_folder import DEFAULT_STATE_DIR, StateFolder
from agent.loop import STARTING, Loop, Signals
from agent.metrics import DriveGauges, Gauges
from agent.operations import Operations
from agent.volumes.counters import PREFIX
from agent.volumes.jobs import Jobs
from agent.volumes.reconcile import build_reconciler
from agent.volumes.scheduler_hint import SchedulerHints
from agent.volumes.wipes import Wipes
from common.contract import names
from common.contract.self_report import SelfReport
from common.contract.volume import PersistentVolume
from common.daemon import Daemon, run_program
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.election import Elector
from common.kube.events import Recorder
from common.kube.transport import Transport
from common.runtime import flags, logs
from common.runtime.clock import Clock
from common.runtime.errors import UsageError

if TYPE_CHECKING:
    from agent.pools.preparer import Preparer

PROGRAM = "local-volume-provisioner"


def parser() -> flags.Flags:
    parser = flags.Flags(PROGRAM, "Publishes this node's disks as local PersistentVolumes, and wipes them on release.")
    parser.add("config-dir", Path, "/etc/provisioner/config", "the folder where the ConfigMap is mounted")
    parser.add("state-dir", Path, DEFAULT_STATE_DIR, "a folder on the host for the ledger and the locks")
    parser.add("check", flags.boolean, "false", "print what would be published or skipped, and change nothing")
    parser.add("discovery-period", flags.period, "10s", "the time between rescans, for changes that raise no event")
    parser.add("config-sync-period", flags.period, "5s", "the same for the config")
    parser.add("health-check-period", flags.period, "5m", "the time between small reads of each disk")
    parser.add("max-concurrent-wipes", flags.count, "8", "how many disks are wiped at once")
    # The Lease is slow because a cluster has thousands of them.
    parser.add_daemon_flags(lease_timing=("120s", "100s", "40s"), qps=200, burst=1000)
    parser.add_argument("--wipe-job", help=argparse.SUPPRESS)
    return parser


def main() -> None:
    run_program(PROGRAM, _run)


def _run() -> int:
    options, clock = parser().parse(sys.argv[1:]), Clock()
    node_name, state_dir = os.environ.get("MY_NODE_NAME", ""), options.state_dir.absolute()
    if options.check:  # The daemon needs neither of these two modules.
        from agent.check import check

        return check(options.config_dir, state_dir, node_name, clock)
    if options.wipe_job:
        from agent.volumes.job_pod import run_job

        logs.configure(options.v)
        return run_job(options.wipe_job, Api(Transport(PROGRAM, clock, options.kubeconfig), clock), state_dir)
    config = LiveConfig(options.config_dir)
    if not flags.is_object_name(node_name):
        raise UsageError(f"MY_NODE_NAME is {node_name!r}; set it to this Node's name, from the pod's spec.nodeName")
    return _wire(options, config, node_name, state_dir, clock).run()


def _wire(options: argparse.Namespace, config: LiveConfig, node_name: str, state_dir: Path, clock: Clock) -> Daemon:
    daemon = Daemon(PROGRAM, PREFIX, options, clock)
    signals, version = Signals(clock), flags.version()
    lease = daemon.lease and replace(daemon.lease, name=lease_name(daemon.lease, node_name))

    def lease_metadata() -> Mapping[str, object] | None:
        if (node := view.node) is None:
            return None
        classes = config.current.classes
        report = SelfReport(
            version=version,
            problems=tuple(problems_as_leader()),
            classes=tuple(sorted(classes)),
            config_error=config.error,
            notices=(*config.warnings, *reconciler.reporter.noticed),
            idle_rules={}
            if STARTING in loop.problems
            else idle_rules(classes, discovery.verdicts, discovery.scan.entries),
        )
        labels = {names.NODE: names.label_value(node_name)}
        return {"labels": labels, "annotations": report.annotations(), "ownerReferences": [node.owner_reference]}

    def problems_as_leader() -> list[str]:
        return view.problems() + loop.problems + jobs.problems()

    elector = Elector(daemon.api, lease, signals.wake, lease_metadata)
    api = daemon.api.guarded(lambda: elector.leading and not signals.stopping)
    events = Recorder(daemon.api, PROGRAM, node_name)
    namespace = flags.own_namespace(api.transport.namespace)
    jobs = Jobs(api, namespace, node_name, state_dir, os.environ, signals.wake)

    def wipe_ended() -> None:
        (signals.host_changed if ledger.history.groups else signals.wake)()  # it may have given a slice a new key

    operations = Operations(clock, options.max_concurrent_wipes)
    wipes = Wipes(api, jobs, operations, state_dir, wipe_ended)
    hints = SchedulerHints(api)

    def pv_changed(change: Change[PersistentVolume]) -> None:
        wipes.notice(change)
        hints.notice(change)

    view = ClusterView(api, node_name, signals.wake, pv_changed, elector.poke)
    ledger = Ledger(state_dir, clock)
    scanner = Scanner(clock, options.health_check_period, signals.read_answered)
    other_pvs = OtherPvs(api, node_name, daemon.lease)

    def new_preparer() -> "Preparer":
        from agent.pools.allocator import Allocator  # only a node that prepares drives pays for these in memory
        from agent.pools.logical_volumes import LogicalVolumes
        from agent.pools.observe import Observer
        from agent.pools.preparer import Preparer
        from agent.pools.steps import Steps
        from agent.pools.work import Workshop

        workshop = Workshop(state_dir, node_name, api, other_pvs, RecoveryKey(api, namespace))
        observer = Observer(clock, signals.host_changed, state_dir, node_name)
        steps = Steps(clock, operations, signals.host_changed, signals.pools_changed)
        allocator = Allocator(ledger, LogicalVolumes(state_dir, node_name, other_pvs), steps, clock)
        return Preparer(ledger, workshop, observer, steps, allocator, signals.host_changed)

    offers = Offers(api, view, events)
    selector = Selector(clock, signals.host_changed, sysfs=scanner.readings.since_the_scan)
    discovery = Discovery(scanner, selector, view, ledger, offers, new_preparer)
    reconciler = build_reconciler(
        api=api,
        ledger=ledger,
        view=view,
        scanner=scanner,
        other_pvs=other_pvs,
        wipes=wipes,
        jobs=jobs,
        events=events,
        registry=daemon.registry,
        wake=signals.wake,
    )
    inventory = Inventory(
        api=api,
        view=view,
        other_pvs=other_pvs,
        operations=operations,
        installation=f"{namespace}/{options.leader_elect_resource_name}",
        ledger=ledger,
        reporter=reconciler.reporter,
        health_period=options.health_check_period,
        wake=signals.wake,
        rescan=signals.host_changed,
        sysfs=scanner.readings.since_the_scan,
    )
    daemon.registry.register(Gauges(config, reconciler, discovery))
    daemon.registry.register(DriveGauges(inventory))
    wakeups = Wakeups(config.folder, signals.host_changed, signals.config_changed)
    state_folder = StateFolder(state_dir, daemon.api, lease.namespace if lease else None)
    loop = Loop(
        reconciler=reconciler,
        discovery=discovery,
        inventory=inventory,
        operations=operations,
        offers=offers,
        config=config,
        wakeups=wakeups,
        signals=signals,
        leading=lambda: elector.leading,
        on_turn=elector.renew_if_outdated,
        on_started=elector.poke,  # Until the Lease is renewed, its report says that the agent is not ready.
        discovery_period=options.discovery_period,
        config_period=options.config_sync_period,
    )

    def campaign() -> None:
        if state_folder.take(ledger, lambda: signals.stopping):
            elector.run(state_folder.lock_name)

    def work() -> None:
        if state_folder.wait():
            loop.run()

    def problems() -> list[str]:
        if not state_folder.taken:
            return state_folder.problems
        return problems_as_leader() if elector.leading else view.problems() + elector.problems()

    daemon.export_leadership(lambda: elector.leading)
    daemon.ready_checks.append(problems)
    daemon.health_checks += [signals.stuck, jobs.dead, view.dead]
    daemon.add_loop("wakeups", wakeups.run)
    for cache in (view.nodes, view.pvs, view.classes, inventory.objects.cache):
        daemon.add_loop(cache.resource.plural, cache.run)
    daemon.add_loop("election", campaign, elector.resign)
    daemon.add_loop("scheduler hints", hints.run)
    daemon.add_loop("offers", offers.run)
    daemon.add_loop("drives", inventory.objects.run)
    daemon.add_loop("events", events.run, events.stop)
    daemon.add_loop("volumes", work, signals.stop)
    return daemon
