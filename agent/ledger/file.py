"""The ledger file: replaced atomically, and synced before the step that it protects."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import structlog
from pydantic import TypeAdapter

from agent.ledger.migrations import FORMAT, MIGRATIONS
from agent.model.lifecycle import History, Record
from common.runtime.clock import Clock

log = structlog.get_logger()

FILE = "ledger.json"
SET_ASIDE = "ledger.unreadable-"
LEAST_ROOM = 16 * 1024


class LedgerError(Exception):
    """The ledger cannot be used, and nothing that depends on it may happen."""


class Ledger:
    """Call `load`, then replace `history` and call `save`. Only the holder of the state folder's lock may do so.

    A wipe may be what frees the state folder's disk, so saving must work when that is full. The ledger and a spare
    file are therefore padded with spaces, and take turns: each save overwrites the spare, and then swaps the two.
    """

    def __init__(self, folder: Path, clock: Clock) -> None:
        self.history = History()
        self.problem = ""
        self._folder = folder
        self._file = folder / FILE
        self._spare = folder / "ledger.spare"
        self._clock = clock
        self._saved: History | None = None
        self._encoded: dict[str, tuple[Record, str]] = {}  # by identity: a record, and its member of the JSON object

    def load(self) -> None:
        try:
            found, history = self._parse(data := self._file.read_bytes())
        except FileNotFoundError:
            return
        except (OSError, ValueError, RecursionError) as error:
            self._set_aside(error)
            return
        if found < FORMAT:
            self._keep_copy(found, data)
        self.history = history

    def read(self) -> History:
        """What is on disk, in today's format. Anyone may call this."""
        return self._parse(self._file.read_bytes())[1]

    @property
    def lost(self) -> str:
        """The name of a ledger that was set aside. While one is there, the agent's history has a hole."""
        try:
            return next((name for name in os.listdir(self._folder) if name.startswith(SET_ASIDE)), "")
        except OSError:
            return SET_ASIDE

    def save(self) -> bool:
        """Whether `history` is on disk now. If it is not, `problem` says why."""
        if self.history == self._saved:
            return True
        data = self._encode()
        try:
            if self._saved is None:
                self._sync_folder()  # if the last swap is not on disk, the spare is still the ledger there
            self._saved = None
            _overwrite(self._spare, data)
            self._swap()
        except OSError as error:
            self.problem = f"cannot write {self._file}: {error.strerror}; give the state folder room and write access"
            return False
        self._saved, self.problem = self.history, ""
        for file in (self._file, self._spare):
            _reserve_room(file, len(data))
        return True

    def _encode(self) -> bytes:
        """Records are frozen, so only those that were replaced since the last save are encoded again."""
        volumes, before = self.history.volumes, self._encoded
        self._encoded = {key: before[key] for key in volumes if key in before and before[key][0] is volumes[key]}
        changed = {key: record for key, record in volumes.items() if key not in self._encoded}
        document = _adapter().dump_python(replace(self.history, volumes=changed), mode="json")
        for (key, record), fields in zip(changed.items(), document.pop("volumes").values(), strict=True):
            self._encoded[key] = record, f"{json.dumps(key)}: {json.dumps(fields)}"
        members = ", ".join(self._encoded[key][1] for key in volumes)
        return f'{{"format": {FORMAT}, "volumes": {{{members}}}, {json.dumps(document).removeprefix("{")}'.encode()

    def _parse(self, data: bytes) -> tuple[int, History]:
        """The format that was found, and the contents. A field that this release does not know is left out."""
        document = json.loads(data)
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise LedgerError(f"{self._file} has format {found}, from a later release; run that release again")
        if not isinstance(found, int) or found not in (*MIGRATIONS, FORMAT):
            raise ValueError("it is not a ledger")
        try:
            for step in range(found, FORMAT):
                document = MIGRATIONS[step](document)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a ledger of format {found}: {error!r}") from None
        if "volumes" not in document:
            raise ValueError("it has no volumes")
        return found, _adapter().validate_python(document)

    def _swap(self) -> None:
        """The second name keeps the old ledger's blocks, which become the next spare."""
        old = self._folder / "ledger.old"
        old.unlink(missing_ok=True)
        with suppress(OSError):  # there is no ledger yet, or no room for a name
            os.link(self._file, old)
        self._spare.replace(self._file)
        with suppress(FileNotFoundError):
            old.rename(self._spare)
        self._sync_folder()

    def _keep_copy(self, found: int, data: bytes) -> None:
        copy = self._folder / f"ledger.format-{found}.json"
        try:
            _overwrite(copy, data)
            os.truncate(copy, len(data))
            self._sync_folder()
        except OSError as error:
            raise LedgerError(
                f"cannot write {copy} before migrating the ledger: {error.strerror}; "
                "give the state folder room and write access"
            ) from None
        log.info("migrating the ledger", from_format=found, to_format=FORMAT, copy=str(copy))

    def _set_aside(self, cause: Exception) -> None:
        aside = self._folder / f"{SET_ASIDE}{self._clock.now():%Y%m%dT%H%M%S.%f}"
        try:
            self._file.rename(aside)
            self._sync_folder()
        except OSError as error:
            raise LedgerError(
                f"{self._file} is unreadable and cannot be set aside: {error.strerror}; "
                "give the state folder write access"
            ) from None
        log.error("the ledger is unreadable, and was set aside", to=str(aside), error=str(cause)[:300])

    def _sync_folder(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@cache
def _adapter() -> TypeAdapter[History]:
    return TypeAdapter(History)


def _overwrite(path: Path, data: bytes) -> None:
    """Writes and syncs a file without giving up its blocks. Spaces fill what is left of it."""
    path.touch()
    with path.open("r+b") as file:
        file.write(data.ljust(path.stat().st_size))
        file.flush()
        os.fsync(file.fileno())


def _reserve_room(path: Path, needed: int) -> None:
    """Pads a file so that the ledger can grow to three times its size, as it does when every volume is being wiped."""
    with suppress(OSError), path.open("ab") as file:  # the disk may be full already
        if (size := file.tell()) < max(3 * needed, LEAST_ROOM):
            file.write(b" " * (max(4 * needed, LEAST_ROOM) - size))
