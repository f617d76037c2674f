"""Finds promtool on PATH, or takes it out of Debian's `prometheus` package; conda-forge's build lacks it.

The package is unpacked and never installed, because installing it starts a Prometheus service.
"""

import fcntl
import shutil
import subprocess
import tempfile
from pathlib import Path

from lab.binaries import cache_folder


def find_promtool() -> str:
    if found := shutil.which("promtool"):
        return found
    program = cache_folder() / "tools" / "promtool" / "promtool"
    program.parent.mkdir(parents=True, exist_ok=True)
    with program.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            _unpack(program)
    return str(program)


def _unpack(program: Path) -> None:
    if not shutil.which("apt-get"):
        raise RuntimeError("promtool is missing, and there is no apt-get to fetch it; put it on PATH")
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        download = ["apt-get", "download", "-qq", "prometheus"]
        if subprocess.run(download, cwd=folder, check=False).returncode:  # a fresh machine has no package lists
            subprocess.run(["apt-get", "update", "-qq"], check=True)
            subprocess.run(download, cwd=folder, check=True)
        [package] = Path(folder).glob("*.deb")
        subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        Path(folder, "usr/bin/promtool").rename(program)
