"""What each Node says of its on-demand pools."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from common.contract.on_demand import Pools, offered_bytes, offered_size, room_label
from common.kube.api import Api
from common.kube.cache import Change, WatchCache
from common.kube.documents import Json, version_of
from common.kube.resources import NODES
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class NodeOffer:
    version: int
    room: Mapping[str, str]  # the value of its label, for each class that it has one for
    refused: frozenset[str]  # the UIDs of claims


class NodeOffers:
    """`on_new_size` is called when the sizes in use change, and `on_answer` with a Node that may have answered."""

    def __init__(
        self,
        api: Api,
        classes: Collection[str],
        on_new_size: Callable[[], None],
        on_answer: Callable[[str], None],
        on_sync: Callable[[], None],
    ) -> None:
        self.cache = WatchCache(api, NODES, self._decode, metadata_only=True, on_change=self._changed, on_sync=on_sync)
        self._classes = classes
        self._on_new_size = on_new_size
        self._on_answer = on_answer
        self._in_use: Counter[tuple[str, str]] = Counter()

    def sizes_in_use(self) -> set[tuple[str, str]]:
        """Each with its class. A value that no agent would write is left out, so that their number is bounded."""
        with self.cache.lock:
            found = list(+self._in_use)
        return {(name, size) for name, size in found if size != "0" and offered_size(offered_bytes(size)) == size}

    def _decode(self, document: Json) -> NodeOffer:
        labels, annotations = (document["metadata"].get(key, {}) for key in ("labels", "annotations"))
        reports = filter(None, (Pools.of(annotations, name) for name in self._classes))
        return NodeOffer(
            version=version_of(document),
            room={name: labels[key] for name in self._classes if (key := room_label(name)) in labels},
            refused=frozenset(uid for report in reports for uid in report.refused),
        )

    def _changed(self, change: Change[NodeOffer]) -> None:
        old, new = (set(each.room.items()) if each else set() for each in (change.old, change.new))
        self._in_use.subtract(old)
        self._in_use.update(new)
        unused = [size for size in old - new if not self._in_use[size]]
        for size in unused:
            del self._in_use[size]
        if unused or any(self._in_use[size] == 1 for size in new - old):
            self._on_new_size()
        if change.old and (change.new is None or old != new or change.old.refused != change.new.refused):
            self._on_answer(change.key)
