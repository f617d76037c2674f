"""Wiping a block device through an open descriptor. Each method returns the level that it has verified.

A device that is moved in mid-wipe must not pass for blank where no ledger knows of it. So its last page is made to
hold something before anything else is written, and is the last to be cleared.
"""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from agent.destroy.sweep import Sweeper, SweepSettings
from agent.host.contents import (
    PAGE,
    PIECE,
    ends,
    is_zero,
    is_zero_at,
    last_page,
    pieces,
    read_at,
    reads_all_zero,
    sample_places,
    signature_places,
)
from agent.host.sysfs import Sysfs, attribute
from agent.model.volume import MIB, Volume
from agent.model.wipe import FSCLEAN, BuiltIn, Tick, WipeError

WRITE_STEP = 8 * MIB  # a wipe can stop, and report, between steps
RANDOM_STEP = MIB // 2  # each wipe that runs needs this much memory
COMMAND_STEP = 256 * MIB
TIMED_STRETCH = 32 * MIB
_BLKDISCARD = 0x1277
# Two modes of fallocate, each with KEEP_SIZE, that send the device's own write-zeroes command.
_MAY_UNMAP, _KEEP_MAPPED = 0x03, 0x11
_UNFINISHED = b"a wipe of this device began and has not finished\n".ljust(64)

Places = list[tuple[int, int]]  # offsets and lengths


