"""An agent or the controller, as its Lease shows it."""

from collections.abc import Iterable
from dataclasses import dataclass

from common.contract.self_report import SelfReport


@dataclass(frozen=True, slots=True, kw_only=True)
class Holder:
    namespace: str
    node: str  # This is the Lease's node label. The controller's Lease has none.
    live: bool  # It holds the Lease, and has renewed it in time.
    report: SelfReport | None


def live_by_node(agents: Iterable[Holder]) -> dict[str, bool]:
    """Where two installations share a node, a live agent of either counts."""
    return {agent.node: agent.live for agent in sorted(agents, key=lambda agent: agent.live)}
