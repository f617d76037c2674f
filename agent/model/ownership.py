"""Which PVs are on this node, and what is seen of them."""

from typing import NamedTuple

from common.contract import names
from common.contract.affinity import NODE_NAME, Host, named_hosts
from common.contract.objects import Node
from common.contract.ownership import PROVISIONER, publishing_nodes
from common.contract.volume import PersistentVolume


class PvChange(NamedTuple):
    pv: PersistentVolume
    deleted: bool  # this is the PV's last state


def published_on(node: Node, pv: PersistentVolume) -> bool:
    """Whether this agent or upstream's published it, under any UID that the Node has had."""
    return node.name in publishing_nodes(pv.annotations)


def labelled_for(node: Node, pv: PersistentVolume) -> bool:
    """Whether it has the label by which this node's agent watches its PVs."""
    return pv.labels.get(names.NODE) == names.label_value(node.name)


def pinned_to(node: Node, pv: PersistentVolume) -> bool:
    """Whether its affinity names this node."""
    hostnames = (node.name, node.labels.get(names.HOSTNAME, node.name))
    own = {Host(NODE_NAME, node.name), *(Host(names.HOSTNAME, hostname) for hostname in hostnames)}
    return not own.isdisjoint(named_hosts(pv.terms))


def is_on(node: Node, pv: PersistentVolume) -> bool:
    return bool(pv.path) and (labelled_for(node, pv) or pinned_to(node, pv) or published_on(node, pv))


def keeps_data(pv: PersistentVolume) -> bool:
    """Whether it has or had a claim. One that only holds data of no known claim says nothing of whose that data is."""
    return pv.claim is not None and not pv.unclaimed and pv.claim.namespace != PROVISIONER
