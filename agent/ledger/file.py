"""The ledger file: replaced atomically, and synced before the step that it protects."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import structlog
from pydantic import TypeAdapter

from agent.drives.record import DriveRecord
from agent.ledger.history import FORMAT, History
from agent.ledger.migrations import MIGRATIONS
from agent.model.volume import Marks
from agent.pools.record import Group
from agent.volumes.record import PvRecord, Record
from common.runtime.clock import Clock

log = structlog.get_logger()

FILE = "ledger.json"
SET_ASIDE = "ledger.unreadable-"
LEAST_ROOM = 16 * 1024
_BUFFER = 64 * 1024
_LARGE = ("volumes", "pvs", "drives", "groups")  # the fields of the history that hold records


class LedgerError(Exception):
    """The ledger cannot be used, and nothing that depends on it may happen."""


class Ledger:
    """Call `load`, then make changes and call `save`. Only the holder of the state folder's lock may do so.

    A wipe may be what frees the state folder's disk, so saving must work when that is full. The ledger and a spare
    file are therefore padded with spaces, and take turns: each save overwrites the spare, and then swaps the two.
    """

    def __init__(self, folder: Path, clock: Clock) -> None:
        self._history = History()
        self.problem = ""
        self._folder = folder
        self._file = folder / FILE
        self._spare = folder / "ledger.spare"
        self._clock = clock
        self._saved: History | None = None
        self._longest = 0  # Neither file has a longer document, unless someone else has written it.
        self._encoded: dict[str, dict[str, tuple[object, bytes]]] = {name: {} for name in _LARGE}

    @property
    def history(self) -> History:
        return self._history

    def put_pass(
        self, volumes: Mapping[str, Record], pvs: Mapping[str, PvRecord], pv_names: Iterable[str], boot_id: str
    ) -> None:
        """All the records of volumes and PVs, as a pass has left them."""
        self._history = replace(
            self._history, volumes=volumes, pvs=pvs, pv_names=tuple(pv_names), boot_id=boot_id, searched=True
        )

    def put_volumes(self, changed: Mapping[str, Record]) -> None:
        self._history = replace(self._history, volumes={**self._history.volumes, **changed})

    def put_links(self, links: Mapping[str, str]) -> None:
        self._history = replace(self._history, links=links)

    def put_owner(self, node: str, installation: str) -> None:
        self._history = replace(self._history, node=node, installation=installation)

    def put_drives(self, drives: Mapping[str, DriveRecord]) -> None:
        if drives != self._history.drives:
            self._history = replace(self._history, drives=drives)

    def put_group(self, group: Group, its_volumes: Mapping[str, Record] | None = None) -> None:
        if self._history.groups.get(group.name) != group:
            self._history = replace(self._history, groups={**self._history.groups, group.name: group})
        if its_volumes:
            self.put_volumes(its_volumes)

    def put_survivors(self, survivors: Mapping[str, tuple[Marks, ...]]) -> None:
        if survivors != self._history.survivors:
            self._history = replace(self._history, survivors=survivors)

    def forget_group(self, group: Group) -> None:
        groups = {name: each for name, each in self._history.groups.items() if name != group.name}
        self._history = replace(self._history, groups=groups)

    def forget_volumes(self, identities: Collection[str]) -> None:
        volumes = {identity: record for identity, record in self._history.volumes.items() if identity not in identities}
        self._history = replace(self._history, volumes=volumes)

    @contextmanager
    def only_if_saved(self) -> Iterator[None]:
        """The changes that are made inside are saved at once, and are taken back if that fails."""
        before = self._history
        yield
        if not self.save():
            self._history = before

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
        self._history, self._longest = history, len(data.rstrip())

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
        """Whether the history is on disk now. If it is not, `problem` says why."""
        if self._history == self._saved:
            return True
        parts = self._encode()
        length = sum(map(len, parts))
        try:
            if is_unsure := self._saved is None:
                self._sync_folder()  # if the last swap is not on disk, the spare is still the ledger there
            self._saved = None
            self._longest = max(self._longest, length)
            _overwrite(self._spare, parts, math.inf if is_unsure else self._longest)
            self._swap()
        except OSError as error:
            self.problem = f"cannot write {self._file}: {error.strerror}; give the state folder room and write access"
            return False
        self._saved, self.problem = self._history, ""
        for file in (self._file, self._spare):
            _reserve_room(file, length)
        return True

    def _encode(self) -> list[bytes]:
        """The document, in parts. A node can have thousands of records, so only those that have changed are encoded."""
        parts = [_adapter().dump_json(self._history, exclude=set(_LARGE))[:-1]]
        for name, before in self._encoded.items():
            self._encoded[name] = now = {
                key: known
                if (known := before.get(key)) and known[0] is record
                else (record, b"," + _member(name, key, record))
                for key, record in getattr(self._history, name).items()
            }
            members = [text for _, text in now.values()]
            parts += [b',"%s":{' % name.encode(), *(text[1:] for text in members[:1]), *members[1:], b"}"]
        return [*parts, b"}"]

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
        return found, _adapter().validate_python(document | {"format": FORMAT})

    def _swap(self) -> None:
        """Makes the spare the ledger. A hard link keeps the old ledger's disk blocks, which become the next spare."""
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
            _overwrite(copy, [data], math.inf)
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


def _member(name: str, key: str, record: object) -> bytes:
    """`"key":record`, as it stands in the JSON of the history's field of that name."""
    alone: dict[str, Any] = {name: {key: record}}
    return _adapter().dump_json(History(**alone), include={name})[len(f'{{"{name}":{{') : -2]


def _overwrite(path: Path, parts: Iterable[bytes], old_length: float) -> None:
    """Writes and syncs a file without giving up its blocks. Spaces fill what is left of it.

    Beyond `old_length`, it stops at the first page of spaces. After a failed sync, old spaces may be in the page cache
    alone, so that length is then infinite.
    """
    path.touch()
    with path.open("r+b", buffering=_BUFFER) as file:
        used = length = sum(map(file.write, parts))
        while (page := file.read(LEAST_ROOM)) and (used < old_length or page != b" " * len(page)):
            used += len(page)
        file.seek(length)
        file.writelines(_spaces(used - length))
        file.flush()
        os.fsync(file.fileno())


def _reserve_room(path: Path, needed: int) -> None:
    """Pads a file so that the ledger can grow to three times its size, as it does when every volume is being wiped."""
    with suppress(OSError), path.open("ab") as file:  # the disk may be full already
        if (size := file.tell()) < max(3 * needed, LEAST_ROOM):
            file.writelines(_spaces(max(4 * needed, LEAST_ROOM) - size))


def _spaces(count: int) -> Iterator[bytes]:
    return (b" " * min(_BUFFER, count - done) for done in range(0, count, _BUFFER))
