"""Wiping a block device through an open descriptor. Each method returns the level that it has verified."""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from agent.destroy.sweep import Sweeper, SweepSettings
from agent.host.contents import PAGE, PIECE, ends, is_zero_at, sample_places, signature_places
from agent.host.sysfs import Sysfs, attribute
from agent.model.cleaners import BuiltIn
from agent.model.volume import MIB, Volume
from agent.model.wipe import Tick, WipeError

WRITE_STEP = 8 * MIB  # a wipe can stop, and report, between steps
RANDOM_STEP = MIB // 2  # each wipe that runs needs this much memory
COMMAND_STEP = 256 * MIB
_BLKDISCARD = 0x1277
# Two modes of fallocate, each with KEEP_SIZE, that send the device's own write-zeroes command.
_MAY_UNMAP, _KEEP_MAPPED = 0x03, 0x11

Places = list[tuple[int, int]]  # offsets and lengths


class DeviceWiper:
    def __init__(self, descriptor: int, volume: Volume, tick: Tick, settings: SweepSettings | None = None) -> None:
        self._descriptor = descriptor
        self._size = volume.size
        self._tick = tick
        if not (device := Sysfs().by_number(volume.device)) or device.size != volume.size:
            raise WipeError("the device has just gone, or changed its size; check the disk")
        self._sweeper = Sweeper(descriptor, device, tick, settings or SweepSettings())
        self._offers = {
            command: attribute(device.queue, f"{command}_max_bytes") not in ("", "0")
            for command in ("discard", "write_zeroes")
        }

    def wipe(self, cleaner: BuiltIn | None) -> str:
        match cleaner:
            case None if all(self._offers.values()) and self._zeroes_itself("unmap", self.write_zeroes_command):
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
            self._fill(offset, length, b"\0")
        os.fsync(self._descriptor)

    def reads_as_zero(self, places: Places | None = None) -> bool:
        os.fsync(self._descriptor)
        for place in places or self._samples():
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

    def _zeroes_itself(self, phase: str, command: Callable[[int, int], None]) -> bool:
        """The command is binding, so a few marks are enough to catch a device that ignores it."""
        _, _, *between_the_ends = places = self._samples()
        return self._command_zeroes(phase, command, places, marked=between_the_ends[::32])

    def _discards_to_zero(self) -> bool:
        """A discard is only a hint, and a device may keep any part."""
        places, step = self._samples(), self._sweeper.step(COMMAND_STEP)
        if self._size >= step + PAGE:  # thin volumes and RAID keep a chunk that two commands each cover in part
            places.append((step - PAGE, 2 * PAGE))
        return self._command_zeroes("discard", self.discard, places, marked=places)

    def _command_zeroes(self, phase: str, command: Callable[[int, int], None], places: Places, marked: Places) -> bool:
        """Marks make sure that places that are read back afterwards did hold data."""
        if self._sweeper.resumes_at not in ("", phase):
            return False  # an earlier try found that it does not
        for offset, length in () if self._sweeper.resumes_at else marked:
            self._tick(None)
            self._fill(offset, length, b"\xa5")
        os.fsync(self._descriptor)
        try:
            self._sweeper.sweep(phase, self._sweeper.step(COMMAND_STEP), command)
        except OSError:
            return False  # some devices offer what they cannot do. One that is really broken fails the writes too
        return self.reads_as_zero(places)

    def _zero(self, passes: int, before: int = 0) -> str:
        """This leaves every block mapped, as dd does."""
        by_command = passes == 1 and not before and self._offers["write_zeroes"]
        if by_command and self._zeroes_itself("zero in place", self.zero_in_place):
            return "zeroed"
        zeroes = memoryview(mmap.mmap(-1, WRITE_STEP, mmap.MAP_PRIVATE))  # pages that are only read take no memory

        def write(offset: int, length: int) -> None:
            self._write(offset, zeroes[:length])

        for number in range(before, before + passes):
            self._sweeper.sweep(f"pass {number}", self._sweeper.step(WRITE_STEP), write, number, before + passes)
        return self._verified("zeroed", self._samples())

    def _shred(self, passes: int) -> str:
        noise = memoryview(mmap.mmap(-1, RANDOM_STEP))
        with open("/dev/urandom", "rb") as source:

            def write(offset: int, length: int) -> None:
                source.readinto(noise[:length])
                self._write(offset, noise[:length])

            for number in range(passes):
                self._sweeper.sweep(f"pass {number}", RANDOM_STEP, write, number, passes + 1)
        level = self._zero(1, before=passes)
        return "shredded" if passes else level

    def _erase_signatures(self) -> str:
        """It first discards the whole device, as mkfs does, but does not rely on that."""
        with suppress(OSError):
            if self._offers["discard"]:
                self._sweeper.sweep("discard", self._sweeper.step(COMMAND_STEP), self.discard)
        places = signature_places(self._size)
        for offset, length in places:
            self._tick(None)
            self._fill(offset, length, b"\0")
        return self._verified("signatures", places)

    def _verified(self, level: str, places: Places) -> str:
        if self._sweeper.resumes_at:
            self._sweeper.forget()
            raise WipeError("the device no longer offers the command that this wipe began with, so it begins again")
        if not self.reads_as_zero(places):
            raise WipeError("the device does not read back the zeroes that were written; replace the disk")
        return level

    def _samples(self) -> Places:
        return sample_places(self._size, self._sweeper.seed)

    def _fill(self, offset: int, length: int, byte: bytes) -> None:
        with mmap.mmap(-1, min(length, PIECE)) as aligned:
            aligned.write(byte * len(aligned))
            for at in range(0, length, PIECE):
                with memoryview(aligned)[: length - at] as piece:
                    self._write(offset + at, piece)

    def _write(self, offset: int, aligned: memoryview) -> None:
        if os.pwrite(self._descriptor, aligned, offset) != len(aligned):
            raise WipeError(f"a write at byte {offset} fell short; check the disk")
