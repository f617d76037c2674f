"""Turns the watches into facts about one PV, and times each stale PV's delay."""

import argparse
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta

from cleanup_controller.fleet import Fleet, Site
from cleanup_controller.machines import KINDS, MachineKind
from cleanup_controller.plan import PAUSED, Facts
from cleanup_controller.records import Claim, Decoder, Node, Volume
from common.contract.affinity import Host
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.election import Elector
from common.kube.errors import Expired
from common.kube.resources import CLAIMS, NODES, VOLUMES

EVERYTHING = "*"  # a work item that no PV can be named
TOLERATED_GAP = 0.1  # of the delay; restarting it at every broken connection might never let it end


@dataclass(frozen=True, slots=True)
class Delay:
    reason: object  # the delay starts anew when this changes
    ends: float
    deadline: str


@dataclass(frozen=True, slots=True)
class Sighting:
    facts: Facts
    aliases: frozenset[Host]  # a Node with any of these keeps the PV
    delay: Delay | None  # while it is stale
    node_to_record: str  # a name that only this process knows


class Observer:
    """Calls `wake` with each PV that may need work. Its lock is taken inside a cache's, never around one."""

    def __init__(self, api: Api, options: argparse.Namespace, elector: Elector, wake: Callable[[str], None]) -> None:
        self._clock = api.clock
        self._options = options
        self._elector = elector
        self._wake = wake
        self._fleet = Fleet(options.max_missing_fraction)
        self._delays: dict[str, Delay] = {}
        self._unsynced_since: float | None = None  # of the Nodes, until the gap has been judged
        self._lock = threading.Lock()
        decoder = Decoder(options.storageclass_names, options.node_identity_labels)
        self.nodes = WatchCache(
            api, NODES, decoder.node, metadata_only=True, on_change=self._node_changed, on_sync=self._nodes_synced
        )
        self.volumes = WatchCache(api, VOLUMES, decoder.volume, on_change=self._volume_changed, on_sync=self._synced)
        self.claims = WatchCache(api, CLAIMS, Claim.decode, on_change=self._claim_changed, on_sync=self._synced)
        self.machines = [
            MachineKind(api, kind, options.crd_check_interval, self._machine_changed, self._synced) for kind in KINDS
        ]

    @property
    def synced(self) -> bool:
        return self._unsynced_since is None and self.nodes.synced and self.volumes.synced and self.claims.synced

    @property
    def active(self) -> bool:
        return self._elector.leading and self.synced

    def problems(self) -> list[str]:
        return [*self.nodes.problems(), *self.volumes.problems(), *self.claims.problems(), *self._blind_spots()]

    def missing_nodes(self) -> int:
        with self._lock:
            return self._fleet.missing_nodes if self.synced else 0

    def stale_volumes(self) -> int:
        with self._lock:
            return self._fleet.stale_volumes if self.synced else 0

    def troubled(self) -> list[str]:
        """Every PV that may need work."""
        volumes = self.volumes.values()
        with self._lock:
            return [volume.name for volume in volumes if self._needs_work(volume)]

    def observe(self, name: str) -> Sighting | None:
        """Nothing if there is no such PV, or this process may not act. The first sight of it stale starts its delay."""
        with self._lock:
            volume = self.volumes.get(name)
            site = self._fleet.site(volume) if volume else None
            if not (self.active and volume and site):
                return None
            self._apply_brake()
            facts = self._facts(volume, site)
            delay = self._delay(facts)
            if delay:
                facts = replace(facts, overdue=self._clock.monotonic() - delay.ends, deadline=delay.deadline)
            unrecorded = len(site.place.hosts) == 1 and not site.place.agents
            return Sighting(facts, frozenset(site.aliases), delay, site.learned if unrecorded else "")

    def missing_aliases(self, names: Iterable[str]) -> list[Host]:
        """Of those of these PVs that are stale."""
        volumes = [volume for name in names if (volume := self.volumes.get(name))]
        with self._lock:
            return [alias for site in map(self._fleet.site, volumes) if site and site.gone for alias in site.aliases]

    def restart_delay(self, name: str) -> None:
        with self._lock:
            self._delays.pop(name, None)

    def _facts(self, volume: Volume, site: Site) -> Facts:
        # The annotation carries the brake from one leader to the next.
        was_paused = volume.status.startswith(PAUSED) and self._options.max_missing_fraction < 1
        place, blind = site.place, self._blind_spots()
        return Facts(
            volume,
            self.claims.get(volume.claim),
            node=place.agents[0] if place.agents else site.learned or ", ".join(place.machines)[:253],
            gone=site.gone,
            no_agent=self._fleet.has_no_agent(place),
            braked=site.braked or was_paused,
            machine=max(kind.naming(site.node_names) for kind in self.machines),
            # Read on both sides of the look-up, since a watch can be replaced or fill up meanwhile.
            blind=next(iter(blind + self._blind_spots()), ""),
        )

    def _delay(self, facts: Facts) -> Delay | None:
        volume = facts.volume
        delay = self._delays.pop(volume.name, None)
        if not facts.gone or facts.opt_out:
            return None
        reason = self._elector.term, volume.uid, volume.claim_uid
        if not delay or delay.reason != reason:
            seconds = self._options.pvc_deletion_delay
            deadline = (self._clock.now() + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
            delay = Delay(reason, self._clock.monotonic() + seconds, deadline)
        self._delays[volume.name] = delay
        return delay

    def _blind_spots(self) -> list[str]:
        return [problem for kind in self.machines for problem in kind.problems()]

    def _needs_work(self, volume: Volume) -> bool:
        site = self._fleet.site(volume)
        if volume.status or volume.name in self._delays or (site and (site.gone or site.learned)):
            return True
        return volume.released and self._fleet.has_no_agent(volume.place)

    def _apply_brake(self) -> None:
        if self.synced and (braked := self._fleet.apply_brake()):
            self._wake_all(braked)

    def _wake_all(self, volumes: Iterable[str]) -> None:
        if self.active:  # otherwise EVERYTHING follows
            for name in volumes:
                self._wake(name)

    def _node_changed(self, change: Change[Node]) -> None:
        with self._lock:
            volumes = self._fleet.change_node(change.old, change.new)
            if change.new:  # here, since it may be gone again before a worker looks
                for name in volumes:
                    self._delays.pop(name, None)
            self._apply_brake()
            self._wake_all(volumes)

    def _volume_changed(self, change: Change[Volume]) -> None:
        with self._lock:
            self._fleet.change_volume(change.old, change.new)
            self._apply_brake()
            if change.new is None:
                self._delays.pop(change.key, None)
                self._wake(change.key)  # to be forgotten
            elif self._needs_work(change.new):
                self._wake_all([change.key])

    def _claim_changed(self, change: Change[Claim]) -> None:
        with self._lock:
            volumes = [self.volumes.get(claim.volume) for claim in (change.old, change.new) if claim]
            self._wake_all(volume.name for volume in volumes if volume and self._needs_work(volume))

    def _machine_changed(self, node: str) -> None:
        with self._lock:
            volumes = [self.volumes.get(name) for name in self._fleet.volumes_of(node)]
            self._wake_all(volume.name for volume in volumes if volume and self._needs_work(volume))

    def _nodes_synced(self) -> None:
        """A Node can come and go unseen before a new list, and cannot register while the server is down."""
        now = self._clock.monotonic()
        if self._unsynced_since is None and not self.nodes.synced:
            self._unsynced_since = now
        if self._unsynced_since is not None:
            gap = now - self._unsynced_since
            if isinstance(self.nodes.error, Expired) or gap > self._options.pvc_deletion_delay * TOLERATED_GAP:
                with self._lock:
                    self._delays.clear()
        if self.nodes.synced:
            self._unsynced_since = None
        self._synced()

    def _synced(self) -> None:
        with self._lock:
            self._apply_brake()
        self._wake(EVERYTHING)
