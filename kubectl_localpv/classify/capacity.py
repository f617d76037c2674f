"""Adds up the sizes of volumes, and of the pools that volumes are made from on demand."""

from collections.abc import Iterator, Mapping, Sequence

from common.contract import names
from common.contract.on_demand import Pools, pools_annotation
from common.contract.replacement import volume_group_of
from common.contract.volume import State
from common.runtime.frozen import frozen
from kubectl_localpv.classify.inventory import Filter, Row
from kubectl_localpv.model.storage import NodeIndex

ALL_NODES = "<all>"


@frozen(kw_only=True)
class Totals:
    """The sizes are in bytes."""

    volumes: int
    free_volumes: int
    total: int
    used: int
    free: int
    largest_free: int
    pools: Pools | None  # The sizes above include these.

    @property
    def unavailable(self) -> int:
        """What is neither free nor in use, such as a held volume."""
        return self.total - self.used - self.free


def find_pools(nodes: NodeIndex, rows: Sequence[Row], wanted: Filter) -> dict[str, dict[str, Pools]]:
    """By class and node. A long class name is cut short in the annotation's key, so the known names are tried first."""
    known = {pools_annotation(name): name for name in (*wanted.classes, *(row.volume.storage_class for row in rows))}
    found: dict[str, dict[str, Pools]] = {}
    for node in nodes.by_name.values():
        for key in node.pools if not wanted.nodes or node.name in wanted.nodes else ():
            name = known.get(key, key.removeprefix(names.POOLS))
            if (not wanted.classes or name in wanted.classes) and (pools := Pools.of(node.pools, name)):
                found.setdefault(name, {})[node.name] = pools
    return found


def _is_in_a_pool(row: Row) -> bool:
    """A slice that is left from before its class went on demand lies in the pool too."""
    return names.POOL in row.volume.annotations or bool(volume_group_of(row.volume.annotations))


def add_up(rows: Sequence[Row], pools: Mapping[str, Pools]) -> Totals:
    """The rows and the pools are those of one class, and the pools are by node."""
    free = [row for row in rows if row.sound and row.state is State.AVAILABLE]
    outside_pools = [row for row in rows if not (row.node in pools and _is_in_a_pool(row))]
    pooled = Pools(
        size=sum(each.size for each in pools.values()),
        free=sum(each.free for each in pools.values()),
        largest=max((each.largest for each in pools.values()), default=0),
        zeroing=sum(each.zeroing for each in pools.values()),
        problem="; ".join(dict.fromkeys(each.problem for each in pools.values() if each.problem)),
    )
    used = sum(row.share for row in rows if row.sound and row.state is State.BOUND)
    free_bytes = sum(row.share for row in free) + pooled.free
    return Totals(
        volumes=len(rows),
        free_volumes=len(free),
        # A new PV can be seen before its Node tells of the room that it took.
        total=max(sum(row.share for row in outside_pools) + pooled.size, used + free_bytes),
        used=used,
        free=free_bytes,
        largest_free=max([pooled.largest, *(row.volume.capacity for row in free)]),
        pools=pooled if pools else None,
    )


def by_class_and_node(
    rows: Sequence[Row], pools: Mapping[str, Mapping[str, Pools]]
) -> Iterator[tuple[str, str, Totals]]:
    """For each class, the totals of each node and then those of all nodes. A pool counts even with no volume."""
    grouped: dict[str, dict[str, list[Row]]] = {name: {node: [] for node in nodes} for name, nodes in pools.items()}
    for row in rows:
        grouped.setdefault(row.volume.storage_class, {}).setdefault(row.node, []).append(row)
    for name, by_node in sorted(grouped.items()):
        of_class = pools.get(name, {})
        for node, on_node in sorted(by_node.items()):
            yield name, node, add_up(on_node, {node: of_class[node]} if node in of_class else {})
        yield name, ALL_NODES, add_up([row for on_node in by_node.values() for row in on_node], of_class)


def by_class(rows: Sequence[Row], pools: Mapping[str, Mapping[str, Pools]]) -> Iterator[tuple[str, Totals]]:
    for name in sorted({*pools, *(row.volume.storage_class for row in rows)}):
        yield name, add_up([row for row in rows if row.volume.storage_class == name], pools.get(name, {}))
