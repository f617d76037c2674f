"""The shipped chart, installed with the images that were just built."""

from common.contract.volume import PersistentVolume
from common.kube.resources import PODS, VOLUMES
from lab import images
from lab.wait import until

CHART = images.CHECKOUT / "deploy/helm/local-volume-provisioner"
PATIENCE = 180  # seconds; it only ends a wait that has failed


class Installation:
    """The namespace, the release and its one class are all called `name`. The class finds its disks in `folder`."""

    def __init__(self, lab, name):
        self.lab = lab
        self.name = name
        self.folder = f"/mnt/{name}"
        self._installed = False

    def install(self, class_settings=None, source=CHART, **values):
        """Installs or upgrades, and waits for the rollout. `source` is the chart's folder."""
        for node in self.lab.nodes:
            node.run("mkdir", "-p", self.folder)
        values = {
            "image": images.AGENT,
            "fullnameOverride": self.name,
            "classes": [{"name": self.name, "hostDir": self.folder, "storageClass": True, **(class_settings or {})}],
            "readinessProbe": {"periodSeconds": 1},
            **values,
            "cleanup": {"image": images.CLEANUP, **values.get("cleanup", {})},
        }
        self.lab.helm("upgrade", "--install", self.name, source, f"--namespace={self.name}", values=values)
        self._installed = True
        self.await_rollout()

    def await_rollout(self):
        self.kubectl("rollout", "status", "daemonsets,deployments", f"--timeout={PATIENCE}s")

    def kubectl(self, *arguments):
        return self.lab.kubectl(f"--namespace={self.name}", *arguments)

    def pods(self, component="agent"):
        query = {"labelSelector": f"app.kubernetes.io/component={component}"}
        return list(self.lab.api.items(PODS, self.name, query=query))

    def agent_on(self, node):
        """The name of its pod."""
        (name,) = [pod["metadata"]["name"] for pod in self.pods() if pod["spec"]["nodeName"] == node.name]
        return name

    def volumes(self):
        return [
            volume
            for volume in map(PersistentVolume.decode, self.lab.api.items(VOLUMES))
            if volume.path.startswith(self.folder)
        ]

    def available(self, count=1):
        """Waits until exactly that many PVs are on offer."""

        def offered():
            volumes = [volume for volume in self.volumes() if volume.phase == "Available" and not volume.claim]
            return len(volumes) == count and volumes

        return until(offered, f"{count} available PVs", PATIENCE, pause=0.1)

    def successor(self, volume):
        """Waits for the PV that takes its place after a wipe."""

        def fresh():
            return next((new for new in self.volumes() if new.path == volume.path and new.uid != volume.uid), None)

        return until(fresh, f"the successor of {volume.name}", PATIENCE, pause=0.1)

    def close(self):
        if self._installed:
            self.lab.helm("uninstall", self.name, f"--namespace={self.name}", "--ignore-not-found")
