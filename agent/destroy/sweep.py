"""Goes over a device from end to end: no faster than the class allows, and from a checkpoint if that still holds.

A checkpoint holds only if the kernel has counted no write to the device but the wipe's own. That count ends with a
reboot, and misses another node's writes, so a shared volume and a node that has restarted begin again. It also misses
commands that bypass the block layer, so what a checkpoint says is zero is read back as well.
"""

import os
import random
from collections.abc import Callable, Iterator
from dataclasses import field, replace
from pathlib import Path

import structlog

from agent.destroy.neighbours import Neighbours
from agent.host.contents import is_zero_at, last_page, reads_all_zero, sample_places
from agent.host.sysfs import SECTOR, BlockDevice, attribute
from agent.ledger.locks import Checkpoint, CheckpointFile
from agent.model.volume import GIB, MIB
from agent.model.wipe import Tick
from common.contract import names
from common.runtime.clock import Clock
from common.runtime.frozen import frozen

log = structlog.get_logger()

CHECKPOINT_EVERY = 2.0
NAP = 0.1  # a wipe that waits for its rate can be stopped this often
# While another volume of its drive is busy, a wipe works for this share of the time, in steps of at most this size.
YIELDING_SHARE, YIELDING_STEP = 0.1, 8 * MIB
# A drive that only deallocates takes no time over a step. Its steps double, up to this size, while each is this quick.
LONGEST_STEP, QUICK = 16 * GIB, 0.05


@frozen(kw_only=True)
class SweepSettings:
    rate: int = 0  # bytes a second, or no limit
    checkpoints: CheckpointFile | None = None
    state_dir: Path | None = None  # With this, it yields to the other volumes of its drives.
    wipe: str = ""  # names the release and its cleaner
    clock: Clock = field(default_factory=Clock)


class Sweeper:
    def __init__(self, descriptor: int, device: BlockDevice, tick: Tick, settings: SweepSettings) -> None:
        self._descriptor = descriptor
        self._device = device
        self._tick = tick
        self._settings = settings
        self._clock = settings.clock
        self._neighbours = Neighbours(device, settings.state_dir, self._clock)
        self._flushed_at = self._clock.monotonic()
        self._takes_long = False  # a short wipe is not worth a checkpoint
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        itself = (str(device.number), attribute(device.folder, "diskseq"), str(device.size), *device.marks)
        self._wipe = names.digest(settings.wipe, boot, *itself)
        self._resume = self._checkpoint_that_holds()
        self.seed = self._resume.seed if self._resume else random.getrandbits(48)

    @property
    def resumes_at(self) -> str:
        """The phase that an earlier try had reached, until this one is back at it."""
        return self._resume.phase if self._resume else ""

    def step(self, longest: int) -> int:
        """A power of two, of about a tenth of a second's worth if there is a rate."""
        return min(longest, max(MIB, 1 << (self._settings.rate // 16).bit_length())) if self._settings.rate else longest

    def sweep(
        self,
        phase: str,
        step: int,
        command: Callable[[int, int], None],
        number: int = 0,
        of: int = 1,
        *,
        commands: int = 1,
        leaves_zeroes: bool = False,
        divisible: bool = True,
        may_grow: bool = False,
    ) -> None:
        """Gives `command` each offset and length, and then flushes. It is pass `number` of that many.

        `commands` is how many writes or discards of that whole stretch the kernel counts for each call.
        If `divisible` is false, a step is never cut into smaller ones. With `may_grow`, quick steps get longer.
        It stops short of the last page, which is to show that the device is not blank until all the rest is.
        """
        if self.resumes_at not in ("", phase):
            return
        start, self._resume = self._resume.offset if self._resume else 0, None
        if start and leaves_zeroes and not self._is_zero_before(start):
            log.info("a wipe begins again, since what it had zeroed has been written to", device=self._device.name)
            start = 0
        size, sectors = last_page(self._device.size)[0], self._sectors_written()
        done = Checkpoint(
            wipe=self._wipe, phase=phase, offset=start, seed=self.seed, sectors_before=sectors, sectors_after=sectors
        )
        with self._neighbours.announced():
            for offset, length, yields in self._steps(start, size, step, divisible, may_grow):
                self._tick((number + offset / self._device.size) / of)
                began = self._clock.monotonic()
                sectors += commands * length // SECTOR
                self._save(done, done.sectors_after, sectors)
                command(offset, length)
                if self._clock.monotonic() - self._flushed_at > CHECKPOINT_EVERY:
                    os.fsync(self._descriptor)
                    self._flushed_at, self._takes_long = self._clock.monotonic(), True
                    done = replace(done, offset=offset + length)
                done = self._save(done, sectors, sectors)
                self._pause(length, began, yields)
        os.fsync(self._descriptor)
        self.forget()  # if it now fails to read as zero, the next try has to do all of it

    def forget(self) -> None:
        if self._settings.checkpoints:
            self._settings.checkpoints.remove()

    def _steps(
        self, offset: int, end: int, step: int, divisible: bool, may_grow: bool
    ) -> Iterator[tuple[int, int, bool]]:
        """Each offset and length, and whether a neighbour is busy. Each step ends where a whole one would."""
        grown = step
        while offset < end:
            yields, began = self._neighbours.are_busy(), self._clock.monotonic()
            longest = min(step, YIELDING_STEP) if yields and divisible else grown
            length = min(longest - offset % longest, end - offset)
            yield offset, length, yields
            offset += length
            if not may_grow or yields or self._settings.rate or self._clock.monotonic() - began > QUICK:
                grown = step
            elif length == grown:
                grown = min(2 * grown, LONGEST_STEP)

    def _is_zero_before(self, offset: int) -> bool:
        """A hard disk is only sampled, since reading it takes as long as writing it again."""
        if self._device.drive.is_hard_disk:
            return all(is_zero_at(self._descriptor, *place) for place in sample_places(offset, self.seed))
        return reads_all_zero(self._descriptor, offset, lambda _: self._tick(None))

    def _save(self, done: Checkpoint, sectors_before: int, sectors_after: int) -> Checkpoint:
        done = replace(done, sectors_before=sectors_before, sectors_after=sectors_after)
        if self._takes_long and self._settings.checkpoints:
            self._settings.checkpoints.write(done)
        return done

    def _checkpoint_that_holds(self) -> Checkpoint | None:
        found = self._settings.checkpoints.read() if self._settings.checkpoints else None
        if not found or found.wipe != self._wipe:
            return None
        os.fsync(self._descriptor)  # what someone has left in the page cache counts too
        if self._sectors_written() not in (found.sectors_before, found.sectors_after):
            log.info("a wipe begins again, since something else may have written", device=self._device.name)
            return None
        log.info("a wipe goes on from its checkpoint", device=self._device.name, phase=found.phase, offset=found.offset)
        self._takes_long = True
        return found

    def _sectors_written(self) -> int:
        """With those that were discarded. If the kernel keeps no count, this never matches a checkpoint's."""
        counters = attribute(self._device.folder, "stat").split()
        return sum(map(int, (*counters[6:7], *counters[13:14])))

    def _pause(self, length: int, began: float, yields: bool) -> None:
        for_the_rate = length / self._settings.rate if self._settings.rate else 0
        for_neighbours = (self._clock.monotonic() - began) / YIELDING_SHARE if yields else 0
        until = began + max(for_the_rate, for_neighbours)
        while (left := until - self._clock.monotonic()) > 0:
            self._clock.sleep(min(left, NAP))
            self._tick(None)
