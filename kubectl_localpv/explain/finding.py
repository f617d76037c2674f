"""An answer, and the facts that answers are drawn from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kubectl_localpv.session import Kubectl
from kubectl_localpv.storage import Nodes


class Remedy(NamedTuple):
    purpose: str
    command: str


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str  # one word, for scripts
    message: str
    remedies: tuple[Remedy, ...] = ()  # none only when nothing is wrong


def finding(cause: str, message: str, *remedies: tuple[str, str]) -> Finding:
    return Finding(cause, message, tuple(Remedy(*remedy) for remedy in remedies))


@dataclass(frozen=True, slots=True)
class Surroundings:
    nodes: Nodes
    live_agents: Mapping[str, bool] | None  # by the node label of their Leases; None if those may not be read
    kubectl: Kubectl
