"""One node on which either release's agent can run. It knows the agents only by their commands and their PVs."""

import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from common.kube.errors import Conflict, NotFound
from common.kube.resources import JOBS, VOLUMES
from lab.disks import MIB
from lab.host import AGENT, Host
from lab.process import Process
from lab.wait import until

SECRET = b"a tenant's secret"
CLEANER = Path(__file__).with_name("cleaner.py")


def write_secret(path):
    if path.is_dir():
        (path / "secret").write_bytes(SECRET)
        return
    with path.open("r+b") as device:
        device.write(SECRET)
        os.fsync(device.fileno())


def has_secret(path):
    if path.is_dir():
        return (path / "secret").exists()
    with path.open("rb") as device:
        return device.read(len(SECRET)) == SECRET


class Server:
    """It has a class for mounts, one for linked devices, and one that selects the devices in `by_rule`."""

    def __init__(self, plane, cluster, disks, old_release, folder):
        self.cluster, self.api, self.disks = cluster, cluster.api, disks
        self.name = cluster.namespace
        self.host = Host(folder, self.name, plane.kubeconfig, self.name)
        self.folders = {kind: self.host.discovery_folder(kind) for kind in ("mount", "device", "rule")}
        self.by_rule = []
        self.pause = folder / "pause"
        self._commands = {"old": old_release.command(*AGENT), "new": AGENT}
        self._pods = []
        cluster.add_node(self.name)
        for kind in self.folders:
            cluster.add_class(f"{self.name}-{kind}")

    def start(self, release, ready=True, **keys):
        cleaner = [sys.executable, "-IS", CLEANER, self.host.folder]
        rule = {"types": ["loop"], "paths": self.by_rule, "settleTime": "0s"}
        settings = {
            "mount": {"filesystemCleanerCommand": cleaner, "unknownData": "Hold"},
            "device": {"blockCleanerCommand": cleaner, "unknownData": "Hold", "volumeMode": "Block"},
            "rule": {"deviceSelector": rule} if self.by_rule else {},
        }
        classes = {f"{self.name}-{kind}": {"hostDir": self.folders[kind]} | settings[kind] for kind in settings}
        self.host.configure({"storageClassMap": classes, **keys})
        env = {"JOB_CONTAINER_IMAGE": release}
        agent = self.host.start_agent("--discovery-period=200ms", env=env, command=self._commands[release])
        agent.wait_ready("/ready" if ready else "/healthz")
        return agent

    def add(self, kind, name):
        path = self.folders[kind] / name
        if kind == "mount":
            return self.disks.mount(self.disks.filesystem(16 * MIB), path)
        path.symlink_to(self.disks.device(12 * MIB))
        return path

    def volumes(self):
        return {Path(pv.path): pv for pv in self.cluster.volumes(self.name)}

    def wait(self, path, condition, what):
        return until(lambda: (pv := self.volumes().get(path)) and condition(pv) and pv, f"{path} to be {what}")

    def offered(self, path):
        return self.wait(path, lambda pv: pv.phase == "Available" and not (pv.claim or pv.deleting), "offered")

    def held(self, path):
        return self.wait(path, lambda pv: pv.held and pv.released, "held")

    def renewed(self, path, used):
        """Waits for another PV than `used` to be on offer, and checks that the data has gone."""
        self.wait(path, lambda pv: pv.uid != used.uid, "published again")
        self.offered(path)
        assert not has_secret(path), path

    def use(self, path):
        pv = self.offered(path)
        pv = self.cluster.bind(f"claim-{os.urandom(4).hex()}", pv)
        write_secret(path)
        return pv

    def recorded(self, pv):
        """Waits until the running agent has seen the PV's claim."""
        ledger = self.host.state_dir / "ledger.json"
        until(lambda: pv.claim.uid in ledger.read_text(), f"the claim of {pv.path} in the ledger")
        return pv

    def release(self, pv):
        self.cluster.release(pv.claim.name)

    def patch(self, pv, **spec):
        self.api.patch(VOLUMES, pv.name, {"spec": spec})

    def set_policy(self, pv, policy):
        self.patch(pv, persistentVolumeReclaimPolicy=policy)

    def cleaner_runs(self):
        file = self.host.folder / "runs"
        return Counter(map(Path, file.read_text().splitlines() if file.exists() else ()))

    def job(self, pv):
        return self.api.get(JOBS, f"cleanup-{pv.name}", self.name)

    def next_job(self, pv, after):
        """Waits for the Job that replaces that one, and lets the old one go as the garbage collector would."""

        def replaced():
            job = self.job(pv)
            if job and "deletionTimestamp" in job["metadata"]:
                with suppress(NotFound, Conflict):  # The agent may delete it again, without waiting for its pod.
                    metadata = {"finalizers": None, "resourceVersion": job["metadata"]["resourceVersion"]}
                    self.api.patch(JOBS, job["metadata"]["name"], {"metadata": metadata}, self.name)
            return job and job["metadata"]["uid"] != after["metadata"]["uid"] and job

        return until(replaced, f"a new Job for {pv.name}")

    def start_pod(self, job):
        """Runs the Job's container, from the release that its image names."""
        (container,) = job["spec"]["template"]["spec"]["containers"]
        command = [*self._commands[container["image"]], *container["args"]]
        self._pods.append(Process(command, self.host.folder / f"pod-{len(self._pods)}.log", self.host.env))
        return self._pods[-1]

    def end_job(self, job, pod):
        """Waits for the pod, and reports its end as the Job controller would after its last try."""
        status = {"succeeded": 1}
        if pod.child.wait(60):
            reason = {"status": "True", "reason": "BackoffLimitExceeded"}
            conditions = [reason | {"type": "FailureTarget"}, reason | {"type": "Failed"}]
            status = {"failed": 1, "conditions": conditions, "startTime": job["metadata"]["creationTimestamp"]}
        with suppress(NotFound):  # The agent may have acted on the pod's own report already.
            self.api.request(
                "patch", JOBS, job["metadata"]["name"], self.name, subresource="status", body={"status": status}
            )
        return pod.child.returncode

    def close(self):
        for process in self._pods:
            process.kill()
        self.host.close()
        self.pause.unlink(missing_ok=True)
