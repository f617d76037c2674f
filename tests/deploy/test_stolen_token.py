"""What nodeRestriction.enabled: true refuses. Each refused request differs in one way from one that is allowed."""

import uuid

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from common.contract.ownership import provisioned_by
from common.kube.resources import JOBS, LEASES, NODES, VOLUMES
from lab.admission import wait_for_policies
from lab.cluster import SERVICE_ACCOUNTS, Cluster
from lab.wait import until
from tests.deploy.agents import OTHER_TAINT, RACK, VALUES, Agent
from tests.deploy.chart import Release
from tests.deploy.manifests import affinity, marks, merged, pinned_to, term, upstream_volume


@pytest.fixture(scope="module")
def installed(plane):
    cluster = Cluster(plane.api, f"t{uuid.uuid4().hex[:8]}")
    release = Release(plane, cluster.namespace)
    release.apply(VALUES | {"nodeRestriction": {"enabled": True}}, crds=True)
    yield release
    release.helm("uninstall", release.name)
    cluster.remove_drives_crd()


@pytest.fixture(scope="module")
def agents(installed, tmp_path_factory):
    """The victim's name starts with the thief's. The long names are alike in all that survives their shortening."""
    short, long = installed.name, ".".join([installed.name, *["n" * 39] * 6])
    nodes = {"thief": short, "victim": f"{short}-2", "long-thief": f"{long}.a", "long-victim": f"{long}.b"}
    agents = {role: Agent(installed, node, tmp_path_factory.mktemp(role)) for role, node in nodes.items()}
    wait_for_policies(installed.plane.api)
    return agents


@pytest.fixture
def thief(agents):
    return agents["thief"]


@pytest.fixture
def victim(agents):
    return agents["victim"]


@pytest.mark.parametrize("length", ["", "long-"])
def test_what_an_agent_may_write_no_other_may(agents, length):
    agents[f"{length}thief"].assert_confined(agents[f"{length}victim"])


def test_a_token_without_a_node_writes_nothing(installed, unique, tmp_path):
    agent = Agent(installed, unique, tmp_path)
    account, body = installed.fullname, {"spec": {}}
    reply = agent.admin.request("create", SERVICE_ACCOUNTS, account, installed.name, subresource="token", body=body)
    agent.use(installed.plane.write_kubeconfig(tmp_path / "unbound", {"token": reply["status"]["token"]}))
    for request in agent.usual_writes():
        assert "names no node" in agent.refused(*request)


def test_a_new_pv_is_pinned_to_the_agents_node(thief, victim):
    here, there = term(names.HOSTNAME, thief.hostname), term(names.HOSTNAME, victim.hostname)
    shared = {"storageClassName": "shared", "local": {"path": "/mnt/shared/a"}}

    def volume(*terms, spec=None):
        changes = {"spec": {"nodeAffinity": affinity(*terms), **(spec or {})}}
        return "create", VOLUMES, "", merged(thief.new_volume(), changes)

    assert thief.write(*volume(here, RACK, spec=shared))
    for request, cause in (
        (volume(there), "hostname"),
        (volume(term(names.HOSTNAME, "a-future-node")), "of the agent's own Node"),
        (volume(term(names.HOSTNAME, thief.node)), "of the agent's own Node"),
        (volume(term(names.HOSTNAME, thief.hostname, victim.hostname)), "one hostname"),
        (volume(term(names.HOSTNAME, thief.hostname, operator="NotIn")), "one hostname"),
        (volume(term("rack", thief.hostname)), "one hostname"),
        (volume(term("metadata.name", thief.node, kind="matchFields")), "hostname"),
        (volume(here, there), "selector of its class"),
        (volume(here, RACK), "selector of its class"),
        (volume(here, there, spec=shared), "selector of its class"),
        (volume(here, RACK, there, spec=shared), "selector of its class"),
        (volume(here, term("rack", "a", operator="NotIn"), spec=shared), "selector of its class"),
    ):
        assert cause in thief.refused(*request), request


def test_a_node_cannot_take_anothers_hostname(installed, victim, unique, tmp_path):
    thief = Agent(installed, unique, tmp_path)
    thief.hostname = victim.hostname
    thief.admin.patch(NODES, thief.node, {"metadata": {"labels": {names.HOSTNAME: victim.hostname}}})
    try:
        until(lambda: "of another Node" in thief.refused("create", VOLUMES, "", thief.new_volume()))
    finally:
        thief.admin.request("delete", NODES, thief.node)
        wait_for_policies(thief.admin)


