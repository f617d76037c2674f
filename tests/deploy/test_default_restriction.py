"""Node restriction with no value set: it confines a token, and lets through what worked without it."""

import uuid
from contextlib import closing

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from common.contract.ownership import provisioned_by
from common.kube.errors import Forbidden
from common.kube.resources import EVENTS, JOBS, LEASES, NODES, VOLUMES, Resource
from lab.admission import BINDINGS, POLICIES, wait_for_policies
from lab.cluster import Cluster, rule
from lab.commands import run
from lab.control_plane import ControlPlane
from lab.wait import until
from tests.deploy.agents import CLASSES, OTHER_TAINT, RACK, VALUES, Agent
from tests.deploy.chart import CHART, CLEANUP, DAEMON_SETS, ROOT, Refused, Release
from tests.deploy.manifests import affinity, merged, pinned_to, term, upstream_event, upstream_job, upstream_volume

SECRETS = Resource("", "v1", "secrets", "Secret")
RECOVERY_KEY = "local-volume-provisioner-recovery-key"
ENCRYPTED = {
    "name": "safe",
    "hostDir": "/mnt/safe/",
    "deviceSelector": {"models": ["none"]},
    "prepare": {"encrypt": True},
}
RELEASE_0_2 = "13b28f6"


@pytest.fixture(scope="module")
def installed(plane):
    cluster = Cluster(plane.api, f"t{uuid.uuid4().hex[:8]}")
    release = Release(plane, cluster.namespace)
    renamed = ["--leader-elect-resource-name=first", "--leader-elect-resource-name", "renamed"]
    release.apply(VALUES | {"classes": [*CLASSES, ENCRYPTED], "extraArgs": renamed}, crds=True)
    # What upstream's own role has, and a user with rbac.create: false keeps.
    cluster.grant(release.fullname, [rule("", "events nodes", "update patch")])
    yield release
    release.helm("uninstall", release.name)
    cluster.remove_drives_crd()


@pytest.fixture(scope="module")
def agents(installed, tmp_path_factory):
    """Neither Node's hostname label is its name."""
    agents = [Agent(installed, installed.name + suffix, tmp_path_factory.mktemp("agent")) for suffix in ("", "-2")]
    wait_for_policies(installed.plane.api)
    return agents


def pod(**fields):
    return {"spec": {"template": {"spec": fields}}}


def policies(release):
    own = {"labelSelector": f"app.kubernetes.io/instance={release.name}"}
    return {item["metadata"]["name"].rpartition("-")[2] for item in release.plane.api.items(POLICIES, query=own)}


@pytest.mark.oldest_kubernetes
def test_a_token_is_confined_to_its_node(agents):
    thief, victim = agents
    assert victim.lease == f"renamed-{victim.node}"
    thief.assert_confined(victim)


def test_no_policy_reads_other_objects(installed):
    """That is the only way for a policy's cost to depend on the size of the cluster."""
    own = {"labelSelector": f"app.kubernetes.io/instance={installed.name}"}
    bindings = list(installed.plane.api.items(BINDINGS, query=own))
    assert bindings and not any("paramRef" in binding["spec"] for binding in bindings)


def test_a_new_pv_may_have_any_one_hostname_but_only_a_path_of_its_class(agents):
    thief, victim = agents
    here, there = (term(names.HOSTNAME, agent.hostname) for agent in agents)
    assert thief.write("create", VOLUMES, "", merged(thief.new_volume(), {"spec": {"nodeAffinity": affinity(there)}}))
    for spec, cause in (
        ({"local": {"path": "/etc"}}, "hostDir of its class"),
        ({"nodeAffinity": affinity(here, RACK)}, "selector of its class"),
        ({"nodeAffinity": affinity(term(names.HOSTNAME, thief.hostname, victim.hostname))}, "one hostname"),
    ):
        for volume in (thief.new_volume(), upstream_volume("new", thief.node, thief.hostname, "own", "/mnt/own/a")):
            assert cause in thief.refused("create", VOLUMES, "", merged(volume, {"spec": spec}))


