r"""The kinds of value that settings have, and what each accepts.

A name pattern is a glob as in Go's filepath.Match, which differs from fnmatch in `[^a]`, `\` and bad patterns.
"""

import functools
import posixpath
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from agent.config.document import Unquoted
from common.contract import names
from common.runtime.flags import is_object_name
from common.runtime.units import parse_bytes, parse_duration

_CHARACTER = r"(?:\\.|[^\\\]-])"
_TOKEN = re.compile(rf"\[(\^?+)((?:{_CHARACTER}(?:-{_CHARACTER})?)+)\]|\\.|[^\\\[]", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_LABEL_WORD = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_LABEL_RULE = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_BOOLEANS = dict.fromkeys(("y", "yes", "on", "true"), "true") | dict.fromkeys(("n", "no", "off", "false"), "false")


@functools.lru_cache(maxsize=256)
def compile_glob(glob: str) -> re.Pattern[str]:
    pieces = [""]  # the runs between stars
    position = 0
    while position < len(glob):
        token = _TOKEN.match(glob, position)
        if not token:
            raise ValueError(f'"{glob}" is not a valid glob; close each [ and put \\ before a literal [, ], - or \\')
        position = token.end()
        if token[0] == "*":
            pieces.append("")
        elif token[2]:
            pairs = [(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(token[2])]
            ranges = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in pairs if low <= high)
            pieces[-1] += f"[{token[1]}{ranges}]" if ranges else "." if token[1] else "(?!)"
        else:
            pieces[-1] += "[^/]" if token[0] == "?" else re.escape(token[0][-1])
    # Atomic groups keep a pattern with many stars from backtracking for ever.
    middle = "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:-1])
    last = f"[^/]*{pieces[-1]}" if len(pieces) > 1 else ""
    return re.compile(pieces[0] + middle + last, re.DOTALL)


def matches(glob: str, name: str) -> bool:
    return compile_glob(glob).fullmatch(name) is not None


def one_of(*choices: str) -> BeforeValidator:
    """Any of these words, in any letter case."""

    def choose(value: object) -> str:
        for choice in choices:
            if str(value).lower() == choice.lower():
                return choice
        raise ValueError(f'"{value}" is not {", ".join(choices[:-1])} or {choices[-1]}')

    return BeforeValidator(choose)


def _folder(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f'"{path}" is relative; give the whole path, starting with /')
    if ".." in path.split("/") or not path.isprintable():
        raise ValueError(f'"{path}" holds ".." or a control character; give the plain path')
    return posixpath.normpath("/" + path.lstrip("/"))


def _label_key(key: str) -> str:
    prefix, slash, name = key.rpartition("/")
    if not _LABEL_WORD.fullmatch(name) or (slash and not is_object_name(prefix)):
        raise ValueError(f'"{key}" is not a label key; after an optional "domain/", {_LABEL_RULE}')
    return key


def _not_reserved(key: str) -> str:
    if key in (names.NODE, names.SHARED_DISK, names.DISK, names.DEVICE):
        raise ValueError(f'"{key}" is set by the agent itself; choose another key')
    return key


def _label_value(value: object) -> str:
    if isinstance(value, Unquoted):
        value = _BOOLEANS.get(value.lower(), value)  # as upstream writes them, so that claims' selectors still match
    if value and not (isinstance(value, str) and _LABEL_WORD.fullmatch(value)):
        raise ValueError(f'"{value}" is not a label value; {_LABEL_RULE}')
    return str(value or "")


def _class_name(name: str) -> str:
    if not is_object_name(name):
        raise ValueError("is not a StorageClass name; use lower-case letters, digits, '-' and '.'")
    return name


def _command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not words[0]:
        raise ValueError("is empty; name a command, or remove the key to get the default wipe")
    if any("\0" in word for word in words):
        raise ValueError("holds a NUL character; remove it")
    return words


def _glob(glob: str) -> str:
    compile_glob(glob)
    return glob


def _split_globs(value: object) -> object:
    if not isinstance(value, str):
        raise ValueError('must be text; put quotes around it, as in "nvme*,sd[b-d]"')
    return tuple(map(_glob, value.split(",")))


def _word(text: str) -> str:
    if not text.strip():
        raise ValueError("has an empty item, which would match every device; remove it")
    return text


def _user_id(value: object) -> int:
    if not (str(value).isascii() and str(value).isdecimal() and int(str(value)) < 2**32 - 1):
        raise ValueError(f'"{value}" is not a numeric ID; give one such as 999, since names differ between images')
    return int(str(value))


def _mode(value: object) -> int:
    if not re.fullmatch(r"(0o?)?[0-7]{3,4}", str(value)):
        raise ValueError(f'"{value}" is not an octal mode; give one such as "0770"')
    return int(str(value), 8)


UserId = Annotated[int, BeforeValidator(_user_id)]
Mode = Annotated[int, BeforeValidator(_mode)]
Folder = Annotated[str, AfterValidator(_folder)]
ClassName = Annotated[str, AfterValidator(_class_name)]
LabelKey = Annotated[str, AfterValidator(_label_key)]
PvLabelKey = Annotated[LabelKey, AfterValidator(_not_reserved)]
LabelValue = Annotated[str, BeforeValidator(_label_value)]
Command = Annotated[tuple[str, ...], AfterValidator(_command)]
Glob = Annotated[str, AfterValidator(_glob)]
NamePattern = Annotated[tuple[str, ...], BeforeValidator(_split_globs)]
Substring = Annotated[str, AfterValidator(_word)]
Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Bytes = Annotated[int, BeforeValidator(lambda value: parse_bytes(str(value)))]
