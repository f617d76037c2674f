"""The names of PVs."""

from common.contract import names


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
