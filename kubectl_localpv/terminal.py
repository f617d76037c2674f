"""What the user sees and answers. Everything from the cluster is escaped on its way out."""

import json
import os
from collections.abc import Sequence
from typing import TextIO

import yaml

from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from common.runtime.logs import printable

NOTHING = "<none>"
_BAR_WIDTH = 20
DOCUMENT_FORMS = ("json", "yaml")


@frozen
class Terminal:
    input: TextIO
    output: TextIO
    errors: TextIO

    def say(self, line: str = "") -> None:
        print(printable(line), file=self.output, flush=True)

    def warn(self, line: str) -> None:
        print(printable(line), file=self.errors, flush=True)

    def document(self, content: object, form: str) -> None:
        """Both forms escape all that is not ASCII."""
        text = json.dumps(content, indent=4) + "\n" if form == "json" else yaml.safe_dump(content, sort_keys=False)
        self.output.write(text)

    def table(self, what: str, header: Sequence[str], rows: Sequence[Sequence[str]], with_header: bool) -> None:
        if not rows:
            self.warn(f"No {what} found.")
            return
        lines = [[printable(cell) or NOTHING for cell in row] for row in ([header, *rows] if with_header else rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("   ".join(map(str.ljust, line, widths)).rstrip(), file=self.output)

    def diff(self, lines: Sequence[str]) -> None:
        coloured = self.output.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        for line in map(printable, lines):
            colour = {"+": 32, "-": 31}.get(line[:1]) if coloured else None
            print(f"\x1b[{colour}m{line}\x1b[0m" if colour else line, file=self.output)

    def bar(self, part: int, whole: int) -> str:
        """The bar is empty only when `part` is zero, and full only when `part` is all of `whole`."""
        filled = _BAR_WIDTH if part >= whole else max(part * _BAR_WIDTH // whole, min(part, 1))
        full, empty = "█░" if self.output.encoding.lower().startswith("utf") else "#."
        return full * filled + empty * (_BAR_WIDTH - filled)

    def progress(self, line: str) -> None:
        """On a terminal, it writes over the previous such line. An empty one clears it."""
        if self.output.isatty():
            print(f"\r{printable(line):<60}\r", end="", file=self.output, flush=True)

    def confirm(self, question: str) -> None:
        if not self.input.isatty():
            raise UsageError("nothing was changed: there is no terminal to ask on; pass --yes to go ahead")
        print(f"{printable(question)} [y/N] ", end="", file=self.errors, flush=True)
        if self.input.readline().strip().lower() not in ("y", "yes"):
            raise UsageError("nothing was changed: the answer was not yes")
