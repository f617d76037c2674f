"""What every command works with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from common.kube.api import Api
from common.kube.errors import NotFound
from common.runtime.errors import UsageError
from kubectl_localpv.terminal import Terminal
from kubectl_localpv.text import Kubectl


@dataclass(frozen=True, slots=True, kw_only=True)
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

    @contextmanager
    def needing_drives(self) -> Iterator[None]:
        """Goes around a list of LocalDrives, which is not found only if their CRD is missing."""
        try:
            yield
        except NotFound:
            install = self.kubectl("apply", "-k", "deploy/manifests/crd")
            raise UsageError(f"the LocalDrive CRD is not installed; in a checkout, run: {install}") from None
