"""One answer of `explain`, and the facts about the cluster that its answers are drawn from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from common.contract import names
from common.contract.drive import LocalDrive
from common.contract.objects import Claim
from common.contract.self_report import SelfReport
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.runtime.frozen import frozen
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.model.holder import Holder, Liveness
from kubectl_localpv.model.rejection import Rejection
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.text import Kubectl

DATA_AT_RISK, NODE_CLOSED = "DataAtRisk", "NodeClosed"


class Remedy(NamedTuple):
    purpose: str
    command: str


@frozen
class Finding:
    cause: str  # This is one word, which scripts can compare.
    message: str
    remedies: tuple[Remedy, ...] = ()  # There are none only when nothing is wrong.

    def lines(self) -> list[str]:
        ways = (line for remedy in self.remedies for line in (f"  {remedy.purpose}:", f"    {remedy.command}"))
        return [f"{self.cause}: {self.message}", *ways]

    def encode(self) -> Json:
        return {"cause": self.cause, "message": self.message, "remedies": [each._asdict() for each in self.remedies]}


def finding(cause: str, message: str, *remedies: tuple[str, str]) -> Finding:
    return Finding(cause, message, tuple(Remedy(*remedy) for remedy in remedies))


def in_order(found: Iterable[Finding]) -> list[Finding]:
    """Data that is about to go comes first. Then comes a closed node, since no pod starts there whatever is mended."""
    return sorted(dict.fromkeys(found), key=lambda entry: (entry.cause != DATA_AT_RISK, entry.cause != NODE_CLOSED))


@frozen(kw_only=True)
class ClusterView:
    nodes: NodeIndex
    volumes: Mapping[str, PersistentVolume]
    drives: Sequence[LocalDrive]  # There are none without the CRD, or the right to list them.
    duplicates: Mapping[str, Sequence[PersistentVolume]]  # These are the other PVs at each PV's node and path.
    agents: Sequence[Holder] | None  # None means that Leases are forbidden.
    fullness_of: Callable[[PersistentVolume], Fullness | None]
    rejections: Sequence[Rejection]  # The newest comes first.
    agent_writes: Mapping[str, datetime | None]  # An agent last wrote to each PV at this time.
    claim_of: Callable[[PersistentVolume], Claim | None]  # This gives a bound PV's claim, if the user may read it.
    kubectl: Kubectl

    @cached_property
    def liveness(self) -> Liveness | None:
        return None if self.agents is None else Liveness(self.agents)

    @cached_property
    def drives_under(self) -> Mapping[str, Sequence[LocalDrive]]:
        """The key is the name of a PV that exists."""
        found: dict[str, list[LocalDrive]] = {}
        for drive in self.drives:
            for name in drive.status.volumes:
                found.setdefault(name, []).append(drive)
        return found

    def reports_of(self, nodes: Iterable[str]) -> Iterator[tuple[str, SelfReport]]:
        """What the live agents of those nodes report, each with its node."""
        by_label = {names.label_value(node): node for node in nodes}
        for agent in self.agents or ():
            if agent.live and agent.report and agent.node in by_label:
                yield by_label[agent.node], agent.report
