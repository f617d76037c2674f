"""A snapshot of the cluster's volumes, Nodes and classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from common.contract import affinity, names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.resources import CLAIMS, NODES, STORAGE_CLASSES, VOLUMES


def read_volumes(api: Api) -> list[PersistentVolume]:
    return [PersistentVolume.decode(document) for document in api.items(VOLUMES)]


def read_nodes(api: Api, labels_only: bool = False) -> "Nodes":
    return Nodes(map(Node.decode, api.items(NODES, metadata_only=labels_only)))


def is_published(volume: PersistentVolume) -> bool:
    """By an agent, which is then the one to wipe it."""
    return volume.annotations.get(names.PROVISIONED_BY, "").startswith("local-volume-provisioner-")


class Nodes:
    """Indexed, so that placing every volume of a large cluster is not volumes times Nodes."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.by_name = {node.name: node for node in nodes}
        self._by_host: dict[affinity.Host, list[Node]] = {}
        for node in self.by_name.values():
            for key, value in (affinity.NODE_NAME, node.name), (names.HOSTNAME, node.labels.get(names.HOSTNAME, "")):
                self._by_host.setdefault(affinity.Host(key, value), []).append(node)

    def reaching(self, volume: PersistentVolume) -> list[str]:
        """The Nodes whose pods can use it."""
        hosts = affinity.pinned_hosts(volume.terms)
        nodes = [node for host in hosts for node in self._by_host.get(host, ())] if hosts else self.by_name.values()
        return sorted({node.name for node in nodes if affinity.matches(volume.terms, node.name, node.labels)})

    def home(self, volume: PersistentVolume) -> str:
        """The name of the Node that has the disk, even if that Node is gone. Empty if nothing tells."""
        if recorded := volume.annotations.get(names.NODE_NAME):
            return recorded
        if hosts := affinity.named_hosts(volume.terms):
            return next((node.name for host in hosts for node in self._by_host.get(host, ())), hosts[0].value)
        reaching = self.reaching(volume)
        return reaching[0] if len(reaching) == 1 else ""


@dataclass(frozen=True, slots=True)
class Storage:
    volumes: Mapping[str, PersistentVolume]
    nodes: Nodes
    classes: Mapping[str, StorageClass]
    claims: Mapping[str, Claim]  # of one namespace

    @classmethod
    def read(cls, api: Api, namespace: str) -> Self:
        # Claims come first: one that binds meanwhile then finds its volume reserved for it.
        claims = {claim.name: claim for claim in map(Claim.decode, api.items(CLAIMS, namespace))}
        classes = {entry.name: entry for entry in map(StorageClass.decode, api.items(STORAGE_CLASSES))}
        return cls({volume.name: volume for volume in read_volumes(api)}, read_nodes(api), classes, claims)

    @property
    def default_class(self) -> str:
        return max(((c.default_since, c.name) for c in self.classes.values() if c.default_since), default=("", ""))[1]

    def of_class(self, name: str) -> list[PersistentVolume]:
        return [volume for volume in self.volumes.values() if volume.storage_class == name]

    def provisioner(self, name: str) -> str:
        """What makes the class's volumes on demand. Empty for a class whose volumes must exist beforehand."""
        entry = self.classes.get(name)
        if not entry or entry.provisioner == "kubernetes.io/no-provisioner":
            return ""
        return "" if any(map(is_published, self.of_class(name))) else entry.provisioner
