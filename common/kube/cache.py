"""A local copy of some objects, kept current by list-and-watch."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Generic, Protocol, TypeVar

from common.kube.api import Api, Query
from common.kube.documents import Json, version_of
from common.kube.resources import Resource
from common.kube.watch import Watch
from common.runtime.frozen import frozen

MOST_PAGES = 100  # a list that outlasts etcd's history, five minutes or so, has to start again


class Versioned(Protocol):
    @property
    def version(self) -> int: ...


T = TypeVar("T", bound=Versioned)


@frozen
class Change(Generic[T]):
    key: str
    old: T | None
    new: T | None
    final: T | None = None  # a deleted object's last state, if the deletion itself was seen


def key_of(document: Json) -> str:
    """`name`, or `namespace/name`."""
    meta = document["metadata"]
    return f"{meta['namespace']}/{meta['name']}" if "namespace" in meta else str(meta["name"])


class WatchCache(Watch, Generic[T]):
    """`decode` may return None to leave an object out. The callbacks must be quick, and not call the API.

    `any_replica` lists from the server's own cache, which spares etcd a scan of every object of that kind, but
    comes as one page and can start a little behind. `new_store` makes the mapping that the records are kept in.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        decode: Callable[[Json], T | None],
        *,
        namespace: str = "",
        query: Query | None = None,
        metadata_only: bool = False,
        any_replica: bool = False,
        relist_after_failure: bool = False,
        optional_retry: float = 0,
        new_store: Callable[[], MutableMapping[str, T]] = dict,
        on_change: Callable[[Change[T]], None] = lambda change: None,
        on_sync: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(
            api,
            resource,
            namespace=namespace,
            query=query,
            metadata_only=metadata_only,
            relist_after_failure=relist_after_failure,
            optional_retry=optional_retry,
            on_sync=on_sync,
        )
        self._decode = decode
        self._any_replica = any_replica
        self._on_change = on_change
        self._new_store = new_store
        self._items = new_store()

    def get(self, key: str) -> T | None:
        return self._items.get(key)

    def values(self) -> list[T]:
        with self.lock:
            return list(self._items.values())

    def one_by_one(self) -> Iterator[T]:
        """Unlike `values`, this never has them all in hand, so they need not be of one instant."""
        with self.lock:
            keys = list(self._items)
        return (item for key in keys if (item := self.get(key)) is not None)

    def __len__(self) -> int:
        return len(self._items)

    def remember(self, document: Json) -> None:
        """Takes in the answer to a write or a live read, ahead of the watch."""
        with self.lock:
            if version_of(document) > self._version:
                self._apply(document)

    def _list(self) -> None:
        items, version = self._read({"resourceVersion": "0"} if self._any_replica else {})
        if self._any_replica and version < self._version:
            items, version = self._read({})
        with self.lock:
            before, self._items, self._version = self._items, items, version
            for key in [key for key in before if key not in items]:
                self._on_change(Change(key, before[key], None))
            for key, item in items.items():
                if (old := before.get(key) if before else None) != item:
                    self._on_change(Change(key, old, item))

    def _read(self, options: Query) -> tuple[MutableMapping[str, T], int]:
        items = self._new_store()
        version = 0
        query = {**self._query, **options}
        for page in self._api.pages(self.resource, self._namespace, query, self._metadata_only, most_pages=MOST_PAGES):
            version = version_of(page)
            for document in page["items"]:
                if (item := self._decode(document)) is not None:
                    key = key_of(document)
                    old = self._items.get(key) if self._items else None
                    items[key] = old if old is not None and old == item else item  # a relist does not double memory
        return items, version

    def _apply(self, document: Json, deleted: bool = False) -> None:
        key = key_of(document)
        old, item = self._items.get(key), self._decode(document)
        if old is not None and old.version > version_of(document):
            return  # `remember` got here first
        if deleted or item is None:
            if self._items.pop(key, None) is not None:
                self._on_change(Change(key, old, None, item))
        elif old != item:
            self._items[key] = item
            self._on_change(Change(key, old, item))
