"""`move` into an encrypted pool, from one of its drives to another, and out again, under a real kubelet."""

import pytest
import yaml

from common.contract.volume import PersistentVolume
from common.kube.resources import CLAIMS, STATEFUL_SETS, VOLUMES
from lab import commands, images
from lab.guest.kubelet import NODE
from lab.wait import until
from tests.e2e.installation import CHART
from tests.raw_to_pod import shipped
from tests.raw_to_pod.shipped import PATIENCE

pytestmark = pytest.mark.thorough

# Each row is noted outside the volume once it is on the disk.
WRITER = """
trap exit TERM
[ -e /volume/rows ] || echo created >>/journal/log
while true; do row=$(date +%s%N); echo $row >>/volume/rows; sync /volume/rows; echo $row >>/journal/log; sleep 5; done
"""


def test_a_workload_keeps_every_row_on_its_way_through_a_pool(tmp_path):
    with shipped.guest(tmp_path) as (lab, machine):
        machine.run("""
            mkdir -p /mnt/mounts/disk; truncate -s 64M /run/disk; mkfs.ext4 -q /run/disk
            mount -o loop /run/disk /mnt/mounts/disk
        """)
        pool = {"name": "pool", "hostDir": "/mnt/pool", "prepare": {"onDemand": True, "encrypt": True}}
        pool["deviceSelector"] = {"models": ["QEMU NVMe"]}
        classes = [each | {"storageClass": True} for each in (pool, {"name": "mounts", "hostDir": "/mnt/mounts"})]
        lab.helm("install", "lv", CHART, "-n", "lv", "--create-namespace", values=shipped.VALUES | {"classes": classes})

        container = {"name": "db", "image": images.BASE, "command": ["sh", "-ec", WRITER]}
        container["volumeMounts"] = [{"name": name, "mountPath": f"/{name}"} for name in ("volume", "journal")]
        journal = {"name": "journal", "hostPath": {"path": "/run/journal", "type": "DirectoryOrCreate"}}
        claim = {"storageClassName": "mounts", "accessModes": ["ReadWriteOnce"]}
        claim["resources"] = {"requests": {"storage": "32Mi"}}
        spec = {"selector": {"matchLabels": {"app": "db"}}}
        spec["template"] = {"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [container]}}
        spec["template"]["spec"]["volumes"] = [journal]
        spec["volumeClaimTemplates"] = [{"metadata": {"name": "volume"}, "spec": claim}]
        lab.api.create(STATEFUL_SETS, {"metadata": {"name": "db"}, "spec": spec}, "default")

        def noted():
            return machine.run("cat /run/journal/log 2>/dev/null || true").split()

        def whole():
            """The PV that the workload is writing on, which must have every row."""
            before = len(noted())
            rows = until(lambda: len(found := noted()) > before + 1 and found, "a new row", PATIENCE, 2)
            name = lab.api.get(CLAIMS, "volume-db-0", "default")["spec"]["volumeName"]
            stored = machine.run(f"cat /var/lib/kubelet/pods/*/volumes/*/{name}/rows").split()
            assert (rows.count("created"), set(rows) - set(stored)) == (1, {"created"})
            return PersistentVolume.decode(lab.api.get(VOLUMES, name))

        def drive_of(volume):
            def listed():
                drives = yaml.safe_load(lab.kubectl("localpv", "drives", "--node", NODE, "-oyaml"))["items"]
                return next((drive["name"] for drive in drives if volume.name in drive["volumes"]), None)

            return until(listed, f"the drive of {volume.name}", PATIENCE, 2)

        def room():
            capacity = yaml.safe_load(lab.kubectl("localpv", "capacity", "--class=pool", "-oyaml"))
            return any(each["freeBytes"] for each in capacity["items"])

        def move(*arguments):
            commands.run("kubectl-localpv", "move", *arguments, "--yes", env=lab.env, timeout=2 * PATIENCE)
            return whole()

        assert whole().storage_class == "mounts"
        until(room, "room in the pools", PATIENCE, 2)
        encrypted = move("pvc/volume-db-0", "--class=pool")
        assert machine.run(f"readlink {encrypted.path}").endswith("-crypt\n")

        lab.kubectl("localpv", "cordon", f"drive/{(first := drive_of(encrypted))}")
        assert drive_of(move(f"drive/{first}")) != first

        assert move("pvc/volume-db-0", "--class=mounts", "--size=32Mi").path == "/mnt/mounts/disk"
        until(lambda: len(list(lab.api.items(VOLUMES))) == 1, "the pool's volumes to be removed", PATIENCE, 2)
