"""Globs in the dialect of Go's filepath.Match, which differs from fnmatch in `[^a]`, `\\` and bad patterns."""

import functools
import re

_CHARACTER = r"(?:\\.|[^\\\]-])"
_TOKEN = re.compile(rf"\[(\^?+)((?:{_CHARACTER}(?:-{_CHARACTER})?)+)\]|\\.|[^\\\[]", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)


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
