"""The agent against an API server that misbehaves, a second agent, and mistakes at start-up."""

import os
import subprocess
from pathlib import Path

import pytest

from common.contract.objects import Node
from common.contract.on_demand import Pools, provisioner_of
from common.kube.resources import LEASES, NODES, STORAGE_CLASSES
from lab.cluster import Cluster
from lab.control_plane import ControlPlane
from lab.wait import stays, until
from tests.agent.rig import CLUSTER_RULES, NAMESPACE_RULES, Rig, alive, has_canary, is_empty

pytestmark = pytest.mark.slow

QUICK_LEASE = ("--leader-elect-lease-duration=6s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=1s")


def leads(agent):
    return agent.metric("local_volume_provisioner_leader") == 1


def test_a_silent_connection_is_noticed(rig, proxy):
    rig.behind(proxy)
    path = rig.mount()
    agent = rig.start()
    used = rig.use(path)
    watches = len(proxy.seen("persistentvolumes.*watch=true"))
    proxy.stall("watch=true")
    rig.release(used)
    until(lambda: "no answer" in agent.get("/ready")[1], timeout=200, pause=0.5)
    assert has_canary(path)
    until(lambda: len(proxy.seen("persistentvolumes.*watch=true")) > watches)
    proxy.heal()
    rig.offered(path, after=used)


def test_the_server_is_down_at_start_and_restarts_later(disks, tmp_path):
    plane = ControlPlane(tmp_path / "plane")
    rig = Rig(plane, Cluster(plane.api), disks, tmp_path / "node", "node")
    try:
        rig.cluster.add_node("node")
        rig.cluster.add_class("node")
        path = rig.mount()
        plane.apiserver.kill()
        agent = rig.start(ready=False)
        until(lambda: "no answer from" in agent.get("/ready")[1])
        plane.restart_apiserver()
        used = rig.use(path)
        plane.restart_apiserver()
        rig.release(used)
        rig.offered(path, after=used)
        assert is_empty(path)
        assert agent.running
    finally:
        rig.host.close()
        plane.close()


@pytest.mark.parametrize("status", [429, 500, 410])
def test_errors_cause_no_spinning_and_no_action_on_a_stale_cache(rig, proxy, status):
    rig.behind(proxy)
    path = rig.mount()
    agent = rig.start()
    used = rig.use(path)
    proxy.fail("watch=true" if status == 410 else ".", status, retry_after=1 if status == 429 else 0)
    proxy.cut_watches()
    until(lambda: f"HTTP {status}" in agent.get("/ready")[1])
    rig.release(used)
    new = rig.mount("new")
    before = len(proxy.requests)
    stays(lambda: has_canary(path) and not rig.pv(new) and agent.get("/healthz")[0] == 200, seconds=2)
    assert len(proxy.requests) - before < 50
    proxy.heal()
    rig.offered(path, after=used)
    rig.offered(new)


@pytest.mark.parametrize(("resource", "verb"), [("persistentvolumes", "create"), ("nodes", "watch"), ("leases", "get")])
def test_a_missing_permission_is_named_until_it_is_granted(rig, cluster, plane, resource, verb):
    def without(rules):
        return [r | {"verbs": [v for v in r["verbs"] if (r["resources"], v) != ([resource], verb)]} for r in rules]

    token = cluster.account("agent", without(CLUSTER_RULES), without(NAMESPACE_RULES))
    rig.host.env["KUBECONFIG"] = str(plane.write_kubeconfig(rig.host.folder / "limited", {"token": token}))
    path = rig.mount()
    agent = rig.start(ready=False)
    until(lambda: f'grant the verb "{verb}" on "{resource}' in agent.get("/ready")[1])
    until(lambda: "grant the verb" in agent.log())
    cluster.grant("agent", CLUSTER_RULES, NAMESPACE_RULES)
    rig.offered(path)
    agent.wait_ready()


def test_upstreams_pod_with_our_image_names_all_that_is_missing(rig, cluster, plane, disks):
    disks.tmpfs(Path("/var/lib"))  # so that the default state folder is surely absent
    token = cluster.account("agent", [r for r in CLUSTER_RULES if r["resources"] != ["persistentvolumeclaims"]])
    rig.host.env["KUBECONFIG"] = str(plane.write_kubeconfig(rig.host.folder / "limited", {"token": token}))
    rig.mount()
    agent = rig.start("--state-dir=/var/lib/local-volume-provisioner", ready=False)
    told = until(lambda: "state folder /var" in (reply := agent.get("/ready")[1]) and reply)
    assert '"get" on "persistentvolumeclaims"' in told
    assert '"update" on "leases.coordination.k8s.io"' in told
    assert (rig.volumes(), agent.stop()) == ([], 0)


