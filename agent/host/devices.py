"""The node's block devices with the names that udev gives them, and the whole drives that they lie on."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import cached_property, partial

from agent.drives.record import WHOLE, AttachedDrive, Placement
from agent.host.sysfs import BlockDevice, Sysfs, attribute, device_events, required
from agent.model.volume import WEAK, Marks
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.tasks import Late, Tasks

_ALIAS_FOLDERS = ("by-id", "by-path", "by-partuuid", "by-partlabel")
_BY_WWID = ("wwn-", "nvme-eui.", "nvme-uuid.", "scsi-3", "dm-uuid-")
_CHANGEABLE = ("lvm-pv-uuid-", "md-name-", "dm-name-")  # a tenant or an operator chooses these
REREAD_AFTER = 300.0


class HostDevices:
    def __init__(self, sysfs: Sysfs, tasks: Tasks[str, BlockDevice]) -> None:
        self.sysfs = sysfs
        self._names_at: dict[str, str] = {}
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

    @cached_property
    def _aliases(self) -> dict[str, dict[str, list[str]]]:
        return {kind: self.sysfs.aliases(kind) for kind in _ALIAS_FOLDERS}

    def paths(self, device: BlockDevice) -> list[str]:
        """Its node, and every link to that."""
        links = [f"disk/{kind}/{name}" for kind, found in self._aliases.items() for name in found.get(device.name, ())]
        if mapped := device.mapper_name:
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
        if (name := self._names_at.get(target)) is None:
            name = self._names_at[target] = self.sysfs.name_at(os.path.realpath(target))
        return next((device for device in self.devices if device.name == name), None)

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


@frozen
class Hardware:
    drives: tuple[AttachedDrive, ...] = ()
    placements: Mapping[int, tuple[Placement, ...]] = field(default_factory=dict)  # by device number, as is the next
    marks: Mapping[int, Marks] = field(default_factory=dict)


class DriveReader:
    """Reads sysfs again only if the kernel has raised a device event since, or once in a while."""

    def __init__(self, clock: Clock, wake: Callable[[], None], sysfs: Callable[[], Sysfs] = Sysfs) -> None:
        self._clock = clock
        self._sysfs = sysfs
        self._tasks: Tasks[str, BlockDevice] = Tasks(clock, wake)
        self._last = Hardware()
        self._events: tuple[str, str | None, int] | None = None
        self._read_at = 0.0

    def read(self) -> Hardware:
        """The same object as the last time, if nothing has changed."""
        sysfs, now = self._sysfs(), self._clock.monotonic()
        events = (device_events(sysfs.root), sysfs.as_of, os.stat(sysfs.dev).st_mtime_ns)
        if events == self._events and now - self._read_at < REREAD_AFTER:
            return self._last
        host = HostDevices(sysfs, self._tasks)
        found = _hardware(host)
        # A drive that is slow to describe itself has not gone.
        if slow := tuple(drive for drive in self._last.drives if drive.node in host.unreadable):
            placements, marks = {**self._last.placements, **found.placements}, {**self._last.marks, **found.marks}
            found = Hardware(found.drives + slow, placements, marks)
        self._events, self._read_at = None if host.slow else events, now
        self._last = found if found != self._last else self._last
        return self._last


def _hardware(host: HostDevices) -> Hardware:
    devices = {device.number: device for device in host.devices if device.number and device.size}
    multipath = {path: device.number for device in devices.values() if device.type == "mpath" for path in device.below}
    placements, starts = {}, {}
    of_slices: dict[frozenset[int], tuple[Placement, ...]] = {}  # A pool's thousand slices lie on the same drives.
    for number, device in devices.items():
        if device.is_slice and device.below and device.below in of_slices:
            placements[number] = of_slices[device.below]
            continue
        try:
            found = _placements(host.sysfs, device)
        except OSError:
            continue  # it is just going away
        placements[number] = tuple(replace(each, drive=multipath.get(each.drive, each.drive)) for each in found)
        if device.is_slice:
            of_slices[device.below] = placements[number]
        if device.type == "part":
            starts[number] = found[0]
    drives = tuple(
        AttachedDrive(
            drive=device.drive if device.type != "mpath" else _first_path(device, devices).drive,
            marks=device.marks,
            size=device.size,
            number=number,
            node=host.sysfs.node(device),
            partitions=frozenset(part.start for part in starts.values() if part.drive == number),
            ambiguous=device.type != "mpath" and not host.duplicated.isdisjoint(device.marks),
            listed_if_unused=_is_of_interest(host.sysfs, device),
        )
        for number, device in devices.items()
        if placements.get(number) == (Placement(number, WHOLE, alone=True),)
    )
    return Hardware(drives, placements, {number: device.marks for number, device in devices.items()})


def _first_path(device: BlockDevice, devices: Mapping[int, BlockDevice]) -> BlockDevice:
    return devices.get(min(device.below, default=0), device)


def _is_of_interest(sysfs: Sysfs, device: BlockDevice) -> bool:
    """The loop devices of the kubelet and of snaps come and go, and are nobody's drives."""
    if device.type == "loop":
        return not device.below and not device.read_only and os.path.exists(sysfs.node(device))
    return device.type in ("disk", "mpath")


def _placements(sysfs: Sysfs, device: BlockDevice) -> list[Placement]:
    if device.type == "part":
        whole = sysfs.whole(device)
        if (below := _placements(sysfs, whole)) == [Placement(whole.number, WHOLE, alone=True)]:
            return [Placement(whole.number, int(required(device.folder, "start")), alone=True)]
        return [replace(each, alone=False) for each in below]
    if device.type == "mpath" or not (lower := sysfs.slaves(device.folder)):
        return [Placement(device.number, WHOLE, alone=True)]
    alone = _has_its_members_to_itself(device)
    return [replace(each, alone=each.alone and alone) for member in lower for each in _placements(sysfs, member)]


def _has_its_members_to_itself(device: BlockDevice) -> bool:
    """A firmware RAID or an operator's volume group may have other volumes on the same drives."""
    if device.type == "md":
        return not attribute(device.folder, "md/metadata_version").startswith("external")
    return device.is_slice or attribute(device.folder, "dm/uuid").startswith("CRYPT-")
