"""Reads charts, and reads and copies images, in registries (docker://NAME:TAG) and in folders (oci:PATH)."""

import hashlib
import json
import re

from release.plan import CHART_REPOSITORY, Chart, Image, Repository
from release.tools import Refusal, ToolFailed, output, show

REVISION = "org.opencontainers.image.revision"
_ASK = ("skopeo", "--command-timeout=2m")
# The wording depends on the registry and on skopeo's version. A 404 from the ping before it means "no registry".
_NO_REPOSITORY = re.compile(
    r"fetching tags list: (name unknown|repository name not known|(invalid status code from registry|StatusCode:) 404)"
)


def read_image(reference: str) -> Image:
    manifest = output(*_ASK, "inspect", "--raw", reference)
    builds = {}
    for entry in json.loads(manifest).get("manifests", ()):
        platform = entry.get("platform", {})
        if platform.get("os") == "linux":
            choice = ["--override-os=linux", f"--override-arch={platform['architecture']}"]
            choice += [f"--override-variant={platform['variant']}"] if "variant" in platform else []
            config = json.loads(output(*_ASK, *choice, "inspect", "--config", reference))
            labels = config.get("config", {}).get("Labels") or {}
            version, revision = (labels.get(f"org.opencontainers.image.{key}", "") for key in ("version", "revision"))
            builds[config["architecture"]] = (version, revision)
    return Image(f"sha256:{hashlib.sha256(manifest).hexdigest()}", builds)


def read_chart(reference: str) -> Chart:
    manifest = json.loads(output(*_ASK, "inspect", "--raw", reference))
    digest = next((layer["digest"] for layer in manifest.get("layers", ())), "")
    return Chart(digest, manifest.get("annotations", {}).get(REVISION, ""))


def read_repository(name: str, tag_to_inspect: str = "") -> Repository:
    read = read_chart if name.endswith(f"/{CHART_REPOSITORY}") else read_image
    try:
        tags = frozenset(json.loads(output(*_ASK, "list-tags", f"docker://{name}"))["Tags"] or ())
        return Repository(tags, read(f"docker://{name}:{tag_to_inspect}") if tag_to_inspect in tags else None)
    except ToolFailed as error:
        if _NO_REPOSITORY.search(str(error)):
            return Repository()
        advice = "check REGISTRY, log in, or create the repository"
        raise Refusal(f"cannot ask what {name} holds ({error}); {advice}") from None


def publish(source: str, name: str) -> Image:
    """Copies a manifest list to a registry, and checks that the registry now serves that very list."""
    expected = read_image(source)
    show("skopeo", "copy", "--all", "--preserve-digests", "--retry-times=3", source, f"docker://{name}")
    served = read_image(f"docker://{name}")
    if served != expected:
        raise Refusal(f"{name} is served as {served.digest}, but {expected.digest} was pushed")
    return served
