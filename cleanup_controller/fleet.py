"""Which PVs belong to which Nodes, which of those are gone, and the brake. No API, no clock, no locking."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from cleanup_controller.records import Node, Place, Volume
from common.contract.affinity import NODE_NAME, Host

BRAKE_MINIMUM = 3  # fewer missing nodes are no sign of an accident, however small the cluster
T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Site:
    """The PVs in one place."""

    place: Place
    aliases: set[Host]
    volumes: set[str] = field(default_factory=set)
    bound: int = 0
    learned: str = ""  # the Node that was seen with one of its labels, where the PVs do not record that name
    gone: bool = False
    missed: bool = False  # gone, with bound claims
    braked: bool = False

    @property
    def node_names(self) -> list[str]:
        return sorted(alias.value for alias in self.aliases if alias.key == NODE_NAME)


class Fleet:
    """A change costs only the PVs that it concerns, and returns their names where they are not obvious."""

    def __init__(self, max_missing_fraction: float) -> None:
        self._limit = max_missing_fraction
        self._nodes = 0
        self._carried: Counter[Host] = Counter()
        self._sites: dict[Place, Site] = {}
        self._by_alias: dict[Host, list[Site]] = {}
        self._gone: set[Site] = set()
        self._missing: Counter[str] = Counter()
        self._unbraked: set[Site] = set()

    @property
    def missing_nodes(self) -> int:
        """Those with bound claims."""
        return len(self._missing)

    @property
    def stale_volumes(self) -> int:
        return sum(len(site.volumes) for site in self._gone)

    def site(self, volume: Volume) -> Site | None:
        return self._sites.get(volume.place)

    def volumes_of(self, node: str) -> set[str]:
        return {name for site in self._by_alias.get(Host(NODE_NAME, node), ()) for name in site.volumes}

    def has_no_agent(self, place: Place) -> bool:
        """Other nodes reach the disk, but the Node that published it is gone."""
        shared = len(place.hosts) != 1
        return shared and bool(place.agents) and not any(Host(NODE_NAME, n) in self._carried for n in place.agents)

    def change_node(self, old: Node | None, new: Node | None) -> set[str]:
        self._nodes += (new is not None) - (old is not None)
        before, after = set(old.aliases if old else ()), set(new.aliases if new else ())
        _count(self._carried, after - before, 1)
        _count(self._carried, before - after, -1)
        sites = {site for alias in before ^ after for site in self._by_alias.get(alias, ())}
        for site in sites:
            if old and site.aliases & (before - after) and Host(NODE_NAME, old.name) not in site.aliases:
                site.learned = old.name
                self._add_alias(site, Host(NODE_NAME, old.name))
            self._review(site)
        return {name for site in sites for name in site.volumes}

    def change_volume(self, old: Volume | None, new: Volume | None) -> None:
        touched = set()
        if old:
            touched.add(site := self._sites[old.place])
            site.volumes.remove(old.name)
            site.bound -= old.bound
        if new:
            touched.add(site := self._sites.get(new.place) or self._add_site(new.place))
            site.volumes.add(new.name)
            site.bound += new.bound
        for site in touched:
            self._review(site)
            if not site.volumes:
                self._drop_site(site)

    def apply_brake(self) -> set[str]:
        """Call this only with complete lists. A site stays braked until its own Node returns.

        Were it to lift as soon as the share fell, then approving some nodes, adding new ones, or the return of the
        first half would cost the rest their claims.
        """
        missing = self.missing_nodes
        if missing < BRAKE_MINIMUM or missing / (missing + self._nodes) <= self._limit:
            return set()
        sites, self._unbraked = self._unbraked, set()
        for site in sites:
            site.braked = True
        return {name for site in sites for name in site.volumes}

    def _review(self, site: Site) -> None:
        site.gone = bool(site.volumes and site.place.hosts) and not any(a in self._carried for a in site.aliases)
        (self._gone.add if site.gone else self._gone.discard)(site)
        if site.missed != (site.gone and site.bound > 0):
            site.missed, site.braked = not site.missed, False
            _count(self._missing, site.place.machines, 1 if site.missed else -1)
            (self._unbraked.add if site.missed else self._unbraked.discard)(site)

    def _add_site(self, place: Place) -> Site:
        site = self._sites[place] = Site(place, set())
        for alias in place.aliases:
            self._add_alias(site, alias)
        return site

    def _add_alias(self, site: Site, alias: Host) -> None:
        site.aliases.add(alias)
        self._by_alias.setdefault(alias, []).append(site)

    def _drop_site(self, site: Site) -> None:
        del self._sites[site.place]
        for alias in site.aliases:
            self._by_alias[alias].remove(site)
            if not self._by_alias[alias]:
                del self._by_alias[alias]


def _count(counter: Counter[T], keys: Iterable[T], step: int) -> None:
    """Keeps no zeroes, so that `in` and `len` tell what is there."""
    for key in keys:
        counter[key] += step
        if not counter[key]:
            del counter[key]
