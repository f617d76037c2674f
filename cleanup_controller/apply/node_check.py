"""Asks the server itself whether a Node is gone, since the watch may lag."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from weakref import WeakValueDictionary

from cleanup_controller.options import is_label_value
from common.contract.affinity import NODE_NAME, Host
from common.kube.api import Api
from common.kube.resources import NODES
from common.runtime.flags import is_object_name

ANSWER_LASTS = 1.0  # An answer that a Node is absent counts for this many seconds.
MOST_VALUES = 100  # A selector with this many values keeps the URL below 8 KiB.


class NodeCheck:
    """A search by label makes the server go through every Node, so it also asks for the `upcoming` PVs' Nodes."""

    def __init__(self, api: Api, upcoming: Callable[[int], Iterable[Host]]) -> None:
        self._api = replace(api, attempts=1)
        self._upcoming = upcoming
        self._absent_until: dict[Host, float] = {}
        self._turns: WeakValueDictionary[Host | str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def is_absent(self, aliases: Iterable[Host]) -> bool:
        """Whether no Node has any of these. The quick read by name comes last, so that it is the freshest."""
        in_order = sorted(filter(_is_possible, aliases), key=lambda alias: (alias.key == NODE_NAME, alias))
        return all(self._known(alias) or self._ask(alias) for alias in in_order)

    def _known(self, alias: Host) -> bool:
        return self._api.clock.monotonic() < self._absent_until.get(alias, 0)

    def _ask(self, alias: Host) -> bool:
        with self._turn(alias):
            if self._known(alias):
                return True
            if alias.key == NODE_NAME:
                answers = {alias: self._api.get(NODES, alias.value) is None}
            else:
                answers = self._search(alias)
            self._remember(answers)
            return answers[alias]

    def _turn(self, alias: Host) -> threading.Lock:
        """A worker waits only for a request that may answer its own question."""
        with self._lock:
            return self._turns.setdefault(alias if alias.key == NODE_NAME else alias.key, threading.Lock())

    def _remember(self, answers: dict[Host, bool]) -> None:
        now = self._api.clock.monotonic()
        with self._lock:
            kept = {host: until for host, until in self._absent_until.items() if now < until and host not in answers}
            self._absent_until = kept | {host: now + ANSWER_LASTS for host, absent in answers.items() if absent}

    def _search(self, alias: Host) -> dict[Host, bool]:
        others = (host for host in self._upcoming(MOST_VALUES) if host.key == alias.key and _is_possible(host))
        hosts = list(dict.fromkeys([alias, *others]))[:MOST_VALUES]
        query = {"labelSelector": f"{alias.key} in ({','.join(sorted(host.value for host in hosts))})"}
        nodes = self._api.items(NODES, query=query, metadata_only=True)
        found = {node["metadata"]["labels"][alias.key] for node in nodes}
        return {host: host.value not in found for host in hosts}


def _is_possible(alias: Host) -> bool:
    """An affinity can hold text that no Node could have, and that would change the meaning of a request."""
    return is_object_name(alias.value) if alias.key == NODE_NAME else is_label_value(alias.value)
