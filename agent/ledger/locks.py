"""What a wipe keeps in the state folder: the lock on its volume, with a report in it, and its checkpoint.

Whatever process may still write to the volume holds the lock: the agent, a cleaner or a Job. A checkpoint is never
synced, because it counts only in the boot that made it, and the page cache outlives a process.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from agent.model.wipe import Refused
from common.contract import names
from common.runtime.frozen import frozen

REPORT_SIZE = 4096
LONGEST_ERROR = 600  # characters, of which JSON writes some as six bytes
SIZE = 512  # of a checkpoint file, which is overwritten in one call so that a kill cannot leave half of it
_SUCCESS = re.compile(rb'"level": "[^"]')


@frozen
class Report:
    """How a wipe is going. It is kept in the lock file, so it is evidence for that very volume."""

    release: str
    progress: float | None = None
    error: str = ""
    level: str = ""  # set once the wipe is finished and verified


class WipeLock:
    def __init__(self, state_dir: Path, identity: str) -> None:
        self._path = state_dir / "locks" / names.digest(identity)

    def reserve_room(self) -> None:
        """Makes the file ahead of the wipe, by when the state folder's disk may be full."""
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(b" " * (REPORT_SIZE - file.tell()))

    @contextmanager
    def held(self) -> Iterator[int]:
        """Gives the descriptor, which a child can inherit to hold the lock with us."""
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refused(f"an earlier cleaner is still running; find it with fuser {self._path}") from None
            yield file.fileno()

    def remove(self) -> None:
        """For a volume that no longer exists."""
        with suppress(OSError):
            self._path.unlink()

    def is_held(self) -> bool:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def write_report(self, report: Report) -> None:
        """A report that cannot be written costs at most another wipe, or an outdated status."""
        data = json.dumps(asdict(replace(report, error=report.error[:LONGEST_ERROR]))).encode()
        self.reserve_room()
        with suppress(OSError), self._path.open("r+b") as file:
            file.write(data.ljust(self._path.stat().st_size))

    def discard_success(self) -> None:
        """Makes sure that no report of a finished wipe is on disk, or raises OSError."""
        with suppress(FileNotFoundError):
            if not _SUCCESS.search(old := self._path.read_bytes()):
                return
            with self._path.open("r+b", buffering=0) as file:
                try:
                    file.write(b" " * len(old))
                    os.fsync(file.fileno())
                except OSError:
                    os.pwrite(file.fileno(), old, 0)  # The disk may still have it, so the next try has to find it too.
                    raise

    def read_report(self, release: str) -> Report:
        with suppress(OSError, ValueError, TypeError):
            if (report := Report(**json.loads(self._path.read_bytes()))).release == release:
                return report
        return Report(release)


@frozen(kw_only=True)
class Checkpoint:
    wipe: str  # a digest of the release, the cleaner, the device and the boot
    phase: str
    offset: int  # all before this has been done in that phase, and flushed
    seed: int  # of the places that are read back
    # The kernel's count of sectors written to the device, before and after the command that was under way.
    sectors_before: int
    sectors_after: int


class CheckpointFile:
    """Lets an interrupted wipe resume. Errors are ignored, because at worst the wipe takes longer."""

    def __init__(self, state_dir: Path, identity: str) -> None:
        self._path = state_dir / "locks" / f"{names.digest(identity)}.checkpoint"

    def read(self) -> Checkpoint | None:
        with suppress(OSError, ValueError, TypeError):
            return Checkpoint(**json.loads(self._path.read_bytes()))
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        with suppress(OSError):
            self._path.touch()
            with self._path.open("r+b", buffering=0) as file:
                file.write(json.dumps(asdict(checkpoint)).encode().ljust(SIZE))

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
