"""Joins the watches, the queue and the workers."""

import argparse
from collections.abc import Callable

from cleanup_controller.metrics import Metrics
from cleanup_controller.on_demand.capacities import Capacities
from cleanup_controller.on_demand.claims import Dispatcher
from cleanup_controller.on_demand.nodes import NodeOffers
from common.contract.objects import StorageClass
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import Json
from common.kube.events import Recorder
from common.kube.resources import STORAGE_CLASSES
from common.kube.watch import Watch
from common.kube.workqueue import WorkQueue
from common.runtime import flags

# Two work items besides the claims, whose keys all have a slash.
EVERYTHING, CAPACITIES = "everything", "capacities"


class OnDemand:
    def __init__(
        self, api: Api, options: argparse.Namespace, leading: Callable[[], bool], recorder: Recorder, metrics: Metrics
    ) -> None:
        self.queue = WorkQueue(api.clock)
        self._class_names = frozenset(options.on_demand_classes)
        self._leading = leading
        wake = self.look_at_everything
        self._classes = WatchCache(api, STORAGE_CLASSES, self._decode_class, on_change=lambda _: wake(), on_sync=wake)
        self._nodes = NodeOffers(api, self._class_names, self._look_at_capacities, self._look_at_claims_of, wake)
        self._capacities = Capacities(api, flags.own_namespace(api.transport.namespace), self._look_at_capacities, wake)
        self._claims = Dispatcher(
            api=api,
            class_names=self._class_names,
            nodes=self._nodes,
            recorder=recorder,
            metrics=metrics,
            agent_timeout=options.agent_timeout,
            wake=self.queue.add,
            on_sync=wake,
        )
        self.watches: list[Watch] = [self._classes, self._nodes.cache, self._capacities.cache, self._claims.cache]

    def problems(self) -> list[str]:
        return [problem for watch in self.watches for problem in watch.problems()]

    def look_at_everything(self) -> None:
        self.queue.add(EVERYTHING)

    def reconcile(self, key: str) -> float | None:
        if not self._leading() or self.problems():
            self._claims.forget_waits()
            return None
        classes = {storage_class.name: storage_class for storage_class in self._classes.values()}
        if key == CAPACITIES:
            return self._capacities.reconcile(self._nodes, classes)
        if key != EVERYTHING:
            return self._claims.reconcile(key, classes)
        for each in (CAPACITIES, *(str(waiting.claim) for waiting in self._claims.cache.values())):
            self.queue.add(each)
        return None

    def _decode_class(self, document: Json) -> StorageClass | None:
        return found if (found := StorageClass.decode(document)).name in self._class_names else None

    def _look_at_capacities(self) -> None:
        self.queue.add(CAPACITIES)

    def _look_at_claims_of(self, node: str) -> None:
        for key in self._claims.waiting_at(node):
            self.queue.add(key)
