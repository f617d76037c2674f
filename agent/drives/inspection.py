"""Which devices a rule matches, and the named checks that refuse one whatever the rule says.

A partition of the firmware or a boot loader can look blank.
The table is read here because only a type, a name and a flag are needed. libblkid and libparted have no binding that
installs without a compiler, and running `partx` would cost a process for each partition at every rescan.
"""

import errno
import os
import re
import struct
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from agent.config.model import DeviceSelector
from agent.config.values import matches
from agent.host import mounts
from agent.host.contents import DIRECT, device_is_blank, has_any_signature
from agent.host.devices import HostDevices
from agent.host.identify import opened
from agent.host.samples import sample_digest
from agent.host.sysfs import SATA, BlockDevice, Sysfs, attribute, block_number, required
from agent.model.volume import NotAVolume
from common.runtime.clock import Clock
from common.runtime.tasks import OUTLASTS_A_PASS
from common.runtime.units import format_bytes

HELD, NOT_BLANK = "held", "not-blank"
LOOK_PAGES = 16  # these are sampled beside a device's ends
_GPT_TYPES = {
    "c12a7328-f81f-11d2-ba4b-00a0c93ec93b": "an EFI system partition",
    "21686148-6449-6e6f-744e-656564454649": "a BIOS boot partition",
    "bc13c2ff-59e6-4262-a352-b275fd6f7172": "an extended boot loader partition",
    "9e1a2d38-c612-4316-aa26-8b49521e5a8b": "a PReP boot partition",
    "e3c9e316-0b5c-4db8-817d-f92df00215ae": "a Microsoft reserved partition",
    "8da63339-0007-60c0-c436-083ac8230908": "a Linux reserved partition",
    "6a945a3b-1dd2-11b2-99a6-080020736631": "a ZFS reserved partition",
    "c95dc21a-df0e-4340-8d7b-26cbfa9a03e0": "a Flatcar reserved partition",
    "5dfbf5f4-2848-4bac-aa5e-0d9a20b745a6": "a Flatcar system partition",
    "fe3a2a5d-4f32-41a7-b725-accc3285a309": "a Container-Optimized OS kernel partition",
    "3cb8e202-3b7e-47dd-8a3c-7ff2a13cfcec": "a Container-Optimized OS root partition",
    "2e0a753d-9e48-43b0-8337-b15192cb1b5e": "a Container-Optimized OS reserved partition",
}
_MBR_TYPES = {0xEF: "an EFI system partition", 0x41: "a PReP boot partition"} | dict.fromkeys(
    (0x05, 0x0F, 0x85), "an extended partition"
)
_PROTECTIVE = 0xEE
_REQUIRED_OR_BOOTABLE = 0b101
_WORDS = ("boot", "bios", "efi", "reserved")


def mismatch(rule: DeviceSelector, device: BlockDevice, host: HostDevices) -> str:
    """The first part of the rule that the device does not meet."""
    drive = device.drive
    vendor = f"{SATA} {device.full_model}" if drive.vendor == SATA else drive.vendor  # its maker is named in its model

    def has(words: Collection[str], text: str) -> bool:
        return not words or any(word.lower() in text.lower() for word in words)

    def at(globs: Collection[str]) -> bool:
        return any(matches(pattern, path) for pattern in globs for path in host.paths(device))

    if device.type not in rule.types:
        return f"its type is {device.type}"
    if device.size < max(rule.min_size, 1):
        return f"it is too small ({format_bytes(device.size)})"
    if rule.max_size is not None and device.size > rule.max_size:
        return f"it is too large ({format_bytes(device.size)})"
    parts = (
        (rule.rotational in (None, drive.rotational), f"it is {'' if drive.rotational else 'not '}rotational"),
        (has(rule.vendors, vendor), f'its vendor is "{vendor}"'),
        (has(rule.models, device.full_model), f'its model is "{device.full_model}"'),
        (not rule.paths or at(rule.paths), "it matches none of the deviceSelector's paths"),
        (not at(rule.exclude_paths), "it matches one of the deviceSelector's excludePaths"),
    )
    return next((problem for met, problem in parts if not met), "")


