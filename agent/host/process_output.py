"""Logs a child process's output as it comes."""

import os
import select
import subprocess
from contextlib import suppress

import structlog

from agent.model.wipe import Tick

log = structlog.get_logger()

TICK_SECONDS = 0.05
LONGEST_LINE = 2000


def relay_output(cleaner: subprocess.Popen[bytes], name: str, tick: Tick) -> str:
    """Logs each line until the cleaner exits, and returns the last."""
    assert cleaner.stdout
    output = select.poll()
    output.register(cleaner.stdout, select.POLLIN)
    rest, last, reads_after_exit = b"", "", 16  # something that it left running may write for ever
    while reads_after_exit:
        tick(None)
        exited = cleaner.poll() is not None
        ready = output.poll(0 if exited else TICK_SECONDS * 1000)
        data = os.read(cleaner.stdout.fileno(), 1 << 16) if ready else b""
        if exited:
            reads_after_exit = reads_after_exit - 1 if data else 0
        elif ready and not data:  # it closed its output
            with suppress(subprocess.TimeoutExpired):
                cleaner.wait(TICK_SECONDS)
        *lines, rest = (rest + data).replace(b"\r", b"\n").split(b"\n")
        if len(rest) > LONGEST_LINE or not reads_after_exit:
            lines, rest = [*lines, rest], b""
        for line in filter(bytes.strip, lines):
            last = line[:LONGEST_LINE].decode(errors="replace").strip()
            log.info("cleaner output", cleaner=name, line=last)
    return last[:300]
