"""The device mapper's devices that bear the agent's names, and their nodes under /dev/mapper."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from agent.host import device_mapper
from agent.host.mounts import device_number
from agent.host.sysfs import SECTOR, attribute, block_number
from agent.pools.record import MAPPER, MAPPING_PREFIX
from common.runtime.frozen import frozen

_BLOCK = "/sys/block"
REMOVE_TRIES = 25


@frozen(kw_only=True)
class Mapping:
    """A name proves nothing, since a tenant can give it to a volume group of its own. Compare the UUID."""

    name: str
    uuid: str
    number: int
    size: int
    lower: frozenset[int]  # the devices right below it, with 0 for one that has gone

    @property
    def node(self) -> str:
        return f"{MAPPER}/{self.name}"


def read_mappings(known: Iterable[Mapping] = ()) -> dict[str, Mapping]:
    """By name. Those in `known` are not read again, unless LVM was still making them."""
    by_folder = {f"dm-{os.minor(each.number)}": each for each in known if each.size}
    folders = (name for name in os.listdir(_BLOCK) if name.startswith("dm-"))
    return {found.name: found for name in folders if (found := by_folder.get(name) or _read(name))}


def find(name: str) -> Mapping | None:
    number = device_mapper.number_of(name)
    return found if number and (found := _read(f"dm-{os.minor(number)}")) and found.name == name else None


def _read(kernel_name: str) -> Mapping | None:
    """Unlike `Sysfs`, this also describes one whose drive was pulled."""
    folder = f"{_BLOCK}/{kernel_name}"
    with suppress(OSError, ValueError):  # it is just going away
        if (name := attribute(folder, "dm/name")).startswith(MAPPING_PREFIX):
            lower = (attribute(f"{folder}/slaves/{each}", "dev") or "0:0" for each in os.listdir(f"{folder}/slaves"))
            return Mapping(
                name=name,
                uuid=attribute(folder, "dm/uuid"),
                number=device_number(attribute(folder, "dev")),
                size=int(attribute(folder, "size")) * SECTOR,
                lower=frozenset(map(device_number, lower)),
            )
    return None


def node_number(name: str) -> int:
    return block_number(f"{MAPPER}/{name}")


def mend_node(name: str, mapping: Mapping | None) -> None:
    """A node that outlives its mapping would lead to whichever volume gets that number next."""
    if mapping and node_number(name) == mapping.number:
        return
    with suppress(FileNotFoundError):
        os.unlink(f"{MAPPER}/{name}")
    if mapping:
        os.mknod(mapping.node, stat.S_IFBLK | 0o600, mapping.number)


def remove(mapping: Mapping) -> None:
    """The kernel refuses while it is open, as it is for a moment when udev or the agent looks at it."""
    mend_node(mapping.name, None)
    for tries_left in reversed(range(REMOVE_TRIES)):
        try:
            device_mapper.call(device_mapper.REMOVE, 0, name=mapping.name)
            return
        except OSError as error:
            if not tries_left:
                mend_node(mapping.name, mapping)
                raise OSError(error.errno, error.strerror, mapping.node) from None
        time.sleep(0.2)