def test_upstreams_pods_work_on_their_own_node_and_on_no_other(agents):
    thief, victim = agents
    admin, namespace = victim.admin, victim.namespace
    admin.create(JOBS, upstream_job("cleanup-old", victim.node, "/mnt/own"), namespace)
    admin.create(EVENTS, upstream_event("old", victim.node, namespace), namespace)
    by_name_only = {"source": {"component": provisioned_by(victim.node)}}
    for request in (
        ("create", VOLUMES, "", upstream_volume("new", victim.node, victim.hostname, "own", "/mnt/own/a")),
        ("delete", VOLUMES, victim.upstream_pv),
        ("create", EVENTS, "", upstream_event("new", victim.node, namespace)),
        ("create", EVENTS, "", upstream_event("new", victim.node, namespace) | by_name_only),
        ("patch", EVENTS, "old", {"count": 2}),
        ("create", JOBS, "", upstream_job("cleanup-new", victim.node, "/mnt/own")),
        ("create", JOBS, "", upstream_job("cleanup-new", victim.node, ENCRYPTED["hostDir"])),
        ("delete", JOBS, "cleanup-old"),
        ("update", NODES, victim.node, merged(admin.get(NODES, victim.node), {"spec": {"taints": [OTHER_TAINT]}})),
    ):
        assert victim.write(*request)
        thief.refused(*request)
    mine = upstream_event("new", thief.node, namespace)
    thief.refused("patch", EVENTS, "old", {"source": mine["source"]})
    thief.refused("create", EVENTS, "", merged(mine, {"source": {"host": victim.node}}))


def test_a_job_like_upstreams_reaches_no_other_node_and_no_secret(agents):
    thief, victim = agents
    job = upstream_job("cleanup-new", thief.node, "/mnt/own")
    [cleaner] = job["spec"]["template"]["spec"]["containers"]
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "a"}}}
    volumes = [*job["spec"]["template"]["spec"]["volumes"], {"name": "a", "secret": {"secretName": "a"}}]
    for changes, cause in (
        (pod(nodeSelector=None), "pinned"),
        (pod(nodeSelector={names.HOSTNAME: victim.hostname}), "pinned"),
        (pod(affinity=pinned_to(victim.node)), "pinned"),
        (pod(nodeName=victim.node), "only the fields"),
        (pod(schedulerName="other"), "only the fields"),
        (pod(initContainers=[cleaner | {"name": "first"}]), "only the fields"),
        ({"spec": {"template": {"metadata": {"labels": {"k8s-app": "kube-dns"}}}}}, "only the fields"),
        (pod(serviceAccountName="other"), "the agent's account"),
        (pod(volumes=volumes), "may mount only"),
        (pod(containers=[cleaner | {"env": [secret]}]), "reads no Secret"),
        (pod(containers=[cleaner | {"envFrom": [{"secretRef": {"name": "a"}}]}]), "reads no Secret"),
    ):
        assert cause in thief.refused("create", JOBS, "", merged(job, changes)), changes


def test_a_job_may_have_another_image_and_what_webhooks_add(agents):
    agent, _ = agents
    [cleaner] = agent.new_job()["spec"]["template"]["spec"]["containers"]
    proxy = [{"name": "HTTPS_PROXY", "value": "localhost"}]
    changes = pod(containers=[cleaner | {"image": "localhost/mirror/agent:old", "env": proxy}], priorityClassName="a")
    changes["spec"]["template"]["metadata"] = {"labels": {"team": "storage"}, "annotations": {"mirrored": "true"}}
    assert agent.write("create", JOBS, "", merged(agent.new_job(), changes))


