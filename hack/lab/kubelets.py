"""A whole cluster on this machine: a control plane, and nodes that run real pods."""

import itertools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common.kube.documents import Json
from common.kube.resources import NODES
from lab.binaries import find
from lab.commands import run
from lab.node_plane import NodePlane
from lab.nodes import Machine
from lab.wait import until


class KubeletLab:
    """Call lab.confine.confine() first. Making one cuts this thread off from the machine's network."""

    def __init__(self, folder: Path, archives: Sequence[Path]) -> None:
        self.folder = folder
        self.nodes: list[Machine] = []  # those that are running
        self._archives = archives
        self._numbers = itertools.count(1)
        self.plane = NodePlane(folder / "plane")
        self.api = self.plane.api
        self.env = {"KUBECONFIG": str(self.plane.kubeconfig), "KUBECACHEDIR": f"{folder}/cache"}

    def start(self) -> None:
        self.plane.start()

    def ensure_nodes(self, count: int) -> list[Machine]:
        """Boots new nodes until that many run, and waits until they take pods."""
        running = len(self.nodes)
        while len(self.nodes) < count:
            self.nodes.append(Machine(self.folder, next(self._numbers), self.plane))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.start_kubelet(self._archives), self.nodes[running:]))
        until(lambda: all(map(self._takes_pods, self.nodes)), "the nodes to be ready", timeout=180, pause=0.2)
        return list(self.nodes)

    def power_off(self, node: Machine) -> None:
        self.nodes.remove(node)
        node.power_off()

    def remove_node(self, node: Machine) -> None:
        """As a cloud does: the machine goes with its disks, and then its Node."""
        self.power_off(node)
        self.api.request("delete", NODES, node.name)

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return run(find("kubectl"), *arguments, stdin=stdin, env=self.env)

    def helm(self, *arguments: str | Path, values: Json | None = None) -> str:
        extra = [] if values is None else ["--values=-"]
        return run(find("helm"), *arguments, *extra, stdin=json.dumps(values), env=self.env)

    def close(self) -> None:
        while self.nodes:
            self.nodes.pop().power_off()
        self.plane.close()

    def _takes_pods(self, node: Machine) -> bool:
        node.check_running()
        document = self.api.get(NODES, node.name)
        if not document or document["spec"].get("taints"):
            return False
        return any(item["type"] == "Ready" and item["status"] == "True" for item in document["status"]["conditions"])
