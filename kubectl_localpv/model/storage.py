"""A snapshot of the cluster's volumes, Nodes and classes."""

from collections.abc import Iterable, Mapping, Sequence

from common.contract import affinity, names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.on_demand import pools_annotation, room_label
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen


class NodeIndex:
    """The Nodes by name and hostname, so that finding a volume's Node does not go through all of them."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.by_name = {node.name: node for node in nodes}
        self._by_host: dict[affinity.Host, list[Node]] = {}
        self.pool_keys: set[str] = set()  # These are the labels and annotations by which agents tell of their pools.
        for node in self.by_name.values():
            self.pool_keys.update(node.pools, (key for key in node.labels if key.startswith(names.ROOM)))
            for key, value in (affinity.NODE_NAME, node.name), (names.HOSTNAME, node.labels.get(names.HOSTNAME, "")):
                self._by_host.setdefault(affinity.Host(key, value), []).append(node)

    def reaching(self, volume: PersistentVolume) -> list[str]:
        """The Nodes whose pods can use it."""
        hosts = affinity.pinned_hosts(volume.terms)
        nodes = [node for host in hosts for node in self._by_host.get(host, ())] if hosts else self.by_name.values()
        return sorted({node.name for node in nodes if affinity.matches(volume.terms, node.name, node.labels)})

    def node_of(self, volume: PersistentVolume) -> str:
        """The name of the Node that has the disk, even if that Node is gone. Empty if nothing tells."""
        if recorded := volume.annotations.get(names.NODE_NAME):
            return recorded
        if hosts := affinity.named_hosts(volume.terms):
            return next((node.name for host in hosts for node in self._by_host.get(host, ())), hosts[0].value)
        reaching = self.reaching(volume)
        return reaching[0] if len(reaching) == 1 else ""

    def has_lost(self, volume: PersistentVolume) -> bool:
        """Whether the volume's Node is gone, and no other reaches it."""
        return self.node_of(volume) not in self.by_name and not self.reaching(volume)


@frozen(kw_only=True)
class Storage:
    volumes: Mapping[str, PersistentVolume]
    nodes: NodeIndex
    classes: Mapping[str, StorageClass]
    claims: Mapping[str, Claim]  # These are the claims of one namespace, by name.
    advertised: frozenset[str] | None = None  # The scheduler knows of room in these classes. None means unknown.
    pods: Sequence[Pod] = ()  # These are the pods of that namespace, if they were read.

    @property
    def default_class(self) -> str:
        return max(((c.default_since, c.name) for c in self.classes.values() if c.default_since), default=("", ""))[1]

    def of_class(self, name: str) -> list[PersistentVolume]:
        return [volume for volume in self.volumes.values() if volume.storage_class == name]

    def is_on_demand(self, name: str) -> bool:
        """Whether our agents make the class's volumes. Its provisioner does not tell, since scaleUp uses the same."""
        has_pools = not self.nodes.pool_keys.isdisjoint((pools_annotation(name), room_label(name)))
        return name in self.classes and (has_pools or name in (self.advertised or ()))

    def provisioner(self, name: str) -> str:
        """The other program that makes the class's volumes. Empty if they exist beforehand, or our agents make them."""
        entry = self.classes.get(name)
        if not entry or entry.provisioner == "kubernetes.io/no-provisioner" or self.is_on_demand(name):
            return ""
        return "" if any(volume.published for volume in self.of_class(name)) else entry.provisioner
