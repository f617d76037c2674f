"""One try at a wipe, from its lock to its verification. The agent and a Job both run this."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from agent.destroy import checks, keys, live_check
from agent.destroy.custom_cleaner import run_cleaner
from agent.destroy.device import DeviceWiper
from agent.destroy.filesystem import finish_filesystem, restore_top_folder, unprotect, wipe_filesystem
from agent.destroy.stacks import deactivate_holders, forget_partitions
from agent.destroy.sweep import SweepSettings
from agent.ledger.locks import CheckpointFile, Report, WipeLock
from agent.model.volume import BLOCK, Volume
from agent.model.wipe import (
    CUSTOM_AND_NOT_ZERO,
    CUSTOM_AND_ZERO,
    FSCLEAN,
    KEY_DESTROYED,
    BuiltIn,
    Refused,
    Stopped,
    Tick,
    WipeError,
    WipeRequest,
)
from agent.operations import Control
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.errors import ApiError

IDENTITY_INTERVAL = 1.0


def wipe_volume(
    descriptor: int, volume: Volume, cleaner: BuiltIn | None, tick: Tick, settings: SweepSettings | None = None
) -> str:
    """Destroys the data, with no check of its own. Returns the level that it has verified."""
    if volume.kind == BLOCK:
        return DeviceWiper(descriptor, volume, tick, settings).wipe(cleaner)
    if cleaner and cleaner.name != FSCLEAN:
        raise WipeError(f"{cleaner.name} cleans devices, and this is a mount; change filesystemCleanerCommand")
    return wipe_filesystem(descriptor, tick)


class WipeAttempt:
    """`notice` must be hearing of the PV's changes before `perform` is called."""

    def __init__(
        self, request: WipeRequest, api: Api, state_dir: Path, others: Callable[[], Iterable[WipeRequest]] = tuple
    ) -> None:
        """`others` gives the node's other wipes that are due."""
        self.request = request
        self.lock = WipeLock(state_dir, request.identity)
        self.control = Control(api.clock, request.timeout)
        self._tick = self.control.tick
        self._identity_checked = self.control.started
        self._api = api
        self._state_dir = state_dir
        self._others = others
        self._encrypted = request.slice if request.slice and request.slice.encrypted else None
        self._destroying = False

    def perform(self, may_begin: Callable[[], bool] = lambda: True) -> str:
        """Returns the level that was achieved."""
        request = self.request
        with self._locked() as lock:
            if level := self.lock.read_report(request.release).level:
                return level  # a Job finished it, or this agent did just before a crash
            self._check()
            if not may_begin():
                raise Stopped("this process no longer leads")
            if self._encrypted:
                self._tick(None)
                self._destroying = True
                keys.replace_key(self._state_dir, self._encrypted, request.crypt_queues)
                # The class's own cleaner then works through the new key, so that what it leaves can be read.
                level = f"{KEY_DESTROYED}, then {self._run_cleaner(lock)}" if request.command else KEY_DESTROYED
            else:
                level = self._run_cleaner(lock)
            self._tick(None)
            self.lock.write_report(Report(request.release, level=level))
            return level

    def check(self) -> None:
        """Only the checks, for a wipe that a Job is to do."""
        with self._locked():
            self._check()

    def notice(self, change: Change[PersistentVolume]) -> None:
        if change.key != self.request.pv_name or (self.request.pv_deleted and not change.new):
            return
        pv = change.new or change.final
        if pv is None or not self.request.allowed_by(pv):
            self.control.stop("its PV was rebound, retained or replaced")
        elif change.new is None and pv.finalizers and not pv.deleting:
            self.control.stop("its PV lost the agent's label, so the agent would not notice a change to it")

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Holds the volume's lock, and turns every error into a WipeError."""
        try:
            with self.lock.held() as lock:
                yield lock
        except (Refused, ApiError, OSError) as error:
            told = str(error)
            if isinstance(error, OSError):
                where = f' at "{error.filename}"' if error.filename else ""
                told = f"{error.strerror}{where}; check the disk, and the kernel's log on the node"
            refusal = type(error) if isinstance(error, Refused) else Refused
            raise (WipeError if self._destroying else refusal)(told) from None

    def _check(self) -> None:
        if self._encrypted and keys.is_closed(self._encrypted):  # it has no key, or an earlier try was cut short
            with keys.the_logical_volume(self._encrypted, os.O_RDONLY):
                live_check.before_wipe(self._api, self.request)
            return
        self._free_the_device()
        with self._open():
            live_check.before_wipe(self._api, self.request)

    # The model test replaces this, `_open`, `_wipe` and `_make_like_new`: all that touches a drive in a built-in wipe.
    def _free_the_device(self) -> None:
        if self.request.kind == BLOCK:
            deactivate_holders(self._api, self.request, self._others())

    def _open(self, exclusive: bool = True, write: bool = False) -> AbstractContextManager[tuple[int, Volume]]:
        return checks.the_recorded_volume(self.request, exclusive, write)

    def _run_cleaner(self, lock: int) -> str:
        command = self.request.command
        cleaner = BuiltIn.parse(command) if command else None
        return self._run_custom(command, lock) if command and cleaner is None else self._run_built_in(cleaner)

    def _run_built_in(self, cleaner: BuiltIn | None) -> str:
        with self._open(write=True) as (descriptor, volume):
            self._tick(0 if volume.kind == BLOCK else None)
            self._destroying = True
            level = self._wipe(descriptor, volume, cleaner)
        with self._open(exclusive=False) as (descriptor, volume):  # it must still be in its place
            self._make_like_new(descriptor, volume)
            return level

    def _wipe(self, descriptor: int, volume: Volume, cleaner: BuiltIn | None) -> str:
        request = self.request
        settings = SweepSettings(
            rate=request.rate,
            state_dir=self._state_dir,
            checkpoints=None if request.shared else CheckpointFile(self._state_dir, request.identity),
            wipe=f"{request.release} {cleaner}",
            clock=self._api.clock,
        )
        return wipe_volume(descriptor, volume, cleaner, self._tick, settings)

    def _run_custom(self, command: tuple[str, ...], lock: int) -> str:
        """The device is closed meanwhile, or the cleaner could not have it exclusively."""
        self._tick_and_identify(None)
        with self._open(write=True) as (descriptor, volume):
            if volume.kind == BLOCK:
                DeviceWiper(descriptor, volume, self._tick).mark_unfinished()
            else:
                unprotect(descriptor)
        self._destroying = True
        variable = "LOCAL_PV_BLKDEVICE" if self.request.kind == BLOCK else "LOCAL_PV_FILESYSTEM"
        run_cleaner(
            command,
            {variable: self.request.path},
            lock,
            self._tick_and_identify,
            shares_drives=bool(self.request.slice),
        )
        with self._open(exclusive=False, write=True) as (descriptor, volume):
            if volume.kind == BLOCK:
                if (wiper := DeviceWiper(descriptor, volume, self._tick)).is_marked_unfinished():
                    wiper.clear_last_page()
                level = CUSTOM_AND_ZERO if wiper.reads_as_zero() else CUSTOM_AND_NOT_ZERO
            else:
                level = finish_filesystem(descriptor, "custom")
            self._make_like_new(descriptor, volume)
            return level

    def _make_like_new(self, descriptor: int, volume: Volume) -> None:
        if volume.kind == BLOCK:
            forget_partitions(descriptor, volume)
        elif self.request.top_folder:
            restore_top_folder(descriptor, self.request.top_folder)

    def _tick_and_identify(self, progress: float | None) -> None:
        self._tick(progress)
        if (now := self._api.clock.monotonic()) - self._identity_checked > IDENTITY_INTERVAL:
            self._identity_checked = now
            checks.path_still_leads_to_it(self.request)
