"""Running a user's own cleaner."""

import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import structlog

from agent.model.wipe import Tick, WipeError

# Leads the cleaner's process group and holds the volume's lock. Its input is a pipe that only the agent has open, so
# however the agent ends, the group is killed before the lock is let go.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")
# With this capability, the kernel passes a command such as `nvme format` from a slice on to the whole drive under it.
_NO_DRIVE_COMMANDS = ("setpriv", "--bounding-set=-sys_rawio", "--inh-caps=-sys_rawio", "--")
log = structlog.get_logger()

TICK_SECONDS = 0.05
LONGEST_LINE = 2000


def run_cleaner(
    command: Sequence[str], variables: Mapping[str, str], lock: int, tick: Tick, shares_drives: bool = False
) -> None:
    quiet = subprocess.DEVNULL
    name, has_spaces, _ = command[0].partition(" ")  # Arguments that were written into it may be secret.
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, stdout=quiet, process_group=0, pass_fds=[lock]) as watchdog:
        try:
            cleaner = subprocess.Popen(
                (*_NO_DRIVE_COMMANDS, *command) if shares_drives else command,
                env={**os.environ, **variables},
                stdin=quiet,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=watchdog.pid,
                pass_fds=[lock],
            )
        except OSError as error:
            remedy = (
                "give each of its arguments as an item of the list" if has_spaces else "correct the class's cleaner"
            )
            raise WipeError(f"cannot run {name}: {error.strerror}; {remedy}") from None
        with cleaner:
            try:
                last_line = relay_output(cleaner, name, tick)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                cleaner.kill()  # in case it left the group
    if cleaner.returncode:
        ending = f"exited with {cleaner.returncode}" if cleaner.returncode > 0 else f"got signal {-cleaner.returncode}"
        raise WipeError(f"{name} {ending}{last_line and ': '}{last_line}; see the log, and fix the cleaner")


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