def activity(device: BlockDevice) -> tuple[str, ...]:
    """Changes when the device is resized or swapped, and with each write or discard that the kernel counts.

    The kernel does not count `nvme format`, and Linux 6.1 counts nothing on a multipath NVMe namespace.
    """
    try:
        counters, sequence = attribute(device.folder, "stat").split(), attribute(device.folder, "diskseq")
    except OSError:
        return ()  # it is just going away
    return (*counters[4:5], *counters[6:7], *counters[11:12], str(device.size), sequence, *device.marks)


def look_again_after(device: BlockDevice) -> float:
    """For a device whose `activity` has not changed. Reading a hard disk more often would keep it from sleeping."""
    return 3600.0 if device.drive.is_hard_disk else 10.0


class Look(NamedTuple):
    """What a device held when it was last read."""

    activity: tuple[str, ...]
    at: float
    digest: str
    blank: bool
    has_signature: bool

    def passes(self, takes_noise: bool) -> bool:
        return self.blank or (takes_noise and not self.has_signature)


class Ruling(NamedTuple):
    """The code is public: it is the `verdict` label of the metric `devices`."""

    code: str
    detail: str


class Inspection:
    """One look at the node. Each check returns what is wrong, or nothing."""

    def __init__(self, sysfs: Sysfs, proc: str, looks: dict[str, Look], clock: Clock) -> None:
        """`looks` are by kernel name, and are brought up to date."""
        self._sysfs = sysfs
        self._proc = proc
        self._looks = looks
        self._clock = clock

    def refusal(self, device: BlockDevice, takes_noise: bool) -> Ruling | None:
        checks: dict[str, Callable[[BlockDevice], str]] = {
            "read-only": lambda d: "it is read-only" if d.read_only else "",
            "removable": lambda d: "it is on USB, or has a removable medium" if d.removable else "",
            "hidden": lambda d: "it is one path of a multipath device" if attribute(d.folder, "hidden") == "1" else "",
            "suspended": self._suspended,
            "partitioned": self._partitioned,
            "boot-partition": self._boot_partition,
            "mounted": lambda d: "it is mounted" if d.number in self._mounted else "",
            "swap": lambda d: "it is swap" if d.number in self._swaps else "",
            HELD: self._held,
            NOT_BLANK: lambda d: self._not_blank(d, takes_noise),
            "busy": self._busy,
        }
        for name, check in checks.items():
            try:
                problem = check(device)
            except (OSError, ValueError, NotAVolume) as error:
                return Ruling("error", f"the check {name} failed: {error}")
            if problem:
                return Ruling(name, problem)
        return None

    def _suspended(self, device: BlockDevice) -> str:
        state = attribute(os.path.dirname(device.queue), "device/state")
        if attribute(device.folder, "dm/suspended") == "1":
            state = "suspended"
        return f"it is {state}" if state not in ("", "running", "live", "Connected") else ""  # SCSI, NVMe, Xen

    def _partitioned(self, device: BlockDevice) -> str:
        return "it has partitions" if self._sysfs.partitions(device) else ""

    def _boot_partition(self, device: BlockDevice) -> str:
        if re.fullmatch(r"mmcblk\d+(boot\d+|rpmb)", device.name):
            return "it is a boot area of an eMMC"
        if device.type != "part":
            return ""
        whole = self._sysfs.node(self._sysfs.whole(device))
        sector = int(required(device.queue, "logical_block_size"))
        purpose = special_purpose(whole, int(required(device.folder, "partition")), sector)
        return f"it is {purpose}" if purpose else ""

    def _held(self, device: BlockDevice) -> str:
        holders = os.listdir(f"{device.folder}/holders") or self._sysfs.loops_on(device)
        return f"{holders[0]} is built on it" if holders else ""

    def _not_blank(self, device: BlockDevice, takes_noise: bool) -> str:
        """Even a look that passed is kept for a while, or the slow drives of a stripe would never answer together."""
        look = self._looks.get(device.name)
        good_for = OUTLASTS_A_PASS if look and look.passes(takes_noise) else look_again_after(device)
        if not look or self._clock.monotonic() - look.at >= good_for:
            look = self._looks[device.name] = self._look(device, look)
        if look.passes(takes_noise):
            return ""
        zero_it = f"run blkdiscard -z {self._sysfs.node(device)} on the node"
        if look.has_signature:
            return f"it has a signature, such as a filesystem's; if nothing needs its data, {zero_it}"
        return (
            f"it is not zero, but has no known signature; if it is new, give its class unknownData: Wipe, or {zero_it}"
        )

    def _look(self, device: BlockDevice, earlier: Look | None) -> Look:
        state = activity(device)
        with opened(self._sysfs.node(device), os.O_RDONLY | os.O_NONBLOCK | DIRECT) as descriptor:
            if os.fstat(descriptor).st_rdev != device.number:
                raise ValueError(f"{self._sysfs.node(device)} is another device")
            digest, blank = sample_digest(descriptor, device.size, LOOK_PAGES), device_is_blank(descriptor, device.size)
            if earlier and (earlier.activity, earlier.digest, earlier.blank) == (state, digest, blank):
                return earlier._replace(at=self._clock.monotonic())  # this spares a run of blkid
            has_signature = not blank and has_any_signature(descriptor, device.size)
            return Look(state, self._clock.monotonic(), digest, blank, has_signature)

    def _busy(self, device: BlockDevice) -> str:
        """This also finds a mount in a namespace that we cannot see."""
        try:
            with opened(self._sysfs.node(device), os.O_RDONLY | os.O_NONBLOCK | os.O_EXCL):
                return ""
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return "something has it open exclusively"

    @cached_property
    def _mounted(self) -> set[int]:
        found = [mount for table in self._mount_tables() for mount in table.of_block_devices()]
        return {mount.device if os.major(mount.device) else block_number(mount.source) for mount in found}

    def _mount_tables(self) -> Iterator[mounts.MountTable]:
        yield mounts.read(f"{self._proc}/self/mountinfo")
        seen = set()
        for process in filter(str.isdecimal, os.listdir(self._proc)):
            with suppress(OSError):  # it has exited, or is not ours to read
                if (namespace := os.readlink(f"{self._proc}/{process}/ns/mnt")) not in seen:
                    yield mounts.read(f"{self._proc}/{process}/mountinfo")
                    seen.add(namespace)

    @cached_property
    def _swaps(self) -> set[int]:
        try:
            with open(f"{self._proc}/swaps", errors="replace") as swaps:
                paths = [line.split()[0] for line in swaps]
        except FileNotFoundError:
            return set()  # a kernel without swap
        # In a pod, the host's /dev/sda2 shows as /sda2.
        dev = self._sysfs.dev
        return {block_number(path) or block_number(f"{dev}/{os.path.basename(path)}", dev) for path in paths}


