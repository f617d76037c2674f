"""Puts together the parts that make a pass."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry

from agent.apply.applier import Applier
from agent.apply.counters import Counters
from agent.apply.events import Reporter
from agent.apply.jobs import Jobs
from agent.apply.pv_writes import PvWrites
from agent.apply.retries import Retries
from agent.apply.wipes import Wipes
from agent.apply.writer import Writer
from agent.cluster.other_pvs import OtherPvs
from agent.cluster.view import ClusterView
from agent.host.scan import Scanner
from agent.ledger.file import Ledger
from agent.loop.at_rest import AtRest
from agent.loop.fetch import Fetcher
from agent.loop.reconcile import Reconciler
from common.kube.api import Api
from common.kube.errors import ApiError
from common.kube.events import Recorder
from common.runtime.tasks import Tasks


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
    writer = Writer(new_tasks(api.clock, wake, good_for=0), retries, reporter, wake)
    return Reconciler(
        api=api,
        ledger=ledger,
        view=view,
        scanner=scanner,
        at_rest=AtRest(),
        fetcher=Fetcher(api, view, scanner, other_pvs, new_tasks(api.clock, wake, (ApiError,), good_for=5), retries),
        applier=Applier(writer, PvWrites(api, view, reporter, counters), retries, wipes, reporter),
        writer=writer,
        retries=retries,
        wipes=wipes,
        jobs=jobs,
        reporter=reporter,
        counters=counters,
        wake=wake,
    )
