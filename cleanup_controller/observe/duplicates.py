"""Finds the PVs that have the same path on the same node. The caller does the locking."""

from cleanup_controller.model.records import CachedVolume


class Duplicates:
    def __init__(self) -> None:
        self._paths: dict[str, dict[str, str]] = {}  # For each name of a node, this maps its PVs to their paths.

    def of(self, volume: CachedVolume) -> set[str]:
        """The names of the other PVs at this one's path."""
        found: set[str] = set()
        for node in volume.location.node_names:
            paths = self._paths.get(node, {})
            if volume.path in paths.values():
                found.update(name for name, path in paths.items() if path == volume.path)
        return found - {volume.name}

    def change(self, old: CachedVolume | None, new: CachedVolume | None) -> set[str]:
        """Returns the PVs that may have gained or lost a duplicate."""
        if old and new and (old.path, old.location, old.opted_in) == (new.path, new.location, new.opted_in):
            return set()
        concerned: set[str] = set()
        if old and old.path:
            if others := self.of(old):
                concerned |= {old.name, *others}
            for node in old.location.node_names:
                del self._paths[node][old.name]
                if not self._paths[node]:
                    del self._paths[node]
        if new and new.path:
            if others := self.of(new):
                concerned |= {new.name, *others}
            for node in new.location.node_names:
                self._paths.setdefault(node, {})[new.name] = new.path
        return concerned
