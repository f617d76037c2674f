"""The names of PVs, and the labels by which the PVs of one disk are found."""

from collections.abc import Collection

from agent.model.marks import as_mark
from common.contract import names
from common.contract.volume import PersistentVolume


def upstream_name(entry: str, node: str, storage_class: str) -> str:
    """32-bit FNV-1a, so a few thousand volumes are enough for two to collide."""
    value = 0x811C9DC5
    for byte in f"{entry}{node}{storage_class}".encode():
        value = ((value ^ byte) * 0x01000193) & 0xFFFFFFFF
    return f"local-pv-{value:x}"


def long_name(entry: str, node: str, storage_class: str, host_path: str) -> str:
    """For a volume whose upstream name belongs to another."""
    return f"{upstream_name(entry, node, storage_class)}-{names.digest(node, storage_class, host_path)[:16]}"


def shared_disk_label(identity: str) -> str:
    return names.digest(identity)


def mark_label(mark: str) -> str:
    """The value of the labels `disk` and `device`, for a mark or an identity."""
    return names.digest(as_mark(mark))


def stands_for_any(pv: PersistentVolume, labels: Collection[str]) -> bool:
    """Whether the PV's volume has a mark with one of those labels, or is a filesystem on a device that has."""
    return any(label in labels for label in (*mark_labels_of(pv), pv.labels.get(names.DEVICE)))


def mark_labels_of(pv: PersistentVolume) -> set[str]:
    """For the volume that the PV stands for, and the one that this replaced."""
    return {mark_label(pv.annotations[key]) for key in (names.DISK, names.REPLACED_DISK) if key in pv.annotations}
