"""The ledger file: replaced atomically, and synced before the step that it protects."""

import json
import os
from pathlib import Path

import structlog
from pydantic import TypeAdapter

from agent.host.identify import opened
from agent.plan.records import FORMAT, History
from common.runtime.clock import Clock

log = structlog.get_logger()

FILE = "ledger.json"
SET_ASIDE = "ledger.unreadable-"


class LedgerError(Exception):
    """The ledger cannot be used, and nothing that depends on it may happen."""


class Ledger:
    """`load`, then change `history` and `save`. Only the holder of the state folder's lock may do so."""

    def __init__(self, folder: Path, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self._adapter = TypeAdapter(History)
        self._saved = b""
        self.history = History(FORMAT)

    def load(self) -> None:
        try:
            self.history = self.read()
        except FileNotFoundError:
            return
        except (OSError, ValueError, RecursionError) as error:
            self._set_aside(error)

    def read(self) -> History:
        """What is on disk. Anyone may call this."""
        data = (self._folder / FILE).read_bytes()
        document = json.loads(data)
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise LedgerError(f"{self._folder / FILE} has format {found}, from a later release; run that release again")
        if found != FORMAT or "disks" not in document:
            raise ValueError("it is not a ledger")
        return self._adapter.validate_json(data, extra="forbid")

    @property
    def lost(self) -> str:
        """The name of a ledger that was set aside. While one is there, the agent's history has a hole."""
        try:
            return next((name for name in os.listdir(self._folder) if name.startswith(SET_ASIDE)), "")
        except OSError:
            return SET_ASIDE

    def save(self) -> None:
        data = self._adapter.dump_json(self.history)
        if data == self._saved:
            return
        draft = self._folder / f"{FILE}.new"
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._folder / FILE)
            self._sync_folder()
        except OSError as error:
            self._saved = b""
            raise LedgerError(
                f"cannot write {self._folder / FILE}: {error.strerror}; give the state folder room and write access"
            ) from None
        self._saved = data

    def _set_aside(self, cause: Exception) -> None:
        aside = self._folder / f"{SET_ASIDE}{self._clock.now():%Y%m%dT%H%M%S.%f}"
        try:
            (self._folder / FILE).rename(aside)
            self._sync_folder()
        except OSError as error:
            raise LedgerError(
                f"{self._folder / FILE} is unreadable and cannot be set aside: {error.strerror}; "
                "give the state folder write access"
            ) from None
        log.error("the ledger is unreadable, and was set aside", to=str(aside), error=str(cause)[:300])

    def _sync_folder(self) -> None:
        with opened(str(self._folder), os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.fsync(descriptor)
