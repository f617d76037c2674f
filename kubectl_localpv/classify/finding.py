"""One answer of `explain`, and the facts about the cluster that its answers are drawn from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import Kubectl


class Remedy(NamedTuple):
    purpose: str
    command: str


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str  # This is one word, which scripts can compare.
    message: str
    remedies: tuple[Remedy, ...] = ()  # There are none only when nothing is wrong.


def finding(cause: str, message: str, *remedies: tuple[str, str]) -> Finding:
    return Finding(cause, message, tuple(Remedy(*remedy) for remedy in remedies))


@dataclass(frozen=True, slots=True)
class ClusterView:
    nodes: NodeIndex
    live_agents: Mapping[str, bool] | None  # The key is a Lease's node label. None means that Leases are forbidden.
    kubectl: Kubectl
