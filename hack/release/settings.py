"""What the user asked for."""

import argparse
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from release.tools import Refusal

_VARIABLES = """environment:
  REGISTRY          where to push, without the images' names (required)
  VERSION           the images' tag (default: the git tag of this commit)
  LINUX_ARCH        the architectures (default: "amd64 arm64")
  BUILD_TOOL        buildah or docker (default: buildah, if it is installed)
  BASE_IMAGE        a base in place of the official Python image
  CONFIRM           do not ask
  ALLOW_DIRTY       release uncommitted changes
  ALLOW_UNSTABLE    release a version that is not vX.Y.Z
  ALLOW_OVERRIDE    replace a stable version that is already published
  SKIP_BUILD        push the images that an earlier run left in dist/
  SKIP_PUSH_LATEST  leave the tag latest where it is

The last six are on unless they are empty, 0, false, no or off."""
_HOST = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+)(:\d+)?|[a-z0-9-]+:\d+"
_REGISTRY = re.compile(rf"({_HOST})(/[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*)*", re.ASCII)


@dataclass(frozen=True)
class Settings:
    registry: str
    version: str = ""
    architectures: tuple[str, ...] = ("amd64", "arm64")
    build_tool: str = "buildah"
    base_image: str = ""
    confirm: bool = False
    allow_dirty: bool = False
    allow_unstable: bool = False
    allow_override: bool = False
    skip_build: bool = False
    skip_push_latest: bool = False
    resume: bool = False
    dry_run: bool = False


def read_settings(arguments: Sequence[str], env: Mapping[str, str]) -> Settings:
    parser = argparse.ArgumentParser(
        prog="release.sh",
        description="Publishes both images and the chart, on one version.",
        epilog=_VARIABLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and contact nothing")
    parser.add_argument("--resume", action="store_true", help="finish a release of this commit that stopped half-way")
    options = parser.parse_args(arguments)

    def switch(name: str) -> bool:
        return env.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")

    registry = env.get("REGISTRY", "").rstrip("/")
    if not _REGISTRY.fullmatch(registry):
        problem = f"{registry!r} is not HOST[:PORT][/PATH] in lower case" if registry else "is not set"
        raise Refusal(f"REGISTRY {problem}; set it to where the images go, such as quay.io/NAME")
    architectures = tuple(dict.fromkeys(env.get("LINUX_ARCH", "").replace(",", " ").split())) or Settings.architectures
    for architecture in architectures:
        if not re.fullmatch("[a-z0-9]+", architecture):
            raise Refusal(f'LINUX_ARCH has {architecture!r}; give bare architectures, such as "amd64 arm64"')
    build_tool = env.get("BUILD_TOOL") or ("buildah" if shutil.which("buildah") else "docker")
    if build_tool not in ("buildah", "docker"):
        raise Refusal(f"BUILD_TOOL is {build_tool!r}; set it to buildah or docker")
    return Settings(
        registry=registry,
        version=env.get("VERSION", ""),
        architectures=architectures,
        build_tool=build_tool,
        base_image=env.get("BASE_IMAGE", ""),
        confirm=switch("CONFIRM"),
        allow_dirty=switch("ALLOW_DIRTY"),
        allow_unstable=switch("ALLOW_UNSTABLE"),
        allow_override=switch("ALLOW_OVERRIDE"),
        skip_build=switch("SKIP_BUILD"),
        skip_push_latest=switch("SKIP_PUSH_LATEST"),
        resume=options.resume,
        dry_run=options.dry_run,
    )
