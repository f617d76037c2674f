"""What building a group, freeing its space and taking it down destroy. Whether any is due is decided in agent/pools."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from agent.config.model import ClassSettings
from agent.destroy import keys
from agent.destroy.device import DeviceWiper
from agent.destroy.keys import zero_places
from agent.destroy.sweep import Sweeper, SweepSettings
from agent.host import device_mapper, lvm, mappings
from agent.host.contents import DIRECT, PAGE, device_is_blank, has_any_signature, signature_places
from agent.host.identify import open_volume
from agent.host.samples import write_count
from agent.host.sysfs import Sysfs
from agent.ledger.locks import CheckpointFile
from agent.model.marks import agree
from agent.model.volume import MIB, NotAVolume, Volume
from agent.model.wipe import Refused, Tick, part_of
from agent.pools.record import Group, Member, Slice, Stage
from agent.volumes.record import Record

Drives = Mapping[Member, str]  # the nodes of those members that are attached
_ZEROING_STEP = 64 * MIB  # each is flushed


def label_drive(member: Member, node: str, metadata_size: int, takes_noise: bool) -> None:
    """The first write to a drive, which has to be as it was when it was selected: blank, or with no signature."""
    with _exclusively(node, os.O_RDONLY) as (descriptor, drive):
        blank = device_is_blank(descriptor, drive.size)
        is_noise = takes_noise and not blank and not has_any_signature(descriptor, drive.size)
        if not (agree(member.marks, drive.marks) and (blank or is_noise)):
            raise Refused(f"{node} is no longer the blank drive that was selected")
    if is_noise:
        with _exclusively(node, os.O_RDWR) as (descriptor, same):
            if same != drive:
                raise Refused(f"{node} is no longer the drive that was selected")
            zero_places(descriptor, signature_places(drive.size))
    # The metadata begins after the label's page, and LVM rounds its end up to a MiB.
    room = [f"--metadatasize={metadata_size // MIB - 1}m"] if metadata_size > MIB else []
    lvm.lvm("pvcreate", [node], "--norestorefile", f"--uuid={member.label}", *room, node)


def clear_new_slice(state_dir: Path, group: Group, volume: Slice, settings: ClassSettings, tick: Tick) -> None:
    """A drive with blank ends can have anything between them, which no tenant may read."""
    assert group.stage is Stage.BUILDING
    if volume.encrypted:
        keys.replace_key(state_dir, volume, settings.keeps_crypt_queues)
        return
    with keys.mapping_of(volume.name, volume.uuid, os.O_RDWR | os.O_EXCL) as (descriptor, found):
        DeviceWiper(descriptor, found, tick, SweepSettings(rate=settings.wipe_rate)).wipe(None)


def is_as_its_wipe_left_it(volume: Slice, record: Record) -> bool:
    """Whether the volume needs no second wipe: nothing has it open, and the kernel has counted no write since."""
    mapping = mappings.find(volume.name)
    if not (mapping and mapping.uuid == volume.uuid and record.sample and record.is_wiped_for_good):
        return False
    counted = write_count(mapping.number)
    return not device_mapper.open_count(mapping.number) and counted == (
        record.sample.counter,
        record.sample.sectors_written,
    )


def zero_spent_volume(state_dir: Path, group: Group, volume: Slice, rate: int, tick: Tick) -> None:
    """Its extents are about to be free, and the next volume on them is not zeroed again."""
    assert volume in group.spent
    with keys.mapping_of(volume.name, volume.uuid, os.O_RDWR | os.O_EXCL) as (descriptor, found):
        sysfs = Sysfs()
        if (device := sysfs.by_number(found.device)) and sysfs.loops_on(device):
            raise Refused(f"{volume.name} is in use by a loop device; see losetup on the node")
        checkpoints = CheckpointFile(state_dir, volume.identity)
        settings = SweepSettings(rate=rate, checkpoints=checkpoints, state_dir=state_dir, wipe="spent")
        DeviceWiper(descriptor, found, tick, settings).wipe(None)


def check_unused(group: Group, drives: Drives, wiped: Collection[str]) -> None:
    """Before a group is given up, once the records say that every slice is free.

    It reads each slice's ends once more, in case one has no record or was written to since. Those in `wiped` are not
    read, because a cleaner may have left something on them, such as a filesystem.
    """
    _check_only_ours(group, drives)
    found, sysfs = mappings.read_mappings(), Sysfs()
    for volume in group.slices:
        if not (mapping := found.get(volume.name)) or mapping.uuid != volume.uuid:
            continue
        path = group.path_of(volume)
        if len(drives) == len(group.members):
            with keys.mapping_of(volume.name, volume.uuid, os.O_RDONLY | os.O_EXCL) as (descriptor, opened):
                if volume.identity not in wiped and not device_is_blank(descriptor, opened.size):
                    raise Refused(f"{path} has data of no known claim; if nobody needs it, run blkdiscard -z on it")
                if (device := sysfs.by_number(opened.device)) and sysfs.loops_on(device):
                    raise Refused(f"{path} is in use by a loop device; see losetup on the node")
        elif device_mapper.open_count(mapping.number):
            raise Refused(f"{path} is still open; see lsblk on the node")


def remove_group(state_dir: Path, group: Group, drives: Drives, rate: int, tick: Tick) -> None:
    """Leaves its drives blank. It can start again from wherever a crash left it. An unwiped group is zeroed whole."""
    assert group.stage is not Stage.READY
    _check_only_ours(group, drives)
    found = mappings.read_mappings()
    own = [mapping for name, mapping in found.items() if name.startswith(group.mapping_prefix)]
    for mapping in sorted(own, key=lambda mapping: mapping.name, reverse=True):  # each LUKS mapping before its volume
        mappings.remove(mapping)
    lvm.remove_links(group.name)
    if drives or group.stage is not Stage.BUILDING:  # Only its drives can tell that it was never finished.
        keys.destroy_key_files(state_dir, group.name)
    for number, (member, node) in enumerate(drives.items()):
        _unlabel(member, node, group.unwiped, rate, part_of(tick, number, len(drives)))


def _check_only_ours(group: Group, drives: Drives) -> None:
    labelled = [node for member, node in drives.items() if lvm.contents_of(node, member.size).label == member.label]
    if not labelled:
        return
    found = lvm.report(labelled)
    if found.name not in ("", group.name) or (volumes := found.volumes_of(group)) is None:
        raise Refused(f"{found.name} has a volume that the agent did not make; remove that with lvremove")
    recorded = {volume.number for volume in (*group.logical_volumes, *group.unmade)}
    for volume in volumes:
        if volume.order and volume.number not in recorded:
            raise Refused(
                f"{found.name} has the volume slice{volume.number}, which the ledger lacks; attach all drives"
            )


def _unlabel(member: Member, node: str, whole: bool, rate: int, tick: Tick) -> None:
    """The label goes last, since it is the proof that the rest is the agent's to destroy."""
    with _exclusively(node, os.O_RDWR) as (descriptor, drive):
        found = lvm.contents(descriptor, drive.size)
        if found.label != member.label and not (found.torn and agree(member.marks, drive.marks)):
            raise Refused(f"{node} no longer has the agent's label")
        if whole:
            _zero_past_the_first_mib(descriptor, drive, rate, tick)
        _, *past_the_first_mib = signature_places(drive.size)
        zero_places(descriptor, [*past_the_first_mib, (PAGE, MIB - PAGE)])
        zero_places(descriptor, [(0, PAGE)])


def _zero_past_the_first_mib(descriptor: int, drive: Volume, rate: int, tick: Tick) -> None:
    """A sweep leaves the last page, which is among the places of signatures."""

    def zero(offset: int, length: int) -> None:
        end = offset + length
        zero_places(descriptor, ((at, min(MIB, end - at)) for at in range(max(offset, MIB), end, MIB)))

    if not (device := Sysfs().by_number(drive.device)):
        raise Refused("the drive has just gone")
    sweeper = Sweeper(descriptor, device, tick, SweepSettings(rate=rate))
    sweeper.sweep("zero", sweeper.step(_ZEROING_STEP), zero)


@contextmanager
def _exclusively(node: str, mode: int) -> Iterator[tuple[int, Volume]]:
    try:
        with open_volume(node, mode | os.O_EXCL | DIRECT) as opened:
            yield opened
    except NotAVolume as error:
        raise Refused(f"{node}: {error}") from None
