"""Both real programs, with the flags, the config and exactly the permissions that the chart gives their pods."""

import json
import os
import re
import subprocess

import pytest
import yaml

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import CLAIMS, JOBS, LEASES, NODES, PODS, VOLUMES, Resource
from lab.host import AGENT, Host
from lab.wait import until
from tests.deploy.chart import ALERTS, CHART, DAEMON_SETS, EXAMPLES, ROOT, TAINT, render
from tests.deploy.scraper import Prometheus

pytestmark = pytest.mark.slow

CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles", "ClusterRole")
METRIC = r"local_volume_(?:provisioner|node_cleanup)_\w+"
# A loop device has no health log, and its erase ends before a scrape, and a pool needs the device mapper. So these are
# declared, but have no series here. The tests in the guest read them.
UNSEEN = r"local_volume_provisioner_(?:drive_(?!state|health)|pool_)\w+"


@pytest.fixture
def prometheus(plane, cluster, tmp_path):
    prometheus = Prometheus(tmp_path, plane.kubeconfig, cluster.namespace)
    yield prometheus
    prometheus.kill()


@pytest.mark.parametrize("example", ["defaults", *EXAMPLES])
def test_the_agent_accepts_each_examples_config(tmp_path, example):
    values = EXAMPLES.get(example) or yaml.safe_load((CHART / "values.yaml").read_text())
    # Never the example's own folders, which this machine may have.
    classes = [entry | {"mountDir": str(tmp_path / entry["name"])} for entry in values["classes"]]
    for entry in classes:
        os.mkdir(entry["mountDir"])
    more = {"classes": classes, "nodeLabels": ["zone"], "labelsForPV": {"size": 1}, "removeNodeNotReadyTaint": True}
    host = Host(tmp_path / "host", "node", tmp_path / "no-cluster")
    host.configure(render(values | more | {"useJobForCleaning": example != "unprivileged"}).one("ConfigMap")["data"])
    folders = [f"--config-dir={host.config_dir}", f"--state-dir={host.state_dir}"]
    result = subprocess.run([*AGENT, "--check", *folders], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert all(entry["name"] in result.stdout for entry in classes)


@pytest.mark.oldest_kubernetes
def test_both_programs_work_under_the_charts_permissions(plane, cluster, release, kubelet, disks, unique):
    api, folder = plane.api, kubelet.host.discovery_folder("fast")
    mount = disks.mount(disks.filesystem(), folder / "mount")
    (device := folder / "device").symlink_to(disks.device())
    cluster.add_node(kubelet.node, spec={"taints": [TAINT]})
    cluster.add_class(unique)
    cleanup = {"enabled": True, "storageClassNames": [unique], "pvcDeletionDelay": "1s", "deleteStuckPods": True}
    cleanup |= {"replaceDeadAfter": "1s", "extraArgs": ["--stale-pv-discovery-interval=1s"]}
    values = {
        "classes": [{"name": unique, "hostDir": str(folder)}],
        "removeNodeNotReadyTaint": True,
        "setPVOwnerRef": True,
        "cleanup": cleanup | {"maxMissingFraction": 1, "nodeIdentityLabels": ["example.com/machine"]},
    }
    kubelet.configure(values)
    agent, controller = kubelet.start_agent("--leader-elect-retry-period=1s"), kubelet.start_controller()
    until(lambda: not api.get(NODES, kubelet.node)["spec"].get("taints"), "the taint to be lifted")

    for path in (mount, device):
        used = cluster.bind(path.name, kubelet.volume_at(path))
        (mount / "data" if path == mount else device).write_bytes(b"secret")
        cluster.release(path.name)
        kubelet.volume_at(path, other_than=used)
        until(lambda uid=used.uid: cluster.events(uid), "an Event")
    assert not (mount / "data").exists() and b"secret" not in device.read_bytes()
    leases = {lease["metadata"]["name"] for lease in api.items(LEASES, unique)}
    assert leases == {f"{release.fullname}-agent-{kubelet.node}", f"{release.fullname}-cleanup"}

    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    api.request("patch", NODES, kubelet.node, subresource="status", body=ready)
    dead = cluster.bind("dead", kubelet.volume_at(dying := disks.tmpfs(folder / "dying")))
    disks.unmount(dying)

    kubelet.configure(values | {"useJobForCleaning": True})
    until(lambda: agent.metric("local_volume_provisioner_config_reloads_total", result="applied"), "the reload")
    cluster.bind("by-job", kubelet.volume_at(device))
    cluster.release("by-job")
    [job] = until(lambda: list(api.items(JOBS, unique)), "a wipe Job")
    assert job["spec"]["template"]["spec"]["serviceAccountName"] == release.fullname
    until(lambda: not cluster.volume(dead.name), "the dead volume to be replaced")

    stale = cluster.bind("stranded", kubelet.volume_at(mount))
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app", "uid": "1", "controller": True}
    spec = {
        "containers": [{"name": "app", "image": "app"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "stranded"}}],
    }
    api.create(PODS, {"metadata": {"name": "stuck", "ownerReferences": [owner]}, "spec": spec}, unique)
    assert agent.stop() == 0
    cluster.delete(NODES, kubelet.node)
    until(lambda: not api.get(CLAIMS, "stranded", unique), "the claim to be deleted")
    until(lambda: not api.get(PODS, "stuck", unique), "the pod to be deleted")
    until(lambda: not cluster.volume(stale.name), "the PV to be deleted")
    assert cluster.events(stale.claim_uid)
    assert "HTTP 403" not in agent.log() + controller.log()


