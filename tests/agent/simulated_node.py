"""A sysfs, /proc and /dev for hardware that a test machine lacks. Behind each device is a real loop device.

It is for rules and refusals. How drives are really named is tested on a real kernel, in tests/drives.
"""

import os
import stat
import struct
import uuid

from lab.disks import MIB

NVME = "pci0000:00/0000:00:04.0/nvme/nvme0"
SATA = "pci0000:00/0000:00:17.0/ata1/host0/target0:0:0/0:0:0:0/block"
VIRTIO = "pci0000:00/0000:00:05.0/virtio2/block"
VIRTUAL = "virtual/block"


class SimulatedNode:
    def __init__(self, folder, disks):
        self.disks = disks
        self.sys, self.proc, self.dev = folder / "sys", folder / "proc", disks.tmpfs(folder / "dev")
        for made in (self.sys / "class/block", self.sys / "dev/block", self.sys / "block", self.proc / "self"):
            made.mkdir(parents=True)
        (self.proc / "self/mountinfo").write_text("1 0 0:20 / / rw - overlay overlay rw\n")
        (self.proc / "swaps").write_text("Filename Type Size Used Priority\n")

    def add(self, name, place, attributes=None, size=4 * MIB, slaves=(), by_id=()):
        number = self.disks.device(size).stat().st_rdev
        numbers = f"{os.major(number)}:{os.minor(number)}"
        folder = self.sys / "devices" / place / name
        usual = {"dev": numbers, "size": size // 512, "ro": 0, "stat": "0 " * 17}
        if "partition" not in (attributes or {}):
            usual |= {"removable": 0, "queue/rotational": 0, "queue/logical_block_size": 512}
            usual |= {} if place == VIRTUAL else {"device/uevent": ""}
        for key, value in (usual | (attributes or {})).items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        (folder / "holders").mkdir()
        for link in (self.sys / "class/block" / name, self.sys / "dev/block" / numbers):
            link.symlink_to(os.path.relpath(folder, link.parent))
        for slave in slaves:
            (folder / "slaves" / slave).mkdir(parents=True)
            (self.sys / "class/block" / slave / "holders" / name).mkdir()
        os.mknod(self.dev / name, stat.S_IFBLK | 0o600, number)
        for alias in by_id:
            (self.dev / "disk/by-id").mkdir(parents=True, exist_ok=True)
            (self.dev / "disk/by-id" / alias).symlink_to(f"../../{name}")
        return self.dev / name

    def remove(self, name):
        (self.sys / "class/block" / name).unlink()
        (self.dev / name).unlink()

    def numbers(self, name):
        return (self.sys / "class/block" / name / "dev").read_text().strip()

    def write_gpt(self, name, *partitions):
        """Each partition is its type and its label."""
        mbr = bytes(450) + b"\xee" + bytes(59) + b"\x55\xaa"
        header = (b"EFI PART" + bytes(64) + struct.pack("<QII", 2, 128, 128)).ljust(512, b"\0")
        entries = [uuid.UUID(kind).bytes_le + bytes(40) + label.encode("utf-16-le") for kind, label in partitions]
        with (self.dev / name).open("r+b") as device:
            device.write(mbr + header + b"".join(entry.ljust(128, b"\0") for entry in entries))
