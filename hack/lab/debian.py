"""The Debian release of the lab, and programs out of packages that would start a service if they were installed."""

import fcntl
import shutil
import subprocess
import tempfile
from pathlib import Path

from lab.binaries import cache_folder

RELEASE = "bookworm"  # of the guest and the stand-in base image. The Dockerfiles name it too


def find_unpacked(program: str, package: str) -> str:
    """From PATH, or else unpacked into the user's cache."""
    if found := shutil.which(program):
        return found
    if not shutil.which("apt-get"):
        raise RuntimeError(f"{program} is missing, and there is no apt-get to fetch it; put it on PATH")
    cached = cache_folder() / "tools" / program / program
    cached.parent.mkdir(parents=True, exist_ok=True)
    with cached.with_name("lock").open("w") as lock, tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cached.exists():
            download = ["apt-get", "download", "-qq", package]
            if subprocess.run(download, cwd=folder).returncode:  # a fresh machine has no package lists
                subprocess.run(["apt-get", "update", "-qq"], check=True)
                subprocess.run(download, cwd=folder, check=True)
            subprocess.run(["dpkg-deb", "--extract", next(Path(folder).glob("*.deb")), folder], check=True)
            Path(folder, "usr/bin", program).rename(cached)
    return str(cached)
