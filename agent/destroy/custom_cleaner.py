"""Running a user's own cleaner."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from agent.host.process_output import relay_output
from agent.model.wipe import Tick, WipeError

# Leads the cleaner's process group and holds the volume's lock. Its input is a pipe that only the agent has open, so
# however the agent ends, the group is killed before the lock is let go.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")
# With this capability, the kernel passes a command such as `nvme format` from a slice on to the whole drive under it.
_NO_DRIVE_COMMANDS = ("setpriv", "--bounding-set=-sys_rawio", "--inh-caps=-sys_rawio", "--")


def run_cleaner(
    command: Sequence[str], variables: Mapping[str, str], lock: int, tick: Tick, shares_drives: bool = False
) -> None:
    quiet = subprocess.DEVNULL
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
            raise WipeError(f"cannot run {command[0]}: {error.strerror}; correct the class's cleaner") from None
        with cleaner:
            try:
                last_line = relay_output(cleaner, command[0], tick)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                cleaner.kill()  # in case it left the group
    if cleaner.returncode:
        ending = f"exited with {cleaner.returncode}" if cleaner.returncode > 0 else f"got signal {-cleaner.returncode}"
        raise WipeError(f"{command[0]} {ending}{last_line and ': '}{last_line}; see the log, and fix the cleaner")
