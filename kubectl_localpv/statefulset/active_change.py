"""What the steps of a change share: the change itself, the live set, and a way to wait."""

from collections.abc import Callable

from common.kube.documents import Json
from common.kube.resources import STATEFUL_SETS
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.session import Session
from kubectl_localpv.statefulset.saved import SavedChange


@frozen
class ActiveChange:
    session: Session
    change: SavedChange
    wanted: Json  # This is `change.new` with the server's defaults, so that it can be compared with the live set.
    timeout: float  # With 0 there is no limit.

    @property
    def name(self) -> str:
        return str(self.wanted["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.wanted["metadata"]["namespace"])

    def say(self, line: str) -> None:
        self.session.terminal.say(line)

    def find(self) -> Json | None:
        return self.session.api.get(STATEFUL_SETS, self.name, self.namespace)

    def read(self) -> Json:
        live = self.find()
        if not live or "deletionTimestamp" in live["metadata"]:
            raise UsageError(f"something else deleted {self.name}")
        return live

    def wait(self, attempt: Callable[[], str | None], grace: float = 0) -> None:
        self.session.wait(attempt, self.timeout, grace)


def unobserved(live: Json) -> str:
    """The obstacle to wait for while the set's status is older than its spec."""
    seen = live.get("status", {}).get("observedGeneration", 0) >= live["metadata"]["generation"]
    return "" if seen else "the StatefulSet controller has not seen the set's latest change"
