"""A node's folders, and agents that run on them."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab.process import Program

AGENT = ("local-volume-provisioner",)


class Host:
    def __init__(self, folder: Path, node: str, kubeconfig: Path, namespace: str = "default") -> None:
        self.folder = folder
        self.node = node
        self.config_dir = folder / "config"
        self.state_dir = folder / "state"
        self.env = {"MY_NODE_NAME": node, "MY_NAMESPACE": namespace, "KUBECONFIG": str(kubeconfig)}
        self.agents: list[Program] = []
        self._revisions = itertools.count()
        self.config_dir.mkdir(parents=True)
        self.state_dir.mkdir()

    def discovery_folder(self, name: str) -> Path:
        (folder := self.folder / "disks" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def configure(self, keys: Mapping[str, object]) -> None:
        """Replaces the config in the steps that the kubelet takes. Strings are written as they are."""
        revision = self.config_dir / f"..{next(self._revisions)}"
        revision.mkdir()
        for key, value in keys.items():
            (revision / key).write_text(value if isinstance(value, str) else json.dumps(value, default=str))
        os.symlink(revision.name, self.config_dir / "..data_tmp")
        os.rename(self.config_dir / "..data_tmp", self.config_dir / "..data")
        for link in self.config_dir.glob("[!.]*"):
            if link.name not in keys:
                link.unlink()
        for key in keys:
            if not (self.config_dir / key).is_symlink():
                os.symlink(f"..data/{key}", self.config_dir / key)

    def start_agent(
        self, *flags: str, env: Mapping[str, str] | None = None, command: Sequence[str | Path] = AGENT
    ) -> Program:
        folders = [f"--config-dir={self.config_dir}", f"--state-dir={self.state_dir}"]
        log = self.folder / f"agent-{len(self.agents)}.log"
        self.agents.append(Program([*command, *folders, *flags], log, self.env | dict(env or {})))
        return self.agents[-1]

    def close(self) -> None:
        for agent in self.agents:
            agent.kill()
