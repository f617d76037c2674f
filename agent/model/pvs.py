"""Which PVs are on this node, what they are named, and the labels by which the PVs of one disk are found."""

from collections.abc import Collection
from typing import NamedTuple

from agent.model.marks import as_mark
from common.contract import names
from common.contract.affinity import NODE_NAME, Host, named_hosts
from common.contract.objects import Node
from common.contract.ownership import publishing_nodes
from common.contract.volume import PersistentVolume


class PvChange(NamedTuple):
    pv: PersistentVolume
    deleted: bool  # this is the PV's last state


def published_on(node: Node, pv: PersistentVolume) -> bool:
    """Whether this agent or upstream's published the PV, under any UID that the Node has had.

    Throughout the agent, "upstream" is the Kubernetes project's local static provisioner, whose PVs it takes over.
    """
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
    """Whether the PV has or had a real PVC. A claimRef that the agent made up for unknown data does not count."""
    return pv.claim is not None and not pv.unclaimed and not pv.claim.is_made_up


def describe_other_pv(pv: PersistentVolume) -> str:
    claim = "" if pv.unclaimed else f", which has data of {pv.claim}"
    return f"the PV {pv.name} on the node {pv.annotations.get(names.NODE_NAME, 'of its affinity')}{claim}"


def upstream_name(entry: str, node: str, storage_class: str) -> str:
    """The PV name that upstream would use.

    It is a 32-bit FNV-1a hash, so two volumes in a large cluster can collide.
    """
    value = 0x811C9DC5
    for byte in f"{entry}{node}{storage_class}".encode():
        value = ((value ^ byte) * 0x01000193) & 0xFFFFFFFF
    return f"local-pv-{value:x}"


def on_demand_name(claim_uid: str) -> str:
    """The PV name for a volume that was made for that claim."""
    return f"pvc-{claim_uid}"


def long_name(entry: str, node: str, storage_class: str, host_path: str) -> str:
    """The PV name for a volume whose upstream name is taken by another PV."""
    return f"{upstream_name(entry, node, storage_class)}-{names.digest(node, storage_class, host_path)[:16]}"


def shared_disk_label(identity: str) -> str:
    return names.digest(identity)


def mark_label(mark: str) -> str:
    """The value of the labels `disk` and `device`, for a mark or an identity."""
    return names.digest(as_mark(mark))


def stands_for_any(pv: PersistentVolume, labels: Collection[str]) -> bool:
    """Whether `labels` has the `mark_label` of the PV's volume, or of the device that its filesystem is on."""
    return any(label in labels for label in (*mark_labels_of(pv), pv.labels.get(names.DEVICE)))


def mark_labels_of(pv: PersistentVolume) -> set[str]:
    """The `mark_label` of the PV's volume and, if that volume is a replacement, of the original volume too."""
    return {mark_label(pv.annotations[key]) for key in (names.DISK, names.REPLACED_DISK) if key in pv.annotations}
