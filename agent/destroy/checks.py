"""What must hold of the disk just before a wipe. Each check raises Refused, and any other error refuses too."""

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from agent.host import mounts, stacks
from agent.host.contents import DIRECT
from agent.host.identify import open_volume
from agent.host.sysfs import Sysfs
from agent.model.volume import BLOCK, NotAVolume, Volume
from agent.model.wipe import InUse, Refused, WipeRequest


@contextmanager
def the_recorded_volume(
    request: WipeRequest, exclusive: bool = True, write: bool = False
) -> Iterator[tuple[int, Volume]]:
    """Opens the volume, and makes sure of it on that very descriptor.

    Closing a device that was open for writing makes udev probe it and raise an event, so check without `write` first.
    """
    if posixpath.dirname(request.path) != request.folder or posixpath.basename(request.path) in ("", ".", ".."):
        raise Refused(f"{request.path} is outside {request.folder}, the folder of its class")
    with ExitStack() as closing:
        try:
            flags = DIRECT | (os.O_RDWR if write else os.O_RDONLY) | (os.O_EXCL if exclusive else 0)
            table = None if request.kind == BLOCK else mounts.read()
            descriptor, volume = closing.enter_context(open_volume(request.path, flags, table))
        except NotAVolume as error:
            raise Refused(f"{request.host_path}: {error}") from None
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise InUse(f"{request.host_path} is {_what_keeps_it_busy(request)}") from None
            raise Refused(f"{request.host_path} cannot be opened: {error.strerror}; check the disk") from None
        if not request.is_for(volume):
            raise Refused(f"{request.host_path} is now {' '.join(volume.marks)}, not {request.identity}")
        if exclusive and volume.kind == BLOCK:
            no_loop_is_stacked(request, volume)
        elif exclusive:
            nothing_is_mounted_inside(request, descriptor, table or mounts.read())
        yield descriptor, volume


def _what_keeps_it_busy(request: WipeRequest) -> str:
    sysfs = Sysfs()
    with suppress(OSError):
        if (device := sysfs.by_number(os.stat(request.path).st_rdev)) and (stack := stacks.holders(sysfs, device)):
            return f"in use by {stacks.describe(sysfs, stack)}"
    return "still mounted or in use; see lsblk on the node"


def no_loop_is_stacked(request: WipeRequest, volume: Volume) -> None:
    sysfs = Sysfs()
    device = sysfs.by_number(volume.device)
    if device and (loops := sysfs.loops_on(device)):
        way_out = f"if no pod uses it, run losetup -d /dev/{loops[0]} on the node"
        raise InUse(f"{request.host_path} is in use by {loops[0]}; {way_out}")


def nothing_is_mounted_inside(request: WipeRequest, descriptor: int, table: mounts.MountTable) -> None:
    if not (own := table.of(descriptor)):
        raise Refused(f"{request.host_path} has just been unmounted; mount it again")
    if children := table.children(own):
        inside = request.host_path + children[0].point.removeprefix(own.point)
        raise InUse(f'"{inside}" is another mount inside the volume; unmount it on the node')


def path_still_leads_to_it(request: WipeRequest) -> None:
    """A custom cleaner goes by path, so this is checked while it runs too."""
    try:
        with open_volume(request.path) as (_, volume):
            changed = not request.is_for(volume)
    except (OSError, NotAVolume):
        changed = request.kind != BLOCK  # a device may drop out while it formats itself
    if changed:
        raise Refused(f"{request.host_path} stopped being the released disk during the wipe")
