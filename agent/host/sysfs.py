"""Block devices as the kernel describes them. No udev is needed."""

import errno
import fcntl
import glob
import os
import re
import stat
import struct
from contextlib import suppress

from agent.drives.record import Drive
from agent.host.device_mapper import linear_start
from agent.host.mounts import Mount, device_number
from agent.model.marks import START, as_mark, by_kind, escaped, tidy
from agent.model.volume import WEAK, Marks
from agent.pools.record import MAPPING_PREFIX
from common.runtime.frozen import frozen

SECTOR = 512  # sysfs counts in these whatever the device's own size
SATA = "ATA"  # the vendor that Linux gives every SATA drive
_IDENTIFY_AT, _REMOVABLE_MEDIA = 60, 0x80  # where the VPD page 0x89 has a SATA drive's IDENTIFY data, and a bit of that
_LOOP_GET_STATUS64 = 0x4C05
_KINDS = {"sd": "scsi", "vd": "virtio", "xvd": "xen", "mmcblk": "mmc"}
_FAMILY = re.compile(r"sd|vd|xvd|[a-z]+")


def attribute(folder: str, name: str) -> str:
    """An attribute's text, or nothing if the device does not have it. Any other error is raised."""
    try:
        descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    try:
        return os.fsdecode(os.read(descriptor, 4096)).strip(" \t\n\0")
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.EINVAL, errno.EOPNOTSUPP):  # how SCSI and virtio say that there is none
            return ""
        raise
    finally:
        os.close(descriptor)


def required(folder: str, name: str) -> str:
    """An attribute that the device has for as long as it exists. It can go at any moment, which is an OSError."""
    if text := attribute(folder, name):
        return text
    raise FileNotFoundError(errno.ENOENT, "the device has just gone", f"{folder}/{name}")


def block_number(path: str, dev: str = "/dev") -> int:
    """The number of the block device at a path under /dev, or 0."""
    try:
        status = os.stat(path) if path.startswith(f"{dev}/") else None
    except OSError:
        return 0
    return status.st_rdev if status and stat.S_ISBLK(status.st_mode) else 0


@frozen(kw_only=True)
class BlockDevice:
    name: str
    mapper_name: str  # its name under /dev/mapper, if it is the device mapper's
    number: int
    folder: str  # in sysfs
    type: str  # disk, part, loop, mpath, or what else it is: dm, md, zram, ...
    size: int
    identity: str  # what the kernel calls it, for a volume that has no identity yet
    marks: Marks
    below: frozenset[int]
    lies_on: tuple[Marks, ...]  # the marks of the devices below it
    drive: Drive
    full_model: str  # sysfs cuts a SATA drive's model to 16 characters, and so do `drive` and the marks
    removable: bool
    read_only: bool
    queue: str  # the sysfs folder of the whole device's limits

    @property
    def is_slice(self) -> bool:
        """Whether it has the name of a volume in one of the agent's own pools."""
        return self.mapper_name.startswith(MAPPING_PREFIX)


# By the device's folder or link in sysfs, with the inode of that, which is never reused.
_Described = dict[tuple[str, int], BlockDevice]


def device_events(root: str = "/sys") -> str:
    """It changes with each event that the kernel raises for a device."""
    return attribute(root, "kernel/uevent_seqnum")


class Readings:
    """Makes readings that share their descriptions of devices until `forget`, since a node can have a thousand.

    Whatever destroys data makes a reading of its own.
    """

    def __init__(self) -> None:
        self.forget()

    def since_the_scan(self) -> "Sysfs":
        return Sysfs(shared=self._described, as_of=self._as_of)

    def current(self) -> "Sysfs":
        """It shares only the slices, each of which stays what it is for as long as it exists."""
        return Sysfs(shared=self._described)

    def forget(self) -> None:
        self._described: _Described = {}
        self._as_of = device_events()


