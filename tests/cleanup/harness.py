"""Nodes, PVs and claims of a class that no other test uses, and real controllers that look after it."""

import time

from common.contract import names
from common.kube.resources import CLAIMS, EVENTS, NODES, VOLUMES
from lab.cluster import rule
from lab.process import Program
from lab.wait import stays, until

PROGRAM = "local-volume-node-cleanup"
BRAKE = "--max-missing-fraction=0.001"  # The share is this small because other tests' Nodes count as present.
CORE_RULES = [
    rule("", "persistentvolumes", "get list watch patch delete"),
    rule("", "persistentvolumeclaims", "get list watch delete"),
    rule("", "nodes", "get list watch"),
    rule("", "events", "create"),
]
MACHINE_RULES = [
    rule("karpenter.sh", "nodeclaims", "list watch"),
    rule("cluster.x-k8s.io", "machines", "list watch"),
    rule("machine.openshift.io", "machines", "list watch"),
]
POD_RULES = [rule("", "pods", "list delete")]
REPLACEMENT_RULES = [*POD_RULES, rule("apps", "statefulsets", "list"), rule("coordination.k8s.io", "leases", "list")]
LEASE_RULES = [rule("coordination.k8s.io", "leases", "get create update")]


def term(key, *values, operator="In"):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def on_host(*hosts):
    return term(names.HOSTNAME, *hosts)


def on_name(name):
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}


def volume_body(name, storage_class, terms, policy="Delete", annotations=None, **spec):
    return {
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {
            "storageClassName": storage_class,
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "persistentVolumeReclaimPolicy": policy,
            "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
            **({} if "hostPath" in spec else {"local": {"path": f"/mnt/disks/{name}"}}),
            **spec,
        },
    }


class Cleanup(Program):
    def figure(self, name, **labels):
        return self.metric(f"local_volume_node_cleanup_{name}", **labels)

    def wait_leading(self):
        until(lambda: self.figure("leader"), "leadership")


class Scene:
    """A PV and its claim have the same name. `scene("a")` is a name that belongs to this test."""

    def __init__(self, plane, cluster, folder):
        self.plane, self.cluster, self.api, self.folder = plane, cluster, cluster.api, folder
        self.namespace = self.storage_class = cluster.namespace
        self.controllers = []
        self._nodes, self._volumes = set(), set()

    def __call__(self, word):
        return f"{self.namespace}-{word}"

    def start(self, *flags, delay="0.3s", proxy=None, rules=None, lease_rules=LEASE_RULES, classes=None, ready=True):
        """With only the documented permissions. The brake is off, since other tests' Nodes share the server."""
        account = f"cleanup-{len(self.controllers)}"
        token = self.cluster.account(account, CORE_RULES + MACHINE_RULES if rules is None else rules, lease_rules)
        kubeconfig = self.folder / f"{account}.conf"
        self.plane.write_kubeconfig(kubeconfig, {"token": token}, self.namespace, proxy.url if proxy else "")
        command = [PROGRAM, f"--kubeconfig={kubeconfig}", f"--pvc-deletion-delay={delay}", "--max-missing-fraction=1"]
        command += [f"--storageclass-names={self.storage_class}"] if classes is None else classes
        controller = Cleanup([*command, *flags], self.folder / f"{account}.log")
        controller.account = account
        self.controllers.append(controller)
        if ready:
            controller.wait_ready()
        return controller

    def node(self, word, labels=None):
        self._nodes.add(self(word))
        return self.cluster.add_node(self(word), labels)

    def lose(self, *words):
        for word in words:
            self.cluster.delete(NODES, self(word))

    def volume(self, word, node="", terms=None, by_agent=True, storage_class="", annotations=None, **spec):
        """Without `by_agent` it is hand-made, so Kubernetes marks it Failed when its claim goes."""
        marks = {names.PROVISIONED_BY: f"local-volume-provisioner-{self(node)}"} if by_agent and node else {}
        terms = terms or [on_host(self(node))]
        marks |= annotations or {}
        body = volume_body(self(word), storage_class or self.storage_class, terms, annotations=marks, **spec)
        self._volumes.add(self(word))
        self.api.create(VOLUMES, body)
        return self(word)

    def pair(self, word, node="", **options):
        name = self.volume(word, node, **options)
        self.bind(name)
        return name

    def bind(self, name):
        until(lambda: self.cluster.volume(name).phase == "Available")  # or the claim waits for the binder's next round
        self.cluster.bind(name, self.cluster.volume(name))

    def claim(self, name):
        return self.api.get(CLAIMS, name, self.namespace)

    def annotate(self, resource, name, value):
        namespace = self.namespace if resource is CLAIMS else ""
        self.api.patch(resource, name, {"metadata": {"annotations": {names.CLEANUP: value}}}, namespace)

    def approve(self, name):
        """Approves a paused PV under a controller whose delay is long."""
        self.wait_status(name, "Paused: ")
        self.annotate(VOLUMES, name, "approved")
        self.wait_status(name, "Waiting: ")

    def wait_approval_removed(self, name):
        until(
            lambda: not self.untouched(name) or names.CLEANUP not in self.cluster.volume(name).annotations,
            f"the approval of {name} to be removed",
        )
        assert self.untouched(name)

    def status(self, name):
        return self.cluster.volume(name).annotations.get(names.CLEANUP_STATUS, "")

    def wait_status(self, name, start):
        until(lambda: self.status(name).startswith(start), f"{name} to say {start}")
        return self.status(name)

    def events(self, name, reason):
        return list(self.api.items(EVENTS, query={"fieldSelector": f"involvedObject.name={name},reason={reason}"}))

    def wait_event(self, name, reason):
        return until(lambda: self.events(name, reason), f"{reason} on {name}")[0]

    def untouched(self, *names):
        """Neither the PV nor, if it had one, its claim is deleted or being deleted."""
        for volume in map(self.cluster.volume, names):
            if not volume or volume.deleting:
                return False
            if volume.claim_uid and self.claim_is_deleted(volume.claim.name):
                return False
        return True

    def claim_is_deleted(self, name):
        claim = self.claim(name)
        return not claim or "deletionTimestamp" in claim["metadata"]

    def keeps(self, *names, seconds=1):
        stays(lambda: self.untouched(*names), f"{names} untouched", seconds)

    def wait_gone(self, *names):
        """Returns the time at which the last one was seen gone."""
        for name in names:
            until(lambda name=name: not self.cluster.volume(name) and not self.claim(name), f"{name} to go")
        return time.monotonic()

    def canary(self):
        """Waits until a controller has cleaned up a new stale PV, so it has had time for the older ones."""
        self.wait_gone(self.volume(f"canary-{len(self._volumes)}", "canary"))

    def close(self):
        for controller in self.controllers:
            controller.kill()
        for name in self._nodes:
            self.cluster.delete(NODES, name)
        for claim in self.api.items(CLAIMS, self.namespace):
            self.cluster.delete(CLAIMS, claim["metadata"]["name"], self.namespace, force=True)
        for name in self._volumes:
            self.cluster.delete(VOLUMES, name, force=True)
        for controller in self.controllers:
            assert "Traceback" not in controller.log()
