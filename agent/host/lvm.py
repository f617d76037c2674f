"""LVM's commands, each confined to the drives that it is given, and what LVM keeps on a drive."""

import json
import os
import re
import shlex
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
from agent.pools.record import GROUP_PREFIX, LUKS_HEADER, Group, Layout, Member, Order, Slice, Stage
from common.contract import names
from common.runtime.frozen import frozen

READY_TAG, PLACEHOLDER_TAG = "localpv.ready", "localpv.placeholder"
STRIPE_SIZE = "256k"
# The host's own LVM is to leave a volume alone. It needs no zeroing here, since the agent does that itself.
NEW_VOLUME = ("--setactivationskip=y", "--zero=n", "--wipesignatures=n")
_MOST_WORDS = 63  # in a line of LVM's shell, which a stripe of two dozen drives exceeds
_VOLUME_NAME = re.compile(r"slice(0|[1-9]\d{0,14})")
_ORDER_TAG = re.compile(r"localpv:claim=([-0-9a-f]{36}):(Filesystem|Block):(ReadWriteOnce|ReadWriteOncePod)")
_TAG = re.compile(
    r"localpv:(?P<owner>[0-9a-f]{32}):(?P<stem>[a-z0-9][-a-z0-9.]{0,80})"
    r":stripe=(?P<stripe>[01]):slices=(?P<slices>\d{1,3}):sliceSize=(?P<slice_size>\d{1,19})"
    r":encrypt=(?P<encrypt>[01]):bytes=(?P<bytes>\d{1,19})(?P<on_demand>:onDemand)?"
)
_DEVICE_SETTINGS = (
    'obtain_device_list_from_udev=0 external_device_info_source="none" hints="none" '
    # A pool of version 0.2.0 reaches to the end of its drives, where a tenant's md array can have its signature.
    "md_component_detection=0 "
    # The data then starts at the same place on every drive, so that a layout can be worked out beforehand.
    "data_alignment_detection=0 data_alignment_offset_detection=0 md_chunk_alignment=0 allow_mixed_block_sizes=1"
)
_OTHER_SETTINGS = (
    "activation { udev_sync=0 udev_rules=0 monitoring=0 } backup { backup=0 archive=0 } "
    "global { notify_dbus=0 use_lvmpolld=0 }"
)


def lvm(command: str, drives: Collection[str], *arguments: str, folder: str = "/dev") -> str:
    return tools.run("lvm", *_words(command, drives, arguments, folder))


def lvm_for_each(command: str, drives: Collection[str], argument_lists: Iterable[Sequence[str]], folder: str) -> str:
    """Runs the command with each list in one LVM shell, since starting LVM is a third of what a command costs.

    The shell hides whether a command failed, so the caller has to check each effect. It returns LVM's last complaints.
    """
    commands = [_words(command, drives, arguments, folder) for arguments in argument_lists]
    if len(commands) == 1 or any(len(words) > _MOST_WORDS for words in commands):
        for words in commands:
            tools.run("lvm", *words)
        return ""
    with tempfile.TemporaryFile(dir=folder) as script:  # Through a pipe, a kill could cut a command short.
        script.write("".join(f"{shlex.join(words)}\n" for words in commands).encode())
        script.seek(0)
        return tools.run_with_input(["lvm"], script)[2]


def _words(command: str, drives: Collection[str], arguments: Sequence[str], folder: str) -> list[str]:
    """No lock is taken, since the host's LVM would not see it, and the agent runs one task at a time for a group."""
    settings = f'devices {{ scan="{folder}" {_DEVICE_SETTINGS} }} {_OTHER_SETTINGS}'
    return [command, "--config", settings, "--nolocking", *(f"--devices={drive}" for drive in drives), *arguments]


