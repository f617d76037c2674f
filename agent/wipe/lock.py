"""The per-disk lock. Whatever process may still write to the disk holds it: the agent, a cleaner or a Job."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from agent.host.identify import opened
from agent.wipe.order import Refused
from common.contract import names


@dataclass(frozen=True, slots=True)
class Report:
    """How a wipe is going. A Job leaves it in the lock file for the agent."""

    release: str
    progress: float | None = None
    error: str = ""
    level: str = ""  # set once it is finished and verified


class DiskLock:
    def __init__(self, state_dir: Path, identity: str) -> None:
        self._path = state_dir / "locks" / names.digest(identity)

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
            with opened(str(self._path), os.O_RDONLY) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def write_report(self, report: Report) -> None:
        with suppress(OSError):  # it only saves work and informs
            self._path.write_text(json.dumps(asdict(report)))

    def read_report(self, release: str) -> Report:
        with suppress(OSError, ValueError, TypeError):
            if (report := Report(**json.loads(self._path.read_bytes()))).release == release:
                return report
        return Report(release)
