"""The slow steps, each of which runs on a thread of its own. Each returns what the ledger is to say of its group."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent.destroy import groups
from agent.destroy.groups import Drives
from agent.host import device_mapper, luks, lvm, mappings
from agent.host.tools import ToolFailed
from agent.ledger.wipe_lock import WipeLock
from agent.model.group import Group, Slice, Stage
from agent.model.wipe import Refused, Tick, WipeError
from agent.prepare.layout import Cut

STRIPE_SIZE = "256k"


@dataclass(frozen=True, slots=True)
class Result:
    group: Group | None  # None once it is gone
    wrong_keys: Mapping[int, str] = field(default_factory=dict)  # what cryptsetup said, by the slice's number


def build(state_dir: Path, node_name: str, group: Group, drives: Drives, cut: Cut, tick: Tick) -> Result:
    nodes = list(drives.values())
    for member, node in drives.items():
        groups.label_drive(member, node)
    lvm.flush(nodes)
    # The host's own LVM is to leave the group alone, and one that is too old for this option heeds the skip flag.
    options = ("--physicalextentsize=1m", "--setautoactivation=n", f"--addtag={lvm.tag(group, node_name)}")
    lvm.lvm("vgcreate", nodes, *options, group.name, *nodes)
    stripes = (f"--stripes={len(nodes)}", f"--stripesize={STRIPE_SIZE}") if len(nodes) > 1 else ()
    for number in range(cut.count):
        tick(None)
        inactive = ("--activate=n", "--setactivationskip=y", "--zero=n", "--wipesignatures=n")
        lvm.lvm("lvcreate", nodes, *inactive, *stripes, f"--extents={cut.extents}", f"--name=slice{number}", group.name)
    group = replace(group, logical_uuids=lvm.report(nodes).slice_uuids or ())
    if len(group.slices) != cut.count:
        raise WipeError(f"LVM does not list the {cut.count} volumes that it was asked for")
    _activate_logical_volumes(group, drives)
    for volume in group.slices:
        groups.clear_new_slice(state_dir, group, volume, _share(tick, volume.number, cut.count))
    lvm.flush(nodes)
    lvm.lvm("vgchange", nodes, f"--addtag={lvm.READY_TAG}", group.name)
    lvm.flush(nodes)
    return Result(replace(group, stage=Stage.READY))


def recover(state_dir: Path, group: Group, drives: Drives) -> Result:
    """No tenant gets a volume before every drive has the ready tag. If they all do, the ledger may be behind."""
    reports = [lvm.report([node]) for member, node in drives.items() if lvm.contents_of(node, member.size).label]
    if not reports or not all(lvm.READY_TAG in found.tags for found in reports):
        return remove(state_dir, group, drives)
    if len(reports) < len(group.members):
        raise Refused("it may have been finished, and lacks a drive; attach that")
    if not (uuids := reports[0].slice_uuids):
        raise Refused(f"{group.name} has a volume that the agent did not make; remove that with lvremove")
    return Result(replace(group, stage=Stage.READY, logical_uuids=uuids))


def activate(state_dir: Path, group: Group, drives: Drives, numbers: Collection[int]) -> Result:
    volumes, found = [volume for volume in group.slices if volume.number in numbers], mappings.read_mappings()
    stale = [volume for volume in volumes if volume.logical_name in found and 0 in found[volume.logical_name].lower]
    in_use = [volume for volume in stale if not _drop(volume, found)]
    if len(in_use) < len(stale) or any(volume.logical_name not in found for volume in volumes):
        _activate_logical_volumes(group, drives)
    wrong_keys = {}
    for volume in volumes:
        # A wipe that has the lock is opening the volume itself.
        with suppress(Refused), WipeLock(state_dir, volume.identity).held() if volume.encrypted else nullcontext():
            found = mappings.read_mappings()
            for name, uuid in {volume.logical_name: volume.logical_uuid, volume.name: volume.uuid}.items():
                if (mapping := found.get(name)) and mapping.uuid != uuid:
                    raise WipeError(f"another device is named {name}; remove it with dmsetup remove on the node")
                mappings.mend_node(name, mapping)
            closed = volume.name not in found and luks.key_file(state_dir, volume).exists()
            if closed and (problem := _unlock(state_dir, volume)):
                wrong_keys[volume.number] = problem
    if in_use:
        path = group.host_path(in_use[0].number)
        raise WipeError(f"{path} is still open from before its drive was pulled; restart the pod that uses it")
    return Result(group, wrong_keys)


def give_up(group: Group, drives: Drives, wiped: Collection[str], unwiped: bool) -> Result:
    groups.check_unused(group, drives, wiped)
    return Result(replace(group, stage=Stage.REMOVING, unwiped=unwiped))


def remove(state_dir: Path, group: Group, drives: Drives) -> Result:
    groups.remove_group(state_dir, group, drives)
    return Result(None)


def _activate_logical_volumes(group: Group, drives: Drives) -> None:
    lvm.lvm(
        "vgchange", drives.values(), "--activate=y", "--ignoreactivationskip", "--activationmode=complete", group.name
    )


def _drop(volume: Slice, found: Mapping[str, mappings.Mapping]) -> bool:
    """A drive that comes back is a new device to the kernel, so the mappings on the old one have to go."""
    stack = [found[name] for name in dict.fromkeys((volume.name, volume.logical_name)) if name in found]
    if device_mapper.open_count(stack[0].number):
        return False
    for mapping in stack:
        mappings.remove(mapping)
    return True


def _unlock(state_dir: Path, volume: Slice) -> str:
    try:
        luks.unlock(state_dir, volume)
    except ToolFailed as error:
        if error.status not in luks.WRONG_KEY_OR_HEADER:
            raise
        return str(error)
    return ""


def _share(tick: Tick, index: int, count: int) -> Tick:
    return lambda done: tick(None if done is None else (index + done) / count)
