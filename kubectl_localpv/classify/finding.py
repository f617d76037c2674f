"""One answer of `explain`, and the facts about the cluster that its answers are drawn from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from common.contract.drive import LocalDrive
from common.contract.objects import Claim
from common.contract.volume import PersistentVolume
from kubectl_localpv.model.rejection import Rejection
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import Kubectl

DATA_AT_RISK = "DataAtRisk"  # Findings with this cause are shown before all others.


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


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterView:
    nodes: NodeIndex
    volumes: Mapping[str, PersistentVolume]
    drives: Sequence[LocalDrive]  # There are none without the CRD, or the right to list them.
    drives_under: Mapping[str, Sequence[LocalDrive]]  # The key is the name of a PV that exists.
    duplicates: Mapping[str, Sequence[PersistentVolume]]  # These are the other PVs at each PV's node and path.
    live_agents: Mapping[str, bool] | None  # The key is a Lease's node label. None means that Leases are forbidden.
    rejections: Sequence[Rejection]  # The newest comes first.
    agent_writes: Mapping[str, datetime | None]  # An agent last wrote to each PV at this time.
    claim_of: Callable[[PersistentVolume], Claim | None]  # This gives a bound PV's claim, if the user may read it.
    kubectl: Kubectl
