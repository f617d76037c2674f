"""Frees a device of what the kernel still has from its tenant: arrays, logical volumes and partitions."""

import errno
import fcntl
import os
import time
from collections.abc import Iterable
from contextlib import suppress

from agent.destroy import checks, live_check
from agent.host import device_mapper, stacks
from agent.host.identify import opened
from agent.host.sysfs import Sysfs
from agent.model.volume import BLOCK, Volume
from agent.model.wipe import Refused, WipeError, WipeRequest
from common.kube.api import Api

_STOP_ARRAY, _REREAD_PARTITIONS = 0x932, 0x125F
REREAD_TRIES = 50


def deactivate_holders(api: Api, request: WipeRequest, due: Iterable[WipeRequest]) -> None:
    """Only if none is open, and all lie wholly on devices that are due for a wipe. Otherwise the checks name them."""
    sysfs = Sysfs()
    with checks.the_recorded_volume(request, exclusive=False) as (_, volume):
        device = sysfs.by_number(volume.device)
    stack = stacks.holders(sysfs, device) if device else []
    if not stack or not all(map(stacks.may_be_a_tenants, stack)):
        return
    below = {number for holder in stack for number in holder.below}
    released: set[int] = set()
    for other in (request, *due):
        with suppress(Refused), checks.the_recorded_volume(other, exclusive=False) as (_, volume):
            if volume.kind == BLOCK and volume.device in below - released:
                live_check.before_wipe(api, other)
                released.add(volume.device)
    with suppress(OSError):  # it is open after all, or another wipe is taking it down
        if all(stacks.lies_on(sysfs, holder, released) and not stacks.is_open(holder) for holder in stack):
            for holder in stack:
                if holder.type != "md":
                    device_mapper.call(device_mapper.REMOVE, holder.number)
                    continue
                with opened(sysfs.node(holder), os.O_RDONLY | os.O_EXCL) as array:
                    fcntl.ioctl(array, _STOP_ARRAY)


def forget_partitions(descriptor: int, volume: Volume) -> None:
    """After the wipe, has the kernel read the partition table again, which udev does only sometimes."""
    sysfs = Sysfs()
    if not ((device := sysfs.by_number(volume.device)) and sysfs.partitions(device)):
        return
    for _ in range(REREAD_TRIES):
        try:
            fcntl.ioctl(descriptor, _REREAD_PARTITIONS)
            return
        except OSError as error:
            if error.errno == errno.EINVAL:
                return  # the kernel reads no tables on this kind of device
            if error.errno != errno.EBUSY:
                raise
        time.sleep(0.1)  # udev opens each partition for a moment
    raise WipeError(f"a partition of {device.name} is still open; find the process with fuser on the node")
