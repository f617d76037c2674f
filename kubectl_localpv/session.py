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
        if not self.assume_yes:
            self.terminal.confirm(question)
