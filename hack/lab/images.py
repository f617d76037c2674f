"""Builds the project's images with buildah, in a store of their own and with no container registry."""

import fcntl
import hashlib
import json
import os
import sys
from pathlib import Path

from lab.binaries import cache_folder
from lab.commands import run
from lab.debian import RELEASE

CHECKOUT = Path(__file__).parents[2]
TAG = "lab"
BASE = f"localhost/base:{TAG}"  # also the pods' sandbox image, and the one that tenants run
AGENT = f"localhost/local-volume-provisioner:{TAG}"
CLEANUP = f"localhost/local-volume-node-cleanup:{TAG}"

_RECIPE = (
    "--variant=apt",
    "--include=python3,python3-venv",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    # The official image has no bytecode for its standard library either.
    '--customize-hook=find "$1/usr/lib" -name "*.pyc" -delete',
)
_TRUST = (
    '--customize-hook=cp "$PIP_CERT" "$1/etc/pip.crt" && printf "[global]\\ncert = /etc/pip.crt\\n" >"$1/etc/pip.conf"'
)


def base_filesystem(architecture: str = "") -> Path:
    """A tar file of Debian with Python, which stands in for the official Python image. Its pip trusts $PIP_CERT."""
    recipe = [*_RECIPE, *([f"--architectures={architecture}"] if architecture else [])]
    certificates = b""
    if os.environ.get("PIP_CERT"):
        recipe.append(_TRUST)
        certificates = Path(os.environ["PIP_CERT"]).read_bytes()
    key = hashlib.sha256(repr((RELEASE, recipe)).encode() + certificates).hexdigest()[:12]
    archive = cache_folder() / "images" / f"base-{key}.tar"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            print(f"Making a base image in {archive}", file=sys.stderr)
            partial = archive.with_suffix(".partial.tar")
            run("unshare", "--mount", "mmdebstrap", *recipe, RELEASE, partial, timeout=1800)
            partial.rename(archive)
    return archive


class ImageStore:
    """In memory, since builds make and remove many small files. Call lab.confine.confine() first."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        run("mount", "-t", "tmpfs", "tmpfs", folder)
        self.folder = folder
        settings = folder / "storage.conf"
        paths = f"graphroot = {json.dumps(f'{folder}/root')}\nrunroot = {json.dumps(f'{folder}/run')}\n"
        settings.write_text(f'[storage]\ndriver = "overlay"\n{paths}')
        self.env = {"CONTAINERS_STORAGE_CONF": str(settings), "BUILDAH_ISOLATION": "chroot"}

    def buildah(self, *arguments: str | Path) -> str:
        return run("buildah", *arguments, env=self.env, timeout=900).strip()

    def add_base(self) -> None:
        container = self.buildah("from", "scratch")
        self.buildah("add", container, base_filesystem(), "/")
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.buildah("config", "--env", path, "--cmd", "sleep infinity", container)
        self.buildah("commit", "--rm", container, BASE)

    def add_busybox(self, program: Path) -> None:
        """A far smaller BASE, with no Python."""
        container = self.buildah("from", "scratch")
        self.buildah("add", container, program, "/bin/busybox")
        self.buildah("run", container, "/bin/busybox", "--install", "-s", "/bin")
        self.buildah("config", "--env", "PATH=/bin", "--cmd", "sleep 999999", container)
        self.buildah("commit", "--rm", container, BASE)

    def build(self, dockerfile: str, name: str) -> None:
        """On the stand-in, unless $BASE_IMAGE names another base."""
        base = os.environ.get("BASE_IMAGE") or BASE
        self.buildah(
            "build",
            "--layers",
            f"--file={CHECKOUT / dockerfile}",
            f"--build-arg=BASE_IMAGE={base}",
            f"--tag={name}",
            CHECKOUT,
        )

    def archive(self, name: str) -> Path:
        """The image as a file that containerd imports."""
        file = self.folder / f"{name.split('/')[-1].replace(':', '-')}.tar"
        if not file.exists():
            self.buildah("push", name, f"docker-archive:{file}:{name}")
        return file

    def close(self) -> None:
        run("umount", "--lazy", self.folder)
