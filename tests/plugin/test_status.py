"""`status` and `report` against real agents, and what the other commands say when they cannot know."""

import json
from contextlib import closing
from functools import partial

import pytest

from agent.config.model import ClassSettings, Config
from common.contract import names
from common.contract.conditions import WIPE_IS_QUEUED
from common.contract.drive import DRIVES
from common.contract.objects import Node
from common.kube.resources import CLAIMS, CONFIG_MAPS, DAEMON_SETS, DEPLOYMENTS, NODES, PODS, STORAGE_CLASSES, VOLUMES
from kubectl_localpv.commands.report import CONFIG_KEYS, LEFT_OUT, PLAIN_SETTINGS
from lab.cluster import rule
from lab.wait import stays, until
from tests.agent.rig import MIB, Rig
from tests.deploy.chart import render


@pytest.fixture
def rig(sandbox, plane, cluster, disks, tmp_path):
    cluster.install_drives_crd()
    node = sandbox.node("a", agent=False)
    cluster.add_class(node, volumeBindingMode="WaitForFirstConsumer")
    with closing((rig := Rig(plane, cluster, disks, tmp_path / "host", node)).host):
        yield rig


def problems(sandbox, *flags):
    """By cause, those that name this test's objects. The control plane has those of other tests too."""
    result = sandbox.run("status", "-ojson", *flags)
    status = json.loads(result.out)
    assert result.status == bool(status["problems"]), result.err
    assert status["ok"] is (False if status["problems"] else None if status["notChecked"] else True)
    return {each["cause"]: each for each in status["problems"] if sandbox.name in json.dumps(each)}


def wait_for(sandbox, cause):
    return until(lambda: problems(sandbox).get(cause), cause, pause=0.2)


def test_it_follows_a_rejected_config_a_missing_class_and_a_dead_agent(sandbox, rig):
    mount = rig.disks.mount(rig.disks.filesystem(), rig.folder / "ssd0")
    rig.configure()
    agent = rig.start()
    sandbox.cluster.bind("data", rig.offered(mount))
    until(lambda: not problems(sandbox), "nothing to be wrong", pause=0.2)
    assert "live at version" in sandbox.run("status").out

    rig.host.configure({"storageClassMap": "{"})
    assert wait_for(sandbox, "ConfigRejected")["subject"] == f"node/{rig.node}"
    assert "ConfigRejected" not in problems(sandbox, "--ignore=ConfigRejected")
    rig.configure()
    sandbox.cluster.delete(STORAGE_CLASSES, rig.storage_class)
    assert sandbox.shell(wait_for(sandbox, "NoStorageClass")["remedies"][-1]["command"]).ok
    sandbox.cluster.add_class(rig.storage_class)
    until(lambda: not problems(sandbox), "both to be mended", pause=0.2)

    def listed(command):
        result = sandbox.run(command, "--node", rig.node, "-ojson")
        return {item["reportIsOld"] for item in json.loads(result.ok)["items"]}, "old" in result.err

    commands = "list", "capacity", "drives"
    assert list(map(listed, commands)) == [({False}, False)] * 3
    agent.stop()
    assert list(problems(sandbox)) == ["NoAgent"]
    assert list(map(listed, commands)) == [({True}, True)] * 3
    assert "NoAgent" in sandbox.run("list", "--node", rig.node).ok
    assert list(sandbox.explain("pvc/data")) == ["NoAgent"]


def test_a_rule_that_selects_no_drive_is_named_with_the_drives(sandbox, rig):
    device = rig.disks.device(12 * MIB)
    rule = {"types": ["loop"], "paths": [str(device)], "settleTime": "0s"}
    rig.configure(deviceSelector=rule | {"models": ["Samsung PM9A3"]})
    rig.start()
    sandbox.claim("db", "1Mi", storageClassName=rig.storage_class)
    sandbox.pod("app", "db")
    finding = wait_for(sandbox, "NoDriveSelected")
    assert '"models": ["Samsung PM9A3"]' in finding["message"] and '(model "unknown")' in finding["message"]
    assert sandbox.explain("pod/app")["NoDriveSelected"]["message"] == finding["message"]

    rig.configure(deviceSelector=rule)
    until(lambda: "NoDriveSelected" not in problems(sandbox), "the rule to select the drive", pause=0.2)