def test_an_agent_works_under_a_role_from_before_local_drives(cluster, release, kubelet, disks, unique):
    api, folder = cluster.api, kubelet.host.discovery_folder("fast")
    mount = disks.mount(disks.filesystem(), folder / "mount")
    cluster.add_node(kubelet.node)
    cluster.install_drives_crd()
    kubelet.configure({"classes": [{"name": unique, "hostDir": str(folder), "storageClass": True}]})
    role = api.get(CLUSTER_ROLES, f"{release.fullname}-node-clusterrole")
    rules = [rule for rule in role["rules"] if rule["apiGroups"] != [DRIVES.group]]
    api.patch(CLUSTER_ROLES, role["metadata"]["name"], {"rules": rules})
    agent = kubelet.start_agent()
    used = kubelet.volume_at(mount)
    api.patch(VOLUMES, used.name, {"spec": {"claimRef": {"namespace": unique, "name": "gone", "uid": "1"}}})
    kubelet.volume_at(mount, other_than=used)
    agent.wait_ready()
    assert not cluster.drives(kubelet.node)
    api.patch(CLUSTER_ROLES, role["metadata"]["name"], {"rules": role["rules"]})
    until(lambda: cluster.drives(kubelet.node), "the drive to be listed")


def test_the_unprivileged_capabilities_are_enough(cluster, release, kubelet, disks, unique):
    folder = kubelet.host.discovery_folder("fast")
    mount = disks.mount(device := disks.filesystem(), folder / "mount")
    cluster.add_node(kubelet.node)
    cluster.add_class(unique)
    values = {"classes": [{"name": unique, "hostDir": str(folder)}]}
    kubelet.configure(values)
    privileged = kubelet.start_agent()
    used = cluster.bind("data", kubelet.volume_at(mount))
    assert privileged.stop() == 0

    for name, mode in (("closed", 0), ("sticky", 0o1777)):
        (mount / name).mkdir()
        (mount / name / "file").write_text("secret")
        for path in (mount / name / "file", mount / name, mount):
            os.chown(path, 1234, 1234)
            path.chmod(mode)
        subprocess.run(["chattr", "+i", mount / name / "file"], check=True)
    device.unlink()  # the profile has no /dev

    kubelet.configure(EXAMPLES["unprivileged"] | values)
    context = release.get(DAEMON_SETS)["spec"]["template"]["spec"]["containers"][0]["securityContext"]
    allowed = ",".join(f"+{name.lower()}" for name in context["capabilities"]["add"])
    kubelet.start_agent(command=["setpriv", "--no-new-privs", f"--bounding-set=-all,{allowed}", *AGENT])
    cluster.release("data")
    fresh = kubelet.volume_at(mount, other_than=used)
    assert fresh.annotations[names.DISK] == used.annotations[names.DISK]
    assert set(os.listdir(mount)) <= {"lost+found"}


