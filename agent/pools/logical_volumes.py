"""Makes, grows and removes the volumes of an on-demand pool. Each method is one step, and runs on a thread of its own.

LVM's metadata is flushed before a tenant can write to new extents, and a volume is zero before LVM frees its extents.
A power cut at any point therefore leaves no tenant's bytes in free space.
"""

import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from agent.cluster.other_pvs import OtherPvs
from agent.destroy import groups, keys, live_check
from agent.destroy.groups import Drives
from agent.host import luks, lvm, mappings
from agent.ledger.locks import WipeLock
from agent.model.marks import as_mark
from agent.model.volume import GIB
from agent.model.wipe import Refused, Tick, WipeError
from agent.pools.facts import Result
from agent.pools.record import MAPPER, Group, Layout, Slice
from agent.volumes.record import Record
from common.runtime.frozen import frozen

FIRST_PLACEHOLDER = GIB


def random_number() -> int:
    """It names a volume's logical volume, link and key. None repeats, so an old PV never leads to a new volume."""
    return 10**14 + secrets.randbelow(9 * 10**14)


@frozen
class LogicalVolumes:
    state_dir: Path
    node_name: str
    other_pvs: OtherPvs

    def survey(self, group: Group, drives: Drives) -> Result:
        report = _report(group, drives)
        return Result(group, volumes=report.own_volumes(group), has_strangers=report.volumes_of(group) is None)

    def cover(self, group: Group, drives: Drives) -> Result:
        cover_free_space(group, drives)
        return Result(group)

    def convert(self, group: Group, drives: Drives, layout: Layout) -> Result:
        """The space that the slices left over was never zeroed, so it is covered before the drives say onDemand."""
        converted = replace(group, layout=layout)
        cover_free_space(converted, drives)  # If the ledger is old, they may have volumes on demand already.
        old_tags = (tag for tag in _report(group, drives).tags if lvm.is_group_tag(tag))
        new_tag = lvm.tag(converted, self.node_name)
        changes = (f"--deltag={tag}" for tag in old_tags if tag != new_tag)
        lvm.lvm("vgchange", drives.values(), *changes, f"--addtag={new_tag}", group.name)
        lvm.flush(drives.values())
        return Result(converted)

    def make(self, group: Group, drives: Drives, volumes: Sequence[Slice], keep_queues: bool) -> Result:
        shapes = {
            each.number: (str(group.rows_for(each.size) * len(drives)), lvm.order_tag(each.order))
            for each in volumes
            if each.order
        }
        with lvm.private_nodes(drives.values()) as (folder, nodes):
            wishes = (_creation(group, nodes, number, *shape, "--activate=y") for number, shape in shapes.items())
            complaints = lvm.lvm_for_each("lvcreate", nodes, wishes, folder)
        lvm.flush(drives.values())
        return Result(group, volumes=tuple(self._finish(volume, keep_queues, complaints) for volume in volumes))

    def _finish(self, volume: Slice, keep_queues: bool, complaints: str) -> Slice:
        if not ((mapping := mappings.find(volume.logical_name)) and mapping.size):
            why = complaints or "see the kernel's log on the node"
            raise WipeError(f"LVM did not make and activate {volume.logical_name}: {why}")
        mappings.mend_node(volume.logical_name, mapping)
        made = replace(volume, logical_uuid=mapping.uuid)
        if made.encrypted:
            keys.replace_key(self.state_dir, made, keep_queues)
        return made

    def grow(self, group: Group, drives: Drives, volume: Slice) -> Result:
        """It can start again from wherever a crash left it."""
        name, nodes = f"{group.name}/slice{volume.number}", drives.values()
        with WipeLock(self.state_dir, volume.identity).held():
            listed = (each for each in _report(group, drives).own_volumes(group) if each.number == volume.number)
            if next(listed, volume).size < volume.size:
                extents = f"--extents={group.rows_for(volume.size) * len(drives)}"
                lvm.lvm("lvextend", nodes, "--driverloaded=n", extents, name, *_usable_extents(group, nodes))
            lvm.flush(nodes)
            lvm.lvm("lvchange", nodes, "--refresh", name)
            if volume.encrypted and not keys.is_closed(volume):
                luks.resize(self.state_dir, volume)
            if (top := mappings.find(volume.name)) and top.size < volume.size:
                raise WipeError(f"{MAPPER}/{volume.name} has kept its size; see the kernel's log on the node")
        return Result(group)

    def clear(self, group: Group, volume: Slice, record: Record | None, rate: int, tick: Tick) -> Result:
        """Readies a spent volume for its removal. One that was just wiped holds nothing, and costs no search."""
        with WipeLock(self.state_dir, volume.identity).held():
            is_wiped = bool(volume.order and record and groups.is_as_its_wipe_left_it(volume, record))
            if not (is_wiped or volume.is_placeholder):
                paths = (group.path_of(volume), f"{MAPPER}/{volume.name}")
                live_check.before_destroying(self.other_pvs, (as_mark(volume.identity),), paths)
            if volume.encrypted:
                keys.destroy_key(self.state_dir, volume)
            elif not is_wiped:
                groups.zero_spent_volume(self.state_dir, group, volume, rate, tick)
        return Result(group, volumes=(volume,))

    def remove(self, group: Group, drives: Drives, volumes: Sequence[Slice]) -> Result:
        for volume in volumes:
            if (mapping := mappings.find(volume.logical_name)) and mapping.uuid == volume.logical_uuid:
                mappings.remove(mapping)
        names = (f"{group.name}/slice{volume.number}" for volume in volumes)
        lvm.lvm("lvremove", drives.values(), "--yes", *names)
        lvm.flush(drives.values())
        for volume in volumes:
            lvm.remove_link(volume)
            WipeLock(self.state_dir, volume.identity).remove()
        return Result(group, volumes=tuple(volumes))


