"""A watch cache for a kind that has many objects, of which few ever matter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from common.kube.api import Api
from common.kube.cache import Change, T, key_of
from common.kube.documents import Json, version_of
from common.kube.resources import Resource
from common.kube.watch import Watch
from common.runtime.flags import is_object_name


@dataclass(slots=True)
class _Entry(Generic[T]):
    item: T | None = None
    known: bool = False  # Until the read or the watch has answered, None does not mean that there is no such object.


class SparseCache(Watch, Generic[T]):
    """Watches every object of a namespaced kind, but lists none, and keeps only those that `read` was asked for.

    When the watch has to start again, it forgets them all. `on_sync` is the cue to read them again.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        decode: Callable[[Json], T | None],
        *,
        on_change: Callable[[Change[T]], None],
        on_sync: Callable[[], None],
    ) -> None:
        super().__init__(api, resource, on_sync=on_sync)
        self._decode = decode
        self._on_change = on_change
        self._entries: dict[str, _Entry[T]] = {}

    def read(self, key: str) -> T | None:
        """Asks the server the first time. After that, the watch keeps the answer current."""
        with self.lock:
            entry = self._entries.setdefault(key, _Entry())
        if not entry.known:
            item = self._fetch(key)
            with self.lock:
                if not entry.known:  # If the watch has spoken meanwhile, it also brings every later change.
                    entry.item, entry.known = item, True
        return entry.item

    def __getitem__(self, key: str) -> T | None:
        """Makes no request, and raises KeyError if the object has not been read. None means that it does not exist."""
        if not (entry := self._entries[key]).known:
            raise KeyError(key)
        return entry.item

    def forget(self, key: str) -> None:
        self._entries.pop(key, None)

    def _fetch(self, key: str) -> T | None:
        namespace, _, name = key.partition("/")
        if not (is_object_name(namespace) and is_object_name(name)):
            return None
        # A list of one name costs the server no more than a get, and needs no permission beyond the watch's own.
        document = next(self._api.items(self.resource, namespace, {"fieldSelector": f"metadata.name={name}"}), None)
        return self._decode(document) if document else None

    def _list(self) -> None:
        version = version_of(next(self._api.pages(self.resource, query={"limit": "1"})))
        with self.lock:
            self._entries, self._version = {}, version

    def _apply(self, document: Json, deleted: bool = False) -> None:
        if not (entry := self._entries.get(key := key_of(document))):
            return
        old = entry.item
        if old is None or old.version <= version_of(document):  # The read may have been ahead of the watch.
            entry.item, entry.known = None if deleted else self._decode(document), True
            self._on_change(Change(key, old, entry.item))
