"""Running other programs, and stopping with one line."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Refusal(Exception):
    """Why the release stops, and the way out."""


class ToolFailed(Refusal):
    """Ends with the program's own last words."""


def require(program: str, purpose: str) -> None:
    if not shutil.which(program):
        raise Refusal(f"{program} is not on PATH; install it, since it {purpose}")


def output(*command: str | Path) -> bytes:
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise ToolFailed(f"{command[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())[-600:]}")
    return done.stdout


def show(*command: str | Path) -> None:
    """For a long step, whose progress the user watches."""
    if status := subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL).returncode:
        raise ToolFailed(f"{command[0]} exited with {status}, for the reason above")
