"""Turns the watches into facts about one PV, and times each stale PV's delay."""

import argparse
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from cleanup_controller.model.facts import Approval, Delay, Facts
from cleanup_controller.model.records import CachedClaim, CachedNode, CachedVolume
from cleanup_controller.observe.approvals import Approvals
from cleanup_controller.observe.dead_drives import DeadDrives
from cleanup_controller.observe.decoder import Decoder
from cleanup_controller.observe.duplicates import Duplicates
from cleanup_controller.observe.machines import KINDS, MachineKind
from cleanup_controller.observe.packed_volumes import PackedVolumes
from cleanup_controller.observe.topology import NodeVolumes, Topology
from common.contract.affinity import Host
from common.contract.cleanup import APPROVED
from common.contract.conditions import CleanupStatus
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.election import Elector
from common.kube.errors import Expired
from common.kube.resources import CLAIMS, NODES, VOLUMES
from common.kube.sparse_cache import SparseCache

ALL_VOLUMES = "*"  # This work item asks for a look at every PV. No PV can have this name.
# The delays start anew when the watch of Nodes is down for more than this share of a delay. If they did so at every
# broken connection, they might never end.
TOLERATED_GAP = 0.1


class Observer:
    """Calls `wake` with each PV that may need work. Its lock is taken inside a cache's lock, never around one."""

    def __init__(
        self,
        api: Api,
        options: argparse.Namespace,
        elector: Elector,
        wake: Callable[[str], None],
        wake_replacer: Callable[[str], None],
    ) -> None:
        self._clock = api.clock
        self._options = options
        self._has_brake: bool = options.max_missing_fraction < 1
        self._elector = elector
        self._wake = wake
        self._wake_replacer = wake_replacer
        self.dead_drives = DeadDrives(wake_replacer)
        self._topology = Topology(options.max_missing_fraction)
        self._duplicates = Duplicates()
        self._duplicated: set[str] = set()  # These PVs of opted-in classes have a duplicate.
        self._delays: dict[str, Delay] = {}
        self._nodes_unsynced_since: float | None = None
        self._lock = threading.Lock()
        decoder = Decoder(options.storageclass_names, options.node_identity_labels)
        self.approvals = Approvals(api, decoder)
        self.nodes = WatchCache(
            api, NODES, decoder.node, metadata_only=True, on_change=self._node_changed, on_sync=self._nodes_synced
        )
        self.volumes = WatchCache(
            api, VOLUMES, decoder.volume, new_store=PackedVolumes, on_change=self._volume_changed, on_sync=self._synced
        )
        # A claim matters only when its PV needs work, so it is not read until then.
        self.claims = SparseCache(api, CLAIMS, decoder.claim, on_change=self._claim_changed, on_sync=self._synced)
        self.machines = [
            MachineKind(api, kind, options.crd_check_interval, self._machine_changed, self._synced) for kind in KINDS
        ]

    @property
    def synced(self) -> bool:
        return self._nodes_unsynced_since is None and self.nodes.synced and self.volumes.synced and self.claims.synced

    @property
    def active(self) -> bool:
        """Whether this process may act."""
        return self._elector.leading and self.synced

    def problems(self) -> list[str]:
        return [*self.nodes.problems(), *self.volumes.problems(), *self.claims.problems(), *self._machine_problems()]

    def missing_nodes(self) -> int:
        with self._lock:
            return self._topology.missing_nodes if self.synced else 0

    def stale_volumes(self) -> int:
        with self._lock:
            return self._topology.stale_volumes if self.synced else 0

    def braked(self) -> bool:
        with self._lock:
            return self._topology.braked

    def duplicate_volumes(self) -> int:
        return len(self._duplicated) if self.synced else 0

    def needing_work(self) -> list[str]:
        volumes = self.volumes.one_by_one()
        with self._lock:
            return [volume.name for volume in volumes if self._needs_work(volume)]

    def read_claim(self, name: str) -> None:
        """Call this before `observe`, which makes no request."""
        if self.active and (volume := self.volumes.get(name)) and volume.claim_uid:
            self.claims.read(volume.claim)

    def observe(self, name: str) -> Facts | None:
        """Returns None if there is no such PV or this process may not act. A newly stale PV starts its delay."""
        with self._lock:
            volume = self.volumes.get(name)
            group = self._topology.group_of(volume) if volume else None
            if not (self.active and volume and group):
                return None
            try:
                claim = self.claims[volume.claim] if volume.claim_uid else None
            except KeyError:  # The PV has changed since `read_claim`, or the watch of claims has started again.
                self._wake(name)
                return None
            self._apply_brake()
            facts = self._facts(volume, claim, group)
            if not (delay := self._delay(facts)):
                return facts
            return replace(
                facts,
                delay=delay,
                overdue=self._clock.monotonic() - delay.ends,
                approval=self.approvals.state(volume, delay) if self._has_brake else Approval.NONE,
                mark_is_current=self.approvals.mark_is_current(volume, delay),
            )

    def missing_aliases(self, names: Iterable[str]) -> list[Host]:
        """The aliases of the missing Nodes that these PVs belong to."""
        volumes = [volume for name in names if (volume := self.volumes.get(name))]
        with self._lock:
            groups = map(self._topology.group_of, volumes)
            return [alias for group in groups if group and group.gone for alias in group.aliases]

    def restart_delay(self, name: str) -> None:
        with self._lock:
            self._delays.pop(name, None)

    def _facts(self, volume: CachedVolume, claim: CachedClaim | None, group: NodeVolumes) -> Facts:
        location = group.location
        # The annotations carry the brake from one leader to the next.
        was_paused = self._has_brake and (volume.status.code == CleanupStatus.PAUSED or bool(volume.absence))
        # A watch of machines can be replaced or fill up at any time, so its problems are read before and after it.
        problems = self._machine_problems()
        machine = max(kind.naming(group.node_names) for kind in self.machines)
        problems += self._machine_problems()
        return Facts(
            volume=volume,
            claim=claim,
            node=next(iter(location.recorded_nodes), "") or group.last_node or ", ".join(location.machines)[:253],
            aliases=frozenset(group.aliases),
            unrecorded_node=group.last_node if len(location.hosts) == 1 and not location.recorded_nodes else "",
            node_gone=group.gone,
            publisher_gone=self._topology.publisher_gone(location),
            braked=group.braked or was_paused,
            approval=Approval.EXPIRED if volume.cleanup == APPROVED and not group.gone else Approval.NONE,
            nodes_version=self.nodes.version,
            duplicates=tuple(sorted(self._duplicates.of(volume))) if volume.name in self._duplicated else (),
            machine=machine,
            machines_unreadable=next(iter(problems), ""),
        )

    def _delay(self, facts: Facts) -> Delay | None:
        volume = facts.volume
        delay = self._delays.pop(volume.name, None)
        if not facts.node_gone or facts.opted_out:
            return None
        started_for = self._elector.term, volume.uid, volume.claim_uid
        if not delay or delay.started_for != started_for:
            seconds = self._options.pvc_deletion_delay
            deadline = (self._clock.now() + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
            delay = Delay(started_for, self._clock.monotonic() + seconds, deadline)
        self._delays[volume.name] = delay
        return delay

    def _machine_problems(self) -> list[str]:
        return [problem for kind in self.machines for problem in kind.problems()]

    def _needs_work(self, volume: CachedVolume) -> bool:
        if not (group := self._topology.group_of(volume)):
            return False
        annotated = volume.status or volume.absence or volume.cleanup == APPROVED
        if annotated or group.gone or group.last_node or volume.name in self._delays or volume.name in self._duplicated:
            return True
        return volume.released and self._topology.publisher_gone(volume.location)

    def _apply_brake(self) -> None:
        if self.synced and (braked := self._topology.apply_brake()):
            self._wake_all(braked)

    def _wake_all(self, volumes: Iterable[str]) -> None:
        # A process that may not act yet looks at every PV once it may.
        if self.active:
            for name in volumes:
                self._wake(name)

    def _node_changed(self, change: Change[CachedNode]) -> None:
        with self._lock:
            volumes = self._topology.change_node(change.old, change.new)
            # The delays end here and not in a worker, because the Node may be gone again before a worker looks.
            if change.new:
                for name in volumes:
                    self._delays.pop(name, None)
            self._apply_brake()
            self._wake_all(volumes)

    def _volume_changed(self, change: Change[CachedVolume]) -> None:
        if change.old and not (change.new and change.new.claim == change.old.claim):
            self.claims.forget(change.old.claim)
        if self._options.replace_dead_after:
            self.dead_drives.change(change.key, change.old, change.new)
        with self._lock:
            self._topology.change_volume(change.old, change.new)
            self._apply_brake()
            if to_review := self._duplicates.change(change.old, change.new) | ({change.key} & self._duplicated):
                self._review_duplicates(to_review)
            if change.old and change.old.opted_in and not (change.new and change.new.opted_in):
                self._delays.pop(change.key, None)
                self._wake(change.key)  # The reconciler then drops what it remembers of this PV.
            elif change.new and self._needs_work(change.new):
                self._wake_all([change.key])

    def _review_duplicates(self, names: set[str]) -> None:
        self._duplicated -= names
        volumes = [volume for name in names if (volume := self.volumes.get(name)) and volume.opted_in]
        self._duplicated.update(volume.name for volume in volumes if self._duplicates.of(volume))
        self._wake_all(volume.name for volume in volumes)

    def _claim_changed(self, change: Change[CachedClaim]) -> None:
        with self._lock:
            volumes = [self.volumes.get(claim.volume) for claim in (change.old, change.new) if claim]
            self._wake_all(volume.name for volume in volumes if volume and self._needs_work(volume))

    def _machine_changed(self, node: str) -> None:
        with self._lock:
            volumes = [self.volumes.get(name) for name in self._topology.volumes_of(node)]
            self._wake_all(volume.name for volume in volumes if volume and self._needs_work(volume))

    def _nodes_synced(self) -> None:
        """Starts the delays anew after a gap, in which a Node may have come and gone, or been unable to register."""
        now = self._clock.monotonic()
        if self._nodes_unsynced_since is None and not self.nodes.synced:
            self._nodes_unsynced_since = now
        if self._nodes_unsynced_since is not None:
            gap = now - self._nodes_unsynced_since
            if isinstance(self.nodes.error, Expired) or gap > self._options.pvc_deletion_delay * TOLERATED_GAP:
                with self._lock:
                    self._delays.clear()
        if self.nodes.synced:
            self._nodes_unsynced_since = None
        self._synced()

    def _synced(self) -> None:
        if isinstance(self.volumes.error, Expired):  # A drive may have recovered and died again unseen.
            self.dead_drives.restart_timers()
        self._wake_replacer(ALL_VOLUMES)
        with self._lock:
            self._apply_brake()
        self._wake(ALL_VOLUMES)
