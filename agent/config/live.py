"""The config in force, which follows the folder for as long as that is valid."""

from pathlib import Path

import structlog

from agent.config.load import BadClasses, load, read_folder
from common.runtime.errors import UsageError

log = structlog.get_logger()


class LiveConfig:
    """Raises UsageError if the config is broken from the start."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, bytes] | None = read_folder(folder)
        loaded = load(self._files)
        self.current = loaded.config
        self.warnings = loaded.warnings
        self.error = ""  # why the folder's contents are not in force
        self.applied = 0
        self.rejected = 0

    def reload(self) -> bool:
        """True if a different config is now in force."""
        try:
            seen, self._files = self._files, None
            self._files = read_folder(self.folder)
            if self._files == seen:
                return False
            loaded = load(self._files)
        except UsageError as error:
            if str(error) != self.error:
                self.error = str(error)
                self.rejected += 1
                log.error("the new config is rejected, and the last good one stays in force", error=self.error)
            # The last good config may make weaker volumes than the operator has just asked for.
            if isinstance(error, BadClasses) and not error.preparing <= self.current.paused:
                self.current = self.current.pausing(self.current.paused | error.preparing)
                return True
            return False
        changed = loaded.config != self.current
        self.current, self.warnings, self.error = loaded.config, loaded.warnings, ""
        self.applied += 1
        log.info("config reloaded", classes=sorted(self.current.classes))
        return changed
