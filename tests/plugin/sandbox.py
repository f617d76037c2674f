"""One test's corner of the cluster, and ways to run the plugin on it."""

import io
import itertools
import json
import os
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from common.contract import names
from common.contract.self_report import SelfReport
from common.kube.errors import Conflict, NotFound
from common.kube.resources import CLAIMS, LEASES, NODES, PODS, VOLUMES
from kubectl_localpv.main import run
from kubectl_localpv.terminal import Terminal
from lab.wait import until


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def ok(self):
        assert self.status == 0, self.out + self.err
        return self.out

    @property
    def error(self):
        assert self.status == 1, self.out + self.err
        (line,) = [line for line in self.err.splitlines() if not line.startswith("Warning")]
        return line


class Keyboard(io.StringIO):
    """A terminal's input. `meanwhile` runs while the question is open."""

    def __init__(self, answer, meanwhile=lambda: None):
        super().__init__(answer)
        self.meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self.meanwhile()
        return super().readline()


def claim_spec(storage_class, size="1Gi", **fields):
    spec = {"storageClassName": storage_class, "accessModes": ["ReadWriteOnce"]}
    return spec | {"resources": {"requests": {"storage": size}}} | fields


class Sandbox:
    """Its namespace, its class and the label that its pods select Nodes by are all `name`."""

    def __init__(self, plane, cluster, folder):
        self.plane, self.cluster, self.api, self.folder = plane, cluster, plane.api, folder
        self.name = cluster.namespace
        self.kubeconfig = plane.write_kubeconfig(folder / "kubeconfig", namespace=self.name)
        self.env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(plane.folder / "cache")}
        self.never_ready = set()  # images
        self._numbers = itertools.count()
        self._stop = threading.Event()
        self._kubelet = threading.Thread(target=self._act_as_kubelet)
        cluster.add_class(self.name, volumeBindingMode="WaitForFirstConsumer")

    def run(self, *arguments, keyboard=None, kubeconfig=None):
        terminal = Terminal(keyboard or io.StringIO(), io.StringIO(), io.StringIO())
        status = run([f"--kubeconfig={kubeconfig or self.kubeconfig}", *map(str, arguments)], terminal)
        return Result(status, terminal.output.getvalue(), terminal.errors.getvalue())

    def shell(self, command, stdin=""):
        done = subprocess.run(
            ["bash", "-c", command], env=self.env, input=stdin, capture_output=True, text=True, timeout=120
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def explain(self, subject):
        """The findings by cause."""
        return {entry["cause"]: entry for entry in json.loads(self.run("explain", subject, "-ojson").ok)["findings"]}

    def items(self, command):
        """What `list` or `capacity` says of this sandbox's class."""
        return json.loads(self.run(command, "--class", self.name, "-ojson").ok)["items"]

    def node(self, suffix, agent=True):
        name = f"{self.name}-{suffix}"
        self.cluster.add_node(name, {"site": self.name, names.HOSTNAME: f"host-{name}"})
        room = {"pods": "100"}
        self.api.request("patch", NODES, name, subresource="status", body={"status": {"allocatable": room}})
        if agent:
            self.lease(name)
        return name

    def lease(self, node, holder="agent", renewed=None, classes=()):
        stamp = (renewed or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": 3600, "renewTime": stamp}
        metadata = {"generateName": "agent-", "labels": {names.NODE: node}}
        metadata["annotations"] = SelfReport(version="0", classes=classes).annotations() if classes else {}
        self.api.create(LEASES, {"metadata": metadata, "spec": spec}, self.name)

    def volume(self, node, size="1Gi", notes=None, **spec):
        """A PV as an agent publishes it."""
        name = f"{self.name}-pv{next(self._numbers)}"
        annotations = {names.NODE_NAME: node, names.PROVISIONED_BY: f"local-volume-provisioner-{node}"} | (notes or {})
        term = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [f"host-{node}"]}]}
        spec = {
            "capacity": {"storage": size},
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.name,
            "persistentVolumeReclaimPolicy": "Delete",
            "local": {"path": f"/mnt/disks/{name}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        } | spec
        metadata = {"name": name, "annotations": {key: value for key, value in annotations.items() if value}}
        self.api.create(VOLUMES, {"metadata": metadata, "spec": spec})
        until(lambda: self.cluster.volume(name).phase != "Pending", f"the phase of {name}")
        return name

    def released(self, node, policy="Retain", notes=None, **spec):
        gone = {"namespace": self.name, "name": "gone", "uid": "old-uid"}
        name = self.volume(node, notes=notes, claimRef=gone, persistentVolumeReclaimPolicy=policy, **spec)
        until(lambda: self.cluster.volume(name).released, f"{name} to be released")
        return name

    def held(self, node, **spec):
        return self.released(node, notes={names.HELD: "it had data", names.HELD_FOR: "old-uid"}, **spec)

    def bound(self, node, claim, **spec):
        name = self.volume(node, **spec)
        self.cluster.bind(claim, self.cluster.volume(name))
        return name

    def claim(self, name, size="1Gi", **fields):
        body = {"metadata": {"name": name}, "spec": claim_spec(self.name, size, **fields)}
        return self.api.create(CLAIMS, body, self.name)

    def pod(self, name, *claims):
        volumes = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
        spec = {
            "containers": [{"name": "c", "image": "app"}],
            "volumes": volumes,
            "nodeSelector": {"site": self.name},
        }
        self.api.create(PODS, {"metadata": {"name": name}, "spec": spec}, self.name)

    def start_pods(self):
        """From now on scheduled pods become Ready, and deleted ones go, as a kubelet would report."""
        self._kubelet.start()

    def close(self):
        self._stop.set()
        if self._kubelet.is_alive():
            self._kubelet.join()

    def _act_as_kubelet(self):
        while not self._stop.wait(0.05):
            for pod in self.api.items(PODS, self.name):
                with suppress(NotFound, Conflict):
                    self._report(pod)

    def _report(self, pod):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if "deletionTimestamp" in pod["metadata"]:
            body = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
            self.api.request("delete", PODS, name, self.name, body=body)
        elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
            self.set_ready(name, pod["spec"]["containers"][0]["image"] not in self.never_ready, uid)

    def set_ready(self, name, ready, uid=None):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
        body = {"metadata": {"uid": uid} if uid else {}, "status": {"phase": "Running", "conditions": conditions}}
        self.api.request("patch", PODS, name, self.name, subresource="status", body=body)
