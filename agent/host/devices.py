"""One reading of all the node's block devices, and of the names that udev gives them."""

import os
import re
from collections import Counter
from functools import partial

from agent.host.sysfs import BlockDevice, Sysfs, attribute
from agent.model.volume import WEAK
from common.runtime.tasks import Late, Tasks

_ALIAS_FOLDERS = ("by-id", "by-path", "by-partuuid", "by-partlabel")
_BY_WWID = ("wwn-", "nvme-eui.", "nvme-uuid.", "scsi-3", "dm-uuid-")
_CHANGEABLE = ("lvm-pv-uuid-", "md-name-", "dm-name-")  # a tenant or an operator chooses these


class HostDevices:
    def __init__(self, sysfs: Sysfs, tasks: Tasks[str, BlockDevice]) -> None:
        self.sysfs = sysfs
        self._aliases = {kind: sysfs.aliases(kind) for kind in _ALIAS_FOLDERS}
        # A virtio drive's serial is a request to the drive, so even this can hang.
        readings = {name: partial(sysfs.by_name, name) for name in sysfs.names()}
        found = tasks.run(readings)
        self.devices = [device for name in readings if isinstance(device := found[name], BlockDevice)]
        self.slow = Late(hung=False) in found.values()
        self.unreadable = {
            f"{sysfs.dev}/{name}": f"sysfs cannot be read: {cause(result)}"
            for name, result in found.items()
            if not isinstance(result, BlockDevice)
        }
        # A multipath device has the marks of its paths, and NVMe hides those.
        drives = [device for device in self.devices if device.number and device.type not in ("mpath", "dm")]
        counts = Counter(mark for device in drives for mark in device.marks if not mark.startswith(WEAK))
        self.duplicated = frozenset(mark for mark, count in counts.items() if count > 1)

    def paths(self, device: BlockDevice) -> list[str]:
        """Its node, and every link to that."""
        links = [f"disk/{kind}/{name}" for kind, found in self._aliases.items() for name in found.get(device.name, ())]
        if mapped := self.sysfs.mapper_name(device):
            links.append(f"mapper/{mapped}")
        return [self.sysfs.node(device), *(f"{self.sysfs.dev}/{link}" for link in links)]

    def link_name(self, device: BlockDevice) -> str:
        return next(iter(self._own_ids(device)), device.name)

    def link_targets(self, device: BlockDevice) -> list[str]:
        """The paths that a link to it may go through, the best first."""
        # Linux leaves a duplicate EUI to the drive that it probes first, so a serial with a namespace is safer.
        ids = sorted(self._own_ids(device), key=lambda name: not self._names_the_namespace(device, name))
        links = [f"by-id/{name}" for name in ids] or [
            f"by-path/{name}" for name in self._aliases["by-path"].get(device.name, ())
        ]
        return [f"{self.sysfs.dev}/disk/{link}" for link in links] or [self.sysfs.node(device)]

    def device_at(self, target: str) -> BlockDevice | None:
        real = os.path.realpath(target)
        return next((device for device in self.devices if self.sysfs.node(device) == real), None)

    def _own_ids(self, device: BlockDevice) -> list[str]:
        """Its names under by-id that udev would not move to another drive, with those from a WWID first."""
        names = [name for name in self._aliases["by-id"].get(device.name, ()) if not name.startswith(_CHANGEABLE)]
        by_wwid = [name for prefix in _BY_WWID for name in names if name.startswith(prefix)]
        if any(mark in self.duplicated for mark in device.marks):
            return by_wwid
        # All namespaces of a drive claim nvme-MODEL_SERIAL, even those that are made later.
        return by_wwid + [
            name
            for name in names
            if name not in by_wwid
            and (
                not name.startswith("nvme-") or name.startswith("nvme-nvme.") or self._names_the_namespace(device, name)
            )
        ]

    def _names_the_namespace(self, device: BlockDevice, name: str) -> bool:
        ending = f"{device.drive.serial.replace(' ', '_')}_{attribute(os.path.dirname(device.queue), 'nsid')}"
        return name.startswith("nvme-") and re.sub(r"-part\d+$", "", name).endswith(ending)


def cause(result: Exception | Late) -> str:
    return "it is slow to answer" if isinstance(result, Late) else str(result)
