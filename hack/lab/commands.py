"""Runs a command to its end."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path


class CommandFailed(Exception):
    """Says what was run, how it ended and what it printed."""


def run(*command: str | Path, stdin: str = "", env: Mapping[str, str] | None = None, timeout: float = 240) -> str:
    """Its standard output. `env` adds to ours."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(words, input=stdin, env=environment, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        output = f"{done.stdout[-3000:]}{done.stderr[-3000:]}"
        raise CommandFailed(f"{shlex.join(words)} exited with {done.returncode}:\n{output}")
    return done.stdout
