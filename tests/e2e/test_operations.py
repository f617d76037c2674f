"""What an operator does to a running installation."""

import fcntl
import uuid

import pytest

from common.kube.resources import CLAIMS, JOBS, PODS
from lab.wait import until
from tests.e2e.installation import PATIENCE


def running_containers(chart):
    """A restart changes a container's ID."""
    return {status["containerID"] for pod in chart.pods() for status in pod["status"]["containerStatuses"]}


class GatedCleaner:
    """Zeroes a device's first MiB, waits until the test opens the gate, and then zeroes all of it."""

    def __init__(self, node, chart):
        self.node = node
        gate = f"{chart.folder}/gate"
        script = (
            f'dd if=/dev/zero of="$LOCAL_PV_BLKDEVICE" bs=1M count=1 conv=fsync; flock {gate} true; /scripts/dd_zero.sh'
        )
        self.settings = {"volumeMode": "Block", "namePattern": "disk", "blockCleanerCommand": ["sh", "-ec", script]}
        self._gate = (node.folder / gate.lstrip("/")).open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def waiting(self):
        """The node's processes that stand at the gate."""
        return self.node.run("sh", "-c", "grep -lsx flock /proc/[0-9]*/comm || true").split()

    def open(self):
        self._gate.close()


def test_a_config_edit_takes_effect_with_no_restart(lab, chart):
    for name in ("ssd0", "hdd0"):
        lab.nodes[0].add_filesystem(f"{chart.folder}/{name}")
    chart.install({"namePattern": "ssd*"})
    (ssd,) = chart.available(1)
    containers = running_containers(chart)

    chart.install({"namePattern": "ssd*,hdd*"}, labelsForPV={"edited": "yes"})

    volumes = {volume.path.rpartition("/")[2]: volume for volume in chart.available(2)}
    assert volumes["ssd0"].uid == ssd.uid
    assert volumes["hdd0"].labels["edited"] == "yes"
    assert running_containers(chart) == containers


@pytest.mark.parametrize("by_job", [False, True], ids=["in-the-agent", "by-job"])
def test_a_wipe_outlasts_a_rolling_upgrade(lab, chart, tenants, by_job):
    node = lab.nodes[0]
    device = node.add_device(f"{chart.folder}/disk")
    cleaner = GatedCleaner(node, chart)
    chart.install(cleaner.settings, useJobForCleaning=by_job)
    (volume,) = chart.available()
    tenants.visit("first", "Block")
    at_the_gate = until(cleaner.waiting, "the cleaner to get half-way", PATIENCE, pause=0.2)
    jobs = [job["metadata"]["name"] for job in lab.api.items(JOBS, chart.name)]
    assert jobs == ([f"cleanup-{volume.name}"] if by_job else [])
    containers = running_containers(chart)
    tenants.arrive("second", "Block")

    chart.install(cleaner.settings, useJobForCleaning=by_job, podAnnotations={"upgraded": "yes"})

    assert running_containers(chart).isdisjoint(containers)
    (cleaner_now,) = until(cleaner.waiting, "a cleaner after the upgrade", PATIENCE, pause=0.2)
    assert (cleaner_now in at_the_gate) == by_job, "a Job carries on, and a wipe in the agent starts again"
    assert [(found.uid, found.released) for found in chart.volumes()] == [(volume.uid, True)]
    assert b"secret" in device.read_bytes()

    cleaner.open()
    assert tenants.leave("second") == 0
    until(lambda: not list(lab.api.items(JOBS, chart.name)), "the Job to go", PATIENCE, pause=0.2)


def test_a_claim_follows_its_grown_filesystem(lab, chart, tenants):
    node, path = lab.nodes[0], f"{chart.folder}/disk"
    chart.install({"storageClass": {"allowVolumeExpansion": True}}, extraArgs=["--discovery-period=1s"])
    node.run("sh", "-ec", f"mkdir {path}; mount -t tmpfs -o size=16m tmpfs {path}")
    chart.available()
    lab.api.create(CLAIMS, {"metadata": {"name": "data"}, "spec": tenants.claim_spec()}, chart.name)
    spec = tenants.pod_spec("sleep 600") | {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    }
    lab.api.create(PODS, {"metadata": {"name": "db"}, "spec": spec}, chart.name)
    chart.kubectl("wait", "--for=condition=Ready", "pod/db", f"--timeout={PATIENCE}s")

    node.run("mount", "-o", "remount,size=48m", path)
    lab.api.patch(CLAIMS, "data", {"spec": {"resources": {"requests": {"storage": "40Mi"}}}}, chart.name)

    def updated():
        # The kubelet looks at a pod's volumes when it syncs the pod, which it otherwise does once a minute.
        lab.api.patch(PODS, "db", {"metadata": {"annotations": {"sync": uuid.uuid4().hex}}}, chart.name)
        return lab.api.get(CLAIMS, "data", chart.name)["status"]["capacity"]["storage"] == "48Mi"

    until(updated, "the claim to show the new size", PATIENCE, pause=1)
    chart.kubectl("delete", "pod/db", "pvc/data")
