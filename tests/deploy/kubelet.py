"""A stand-in for the kubelet, which gives the real programs what their pods would get."""

import uuid

from common.kube.resources import PODS
from lab.admission import wait_for_policies
from lab.cluster import SERVICE_ACCOUNTS, Cluster
from lab.host import AGENT, Host
from lab.process import Process, Program
from lab.wait import until
from tests.deploy.chart import DAEMON_SETS, DEPLOYMENTS


class Kubelet:
    """Runs the release's containers as processes on one Node, and shows them in the API as running pods."""

    def __init__(self, release, folder, node=""):
        self.release = release
        self.api = release.plane.api
        self.node = node or release.name
        self.host = Host(folder / "host", self.node, folder / "none", release.name)
        self.programs = []

    def configure(self, values):
        """Like a real kubelet's, this config arrives after the admission policies that go with it."""
        self.release.apply(values)
        wait_for_policies(self.api)
        self.host.configure(self.release.config())

    def start_agent(self, *flags, command=AGENT):
        name, env = self.add_pod(template := self.release.get(DAEMON_SETS)["spec"]["template"])
        [container] = template["spec"]["containers"]
        env |= {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
        return self._show(name, container, self.host.start_agent(*container["args"], *flags, env=env, command=command))

    def start_controller(self, *flags):
        name, env = self.add_pod(template := self.release.get(DEPLOYMENTS, "-cleanup")["spec"]["template"])
        [container] = template["spec"]["containers"]
        command = ["local-volume-node-cleanup", *container["args"], *flags]
        return self._show(name, container, Program(command, self.host.folder / "cleanup.log", env))

    def run_job(self, job):
        """Runs its pod to the end, and gives the exit status."""
        name, env = self.add_pod(template := job["spec"]["template"])
        command = [*AGENT, *template["spec"]["containers"][0]["args"]]
        self.programs.append(pod := Process(command, self.host.folder / f"{name}.log", env))
        return pod.child.wait(60)

    def add_pod(self, template):
        """Gives the pod's name, and variables that lead to a token which is bound to it."""
        name, namespace = f"pod-{uuid.uuid4().hex[:8]}", self.release.name
        spec = template["spec"] | {"nodeName": self.node}
        self.api.create(PODS, {"metadata": template["metadata"] | {"name": name}, "spec": spec}, namespace)
        body = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}}
        account = spec["serviceAccountName"]
        reply = self.api.request("create", SERVICE_ACCOUNTS, account, namespace, subresource="token", body=body)
        kubeconfig = self.release.plane.write_kubeconfig(self.host.folder / name, {"token": reply["status"]["token"]})
        return name, {"KUBECONFIG": str(kubeconfig), "MY_NAMESPACE": namespace}

    def volume_at(self, path, other_than=None):
        """Waits for that path's Available PV."""
        cluster = Cluster(self.api, self.release.name)

        def find():
            fresh = [volume for volume in cluster.volumes(self.node) if not other_than or volume.uid != other_than.uid]
            return next((pv for pv in fresh if pv.path == str(path) and pv.phase == "Available" and not pv.claim), None)

        return until(find, f"a PV for {path}")

    def close(self):
        for program in self.programs:
            program.kill()
        self.host.close()

    def _show(self, name, container, program):
        self.programs.append(program)
        port = {"metadata": {"annotations": {"prometheus.io/port": str(program.port)}}}
        self.api.patch(PODS, name, port, self.release.name)
        status = {"status": {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}}
        self.api.request("patch", PODS, name, self.release.name, subresource="status", body=status)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            program.wait_ready(container[probe]["httpGet"]["path"])
        return program
