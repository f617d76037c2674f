"""The arrays and mappings that the host has built on a device, often from metadata that a tenant wrote there."""

import os
import shlex
from collections.abc import Collection

from agent.host import device_mapper
from agent.host.sysfs import BlockDevice, Sysfs, attribute


def holders(sysfs: Sysfs, device: BlockDevice) -> list[BlockDevice]:
    """All that is built on the device or its partitions, each before what it is built on."""
    found: dict[str, BlockDevice] = {}
    for part in (device, *sysfs.partitions(device)):
        for holder in map(sysfs.by_name, sorted(os.listdir(f"{part.folder}/holders"))):
            found |= {each.name: each for each in (*holders(sysfs, holder), holder)}
    return list(found.values())


def lies_on(sysfs: Sysfs, device: BlockDevice, bases: Collection[int]) -> bool:
    """Whether every byte of the device is on one of those."""
    if device.number in bases:
        return True
    lower = [sysfs.whole(device)] if device.type == "part" else sysfs.slaves(device.folder)
    return bool(lower) and all(lies_on(sysfs, each, bases) for each in lower)


def may_be_a_tenants(holder: BlockDevice) -> bool:
    """Multipath, and a mapping that someone opened or made by hand, are the operator's."""
    return holder.type == "md" or attribute(holder.folder, "dm/uuid").startswith(("LVM-", "part"))


def is_open(holder: BlockDevice) -> bool:
    """By anything but its own holders. An array does not tell, but refuses to stop while it is open."""
    return holder.type != "md" and device_mapper.open_count(holder.number) > len(os.listdir(f"{holder.folder}/holders"))


def describe(sysfs: Sysfs, stack: list[BlockDevice]) -> str:
    """The holders, and the commands that take them down."""
    names = [holder.mapper_name or holder.name for holder in stack]
    if any(holder.type == "mpath" for holder in stack):
        return f"the multipath device {names[-1]}; point the link at that device, and not at one of its paths"
    commands = [
        f"mdadm --stop {sysfs.node(holder)}" if holder.type == "md" else f"dmsetup remove -- {shlex.quote(name)}"
        for holder, name in zip(stack, names, strict=True)
    ]
    return f"{', '.join(names)}; once nothing needs that, run this on the node: {' && '.join(commands)}"