@pytest.mark.parametrize("kind", ["on demand", "beside a mount"])
def test_a_rule_that_selects_no_drive_is_not_hidden_by_an_empty_pool_or_by_other_volumes(sandbox, rig, kind):
    rule = {"types": ["loop"], "paths": [str(rig.disks.device(12 * MIB))], "models": ["Mistyped"]}
    rig.configure(deviceSelector=rule, **({"prepare": {"onDemand": True}} if kind == "on demand" else {}))
    rig.start()
    if kind == "on demand":
        until(lambda: Node.decode(sandbox.api.get(NODES, rig.node)).pools, "the agent to tell of its empty pools")
    else:
        sandbox.cluster.bind("data", rig.offered(rig.disks.mount(rig.disks.filesystem(), rig.folder / "ssd0")))
    assert "Mistyped" in wait_for(sandbox, "NoDriveSelected")["message"]
    if kind == "beside a mount":
        sandbox.claim("db", "1Mi", storageClassName=rig.storage_class)
        sandbox.pod("app", "db")
        assert list(sandbox.explain("pod/app")) == ["NoDriveSelected", "NoneFree"]


def test_a_rule_whose_drives_were_linked_by_hand_needs_nobody(sandbox, rig):
    link = rig.link(device=(device := rig.disks.device(12 * MIB)))
    rig.configure(deviceSelector={"types": ["loop"], "paths": [str(device)]})
    rig.start()
    sandbox.cluster.bind("data", rig.offered(link))
    until(lambda: not problems(sandbox), "nothing to be wrong", pause=0.2)
    stays(lambda: "NoDriveSelected" not in problems(sandbox))


def test_one_releases_agent_does_not_vouch_for_the_volumes_of_another(sandbox):
    node = sandbox.node("a", agent=False)
    sandbox.bound(node, "data")
    sandbox.lease(node, classes=["another"])
    assert "NoAgent" not in problems(sandbox)
    sandbox.lease(node, holder="", classes=[sandbox.name])
    assert f"no live agent for the class {sandbox.name}" in problems(sandbox)["NoAgent"]["message"]
    assert list(sandbox.explain("pvc/data")) == ["NoAgent"]
    assert [item["reportIsOld"] for command in ("list", "capacity") for item in sandbox.items(command)] == [True] * 2


def test_workloads_with_no_ready_pod_and_no_permissions_need_a_person(sandbox, request):
    values = {"fullnameOverride": sandbox.name, "cleanup": {"enabled": True, "storageClassNames": [sandbox.name]}}
    rendered = render(values, namespace=sandbox.name)
    for resource in DAEMON_SETS, DEPLOYMENTS:
        name = sandbox.api.create(resource, rendered.one(resource.kind), sandbox.name)["metadata"]["name"]
        request.addfinalizer(partial(sandbox.cluster.delete, resource, name, sandbox.name))
    found = json.loads(sandbox.run("status", "-ojson").out)["problems"]
    assert {"AgentsNotReady", "NodeRestrictionOff"} <= {each["cause"] for each in found}
    denied = {each["subject"]: each["message"] for each in found if each["cause"] == "PermissionMissing"}
    assert "get persistentvolumes" in denied[f"daemonset/{sandbox.name}"]
    assert "delete persistentvolumes" in denied[f"deployment/{name}"]


def test_a_held_volume_needs_a_person_and_a_retained_one_does_not(sandbox):
    node = sandbox.node("a")
    sandbox.released(node)
    assert problems(sandbox) == {}
    held = sandbox.held(node)
    assert {cause: each["subject"] for cause, each in problems(sandbox).items()} == {"Held": f"pv/{held}"}
    assert f"release {held} --wipe" in sandbox.run("status", "-owide").out


def test_a_class_with_no_volume_is_shown_and_needs_a_person(sandbox, rig):
    rig.configure()
    rig.start()
    assert wait_for(sandbox, "NoVolumes")["subject"] == f"storageclass/{rig.storage_class}"
    assert [rig.storage_class, "0"] in [line.split()[:2] for line in sandbox.run("status").out.splitlines()]


