"""One config key's YAML as lists, dicts and text, with the line of each value.

Scalars stay text, so `1.10` and `007` survive as label values; the model gives them their types.
"""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from common.runtime.errors import UsageError

MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with every alias expanded

Where = tuple[str | int, ...]


class Unquoted(str):
    """A scalar written without quotes, which YAML 1.1 may mean as a boolean."""


@dataclass
class Document:
    key: str
    value: object = None
    lines: dict[Where, int] = field(default_factory=dict)

    def line(self, where: Where) -> int:
        """The line of that value, or of the nearest one around it."""
        folded = _fold(where)
        return next((self.lines[folded[:n]] for n in range(len(folded), 0, -1) if folded[:n] in self.lines), 1)


def parse(key: str, data: bytes) -> Document:
    # A block that was cut out of a ConfigMap keeps its indent, which would hide a --- and make its tabs errors.
    text = textwrap.dedent(_text(key, data).replace("\r\n", "\n").replace("\r", "\n"))
    try:
        return _Builder(key, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).build()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.split("\n")
        number = min(mark.line, len(lines) - 1) if mark else 0
        if "alias" in (error.context or ""):
            problem = 'a value that starts with * needs quotes, as in "*"'
        elif "\t" in lines[number]:
            problem = "YAML does not allow a tab here; indent with spaces"
        elif (pasted := text.find("\xa0")) >= 0:
            number, problem = text.count("\n", 0, pasted), "it has a no-break space; type a plain space in its place"
        else:
            problem = f"{error.problem}; check the indentation, quotes and brackets"
        raise UsageError(f"{key} line {number + 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise UsageError(f"{key} line {line}: it holds a control character; remove it") from None


class _Reader(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """The parser makes this check later, when the text is at hand to count its lines."""


def _text(key: str, data: bytes) -> str:
    """PyYAML tells UTF-8 from UTF-16. Its reader keeps the byte-order mark, and ends the text with a NUL."""
    try:
        text: str = _Reader(data).prefix(len(data) + 1)
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise UsageError(f"{key} line {line}: it is not UTF-8 text; save it as UTF-8") from None
    return text[:-1].removeprefix("\ufeff")


def _fold(where: Where) -> Where:
    return tuple(part.lower() if isinstance(part, str) else part for part in where)


class _Builder:
    """Makes values from the parser's events, in place of PyYAML's own composer and constructor.

    That composer refuses an anchor that is defined again, which YAML allows, and forgets the line of an alias. That
    constructor drops all line numbers, lets a repeated key silently replace the first, and sets no limit on aliases.
    """

    def __init__(self, key: str, events: Iterator[yaml.Event]) -> None:
        self._document = Document(key)
        self._events = events
        self._anchors: dict[str, tuple[object, int]] = {}
        self._values = 0

    def build(self) -> Document:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, ())) is not None:
                if self._document.value is not None:
                    raise self._error(event, "a second YAML document starts here; remove the --- before it")
                self._document.value = value
        return self._document

    def _value(self, event: yaml.Event, where: Where) -> object:
        before = self._values
        value: object
        if len(where) > MAX_DEPTH:
            raise self._error(event, f"it is nested more than {MAX_DEPTH} deep; flatten it")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f'a value that starts with * needs quotes, as in "*{event.anchor}"')
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        self._count(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            value = None if null else event.value if event.style or event.tag else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._child(item, item, (*where, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(where)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = (value, self._values - before)
        return value

    def _mapping(self, where: Where) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text; put quotes around it")
            if event.value in own:
                first = self._document.line((*where, event.value))
                raise self._error(event, f'"{event.value}" is also on line {first}; remove or rename one')
            value = self._child(event, next(self._events), (*where, event.value))
            if event.value != "<<":
                own[event.value] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._error(event, "<< takes an alias of a mapping, as in <<: *defaults")
                merged = source | merged
        return merged | own

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _child(self, start: yaml.Event, event: yaml.Event, where: Where) -> object:
        self._document.lines[_fold(where)] = _line(start)
        return self._value(event, where)

    def _count(self, event: yaml.Event, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._error(event, f"it has more than {MAX_VALUES} values once aliases are expanded; use fewer")

    def _error(self, event: yaml.Event, problem: str) -> UsageError:
        return UsageError(f"{self._document.key} line {_line(event)}: {problem}")


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
