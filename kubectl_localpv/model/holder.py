"""An agent or the controller, as its Lease shows it."""

from collections.abc import Iterable

from common.contract import names
from common.contract.self_report import SelfReport
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Holder:
    namespace: str
    node: str  # This is the Lease's node label. The controller's Lease has none.
    live: bool  # It holds the Lease, and has renewed it in time.
    report: SelfReport | None


class Liveness:
    """Tells whether an agent is at work on a node."""

    def __init__(self, agents: Iterable[Holder]) -> None:
        self._by_label: dict[str, list[Holder]] = {}
        for agent in agents:
            self._by_label.setdefault(agent.node, []).append(agent)

    def of(self, node: str, storage_class: str = "") -> bool | None:
        """None if the node has no Lease. Where two installations share it, the one that has the class counts."""
        here = self._by_label.get(names.label_value(node), [])
        serving = [agent for agent in here if agent.report and storage_class in agent.report.classes]
        return any(agent.live for agent in serving or here) if here else None