@pytest.mark.usefixtures("installed")
def test_without_the_look_up_the_hostname_must_be_the_nodes_name(release, tmp_path):
    release.apply(VALUES | {"nodeRestriction": {"enabled": True, "lookUpHostnames": False}})
    agent = Agent(release, release.name, tmp_path)
    wait_for_policies(agent.admin)
    assert "set nodeRestriction.lookUpHostnames" in agent.refused("create", VOLUMES, "", agent.new_volume())
    agent.hostname = agent.node
    assert agent.write("create", VOLUMES, "", agent.new_volume())


def test_a_new_pv_is_a_local_one_in_a_folder_of_its_class(thief):
    for changes, cause in (
        ({"spec": {"local": None, "hostPath": {"path": "/mnt/own/a"}}}, "only local PVs"),
        ({"spec": {"storageClassName": "gp3"}}, "hostDir of its class"),
        *[
            ({"spec": {"local": {"path": path}}}, "hostDir of its class")
            for path in ("/etc", "/mnt/own/", "/mnt/own/.", "/mnt/own/a/b", "/mnt/owner", "/mnt/shared/a")
        ],
        ({"metadata": {"labels": None}}, "the label"),
        ({"metadata": {"annotations": None}}, "only local PVs"),
    ):
        assert cause in thief.refused("create", VOLUMES, "", merged(thief.new_volume(), changes)), changes


def test_a_pv_cannot_be_passed_off_as_another_nodes(thief, victim):
    for metadata in (
        {"labels": {names.NODE: victim.node}},
        {"annotations": {names.NODE_NAME: victim.node}},
        {"annotations": {names.PROVISIONED_BY: provisioned_by(victim.node)}},
        {"annotations": {names.PROVISIONED_BY: "ebs.csi.aws.com"}},
    ):
        thief.refused("create", VOLUMES, "", merged(thief.new_volume(), {"metadata": metadata}))
        thief.refused("patch", VOLUMES, thief.pv, {"metadata": metadata})
    assert "class" in thief.refused("patch", VOLUMES, thief.pv, {"spec": {"storageClassName": "gp3"}})


def test_anothers_pv_cannot_be_relabelled(thief, victim, unique):
    by_hand = upstream_volume(unique, "", thief.hostname, "own", "/mnt/own/c")
    thief.admin.create(VOLUMES, merged(by_hand, {"metadata": {"annotations": None}}))
    mine = merged(marks(thief.node), {"metadata": {"annotations": {names.PROVISIONED_BY: provisioned_by(thief.node)}}})
    for name in (victim.pv, victim.upstream_pv, unique):
        assert "only local PVs" in thief.refused("patch", VOLUMES, name, mine)
        assert "only local PVs" in thief.refused("delete", VOLUMES, name)


@pytest.mark.parametrize("length", ["", "long-"])
def test_a_drive_cannot_change_hands(agents, length):
    thief, victim = agents[f"{length}thief"], agents[f"{length}victim"]
    mine, theirs = (agent.new_drive(None)["metadata"] for agent in (thief, victim))
    for metadata in (
        theirs,
        {"labels": None},
        {"labels": {names.NODE: agents["victim"].node}},
        {"ownerReferences": [victim.owner]},
        {"ownerReferences": [thief.owner, victim.owner]},
    ):
        assert "only LocalDrives" in thief.refused(
            "create", DRIVES, "", merged(thief.new_drive(), {"metadata": metadata})
        )
        assert "only LocalDrives" in thief.refused("patch", DRIVES, thief.drive, {"metadata": metadata})
    thief.refused("create", DRIVES, "", merged(thief.new_drive(), {"metadata": {"ownerReferences": None}}))
    assert "only LocalDrives" in thief.refused("patch", DRIVES, victim.drive, {"metadata": mine})
    assert "status must name" in thief.refused(
        "patch", DRIVES, thief.drive, {"status": {"node": victim.node}}, "status"
    )


@pytest.mark.parametrize(
    ("length", "lost", "mendable"),
    [
        ("", ["labels"], True),
        ("", ["ownerReferences"], True),
        ("", ["labels", "ownerReferences"], False),
        ("long-", ["labels"], True),
        ("long-", ["ownerReferences"], False),
    ],
)
def test_a_drive_without_its_label_or_owner_is_mended_only_by_its_own_node(agents, unique, length, lost, mendable):
    thief, victim = agents[f"{length}thief"], agents[f"{length}victim"]
    victim.admin.create(DRIVES, merged(victim.new_drive(unique), {"metadata": dict.fromkeys(lost)}))
    thief.refused("patch", DRIVES, unique, thief.new_drive(unique))
    assert (victim.write if mendable else victim.refused)("patch", DRIVES, unique, victim.new_drive(unique))


