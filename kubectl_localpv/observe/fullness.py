"""Asks the kubelets, through the API server, how full the mounted volumes are."""

import queue
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import field, replace

from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.errors import ApiError, Forbidden
from common.kube.resources import NODES
from common.runtime.frozen import frozen
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import listing

AT_ONCE = 16
MOST_NODES = 200  # A summary costs a kubelet a fraction of a second, and passes through the API server.
PATIENCE = 3.0  # for all of them together

_Claims = dict[tuple[str, str], Fullness]  # by namespace and name


@frozen
class Measured:
    volumes: Mapping[str, Fullness] = field(default_factory=dict)  # by PV. One that no pod has mounted is absent
    gap: str = ""  # a sentence about the nodes that were not measured


def read_fullness(api: Api, volumes: Iterable[PersistentVolume], nodes: NodeIndex) -> Measured:
    on_node: dict[str, list[PersistentVolume]] = {}
    for volume in volumes:
        if volume.phase == "Bound" and volume.mode == "Filesystem" and (node := nodes.node_of(volume)) in nodes.by_name:
            on_node.setdefault(node, []).append(volume)
    if len(on_node) > MOST_NODES:
        why = f"they are on {len(on_node):,} nodes, and at most {MOST_NODES} are asked; choose some with list --node"
        return Measured(gap=f"how full the volumes are was not read: {why}")
    answers = _ask_all(replace(api, timeout=PATIENCE, attempts=1), sorted(on_node))
    found = {
        volume.name: fullness
        for node, claims in answers.items()
        for volume in on_node[node]
        if volume.claim and isinstance(claims, dict)
        if (fullness := claims.get((volume.claim.namespace, volume.claim.name)))
    }
    if not (unread := [node for node in sorted(on_node) if not isinstance(answers.get(node), dict)]):
        return Measured(found)
    error = answers.get(unread[0], f"the kubelet did not answer within {PATIENCE:g} s")
    why = 'that needs the verb "get" on "nodes/proxy"' if isinstance(error, Forbidden) else str(error)
    return Measured(found, f"how full the volumes on {listing(unread, 3)} are was not read: {why}")


def _ask_all(api: Api, nodes: list[str]) -> dict[str, _Claims | ApiError]:
    """The threads are daemons, so that a kubelet that hangs does not delay the plugin's exit."""
    answers: queue.SimpleQueue[tuple[str, _Claims | ApiError]] = queue.SimpleQueue()
    waiting, deadline = iter(nodes), api.clock.monotonic() + PATIENCE

    def ask_in_turn() -> None:
        while api.clock.monotonic() < deadline and (node := next(waiting, None)):
            try:
                answers.put((node, _ask(api, node)))
            except ApiError as error:
                answers.put((node, error))

    for _ in nodes[:AT_ONCE]:
        threading.Thread(target=ask_in_turn, daemon=True).start()
    found: dict[str, _Claims | ApiError] = {}
    with suppress(queue.Empty):
        while len(found) < len(nodes):
            found.update([answers.get(timeout=max(deadline - api.clock.monotonic(), 0))])
    return found


def _ask(api: Api, node: str) -> _Claims:
    summary = api.discover(f"{NODES.path(name=node, subresource='proxy')}/stats/summary")
    return {
        (each["pvcRef"]["namespace"], each["pvcRef"]["name"]): Fullness(
            used_bytes=each["usedBytes"],
            free_bytes=each["availableBytes"],
            used_inodes=each.get("inodesUsed", 0),
            free_inodes=each.get("inodesFree", 0),
        )
        for pod in summary.get("pods") or ()
        for each in pod.get("volume", ())
        if {"pvcRef", "usedBytes", "availableBytes"} <= each.keys()
    }
