"""Gathers the facts about a PV whose drive is dead. Such PVs are few, so what decides is read from the server."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace

from cleanup_controller.model.dead_drive import ReplacementFacts
from cleanup_controller.model.records import CachedClaim, CachedVolume
from cleanup_controller.observe.dead_drives import DeadVolume, read_agent
from cleanup_controller.observe.observer import Observer
from common.contract import names
from common.contract.cleanup import opts_out
from common.contract.conditions import Condition
from common.contract.ownership import publishing_nodes
from common.contract.replacement import REPLACEMENT_STATUS, ReplacementStatus
from common.contract.replacement_steps import read_workload
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import version_of
from common.kube.election import Elector
from common.kube.resources import CLAIMS, VOLUMES
from common.runtime.flags import is_object_name


@dataclass(eq=False, kw_only=True)
class ReplacementObserver:
    api: Api
    options: argparse.Namespace
    observer: Observer
    elector: Elector
    nodes_braked: Callable[[], bool]

    def observe(self, name: str) -> ReplacementFacts | None:
        """Returns None if there is no such PV in an opted-in class."""
        document = self.api.get(VOLUMES, name)
        volume = PersistentVolume.decode(document) if document else None
        if not volume or volume.storage_class not in self.options.storageclass_names:
            return None
        reference = volume.claim if volume.claim_uid else None
        claim = self.api.get(CLAIMS, reference.name, reference.namespace) if reference else None
        if claim and (claim["metadata"]["uid"], claim["spec"].get("volumeName")) != (volume.claim_uid, name):
            claim = None
        annotations = volume.annotations, claim["metadata"].get("annotations", {}) if claim else {}
        status = Condition.parse(volume.annotations.get(REPLACEMENT_STATUS, ""))
        # The status carries the brake from one leader to the next.
        was_paused = status.code == ReplacementStatus.PAUSED
        return ReplacementFacts(
            volume=volume,
            node=volume.annotations.get(names.NODE_NAME) or next(iter(publishing_nodes(volume.annotations)), ""),
            claim_version=version_of(claim) if claim else 0,
            claim_deleted=bool(reference) and (not claim or "deletionTimestamp" in claim["metadata"]),
            begun=status.code == ReplacementStatus.REPLACING,
            opted_out=any(opts_out(each.get(names.CLEANUP, "")) for each in annotations),
            many_dead=self._has_brake and (was_paused or self._many_dead(name, self.observer.claims.read)),
            nodes_braked=self.nodes_braked(),
        )

    def with_node(self, facts: ReplacementFacts, dead: DeadVolume) -> ReplacementFacts:
        """This also starts the PV's timer, or starts it anew."""
        agent = read_agent(self.api, facts.node) if is_object_name(facts.node) else None
        if not agent:
            dead.timer = None
            return replace(facts, node_ready=False)
        if not (timer := dead.hear(agent, self.elector.term, self.options.replace_dead_after, self.api.clock)):
            return replace(facts, node_ready=True)
        return replace(
            facts,
            node_ready=True,
            agent_live=True,
            deadline=timer.deadline,
            overdue=self.api.clock.monotonic() - timer.ends,
            confirmed=timer.due_at not in (None, agent.renewals),
        )

    def with_workload(self, facts: ReplacementFacts) -> ReplacementFacts:
        assert facts.volume.claim
        return replace(facts, workload=read_workload(self.api, facts.volume.claim))

    def is_braked(self, name: str) -> bool:
        """This makes no request, so a drive that has only just died counts even if its claim opts out."""
        return self._has_brake and (self._many_dead(name, self._claim_if_read) or self.nodes_braked())

    @property
    def _has_brake(self) -> bool:
        return bool(self.options.max_missing_fraction < 1)

    def _many_dead(self, name: str, claim_named: Callable[[str], CachedClaim | None]) -> bool:
        def counts(volume: CachedVolume) -> bool:
            """A dead drive that someone has chosen to live with must not brake every later replacement."""
            claim = claim_named(volume.claim)
            return not (opts_out(volume.cleanup) or (claim and opts_out(claim.cleanup)))

        self.observer.dead_drives.apply_brake(counts)
        dead = self.observer.dead_drives.get(name)
        return bool(dead and dead.paused)

    def _claim_if_read(self, key: str) -> CachedClaim | None:
        try:
            return self.observer.claims[key]
        except KeyError:
            return None
