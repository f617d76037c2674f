"""The agent's flags, and all its wiring."""

import argparse
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from agent import metrics
from agent.apply import Applier
from agent.check import check
from agent.cluster import ClusterView
from agent.config.live import LiveConfig
from agent.host.scan import Scanner
from agent.host.wakeups import Wakeups
from agent.ledger import Ledger
from agent.loop import Loop, Signals
from agent.nudge import Nudger
from agent.reconcile import Reconciler
from agent.report import Reporter
from agent.seat import DEFAULT_STATE_DIR, Seat
from agent.selection.selector import Selector
from agent.wipe.job_main import run_job
from agent.wipe.jobs import Jobs
from agent.wipe.runner import Wipes
from common.contract import names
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
    if options.check:
        return check(options.config_dir, state_dir, node_name, clock)
    if options.wipe_job:
        logs.configure(options.v)
        return run_job(options.wipe_job, Api(Transport(PROGRAM, clock, options.kubeconfig), clock), state_dir)
    config = LiveConfig(options.config_dir)
    if not flags.is_object_name(node_name):
        raise UsageError(f"MY_NODE_NAME is {node_name!r}; set it to this Node's name, from the pod's spec.nodeName")
    return _wire(options, config, node_name, state_dir, clock).run()


def _wire(options: argparse.Namespace, config: LiveConfig, node_name: str, state_dir: Path, clock: Clock) -> Daemon:
    daemon = Daemon(PROGRAM, metrics.PREFIX, options, clock)
    signals = Signals(clock)
    lease = daemon.lease and replace(daemon.lease, name=names.shorten(f"{daemon.lease.name}-{node_name}", 253))

    def lease_metadata() -> Mapping[str, object] | None:
        if (node := view.node) is None:
            return None
        return {"labels": {names.NODE: names.label_value(node_name)}, "ownerReferences": [node.owner_reference]}

    elector = Elector(daemon.api, lease, signals.wake, lease_metadata)
    api = daemon.api.guarded(lambda: elector.leading and not signals.stopping)
    events = Recorder(daemon.api, PROGRAM, node_name)
    jobs = Jobs(api, flags.own_namespace(api.transport.namespace), node_name, state_dir, os.environ, signals.wake)
    wipes = Wipes(api, jobs, state_dir, options.max_concurrent_wipes, signals.wake)
    nudger = Nudger(api)

    def volume_changed(change: Change[PersistentVolume]) -> None:
        wipes.notice(change)
        nudger.notice(change)

    view = ClusterView(api, node_name, signals.wake, volume_changed, elector.poke)
    figures = metrics.Metrics(daemon.registry, config, wipes.snapshot)
    reporter = Reporter(events, lambda: view.node)
    wakeups = Wakeups(config.folder, signals.disks_changed, signals.config_changed)
    seat = Seat(state_dir, daemon.api, lease.namespace if lease else None)
    reconciler = Reconciler(
        api,
        Ledger(state_dir, clock),
        view,
        Scanner(clock, options.health_check_period, signals.disk_answered),
        Selector(clock, signals.disks_changed),
        wipes,
        Applier(api, view, wipes, reporter, figures),
        reporter,
        figures,
        signals.heartbeat,
    )
    loop = Loop(
        reconciler,
        config,
        jobs,
        wakeups,
        signals,
        lambda: elector.leading,
        options.discovery_period,
        options.config_sync_period,
    )

    def campaign() -> None:
        if seat.take(reconciler.ledger, lambda: signals.stopping):
            elector.run(seat.name)

    def work() -> None:
        if seat.wait():
            loop.run()

    def problems() -> list[str]:
        if not seat.taken:
            return seat.problems
        return view.problems() + (loop.problems + jobs.problems() if elector.leading else elector.problems())

    daemon.export_leadership(lambda: elector.leading)
    daemon.ready_checks.append(problems)
    daemon.health_checks += [signals.stuck, jobs.dead]
    daemon.add_loop("wakeups", wakeups.run)
    for cache in (view.nodes, view.volumes, view.classes):
        daemon.add_loop(cache.resource.plural, cache.run)
    daemon.add_loop("election", campaign, elector.resign)
    daemon.add_loop("nudges", nudger.run)
    daemon.add_loop("events", events.run, events.stop)
    daemon.add_loop("volumes", work, signals.stop)
    return daemon
