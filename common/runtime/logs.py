"""Logs on stderr: JSON, or readable lines on a terminal."""

import json
import logging
import sys

import structlog
from structlog.typing import EventDict, WrappedLogger


def printable(text: str) -> str:
    """The text with control characters escaped, so that a user's names cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _escape(_logger: WrappedLogger, _level: str, line: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) and key != "exception" else v for key, v in line.items()}


class _LibraryLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(record.getMessage(), library=record.name)


def configure(verbosity: int = 0) -> None:
    # format_exc_info writes a plain traceback. structlog's richer ones would show local variables, such as tokens.
    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    if sys.stderr.isatty():
        processors += [_escape, structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    else:
        processors.append(structlog.processors.JSONRenderer(json.dumps))
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if verbosity >= 4 else logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLines()], force=True)
    logging.captureWarnings(True)
