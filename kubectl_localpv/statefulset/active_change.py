"""What the steps of a change share: the change itself, the live set, and a way to wait."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from common.kube.documents import Json
from common.kube.errors import Conflict, Unavailable
from common.kube.resources import STATEFUL_SETS
from common.runtime.errors import UsageError
from kubectl_localpv.session import Session
from kubectl_localpv.statefulset.saved import SavedChange

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # Within these bounds, a pause is a tenth of the time waited so far.
_QUIET = 1.0  # A wait that is shorter than this is not printed.


@dataclass(frozen=True, slots=True)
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
        """Repeats `attempt` while it names an obstacle, loses a race or gets no answer. It must be safe to repeat."""
        clock = self.session.api.clock
        started, told = clock.monotonic(), ""
        while True:
            try:
                obstacle = attempt()
            except (Conflict, Unavailable) as error:
                obstacle = str(error)
            if not obstacle:
                return
            waited = clock.monotonic() - started
            if waited > (self.timeout or math.inf) + grace:
                raise UsageError(f"gave up after {waited:.0f}s: {obstacle}")
            if obstacle != told and waited > _QUIET:
                self.say(f"  waiting: {(told := obstacle)}")
            clock.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def unobserved(live: Json) -> str:
    """The obstacle to wait for while the set's status is older than its spec."""
    seen = live.get("status", {}).get("observedGeneration", 0) >= live["metadata"]["generation"]
    return "" if seen else "the StatefulSet controller has not seen the set's latest change"
