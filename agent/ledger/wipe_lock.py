"""The lock on one volume. Whatever process may still write to the volume holds it: the agent, a cleaner or a Job."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from agent.model.wipe import Refused
from common.contract import names

REPORT_SIZE = 4096
LONGEST_ERROR = 600  # characters, of which JSON writes some as six bytes


@dataclass(frozen=True, slots=True)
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
        """A report that cannot be written costs at most another wipe."""
        data = json.dumps(asdict(replace(report, error=report.error[:LONGEST_ERROR]))).encode()
        self.reserve_room()
        with suppress(OSError), self._path.open("r+b") as file:
            file.write(data.ljust(self._path.stat().st_size))

    def read_report(self, release: str) -> Report:
        with suppress(OSError, ValueError, TypeError):
            if (report := Report(**json.loads(self._path.read_bytes()))).release == release:
                return report
        return Report(release)
