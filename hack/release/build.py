"""Makes a release's files in dist/VERSION: an OCI folder for each image, and the chart."""

import json
import shutil
import tempfile
import uuid
from pathlib import Path

from release.checkout import CHART
from release.plan import CHART_REPOSITORY, DOCKERFILES, Release
from release.settings import Settings
from release.skopeo import REVISION
from release.tools import ROOT, Refusal, ToolFailed, output, require, show


def _folder(release: Release) -> Path:
    """Relative to ROOT, where the tools run, since they cannot take a path with a colon or a comma."""
    return Path("dist") / release.version


def built_image(name: str, release: Release) -> str:
    return f"oci:{_folder(release) / name}"


def require_builder(settings: Settings) -> None:
    require(settings.build_tool, "builds the images (BUILD_TOOL takes buildah or docker)")
    if settings.build_tool == "docker":
        try:
            output("docker", "buildx", "version")
        except ToolFailed:
            raise Refusal("docker has no buildx plugin; install that, or buildah") from None


def build_image(name: str, release: Release, settings: Settings) -> None:
    target = _folder(release) / name
    shutil.rmtree(ROOT / target, ignore_errors=True)
    (ROOT / target).parent.mkdir(parents=True, exist_ok=True)
    arguments = {"VERSION": release.version, "REVISION": release.revision, "BASE_IMAGE": settings.base_image}
    flags = [
        f"--file={DOCKERFILES[name]}",
        *(f"--build-arg={key}={value}" for key, value in arguments.items() if value),
    ]
    platforms = [f"linux/{architecture}" for architecture in release.architectures]
    if settings.build_tool == "docker":
        flags += ["--build-arg=BUILDKIT_MULTI_PLATFORM=1"]  # a list, even of one platform
        flags += [f"--platform={','.join(platforms)}", f"--output=type=oci,tar=false,dest={target}"]
        show("docker", "buildx", "build", "--pull", "--provenance=false", *flags, ".")
        return
    manifest = f"localhost/{name}-{uuid.uuid4().hex}"  # buildah adds to a list that exists
    output("buildah", "manifest", "create", manifest)
    try:
        # No --layers: that cache can hand back another platform's layer, or another version's labels.
        for platform in platforms:
            show("buildah", "build", "--pull-always", f"--platform={platform}", f"--manifest={manifest}", *flags, ".")
        show("buildah", "manifest", "push", "--all", manifest, built_image(name, release))
    finally:
        output("buildah", "manifest", "rm", manifest)


def package_chart(release: Release, registry: str) -> Path:
    """A copy whose default images are this release's."""
    version = release.tag(CHART_REPOSITORY)
    edits = {
        '\nregistry: ""\n': f"\nregistry: {json.dumps(registry)}\n",
        ":v{{ .Chart.AppVersion }}": f":{release.version}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(CHART, Path(scratch) / CHART.name)
        values = (copy / "values.yaml").read_text()
        for old, new in edits.items():
            if old not in values:
                raise Refusal(f"the chart's values.yaml no longer has {old.strip()!r}; update hack/release/build.py")
            values = values.replace(old, new)
        (copy / "values.yaml").write_text(values)
        with (copy / "Chart.yaml").open("a") as file:  # helm push copies these to the manifest
            file.write(f"annotations: {json.dumps({REVISION: release.revision})}\n")
        output("helm", "package", copy, f"--version={version}", f"--destination={_folder(release)}")
    return _folder(release) / f"{CHART.name}-{version}.tgz"
