"""What `list` shows of each volume, and which volumes its flags select."""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from common.contract import names
from common.contract.conditions import Condition
from common.contract.replacement import REPLACEMENT_STATUS, filesystem_of
from common.contract.volume import PersistentVolume, State
from common.runtime.frozen import frozen
from kubectl_localpv.classify import duplicates
from kubectl_localpv.classify.volume import describe_fullness, is_adopted
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.model.storage import NodeIndex

_NODE_GONE = Condition("NodeGone", "no Node can reach it")
_NODE_RELABELLED = Condition("NodeRelabelled", "its Node's labels no longer match its affinity")
_NOT_ADOPTED = Condition("NotAdopted", "upstream's agent published it, and none of ours has adopted it")
_NO_AGENT = Condition("NoAgent", "its node has no live agent, so the last report on it is old")
_NOT_MANAGED = Condition("NotManaged", "no agent published it, so none checks or wipes it")


@frozen(kw_only=True)
class Row:
    volume: PersistentVolume
    node: str
    state: State
    claim: str  # This is "namespace/name", or empty.
    health: Condition  # This is empty if an agent checks the volume and nothing is wrong with it.
    sound: bool  # Nothing is known to be wrong with it.
    share: int  # This many bytes of its disk count as its own.
    fullness: Fullness | None = None

    @property
    def place(self) -> tuple[str, str]:
        return self.node, self.volume.storage_class

    @property
    def claim_deleted(self) -> bool:
        return bool(self.claim) and self.volume.released

    @property
    def wipe_level(self) -> str:
        """The `wiped` annotation is "<level> at <time>"."""
        return self.volume.annotations.get(names.WIPED, "").partition(" ")[0]

    @property
    def detail(self) -> str:
        volume = self.volume
        from_controller = volume.annotations.get(names.CLEANUP_STATUS) or volume.annotations.get(REPLACEMENT_STATUS)
        return from_controller or volume.held or str(volume.status)


@frozen(kw_only=True)
class Filter:
    """A part that is empty admits every volume."""

    nodes: Collection[str] = ()
    classes: Collection[str] = ()
    states: Collection[str] = ()
    claim_namespace: str = ""

    def admits(self, row: Row) -> bool:
        parts = (self.nodes, row.node), (self.classes, row.volume.storage_class), (self.states, row.state)
        in_namespace = not self.claim_namespace or row.claim.startswith(f"{self.claim_namespace}/")
        return in_namespace and all(not wanted or value in wanted for wanted, value in parts)


def select(volumes: Iterable[PersistentVolume], nodes: NodeIndex, wanted: Filter) -> list[Row]:
    local = [volume for volume in volumes if volume.path]
    twice, shares = duplicates.find(local, nodes), _shares(local, nodes)
    rows = (_row(volume, nodes, twice.get(volume.name, []), shares[volume.name]) for volume in local)
    return sorted(filter(wanted.admits, rows), key=lambda row: (row.node, row.volume.storage_class, row.volume.path))


def reporting_places(rows: Iterable[Row], nodes: NodeIndex) -> set[tuple[str, str]]:
    """The Nodes whose agents report on these volumes, each with a class."""
    return {row.place for row in rows if row.node in nodes.by_name and is_adopted(row.volume)}


def with_latest(row: Row, fullness: Fullness | None, agent_is_missing: bool) -> Row:
    """An agent's report that nothing is wrong does not cover a full volume, and is old once the agent has gone."""
    health = row.health
    if fullness and fullness.nearly_full:
        health = health or Condition("NearlyFull", f"it {describe_fullness(fullness)}")
    return replace(row, fullness=fullness, health=health or (_NO_AGENT if agent_is_missing else health))


def _row(volume: PersistentVolume, nodes: NodeIndex, others: Sequence[PersistentVolume], share: int) -> Row:
    reachable = bool(nodes.reaching(volume))
    problem = volume.health or (Condition("Duplicate", duplicates.describe(others)) if others else Condition())
    if not reachable:
        problem = _NODE_GONE if nodes.has_lost(volume) else problem or _NODE_RELABELLED
    unchecked = _NOT_MANAGED if not volume.published else Condition() if is_adopted(volume) else _NOT_ADOPTED
    # No pod can use a volume that no Node reaches, and no agent wipes one whose Node is gone.
    stuck = volume.state is State.AVAILABLE or (
        problem is _NODE_GONE and volume.state in (State.WIPING, State.RELEASED)
    )
    # A volume that is held with nobody's data in particular is reserved for a made-up claim in this namespace.
    claim = None if volume.unclaimed or (volume.claim and volume.claim.is_made_up and volume.held) else volume.claim
    return Row(
        volume=volume,
        node=nodes.node_of(volume),
        state=State.UNHEALTHY if stuck and not reachable else volume.state,
        claim=str(claim or ""),
        health=problem or unchecked,
        sound=not problem,
        share=share,
    )


def _shares(volumes: Iterable[PersistentVolume], nodes: NodeIndex) -> dict[str, int]:
    """Each folder of a filesystem is published with the size of all of it, so they get equal parts of that."""
    groups: dict[tuple[str, str], list[PersistentVolume]] = {}
    for volume in volumes:
        node = nodes.node_of(volume) or volume.name
        groups.setdefault((node, filesystem_of(volume.annotations) or posixpath.normpath(volume.path)), []).append(
            volume
        )
    # Adding the index spreads the remainder, so that the parts add up to the whole.
    return {v.name: (v.capacity + index) // len(group) for group in groups.values() for index, v in enumerate(group)}
