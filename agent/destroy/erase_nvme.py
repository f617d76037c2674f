"""Has an NVMe drive erase itself, which also reaches the cells that writes cannot. No other namespace is touched."""

import struct
import time
from collections.abc import Callable
from contextlib import suppress

from agent.host.nvme import Nvme, Rejected
from agent.model.wipe import Stopped, Tick, WipeError

_NAMESPACE, _CONTROLLER, _ACTIVE_NAMESPACES, _ALLOCATED_NAMESPACES = 0x00, 0x01, 0x02, 0x10  # what Identify can tell
_FORMAT, _SANITIZE, _SANITIZE_STATUS = 0x80, 0x84, 0x81
_SEVERAL_CONTROLLERS = 0x02  # a bit of CMIC
_CAN_FORMAT, _MANAGES_NAMESPACES = 0x02, 0x08  # bits of OACS
_FORMAT_REACHES_ALL = 0x03  # bits of FNA
_SANITIZE_ACTIONS = {0x02: 2, 0x01: 4}  # by the bit of SANICAP that offers it: block erase, and else crypto erase
_MAY_LEAVE_FAILURE, _ERASE_USER_DATA = 1 << 3, 1 << 9
_SANITIZING, _SANITIZED = 2, (1, 4)
FORMAT_PATIENCE = 4 * 3600.0  # if a command times out, the kernel resets the drive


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
