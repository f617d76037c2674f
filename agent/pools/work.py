"""The slow steps on a whole group, each on a thread of its own. Each returns what the ledger is to say of the group."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from agent.cluster.other_pvs import OtherPvs
from agent.cluster.recovery_key import RecoveryKey
from agent.config.model import ClassSettings
from agent.destroy import groups, live_check
from agent.destroy.groups import Drives
from agent.destroy.keys import add_recovery_key, mend_local_key, remove_recovery_key
from agent.host import device_mapper, luks, lvm, mappings, stacks
from agent.host.sysfs import Sysfs, block_number
from agent.host.tools import TIMED_OUT, ToolFailed
from agent.ledger.locks import WipeLock
from agent.model.marks import as_mark
from agent.model.wipe import Refused, Tick, WipeError, part_of
from agent.pools.facts import KeyCheck, Result
from agent.pools.logical_volumes import cover_free_space
from agent.pools.new_groups import Cut
from agent.pools.record import MAPPER, MAPPING_PREFIX, Group, Slice, Stage
from common.contract.volume import ClaimRef
from common.kube.api import Api
from common.runtime.frozen import frozen


@frozen
class Workshop:
    state_dir: Path
    node_name: str
    api: Api
    other_pvs: OtherPvs
    recovery_key: RecoveryKey

    def build(self, group: Group, drives: Drives, cut: Cut, settings: ClassSettings, tick: Tick) -> Result:
        nodes = list(drives.values())
        self._ask_about_drives(drives)
        for member, node in drives.items():
            groups.label_drive(member, node, group.metadata_size, settings.wipes_unknown_data)
        lvm.flush(nodes)
        # The host's own LVM is to leave the group alone, and one that is too old for this option heeds the skip flag.
        options = ("--physicalextentsize=1m", "--setautoactivation=n", f"--addtag={lvm.tag(group, self.node_name)}")
        lvm.lvm("vgcreate", nodes, *options, group.name, *nodes)
        if group.layout.on_demand:
            cover_free_space(group, drives)
        else:
            group = self._make_equal_slices(group, drives, cut, settings, tick)
        lvm.flush(nodes)
        lvm.lvm("vgchange", nodes, f"--addtag={lvm.READY_TAG}", group.name)
        lvm.flush(nodes)
        return Result(replace(group, stage=Stage.READY))

    def _make_equal_slices(self, group: Group, drives: Drives, cut: Cut, settings: ClassSettings, tick: Tick) -> Group:
        nodes = drives.values()
        for number in range(cut.count):
            tick(None)
            shape = (*lvm.stripes(len(nodes)), f"--extents={cut.extents}", f"--name=slice{number}")
            lvm.lvm("lvcreate", nodes, *lvm.NEW_VOLUME, "--activate=n", *shape, group.name)
        group = replace(group, slices=lvm.report(nodes).volumes_of(group) or ())
        if len(group.slices) != cut.count:
            raise WipeError(f"LVM does not list the {cut.count} volumes that it was asked for")
        _activate_logical_volumes(group, drives)
        for volume in group.slices:
            groups.clear_new_slice(self.state_dir, group, volume, settings, part_of(tick, volume.number, cut.count))
        return group

    def recover(self, group: Group, drives: Drives) -> Result:
        """No tenant gets a volume before every drive has the ready tag. If they all do, the ledger may be behind."""
        reports = [lvm.report([node]) for member, node in drives.items() if lvm.contents_of(node, member.size).label]
        if not reports or not all(lvm.READY_TAG in found.tags for found in reports):
            self._ask_about_drives(drives)
            return self._remove(group, drives)
        if len(reports) < len(group.members):
            raise Refused("it may be a finished pool with data, and one of its drives is missing; attach that drive")
        if (found := reports[0].volumes_of(group)) is None:
            raise Refused(f"{group.name} has a volume that the agent did not make; remove that with lvremove")
        slices = () if group.layout.on_demand else found  # an on-demand pool's first survey takes in its volumes
        return Result(replace(group, slices=slices, stage=Stage.READY))

    def activate(self, group: Group, drives: Drives, numbers: Collection[int], keep_queues: bool) -> Result:
        """It asks the server nothing, so that no tenant waits for that. `check_keys` tells why one stays closed."""
        volumes = [volume for volume in group.logical_volumes if volume.number in numbers]
        found = mappings.read_mappings()
        stale = [each for each in volumes if each.logical_name in found and 0 in found[each.logical_name].lower]
        in_use = [volume for volume in stale if not _drop(volume, found)]
        if len(in_use) < len(stale) or any(volume.logical_name not in found for volume in volumes):
            _activate_logical_volumes(group, drives)
        for volume in volumes:
            if not volume.encrypted:
                _mend_nodes(volume)
                continue
            with suppress(Refused), WipeLock(self.state_dir, volume.identity).held():  # or a wipe is opening it itself
                if not _mend_nodes(volume) and luks.key_version(self.state_dir, volume):
                    self._try_to_unlock(volume, keep_queues)
        if in_use:
            path = group.path_of(in_use[0])
            raise WipeError(f"{path} is still open from before its drive was pulled; restart the pod that uses it")
        return Result(group)

    def check_keys(
        self, group: Group, numbers: Collection[int], wants_recovery: bool | None, keep_queues: bool
    ) -> Result:
        """Makes sure that each would open after a reboot, and gives it the recovery key if its class asks for that."""
        checks, read_key = {}, cache(self.recovery_key.read)
        for volume in (each for each in group.slices if each.number in numbers):
            with suppress(Refused), WipeLock(self.state_dir, volume.identity).held():
                is_open, problem, recovery_problem, read_error = _mend_nodes(volume), "", "", ""
                try:
                    if not (problem := mend_local_key(self.state_dir, volume, read_key)):
                        if not is_open:
                            luks.unlock(self.state_dir, volume, keep_queues)
                        if wants_recovery:
                            recovery_problem = add_recovery_key(self.state_dir, volume, read_key)
                        elif wants_recovery is False:
                            remove_recovery_key(self.state_dir, volume)
                except luks.UnreadableHeader as error:
                    read_error = str(error)
                except (ToolFailed, luks.DamagedHeader, OSError) as error:
                    recovery_problem = f"its keys could not be checked: {error}"
                checks[volume.identity] = KeyCheck(
                    version=luks.key_version(self.state_dir, volume),
                    wants_recovery=wants_recovery,
                    at=self.api.clock.monotonic(),
                    problem=problem,
                    recovery_problem=recovery_problem,
                    read_error=read_error,
                )
        return Result(group, checks)

    def give_up(
        self, group: Group, drives: Drives, wiped: Collection[str], claims: Collection[ClaimRef], unwiped: bool
    ) -> Result:
        self._check_unused(group, drives, wiped)
        self._ask_server(group, claims)
        return Result(replace(group, stage=Stage.REMOVING, unwiped=unwiped))

    def remove(self, group: Group, drives: Drives, claims: Collection[ClaimRef], rate: int, tick: Tick) -> Result:
        self._ask_server(group, claims)
        return self._remove(group, drives, rate, tick)

    # The model test replaces these two, and keeps the checks that stand before them.
    def _check_unused(self, group: Group, drives: Drives, wiped: Collection[str]) -> None:
        groups.check_unused(group, drives, wiped)

    def _remove(self, group: Group, drives: Drives, rate: int = 0, tick: Tick = lambda _: None) -> Result:
        groups.remove_group(self.state_dir, group, drives, rate, tick)
        return Result(None)

    def _ask_about_drives(self, drives: Drives) -> None:
        """A drive with blank ends may still be a bound raw volume, as of the node that it was moved from."""
        marks = tuple(mark for member in drives for mark in member.marks)
        live_check.before_destroying(self.other_pvs, marks, list(drives.values()))

    def _ask_server(self, group: Group, claims: Collection[ClaimRef]) -> None:
        paths = {path for each in group.slices for path in (group.path_of(each), f"{MAPPER}/{each.name}")}
        marks = tuple(as_mark(volume.identity) for volume in group.slices)
        live_check.before_destroying(self.other_pvs, marks, paths, claims)

    def _try_to_unlock(self, volume: Slice, keep_queues: bool) -> None:
        try:
            luks.unlock(self.state_dir, volume, keep_queues)
        except ToolFailed as error:
            if error.status == TIMED_OUT:
                raise


def _mend_nodes(volume: Slice) -> bool:
    """Returns whether it is open."""
    found = mappings.read_mappings()
    for name, uuid in {volume.logical_name: volume.logical_uuid, volume.name: volume.uuid}.items():
        if (mapping := found.get(name)) and mapping.uuid != uuid:
            raise WipeError(f"another device is named {name}; remove it with dmsetup remove on the node")
        mappings.mend_node(name, mapping)
    return volume.name in found


def _activate_logical_volumes(group: Group, drives: Drives) -> None:
    _refuse_if_held_by_others(drives)
    lvm.lvm(
        "vgchange", drives.values(), "--activate=y", "--ignoreactivationskip", "--activationmode=complete", group.name
    )


def _refuse_if_held_by_others(drives: Drives) -> None:
    """The host may have assembled an array on a drive, from a signature that a tenant wrote at its end."""
    sysfs = Sysfs()
    for node in drives.values():
        stack = stacks.holders(sysfs, drive) if (drive := sysfs.by_number(block_number(node))) else []
        if stack and not any(holder.mapper_name.startswith(MAPPING_PREFIX) for holder in stack):
            raise Refused(f"its drive {node} is in use by {stacks.describe(sysfs, stack)}")


def _drop(volume: Slice, found: Mapping[str, mappings.Mapping]) -> bool:
    """A drive that comes back is a new device to the kernel, so the mappings on the old one have to go."""
    stack = [found[name] for name in dict.fromkeys((volume.name, volume.logical_name)) if name in found]
    if device_mapper.open_count(stack[0].number):
        return False
    for mapping in stack:
        mappings.remove(mapping)
    return True
