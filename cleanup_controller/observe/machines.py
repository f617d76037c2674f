"""The objects that stand for machines, where the cluster has them. Their CRDs may come, go and change version."""

import threading
from collections.abc import Callable, Iterable

import structlog

from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json, version_of
from common.kube.errors import ApiError, Forbidden, NotFound, Unavailable
from common.kube.resources import Resource
from common.runtime.frozen import frozen
from common.runtime.pacing import backoff

log = structlog.get_logger()

KINDS = (  # The version is left open, because discovery tells which one is served.
    Resource("karpenter.sh", "", "nodeclaims", "NodeClaim"),
    Resource("cluster.x-k8s.io", "", "machines", "Machine"),
    Resource("machine.openshift.io", "", "machines", "Machine"),
)
CONFIRM_AFTER = 2.0  # Discovery can omit a kind for a moment while its versions change, so it is asked twice.


@frozen
class CachedMachine:
    node: str
    version: int


def _decode(document: Json) -> CachedMachine | None:
    status = document.get("status") or {}
    node = status.get("nodeName") or (status.get("nodeRef") or {}).get("name")
    return CachedMachine(node, version_of(document)) if node else None


class _Watch:
    """The objects of one served version, by the Node that they name."""

    def __init__(
        self, api: Api, resource: Resource, on_change: Callable[[str], None], on_sync: Callable[[], None]
    ) -> None:
        self.by_node: dict[str, frozenset[str]] = {}
        self.cache = WatchCache(api, resource, _decode, on_change=self._index, on_sync=on_sync)
        self.thread = threading.Thread(target=self.cache.run, name=str(resource), daemon=True)
        self.has_worked = False
        self.refusals = 0  # This many checks in a row have found the watch forbidden.
        self._on_change = on_change

    @property
    def left_out(self) -> bool:
        """A server that is starting refuses everyone for a moment, so one refusal does not end a working watch."""
        return isinstance(self.cache.error, Forbidden) and (not self.has_worked or self.refusals > 1)

    def _index(self, change: Change[CachedMachine]) -> None:
        before, after = (machine.node if machine else "" for machine in (change.old, change.new))
        if before == after:
            return
        if after:
            self.by_node[after] = self.by_node.get(after, frozenset()) | {change.key}
        if before and (others := self.by_node[before] - {change.key}):
            self.by_node[before] = others
        elif before:
            del self.by_node[before]
        self._on_change(before or after)


class MachineKind:
    """Follows one kind. `on_change` gets a Node's name, and `on_state` tells that `problems` may differ."""

    def __init__(
        self, api: Api, kind: Resource, interval: float, on_change: Callable[[str], None], on_state: Callable[[], None]
    ) -> None:
        self.kind = kind
        self._api = api
        self._interval = interval
        self._on_change = on_change
        self._on_state = on_state
        self._watch: _Watch | None = None
        self._discovery_problem = f"it is not known yet whether {kind} are served"
        self._discovery_refusal = ""
        self._absent_once = False
        self._announced: object = None
        self._wake = threading.Event()

    def in_use(self) -> bool:
        watch = self._watch
        return watch is not None and watch.cache.synced

    def problems(self) -> list[str]:
        """Why nothing may be deleted. A kind that is absent or forbidden is no problem."""
        watch, problem = self._watch, self._discovery_problem
        if watch is None:
            return [problem] if problem else []
        return [] if watch.left_out else watch.cache.problems()

    def naming(self, nodes: Iterable[str]) -> str:
        """An object that names one of these Nodes, or nothing."""
        watch = self._watch
        if watch is None or watch.left_out:
            return ""
        keys = [key for node in nodes for key in watch.by_node.get(node, ())]
        return f"{self.kind.kind} {min(keys)} ({self.kind.group})" if keys else ""

    def run(self) -> None:
        """Runs as long as the process does."""
        failures = 0
        try:
            while True:
                self._wake.clear()
                try:
                    wait, failures = self._check(), 0
                except ApiError as error:
                    failures += 1
                    if failures == 1:
                        log.warning("cannot tell whether a CRD is served", resource=str(self.kind), error=str(error))
                    self._discovery_problem = str(error)
                    wait = max(error.retry_after, backoff(failures, 0.2, 10))
                self._announce()
                if failures or self._absent_once:
                    self._api.clock.sleep(wait)
                else:
                    self._wake.wait(wait)
        finally:
            self._discovery_problem = f"{self.kind} are no longer followed"
            self._follow(None)

    def _check(self) -> float:
        """Starts, replaces or ends the watch. Returns the time until the next check."""
        watch = self._watch
        if watch and not watch.thread.is_alive():
            raise RuntimeError(f"the watch of {self.kind} died")
        if watch:
            watch.refusals = watch.refusals + 1 if isinstance(watch.cache.error, Forbidden) else 0
        try:
            served, self._discovery_refusal = self._served(), ""
        except Forbidden as error:
            served, self._discovery_refusal = watch.cache.resource if watch else None, str(error)
        self._absent_once = bool(watch and not served and not self._absent_once)
        if self._absent_once:
            return min(self._interval, CONFIRM_AFTER)
        if served != (watch.cache.resource if watch else None):
            self._follow(served)
        self._discovery_problem = ""
        return self._interval

    def _served(self) -> Resource | None:
        """The best version that has this kind. A group's preferred version need not: OpenShift's does not."""
        group = self.kind.group
        try:
            versions = self._api.discover(f"/apis/{group}").get("versions") or ()
        except NotFound:
            return None
        for version in (entry["version"] for entry in versions):
            try:
                offered = self._api.discover(f"/apis/{group}/{version}").get("resources") or ()
            except NotFound:
                raise Unavailable(f"the versions of {group} are changing") from None
            if any(entry["name"] == self.kind.plural for entry in offered):
                return Resource(group, version, self.kind.plural, self.kind.kind)
        return None

    def _follow(self, resource: Resource | None) -> None:
        old = self._watch
        self._watch = new = _Watch(self._api, resource, self._on_change, self._sync_changed) if resource else None
        if old:
            old.cache.stop()
        if new:
            new.thread.start()

    def _sync_changed(self) -> None:
        if (watch := self._watch) and watch.cache.synced:
            watch.has_worked = True
        elif watch and isinstance(watch.cache.error, NotFound):
            self._wake.set()
        self._announce()

    def _announce(self) -> None:
        watch, resource = self._watch, str(self.kind)
        refusal = str(watch.cache.error) if watch and watch.left_out else self._discovery_refusal
        state = watch and watch.cache.resource, self.in_use(), bool(self.problems()), refusal
        if state == self._announced:
            return
        self._announced = state
        if watch and watch.cache.synced:
            log.info("watching machines", resource=resource, version=watch.cache.resource.version)
        elif refusal:
            log.warning("going on without a CRD that is forbidden", resource=resource, error=refusal)
        elif not self.problems():
            log.info("a CRD is not served", resource=resource)
        self._on_state()
