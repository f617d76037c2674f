"""Runs lvm, cryptsetup and blkid so that they need neither the host's udev nor any file but the devices."""

import os
import shutil
import subprocess

from agent.host import device_mapper
from agent.model.wipe import WipeError

# In a container, the tools would wait for ever to hear from the host's udev. This way they make their own nodes.
_ENVIRONMENT = {"DM_DISABLE_UDEV": "1", "LVM_SYSTEM_DIR": "", "LC_ALL": "C"}
_CHATTER = ("WARNING:", "Udev is running")


class ToolFailed(WipeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run(*command: str) -> str:
    """Returns its output. It is killed if the agent dies, so that it never works beside the next agent's."""
    done = subprocess.run(
        ("setpriv", "--pdeathsig=KILL", *command),
        env={"PATH": _search_path(), **_ENVIRONMENT},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        lines = [line for line in map(str.strip, done.stderr.splitlines()) if not line.startswith(_CHATTER)]
        told = " ".join(lines[-3:]).rstrip(".")
        raise ToolFailed(f"{' '.join(command[:2])} exited with {done.returncode}: {told}", done.returncode)
    return done.stdout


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
