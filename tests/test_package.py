"""The commands work when they are installed away from the checkout."""

import os
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(tmp_path, source):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target := tmp_path / "installed", package], check=True)
    # With -S, the dependencies are there and the link to the checkout is not.
    env = os.environ | {"PYTHONPATH": ":".join([str(target), *site.getsitepackages()])}
    for command in PROJECT["scripts"]:
        flag, expected = ("--version", PROJECT["version"]) if source == "wheel" else ("--help", "usage:")
        run = [sys.executable, "-S", target / "bin" / command, flag]
        assert expected in subprocess.run(run, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout
