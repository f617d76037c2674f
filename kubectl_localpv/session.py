"""What every command works with."""

from dataclasses import dataclass

from common.kube.api import Api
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
