"""Whether to release, and what is left to do. Nothing here has an effect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from release.checkout import Checkout
from release.settings import Settings
from release.tools import Refusal

DOCKERFILES = {"local-volume-provisioner": "Dockerfile.agent", "local-volume-node-cleanup": "Dockerfile.cleanup"}
CHART_REPOSITORY = "charts/local-volume-provisioner"
REPOSITORIES = (*DOCKERFILES, CHART_REPOSITORY)  # The chart comes last, so that it never names a missing image.
_NUMBER = "(0|[1-9][0-9]*)"


@dataclass(frozen=True)
class Release:
    version: str
    revision: str
    architectures: tuple[str, ...]

    def tag(self, repository: str) -> str:
        """A chart's version has to be a semantic one, with no "v"."""
        if repository != CHART_REPOSITORY:
            return self.version
        return self.version[1:] if stable_order(self.version) else f"0.0.0-unstable-{re.sub('[._]', '-', self.version)}"


@dataclass(frozen=True)
class Chart:
    """A published chart."""

    digest: str  # of its archive
    revision: str


@dataclass(frozen=True)
class Image:
    """A manifest list, built or published."""

    digest: str
    builds: Mapping[str, tuple[str, str]]  # each architecture's version and revision labels


@dataclass(frozen=True)
class Repository:
    tags: frozenset[str] = frozenset()
    content: Image | Chart | None = None  # what the release's version names there, if it was looked at


@dataclass(frozen=True)
class Plan:
    push: tuple[str, ...]  # the other repositories have this release already
    latest_stays: str  # why, or nothing if it moves

    @property
    def images(self) -> list[str]:
        """Those that are to be pushed."""
        return [name for name in self.push if name in DOCKERFILES]


def stable_order(tag: str) -> tuple[int, ...]:
    """Empty unless the tag is vX.Y.Z."""
    match = re.fullmatch(rf"v{_NUMBER}\.{_NUMBER}\.{_NUMBER}", tag)
    return tuple(map(int, match.groups())) if match else ()


def choose_release(settings: Settings, checkout: Checkout) -> Release:
    """Every check that needs no registry."""
    if checkout.changes and not settings.allow_dirty:
        first = checkout.changes[0][3:]
        raise Refusal(f"the work tree has uncommitted changes, such as {first!r}; commit them, or set ALLOW_DIRTY=1")
    version = settings.version or _tag_of_commit(checkout)
    if not re.fullmatch(r"\w[\w.-]{0,127}", version, re.ASCII) or version == "latest":
        raise Refusal(f"{version!r} cannot be an image's version; set VERSION to a tag such as v1.2.3 or canary")
    if not stable_order(version) and not settings.allow_unstable:
        raise Refusal(f"{version} is not a stable version; release a vX.Y.Z, or set ALLOW_UNSTABLE=1")
    if number := _leading_number(version):
        for place, declared in checkout.versions.items():
            if number != (declared if stable_order(version) else _leading_number(declared)):
                raise Refusal(f"{version} disagrees with {place}, which says {declared!r}; change one of them")
    if stable_order(version) and checkout.tags.get(version, checkout.commit) != checkout.commit:
        raise Refusal(f"the git tag {version} is on another commit; check that out, or raise the version")
    return Release(version, checkout.commit + ("-dirty" if checkout.changes else ""), settings.architectures)


def _tag_of_commit(checkout: Checkout) -> str:
    tags = sorted(tag for tag, commit in checkout.tags.items() if commit == checkout.commit)
    candidates = [tag for tag in tags if stable_order(tag)] or tags
    if not candidates:
        raise Refusal("this commit has no git tag; tag it vX.Y.Z, or set VERSION")
    if len(candidates) > 1:
        raise Refusal(f"this commit has the tags {', '.join(candidates)}; set VERSION to one")
    return candidates[0]


def _leading_number(version: str) -> str:
    match = re.match(r"v?(\d+\.\d+\.\d+)", version)
    return match[1] if match else ""


def mismatch(image: Image | Chart, release: Release) -> str:
    """How it differs from what this release would build, or nothing."""
    if isinstance(image, Chart):
        return (
            "" if image.revision == release.revision else f"was built from {image.revision!r}, not {release.revision}"
        )
    if image.builds.keys() != set(release.architectures):
        return f"is for {' '.join(sorted(image.builds)) or 'no architecture'}, not {' '.join(release.architectures)}"
    for version, revision in image.builds.values():
        if (version, revision) != (release.version, release.revision):
            return f"was built as {version!r} from {revision!r}, not as {release.version} from {release.revision}"
    return ""


def make_plan(settings: Settings, release: Release, repositories: Mapping[str, Repository]) -> Plan:
    push = tuple(name for name, found in repositories.items() if _needs_push(name, found, settings, release))
    highest = max((tag for found in repositories.values() for tag in found.tags), key=stable_order, default="")
    if settings.skip_push_latest:
        return Plan(push, "SKIP_PUSH_LATEST is set")
    if not stable_order(release.version):
        return Plan(push, f"{release.version} is not stable")
    if stable_order(highest) > stable_order(release.version):
        return Plan(push, f"{highest} is higher")
    return Plan(push, "")


def _needs_push(name: str, found: Repository, settings: Settings, release: Release) -> bool:
    if release.tag(name) not in found.tags:
        return True
    problem = "exists already; raise the version, finish a half-published release with --resume"
    if settings.resume and found.content:
        difference = mismatch(found.content, release)
        if release.revision.endswith("-dirty"):
            difference = "cannot be compared with uncommitted changes"
        if not difference:
            return False
        problem = f"{difference}; resume from the commit and LINUX_ARCH that built it"
    if stable_order(release.version) and not settings.allow_override:
        raise Refusal(f"{settings.registry}/{name}:{release.tag(name)} {problem}, or set ALLOW_OVERRIDE=1")
    return True
