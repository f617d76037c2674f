"""The plugin against the real agent, on loop devices, and the real cleanup controller."""

import threading
from contextlib import closing

import pytest

from common.contract import names
from common.kube.resources import CLAIMS, NODES, VOLUMES
from lab.admission import Webhook, of_class
from lab.disks import MIB
from lab.host import Host
from lab.process import Program
from lab.wait import stays, until


class Disk:
    """One filesystem, published by an agent in a class of its own."""

    def __init__(self, sandbox, host, disks, size, policy):
        self.sandbox, self.host = sandbox, host
        self.storage_class = f"{sandbox.name}-disks"
        sandbox.cluster.add_class(self.storage_class, policy)
        folder = host.discovery_folder("fast")
        self.device = disks.filesystem(size)
        self.path = disks.mount(self.device, folder / "ssd0")
        self.secret = self.path / "secret"
        host.configure({"storageClassMap": {self.storage_class: {"hostDir": folder}}})
        self.agent = host.start_agent("--discovery-period=200ms")
        self.name = self.wait("available").name

    def wait(self, state):
        def reached():
            return next((v for v in self.sandbox.cluster.volumes(self.host.node) if v.state == state), None)

        return until(reached, f"a PV that is {state}")

    def use(self):
        self.sandbox.cluster.bind("tenant", self.wait("available"))
        self.secret.write_text("the tenant's")

    def retain(self):
        self.use()
        self.sandbox.cluster.release("tenant")
        return self.wait("retained")

    def hold(self):
        self.retain()
        self.sandbox.cluster.delete(VOLUMES, self.name)
        return self.wait("held")

    def finding(self, cause):
        return until(lambda: self.sandbox.explain(f"pv/{self.name}").get(cause), cause, pause=0.1)


@pytest.fixture
def make_disk(sandbox, disks, tmp_path):
    with closing(Host(tmp_path / "host", sandbox.node("a", agent=False), sandbox.kubeconfig, sandbox.name)) as host:
        yield lambda size=32 * MIB, policy="Retain": Disk(sandbox, host, disks, size, policy)


@pytest.mark.parametrize(("reach", "cause"), [(Disk.retain, "Retained"), (Disk.hold, "Held")])
def test_release_with_wipe(sandbox, make_disk, reach, cause):
    disk = make_disk()
    old = reach(disk)
    command = disk.finding(cause)["remedies"][-1]["command"]
    assert disk.secret.exists()
    assert sandbox.shell(f"{command} --yes").ok
    assert disk.wait("available").uid != old.uid
    assert not disk.secret.exists()
    assert list(sandbox.explain(f"pv/{disk.name}")) == ["OK"]


def test_release_with_its_data_to_one_claim_and_then_to_any(sandbox, make_disk):
    disk = make_disk()
    disk.hold()
    sandbox.cluster.add_claim("stranger", disk.storage_class)
    assert sandbox.run("release", disk.name, "--keep-data", f"--claim={sandbox.name}/heir", "--yes").ok
    stays(lambda: sandbox.cluster.claim_phase("stranger") == "Pending", seconds=1.5)
    heir = sandbox.cluster.add_claim("heir", disk.storage_class)["metadata"]["uid"]
    until(lambda: sandbox.cluster.claim_phase("heir") == "Bound")
    # A hand-over that comes before the agent's stamp looks like an old manifest, and is undone.
    until(lambda: heir in sandbox.cluster.volume(disk.name).annotations[names.LAST_CLAIM])
    assert disk.secret.read_text() == "the tenant's"

    sandbox.cluster.release("heir")
    disk.wait("retained")
    assert sandbox.run("release", disk.name, "--keep-data", "--yes").ok
    until(lambda: sandbox.cluster.claim_phase("stranger") == "Bound")
    assert disk.secret.read_text() == "the tenant's"


def test_explain_follows_a_disk_that_is_too_small_goes_missing_and_loses_its_agent(sandbox, make_disk, disks):
    disk = make_disk(1024 * MIB, "Delete")
    lack = 1024 - disk.wait("available").capacity // MIB
    sandbox.claim("big", storageClassName=disk.storage_class)
    assert f"{lack}Mi less than the 1Gi" in sandbox.explain("pvc/big")["TooSmall"]["message"]

    disk.use()
    disks.unmount(disk.path)
    assert str(disk.path) in disk.finding("DiskMissing")["message"]
    assert list(sandbox.explain("pvc/tenant")) == ["DiskMissing"]
    sandbox.cluster.release("tenant")
    disk.finding("WipeWaiting")
    assert "NoAgent" not in sandbox.explain(f"pv/{disk.name}")
    disk.agent.stop()
    assert "NoAgent" in sandbox.explain(f"pv/{disk.name}")


def test_explain_quotes_what_admission_refuses_the_agent_until_that_has_passed(sandbox, make_disk):
    disk = make_disk(policy="Delete")
    disk.use()
    node = f"node/{disk.host.node}"
    with Webhook(sandbox.plane, of_class(disk.storage_class)) as webhook:
        webhook.deny("no new PVs", "CREATE")
        may_delete = threading.Event()
        webhook.deny("PVs are kept", "DELETE", when=lambda _: not may_delete.is_set())
        sandbox.cluster.release("tenant")
        until(lambda: "PVs are kept" in sandbox.run("explain", f"pv/{disk.name}").ok, pause=0.1)
        may_delete.set()
        finding = until(lambda: not sandbox.cluster.volume(disk.name) and sandbox.explain(node).get("WriteRejected"))
        assert "no new PVs" in finding["message"]
    disk.wait("available")
    until(lambda: list(sandbox.explain(node)) == ["OK"], "the agent to report that it is ready again", pause=0.1)


def test_approve_cleanup_lifts_the_brake_for_one_node(sandbox, tmp_path):
    nodes = [sandbox.node(name) for name in "abc"]
    for node in nodes:
        sandbox.bound(node, f"on-{node}")
        sandbox.cluster.delete(NODES, node)
    flags = [f"--storageclass-names={sandbox.name}", "--pvc-deletion-delay=0s", "--max-missing-fraction=0"]
    controller = Program(
        ["local-volume-node-cleanup", *flags], tmp_path / "cleanup.log", {"KUBECONFIG": str(sandbox.kubeconfig)}
    )
    try:
        findings = [
            until(lambda n=node: sandbox.explain(f"pvc/on-{n}").get("CleanupPaused"), pause=0.1) for node in nodes
        ]
        assert sandbox.shell(f"{findings[0]['remedies'][-1]['command']} --yes").ok
        until(lambda: not sandbox.api.get(CLAIMS, f"on-{nodes[0]}", sandbox.name), "the approved claim to go")
        stays(lambda: [sandbox.cluster.claim_phase(f"on-{node}") for node in nodes[1:]] == ["Bound", "Bound"])
    finally:
        controller.kill()
