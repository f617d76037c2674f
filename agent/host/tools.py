"""Runs lvm, cryptsetup, blkid and smartctl, each with a time-out, and with no need for the host's udev or files."""

import os
import shutil
import subprocess
import threading
from collections.abc import Sequence
from typing import IO

from agent.host import device_mapper
from agent.model.wipe import WipeError

# In a container, the tools would wait for ever to hear from the host's udev. This way they make their own nodes.
_ENVIRONMENT = {"DM_DISABLE_UDEV": "1", "LVM_SYSTEM_DIR": "", "LC_ALL": "C"}
TIMEOUT = 300.0
TIMED_OUT = -1  # in place of an exit status
_CHATTER = ("WARNING:", "Udev is running")


class ToolFailed(WipeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run(*command: str, timeout: float = 0, failure_is_an_answer: bool = False) -> str:
    """Returns its output."""
    status, output, complaints = run_with_input(command, subprocess.DEVNULL, timeout)
    if status and not failure_is_an_answer:
        raise ToolFailed(f"{' '.join(command[:2])} exited with {status}: {complaints}", status)
    return output


def run_with_input(command: Sequence[str], stdin: int | IO[bytes], timeout: float = 0) -> tuple[int, str, str]:
    """Returns its exit status, its output and its last complaints.

    It is killed if the agent dies, so that it never works beside the next agent's.
    """
    name, timeout = " ".join(command[:2]), timeout or TIMEOUT
    process = subprocess.Popen(
        ("setpriv", "--pdeathsig=KILL", *command),
        env={"PATH": _search_path(), **_ENVIRONMENT},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # one that is stuck in the kernel may not end for long, so it is not waited for here
        threading.Thread(target=process.communicate, daemon=True).start()
        raise ToolFailed(
            f"{name} did not finish within {timeout:g} s; see the kernel's log on the node", TIMED_OUT
        ) from None
    lines = [line for line in map(str.strip, errors.splitlines()) if not line.startswith(_CHATTER)]
    return process.returncode, output, " ".join(lines[-3:]).rstrip(".")


def what_is_missing(encrypt: bool) -> str:
    """What the image or the node lacks for `prepare`, with the way out."""
    packages = {"setpriv": "util-linux", "lvm": "lvm2"} | ({"cryptsetup": "cryptsetup-bin"} if encrypt else {})
    for program, package in packages.items():
        if not shutil.which(program, path=_search_path()):
            return f"the program {program} is missing; use the agent's own image, or install {package}"
    for target, module in {"striped": "dm_mod", **({"crypt": "dm_crypt"} if encrypt else {})}.items():
        try:
            if device_mapper.has_target(target):
                continue
        except PermissionError:
            return "the device mapper may not be used; run the agent privileged, with the node's /dev"
        return f"the kernel module {module} is missing; run modprobe {module} on the node, and have it load at boot"
    return ""


def _search_path() -> str:
    return f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
