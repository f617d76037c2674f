"""When the agent makes a pass: as soon as something changes, and on a timer in case a change was missed."""

import math
import random
import threading
from collections.abc import Callable

import structlog

from agent.cluster.offers import Offers
from agent.config.load import LiveConfig
from agent.config.model import sources
from agent.discovery import Depth, Discovery
from agent.drives.inventory import Inventory
from agent.host.wakeups import Wakeups
from agent.model.volume import SkipReason
from agent.operations import Operations
from agent.volumes.actions import SkipEntry
from agent.volumes.reconcile import Reconciler
from common.kube.errors import ApiError, Conflict, NotLeading
from common.runtime.clock import Clock
from common.runtime.pacing import backoff

log = structlog.get_logger()

STUCK_AFTER = 600.0  # a pass has timeouts on everything but the state folder's disk
CONFIRM_SCAN_AFTER = 1.0  # for a scan during which the mount table changed
AFTER_POOLS = 2.0  # a pass that had only pools to look after is followed by a whole one within this many seconds
# A pass goes over every volume. So after FREE_PASSES passes in quick succession, the loop waits between passes to let
# changes gather, and waits longer on a node with more volumes.
FREE_PASSES, GAP_PER_VOLUME, LONGEST_GAP = 8, 0.002, 1.0
STARTING = "the first pass is not finished"
_UNCLAIMED = SkipEntry(SkipReason.UNCLAIMED)


class Signals:
    """How other threads ask for a pass."""

    def __init__(self, clock: Clock) -> None:
        self.any = threading.Event()
        self.asked = threading.Event()
        self.mounts = threading.Event()
        self.host = threading.Event()
        self.answer = threading.Event()
        self.pools = threading.Event()
        self.config = threading.Event()
        self.stopping = False
        self.busy_since: float | None = None
        self._clock = clock

    def wake(self) -> None:
        self.asked.set()
        self.any.set()

    def host_changed(self) -> None:
        self.host.set()
        self.wake()

    def mount_event(self) -> None:
        """This alone asks for no pass, since most mounts are some pod's."""
        self.mounts.set()
        self.any.set()

    def read_answered(self) -> None:
        self.answer.set()
        self.wake()

    def pools_changed(self) -> None:
        """A claim has changed, or a volume was made for one. The volumes are planned only if that changes an entry."""
        self.pools.set()
        self.any.set()

    def config_changed(self) -> None:
        self.config.set()
        self.wake()

    def stop(self) -> None:
        self.stopping = True
        self.any.set()

    def stuck(self) -> list[str]:
        since = self.busy_since
        late = since is not None and self._clock.monotonic() - since > STUCK_AFTER
        return [f"one pass has taken more than {STUCK_AFTER:g} s; check the state folder's disk"] if late else []


