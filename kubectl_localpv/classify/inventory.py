"""What `list` shows of each volume, and which volumes its flags select."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from common.contract import names
from common.contract.conditions import Condition
from common.contract.volume import PersistentVolume, State
from kubectl_localpv.model.storage import NodeIndex

NODE_GONE = Condition("NodeGone", "no Node can reach it")


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    volume: PersistentVolume
    node: str
    state: State
    claim: str  # This is "namespace/name", or empty.
    health: Condition  # A sound volume has the empty condition.

    @property
    def detail(self) -> str:
        volume = self.volume
        return volume.annotations.get(names.CLEANUP_STATUS) or volume.held or str(volume.status)


@dataclass(frozen=True, slots=True, kw_only=True)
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
    rows = filter(wanted.admits, (_row(volume, nodes) for volume in volumes if volume.path))
    return sorted(rows, key=lambda row: (row.node, row.volume.storage_class, row.volume.path))


def _row(volume: PersistentVolume, nodes: NodeIndex) -> Row:
    return Row(
        volume=volume,
        node=nodes.node_of(volume),
        state=volume.state,
        claim="" if volume.unclaimed else str(volume.claim),
        health=NODE_GONE if nodes.has_lost(volume) else volume.health,
    )
