"""Reads the config folder into validated settings, and keeps the last good ones while a change is broken."""

import os
from collections.abc import Mapping
from pathlib import Path

import structlog
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agent.config.document import Document, Where, parse
from agent.config.model import Config, speaks_of_prepare
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen

MAX_BYTES = 1 << 20  # a ConfigMap's own limit

_PROBLEMS = {
    "missing": "is required; add it",
    "bool_parsing": '"{input}" is not true or false',
    "bool_type": "must be true or false",
    "int_parsing": '"{input}" is not a whole number',
    "greater_than_equal": '"{input}" is negative; give 0 or more',
    "string_type": "must be one piece of text; put quotes around it",
    "tuple_type": 'must be a list, as in ["a", "b"]',
    "dict_type": "must be a mapping of name: value lines; check the indentation",
    "model_type": "must be a mapping of setting: value lines; check the indentation",
}
log = structlog.get_logger()


class BadClasses(UsageError):
    """`preparing` are those of the classes with a mistake that have `prepare`, or something like it."""

    def __init__(self, message: str, preparing: frozenset[str]) -> None:
        super().__init__(message)
        self.preparing = preparing


@frozen
class Loaded:
    config: Config
    warnings: tuple[str, ...]


def read_folder(folder: Path) -> dict[str, bytes]:
    """Every key's bytes, all from one revision of the ConfigMap."""
    while True:
        revision = os.path.realpath(folder / "..data")
        try:
            files = _read_files(Path(revision) if os.path.isdir(revision) else folder)
        except OSError as error:
            if revision != os.path.realpath(folder / "..data"):
                continue
            problem = f"cannot read the config at {error.filename}: {error.strerror}"
            raise UsageError(f"{problem}; mount the ConfigMap there, or set --config-dir") from None
        if revision == os.path.realpath(folder / "..data"):  # otherwise the kubelet was deleting what we read
            return files


def _read_files(folder: Path) -> dict[str, bytes]:
    files = {}
    room = MAX_BYTES
    for name in sorted(os.listdir(folder)):
        if not name.startswith(".") and not name.endswith("~") and (folder / name).is_file():
            with (folder / name).open("rb") as file:
                files[name] = file.read(min(room, os.fstat(file.fileno()).st_size) + 1)
            if (room := room - len(files[name])) < 0:
                raise UsageError(f"{name} line 1: the config is larger than 1 MiB; shorten it")
    return files


def load(files: Mapping[str, bytes]) -> Loaded:
    known = Config.keys()
    documents = {key: parse(key, data) for key, data in files.items() if key.lower() in known}
    values = {key: documents[key].value if key in documents else None for key in files}
    by_name = {known[key.lower()]: document for key, document in documents.items()}
    unknown: list[str] = []
    try:
        config = Config.model_validate(values, context=unknown)
    except ValidationError as error:
        message = _explain(error.errors()[0], by_name)
        if preparing := _preparing(error.errors(), by_name.get("storageClassMap")):
            raise BadClasses(message, preparing) from None
        raise UsageError(message) from None
    return Loaded(config, tuple(f'"{key}" is not a setting, and is ignored' for key in dict.fromkeys(unknown)))


def _preparing(errors: list[ErrorDetails], document: Document | None) -> frozenset[str]:
    written = document.value if document and isinstance(document.value, dict) else {}
    broken = {error["loc"][1] for error in errors if error["loc"][:1] == ("storageClassMap",) and error["loc"][1:]}
    return frozenset(name for name in written if name in broken and speaks_of_prepare(written[name]))


def _explain(error: ErrorDetails, documents: Mapping[str, Document]) -> str:
    context = error.get("ctx", {})
    where: Where = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "key":
        where += (context["key"],)
    if error["type"] in _PROBLEMS:
        problem = _PROBLEMS[error["type"]].format(input=error["input"])
    else:
        problem = str(context.get("error", error["msg"]))
    key, *inside = where
    line = documents[str(key)].line(tuple(inside)) if key in documents else 1
    words = [part for part in inside if isinstance(part, str)]
    if key == "storageClassMap" and words:
        subject = f'class "{words[0]}"' + (f": {'.'.join(words[1:])}" if words[1:] else "")
    else:
        subject = ".".join(words)
    if not subject and not problem.startswith('"'):
        subject = "this key" if error["type"] == "key" else "it"
    return f"{key} line {line}: {subject} {problem}".replace(":  ", ": ")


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
