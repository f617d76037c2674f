"""What the work tree says about itself."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass

from release.tools import ROOT, Refusal, ToolFailed, output, require

CHART = ROOT / "deploy/helm/local-volume-provisioner"


@dataclass(frozen=True)
class Checkout:
    commit: str
    changes: tuple[str, ...]  # as `git status --short` lists them
    tags: Mapping[str, str]  # to their commits
    versions: Mapping[str, str]  # by where they are declared


def _git(*arguments: str) -> list[str]:
    return output("git", *arguments).decode(errors="replace").splitlines()


def _declared_versions() -> dict[str, str]:
    try:
        package = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        chart = dict(re.findall(r"""^(\w+): *["']?([^\s"']*)""", (CHART / "Chart.yaml").read_text(), re.MULTILINE))
        return {"pyproject.toml": package} | {f"the chart's {key}": chart[key] for key in ("version", "appVersion")}
    except (OSError, KeyError, tomllib.TOMLDecodeError) as error:
        raise Refusal(f"cannot read the versions in pyproject.toml and Chart.yaml ({error}); repair them") from None


def read_checkout() -> Checkout:
    require("git", "names the commit that is released")
    try:
        (commit,) = _git("rev-parse", "HEAD")
    except ToolFailed as error:
        raise Refusal(f"{error}; release from a git clone") from None
    # An annotated tag has an object of its own, and its commit comes second.
    listing = _git("for-each-ref", "--format=%(refname:strip=2) %(objectname) %(*objectname)", "refs/tags")
    tags = {words[0]: words[-1] for words in map(str.split, listing)}
    changes = _git("status", "--porcelain", "--untracked-files=normal")
    return Checkout(commit, tuple(changes), tags, _declared_versions())
