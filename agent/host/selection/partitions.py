"""Whether a partition belongs to the firmware or a boot loader. Such a one can look blank.

The table is read here because only a type, a name and a flag are needed. libblkid and libparted have no binding that
installs without a compiler, and running `partx` would cost a process for each partition at every rescan.
"""

import os
import struct
import uuid

from agent.host.identify import opened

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
