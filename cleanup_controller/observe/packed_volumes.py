"""Stores the cluster's PV records in about half of their own size, and rebuilds each when it is asked for."""

import marshal
from collections.abc import Iterator, MutableMapping
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

from cleanup_controller.model.records import CachedVolume, Location

# Every PV has its own values for these, and each would be an object with a header. They are stored as one.
_UNIQUE = ("uid", "version", "claim", "claim_uid")
# Nearly all PVs have one of a few combinations of the others, such as the phase and the policy.
_COMMON = [field.name for field in fields(CachedVolume) if field.name not in (*_UNIQUE, "name", "location", "path")]
_unique_of, _common_of = attrgetter(*_UNIQUE), attrgetter(*_COMMON)


@lru_cache(maxsize=256)
def _shared(values: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(_COMMON, values, strict=True))


class PackedVolumes(MutableMapping[str, CachedVolume]):
    """The key is the PV's name."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Location, str, bytes, dict[str, Any]]] = {}

    def __setitem__(self, name: str, volume: CachedVolume) -> None:
        self._rows[name] = volume.location, volume.path, marshal.dumps(_unique_of(volume)), _shared(_common_of(volume))

    def __getitem__(self, name: str) -> CachedVolume:
        location, path, unique, common = self._rows[name]
        uid, version, claim, claim_uid = marshal.loads(unique)
        return CachedVolume(
            name=name,
            uid=uid,
            version=version,
            location=location,
            path=path,
            claim=claim,
            claim_uid=claim_uid,
            **common,
        )

    def __delitem__(self, name: str) -> None:
        del self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)
