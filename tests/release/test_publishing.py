"""hack/release.sh with buildah, skopeo, helm and a registry on loopback."""

import shutil
from contextlib import closing

import pytest
import yaml

from lab.binaries import find
from lab.commands import run
from lab.registry import Registry
from lab.wait import until
from release.plan import CHART_REPOSITORY
from tests.release.clone import AGENT, CHART, CLEANUP

pytestmark = pytest.mark.slow

ONE = {"LINUX_ARCH": "amd64"}


def chart_images(clone, version):
    """As a user gets them from the chart in the registry."""
    chart = f"oci://{clone.prefix}/{CHART_REPOSITORY}"
    run(find("helm"), "pull", chart, f"--version={version}", f"--destination={clone.shims}", env=clone.env)
    (package,) = clone.shims.glob(f"*-{version}.tgz")
    rendered = run(find("helm"), "template", package, "--set=cleanup.enabled=true,cleanup.storageClassNames={a}")
    workloads = [item for item in yaml.safe_load_all(rendered) if item and item["kind"] in ("DaemonSet", "Deployment")]
    return {item["spec"]["template"]["spec"]["containers"][0]["image"] for item in workloads}


def test_a_tag_publishes_both_images_for_both_architectures_and_the_chart(clone):
    clone.release()

    for image in (AGENT, CLEANUP):
        assert clone.tags(image) == {"v1.2.0", "latest"}
        assert clone.manifest(image, "latest") == clone.manifest(image, "v1.2.0")
        labels = clone.labels(image, "v1.2.0")
        assert labels.keys() == {"amd64", "arm64"}
        for found in labels.values():
            assert (found["title"], found["version"]) == (image, "v1.2.0")
            assert found["revision"] == clone.git("rev-parse", "HEAD")
    assert chart_images(clone, "1.2.0") == {f"{clone.prefix}/{image}:v1.2.0" for image in (AGENT, CLEANUP)}
    assert clone.git("status", "--porcelain") == ""


def test_latest_follows_the_highest_stable_version(clone):
    clone.commit_version("1.10.0")
    clone.release(**ONE)
    clone.commit_version("1.9.1")
    assert "v1.10.0 is higher" in clone.release(**ONE)
    clone.release(VERSION="canary", ALLOW_UNSTABLE="true", **ONE)

    assert clone.tags(AGENT) == clone.tags(CLEANUP) == {"v1.10.0", "v1.9.1", "canary", "latest"}
    assert clone.latest() == ["v1.10.0", "v1.10.0"]
    canaries = {f"{clone.prefix}/{image}:canary" for image in (AGENT, CLEANUP)}
    assert chart_images(clone, "0.0.0-unstable-canary") == canaries


@pytest.mark.parametrize("survivor", [AGENT, CLEANUP])
def test_a_stable_tag_of_either_image_is_replaced_only_on_request(clone, registry, survivor):
    clone.release(SKIP_PUSH_LATEST="1", **ONE)
    assert clone.tags(survivor) == {"v1.2.0"}
    published = clone.manifest(survivor, "v1.2.0")
    shutil.rmtree(registry.repositories / "team" / (AGENT if survivor == CLEANUP else CLEANUP))
    shutil.rmtree(clone.folder / "dist")
    clone.commit("v1.2.0")

    assert f"{survivor}:v1.2.0 exists already" in clone.refusal(**ONE)
    assert f"{survivor}:v1.2.0 was built as" in clone.refusal("--resume", **ONE)
    assert not clone.has_built()
    assert clone.manifest(survivor, "v1.2.0") == published

    clone.release(ALLOW_OVERRIDE="1", **ONE)
    assert clone.labels(survivor, "v1.2.0")["amd64"]["revision"] == clone.git("rev-parse", "HEAD")


def test_a_published_chart_is_kept_when_resuming_and_replaced_only_on_request(clone, registry):
    clone.release(**ONE)
    published = clone.manifest(CHART_REPOSITORY, "1.2.0")
    assert f"keep {clone.prefix}/{CHART_REPOSITORY}:1.2.0" in clone.release("--resume", **ONE)
    for image in AGENT, CLEANUP:
        shutil.rmtree(registry.repositories / "team" / image)
    clone.commit("v1.2.0")

    assert f"{CHART_REPOSITORY}:1.2.0 exists already" in clone.refusal(**ONE)
    assert f"{CHART_REPOSITORY}:1.2.0 was built from" in clone.refusal("--resume", **ONE)
    assert clone.manifest(CHART_REPOSITORY, "1.2.0") == published
    clone.release(ALLOW_OVERRIDE="1", **ONE)
    assert clone.git("rev-parse", "HEAD") in clone.manifest(CHART_REPOSITORY, "1.2.0")["annotations"].values()


def test_a_chart_that_is_not_the_one_pushed_stops_the_release(clone):
    clone.release(**ONE)
    clone.commit("v1.2.0")
    (clone.shims / "helm").write_text(f'#!/bin/sh\n[ "$1" = push ] || exec {find("helm")} "$@"\n')
    (clone.shims / "helm").chmod(0o755)
    assert f"{CHART_REPOSITORY}:1.2.0 is served as" in clone.refusal(ALLOW_OVERRIDE="1", **ONE)


