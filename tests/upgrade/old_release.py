"""An earlier release, installed out of this repository's history."""

import subprocess
import sys

import pytest

from lab.commands import run
from lab.images import CHECKOUT

COMMITS = {
    "0.1.0": "ccbf3544ee2192f574eb46fdd42a184d08e44a46",
    "0.2.0": "13b28f6c938bc4cd51deb296c143ae80748a2d48",
}


class OldRelease:
    """Its own code, with the dependencies that this checkout has locked."""

    def __init__(self, version, folder):
        commit = COMMITS[version]
        if subprocess.run(["git", "-C", CHECKOUT, "cat-file", "-e", commit], capture_output=True).returncode:
            pytest.fail(f"commit {commit[:7]} is not in this clone; run git fetch --unshallow", pytrace=False)
        self.version, self._folder = version, folder
        archive, self.site = folder / "source.tar", folder / "site"
        run("git", "-C", CHECKOUT, "archive", "--prefix=source/", f"--output={archive}", commit)
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        run(sys.executable, "-m", "pip", "install", *offline, f"--target={self.site}", archive)
        self._env = ["env", f"PYTHONPATH={self.site}"]
        found = run(*self._env, sys.executable, "-P", "-c", "import agent; print(agent.__file__)")
        assert found.startswith(str(self.site)), "today's code hides the old release's"

    def command(self, program):
        return [*self._env, str(self.site / "bin" / program)]

    def chart(self):
        run("tar", "-xf", self._folder / "source.tar", "-C", self._folder)
        return next(self._folder.glob("source/**/local-volume-provisioner/Chart.yaml")).parent

    def image(self, store, todays):
        """Today's image with this release's code in front of its own, which takes no network to make."""
        container, name = store.buildah("from", todays), f"{todays.partition(':')[0]}:{self.version}"
        store.buildah("add", container, self.site, "/old")
        take_scripts = "sed -i '1c #!/opt/venv/bin/python3' /old/bin/* && cp /old/bin/* /opt/venv/bin"
        store.buildah("run", "--user=0", container, "sh", "-ec", take_scripts)
        store.buildah("config", "--env", "PYTHONPATH=/old", container)
        store.buildah("commit", "--rm", container, name)
        return name
