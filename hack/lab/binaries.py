"""Finds Kubernetes's programs on PATH, or installs them from conda-forge into the user's cache."""

import asyncio
import fcntl
import os
import re
import shutil
import sys
from pathlib import Path

ASKED_FOR = os.environ.get("KUBERNETES_VERSION", "")  # such as 1.30. It outranks the programs on PATH
KUBERNETES = ASKED_FOR or "1.34"
SERVER = f"kubernetes-server {KUBERNETES}.*"
PACKAGES = {
    "etcd": "etcd >=3.4",
    "kube-apiserver": SERVER,
    "kube-controller-manager": SERVER,
    "kube-scheduler": SERVER,
    "kubelet": SERVER,
    "kubectl": f"kubernetes-client {KUBERNETES}.*",
    "helm": "kubernetes-helm",
    "prometheus": "prometheus",
    "shellcheck": "shellcheck 0.11.*",
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "local-volume-provisioner"


def find(program: str) -> str:
    on_path = None if ASKED_FOR and program.startswith("kube") else shutil.which(program)
    return on_path or str(_install(PACKAGES[program]) / "bin" / program)


def _install(spec: str) -> Path:
    prefix = cache_folder() / "tools" / re.sub(r"[^\w.-]+", "-", spec).strip("-.")
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "installed").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != spec:
            print(f"Installing {spec} into {prefix}", file=sys.stderr)
            asyncio.run(_download(spec, prefix))
            stamp.truncate(0)
            stamp.write(spec)
    return prefix


async def _download(spec: str, prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    installed = [path for program in sys.argv[1:] if (path := find(program)) != shutil.which(program)]
    print(":".join(dict.fromkeys(map(os.path.dirname, installed))), flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
