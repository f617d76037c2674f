"""Helm, run on the chart."""

import json
import subprocess
from pathlib import Path

import yaml

from common.kube.resources import CONFIG_MAPS, Resource
from lab.binaries import find

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/local-volume-provisioner"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("deploy/examples/*.yaml"))}
ALERTS = CHART / "files/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DAEMON_SETS = Resource("apps", "v1", "daemonsets", "DaemonSet")
DEPLOYMENTS = Resource("apps", "v1", "deployments", "Deployment")
CLEANUP = {"enabled": True, "storageClassNames": ["fast-disks"]}
TAINT = {"key": "sig-storage-local-static-provisioner/agent-not-ready", "effect": "NoSchedule"}


class Refused(Exception):
    """What the command wrote to stderr."""


def run(program, *arguments, text=""):
    result = subprocess.run([find(program), *arguments], input=text, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stderr)
    return result.stdout


class Objects(list):
    def of(self, kind):
        return [item for item in self if item["kind"] == kind]

    def one(self, kind):
        [item] = self.of(kind)
        return item

    def pod(self, kind="DaemonSet"):
        return self.one(kind)["spec"]["template"]

    def container(self, kind="DaemonSet"):
        [container] = self.pod(kind)["spec"]["containers"]
        return container

    def config(self):
        return {key: yaml.safe_load(text) for key, text in self.one("ConfigMap")["data"].items()}


def template(values=None, *flags, release="r", namespace="ns"):
    arguments = ["template", release, CHART, f"--namespace={namespace}", "--values=-", *flags]
    return run("helm", *arguments, text=json.dumps(values or {}))


def render(values=None, *flags, **names):
    return Objects(filter(None, yaml.safe_load_all(template(values, *flags, **names))))


class Release:
    """A release on a real control plane, in a namespace of the same name."""

    def __init__(self, plane, name):
        self.plane = plane
        self.name = name
        self.fullname = f"{name}-local-static-provisioner"

    def helm(self, *arguments, text=""):
        return run("helm", *arguments, f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={self.name}", text=text)

    def apply(self, values, crds=False):
        """A CRD outlives its release, so by default none is left behind for the control plane's other tests."""
        flags = ["--install", "--values=-", f"--skip-crds={not crds}"]
        return self.helm("upgrade", self.name, CHART, *flags, text=json.dumps(values))

    def get(self, resource, suffix=""):
        return self.plane.api.get(resource, self.fullname + suffix, self.name)

    def config(self):
        return self.get(CONFIG_MAPS, "-config")["data"]
