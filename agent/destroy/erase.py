"""One try at erasing a retired drive, from its checks to reading all of it back.

An NVMe drive is told to erase itself, which also reaches the cells that writes cannot. No other namespace is touched.
"""

import errno
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from agent.cluster.other_pvs import OtherPvs
from agent.destroy import live_check
from agent.destroy.device import DeviceWiper
from agent.destroy.stacks import forget_partitions
from agent.drives.record import EraseRequest
from agent.host import stacks
from agent.host.contents import DIRECT, reads_all_zero
from agent.host.identify import open_volume
from agent.host.nvme import Nvme, Rejected
from agent.host.sysfs import BlockDevice, Sysfs, required
from agent.model.volume import NotAVolume, Volume
from agent.model.wipe import Refused, Stopped, Tick, WipeError
from common.contract.drive import DRIVES, Erasure, LocalDrive
from common.kube.api import Api

_NAMESPACE, _CONTROLLER, _ACTIVE_NAMESPACES, _ALLOCATED_NAMESPACES = 0x00, 0x01, 0x02, 0x10  # what Identify can tell
_FORMAT, _SANITIZE, _SANITIZE_STATUS = 0x80, 0x84, 0x81
_SEVERAL_CONTROLLERS = 0x02  # a bit of CMIC
_CAN_FORMAT, _MANAGES_NAMESPACES = 0x02, 0x08  # bits of OACS
_FORMAT_REACHES_ALL = 0x03  # bits of FNA
_SANITIZE_ACTIONS = {0x02: 2, 0x01: 4}  # by the bit of SANICAP that offers it: block erase, and else crypto erase
_MAY_LEAVE_FAILURE, _ERASE_USER_DATA = 1 << 3, 1 << 9
_SANITIZING, _SANITIZED = 2, (1, 4)
FORMAT_PATIENCE = 4 * 3600.0  # if a command times out, the kernel resets the drive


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
            _erase(descriptor, volume, request.whole, _share(tick, index, len(opened)))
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
    wiper, methods = DeviceWiper(descriptor, volume, _share(tick, 0, 2)), []
    # This comes first so that, if the erase is stopped, the kernel keeps no partition that the table no longer has.
    wiper.clear_ends()
    forget_partitions(descriptor, volume)
    if whole and volume.drive.kind == "nvme" and (method := erase_by_command(Nvme(descriptor), _share(tick, 0, 2))):
        if reads_all_zero(descriptor, volume.size, _share(tick, 1, 2)):
            return method
        methods.append(method)  # a drive that only changed its key reads as noise
    wiper.zero()
    if not reads_all_zero(descriptor, volume.size, _share(tick, 1, 2)):
        raise WipeError("it does not read back the zeroes that were written; destroy the drive instead")
    return "+".join([*methods, "zeroes"])


def _share(tick: Tick, index: int, count: int) -> Tick:
    return lambda done: tick(None if done is None else (index + done) / count)


def erase_by_command(nvme: Nvme, tick: Tick, sleep: Callable[[float], None] = time.sleep) -> str:
    """The method that was used, or nothing if the drive offers none that keeps to this namespace."""
    with suppress(Rejected):
        controller, namespace = nvme.identify(_CONTROLLER), nvme.namespace()
        alone = _is_the_only_namespace(nvme, controller, namespace)
        action = next((action for bit, action in _SANITIZE_ACTIONS.items() if controller[328] & bit), None)
        with suppress(Rejected):
            if alone and action:
                _sanitize(nvme, action, tick, sleep)
                return "nvme-sanitize"
        if controller[256] & _CAN_FORMAT and (alone or not controller[524] & _FORMAT_REACHES_ALL):
            layout = _present_format(nvme.identify(_NAMESPACE, namespace))
            nvme.command(_FORMAT, namespace, layout | _ERASE_USER_DATA, timeout=FORMAT_PATIENCE)
            return "nvme-format"
    return ""


def _is_the_only_namespace(nvme: Nvme, controller: bytes, namespace: int) -> bool:
    """A namespace that is detached, or attached to another controller, shows only in the list of allocated ones."""
    if controller[256] & _MANAGES_NAMESPACES:
        listing = nvme.identify(_ALLOCATED_NAMESPACES)
    elif controller[76] & _SEVERAL_CONTROLLERS:
        return False
    else:
        listing = nvme.identify(_ACTIVE_NAMESPACES)
    return struct.unpack_from("<II", listing) == (namespace, 0)


def _present_format(namespace: bytes) -> int:
    """The Format command's fields for the sector size, metadata and protection that the namespace has now."""
    size, protection = namespace[26], namespace[29]
    return size & 0x1F | (protection & 0x0F) << 5 | (size >> 5 & 0x03) << 12


def _sanitize(nvme: Nvme, action: int, tick: Tick, sleep: Callable[[float], None]) -> None:
    """Nothing stops a sanitize, not even a power cut, so this waits for it in any case."""
    if _sanitize_status(nvme)[0] != _SANITIZING:
        nvme.command(_SANITIZE, 0, action | _MAY_LEAVE_FAILURE)
    while (found := _sanitize_status(nvme))[0] == _SANITIZING:
        with suppress(Stopped):
            tick(found[1])
        sleep(1)
    if found[0] not in _SANITIZED:
        raise WipeError("it failed to sanitize itself; if that lasts, destroy the drive instead")


def _sanitize_status(nvme: Nvme) -> tuple[int, float]:
    progress, status = struct.unpack_from("<HH", nvme.log(_SANITIZE_STATUS))
    return status & 0x07, progress / 65536