class Sysfs:
    """A reading of the devices, each made once. Make a new one to read them again.

    With `as_of`, any device may be described as it was at that value of `device_events`.
    """

    def __init__(
        self, root: str = "/sys", dev: str = "/dev", shared: _Described | None = None, as_of: str | None = None
    ) -> None:
        self.root = root
        self.dev = dev
        self.as_of = as_of
        self._shared = shared
        self._listed: dict[str, int] = {}  # the inode of each name's link
        self._read: dict[str, BlockDevice] = {}  # by its folder, and by each link to that

    def names(self) -> list[str]:
        with os.scandir(f"{self.root}/class/block") as links:
            self._listed = {link.name: link.inode() for link in links}
        return sorted(self._listed, key=lambda name: (len(name), name))

    def by_name(self, name: str) -> BlockDevice:
        if self._shared is None or self.as_of is None or name not in self._listed:
            return self._at(f"{self.root}/class/block/{name}")
        if known := self._shared.get(key := (name, self._listed[name])):  # This spares it two system calls.
            return known
        if (device := self._at(f"{self.root}/class/block/{name}")).size:
            self._shared[key] = device
        return device

    def by_number(self, number: int) -> BlockDevice | None:
        try:
            return self._at(f"{self.root}/dev/block/{os.major(number)}:{os.minor(number)}")
        except FileNotFoundError:
            return None

    def node(self, device: BlockDevice) -> str:
        return f"{self.dev}/{device.name.replace('!', '/')}"

    def name_at(self, node: str) -> str:
        """The reverse of `node`."""
        return node.removeprefix(f"{self.dev}/").replace("/", "!")

    def partitions(self, device: BlockDevice) -> list[BlockDevice]:
        return [self.by_name(path.split("/")[-2]) for path in glob.glob(f"{glob.escape(device.folder)}/*/partition")]

    def whole(self, partition: BlockDevice) -> BlockDevice:
        return self.by_name(os.path.basename(os.path.dirname(partition.folder)))

    def slaves(self, folder: str) -> list[BlockDevice]:
        """The devices that an array or a mapping is made from."""
        try:
            names = os.listdir(f"{folder}/slaves")
        except FileNotFoundError:
            return []
        return [self.by_name(name) for name in sorted(names)]

    def lost_its_drive(self, mount: Mount, filesystem: str) -> bool:
        """A filesystem stays mounted when its drive is pulled, and an idle one shows no error."""
        if mount.fs_type == "btrfs":
            members = glob.glob(f"{self.root}/fs/btrfs/{filesystem.removeprefix('btrfs:')}/devices/*")
            return not all(map(os.path.exists, members))
        major, minor = os.major(mount.device), os.minor(mount.device)
        return bool(major) and not os.path.exists(f"{self.root}/dev/block/{major}:{minor}")

    def loops_on(self, device: BlockDevice) -> list[str]:
        """Loop devices on it or its partitions, such as the kubelet's on a volume in use. O_EXCL misses them."""
        numbers = {device.number, *(partition.number for partition in self.partitions(device))}
        loops = [name for name in os.listdir(f"{self.root}/block") if name.startswith("loop")]
        return [name for name in loops if self._backing_device(f"{self.root}/block/{name}") in numbers - {0}]

    def aliases(self, kind: str) -> dict[str, list[str]]:
        """udev's names under /dev/disk/<kind>, by the kernel name that each leads to."""
        folder = f"{self.dev}/disk/{kind}"
        found: dict[str, list[str]] = {}
        with suppress(FileNotFoundError):  # udev removes names, and then their folder, at any moment
            for name in sorted(os.listdir(folder)):
                with suppress(OSError):
                    found.setdefault(os.path.basename(os.readlink(f"{folder}/{name}")), []).append(name)
        return found

    def _at(self, link: str) -> BlockDevice:
        if link not in self._read:
            folder = os.path.normpath(f"{os.path.dirname(link)}/{os.readlink(link)}")
            self._read[link] = self._read[folder] = self._read.get(folder) or self._shared_or_described(folder)
        return self._read[link]

    def _shared_or_described(self, folder: str) -> BlockDevice:
        if self._shared is None or (self.as_of is None and "/dm-" not in folder):
            return self._describe(folder)
        key = folder, os.stat(folder).st_ino
        if (known := self._shared.get(key)) and (known.is_slice or self.as_of is not None):
            return known
        if (device := self._describe(folder)).size:  # One that LVM is still making has no size yet.
            self._shared[key] = device
        return device

    def _describe(self, folder: str) -> BlockDevice:
        name = os.path.basename(folder)
        if attribute(folder, "partition"):
            whole = self.by_name(os.path.basename(os.path.dirname(folder)))
            kind, drive, queue, lower = "part", whole.drive, whole.queue, [whole]
            identity, marks = self._identify_partition(folder, whole)
            full_model, removable = whole.full_model, whole.removable
        else:
            family = match[0] if (match := _FAMILY.match(name)) else name
            kind, drive, queue = _type(folder, family), _drive(folder, _KINDS.get(family, family)), f"{folder}/queue"
            lower, (identity, marks) = self._lower(folder, family), self._identify(folder, family, drive)
            full_model, removable = _model_and_removable(folder, drive)
        return BlockDevice(
            name=name,
            mapper_name=attribute(folder, "dm/name") if name.startswith("dm-") else "",
            number=device_number(attribute(folder, "dev") or "0:0"),  # a hidden path of a multipath device has none
            folder=folder,
            type=kind,
            size=int(attribute(folder, "size") or 0) * SECTOR,
            identity=identity,
            marks=marks,
            below=frozenset(number for part in lower for number in (part.number, *part.below)),
            lies_on=tuple(each for part in lower for each in (part.marks, *part.lies_on)),
            drive=drive,
            full_model=full_model,
            removable=removable,
            read_only=attribute(folder, "ro") == "1",
            queue=queue,
        )

    def _lower(self, folder: str, family: str) -> list[BlockDevice]:
        if family != "loop":
            return self.slaves(folder)
        backing = self._backing_device(folder)
        return [device] if backing and (device := self.by_number(backing)) else []

    def _backing_device(self, folder: str) -> int:
        """The block device that a loop device is stacked on, or 0."""
        if not (backing := attribute(folder, "loop/backing_file")):
            return 0
        try:
            # The path is as its maker saw it, and the kubelet's is out of a pod's sight. The loop's own status is not.
            return _loop_status_rdev(f"{self.dev}/{os.path.basename(folder)}")
        except OSError:
            return block_number(backing)

    def _identify(self, folder: str, family: str, drive: Drive) -> tuple[str, Marks]:
        """An identity for a whole device, and its marks. None is from its contents, which its tenant may change."""
        found, uuid = _names(folder, family, drive), attribute(folder, "dm/uuid")
        marks = by_kind(map(as_mark, reversed(found)))
        identity = as_mark(found[0]) if found[0].startswith(WEAK) else found[0]
        if uuid.startswith(("mpath-", "part")) and (lower := self.slaves(folder)):
            number, of_drive = device_number(required(folder, "dev")), by_kind(lower[0].marks)
            if uuid.startswith("mpath-"):  # it is the drive that its paths lead to, and is in no one slot
                marks |= {kind: mark for kind, mark in of_drive.items() if kind != WEAK}
            if uuid.startswith("part") and (start := linear_start(number, self.dev)) is not None:  # made by kpartx
                marks = {kind: f"{mark}{START}{start}" for kind, mark in of_drive.items()} | marks
        return identity, tuple(sorted(marks.values()))

    def _identify_partition(self, folder: str, whole: BlockDevice) -> tuple[str, Marks]:
        """Its place on its drive. Its UUID is second best: clones share it, and on most kernels only udev tells it."""
        start = f"{START}{required(folder, 'start')}"
        marks = tuple(mark + start for mark in whole.marks)
        if whole.identity.startswith(WEAK):
            told = re.search(r"^PARTUUID=(.+)$", attribute(folder, "uevent"), re.MULTILINE)
            if uuids := [told[1]] if told else self.aliases("by-partuuid").get(os.path.basename(folder)):
                return (identity := f"part:{escaped(uuids[0].lower())}"), (identity, *marks)
        return whole.identity + start, marks


