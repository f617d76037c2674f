"""Which devices a rule matches, and the named checks that refuse one whatever the rule says."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from agent.config import patterns
from agent.config.model import DeviceSelector
from agent.host import mounts
from agent.host.contents import DIRECT, device_is_blank
from agent.host.identify import opened
from agent.host.selection.partitions import special_purpose
from agent.host.sysfs import BlockDevice, Sysfs, attribute, block_number, required
from agent.model.volume import NotAVolume
from common.runtime.units import format_bytes

HELD, NOT_BLANK = "held", "not-blank"


def mismatch(rule: DeviceSelector, device: BlockDevice, paths: Collection[str]) -> str:
    """The first part of the rule that the device does not meet. `paths` are its node and udev's links to it."""
    drive = device.drive

    def has(words: Collection[str], text: str) -> bool:
        return not words or any(word.lower() in text.lower() for word in words)

    def at(globs: Collection[str]) -> bool:
        return any(patterns.matches(pattern, path) for pattern in globs for path in paths)

    parts = (
        (device.type in rule.types, f"its type is {device.type}"),
        (max(rule.min_size, 1) <= device.size, f"it is too small ({format_bytes(device.size)})"),
        (rule.max_size is None or device.size <= rule.max_size, f"it is too large ({format_bytes(device.size)})"),
        (rule.rotational in (None, drive.rotational), f"it is {'' if drive.rotational else 'not '}rotational"),
        (has(rule.vendors, drive.vendor), f'its vendor is "{drive.vendor}"'),
        (has(rule.models, drive.model), f'its model is "{drive.model}"'),
        (not rule.paths or at(rule.paths), "it is at none of the paths"),
        (not at(rule.exclude_paths), "it is at one of the excludePaths"),
    )
    return next((problem for met, problem in parts if not met), "")


def activity(device: BlockDevice) -> tuple[str, ...]:
    """Changes whenever the device is written, discarded, resized or swapped."""
    try:
        counters, sequence = attribute(device.folder, "stat").split(), attribute(device.folder, "diskseq")
    except OSError:
        return ()  # it is just going away
    return (*counters[4:5], *counters[6:7], *counters[11:12], str(device.size), sequence, *device.marks)


class Ruling(NamedTuple):
    """The code is public: it is the `verdict` label of the metric `devices`."""

    code: str
    detail: str


class Inspection:
    """One look at the node. Each check returns what is wrong, or nothing."""

    def __init__(self, sysfs: Sysfs, proc: str, known_not_blank: Collection[str]) -> None:
        self._sysfs = sysfs
        self._proc = proc
        self._known_not_blank = known_not_blank  # kernel names; reading them again would only wake the disks

    def refusal(self, device: BlockDevice) -> Ruling | None:
        checks: dict[str, Callable[[BlockDevice], str]] = {
            "read-only": lambda d: "it is read-only" if d.read_only else "",
            "removable": self._removable,
            "hidden": lambda d: "it is one path of a multipath device" if attribute(d.folder, "hidden") == "1" else "",
            "suspended": self._suspended,
            "partitioned": self._partitioned,
            "boot-partition": self._boot_partition,
            "mounted": lambda d: "it is mounted" if d.number in self._mounted else "",
            "swap": lambda d: "it is swap" if d.number in self._swaps else "",
            HELD: self._held,
            NOT_BLANK: self._not_blank,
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

    def _removable(self, device: BlockDevice) -> str:
        removable = attribute(os.path.dirname(device.queue), "removable") == "1" or "/usb" in device.folder
        return "it is removable" if removable else ""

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

    def _not_blank(self, device: BlockDevice) -> str:
        if device.name not in self._known_not_blank:
            with opened(self._sysfs.node(device), os.O_RDONLY | os.O_NONBLOCK | DIRECT) as descriptor:
                if os.fstat(descriptor).st_rdev != device.number:
                    raise ValueError(f"{self._sysfs.node(device)} is another device")
                if device_is_blank(descriptor, device.size):
                    return ""
        return "it has a signature, or data in its first or last MiB"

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
