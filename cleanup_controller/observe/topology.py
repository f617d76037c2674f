"""Which PVs belong to which Nodes, which of those Nodes are gone, and the brake. The caller does the locking."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from cleanup_controller.model.records import CachedNode, CachedVolume, Location
from common.contract.affinity import NODE_NAME, Host

BRAKE_MINIMUM = 3  # Fewer missing nodes than this are no sign of an accident, however small the cluster is.
T = TypeVar("T")


@dataclass(eq=False, slots=True, kw_only=True)
class NodeVolumes:
    """The PVs that have the same location, and what has become of their Node."""

    location: Location
    aliases: set[Host] = field(default_factory=set)
    volumes: dict[str, None] = field(default_factory=dict)  # A set of a few names takes three times the memory.
    bound: int = 0
    last_node: str = ""  # This Node was seen with one of the aliases as a label, and the PVs do not record its name.
    gone: bool = False
    gone_with_claims: bool = False
    braked: bool = False

    @property
    def node_names(self) -> list[str]:
        return sorted(alias.value for alias in self.aliases if alias.key == NODE_NAME)


class Topology:
    """The cost of a change depends only on the PVs that it concerns, and not on the size of the cluster."""

    def __init__(self, max_missing_fraction: float) -> None:
        self._limit = max_missing_fraction
        self._node_count = 0
        self._present: Counter[Host] = Counter()  # This counts the Nodes that have each alias.
        self._groups: dict[Location, NodeVolumes] = {}
        self._by_alias: dict[Host, list[NodeVolumes]] = {}
        self._gone: set[NodeVolumes] = set()
        self._missing_machines: Counter[str] = Counter()
        self._unbraked: set[NodeVolumes] = set()

    @property
    def missing_nodes(self) -> int:
        """How many Nodes are gone and still have bound claims."""
        return len(self._missing_machines)

    @property
    def stale_volumes(self) -> int:
        return sum(len(group.volumes) for group in self._gone)

    @property
    def braked(self) -> bool:
        return any(group.braked for group in self._gone)

    def group_of(self, volume: CachedVolume) -> NodeVolumes | None:
        return self._groups.get(volume.location) if volume.opted_in else None

    def volumes_of(self, node: str) -> set[str]:
        return {name for group in self._by_alias.get(Host(NODE_NAME, node), ()) for name in group.volumes}

    def publisher_gone(self, location: Location) -> bool:
        """Whether this is a disk that several nodes reach, and the Node that published it is gone."""
        shared, publishers = len(location.hosts) != 1, location.recorded_nodes
        return shared and bool(publishers) and not any(Host(NODE_NAME, name) in self._present for name in publishers)

    def change_node(self, old: CachedNode | None, new: CachedNode | None) -> set[str]:
        """Returns the names of the PVs that the change concerns."""
        self._node_count += (new is not None) - (old is not None)
        before, after = set(old.aliases if old else ()), set(new.aliases if new else ())
        _count(self._present, after - before, 1)
        _count(self._present, before - after, -1)
        groups = {group for alias in before ^ after for group in self._by_alias.get(alias, ())}
        for group in groups:
            if old and group.aliases & (before - after) and Host(NODE_NAME, old.name) not in group.aliases:
                group.last_node = old.name
                self._add_alias(group, Host(NODE_NAME, old.name))
            self._update(group)
        return {name for group in groups for name in group.volumes}

    def change_volume(self, old: CachedVolume | None, new: CachedVolume | None) -> None:
        touched = set()
        if old and old.opted_in:
            touched.add(group := self._groups[old.location])
            del group.volumes[old.name]
            group.bound -= old.bound
        if new and new.opted_in:
            touched.add(group := self._groups.get(new.location) or self._add_group(new.location))
            group.volumes[new.name] = None
            group.bound += new.bound
        for group in touched:
            self._update(group)
            if not group.volumes:
                self._drop_group(group)

    def apply_brake(self) -> set[str]:
        """Returns the PVs that are newly braked. Call this only once the Nodes and PVs are completely listed.

        A PV stays braked until its own Node returns. If the brake lifted as soon as the share of missing nodes fell,
        then approving some nodes, adding new ones, or the return of the first half would cost the rest their claims.
        """
        missing = self.missing_nodes
        if missing < BRAKE_MINIMUM or missing / (missing + self._node_count) <= self._limit:
            return set()
        groups, self._unbraked = self._unbraked, set()
        for group in groups:
            group.braked = True
        return {name for group in groups for name in group.volumes}

    def _update(self, group: NodeVolumes) -> None:
        pinned = bool(group.volumes and group.location.hosts)
        group.gone = pinned and not any(alias in self._present for alias in group.aliases)
        (self._gone.add if group.gone else self._gone.discard)(group)
        if group.gone_with_claims != (group.gone and group.bound > 0):
            group.gone_with_claims, group.braked = not group.gone_with_claims, False
            _count(self._missing_machines, group.location.machines, 1 if group.gone_with_claims else -1)
            (self._unbraked.add if group.gone_with_claims else self._unbraked.discard)(group)

    def _add_group(self, location: Location) -> NodeVolumes:
        group = self._groups[location] = NodeVolumes(location=location)
        for alias in location.aliases:
            self._add_alias(group, alias)
        return group

    def _add_alias(self, group: NodeVolumes, alias: Host) -> None:
        group.aliases.add(alias)
        self._by_alias.setdefault(alias, []).append(group)

    def _drop_group(self, group: NodeVolumes) -> None:
        del self._groups[group.location]
        for alias in group.aliases:
            self._by_alias[alias].remove(group)
            if not self._by_alias[alias]:
                del self._by_alias[alias]


def _count(counter: Counter[T], keys: Iterable[T], step: int) -> None:
    """A key whose count falls to zero is removed, so that `in` and `len` tell what is there."""
    for key in keys:
        counter[key] += step
        if not counter[key]:
            del counter[key]
