"""One wipe from its lock to its verification. The agent and a Job both run this."""

import threading
from collections.abc import Callable
from pathlib import Path

from agent.host.disk import BLOCK, Disk, NotAVolume
from agent.host.identify import open_disk
from agent.wipe import builtin, checks
from agent.wipe.builtin import BuiltIn
from agent.wipe.command import run_cleaner
from agent.wipe.device import Device
from agent.wipe.filesystem import finish_filesystem, wipe_filesystem
from agent.wipe.lock import DiskLock, Report
from agent.wipe.order import Order, Refused, Stopped, Tick, WipeError
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.errors import ApiError

IDENTITY_INTERVAL = 1.0


class Attempt:
    """`notice` must be hearing of the PV's changes before `perform` is called."""

    def __init__(self, order: Order, api: Api, state_dir: Path) -> None:
        self.order = order
        self.lock = DiskLock(state_dir, order.identity)
        self.started = api.clock.monotonic()
        self.progress: float | None = None
        self._api = api
        self._clock = api.clock
        self._stop_reason = ""
        self._stopped = threading.Event()
        self._identity_checked = self.started

    @property
    def overdue(self) -> str:
        late = self.order.timeout and self._clock.monotonic() - self.started > self.order.timeout
        return (
            f"it took longer than wipeTimeout ({self.order.timeout:g} s); raise that, or check the disk" if late else ""
        )

    def stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._stopped.set()

    def notice(self, change: Change[PersistentVolume]) -> None:
        if change.key != self.order.pv_name or (self.order.pv_deleted and not change.new):
            return
        pv = change.new or change.final
        if pv is None or not self.order.allowed_by(pv):
            self.stop("its PV was rebound, retained or replaced")
        elif change.new is None and pv.finalizers and not pv.deleting:
            self.stop("its PV lost the agent's label, so a change to it would go unheard")

    def check(self) -> None:
        """Only the checks, for a wipe that a Job is to do."""
        self._guarded(self._check)

    def perform(self, may_begin: Callable[[], bool] = lambda: True) -> str:
        """The level that was achieved."""
        return self._guarded(lambda lock: self._wipe(lock, may_begin))

    def _guarded(self, work: Callable[[int], str]) -> str:
        try:
            with self.lock.held() as lock:
                return work(lock)
        except ApiError as error:
            raise Refused(str(error)) from None
        except OSError as error:
            where = f' at "{error.filename}"' if error.filename else ""
            raise WipeError(f"{error.strerror}{where}; check the disk, and the kernel's log on the node") from None

    def _check(self, _lock: int) -> str:
        with checks.the_recorded_disk(self.order):
            checks.ask_server(self._api, self.order)
        return ""

    def _wipe(self, lock: int, may_begin: Callable[[], bool]) -> str:
        order = self.order
        if level := self.lock.read_report(order.release).level:
            return level  # a Job finished it, or we did just before a crash
        cleaner = BuiltIn.parse(order.command) if order.command else None
        custom = order.command if cleaner is None else None
        self._check(lock)
        if not may_begin():
            raise Stopped("this process no longer leads")
        if custom:  # with the device closed, or the cleaner could not have it exclusively
            self._tick_and_look(None)
            variable = "LOCAL_PV_BLKDEVICE" if order.kind == BLOCK else "LOCAL_PV_FILESYSTEM"
            run_cleaner(custom, {variable: order.path}, lock, self._tick_and_look)
        else:
            with checks.the_recorded_disk(order, write=True) as (descriptor, disk):
                self._tick(0 if disk.kind == BLOCK else None)
                level = wipe_disk(descriptor, disk, cleaner, self._tick)
        with checks.the_recorded_disk(order, exclusive=False) as (descriptor, disk):  # it must still be in its place
            if custom and disk.kind == BLOCK:
                zero = Device(descriptor, disk, self._tick).reads_as_zero()
                level = f"custom ({'reads' if zero else 'does not read'} as zero)"
            elif custom:
                level = finish_filesystem(descriptor, "custom")
        self._tick(None)
        self.lock.write_report(Report(order.release, level=level))
        return level

    def _tick(self, progress: float | None) -> None:
        if self._stopped.is_set():
            raise Stopped(self._stop_reason)
        if overdue := self.overdue:
            raise WipeError(overdue)
        if progress is not None:
            self.progress = progress

    def _tick_and_look(self, progress: float | None) -> None:
        """A cleaner goes by path, so it must not go on once that leads to another disk."""
        self._tick(progress)
        if self._clock.monotonic() - self._identity_checked > IDENTITY_INTERVAL:
            self._identity_checked = self._clock.monotonic()
            try:
                with open_disk(self.order.path) as (_, disk):
                    changed = disk.identity != self.order.identity
            except (OSError, NotAVolume):
                changed = self.order.kind != BLOCK  # a device may drop out while it formats itself
            if changed:
                raise Refused(f"{self.order.host_path} stopped being the released disk during the wipe")


def wipe_disk(descriptor: int, disk: Disk, cleaner: BuiltIn | None, tick: Tick) -> str:
    if disk.kind == BLOCK:
        return Device(descriptor, disk, tick).wipe(cleaner)
    if cleaner and cleaner.name != builtin.FILESYSTEM:
        raise WipeError(f"{cleaner.name} cleans devices, and this is a mount; change filesystemCleanerCommand")
    return wipe_filesystem(descriptor, tick)
