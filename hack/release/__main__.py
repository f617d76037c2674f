"""The steps of a release, in order."""

import os
import sys
from pathlib import Path

from release import build, skopeo
from release.checkout import read_checkout
from release.plan import DOCKERFILES, Plan, Release, Repository, choose_release, make_plan, mismatch
from release.settings import Settings, read_settings
from release.tools import Refusal, ToolFailed, require


def ask_registry(settings: Settings, release: Release) -> Plan:
    inspected = release.version if settings.resume else ""
    found = {name: skopeo.read_repository(f"{settings.registry}/{name}", inspected) for name in DOCKERFILES}
    return make_plan(settings, release, found)


def describe(settings: Settings, release: Release, plan: Plan) -> str:
    source = f"take from dist/{release.version}" if settings.skip_build else f"build with {settings.build_tool}"
    lines = [f"Release {release.version} of {release.revision}, for {' '.join(release.architectures)}:"]
    lines += [f"package the chart into dist/{release.version}"]
    lines += [f"{source}: {name}" for name in plan.push]
    for name in DOCKERFILES:
        lines += [f"{'push and check' if name in plan.push else 'keep'} {settings.registry}/{name}:{release.version}"]
    lines += [f"leave latest, because {plan.latest_stays}" if plan.latest_stays else "move latest of both images"]
    return "\n  ".join(lines)


def confirm() -> None:
    print("Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refusal("not confirmed, so nothing was built; answer y, or set CONFIRM=1")


def make_files(settings: Settings, release: Release, plan: Plan) -> Path:
    """Gives the packaged chart."""
    chart = build.package_chart(release, settings.registry)
    if plan.push and not settings.skip_build:
        build.require_builder(settings)
        for name in plan.push:
            try:
                build.build_image(name, release, settings)
            except ToolFailed as error:
                raise Refusal(f"cannot build {name}: {error}; nothing was pushed") from None
    return chart


def check_files(settings: Settings, release: Release, plan: Plan) -> None:
    advice = "run without SKIP_BUILD" if settings.skip_build else "check that the base image has those architectures"
    for name in plan.push:
        try:
            problem = mismatch(skopeo.read_image(build.built_image(name, release)), release)
        except ToolFailed:
            problem = "is missing or unreadable"
        if problem:
            raise Refusal(f"dist/{release.version}/{name} {problem}; nothing was pushed; {advice}")


def push(settings: Settings, release: Release, plan: Plan) -> None:
    repositories = {name: f"{settings.registry}/{name}" for name in DOCKERFILES}
    try:
        for name in plan.push:
            image = skopeo.publish(build.built_image(name, release), f"{repositories[name]}:{release.version}")
            print(f"Published {repositories[name]}:{release.version}@{image.digest}", flush=True)
        if not plan.latest_stays:
            for repository in repositories.values():
                skopeo.publish(f"docker://{repository}:{release.version}", f"{repository}:latest")
    except Refusal as error:
        raise Refusal(f"{error}; the release may be half-published: finish it with SKIP_BUILD=1 and --resume") from None


def main(settings: Settings) -> None:
    checkout = read_checkout()
    release = choose_release(settings, checkout)
    if settings.dry_run:
        print(describe(settings, release, make_plan(settings, release, dict.fromkeys(DOCKERFILES, Repository()))))
        print("The registry was not asked. It may have this version already, or a higher one that keeps latest.")
        return
    require("skopeo", "reads and writes the registry")
    require("helm", "packages the chart")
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
    push(settings, release, plan)
    latest = f"stays, because {plan.latest_stays}" if plan.latest_stays else "has moved to it"
    print(f"Released {release.version}; latest {latest}. The chart is {chart}")


if __name__ == "__main__":
    try:
        main(read_settings(sys.argv[1:], os.environ))
    except (Refusal, OSError) as error:
        sys.exit(f"release.sh: {error}")
    except KeyboardInterrupt:
        sys.exit("release.sh: interrupted; if anything was pushed, finish with --resume")