def test_data_that_waits_for_its_wipe_needs_a_person_once_a_newer_claim_has_its_name(sandbox):
    node = sandbox.node("a")
    old = sandbox.released(node, "Delete", notes={names.WIPE_AT: "2099-01-01T00:00:00Z"})
    assert problems(sandbox) == {}
    sandbox.bound(node, "gone")
    assert problems(sandbox)["DataAtRisk"]["subject"] == f"pv/{old}"


def test_a_missing_crd_comes_with_the_command_that_installs_it(sandbox, cluster, request):
    sandbox.node("a")

    def finding():
        found = json.loads(sandbox.run("status", "-ojson").out)["problems"]
        return next((each for each in found if each["cause"] == "NoCRD"), None)

    cluster.remove_drives_crd()
    assert sandbox.shell(f"cd {request.config.rootpath}; {finding()['remedies'][0]['command']}").ok
    until(lambda: not finding(), "the CRD to be served")


def test_what_it_may_not_read_is_not_called_sound(sandbox, plane, tmp_path):
    sandbox.bound(sandbox.node("a"), "data")
    rules = [rule("", "persistentvolumes nodes", "get list"), rule("storage.k8s.io", "*", "get list")]
    token = sandbox.cluster.account("viewer", rules)
    result = sandbox.run("status", kubeconfig=plane.write_kubeconfig(tmp_path / "viewer", {"token": token}))
    for gap in "whether the agents are live", "the drives", "whether node restriction is on", "how full the volumes":
        assert f"Not checked: {gap}" in result.out
    assert "Nothing needs a person" not in result.out
    listed = sandbox.run("list", "--class", sandbox.name, "-ojson", kubeconfig=tmp_path / "viewer")
    assert [item["reportIsOld"] for item in json.loads(listed.ok)["items"]] == [None]


def test_a_drained_node_comes_before_its_retiring_drive(sandbox, rig):
    mount = rig.disks.mount(rig.disks.filesystem(), rig.folder / "ssd0")
    rig.configure()
    rig.start()
    sandbox.cluster.bind("data", rig.offered(mount))
    until(lambda: any(drive.status.volumes for drive in sandbox.cluster.drives(rig.node)), "the drive")
    assert sandbox.run("retire", f"node/{rig.node}", "--yes").ok
    sandbox.api.patch(NODES, rig.node, {"spec": {"unschedulable": True}})
    sandbox.pod("app", "data")
    findings = until(lambda: "DriveRetiring" in (found := sandbox.explain("pod/app")) and found, "the retirement")
    assert list(findings) == ["NodeClosed", "DriveRetiring"]
    assert f"{rig.node} is cordoned" in findings["NodeClosed"]["message"]
    assert sandbox.shell(findings["NodeClosed"]["remedies"][0]["command"]).ok
    until(lambda: sandbox.api.get(PODS, "app", sandbox.name)["spec"].get("nodeName"), "the pod to be scheduled")


