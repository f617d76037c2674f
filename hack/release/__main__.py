"""The steps of a release, in order."""

import hashlib
import os
import sys
from pathlib import Path

from release import build, skopeo
from release.checkout import read_checkout
from release.plan import (
    CHART_REPOSITORY,
    DOCKERFILES,
    REPOSITORIES,
    Plan,
    Release,
    Repository,
    choose_release,
    make_plan,
    mismatch,
)
from release.settings import Settings, read_settings
from release.tools import ROOT, Refusal, ToolFailed, require, show


def ask_registry(settings: Settings, release: Release) -> Plan:
    found = {
        name: skopeo.read_repository(f"{settings.registry}/{name}", release.tag(name) if settings.resume else "")
        for name in REPOSITORIES
    }
    return make_plan(settings, release, found)


def describe(settings: Settings, release: Release, plan: Plan) -> str:
    source = f"take from dist/{release.version}" if settings.skip_build else f"build with {settings.build_tool}"
    lines = [f"Release {release.version} of {release.revision}, for {' '.join(release.architectures)}:"]
    lines += [f"package the chart into dist/{release.version}"]
    lines += [f"{source}: {name}" for name in plan.images]
    for name in REPOSITORIES:
        lines += [f"{'push and check' if name in plan.push else 'keep'} {settings.registry}/{name}:{release.tag(name)}"]
    lines += [f"leave latest, because {plan.latest_stays}" if plan.latest_stays else "move latest of both images"]
    return "\n  ".join(lines)


def confirm() -> None:
    print("Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refusal("not confirmed, so nothing was built; answer y, or set CONFIRM=1")


def make_files(settings: Settings, release: Release, plan: Plan) -> Path:
    """Gives the packaged chart."""
    chart = build.package_chart(release, settings.registry)
    if plan.images and not settings.skip_build:
        build.require_builder(settings)
        for name in plan.images:
            try:
                build.build_image(name, release, settings)
            except ToolFailed as error:
                raise Refusal(f"cannot build {name}: {error}; nothing was pushed") from None
    return chart


def check_files(settings: Settings, release: Release, plan: Plan) -> None:
    advice = "run without SKIP_BUILD" if settings.skip_build else "check that the base image has those architectures"
    for name in plan.images:
        try:
            problem = mismatch(skopeo.read_image(build.built_image(name, release)), release)
        except ToolFailed:
            problem = "is missing or unreadable"
        if problem:
            raise Refusal(f"dist/{release.version}/{name} {problem}; nothing was pushed; {advice}")


def push_chart(settings: Settings, release: Release, chart: Path) -> None:
    name = f"{settings.registry}/{CHART_REPOSITORY}:{release.tag(CHART_REPOSITORY)}"
    show("helm", "push", chart, f"oci://{settings.registry}/{Path(CHART_REPOSITORY).parent}")
    expected = f"sha256:{hashlib.sha256((ROOT / chart).read_bytes()).hexdigest()}"
    if (served := skopeo.read_chart(f"docker://{name}").digest) != expected:
        raise Refusal(f"{name} is served as {served}, but {expected} was pushed")


def push(settings: Settings, release: Release, plan: Plan, chart: Path) -> None:
    repositories = {name: f"{settings.registry}/{name}" for name in DOCKERFILES}
    try:
        for name in plan.images:
            image = skopeo.publish(build.built_image(name, release), f"{repositories[name]}:{release.version}")
            print(f"Published {repositories[name]}:{release.version}@{image.digest}", flush=True)
        if CHART_REPOSITORY in plan.push:
            push_chart(settings, release, chart)
        if not plan.latest_stays:
            for repository in repositories.values():
                skopeo.publish(f"docker://{repository}:{release.version}", f"{repository}:latest")
    except Refusal as error:
        raise Refusal(f"{error}; the release may be half-published: finish it with SKIP_BUILD=1 and --resume") from None


def main(settings: Settings) -> None:
    checkout = read_checkout()
    release = choose_release(settings, checkout)
    if settings.dry_run:
        print(describe(settings, release, make_plan(settings, release, dict.fromkeys(REPOSITORIES, Repository()))))
        print("The registry was not asked. It may have this version already, or a higher one that keeps latest.")
        return
    require("skopeo", "reads and writes the registry")
    require("helm", "packages and pushes the chart")
    plan = ask_registry(settings, release)
    print(describe(settings, release, plan), flush=True)
    if not settings.confirm:
        confirm()
    chart = make_files(settings, release, plan)
    # A build takes minutes, in which the tree may change or someone else may publish.
    if choose_release(settings, read_checkout()) != release:
        raise Refusal("the work tree changed during the build; nothing was pushed; run this again")
    plan = ask_registry(settings, release)
    check_files(settings, release, plan)
    push(settings, release, plan, chart)
    latest = f"stays, because {plan.latest_stays}" if plan.latest_stays else "has moved to it"
    print(f"Released {release.version}; latest {latest}. The chart is oci://{settings.registry}/{CHART_REPOSITORY}")


if __name__ == "__main__":
    try:
        main(read_settings(sys.argv[1:], os.environ))
    except (Refusal, OSError) as error:
        sys.exit(f"release.sh: {error}")
    except KeyboardInterrupt:
        sys.exit("release.sh: interrupted; if anything was pushed, finish with --resume")
