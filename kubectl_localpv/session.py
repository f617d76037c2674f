"""What every command works with."""

import shlex
from dataclasses import dataclass

from common.kube.api import Api
from kubectl_localpv.terminal import Terminal


@dataclass(frozen=True, slots=True)
class Kubectl:
    """Spells commands for the user to paste. They repeat the flags that chose the cluster, so they reach the same."""

    flags: tuple[str, ...] = ()

    def __call__(self, *words: str) -> str:
        return shlex.join(["kubectl", *words, *self.flags])


@dataclass(frozen=True, slots=True)
class Session:
    api: Api
    namespace: str
    terminal: Terminal
    kubectl: Kubectl
    agreed: bool  # --yes

    def confirm(self, question: str) -> None:
        if not self.agreed:
            self.terminal.confirm(question)
