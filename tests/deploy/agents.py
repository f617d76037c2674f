"""The token of an agent's pod, and the requests that can be tried with it."""

from contextlib import closing

import pytest

from agent.main import parser
from common.contract import names
from common.contract.drive import DRIVES
from common.kube.api import Api
from common.kube.errors import Forbidden
from common.kube.resources import EVENTS, JOBS, LEASES, NODES, VOLUMES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.cluster import Cluster
from tests.deploy.chart import DAEMON_SETS, TAINT
from tests.deploy.kubelet import Kubelet
from tests.deploy.manifests import marks, merged, term, upstream_volume, wipe_job

DRY_RUN = {"dryRun": "All"}
OTHER_TAINT = {"key": "other", "effect": "NoSchedule"}
RACK = term("rack", "a")
CLASSES = [{"name": "own", "hostDir": "/mnt/own"}, {"name": "shared", "hostDir": "/mnt/shared", "selector": [RACK]}]
VALUES = {"classes": CLASSES, "image": "agent", "useJobForCleaning": True, "removeNodeNotReadyTaint": True}


class Agent:
    """A Node with a PV, a drive, a Lease and a Job, and the token of its agent's pod. All its writes are dry runs."""

    def __init__(self, release, node, folder):
        self.release, self.node, self.namespace = release, node, release.name
        self.admin = release.plane.api
        self.hostname = f"host-{names.digest(node)}"
        template = release.get(DAEMON_SETS)["spec"]["template"]
        [container] = template["spec"]["containers"]
        self.env = {variable["name"]: variable.get("value") for variable in container["env"]}
        lease = parser().parse_args(container["args"]).leader_elect_resource_name
        self.lease = names.shorten(f"{lease}-{node}", 253)
        self.pv, self.upstream_pv, self.job = (f"{kind}-{self.hostname}" for kind in ("pv", "upstream", "cleanup"))
        cluster = Cluster(self.admin, self.namespace)
        made = cluster.add_node(node, {names.HOSTNAME: self.hostname}, {"taints": [TAINT, OTHER_TAINT]})
        self.owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": made["metadata"]["uid"]}
        self.admin.create(VOLUMES, self.new_volume(self.pv))
        self.admin.create(VOLUMES, upstream_volume(self.upstream_pv, node, self.hostname, "own", "/mnt/own/b"))
        self.drive = self.admin.create(DRIVES, self.new_drive(f"drive-{self.hostname}"))["metadata"]["name"]
        self.admin.create(JOBS, self.new_job(self.job), self.namespace)
        self.admin.create(LEASES, self.new_lease(), self.namespace)
        with closing(Kubelet(release, folder, node)) as kubelet:
            self.use(kubelet.add_pod(template)[1]["KUBECONFIG"])

    def use(self, kubeconfig):
        self.api = Api(Transport("test", Clock(), str(kubeconfig)), Clock())

    def new_volume(self, name="new"):
        return merged(upstream_volume(name, self.node, self.hostname, "own", "/mnt/own/a"), marks(self.node))

    def new_job(self, name="cleanup-new"):
        return wipe_job(name, self.node, self.env["JOB_SERVICE_ACCOUNT"], self.env["JOB_CONTAINER_IMAGE"])

    def new_lease(self):
        labels = {names.NODE: names.label_value(self.node)}
        return {"metadata": {"name": self.lease, "labels": labels, "ownerReferences": [self.owner]}}

    def new_drive(self, name="new"):
        kind = {"apiVersion": f"{DRIVES.group}/{DRIVES.version}", "kind": DRIVES.kind}
        return merged(self.new_lease(), kind | {"metadata": {"name": name}, "spec": {"cordoned": True}})

    def write(self, verb, resource, name="", body=None, subresource=""):
        namespace = "" if resource in (VOLUMES, NODES, DRIVES) else self.namespace
        if resource == LEASES and verb == "update":
            body = merged(self.admin.get(LEASES, name, namespace), body)
        return self.api.request(verb, resource, name, namespace, subresource=subresource, body=body, query=DRY_RUN)

    def refused(self, *request):
        with pytest.raises(Forbidden, match="nodeRestriction: ") as raised:
            self.write(*request)
        return str(raised.value)

    def assert_confined(self, victim):
        """The victim may do all that an agent does, and this agent may do none of it in the victim's place."""
        for request in victim.usual_writes():
            assert victim.write(*request)
            self.refused(*request)

    def usual_writes(self):
        event = {"metadata": {"name": "new"}, "involvedObject": {"namespace": self.namespace}}
        return [
            ("create", VOLUMES, "", self.new_volume()),
            ("patch", VOLUMES, self.pv, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
            ("patch", VOLUMES, self.upstream_pv, marks(self.node)),
            ("delete", VOLUMES, self.pv),
            ("delete", VOLUMES, self.upstream_pv),
            ("create", DRIVES, "", self.new_drive()),
            ("patch", DRIVES, self.drive, {"spec": {"retire": True, "erase": "token"}}),
            ("patch", DRIVES, self.drive, {"status": {"node": self.node, "state": "Retired"}}, "status"),
            ("delete", DRIVES, self.drive),
            ("patch", NODES, self.node, {"spec": {"taints": [OTHER_TAINT]}}),
            ("update", LEASES, self.lease, {"spec": {"holderIdentity": "me"}}),
            ("create", JOBS, "", self.new_job()),
            ("delete", JOBS, self.job),
            ("create", EVENTS, "", event | {"source": {"host": self.node}}),
        ]