class Loop:
    def __init__(
        self,
        *,
        reconciler: Reconciler,
        discovery: Discovery,
        inventory: Inventory,
        operations: Operations,
        offers: Offers,
        config: LiveConfig,
        wakeups: Wakeups,
        signals: Signals,
        leading: Callable[[], bool],
        on_turn: Callable[[], None],
        on_started: Callable[[], None],
        discovery_period: float,
        config_period: float,
    ) -> None:
        self.problems = [STARTING]
        self._reconciler = reconciler
        self._config = config
        self._discovery = discovery
        self._inventory = inventory
        self._operations = operations
        self._offers = offers
        self._wakeups = wakeups
        self._signals = signals
        self._leading = leading
        self._on_turn = on_turn
        self._on_started = on_started
        self._discovery_period = discovery_period
        self._config_period = config_period
        self._clock = reconciler.api.clock
        self._next_config = self._next_scan = self._next_resync = self._next_pass = self._not_before = 0.0
        self._next_regular_scan = self._paced_until = 0.0
        self._failures = 0
        self._unclaimed: set[str] = set()
        wakeups.on_mount_event = signals.mount_event

    def run(self) -> None:
        signals = self._signals
        try:
            while not signals.stopping:
                signals.any.clear()
                woken = _take(signals.asked)
                signals.busy_since = self._clock.monotonic()
                self._follow_config()
                self._follow_mounts()
                if self._reconciler.record_wipes():
                    self._next_scan = self._next_pass = 0
                now = self._clock.monotonic()
                if now < self._not_before:
                    self._next_pass = self._not_before
                elif (is_due := woken or signals.host.is_set() or now >= self._next_pass) or signals.pools.is_set():
                    self._pass(now, only_for_pools=not is_due and self.problems != [STARTING])
                    self._pace_passes()
                next_follow = self._inventory.follow(can_wait=signals.any.is_set()) or math.inf
                next_look = min(self._next_pass, self._next_config, next_follow)
                self._on_turn()
                signals.busy_since = None
                if not signals.stopping:
                    signals.any.wait(max(0, next_look - self._clock.monotonic()))
                if not signals.stopping:  # a change on the host does not wait for others to gather
                    signals.host.wait(max(0, self._paced_until - self._clock.monotonic()))
        finally:
            self._reconciler.jobs.switch(False)
            self._reconciler.wipes.stop()
            self._reconciler.record_wipes()

    def _pace_passes(self) -> None:
        now, gap = self._clock.monotonic(), min(GAP_PER_VOLUME * len(self._reconciler.steps), LONGEST_GAP)
        self._paced_until = min(max(self._paced_until, now - FREE_PASSES * gap), now) + gap

    def _follow_config(self) -> None:
        config, now = self._config, self._clock.monotonic()
        if _take(self._signals.config) or now >= self._next_config:
            self._next_config = now + self._config_period
            if config.reload():
                self._signals.host.set()
        self._reconciler.jobs.switch(config.current.use_job_for_cleaning)
        self._reconciler.view.watch_claims(bool(config.current.on_demand_classes), self._signals.pools_changed)
        if config.error:
            self._reconciler.reporter.node_warning("ConfigRejected", f"the last good config stays: {config.error}")
        for warning in config.warnings:
            self._reconciler.reporter.node_warning("ConfigWarning", warning)

    def _follow_mounts(self) -> None:
        if not _take(self._signals.mounts) or self._signals.host.is_set() or not self._leading():
            return
        if self._reconciler.scanner.mount_events.concern_volumes():
            self._signals.host.set()
        else:
            self._next_pass = min(self._next_pass, self._reconciler.wipes.retry_refused())

    def _pass(self, now: float, only_for_pools: bool) -> None:
        reconciler, config = self._reconciler, self._config.current
        is_informed = self._inventory.objects.answered and reconciler.view.claims_are_listed
        if not self._leading() or reconciler.view.problems() or not is_informed:
            self._signals.host.clear()
            self._signals.pools.clear()
            self._next_scan, self._next_pass = 0, now + self._discovery_period
            if not self._leading():
                self.problems, reconciler.steps, self._discovery.verdicts = [STARTING], (), ()
                self._inventory.stand_by()
            return
        try:
            if now >= self._next_resync:
                self._next_resync = now + max(config.min_resync_period, self._discovery_period) * random.uniform(1, 2)
                reconciler.resync()
            before = self._discovery.scan
            answered, changed, for_pools = map(_take, (self._signals.answer, self._signals.host, self._signals.pools))
            if changed or now >= self._next_scan:
                self._rescan(changed)
            elif answered or for_pools:
                self._discovery.rescan(config, Depth.LATE_ANSWERS if answered else Depth.POOLS)
            self._next_scan = min(self._next_scan, self._discovery.next_due)
            if only_for_pools and not changed and self._discovery.scan.entries == before.entries:
                self._next_pass = min(self._next_pass, self._next_scan, now + AFTER_POOLS)
                return
            scan = self._inventory.withhold(self._discovery.scan)
            if (problems := reconciler.reconcile(config, scan, now)) is not None:
                was_starting, self.problems = self.problems == [STARTING], problems
                if was_starting:
                    self._on_started()
                self._inventory.planned(reconciler.steps, self._discovery.verdicts)
                self._hand_volumes_back()
            self._offers.sync()
            self._failures = 0
        except (ApiError, OSError) as error:
            self._failures += 1
            self._next_scan = 0
            delay = max(error.retry_after if isinstance(error, ApiError) else 0, backoff(self._failures, 0.1, 10))
            self._next_pass = self._not_before = self._clock.monotonic() + delay
            if not isinstance(error, Conflict | NotLeading):
                self.problems = [str(error)]
                log.warning("the pass was cut short", error=str(error))
            return
        retries = (reconciler.wipes.next_look(), reconciler.retries.next_retry(), self._operations.next_retry())
        waits = [wait for wait in (*retries, reconciler.next_deadline()) if wait is not None]
        self._next_pass = min([self._next_scan, *(self._clock.monotonic() + max(wait, 0.01) for wait in waits)])

    def _hand_volumes_back(self) -> None:
        """A pool takes back an empty volume in the next rescan, which is made at once since a claim may be waiting."""
        unclaimed = {step.facts.path for step in self._reconciler.steps if step.action == _UNCLAIMED}
        if unclaimed - self._unclaimed:
            self._signals.pools_changed()
        self._unclaimed = unclaimed

    def _rescan(self, changed: bool) -> None:
        reconciler, config = self._reconciler, self._config.current
        if changed or not self._next_scan or self._discovery.scan.problems:
            self._wakeups.watch([settings.folder for _, _, settings in sources(config.classes)])
        if regular := changed or not self._next_scan or self._clock.monotonic() >= self._next_regular_scan:
            reconciler.view.reread_unwatched({entry.host_path for entry in self._discovery.scan.entries})
            reconciler.fetcher.forget_peers()
        self._discovery.rescan(config)
        if changed:
            reconciler.wipes.retry_refused()
        now = self._clock.monotonic()
        if regular:  # the scans in between look at the host alone, and ask the server nothing
            self._next_regular_scan = now + self._discovery_period
        confirm_in = CONFIRM_SCAN_AFTER if reconciler.scanner.mount_events.needs_confirming else None
        sooner = [now + wait for wait in (self._discovery.settles_in, confirm_in) if wait]
        self._next_scan = min([self._next_regular_scan, *sooner])


def _take(event: threading.Event) -> bool:
    if was_set := event.is_set():
        event.clear()
    return was_set
