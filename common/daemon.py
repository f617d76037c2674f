"""The life of a daemon: its threads, its probes and its ordered stop."""

import argparse
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import prometheus_client
import structlog
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from common.kube.api import Api
from common.kube.election import LeaseSettings
from common.kube.transport import Transport
from common.runtime import flags, logs
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from common.runtime.pacing import RateLimit
from common.runtime.server import Reply, Server, verdict

log = structlog.get_logger()

STOP_PATIENCE = 20.0  # inside the 30 s that a pod gets by default
Check = Callable[[], list[str]]  # what is wrong, a line each


def run_program(program: str, body: Callable[[], int]) -> NoReturn:
    """Exits with what `body` returns, or with one line for a mistake of the user's."""
    try:
        sys.exit(body())
    except UsageError as error:
        print(f"{program}: {logs.printable(str(error))}", file=sys.stderr)
        sys.exit(2)


class Daemon:
    """Loops start in the order that they were added and stop in reverse, so add the elector before what acts."""

    def __init__(self, program: str, metric_prefix: str, options: argparse.Namespace, clock: Clock) -> None:
        agent = f"{program}/{flags.version()}"
        transport = Transport(agent, clock, options.kubeconfig, server=options.kube_api_endpoint)
        logs.configure(options.v)
        self.api = Api(transport, clock, RateLimit(options.kube_api_qps, options.kube_api_burst, clock))
        self.lease = lease_settings(options, transport.namespace)
        self.registry = CollectorRegistry()
        self.ready_checks: list[Check] = []
        self.health_checks: list[Check] = [self._dead_loops]
        self._prefix = metric_prefix
        self._clock = clock
        self._loops: list[tuple[threading.Thread, Callable[[], None] | None]] = []
        self._stopping = threading.Event()

        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=self.registry)
        build = Gauge(f"{metric_prefix}_build_info", "The version", ["version", "python"], registry=self.registry)
        build.labels(flags.version(), platform.python_version()).set(1)
        if options.listen_address:
            routes = {
                options.metrics_path: self._metrics,
                "/ready": lambda: verdict([line for check in self.ready_checks for line in check()]),
                "/healthz": lambda: verdict([line for check in self.health_checks for line in check()]),
            }
            self.add_loop("http", Server(options.listen_address, routes).run)

    def add_loop(self, name: str, run: Callable[[], None], stop: Callable[[], None] | None = None) -> None:
        """`run` must not return before `stop` is called. A loop with no `stop` ends with the process."""

        def guarded() -> None:
            try:
                run()
            except Exception:
                log.exception("a loop died, so /healthz fails", loop=name)

        self._loops.append((threading.Thread(target=guarded, name=name, daemon=True), stop))

    def export_leadership(self, leading: Callable[[], bool]) -> None:
        Gauge(f"{self._prefix}_leader", "1 while this process leads", registry=self.registry).set_function(leading)

    def run(self) -> int:
        # The kernel may hand a signal to any thread, which would not wake this one from a lock. A pipe does.
        signalled, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        log.info("starting", version=flags.version())
        for thread, _ in self._loops:
            thread.start()
        os.read(signalled, 1)
        self._stopping.set()
        log.info("stopping")
        deadline = self._clock.monotonic() + STOP_PATIENCE
        for thread, stop in reversed(self._loops):
            if stop:
                stop()
                thread.join(max(0, deadline - self._clock.monotonic()))
                if thread.is_alive():
                    log.error("a loop did not stop in time", loop=thread.name)
                    return 1
        return 0

    def _dead_loops(self) -> list[str]:
        if self._stopping.is_set():
            return []
        dead = [thread.name for thread, _ in self._loops if thread.ident and not thread.is_alive()]
        return [f"the {name} loop has died; see the log" for name in dead]

    def _metrics(self) -> Reply:
        return 200, "text/plain; version=0.0.4; charset=utf-8", prometheus_client.generate_latest(self.registry)


def lease_settings(options: argparse.Namespace, credentials_namespace: str) -> LeaseSettings | None:
    if not options.leader_elect:
        return None
    settings = LeaseSettings(
        options.leader_elect_resource_namespace or flags.own_namespace(credentials_namespace),
        options.leader_elect_resource_name,
        options.leader_elect_lease_duration,
        options.leader_elect_renew_deadline,
        options.leader_elect_retry_period,
    )
    if not settings.name:
        raise UsageError("--leader-elect-resource-name is empty; name the Lease, or pass --leader-elect=false")
    if not settings.retry_period < settings.renew_deadline < settings.duration:
        raise UsageError(
            f"--leader-elect-retry-period ({settings.retry_period:g}s) must be below --leader-elect-renew-deadline "
            f"({settings.renew_deadline:g}s), and that below --leader-elect-lease-duration ({settings.duration:g}s)"
        )
    return settings