@pytest.mark.parametrize(("repelling", "names_its_namespace"), [("app", False), ("rival", False), ("app", True)])
def test_a_pod_that_anti_affinity_keeps_from_its_volume_is_told_the_node(sandbox, repelling, names_its_namespace):
    node, _ = sandbox.node("a"), sandbox.node("b")
    sandbox.bound(node, "data")
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    uid = sandbox.api.create(CONFIG_MAPS, {"metadata": {"name": "owner"}}, sandbox.name)["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid, "controller": True}
    for name, spec in ("rival", {"nodeName": node}), ("app", {"volumes": volumes}):
        term = {"topologyKey": names.HOSTNAME, "labelSelector": {"matchLabels": {"app": "db"}}}
        term["namespaces"] = [sandbox.name] * names_its_namespace
        affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        spec |= {"containers": [{"name": "c", "image": "app"}], "affinity": affinity if name == repelling else {}}
        metadata = {"name": name, "labels": {"app": "db"}, "ownerReferences": [owner]}
        sandbox.api.create(PODS, {"metadata": metadata, "spec": spec}, sandbox.name)
    ((cause, finding),) = sandbox.explain("pod/app").items()
    assert cause == "NodeClosed"
    assert all(words in finding["message"] for words in (f"pins the pod app to {node}", "anti-affinity", "rival"))
    assert "move pvc/data" in finding["remedies"][-1]["command"]


def test_a_report_has_no_token_and_nothing_of_a_tenants(sandbox, rig, tmp_path, request):
    secret = "hunter2"
    mount = rig.disks.mount(rig.disks.filesystem(), rig.folder / "ssd0")
    rig.configure(filesystemCleanerCommand=["sh", "-c", 'ls -r "$LOCAL_PV_FILESYSTEM" >&2; exit 3'])
    rig.start()
    pv = sandbox.cluster.bind("data", rig.offered(mount))
    (mount / secret).write_text(secret)
    for resource, name, namespace in (VOLUMES, pv.name, ""), (CLAIMS, "data", sandbox.name):
        sandbox.api.patch(resource, name, {"metadata": {"annotations": {"example.com/password": secret}}}, namespace)
    sandbox.cluster.add_class(f"{sandbox.name}-smb", mountOptions=[f"password={secret}"])
    classes = {"a": {"hostDir": "/mnt/a", "blockCleanCommand": ["wipe", secret], "moreFolders": [{"x": secret}]}}
    data = {"storageClassMap": json.dumps(classes), "my-cleaner.sh": f"wipe {secret}"}
    sandbox.api.create(CONFIG_MAPS, {"metadata": {"name": "config"}, "data": data}, sandbox.name)
    daemon_set = render({"fullnameOverride": sandbox.name}, namespace=sandbox.name).one("DaemonSet")
    for volume in daemon_set["spec"]["template"]["spec"]["volumes"]:
        volume.get("configMap", {})["name"] = "config"
    sandbox.api.create(DAEMON_SETS, daemon_set, sandbox.name)
    request.addfinalizer(lambda: sandbox.cluster.delete(DAEMON_SETS, sandbox.name, sandbox.name))
    sandbox.cluster.release("data")
    until(lambda: secret in sandbox.run("explain", f"pv/{pv.name}").ok, "the cleaner's words", pause=0.1)
    until(lambda: any(secret in event["message"] for event in sandbox.cluster.events(pv.uid)), "the Event")
    (drive,) = until(lambda: [each for each in sandbox.cluster.drives(rig.node) if each.status.served], "the drive")
    token = sandbox.api.get(DRIVES, drive.name)["status"]["token"]

    file = tmp_path / "report.json"
    assert sandbox.run("report", "-f", file).ok
    text = file.read_text()
    report = json.loads(text)
    assert pv.name in {each["name"] for each in report["volumes"]}
    assert drive.name in {each["name"] for each in report["drives"]}
    assert any(pv.name in line and LEFT_OUT in line for line in report["events"])
    assert report["workloads"][0]["config"]["storageClassMap"]["a"]["hostDir"] == "/mnt/a"
    assert secret not in text and token not in text
    assert "name another file" in sandbox.run("report", "-f", file).error
    assert file.read_text() == text


def test_a_report_has_no_argument_that_was_written_into_a_cleaners_name(sandbox, rig):
    mount = rig.disks.mount(rig.disks.filesystem(), rig.folder / "ssd0")
    rig.configure(filesystemCleanerCommand=["/opt/wipe --password hunter2"])
    agent = rig.start()
    sandbox.cluster.bind("data", rig.offered(mount))
    sandbox.cluster.release("data")
    rig.says(mount, "cannot run /opt/wipe: No such file or directory; give each of its arguments as an item")
    assert "hunter2" not in sandbox.run("report", "-f", "-").ok + agent.log()


def test_a_report_knows_every_key_of_the_config():
    assert set(CONFIG_KEYS.split()) == set(Config.keys().values())
    others = set(ClassSettings.keys().values()) - set(PLAIN_SETTINGS.split())
    assert others == {"blockCleanerCommand", "filesystemCleanerCommand", "moreFolders"}


def test_a_wait_that_ends_by_itself_needs_no_person(sandbox):
    queued = f"Waiting: 8 {WIPE_IS_QUEUED}"
    volume = sandbox.released(sandbox.node("a"), "Delete", notes={names.STATUS: queued})
    assert problems(sandbox) == {}
    sandbox.api.patch(VOLUMES, volume, {"metadata": {"annotations": {names.STATUS: "Waiting: it is still mounted"}}})
    assert list(problems(sandbox)) == ["WipeWaiting"]