def test_further_labels_and_annotations_and_reads_of_other_nodes_are_allowed(agents):
    agent, other = agents
    labels = {f"{names.PREFIX}disk": "a", f"{names.PREFIX}device": "sda"}
    more = {"metadata": {"labels": labels, "annotations": {f"{names.PREFIX}installation": "a/b"}}}
    assert agent.write("create", VOLUMES, "", merged(agent.new_volume(), more))
    assert agent.write("patch", VOLUMES, agent.pv, more)
    assert agent.write("create", DRIVES, "", merged(agent.new_drive(), more))
    assert agent.write("patch", DRIVES, agent.drive, more)
    assert agent.api.get(NODES, other.node) and agent.api.get(LEASES, other.lease, other.namespace)
    assert list(agent.api.items(VOLUMES, query={"labelSelector": f"{names.NODE}={other.node}"}))


def test_the_only_secret_of_an_agent_is_the_recovery_key(installed, agents):
    agent, other = agents
    key = {"metadata": {"name": RECOVERY_KEY}, "type": "Opaque", "immutable": True, "stringData": {"key": "a"}}
    of_account = {"annotations": {"kubernetes.io/service-account.name": "default"}}
    for changes in (
        {"metadata": {"name": "other"}},
        {"metadata": of_account, "type": "kubernetes.io/service-account-token"},
        {"metadata": {"ownerReferences": [agent.owner]}},
    ):
        agent.refused("create", SECRETS, "", merged(key, changes))
    agent.api.create(SECRETS, key, agent.namespace)
    assert other.api.get(SECRETS, RECOVERY_KEY, agent.namespace)["data"] == {"key": "YQ=="}
    with pytest.raises(Forbidden):
        agent.api.get(SECRETS, f"sh.helm.release.v1.{installed.name}.v1", agent.namespace)

    Cluster(agent.admin, agent.namespace).grant(installed.fullname, [], [rule("", "secrets", "patch delete list")])
    until(lambda: may_list_secrets(agent), "the grant to be in force")
    agent.refused("patch", SECRETS, RECOVERY_KEY, {"metadata": {"labels": {"a": "b"}}})
    agent.refused("delete", SECRETS, RECOVERY_KEY)


def may_list_secrets(agent):
    try:
        return list(agent.api.items(SECRETS, agent.namespace))
    except Forbidden:
        return False


@pytest.mark.usefixtures("installed")
def test_values_that_adapt_the_policies(cluster, release, tmp_path):
    extra = [rule("", "nodes", "patch"), rule("coordination.k8s.io", "leases", "*"), rule("batch", "jobs", "get")]
    cluster.grant("default", [rule("", "persistentvolumes", "delete")])
    notes = release.apply(VALUES | {"rbac": {"extraRules": extra}, "nodeRestriction": {"lookUpHostnames": True}})
    assert "any change to the agent's own Node" in notes and "off for Leases" in notes and "hostname" not in notes
    assert policies(release) == {"persistentvolumes", "hostnames", "localdrives", "nodes", "events", "jobs"}
    thief, victim = (Agent(release, release.name + suffix, tmp_path / suffix) for suffix in ("-1", "-2"))
    wait_for_policies(cluster.api)

    label = {"metadata": {"labels": {"disks": "ready"}}}
    assert thief.write("patch", NODES, thief.node, label)
    thief.refused("patch", NODES, victim.node, label)
    assert "account default" in thief.refused("create", JOBS, "", upstream_job("cleanup-a", thief.node, "/mnt/own"))

    assert thief.write("create", VOLUMES, "", thief.new_volume())
    assert thief.write("create", VOLUMES, "", upstream_volume("new", thief.node, thief.node, "own", "/mnt/own/a"))
    thief.hostname = victim.hostname
    thief.refused("create", VOLUMES, "", thief.new_volume())
    thief.refused("create", VOLUMES, "", merged(thief.new_volume(), {"metadata": {"labels": None}}))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"nodeRestriction": {"enabled": False}}, "enabled is false. To turn it on, set"),
        ({"serviceAccount": {"create": False}}, "uses the account default"),
        ({"kubeConfigEnv": "/etc/kubeconfig"}, "kubeConfigEnv"),
        (
            {"serviceAccount": {"name": "a"}, "cleanup": CLEANUP | {"serviceAccount": {"create": False, "name": "a"}}},
            "shares the agent's account",
        ),
    ],
)
def test_where_it_is_off_the_notes_say_why(release, values, reason):
    notes = release.apply(values)
    assert "WARNING: node restriction is off" in notes and reason in notes
    assert not policies(release)