def documented_metrics():
    text = (ROOT / "docs/monitoring.md").read_text()
    for prefix, table in re.findall(r"`(local_volume_\w+)…`\n\n((?:\|.*\n)+)", text):
        for row in table.splitlines()[2:]:
            metrics, kind, labels = (re.findall(r"\w+", cell) for cell in row.split("|")[1:4])
            yield from ((prefix + name + ("_count" if kind == ["histogram"] else ""), set(labels)) for name in metrics)


def test_prometheus_finds_every_metric_of_the_rules_the_dashboard_and_the_docs(
    cluster, kubelet, prometheus, disks, unique
):
    settings = {
        "good": {},
        "failing": {"filesystemCleanerCommand": ["false"]},
        "slow": {"filesystemCleanerCommand": ["sleep", 300]},
        "lost": {},
        "held": {"unknownData": "Hold"},
        "chosen": {"deviceSelector": {"types": ["loop"], "paths": [str(disks.device())], "settleTime": "0s"}},
    }
    folders = {name: kubelet.host.discovery_folder(name) for name in settings}
    mounts = {name: disks.mount(disks.filesystem(), folders[name] / "disk") for name in settings if name != "chosen"}
    (mounts["held"] / "data").touch()
    (folders["good"] / "stray").touch()
    cluster.add_node(kubelet.node)
    classes = [{"name": f"{unique}-{name}", "hostDir": str(folders[name])} | rest for name, rest in settings.items()]
    for entry in classes:
        cluster.add_class(entry["name"])
    kubelet.configure({"classes": classes, "cleanup": {"enabled": True, "storageClassNames": [f"{unique}-good"]}})
    kubelet.start_agent("--health-check-period=1s")
    controller = kubelet.start_controller()

    for name in ("good", "failing", "slow", "lost"):
        cluster.bind(name, kubelet.volume_at(mounts[name]))
    for name in ("good", "failing", "slow"):
        cluster.release(name)
    disks.unmount(mounts["lost"])
    kubelet.host.configure({"storageClassMap": "{"})

    dashboard = (CHART / "files/dashboard.json").read_text()
    documented = dict(documented_metrics())
    for name in {*re.findall(METRIC, ALERTS.read_text() + dashboard), *documented}:
        has = prometheus.declares if re.match(UNSEEN, name) else prometheus.query
        until(lambda name=name, has=has: has(name), name)
    of_target = {"__name__"}.union(*prometheus.query("up"))
    scraped = prometheus.query('{__name__=~"local_volume_.+", __name__!~".+_(bucket|sum)"}')
    seen = {name: labels for name, labels in documented.items() if not re.match(UNSEEN, name)}
    assert {series["__name__"]: series.keys() - of_target for series in scraped} == seen

    for panel in json.loads(dashboard)["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"].replace("$class", ".*").replace("$node", kubelet.node)
            if re.search(UNSEEN, expression):
                # The state stands in for the reading, since it has the same labels and one more.
                expression = re.sub(UNSEEN, "local_volume_provisioner_drive_state", expression)
            expression = expression.replace('state="Missing"', 'state="Serving"')
            answer = until(lambda expression=expression: prometheus.query(expression), expression)
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= answer[0].keys()

    def pending():
        return {series["alertname"].removeprefix("LocalVolume") for series in prometheus.query("ALERTS")}

    expected = {"WipeFailing", "Held", "DiskMissing", "ClassExhausted", "ConfigRejected"}
    until(lambda: pending() == expected, f"only the alerts {expected}")
    controller.kill()
    kubelet.programs[0].stop()
    until(lambda: pending() == {"AgentNoLeader", "CleanupNoLeader"}, "only the alerts for programs that are down")