def cover_free_space(group: Group, drives: Drives) -> None:
    """Fills an unencrypted pool's free space with placeholders, each of which is zeroed and then removed."""
    if group.layout.encrypt:
        return
    if (found := _report(group, drives).volumes_of(group)) is None:
        raise Refused("it has a logical volume that the agent did not make; remove that with lvremove")
    rows = list(_placeholder_rows(group, group.rows - sum(group.rows_for(volume.size) for volume in found)))
    with lvm.private_nodes(drives.values()) as (folder, nodes):
        for extents in [*(str(each * len(drives)) for each in rows[:-1]), *["100%FREE"][: len(rows)]]:
            wish = _creation(group, nodes, random_number(), extents, lvm.PLACEHOLDER_TAG, "--activate=n")
            lvm.lvm("lvcreate", nodes, *wish, folder=folder)
    lvm.flush(drives.values())


def _placeholder_rows(group: Group, free: int) -> Iterator[int]:
    """The first is small, so that claims are served soon, and the others are few, since each costs two LVM commands."""
    rows, most = group.rows_for(FIRST_PLACEHOLDER), max(free // 4, group.rows_for(FIRST_PLACEHOLDER))
    while free > 0:
        yield min(rows, free)
        free, rows = free - rows, min(4 * rows, most)


def _creation(group: Group, nodes: Collection[str], number: int, extents: str, tag: str, activation: str) -> list[str]:
    """The arguments of lvcreate."""
    shape = (*lvm.stripes(len(nodes)), f"--extents={extents}", f"--name=slice{number}", f"--addtag={tag}")
    return [*lvm.NEW_VOLUME, "--ignoreactivationskip", activation, *shape, group.name, *_usable_extents(group, nodes)]


def _usable_extents(group: Group, nodes: Collection[str]) -> Collection[str]:
    """The same range on each drive, which keeps a stripe even and leaves out the guard at each drive's end."""
    return [f"{node}:0-{group.rows - 1}" for node in nodes]


def _report(group: Group, drives: Drives) -> lvm.Report:
    if (report := lvm.report(drives.values())).name != group.name:
        raise WipeError("LVM does not find it on its drives; see the kernel's log on the node")
    return report