class DeviceWiper:
    def __init__(self, descriptor: int, volume: Volume, tick: Tick, settings: SweepSettings | None = None) -> None:
        self._descriptor = descriptor
        self._size = volume.size
        self._tick = tick
        if not (device := Sysfs().by_number(volume.device)) or device.size != volume.size:
            raise WipeError("the device has just gone, or changed its size; check the disk")
        settings = settings or SweepSettings()
        self._clock = settings.clock
        self._sweeper = Sweeper(descriptor, device, tick, settings)
        self._offers = {
            command: attribute(device.queue, f"{command}_max_bytes") not in ("", "0")
            for command in ("discard", "write_zeroes")
        }

    def wipe(self, cleaner: BuiltIn | None) -> str:
        if cleaner and cleaner.name == FSCLEAN:
            raise WipeError(f"{cleaner.name} cleans filesystems, and this is a device; change blockCleanerCommand")
        self.mark_unfinished()
        match cleaner:
            case None if all(self._offers.values()) and self._zeroes_and_deallocates():
                return "zeroed"
            case None | BuiltIn("blkdiscard.sh"):
                return "discarded" if self._offers["discard"] and self._discards_to_zero() else self._zero(1)
            case BuiltIn("dd_zero.sh", passes):
                return self._zero(passes)
            case BuiltIn("shred.sh", passes):
                return self._shred(passes)
        return self._erase_signatures()

    def mark_unfinished(self) -> None:
        """A last page that has data already is left as it is, so this destroys nothing."""
        if is_zero_at(self._descriptor, *last_page(self._size)):
            self._fill(*last_page(self._size), _UNFINISHED)
            os.fsync(self._descriptor)

    def is_marked_unfinished(self) -> bool:
        offset, length = last_page(self._size)
        return read_at(self._descriptor, offset, length) == _UNFINISHED * (length // len(_UNFINISHED))

    def clear_last_page(self) -> None:
        os.fsync(self._descriptor)
        self._fill(*last_page(self._size), b"\0")
        os.fsync(self._descriptor)

    def zero(self) -> None:
        """All of it, by its own write-zeroes command if that works."""
        self.mark_unfinished()
        self._zero(1)

    def clear_ends(self) -> None:
        """Leaves no partition table or signature there, but the mark of an unfinished wipe."""
        self._fill(*last_page(self._size), _UNFINISHED)
        os.fsync(self._descriptor)
        self._zero_short_of_last_page(ends(self._size))
        os.fsync(self._descriptor)

    def reads_as_zero(self, places: Places | None = None) -> bool:
        os.fsync(self._descriptor)
        for _, piece in pieces(self._descriptor, self._samples() if places is None else places):
            self._tick(None)
            if not is_zero(piece):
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

    def _zeroes_and_deallocates(self) -> bool:
        """For a device with both commands. Both ways leave zeroes, and discard wherever that keeps them."""
        if self._writes_zeroes_slowly():
            return self._zeroes_itself("unmap", self._discard_and_read_back)
        return self._zeroes_itself("unmap", self._write_zeroes_and_discard, commands=2)

    def _writes_zeroes_slowly(self) -> bool:
        """Write-zeroes either deallocates, or writes every block, as on NVMe under Linux 6.1. No attribute tells which.

        So it is timed on the start of the device. If it is slower than reading, it is writing.
        """
        if self._size < 4 * TIMED_STRETCH:
            return False
        try:
            began = self._clock.monotonic()
            self.write_zeroes_command(0, TIMED_STRETCH)
            written = self._clock.monotonic()
            is_zero_at(self._descriptor, 0, TIMED_STRETCH)
        except OSError:
            return False
        return written - began > self._clock.monotonic() - written

    def _discard_and_read_back(self, offset: int, length: int) -> None:
        """A discard is only a hint, so every byte is read."""
        self.discard(offset, length)
        if not reads_all_zero(self._descriptor, length, lambda _: self._tick(None), start=offset):
            self.write_zeroes_command(offset, length)

    def _write_zeroes_and_discard(self, offset: int, length: int) -> None:
        """On some drives, discarded space reads as all ones or as noise. It is then zeroed again."""
        self.write_zeroes_command(offset, length)
        with suppress(OSError):
            self.discard(offset, length)
        pages = (0, length // 2 // PAGE * PAGE, last_page(length)[0])
        if not all(is_zero_at(self._descriptor, offset + at, min(PAGE, length - at)) for at in pages):
            self.write_zeroes_command(offset, length)

    def _zeroes_itself(self, phase: str, command: Callable[[int, int], None], commands: int = 1) -> bool:
        """The command is binding, so a few marks are enough to catch a device that ignores it."""
        _, _, *between_the_ends = places = self._samples()
        return self._command_zeroes(phase, command, places, marked=between_the_ends[::32], commands=commands)

    def _discards_to_zero(self) -> bool:
        """A discard is only a hint, and a device may keep any part."""
        places, step = self._samples(), self._sweeper.step(COMMAND_STEP)
        if self._size >= step + PAGE:  # thin volumes and RAID keep a chunk that two commands each cover in part
            places.append((step - PAGE, 2 * PAGE))
        return self._command_zeroes("discard", self.discard, places, marked=places)

    def _command_zeroes(
        self, phase: str, command: Callable[[int, int], None], places: Places, marked: Places, commands: int = 1
    ) -> bool:
        """Marks make sure that places that are read back afterwards did hold data."""
        if self._sweeper.resumes_at not in ("", phase):
            return False  # an earlier try found that it does not
        for offset, length in () if self._sweeper.resumes_at else marked:
            self._tick(None)
            self._fill(offset, length, b"\xa5")
        os.fsync(self._descriptor)
        # Some devices drop only whole chunks, so the last page goes with all of the last step, once the rest is zero.
        step = self._sweeper.step(COMMAND_STEP)
        last_step = last_page(self._size)[0] // step * step
        before = [place for place in places if sum(place) <= last_step]
        try:
            # The samples cover the seam between two whole steps of a discard, and would miss those of smaller ones.
            divisible, may_grow = phase != "discard", command == self._write_zeroes_and_discard
            self._sweeper.sweep(
                phase, step, command, commands=commands, leaves_zeroes=True, divisible=divisible, may_grow=may_grow
            )
            if self.reads_as_zero(before):
                command(last_step, self._size - last_step)
                if self.reads_as_zero([place for place in places if sum(place) > last_step]):
                    return True
        except OSError:
            pass  # some devices offer what they cannot do. One that is really broken fails the writes too
        self.mark_unfinished()
        return False

    def _zero(self, passes: int, before: int = 0) -> str:
        """This leaves every block mapped, as dd does."""
        by_command = passes == 1 and not before and self._offers["write_zeroes"]
        if by_command and self._zeroes_itself("zero in place", self.zero_in_place):
            return "zeroed"
        zeroes = memoryview(mmap.mmap(-1, WRITE_STEP, mmap.MAP_PRIVATE))  # pages that are only read take no memory

        def write(offset: int, length: int) -> None:
            self._write(offset, zeroes[:length])

        for number in range(before, before + passes):
            self._sweeper.sweep(
                f"pass {number}", self._sweeper.step(WRITE_STEP), write, number, before + passes, leaves_zeroes=True
            )
        return self._verified("zeroed", self._samples())

    def _shred(self, passes: int) -> str:
        noise = memoryview(mmap.mmap(-1, RANDOM_STEP))
        with open("/dev/urandom", "rb") as source:

            def write(offset: int, length: int) -> None:
                source.readinto(noise[:length])
                self._write(offset, noise[:length])

            for number in range(passes):
                self._sweeper.sweep(f"pass {number}", RANDOM_STEP, write, number, passes + 1)
                if not self._sweeper.resumes_at:
                    write(*last_page(self._size))
        level = self._zero(1, before=passes)
        return "shredded" if passes else level

    def _erase_signatures(self) -> str:
        """It first discards the whole device, as mkfs does, but does not rely on that."""
        with suppress(OSError):
            if self._offers["discard"]:
                self._sweeper.sweep("discard", self._sweeper.step(COMMAND_STEP), self.discard)
        places = signature_places(self._size)
        self._zero_short_of_last_page(places)
        return self._verified("signatures", places)

    def _zero_short_of_last_page(self, places: Places) -> None:
        for offset, length in places:
            self._tick(None)
            if (length := min(length, last_page(self._size)[0] - offset)) > 0:
                self._fill(offset, length, b"\0")

    def _verified(self, level: str, places: Places) -> str:
        if self._sweeper.resumes_at:
            self._sweeper.forget()
            raise WipeError("the device no longer offers the command that this wipe began with, so it begins again")
        self.clear_last_page()
        if not self.reads_as_zero(places):
            self.mark_unfinished()
            raise WipeError("the device does not read back the zeroes that were written; replace the disk")
        return level

    def _samples(self) -> Places:
        return sample_places(self._size, self._sweeper.seed)

    def _fill(self, offset: int, length: int, pattern: bytes) -> None:
        with mmap.mmap(-1, min(length, PIECE)) as aligned:
            aligned.write(pattern * (len(aligned) // len(pattern)))
            for at in range(0, length, PIECE):
                with memoryview(aligned)[: length - at] as piece:
                    self._write(offset + at, piece)

    def _write(self, offset: int, aligned: memoryview) -> None:
        if os.pwrite(self._descriptor, aligned, offset) != len(aligned):
            raise WipeError(f"a write at byte {offset} fell short; check the disk")
