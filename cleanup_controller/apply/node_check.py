"""Asks the server itself whether a Node is gone, since the watch may lag."""

import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from cleanup_controller.options import is_label_value
from common.contract.affinity import NODE_NAME, Host
from common.kube.api import Api
from common.kube.resources import NODES
from common.runtime.flags import is_object_name

ANSWER_LASTS = 1.0  # An answer that a Node is absent counts for this many seconds.
MOST_VALUES = 100  # A selector with this many values keeps the URL below 8 KiB.
PATIENCE = 1.0  # A worker waits this long for each open request that may answer its question, and then asks itself.


@dataclass(eq=False, slots=True)
class _Request:
    alias: Host
    sent: float
    found_meanwhile: set[Host] = field(default_factory=set)  # Other answers showed these, and outrank this one's.

    def may_answer(self, alias: Host) -> bool:
        return self.alias == alias or self.alias.key == alias.key != NODE_NAME


class NodeCheck:
    """A search by label makes the server go through every Node, so it also asks for the `upcoming` PVs' Nodes."""

    def __init__(self, api: Api, upcoming: Callable[[int], Iterable[Host]]) -> None:
        self._api = replace(api, attempts=1)
        self._upcoming = upcoming
        self._absent_until: dict[Host, float] = {}
        self._open: list[_Request] = []
        self._changed = threading.Condition()

    def is_absent(self, aliases: Iterable[Host]) -> bool:
        """Whether no Node has any of these. The quick read by name comes last, so that it is the freshest."""
        in_order = sorted(filter(_is_possible, aliases), key=lambda alias: (alias.key == NODE_NAME, alias))
        return all(map(self._is_absent, in_order))

    def _is_absent(self, alias: Host) -> bool:
        with self._changed:
            while not self._known_absent(alias) and (seconds := self._worth_waiting(alias)) > 0:
                self._changed.wait(seconds)
            if self._known_absent(alias):
                return True
            stalled = [request.alias for request in self._open]
            self._open.append(request := _Request(alias, self._api.clock.monotonic()))
        answers: dict[Host, bool] = {}
        try:
            if alias.key == NODE_NAME:
                answers = {alias: self._api.get(NODES, alias.value) is None}
            else:
                answers = self._search(alias, stalled)
        finally:
            self._close(request, answers)
        return answers[alias] and alias not in request.found_meanwhile

    def _known_absent(self, alias: Host) -> bool:
        return self._api.clock.monotonic() < self._absent_until.get(alias, 0)

    def _worth_waiting(self, alias: Host) -> float:
        """The wait grows with the number of open requests, so that a server that is only slow gets few more."""
        sent = [request.sent for request in self._open if request.may_answer(alias)]
        return max(sent) + PATIENCE * len(sent) - self._api.clock.monotonic() if sent else 0

    def _close(self, request: _Request, answers: dict[Host, bool]) -> None:
        found = {host for host, absent in answers.items() if not absent}
        with self._changed:
            now = self._api.clock.monotonic()
            self._open.remove(request)
            for other in self._open:
                other.found_meanwhile |= found
            kept = {host: until for host, until in self._absent_until.items() if now < until and host not in found}
            self._absent_until = kept | dict.fromkeys(
                answers.keys() - found - request.found_meanwhile, now + ANSWER_LASTS
            )
            self._changed.notify_all()

    def _search(self, alias: Host, stalled: Collection[Host]) -> dict[Host, bool]:
        others = (host for host in self._upcoming(MOST_VALUES) if host.key == alias.key and _is_possible(host))
        hosts = list(dict.fromkeys([alias, *(host for host in others if host not in stalled)]))[:MOST_VALUES]
        query = {"labelSelector": f"{alias.key} in ({','.join(sorted(host.value for host in hosts))})"}
        nodes = self._api.items(NODES, query=query, metadata_only=True)
        found = {node["metadata"]["labels"][alias.key] for node in nodes}
        return {host: host.value not in found for host in hosts}


def _is_possible(alias: Host) -> bool:
    """An affinity can hold text that no Node could have, and that would change the meaning of a request."""
    return is_object_name(alias.value) if alias.key == NODE_NAME else is_label_value(alias.value)
