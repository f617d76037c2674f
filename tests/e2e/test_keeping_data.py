"""`move` and `restore` on real kubelets."""

import io
import json
import random
import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from common.kube.resources import CLAIMS, CONFIG_MAPS, PODS, SECRETS, VOLUMES
from kubectl_localpv.main import run
from kubectl_localpv.model import own_names
from kubectl_localpv.terminal import Terminal
from lab import commands
from lab.cluster import Cluster, rule
from lab.disks import MIB
from lab.node_plane import BRIDGE, GATEWAY
from lab.wait import until
from tests.e2e.database import Database
from tests.e2e.installation import PATIENCE
from tests.e2e.task_page import TaskPage
from tests.plugin.interruption import Guillotine
from tests.plugin.sandbox import Result

# The ACL gives the user 77 read access.
ODD_FILES = r"""
import os, struct, sys
os.chdir(sys.argv[1])
os.mkdir("odd")
open("odd/a \n*", "w").write("linked")
os.link("odd/a \n*", "odd/link")
os.symlink("/etc/../nowhere", "odd/symlink")
os.mkfifo("odd/fifo")
with open("odd/holes", "w") as file:
    file.seek(1 << 28)
    file.write("end")
os.setxattr("odd/holes", "user.note", b"\0kept")
entries = (1, 6, -1), (2, 4, 77), (4, 4, -1), (16, 4, -1), (32, 0, -1)
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("odd/holes", "system.posix_acl_access", acl)
os.chown("odd/link", 1234, 5678)
os.chmod("odd/link", 0o6750)
os.utime("odd/link", ns=(1, 1_234_567_890_123_456_789))
os.chown(".", 999, 999)
"""
SURVEY = """
import os, sys
os.chdir(sys.argv[1])
print(os.stat(".").st_uid)
for path in sorted(f"odd/{name}" for name in os.listdir("odd")):
    info, plain = os.lstat(path), os.path.isfile(path)
    print(repr(path), info.st_mode, info.st_uid, info.st_gid, info.st_nlink, info.st_size, info.st_mtime_ns)
    print(info.st_blocks < 100, os.path.islink(path) and os.readlink(path), plain and open(path, "rb").read(9))
    print(plain and sorted((name, os.getxattr(path, name)) for name in os.listxattr(path)))
"""
CHANGE_UNSEEN = 'cd "$0"; touch -r odd/link /mnt/time; printf LINKED >odd/link; touch -r /mnt/time odd/link'


