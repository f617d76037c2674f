"""What every command works with."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from common.kube.api import Api
from common.kube.errors import Conflict, NotFound, Unavailable
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.terminal import Terminal
from kubectl_localpv.text import Kubectl

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # Within these bounds, a pause is a tenth of the time waited so far.
_QUIET = 1.0  # A wait that is shorter than this is not printed.


@frozen(kw_only=True)
class Session:
    api: Api
    namespace: str
    terminal: Terminal
    kubectl: Kubectl
    assume_yes: bool

    def confirm(self, question: str) -> None:
        """The question names the cluster, because the user may have another one in mind."""
        if not self.assume_yes:
            transport = self.api.transport
            context = f'Context "{transport.context}"' if transport.context else "This pod's own cluster"
            self.terminal.confirm(f"{context}, server {transport.server}: {question}")

    def wait(self, attempt: Callable[[], str | None], timeout: float, grace: float = 0) -> None:
        """Repeats `attempt` while it names an obstacle, loses a race or gets no answer. It must be safe to repeat.

        A timeout of 0 is none.
        """
        clock = self.api.clock
        started, told = clock.monotonic(), ""
        while True:
            try:
                obstacle = attempt()
            except (Conflict, Unavailable) as error:
                obstacle = str(error)
            if not obstacle:
                return
            waited = clock.monotonic() - started
            if waited > (timeout or math.inf) + grace:
                raise UsageError(f"gave up after {waited:.0f}s: {obstacle}")
            if obstacle != told and waited > _QUIET:
                self.terminal.say(f"  waiting: {(told := obstacle)}")
            clock.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    @contextmanager
    def needing_drives(self) -> Iterator[None]:
        """Goes around a list of LocalDrives, which is not found only if their CRD is missing."""
        try:
            yield
        except NotFound:
            install = self.kubectl("apply", "-k", "deploy/manifests/crd")
            raise UsageError(f"the LocalDrive CRD is not installed; in a checkout, run: {install}") from None