@pytest.mark.parametrize("own_folder", [False, True])
def test_two_agents_on_one_node_run_one_wipe_and_the_standby_takes_over(rig, tmp_path, own_folder):
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    first = rig.start()
    second = rig.start(*([f"--state-dir={tmp_path}/other-state"] if own_folder else []))
    assert (leads(first), leads(second)) == (True, False)
    rig.release(used := rig.use(path))
    rig.offered(path, after=used)
    assert len(rig.runs()) == 1
    assert first.stop() == 0
    until(lambda: leads(second), timeout=60)  # the Lease would last 120 s
    rig.offered(rig.mount("new"))


def test_a_crash_costs_no_wait_for_the_lease(rig):
    first, second = rig.start(), rig.start()
    first.kill()
    until(lambda: leads(second), timeout=60)
    lease = rig.api.get(LEASES, f"local-volume-provisioner-{rig.node}", rig.cluster.namespace)
    assert lease["spec"]["leaseTransitions"] == 1


def test_an_agent_that_loses_the_lease_finishes_its_wipe_and_starts_nothing(rig, proxy):
    rig.behind(proxy)
    rig.configure(blockCleanerCommand=rig.cleaner(wait=True))
    path = rig.link()
    agent = rig.start(*QUICK_LEASE)
    rig.release(used := rig.use(path))
    (cleaner,) = until(rig.runs)
    proxy.fail("leases", 500)
    until(lambda: not leads(agent))
    new = rig.mount("new")
    assert alive(cleaner)
    rig.finish()
    rig.ledger_has("reads as zero")
    stays(lambda: not rig.pv(new) and rig.pv(path).uid == used.uid and agent.running, seconds=0.6)
    proxy.heal()
    rig.offered(path, after=used)
    assert len(rig.runs()) == 1


def test_a_node_that_cannot_hear_of_claims_says_so(rig, proxy):
    rig.behind(proxy)
    rig.cluster.delete(STORAGE_CLASSES, rig.storage_class)
    rig.cluster.add_class(rig.storage_class, provisioner=provisioner_of(rig.storage_class))
    rig.configure(deviceSelector={"types": ["loop"], "minSize": "900Ti"}, prepare={"onDemand": True})
    proxy.fail("GET /api/v1/persistentvolumeclaims", 500)
    rig.start()

    def problem():
        pools = Pools.of(Node.decode(rig.api.get(NODES, rig.node)).pools, rig.storage_class)
        return pools and pools.problem

    assert "cannot watch claims" in until(problem)
    proxy.heal()
    until(lambda: not problem())


def test_a_ledger_from_a_later_release_is_left_as_it_is(rig):
    (ledger := rig.host.state_dir / "ledger.json").write_text('{"format": 99}')
    rig.mount()
    agent = rig.start(ready=False)
    until(lambda: "from a later release" in agent.get("/ready")[1])
    assert (rig.volumes(), ledger.read_text()) == ([], '{"format": 99}')


@pytest.mark.parametrize(
    ("flags", "env", "told"),
    [
        (["-discovery-period", "soon"], {}, "'soon' is not a duration"),
        (["--no-such-flag"], {}, "--no-such-flag"),
        (["--config-dir=/no/such"], {}, "cannot read the config at /no/such"),
        (["--listen-address=8080"], {}, "is not [host]:port"),
        (["--leader-elect-renew-deadline=10m"], {}, "must be below"),
        ([], {"MY_NODE_NAME": ""}, "MY_NODE_NAME"),
        ([], {"KUBECONFIG": "/no/such"}, "cannot use kubeconfig /no/such"),
    ],
)
def test_a_mistake_at_start_exits_with_one_line(rig, flags, env, told):
    command = ["local-volume-provisioner", f"--config-dir={rig.host.config_dir}", "--listen-address=", *flags]
    result = subprocess.run(command, env=os.environ | rig.host.env | env, capture_output=True, text=True)
    assert result.returncode == 2
    assert told in result.stderr
    assert result.stderr.count("\n") == 1
