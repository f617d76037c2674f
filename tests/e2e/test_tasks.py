"""Each page of docs/tasks, followed step by step."""

import json

import pytest
import yaml

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import NODES, VOLUMES
from lab.cluster import DEFINITIONS
from lab.wait import until
from tests.e2e.installation import PATIENCE
from tests.e2e.replica import SECRET, Replica
from tests.e2e.task_page import TaskPage

# This is the ioctl with which ext4 gives up on its drive, as it does by itself after an error in its journal.
SHUT_DOWN = "import fcntl, os, sys; fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0x8004587D, bytes(4))"


@pytest.fixture
def follow(lab, chart, tmp_path):
    """Starts with no inventory, since the agents of earlier tests leave theirs."""
    lab.kubectl("delete", "crd", str(DRIVES), "--ignore-not-found")
    pages = []

    def follow(name, **variables):
        pages.append(TaskPage(name, lab, tmp_path, NAMESPACE=chart.name, CLAIM=Replica.claim, **variables))
        return pages[-1]

    yield follow
    assert not any(page.left for page in pages)


def drive_of(cluster, node, volume):
    def found():
        return next((drive for drive in cluster.drives(node.name) if volume.name in drive.status.volumes), None)

    return until(found, f"the drive of {volume.name}", PATIENCE, pause=0.2)


def erased(record):
    items = yaml.safe_load(record.read_text())["items"]
    return {item["device"]: item["erasure"]["bytesVerified"] for item in items if item["erasure"]}


def test_replace_a_drive(lab, cluster, chart, tenants, follow, tmp_path):
    other, node = lab.nodes
    device = node.add_filesystem(f"{chart.folder}/old")
    chart.install(extraArgs=["--health-check-period=1s", "--discovery-period=1s"])
    (failing,) = chart.available()
    replica = Replica(chart, tenants)
    other.add_filesystem(f"{chart.folder}/spare")
    (spare,) = chart.available()
    name = drive_of(cluster, node, failing).name
    node.run("python3", "-c", SHUT_DOWN, failing.path)
    until(lambda: drive_of(cluster, node, failing).status.health.code == "Failing", "the report", PATIENCE, pause=0.2)
    page = follow("replace-a-drive", NODE=node.name, DRIVE=name, MOUNT_POINT=failing.path)

    (row,) = [line for line in page.step(1).splitlines() if line.startswith(name)]
    assert {str(device), "Failing", failing.name} <= set(row.split())
    assert f"{chart.name}/{replica.claim}" in page.step(2)
    page.left[3] = f"{page.left[3].rstrip()} --force"  # as the page says, since the drive can still be read
    page.step(3)
    assert replica.runs_on(other, spare) == ""
    page.step(4, node)
    assert SECRET.encode() in device.read_bytes()
    page.step(5)
    assert not any(device.read_bytes())
    assert erased(tmp_path / f"{name}.yaml") == {str(device): len(device.read_bytes())}
    node.add_filesystem(failing.path)
    page.step(7)

    (new,) = chart.available()
    assert drive_of(cluster, node, new).status.state == "Serving"
    assert not any(drive.status.erasure for drive in cluster.drives(node.name))
    chart.kubectl("delete", "statefulset/db")


def test_reinstall_a_node(lab, cluster, chart, tenants, follow):
    """The new system disk is imitated: the agent is kept off the node while its state folder is removed."""
    node = lab.nodes[1]
    node.add_filesystem(f"{chart.folder}/used")
    absent = {"key": chart.name, "operator": "DoesNotExist"}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [absent]}]}
    chart.install(affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}})
    (used,) = chart.available()
    replica = Replica(chart, tenants)
    node.add_filesystem(f"{chart.folder}/free")
    (free,) = chart.available()
    drive_of(cluster, node, free)
    page = follow("reinstall-a-node", NODE=node.name, BACKUP="/mnt/state.tgz")

    page.step(1)
    until(lambda: not cluster.volume(free.name), "the free PV to be withdrawn", PATIENCE, pause=0.2)
    page.step(2)
    assert cluster.volume(used.name).annotations[f"{names.PREFIX}cleanup"] == "never"
    page.step(3, node)
    lab.kubectl("label", "node", node.name, f"{chart.name}=away")
    until(lambda: len(chart.pods()) == 1, "the agent to go", PATIENCE, pause=0.2)
    node.run("rm", "-r", "/var/lib/local-volume-provisioner")
    page.step(5, node)
    ledger = json.loads(node.run("cat", f"/var/lib/local-volume-provisioner/{chart.name}/{chart.name}/ledger.json"))
    assert {record["path"] for record in ledger["volumes"].values()} == {used.path, free.path}
    lab.kubectl("label", "node", node.name, f"{chart.name}-")
    page.step(6)

    assert replica.runs_on(node, used) == SECRET
    assert [volume.path for volume in chart.available()] == [free.path]
    assert f"{names.PREFIX}cleanup" not in cluster.volume(used.name).annotations
    chart.kubectl("delete", "statefulset/db")


def test_uninstall(lab, cluster, chart, tenants, follow):
    devices = [node.add_device(f"{chart.folder}/disk") for node in lab.nodes]
    chart.install()
    for volume in chart.available(2):
        drive_of(cluster, next(node for node in lab.nodes if node.name == volume.annotations[names.NODE_NAME]), volume)
    replica = Replica(chart, tenants)
    assert any(SECRET.encode() in device.read_bytes() for device in devices)
    page = follow("uninstall", RELEASE=chart.name)

    assert f"{chart.name}/{replica.claim}" in page.step(1)
    chart.kubectl("delete", "statefulset/db", f"pvc/{replica.claim}", "--wait=false")
    page.step(2)
    page.step(3)
    page.step(4)
    page.step(5, lab.nodes[0])

    assert not any(any(device.read_bytes()) for device in devices)
    assert (chart.volumes(), chart.pods(), lab.api.get(DEFINITIONS, str(DRIVES))) == ([], [], None)
    assert not lab.nodes[0].run("ls", f"/var/lib/local-volume-provisioner/{chart.name}")


def test_decommission_a_node(lab, cluster, chart, tenants, follow, tmp_path):
    other, node = lab.nodes
    served, unused = node.add_device(f"{chart.folder}/disk"), node.add_device(f"{chart.folder}-not/disk")
    unused.write_bytes(b"an operator's data")
    chart.install()
    (old,) = chart.available()
    replica = Replica(chart, tenants)
    other.add_device(f"{chart.folder}/disk")
    (spare,) = chart.available()
    drive_of(cluster, node, old)
    page = follow("decommission-a-node", NODE=node.name)

    assert f"{chart.name}/{replica.claim}" in page.step(1)
    page.step(2)
    assert replica.runs_on(other, spare) == ""
    page.step(3)
    assert erased(tmp_path / f"{node.name}.yaml") == {str(served): len(served.read_bytes())}
    assert not any(served.read_bytes())
    assert unused.read_bytes().startswith(b"an operator's data")
    page.step(4)
    lab.power_off(node)
    page.step(5)

    assert not (lab.api.get(NODES, node.name) or lab.api.get(VOLUMES, old.name))
    until(lambda: not cluster.drives(node.name), "its drives to go", PATIENCE, pause=0.2)
    chart.kubectl("delete", "statefulset/db")