def test_nothing_is_pushed_when_the_second_build_fails(clone):
    clone.edit("Dockerfile.cleanup", "^COPY .*", "COPY absent /")
    clone.commit("v1.2.0")

    assert f"cannot build {CLEANUP}" in clone.refusal(**ONE)
    assert (clone.folder / "dist/v1.2.0" / AGENT).exists()
    assert f"{CLEANUP} is missing" in clone.refusal(SKIP_BUILD="1", **ONE)
    assert "is for amd64, not amd64 arm64" in clone.refusal(SKIP_BUILD="1")
    assert clone.tags(AGENT) == clone.tags(CLEANUP) == set()


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_half_published_release_is_finished(clone, registry, machine):
    obstacle = registry.repositories / "team" / CLEANUP / "_uploads"
    obstacle.parent.mkdir(parents=True)
    obstacle.touch()
    assert "--resume" in clone.refusal(**ONE)
    assert (clone.tags(AGENT), clone.tags(CLEANUP)) == ({"v1.2.0"}, set())
    assert clone.tags(CHART_REPOSITORY) == set()
    first = clone.manifest(AGENT, "v1.2.0")
    obstacle.unlink()

    if machine == "the same":
        (clone.shims / "buildah").symlink_to(shutil.which("false"))
        clone.release("--resume", SKIP_BUILD="1", **ONE)
    else:
        shutil.rmtree(clone.folder / "dist")
        clone.release("--resume", **ONE)
        assert not (clone.folder / "dist/v1.2.0" / AGENT).exists()
    assert clone.manifest(AGENT, "v1.2.0") == first
    assert (clone.latest(), clone.tags(CHART_REPOSITORY)) == (["v1.2.0", "v1.2.0"], {"1.2.0"})


def test_a_list_that_is_not_the_one_pushed_stops_the_release(clone):
    # Someone else's push lands just after ours.
    skopeo, repository = shutil.which("skopeo"), f"docker://{clone.prefix}"
    (clone.shims / "skopeo").write_text(f"""#!/bin/sh
{skopeo} "$@" || exit
case "$*" in copy*{CLEANUP}:v1.2.0) {skopeo} copy --all {repository}/{AGENT}:v1.2.0 {repository}/{CLEANUP}:v1.2.0;; esac
""")
    (clone.shims / "skopeo").chmod(0o755)

    assert f"{CLEANUP}:v1.2.0 is served as" in clone.refusal(**ONE)
    assert clone.tags(AGENT) == {"v1.2.0"}


@pytest.mark.parametrize(("event", "words"), [("published", "exists already"), ("committed", "work tree changed")])
def test_what_happens_after_the_first_look_is_noticed_before_the_push(clone, event, words):
    waiting = clone.start(CONFIRM="", **ONE)
    while "latest" not in (line := waiting.stdout.readline()):
        assert line, waiting.stderr.read()
    if event == "published":
        clone.release(**ONE)
    else:
        clone.commit("v1.2.0")
    before = clone.manifest(AGENT, "v1.2.0")

    assert words in waiting.communicate("y\n")[1]
    assert clone.manifest(AGENT, "v1.2.0") == before


def test_a_dry_run_prints_the_plan_and_contacts_nothing(clone, registry):
    for tool in ("skopeo", "buildah", "docker", "helm"):
        (clone.shims / tool).symlink_to(shutil.which("false"))
    plan = clone.release("--dry-run", CONFIRM="")

    assert "for amd64 arm64" in plan
    assert all(f"push and check {clone.prefix}/{image}:v1.2.0" in plan for image in (AGENT, CLEANUP))
    assert "/v2/" not in registry.process.log()
    assert not clone.has_built()


def test_refusals_come_before_any_build(clone):
    assert "not confirmed" in clone.refusal(CONFIRM="false")
    assert "ALLOW_UNSTABLE" in clone.refusal(VERSION="v1.2.0-rc.1")
    assert "disagrees with pyproject.toml" in clone.refusal(VERSION="v1.2.1")
    (clone.folder / "new file").touch()
    assert "ALLOW_DIRTY" in clone.refusal()
    clone.edit(f"{CHART}/Chart.yaml", "^appVersion: .*", 'appVersion: "1.1.0"')
    assert "the chart's appVersion, which says '1.1.0'" in clone.refusal(ALLOW_DIRTY="1")
    clone.commit_version("1.2.0")
    clone.git("commit", "--allow-empty", "--message=Later")
    assert "no git tag" in clone.refusal()
    assert "on another commit" in clone.refusal(VERSION="v1.2.0")
    assert not clone.has_built()


@pytest.mark.parametrize("fault", ["down", "untrusted", "no access", "broken", "no registry"])
def test_a_registry_that_cannot_be_asked_is_a_refusal(clone, tmp_path, fault):
    (tmp_path / "users").touch()
    settings = (
        {"auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}} if fault == "no access" else {}
    )
    with closing(Registry(tmp_path / "other", settings)) as other:
        trust = {} if fault == "untrusted" else other.env
        if fault == "down":
            other.close()
        elif fault == "broken":
            (other.repositories / "team").mkdir(parents=True)
            (other.repositories / "team" / CLEANUP).touch()
        elif fault == "no registry":  # it answers 404 to everything
            other.process.kill()
            other.process.env = {"REGISTRY_HTTP_PREFIX": "/elsewhere/"}
            other.process.start()
            until(lambda: other.process.log().count("listening on") == 2)
        assert "cannot ask what" in clone.refusal(REGISTRY=f"{other.address}/team", ALLOW_OVERRIDE="1", **trust)
    assert not clone.has_built()
