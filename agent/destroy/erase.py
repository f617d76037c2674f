"""One try at erasing a retired drive, from its checks to reading all of it back.

An NVMe drive is first told to erase itself, which also reaches the cells that writes cannot.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from agent.cluster.other_pvs import OtherPvs
from agent.destroy import live_check
from agent.destroy.device import DeviceWiper
from agent.destroy.nvme_erase import erase_by_command, finish_earlier_sanitize
from agent.destroy.stacks import forget_partitions
from agent.drives.record import EraseRequest
from agent.host import stacks
from agent.host.contents import DIRECT, reads_all_zero
from agent.host.identify import open_volume
from agent.host.nvme import Nvme
from agent.host.sysfs import BlockDevice, Sysfs, required
from agent.model.volume import NotAVolume, Volume
from agent.model.wipe import Refused, Tick, WipeError, part_of
from common.contract.drive import DRIVES, Erasure, LocalDrive
from common.kube.api import Api


def erase_drive(
    api: Api, other_pvs: OtherPvs, request: EraseRequest, may_begin: Callable[[], bool], tick: Tick
) -> Erasure:
    """`tick` is first called once every check has passed."""
    sysfs = Sysfs()
    drive, parts = _find(sysfs, request)
    for part in parts:
        with _exclusively(sysfs, part, os.O_RDONLY):  # closing it after O_RDWR would make udev probe it at each try
            pass
    _ask_server(
        api, other_pvs, request, [sysfs.node(each) for part in parts for each in (part, *sysfs.partitions(part))]
    )
    with ExitStack() as closing:
        opened = [closing.enter_context(_exclusively(sysfs, part, os.O_RDWR)) for part in parts]
        if not may_begin():
            raise Refused("this agent does not lead")
        tick(0)
        methods = [
            _erase(descriptor, volume, request.whole, part_of(tick, index, len(opened)))
            for index, (descriptor, volume) in enumerate(opened)
        ]
    return Erasure(
        token=request.token,
        serial=drive.drive.serial,
        method=methods[0],
        bytes_verified=sum(volume.size for _, volume in opened),
        time=api.clock.timestamp(),
        partitions=() if request.whole else tuple(sysfs.node(part) for part in parts),
    )


def _find(sysfs: Sysfs, request: EraseRequest) -> tuple[BlockDevice, list[BlockDevice]]:
    """The drive, and the devices that are to be erased: itself, or the agent's own partitions."""
    status = os.stat(request.device)
    drive = sysfs.by_number(status.st_rdev) if stat.S_ISBLK(status.st_mode) else None
    if not drive or (drive.marks, drive.size) != (request.marks, request.size):
        raise Refused(f"{request.device} is now another drive")
    partitions = {int(required(part.folder, "start")): part for part in sysfs.partitions(drive)}
    if request.whole and (others := sorted(partitions.keys() - request.partitions)):
        node = sysfs.node(partitions[others[0]])
        raise Refused(f"it has the partition {node}, which the agent never served; delete that if nothing needs it")
    if request.whole:
        return drive, [drive]
    if not request.partitions <= partitions.keys():
        raise Refused("its partitions have changed")
    return drive, [partitions[start] for start in sorted(request.partitions)]


@contextmanager
def _exclusively(sysfs: Sysfs, device: BlockDevice, mode: int) -> Iterator[tuple[int, Volume]]:
    """The kernel refuses this while the device, or a partition of it, is mounted or has anything built on it."""
    node = sysfs.node(device)
    with ExitStack() as closing:
        try:
            descriptor, volume = closing.enter_context(open_volume(node, mode | os.O_EXCL | DIRECT))
        except NotAVolume as error:
            raise Refused(f"{node}: {error}") from None
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            if stack := stacks.holders(sysfs, device):
                raise Refused(f"the erase waits, since {node} is in use by {stacks.describe(sysfs, stack)}") from None
            raise Refused(f"the erase waits until {node} is unmounted; unmount it, and take it out of fstab") from None
        if (volume.marks, volume.size) != (device.marks, device.size):
            raise Refused(f"{node} is now another drive")
        if loops := sysfs.loops_on(device):
            raise Refused(f"the erase waits, since {node} is in use by {loops[0]}; see losetup on the node")
        yield descriptor, volume


def _ask_server(api: Api, other_pvs: OtherPvs, request: EraseRequest, nodes: list[str]) -> None:
    """The request comes last, to keep the time between it and the erase short."""
    live_check.before_destroying(other_pvs, request.marks_on_it, {*request.paths, *nodes}, request.claims)
    found = api.get(DRIVES, request.name)
    if not found or not ((spec := LocalDrive.decode(found).spec).retire and spec.erase == request.token):
        raise Refused("its LocalDrive does not ask for this erase")


def _erase(descriptor: int, volume: Volume, whole: bool, tick: Tick) -> str:
    """Returns the method. Writing counts as the first half of the work, and reading back as the second."""
    wiper, methods = DeviceWiper(descriptor, volume, part_of(tick, 0, 2)), []
    nvme = Nvme(descriptor) if whole and volume.drive.kind == "nvme" else None
    method = finish_earlier_sanitize(nvme, part_of(tick, 0, 2)) if nvme else ""
    # This comes first so that, if the erase is stopped, the kernel keeps no partition that the table no longer has.
    if not method:
        wiper.clear_ends()
    forget_partitions(descriptor, volume)
    if nvme and (method := method or erase_by_command(nvme, part_of(tick, 0, 2))):
        if reads_all_zero(descriptor, volume.size, part_of(tick, 1, 2)):
            return method
        methods.append(method)  # a drive that only changed its key reads as noise
    wiper.zero()
    if not reads_all_zero(descriptor, volume.size, part_of(tick, 1, 2)):
        raise WipeError("it does not read back the zeroes that were written; destroy the drive instead")
    return "+".join([*methods, "zeroes"])
