"""Tells which of the agents' refused writes still matter. An Event stays for an hour after its cause has gone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from common.contract.volume import PersistentVolume, State
from kubectl_localpv.classify.finding import Finding, finding
from kubectl_localpv.model.rejection import Rejection
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import Kubectl

_MOST_SHOWN = 3


def on_volume(volume: PersistentVolume, rejections: Sequence[Rejection], written: datetime | None) -> Rejection | None:
    """The newest refusal, unless the agent has `written` to the PV since. Its status then tells how things stand."""
    if not (newest := next((entry for entry in rejections if entry.uid == volume.uid), None)):
        return None
    if written == newest.time:
        # The times are in whole seconds, so here only the PV shows whether the agent still has something to do.
        return newest if not volume.status and volume.state in (State.PENDING, State.WIPING) else None
    return newest if written is None or written < newest.time else None


def on_nodes(
    names: Iterable[str], rejections: Sequence[Rejection], volumes: Mapping[str, PersistentVolume], nodes: NodeIndex
) -> list[Rejection]:
    """The refusals to create a PV on these Nodes, except those for a path that has a PV by now."""
    wanted = set(names)
    recent = [entry for entry in rejections if entry.kind == "Node" and entry.name in wanted]
    paths: dict[str, list[str]] = {entry.name: [] for entry in recent}
    for volume in volumes.values() if recent else ():
        if volume.path and (node := nodes.node_of(volume)) in paths:
            paths[node].append(volume.path)
    newest: dict[tuple[str, str], Rejection] = {}
    for entry in recent:
        if not any(_mentions(entry.message, path) for path in paths[entry.name]):
            newest.setdefault((entry.name, entry.message), entry)
    return list(newest.values())[:_MOST_SHOWN]


def diagnose(rejection: Rejection, kubectl: Kubectl) -> Finding:
    what = f"a new PV on {rejection.name}" if rejection.kind == "Node" else rejection.name
    message = (
        f"At {rejection.time:%Y-%m-%dT%H:%M:%SZ} the API server rejected the agent's write for {what}, and there is "
        f"no sign that a later try has passed: {rejection.message}"
    )
    kinds = "validatingadmissionpolicies,validatingwebhookconfigurations,mutatingwebhookconfigurations"
    purpose = "Let the write through; the agent tries again by itself. To list the policies and webhooks"
    return finding("WriteRejected", message, (purpose, kubectl("get", kinds)))


def _mentions(message: str, path: str) -> bool:
    """Whether the whole path is there, and not only as a part of a longer one."""
    return re.search(rf"(?<![\w./-]){re.escape(path)}(?![\w/-]|\.\w)", message) is not None