class PlaneWithoutPolicies(ControlPlane):
    def _start(self, program, *arguments):
        if program == "kube-apiserver":
            off = ",".join(f"{kind.api_version}/{kind.plural}=false" for kind in (POLICIES, BINDINGS))
            arguments += (f"--runtime-config={off}", "--disable-admission-plugins=ValidatingAdmissionPolicy")
        return super()._start(program, *arguments)


def test_a_cluster_without_the_policies_is_told_so(tmp_path):
    with closing(PlaneWithoutPolicies(tmp_path)) as plane:
        release = Release(plane, "default")
        with pytest.raises(Refused, match=r"needs Kubernetes 1\.30"):
            release.apply({"nodeRestriction": {"enabled": True}})
        notes = release.apply({})
        assert "node restriction is off" in notes and "has no ValidatingAdmissionPolicies" in notes
        assert release.get(DAEMON_SETS)


@pytest.fixture(scope="module")
def old_chart(tmp_path_factory):
    archive = tmp_path_factory.mktemp("old") / "chart.tgz"
    source = f"{RELEASE_0_2}:{CHART.relative_to(ROOT)}"
    run("git", "-C", ROOT, "archive", f"--prefix={CHART.name}/", f"--output={archive}", source)
    return archive


def install_old(release, chart, *flags):
    switches = (
        "--set=useJobForCleaning=true,removeNodeNotReadyTaint=true,classes[0].name=own,classes[0].hostDir=/mnt/own"
    )
    release.helm("install", release.name, chart, "--skip-crds", switches, *flags)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    "flags", [[], ["--reset-then-reuse-values", "--set=registry=localhost"]], ids=["bare", "reset"]
)
def test_an_upgrade_from_0_2_confines_the_pods_that_are_still_running(release, old_chart, tmp_path, flags):
    install_old(release, old_chart)
    thief, victim = (Agent(release, release.name + suffix, tmp_path / suffix) for suffix in ("-1", "-2"))
    assert thief.write("delete", VOLUMES, victim.pv)
    notes = release.helm("upgrade", release.name, CHART, *flags)
    assert "Node restriction is on" in notes and "does not check which hostname" in notes
    wait_for_policies(thief.admin)
    thief.assert_confined(victim)


def test_an_upgrade_that_reuses_the_old_defaults_is_told_how_to_turn_it_on(release, old_chart):
    install_old(release, old_chart)
    notes = release.helm("upgrade", release.name, CHART, "--reuse-values")
    assert "node restriction is off" in notes and "upgrade with --reset-then-reuse-values" in notes
    assert not policies(release)
    release.helm("upgrade", release.name, CHART, "--reset-then-reuse-values")
    assert "persistentvolumes" in policies(release) and "hostnames" not in policies(release)


@pytest.mark.parametrize("enabled", [True, False])
def test_an_upgrade_keeps_what_was_chosen_in_0_2(release, old_chart, enabled):
    install_old(release, old_chart, f"--set=nodeRestriction.enabled={str(enabled).lower()}")
    before = policies(release)
    notes = release.helm("upgrade", release.name, CHART, "--reset-then-reuse-values")
    assert policies(release) == before and ("hostnames" in before) == enabled
    assert ("node restriction is off" in notes) != enabled