def special_purpose(disk: str, number: int, sector: int) -> str:
    """What the table on `disk` says that partition is for, or nothing for an ordinary one."""
    with opened(disk, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        mbr = os.pread(descriptor, 512, 0)
        if mbr[510:] != b"\x55\xaa":
            raise ValueError("its disk has no partition table that the agent can read")
        entries = [mbr[446 + 16 * index :][:16] for index in range(4)]
        if all(entry[4] != _PROTECTIVE for entry in entries):
            if number > len(entries):
                return ""
            return "marked bootable" if entries[number - 1][0] else _MBR_TYPES.get(entries[number - 1][4], "")
        header = os.pread(descriptor, 92, sector)
        first, count, size = struct.unpack_from("<QII", header, 72)
        if not header.startswith(b"EFI PART") or number > count:
            raise ValueError("its disk's partition table does not list it")
        entry = os.pread(descriptor, 128, first * sector + (number - 1) * size).ljust(128, b"\0")
    name = entry[56:].decode("utf-16-le", "replace").rstrip("\0")
    if entry[48] & _REQUIRED_OR_BOOTABLE:
        return "marked as needed to boot"
    named = f'named "{name}"' if any(word in name.lower() for word in _WORDS) else ""
    return _GPT_TYPES.get(str(uuid.UUID(bytes_le=entry[:16])), named)