@contextmanager
def private_nodes(drives: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """A folder with a second node for each drive, and those nodes. They are for commands that leave the labels alone.

    LVM then goes through that folder and not all of /dev, and udev does not probe the drives again after each command.
    """
    with tempfile.TemporaryDirectory(prefix=".localpv-", dir="/dev") as folder:
        numbers = {f"{folder}/{os.path.basename(drive)}": os.stat(drive).st_rdev for drive in drives}
        for node, number in numbers.items():
            os.mknod(node, stat.S_IFBLK | 0o600, number)
        yield folder, list(numbers)


def stripes(count: int) -> tuple[str, ...]:
    return (f"--stripes={count}", f"--stripesize={STRIPE_SIZE}") if count > 1 else ()


@frozen(kw_only=True)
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


def remove_link(volume: Slice) -> None:
    with suppress(OSError):
        Path("/dev", volume.group, f"slice{volume.number}").unlink()


def tag(group: Group, node_name: str) -> str:
    """With LVM's own metadata, this is all that it takes to make the group's record again."""
    layout = group.layout
    asked = f"stripe={layout.stripe:d}:slices={layout.slices}:sliceSize={layout.slice_size}:encrypt={layout.encrypt:d}"
    kind = ":onDemand" if layout.on_demand else ""
    return f"localpv:{_owner(node_name, group.host_dir)}:{group.stem}:{asked}:bytes={group.slice_size}{kind}"


def is_group_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def order_tag(order: Order) -> str:
    return f"localpv:claim={order.claim_uid}:{order.mode}:{order.access_mode}"


class LogicalVolume(NamedTuple):
    uuid: str  # the device mapper's
    size: int = 0
    tags: Sequence[str] = ()


@frozen(kw_only=True)
class Report:
    """A volume group as some of its drives describe it. Its name is empty if they are in none."""

    name: str
    tags: Sequence[str]
    members: tuple[Member, ...]
    volumes: Mapping[str, LogicalVolume]  # by name
    metadata_size: int = MIB

    def own_volumes(self, group: Group) -> tuple[Slice, ...]:
        """Those that the agent made, with its placeholders, in the order of their numbers."""
        found = (_as_slice(group, name, volume) for name, volume in self.volumes.items())
        return tuple(sorted(filter(None, found), key=lambda volume: volume.number))

    def volumes_of(self, group: Group) -> tuple[Slice, ...] | None:
        """As `own_volumes`, but None if there is one that the agent did not make, or if an equal slice is missing."""
        volumes = self.own_volumes(group)
        numbers = [volume.number for volume in volumes if not volume.is_placeholder]
        is_whole = group.layout.on_demand or numbers == list(range(len(numbers)))
        return volumes if len(volumes) == len(self.volumes) and is_whole else None

    def as_group(self, node_name: str, host_dir: str) -> Group | None:
        """If this node's agent built it for that folder. An on-demand pool's first survey takes in its placeholders."""
        found = next(filter(None, map(_TAG.fullmatch, self.tags)), None)
        if not (found and found["owner"] == _owner(node_name, host_dir)):
            return None
        if not re.fullmatch(f"{GROUP_PREFIX}[0-9a-f]{{16}}", self.name):
            return None
        group = Group(
            name=self.name,
            stage=Stage.READY if READY_TAG in self.tags else Stage.BUILDING,
            host_dir=host_dir,
            stem=found["stem"],
            layout=Layout(
                stripe=found["stripe"] == "1",
                slices=int(found["slices"]),
                slice_size=int(found["slice_size"]),
                encrypt=found["encrypt"] == "1",
                on_demand=bool(found["on_demand"]),
            ),
            members=self.members,
            slice_size=int(found["bytes"]),
            metadata_size=self.metadata_size,
        )
        if (volumes := self.volumes_of(group)) is None:
            return None
        return replace(group, slices=tuple(volume for volume in volumes if not volume.is_placeholder))


def _as_slice(group: Group, name: str, volume: LogicalVolume) -> Slice | None:
    if not (numbered := _VOLUME_NAME.fullmatch(name)):
        return None
    number, encrypted = int(numbered[1]), group.layout.encrypt
    alike = partial(Slice, group=group.name, number=number, link=f"{group.stem}-{number}", logical_uuid=volume.uuid)
    if PLACEHOLDER_TAG in volume.tags:
        return alike(size=volume.size, encrypted=False, is_placeholder=True)
    if tagged := next(filter(None, map(_ORDER_TAG.fullmatch, volume.tags)), None):
        order = Order(claim_uid=tagged[1], mode=tagged[2], access_mode=tagged[3])
        return alike(size=volume.size - LUKS_HEADER * encrypted, encrypted=encrypted, order=order)
    return alike(size=group.slice_size, encrypted=encrypted) if group.slice_size else None


def report(drives: Collection[str]) -> Report:
    """It writes nothing to the drives."""
    fields = "--options=pv_uuid,pv_size,pe_start,vg_name,vg_uuid,vg_tags,lv_name,lv_uuid,lv_size,lv_tags"
    answer = lvm("pvs", drives, "--readonly", "--reportformat=json", "--units=b", "--nosuffix", fields)
    rows = json.loads(answer)["report"][0]["pv"]
    first = max(rows, key=lambda row: row["vg_name"], default={"vg_name": "", "vg_tags": "", "pe_start": str(MIB)})
    members = {row["pv_uuid"].replace("-", ""): int(row["pv_size"]) + int(first["pe_start"]) for row in rows}
    return Report(
        name=first["vg_name"],
        tags=first["vg_tags"].split(","),
        members=tuple(Member(label=label, size=size) for label, size in sorted(members.items())),
        metadata_size=int(first["pe_start"]),
        volumes={
            row["lv_name"]: LogicalVolume(
                "LVM-" + f"{row['vg_uuid']}{row['lv_uuid']}".replace("-", ""),
                int(row["lv_size"]),
                row["lv_tags"].split(","),
            )
            for row in rows
            if row["lv_name"]
        },
    )


def _owner(node_name: str, host_dir: str) -> str:
    """Names the installation and the class's folder in a way that outlasts the system disk."""
    return names.digest(node_name, host_dir)
