"""Wiping a block device through an open descriptor. Each method returns the level that it has verified."""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from agent.host.contents import PAGE, ends, is_zero_at, sample_places, signature_places
from agent.host.sysfs import Sysfs, attribute
from agent.model.cleaners import BuiltIn
from agent.model.volume import MIB, Volume
from agent.model.wipe import Tick, WipeError

WRITE_STEP = 8 * MIB  # a wipe can stop, and report, between steps
COMMAND_STEP = 256 * MIB
_BLKDISCARD = 0x1277
# Two modes of fallocate, each with KEEP_SIZE, that send the device's own write-zeroes command.
_MAY_UNMAP, _KEEP_MAPPED = 0x03, 0x11

Places = list[tuple[int, int]]  # offsets and lengths


class DeviceWiper:
    def __init__(self, descriptor: int, volume: Volume, tick: Tick) -> None:
        self._descriptor = descriptor
        self._size = volume.size
        self._tick = tick
        device = Sysfs().by_number(volume.device)
        self._offers = {
            command: device is not None and attribute(device.queue, f"{command}_max_bytes") not in ("", "0")
            for command in ("discard", "write_zeroes")
        }

    def wipe(self, cleaner: BuiltIn | None) -> str:
        match cleaner:
            case None if all(self._offers.values()) and self._zeroes_itself(self.write_zeroes_command):
                return "zeroed"
            case None | BuiltIn("blkdiscard.sh"):
                return "discarded" if self._offers["discard"] and self._discards_to_zero() else self._zero(1)
            case BuiltIn("dd_zero.sh", passes):
                return self._zero(passes)
            case BuiltIn("shred.sh", passes):
                return self._shred(passes)
            case BuiltIn("quick_reset.sh"):
                return self._erase_signatures()
        raise WipeError(f"{cleaner.name} cleans filesystems, and this is a device; change blockCleanerCommand")

    def zero(self) -> None:
        """All of it, by its own write-zeroes command if that works."""
        self._zero(1)

    def zero_ends(self) -> None:
        for offset, length in ends(self._size):
            self._write(offset, bytes(length))
        os.fsync(self._descriptor)

    def reads_as_zero(self, places: Places | None = None) -> bool:
        os.fsync(self._descriptor)
        for place in places or sample_places(self._size):
            self._tick(None)
            if not is_zero_at(self._descriptor, *place):
                return False
        return True

    def discard(self, offset: int, length: int) -> None:
        fcntl.ioctl(self._descriptor, _BLKDISCARD, struct.pack("=QQ", offset, length))

    def write_zeroes_command(self, offset: int, length: int, mode: int = _MAY_UNMAP) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.fallocate(self._descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def zero_in_place(self, offset: int, length: int) -> None:
        self.write_zeroes_command(offset, length, _KEEP_MAPPED)

    def _zeroes_itself(self, command: Callable[[int, int], None]) -> bool:
        """The command is binding, so a few marks are enough to catch a device that ignores it."""
        _, _, *between_the_ends = places = sample_places(self._size)
        return self._command_zeroes(command, places, marked=between_the_ends[::32])

    def _discards_to_zero(self) -> bool:
        """A discard is only a hint, and a device may keep any part."""
        places = sample_places(self._size)
        if self._size >= COMMAND_STEP + PAGE:  # thin volumes and RAID keep a chunk that two commands each cover in part
            places.append((COMMAND_STEP - PAGE, 2 * PAGE))
        return self._command_zeroes(self.discard, places, marked=places)

    def _command_zeroes(self, command: Callable[[int, int], None], places: Places, marked: Places) -> bool:
        """Marks make sure that places that are read back afterwards did hold data."""
        for offset, length in marked:
            self._tick(None)
            self._write(offset, b"\xa5" * length)
        os.fsync(self._descriptor)
        try:
            for offset, length in self._steps(COMMAND_STEP):
                command(offset, length)
        except OSError:
            return False  # some devices offer what they cannot do. One that is really broken fails the writes too
        return self.reads_as_zero(places)

    def _zero(self, passes: int, before: int = 0) -> str:
        """This leaves every block mapped, as dd does."""
        if passes == 1 and not before and self._offers["write_zeroes"] and self._zeroes_itself(self.zero_in_place):
            return "zeroed"
        zeroes = memoryview(mmap.mmap(-1, WRITE_STEP, mmap.MAP_PRIVATE))
        for number in range(before, before + passes):
            for offset, length in self._steps(WRITE_STEP, number, before + passes):
                self._write_aligned(offset, zeroes[:length])
            os.fsync(self._descriptor)
        return self._verified("zeroed", sample_places(self._size))

    def _shred(self, passes: int) -> str:
        for number in range(passes):
            for offset, length in self._steps(WRITE_STEP, number, passes + 1):
                self._write(offset, os.urandom(length))
            os.fsync(self._descriptor)
        level = self._zero(1, before=passes)
        return "shredded" if passes else level

    def _erase_signatures(self) -> str:
        """It first discards the whole device, as mkfs does, but does not rely on that."""
        with suppress(OSError):
            for offset, length in self._steps(COMMAND_STEP) if self._offers["discard"] else ():
                self.discard(offset, length)
        places = signature_places(self._size)
        for offset, length in places:
            self._tick(None)
            self._write(offset, bytes(length))
        return self._verified("signatures", places)

    def _verified(self, level: str, places: Places) -> str:
        if not self.reads_as_zero(places):
            raise WipeError("the device does not read back the zeroes that were written; replace the disk")
        return level

    def _steps(self, step: int, number: int = 0, passes: int = 1) -> Iterator[tuple[int, int]]:
        for offset in range(0, self._size, step):
            self._tick((number + offset / self._size) / passes)
            yield offset, min(step, self._size - offset)

    def _write(self, offset: int, data: bytes) -> None:
        with mmap.mmap(-1, len(data)) as aligned:
            aligned.write(data)
            self._write_aligned(offset, aligned)

    def _write_aligned(self, offset: int, data: mmap.mmap | memoryview) -> None:
        if os.pwrite(self._descriptor, data, offset) != len(data):
            raise WipeError(f"a write at byte {offset} fell short; check the disk")
