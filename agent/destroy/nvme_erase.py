"""Has an NVMe drive erase itself, by sanitize or by format. The numbers are those of the NVMe base specification.

Both commands are used only on a drive's one namespace. A sanitize destroys every namespace. A format may keep to one,
but Linux stops all I/O on the others until it has finished.
"""

import struct
import time
from collections.abc import Callable
from contextlib import suppress

from agent.host.nvme import Nvme, Rejected
from agent.model.wipe import Stopped, Tick, WipeError

_NAMESPACE, _CONTROLLER, _ACTIVE_NAMESPACES, _ALLOCATED_NAMESPACES = 0x00, 0x01, 0x02, 0x10  # what Identify can tell
_CMIC, _OACS, _SANICAP = 76, 256, 328  # the offsets of those fields in what it tells of the controller
_FORMAT, _SANITIZE, _SANITIZE_STATUS = 0x80, 0x84, 0x81
_SEVERAL_CONTROLLERS = 0x02  # a bit of CMIC
_CAN_FORMAT, _MANAGES_NAMESPACES = 0x02, 0x08  # bits of OACS
_SANITIZE_ACTIONS = {0x02: 2, 0x01: 4}  # by the bit of SANICAP that offers it: block erase, and else crypto erase
_LEAVE_FAILURE = 1  # this action of the sanitize command erases nothing
_MAY_LEAVE_FAILURE, _ERASE_USER_DATA = 1 << 3, 1 << 9
_SANITIZING, _SANITIZE_FAILED, _SANITIZED = 2, 3, (1, 4)
FORMAT_PATIENCE = 4 * 3600.0  # if a command times out, the kernel resets the drive
_BY_SANITIZE = "nvme-sanitize"

Sleep = Callable[[float], None]


def finish_earlier_sanitize(nvme: Nvme, tick: Tick, sleep: Sleep = time.sleep) -> str:
    """Call this before any write, since a drive refuses writes during a sanitize and after a failed one.

    Returns the method if the drive has been erased meanwhile, and otherwise nothing.
    """
    with suppress(Rejected):
        if not nvme.identify(_CONTROLLER)[_SANICAP]:
            return ""
        status = _sanitize_status(nvme)[0]
        if status == _SANITIZING and (status := _wait_for_sanitize(nvme, tick, sleep)) in _SANITIZED:
            return _BY_SANITIZE
        if status == _SANITIZE_FAILED:
            try:
                nvme.command(_SANITIZE, 0, _LEAVE_FAILURE)
            except Rejected:  # whoever began it has asked that only another sanitize may end the failure
                return erase_by_command(nvme, tick, sleep)
    return ""


def erase_by_command(nvme: Nvme, tick: Tick, sleep: Sleep = time.sleep) -> str:
    """The method that was used, or nothing if the drive offers none or has another namespace."""
    with suppress(Rejected):
        controller, namespace = nvme.identify(_CONTROLLER), nvme.namespace()
        if not _is_the_only_namespace(nvme, controller, namespace):
            return ""
        with suppress(Rejected):
            if action := next((each for bit, each in _SANITIZE_ACTIONS.items() if controller[_SANICAP] & bit), None):
                nvme.command(_SANITIZE, 0, action | _MAY_LEAVE_FAILURE)
                if _wait_for_sanitize(nvme, tick, sleep) not in _SANITIZED:
                    raise WipeError("it failed to sanitize itself; if that lasts, destroy the drive instead")
                return _BY_SANITIZE
        if controller[_OACS] & _CAN_FORMAT:
            layout = _present_format(nvme.identify(_NAMESPACE, namespace))
            nvme.command(_FORMAT, namespace, layout | _ERASE_USER_DATA, timeout=FORMAT_PATIENCE)
            return "nvme-format"
    return ""


def _is_the_only_namespace(nvme: Nvme, controller: bytes, namespace: int) -> bool:
    """A namespace that is detached, or attached to another controller, shows only in the list of allocated ones."""
    if controller[_OACS] & _MANAGES_NAMESPACES:
        listing = nvme.identify(_ALLOCATED_NAMESPACES)
    elif controller[_CMIC] & _SEVERAL_CONTROLLERS:
        return False
    else:
        listing = nvme.identify(_ACTIVE_NAMESPACES)
    return struct.unpack_from("<II", listing) == (namespace, 0)


def _present_format(namespace: bytes) -> int:
    """The Format command's fields for the sector size, metadata and protection that the namespace has now."""
    size, protection = namespace[26], namespace[29]
    return size & 0x1F | (protection & 0x0F) << 5 | (size >> 5 & 0x03) << 12


def _wait_for_sanitize(nvme: Nvme, tick: Tick, sleep: Sleep) -> int:
    """Returns its last status. Nothing stops a sanitize, not even a power cut, so this waits for it in any case."""
    while (found := _sanitize_status(nvme))[0] == _SANITIZING:
        with suppress(Stopped):
            tick(found[1])
        sleep(1)
    return found[0]


def _sanitize_status(nvme: Nvme) -> tuple[int, float]:
    progress, status = struct.unpack_from("<HH", nvme.log(_SANITIZE_STATUS))
    return status & 0x07, progress / 65536