def _loop_status_rdev(node: str) -> int:
    descriptor = os.open(node, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return int(struct.unpack_from("=QQQ", fcntl.ioctl(descriptor, _LOOP_GET_STATUS64, bytes(232)))[2])
    finally:
        os.close(descriptor)


def _type(folder: str, family: str) -> str:
    if family == "dm":
        return "mpath" if attribute(folder, "dm/uuid").startswith("mpath-") else "dm"
    return "disk" if os.path.exists(f"{folder}/device") and family not in ("sr", "rbd", "fd") else family


def _drive(folder: str, kind: str) -> Drive:
    rotational = {"0": False, "1": True}.get(attribute(folder, "queue/rotational"))
    if kind in ("dm", "md", "loop"):
        return Drive(kind=kind, rotational=rotational)
    serial = attribute(folder, "serial") or attribute(folder, "device/serial") or _unit_serial(folder)
    vendor = attribute(folder, "device/vendor")
    model, vendor, serial = (tidy(text) for text in (attribute(folder, "device/model"), vendor, serial))
    return Drive(kind=kind, model=model, vendor=vendor, serial=serial, rotational=rotational)


def _unit_serial(folder: str) -> str:
    """SCSI and SATA keep it in a raw page, after a four-byte header."""
    return _vpd_page(folder, "80")[4:].decode("ascii", "replace")


def _model_and_removable(folder: str, drive: Drive) -> tuple[str, bool]:
    """Linux calls any drive on an external SATA port removable, so a SATA drive is asked by its own IDENTIFY data."""
    on_usb = "/usb" in folder
    if drive.vendor != SATA:
        return drive.model, on_usb or attribute(folder, "removable") == "1"
    words = struct.unpack_from("<47H", _vpd_page(folder, "89").ljust(_IDENTIFY_AT + 512, b"\0"), _IDENTIFY_AT)
    model = struct.pack(">20H", *words[27:]).decode("ascii", "replace")
    return tidy(model) or drive.model, on_usb or bool(words[0] & _REMOVABLE_MEDIA)


def _vpd_page(folder: str, number: str) -> bytes:
    try:
        with open(f"{folder}/device/vpd_pg{number}", "rb") as page:
            return page.read()
    except OSError:
        return b""


def _names(folder: str, family: str, drive: Drive) -> list[str]:
    """All that the kernel tells a whole device by, the best first."""
    if family == "loop" and (backing := attribute(folder, "loop/backing_file")):
        offset = attribute(folder, "loop/offset")
        return [
            f"loop:{escaped(backing.removesuffix(' (deleted)'))}" + (f"@{offset}" if offset not in ("", "0") else "")
        ]
    found = [
        f"{scheme}:{escaped(tidy(value))}"
        for scheme, name in (("dm", "dm/uuid"), ("md", "md/uuid"), ("wwid", "wwid"), ("wwid", "device/wwid"))
        if (family != "dm" or scheme == "dm") and (value := attribute(folder, name)).strip("0-:")
    ]
    if drive.serial:
        namespace = attribute(folder, "nsid")
        found.append(f"serial:{escaped(drive.model)}:{escaped(drive.serial)}" + (f":{namespace}" if namespace else ""))
    if not (place := folder.partition("/devices/")[2]).startswith("virtual/"):
        return [*found, f"{WEAK}{escaped(re.split('/block/|/nvme/', place)[0])}"]
    return found or [f"{WEAK}{escaped(attribute(folder, 'dm/name') or place)}"]  # a virtual device has no slot
