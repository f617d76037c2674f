"""How far a long wipe has come, so that it can go on after a restart.

The file is never synced. A checkpoint counts only in the boot that made it, and the page cache outlives a process.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from common.contract import names

SIZE = 512  # it is overwritten in one call, so that a kill cannot leave half of it


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    wipe: str  # a digest of the release, the cleaner, the device and the boot
    phase: str
    offset: int  # all before this has been done in that phase, and flushed
    seed: int  # of the places that are read back
    # The kernel's count of sectors written to the device, before and after the command that was under way.
    sectors_before: int
    sectors_after: int


class CheckpointFile:
    """One that cannot be read or written costs at most a longer wipe."""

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
