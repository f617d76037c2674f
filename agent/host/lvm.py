"""LVM's commands, each confined to the drives that it is given, and what LVM keeps on a drive."""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.host import tools
from agent.host.contents import (
    DIRECT,
    PAGE,
    device_is_blank,
    ends,
    has_any_signature,
    has_lvm_metadata,
    is_zero_at,
    read_at,
)
from agent.host.identify import opened
from agent.model.volume import MIB
from agent.pools.record import GROUP_PREFIX, Group, Layout, Member, Stage
from common.contract import names

READY_TAG = "localpv.ready"
_TAG = re.compile(
    r"localpv:(?P<owner>[0-9a-f]{32}):(?P<stem>[a-z0-9][-a-z0-9.]{0,80})"
    r":stripe=(?P<stripe>[01]):slices=(?P<slices>\d{1,3}):sliceSize=(?P<slice_size>\d{1,19})"
    r":encrypt=(?P<encrypt>[01]):bytes=(?P<bytes>\d{1,19})"
)
_SETTINGS = (
    'devices { obtain_device_list_from_udev=0 external_device_info_source="none" hints="none"',
    # A pool of version 0.2.0 reaches to the end of its drives, where a tenant's md array can have its signature.
    "md_component_detection=0",
    # The data then starts at 1 MiB on every drive, so that a layout can be worked out beforehand.
    "data_alignment_detection=0 data_alignment_offset_detection=0 md_chunk_alignment=0 allow_mixed_block_sizes=1 }",
    "activation { udev_sync=0 udev_rules=0 monitoring=0 } backup { backup=0 archive=0 }",
    "global { notify_dbus=0 use_lvmpolld=0 }",
)


def lvm(command: str, drives: Collection[str], *arguments: str) -> str:
    """No lock is taken, since the host's LVM would not see it, and the agent runs one task at a time for a group."""
    devices = (f"--devices={drive}" for drive in drives)
    return tools.run("lvm", command, "--config", " ".join(_SETTINGS), "--nolocking", *devices, *arguments)


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    label: str = ""  # the UUID of the LVM physical volume that the drive is
    blank: bool = False
    torn: bool = False  # it is blank, but for the one sector that pvcreate writes before the label
    noise: bool = False  # it is not blank, and was found to have no signature
    has_our_names: bool = False


def contents(descriptor: int, size: int) -> Contents:
    head = read_at(descriptor, 0, min(size, MIB))
    if head[512:520] == b"LABELONE":
        return Contents(label=head[544:576].decode("ascii", "replace"), has_our_names=GROUP_PREFIX.encode() in head)
    if has_lvm_metadata(head):
        rest = head[:PAGE] + head[PAGE + 512 :]
        return Contents(torn=rest == bytes(len(rest)) and is_zero_at(descriptor, *ends(size)[1]))
    return Contents(blank=device_is_blank(descriptor, size))


def contents_of(node: str, size: int, look_for_noise: bool = False) -> Contents:
    with opened(node, os.O_RDONLY | os.O_NONBLOCK | DIRECT) as descriptor:
        if (found := contents(descriptor, size)) == Contents() and look_for_noise:
            # A member whose start was overwritten still has the zeroes that the agent left at its end.
            return Contents(noise=not (is_zero_at(descriptor, *ends(size)[1]) or has_any_signature(descriptor, size)))
        return found


def flush(drives: Collection[str]) -> None:
    """LVM leaves its metadata in the drives' own caches, which a power cut empties."""
    for drive in drives:
        with opened(drive, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


def remove_links(group: str) -> None:
    """Those that LVM made under /dev when it activated the group."""
    with suppress(OSError):
        for link in filter(Path.is_symlink, list(Path("/dev", group).iterdir())):
            link.unlink()
        Path("/dev", group).rmdir()


def tag(group: Group, node_name: str) -> str:
    """With LVM's own metadata, this is all that it takes to make the group's record again."""
    layout = group.layout
    asked = f"stripe={layout.stripe:d}:slices={layout.slices}:sliceSize={layout.slice_size}:encrypt={layout.encrypt:d}"
    return f"localpv:{_owner(node_name, group.host_dir)}:{group.stem}:{asked}:bytes={group.slice_size}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """A volume group as some of its drives describe it. Its name is empty if they are in none."""

    name: str
    tags: Sequence[str]
    members: tuple[Member, ...]
    logical_uuids: dict[str, str]  # by the name of each logical volume

    @property
    def slice_uuids(self) -> tuple[str, ...] | None:
        """None if it has any logical volume that the agent did not make."""
        expected = [f"slice{number}" for number in range(len(self.logical_uuids))]
        return (
            tuple(map(self.logical_uuids.__getitem__, expected)) if set(expected) == set(self.logical_uuids) else None
        )

    def as_group(self, node_name: str, host_dir: str) -> Group | None:
        """If this node's agent built it for that folder."""
        found = next(filter(None, map(_TAG.fullmatch, self.tags)), None)
        if not (found and found["owner"] == _owner(node_name, host_dir) and self.slice_uuids is not None):
            return None
        if not re.fullmatch(f"{GROUP_PREFIX}[0-9a-f]{{16}}", self.name):
            return None
        return Group(
            name=self.name,
            stage=Stage.READY if READY_TAG in self.tags else Stage.BUILDING,
            host_dir=host_dir,
            stem=found["stem"],
            layout=Layout(
                stripe=found["stripe"] == "1",
                slices=int(found["slices"]),
                slice_size=int(found["slice_size"]),
                encrypt=found["encrypt"] == "1",
            ),
            members=self.members,
            slice_size=int(found["bytes"]),
        ).with_equal_slices(self.slice_uuids)


def report(drives: Collection[str]) -> Report:
    """It writes nothing to the drives."""
    fields = "--options=pv_uuid,pv_size,vg_name,vg_uuid,vg_tags,lv_name,lv_uuid"
    answer = lvm("pvs", drives, "--readonly", "--reportformat=json", "--units=b", "--nosuffix", fields)
    rows = json.loads(answer)["report"][0]["pv"]
    first = max(rows, key=lambda row: row["vg_name"], default={"vg_name": "", "vg_tags": ""})
    members = {row["pv_uuid"].replace("-", ""): int(row["pv_size"]) + MIB for row in rows}
    return Report(
        name=first["vg_name"],
        tags=first["vg_tags"].split(","),
        members=tuple(Member(label=label, size=size) for label, size in sorted(members.items())),
        logical_uuids={
            row["lv_name"]: "LVM-" + f"{row['vg_uuid']}{row['lv_uuid']}".replace("-", "")
            for row in rows
            if row["lv_name"]
        },
    )


def _owner(node_name: str, host_dir: str) -> str:
    """Names the installation and the class's folder in a way that outlasts the system disk."""
    return names.digest(node_name, host_dir)
