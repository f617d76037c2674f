"""A git repository with the real release script and chart, and Dockerfiles that need no base and no emulator."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from lab.binaries import find
from lab.commands import run
from lab.images import CHECKOUT
from release.plan import DOCKERFILES

AGENT, CLEANUP = DOCKERFILES
CHART = "deploy/helm/local-volume-provisioner"


class Clone:
    def __init__(self, folder, registry, store):
        self.folder = folder
        self.registry = registry
        self.prefix = f"{registry.address}/team"
        self.shims = folder.parent / "shims"
        self.shims.mkdir()
        # Nothing of the developer's own settings may aim a release anywhere.
        self.env = {
            "PATH": f"{self.shims}:{os.environ['PATH']}:{Path(find('helm')).parent}",
            "HOME": str(folder.parent),
            "REGISTRY": self.prefix,
            "CONFIRM": "1",
            **registry.env,
            **store.env,
        }
        for name in ("hack/release", CHART):
            shutil.copytree(CHECKOUT / name, folder / name)
        for name in ("hack/release.sh", "pyproject.toml", ".gitignore"):
            shutil.copy(CHECKOUT / name, folder / name)
        for name in DOCKERFILES.values():
            real = (CHECKOUT / name).read_text()
            labels = real[real.index("ARG VERSION") : real.index("EXPOSE")]
            (folder / name).write_text(f"FROM scratch\nCOPY {name} /\n{labels}")
        self.git("init")
        self.commit_version("1.2.0")

    def git(self, *arguments):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return run("git", "-C", self.folder, *author, *arguments, env={"GIT_CONFIG_GLOBAL": os.devnull}).strip()

    def edit(self, name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.folder / name).read_text(), flags=re.MULTILINE)
        assert count
        (self.folder / name).write_text(text)

    def commit(self, tag):
        self.git("add", ".")
        self.git("commit", "--allow-empty", "--message=Change")
        self.git("tag", "--force", "--annotate", "--message=Release", tag)

    def commit_version(self, version):
        self.edit("pyproject.toml", "^version = .*", f'version = "{version}"')
        self.edit(f"{CHART}/Chart.yaml", "^(version|appVersion): .*", rf"\1: {version}")
        self.commit(f"v{version}")

    def start(self, *arguments, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self.folder / "hack/release.sh", *arguments]
        return subprocess.Popen(command, env=self.env | variables, cwd="/", text=True, **pipes)

    def release(self, *arguments, **variables):
        """What a run that succeeds prints."""
        process = self.start(*arguments, **variables)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    def refusal(self, *arguments, **variables):
        """The last line of a run that fails."""
        process = self.start(*arguments, **variables)
        output, errors = process.communicate()
        assert process.returncode == 1, output
        assert "Traceback" not in errors
        return errors.splitlines()[-1]

    def has_built(self):
        return (self.folder / "dist").exists()

    def tags(self, image):
        return set(self.registry.get(f"team/{image}/tags/list").get("tags") or ())

    def manifest(self, image, reference):
        return self.registry.get(f"team/{image}/manifests/{reference}")

    def labels(self, image, tag):
        """By architecture, read from the registry without the script's help."""
        found = {}
        for entry in self.manifest(image, tag)["manifests"]:
            config = self.registry.get(
                f"team/{image}/blobs/{self.manifest(image, entry['digest'])['config']['digest']}"
            )
            assert config["architecture"] == entry["platform"]["architecture"]
            found[config["architecture"]] = {
                key.split(".")[-1]: text for key, text in config["config"]["Labels"].items()
            }
        return found

    def latest(self):
        """The version that `latest` names, in each image."""
        return [self.labels(image, "latest")["amd64"]["version"] for image in (AGENT, CLEANUP)]