def test_of_its_own_node_an_agent_changes_only_the_taint(thief, victim):
    for changes in (
        {"spec": {"taints": None}},
        {"spec": {"taints": [OTHER_TAINT, {"key": "new", "effect": "NoExecute"}]}},
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {names.HOSTNAME: victim.hostname}}},
        {"metadata": {"labels": None}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"metadata": {"ownerReferences": [victim.owner]}},
    ):
        patch = changes | {"spec": {"taints": [OTHER_TAINT]} | changes.get("spec", {})}
        assert "only lift the taint" in thief.refused("patch", NODES, thief.node, patch), changes


def test_no_other_lease_can_be_made_or_imitated(thief, victim):
    for name in (f"{thief.release.fullname}-cleanup", f"{thief.lease}-3"):
        thief.refused("create", LEASES, "", merged(thief.new_lease(), {"metadata": {"name": name}}))
    thief.refused("update", LEASES, thief.lease, {"metadata": {"labels": {names.NODE: victim.node}}})


def test_a_job_is_only_a_wipe_on_the_agents_node(thief, victim):
    [cleaner] = thief.new_job()["spec"]["template"]["spec"]["containers"]
    secret = {"secretKeyRef": {"name": "a", "key": "a"}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone", "labelSelector": {}}]}

    def pod(**fields):
        return {"spec": {"template": {"spec": fields}}}

    def container(**fields):
        return pod(containers=[cleaner | fields])

    for changes, cause in (
        ({"metadata": {"name": "backup"}}, "labelled for its own node"),
        ({"metadata": {"labels": {names.HOSTNAME: victim.node}}}, "labelled for its own node"),
        (pod(affinity=None), "pinned"),
        (pod(affinity=pinned_to(victim.node)), "pinned"),
        (pod(affinity=pinned_to(thief.node, victim.node)), "pinned"),
        (pod(nodeName=victim.node), "only the fields"),
        (pod(schedulerName="other"), "only the fields"),
        (pod(affinity={"podAntiAffinity": apart}), "only the fields"),
        (pod(hostNetwork=True), "only the fields"),
        (pod(initContainers=[cleaner | {"name": "first"}]), "only the fields"),
        ({"spec": {"parallelism": 1000}}, "only the fields"),
        ({"spec": {"template": {"metadata": {"labels": {"app": "db"}}}}}, "only the fields"),
        ({"spec": {"template": {"metadata": {"annotations": {"inject": "secrets"}}}}}, "only the fields"),
        (pod(serviceAccountName=f"{thief.release.fullname}-cleanup"), "the agent's account"),
        (container(image="other"), "the chart's image"),
        (pod(containers=[cleaner, cleaner | {"name": "second"}]), "one container"),
        (pod(volumes=[{"name": "a", "secret": {"secretName": "a"}}]), "may mount only"),
        (pod(volumes=[{"name": "a", "hostPath": {"path": "/"}}]), "may mount only"),
        (container(command=["sh"]), "only the agent's wipe"),
        (container(args=["--check"]), "only the agent's wipe"),
        (container(env=[{"name": "PYTHONPATH", "value": "/dev"}]), "only the agent's wipe"),
        (container(env=[{"name": "LOCAL_PV_BLKDEVICE", "valueFrom": secret}]), "only the agent's wipe"),
        (container(envFrom=[{"secretRef": {"name": "a"}}]), "only the agent's wipe"),
        (container(lifecycle={"postStart": {"exec": {"command": ["sh"]}}}), "only the agent's wipe"),
    ):
        assert cause in thief.refused("create", JOBS, "", merged(thief.new_job(), changes)), changes


def test_a_job_that_upstream_left_is_deleted_only_by_its_nodes_agent(thief, victim):
    job = merged(victim.new_job("cleanup-upstream"), {"spec": {"template": {"spec": {"affinity": None}}}})
    victim.admin.create(JOBS, job, victim.namespace)
    assert victim.write("delete", JOBS, "cleanup-upstream")
    thief.refused("delete", JOBS, "cleanup-upstream")