class Screen(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def localpv(lab, cluster):
    def localpv(*arguments, namespace=cluster.namespace):
        terminal = Terminal(io.StringIO(), Screen(), io.StringIO())
        status = run([f"--kubeconfig={lab.plane.kubeconfig}", "-n", namespace, *arguments, "--yes"], terminal)
        return Result(status, terminal.output.getvalue(), terminal.errors.getvalue())

    return localpv


@pytest.fixture
def killed(lab, cluster, tmp_path):
    """Runs the plugin until its next write has landed, with only the permissions that docs/plugin.md lists."""
    files = {"certificate": lab.plane.folder / "apiserver.crt", "key": lab.plane.folder / "apiserver.key"}
    everywhere = [rule("", "persistentvolumes", "get list patch"), rule("", "nodes pods", "list")]
    everywhere.append(rule("storage.k8s.io", "storageclasses", "list"))
    here = [
        rule("", "persistentvolumeclaims", "get list create patch delete"),
        rule("", "pods", "get list create delete"),
        rule("", "pods/eviction", "create"),
        rule("", "configmaps", "get create update delete"),
        rule("", "secrets", "get create delete"),
        rule("apps", "statefulsets", "list patch"),
    ]
    with closing(Guillotine(SimpleNamespace(port=443, **files))) as guillotine:
        guillotine.client_tls = ssl.create_default_context(cafile=lab.plane.authority)
        guillotine.client_tls.check_hostname = False  # The server's certificate does not name the loopback address.
        config = json.loads(lab.plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] |= {"server": guillotine.url, "tls-server-name": GATEWAY}
        config["users"][0]["user"] = {"token": cluster.account("operator", everywhere, here)}
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

        def killed(*arguments, at=""):
            flags = [f"--kubeconfig={tmp_path}/kubeconfig", "-n", cluster.namespace, "--yes", "--timeout=2m"]
            status, output = guillotine.run(["kubectl-localpv", *arguments, *flags], at)
            assert status in (0, -signal.SIGKILL), output
            assert len(guillotine.writes) < 120, guillotine.writes
            return status != 0

        yield killed


def leftovers(cluster):
    objects = [
        each for kind in (CLAIMS, CONFIG_MAPS, PODS, SECRETS) for each in cluster.api.items(kind, cluster.namespace)
    ]
    return [name for each in objects if (name := each["metadata"]["name"]).startswith("localpv-")]


def test_a_database_keeps_every_row_through_an_abort_a_killed_move_and_a_restore(
    lab, cluster, chart, tenants, localpv, killed, tmp_path
):
    here, there = lab.nodes
    here.add_filesystem(f"{chart.folder}/old")
    chart.install({"wipeAfter": "24h"})
    (old,) = chart.available()
    database = Database(chart, tenants)
    database.check(here, old)
    there.add_filesystem(f"{chart.folder}/new")
    (new,) = chart.available()
    here.run("python3", "-c", ODD_FILES, old.path)
    lab.kubectl("cordon", here.name)
    move = "move", f"pvc/{database.claim}", f"--to-node={there.name}"

    def phase():
        record = lab.api.get(CONFIG_MAPS, own_names.move_record(database.claim), chart.name)
        return record and record["data"]["phase"]

    try:
        while phase() != "stopping":
            assert killed(*move)
        database.check(here, old)
        assert "Moving" in lab.kubectl("localpv", "explain", f"pvc/{database.claim}", "-n", chart.name)
        here.run("sh", "-ec", CHANGE_UNSEEN, old.path)  # Only a checksum can tell this change after the first copy.
        before = here.run("python3", "-c", SURVEY, old.path)
        while phase() != "switching":
            assert killed(*move)
        assert f"--to-node {here.name}" in localpv(*move, "--abort").error
        while killed(*move):
            assert not cluster.volume(old.name).released or phase() in ("finishing", None)
    finally:
        lab.kubectl("uncordon", here.name)
    database.check(there, new)
    assert there.run("python3", "-c", SURVEY, new.path) == before
    until(lambda: cluster.volume(old.name).wipe_at, "the source to follow its reclaim policy")
    assert (cluster.volume(new.name).policy, leftovers(cluster)) == ("Delete", [])

    # The way back is aborted at the last moment at which that is possible.
    assert localpv("release", old.name, "--wipe").ok
    chart.available()
    move = "move", f"pvc/{database.claim}"
    assert killed(*move, at="DELETE .*/persistentvolumeclaims/.*-to")
    assert phase() == "verified"
    while killed(*move, "--abort"):
        pass
    database.check(there, new)
    chart.available()
    assert (cluster.volume(new.name).policy, leftovers(cluster)) == ("Delete", [])

    cluster.release(database.claim)
    page = TaskPage("i-deleted-a-claim", lab, tmp_path, NAMESPACE=chart.name, CLAIM=database.claim)
    assert new.name in page.step(1)
    assert "The pod db-0 is stopped" in page.step(2)
    database.check(there, new)

    page = TaskPage("move-a-volume", lab, tmp_path, NAMESPACE=chart.name, CLAIM=database.claim, NODE=here.name)
    page.variables["OLD_PV"] = new.name
    assert "evicted for the last copy: db-0" in page.step(1)
    assert "It was stopped for" in page.step(2)
    database.check(here, old)
    assert cluster.volume(new.name).state == "retained"
    page.step(3)
    assert [volume.name for volume in chart.available()] == [new.name]
    chart.kubectl("delete", "statefulset/db")


def test_a_node_is_emptied_one_replica_at_a_time(lab, cluster, chart, tenants, localpv):
    here, there = lab.nodes
    for left_by_another_test in lab.api.items(VOLUMES):
        cluster.delete(VOLUMES, left_by_another_test["metadata"]["name"], force=True)
    for name in "ab":
        here.add_filesystem(f"{chart.folder}/{name}")
    chart.install()
    chart.available(2)
    labels, pod = {"app": "db"}, tenants.pod_spec("echo $POD >>/volume/starts; trap exit TERM; sleep infinity & wait")
    pod["containers"][0]["env"] = [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
    spec = {
        "replicas": 2,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    spec["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": tenants.claim_spec()}]
    tenants.apply({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec})
    chart.kubectl("rollout", "status", "statefulset/db", f"--timeout={PATIENCE}s")
    for name in "ab":
        there.add_filesystem(f"{chart.folder}/{name}")
    chart.available(2)

    steps = re.findall("Stopping the workload|is Ready|Moved", localpv("move", f"node/{here.name}").ok)
    assert steps[2:] == ["Stopping the workload", "is Ready", "Moved"] * 2  # Before these, each plan says "is Ready".
    both_twice = ["db-0", "db-0", "db-1", "db-1"]
    until(lambda: sorted(there.run("sh", "-c", f"cat {chart.folder}/*/starts").split()) == both_twice, "both starts")
    chart.available(2)
    assert not here.run("find", chart.folder, "-name", "starts")
    chart.kubectl("delete", "statefulset/db")


def test_devices_a_restricted_namespace_and_copies_that_fail(lab, cluster, chart, tenants, localpv):
    here, there = lab.nodes
    devices = [node.add_device(f"{chart.folder}-raw/disk", size * MIB) for node, size in ((here, 8), (there, 16))]
    here.add_filesystem(f"{chart.folder}/old")
    there.add_filesystem(f"{chart.folder}/new", 16 * MIB)
    blocks = {"name": f"{chart.name}-raw", "hostDir": f"{chart.folder}-raw", "volumeMode": "Block"}
    classes = [blocks, {"name": chart.name, "hostDir": chart.folder}]
    chart.install(classes=[each | {"storageClass": True} for each in classes])
    small, large, new, old = sorted(chart.available(4), key=lambda volume: (volume.path, volume.capacity))

    cluster.bind("raw", small)
    devices[0].write_bytes(content := random.Random(1).randbytes(8 * MIB))
    with ThreadPoolExecutor() as pool:  # Both halves mostly wait for pods, so they run side by side.
        moved = pool.submit(localpv, "move", "pvc/raw")
        move_files_without_root(lab, chart, tenants, localpv, old, new)
    assert "keeps its data" in moved.result().ok
    assert devices[1].read_bytes()[: 8 * MIB] == content
    assert cluster.volume(large.name).claim.name == "raw"


def move_files_without_root(lab, chart, tenants, localpv, old, new):
    here, there = lab.nodes
    strict = Cluster(lab.api, f"{chart.name}-strict")
    lab.kubectl("label", "namespace", strict.namespace, "pod-security.kubernetes.io/enforce=restricted")
    lab.kubectl("wait", "--for=create", "--timeout=120s", "-n", strict.namespace, "serviceaccount/default")
    strict.bind("files", old)
    here.run("sh", "-ec", 'cd "$0"; head -c 20M /dev/urandom >.mine; chown 1000:1000 .mine; echo >roots', old.path)
    assert "the largest is" in localpv("move", "files", namespace=strict.namespace).error
    move = "move", "files", f"--to-node={there.name}", "--size=1Mi"
    assert "forbids the pods that copy" in localpv(*move, namespace=strict.namespace).error
    failed = localpv(*move, "--run-as=1000", namespace=strict.namespace)
    assert f"is still on {old.name}: the first copy failed: the destination is too small" in failed.error
    assert (strict.volume(old.name).claim.name, strict.volume(old.name).policy) == ("files", "Delete")

    chart.successor(new)
    here.run("truncate", "--size=1M", f"{old.path}/.mine")
    spec = tenants.pod_spec("trap exit TERM; sleep infinity & wait")
    spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "files"}}]
    spec["securityContext"] = {"runAsNonRoot": True, "runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1000}
    spec["securityContext"]["seccompProfile"] = {"type": "RuntimeDefault"}
    spec["containers"][0]["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    template = {"metadata": {"labels": {"app": "files"}}, "spec": spec}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "files"}}
    deployment["spec"] = {"selector": {"matchLabels": {"app": "files"}}, "template": template}
    lab.kubectl("apply", "--filename=-", "-n", strict.namespace, stdin=json.dumps(deployment))
    lab.kubectl("rollout", "status", "deployment/files", "-n", strict.namespace, f"--timeout={PATIENCE}s")
    failed = localpv(*move, namespace=strict.namespace)
    assert "roots" in failed.error  # Only root could give a file to root.

    # It was the last copy that failed, so what was copied stays until it is given up as the warning says.
    assert f"{new.name} is left retained" in failed.err and f"release {new.name} --wipe" in failed.err
    assert strict.volume(new.name).policy == "Retain" and ".mine" in there.run("ls", "-A", new.path)
    until(lambda: strict.volume(new.name).phase == "Released", "the destination to be released", PATIENCE)
    assert localpv("release", new.name, "--wipe", "--yes").ok
    until(lambda: (volume := strict.volume(new.name)) and not volume.claim, "the destination to be free", PATIENCE)
    here.run("rm", f"{old.path}/roots")
    digest = here.run("sha256sum", f"{old.path}/.mine").split()[0]
    assert "The copy runs as user 1000" in localpv(*move, namespace=strict.namespace).ok
    assert digest in lab.kubectl("exec", "deployment/files", "-n", strict.namespace, "--", "sha256sum", "/volume/.mine")
    lab.kubectl("delete", "namespace", strict.namespace, "--wait=false")


@pytest.mark.thorough
def test_a_volume_for_one_pod_is_copied_once_and_shows_its_progress(lab, chart, tenants, localpv, monkeypatch):
    here, there = lab.nodes
    here.add_filesystem(f"{chart.folder}/old", 1024 * MIB)
    chart.install({"accessMode": "ReadWriteOncePod"})
    (old,) = chart.available()
    spec = tenants.claim_spec() | {"accessModes": ["ReadWriteOncePod"]}
    monkeypatch.setattr(tenants, "claim_spec", lambda: spec)
    database = Database(chart, tenants)
    database.check(here, old)
    here.run("sh", "-ec", 'head -c 700M /dev/urandom >"$0/ballast"', old.path)
    there.add_filesystem(f"{chart.folder}/new", 1024 * MIB)
    (new,) = chart.available()
    output = localpv("move", f"pvc/{database.claim}", f"--to-node={there.name}").ok
    assert "the whole copy" in output and "First copy" not in output
    assert re.search(r"\r.* \d+%", output)
    database.check(there, new)
    chart.kubectl("delete", "statefulset/db")


@pytest.mark.thorough
def test_a_blocked_network_and_a_read_error_leave_the_claim_on_its_source(lab, cluster, chart, localpv):
    here, there = lab.nodes
    device = here.add_filesystem(f"{chart.folder}/old")
    chart.install()
    (old,) = chart.available()
    cluster.bind("data", old)
    there.add_filesystem(f"{chart.folder}/new")
    (new,) = chart.available()
    here.run("sh", "-ec", 'cd "$0"; echo sound >sound; echo damaged >damaged', old.path)
    here.run("python3", "-c", f"import os; os.setxattr('{old.path}/sound', 'trusted.note', b'kept')")

    def refusal():
        error = localpv("move", "data", f"--to-node={there.name}").error
        assert (cluster.volume(old.name).claim.name, cluster.volume(old.name).policy) == ("data", "Delete")
        until(lambda: not leftovers(cluster), "the move's own objects to go")
        chart.available()
        return error

    def isolate_pods(state):
        """As a NetworkPolicy does: pods reach their node, but not each other."""
        for port in json.loads(commands.run("ip", "-json", "link", "show", "master", BRIDGE)):
            with suppress(commands.CommandFailed):
                commands.run("ip", "link", "set", port["ifname"], "type", "bridge_slave", "isolated", state)

    with ThreadPoolExecutor() as pool:
        refused = pool.submit(refusal)
        until(lambda: isolate_pods("on") or refused.done(), "the move to fail", PATIENCE, pause=0.02)
    isolate_pods("off")
    assert "if the namespace has a NetworkPolicy, allow ingress and egress on TCP port 8730" in refused.result()

    def edit_filesystem(request):
        here.run("umount", old.path)
        until(lambda: cluster.volume(old.name).health, "the agent to miss the disk", PATIENCE)
        commands.run("debugfs", "-w", "-R", request, device)
        here.run("mount", device, old.path)
        until(lambda: not cluster.volume(old.name).health, "the agent to find the disk again", PATIENCE)

    edit_filesystem("clri damaged")
    assert re.search("the first copy failed: .*damaged", refusal())

    edit_filesystem("unlink damaged")
    assert "with the capability SYS_ADMIN" in localpv("move", "data", f"--to-node={there.name}").ok
    assert (
        there.run("python3", "-c", f"import os; print(os.getxattr('{new.path}/sound', 'trusted.note'))") == "b'kept'\n"
    )
