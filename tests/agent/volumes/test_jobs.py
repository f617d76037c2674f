"""Wiping in a Job. There is no kubelet here, so the tests run the Job's own command, and e2e/ runs a real pod."""

import os
import subprocess

import pytest

from agent.ledger.locks import Report, WipeLock
from common.contract import names
from common.kube.resources import EVENTS, JOBS, PODS, VOLUMES
from lab.wait import stays, until
from tests.agent.rig import has_canary, is_empty, relink

pytestmark = pytest.mark.slow

ENV = {"JOB_CONTAINER_IMAGE": "agent:test", "JOB_SERVICE_ACCOUNT": "agent", "JOB_STATE_HOST_DIR": "/var/lib/state"}
ON = {"useJobForCleaning": "yes", "jobTolerations": [{"key": "disks", "operator": "Exists"}]}


def job_of(rig, pv):
    return rig.api.get(JOBS, f"cleanup-{pv.name}", rig.cluster.namespace)


def start_pod(rig, job):
    (container,) = job["spec"]["template"]["spec"]["containers"]
    command = ["local-volume-provisioner", *container["args"]]
    return subprocess.Popen(command, env=os.environ | rig.host.env, stderr=subprocess.PIPE, text=True)


def run_pod(rig, job):
    pod = start_pod(rig, job)
    log = pod.communicate()[1]
    return pod.returncode, log


def set_status(rig, job, **status):
    name, namespace = job["metadata"]["name"], rig.cluster.namespace
    rig.api.request("patch", JOBS, name, namespace, subresource="status", body={"status": status})


@pytest.fixture
def released(rig):
    """A released device, and the Job that the agent made for it."""

    def release(**settings):
        rig.configure(ON, **settings)
        path = rig.link("a$(HOME)")
        rig.start(env=ENV)
        rig.release(used := rig.use(path))
        return path, used, until(lambda: job_of(rig, used))

    return release


def test_a_job_wipes_and_survives_an_agent_restart(rig, released):
    path, used, job = released()
    pod = job["spec"]["template"]["spec"]
    assert job["metadata"]["labels"] == {names.HOSTNAME: rig.node, "pv": used.name, "pvuuid": used.uid}
    assert {"device", "start-time"} <= job["metadata"]["annotations"].keys()
    assert (pod["containers"][0]["name"], pod["containers"][0]["securityContext"]) == ("cleaner", {"privileged": True})
    assert "$(" not in str(pod["containers"][0]["args"])
    assert {volume["hostPath"]["path"] for volume in pod["volumes"]} == {str(rig.folder), "/dev", "/var/lib/state"}
    assert pod["tolerations"][:1] == ON["jobTolerations"]
    assert {"key": "node.kubernetes.io/unschedulable", "operator": "Exists", "effect": "NoSchedule"} in pod[
        "tolerations"
    ]
    assert f"'key': 'metadata.name', 'operator': 'In', 'values': ['{rig.node}']" in str(pod["affinity"])

    rig.says(path, "in Job")
    rig.agent.kill()
    assert has_canary(path)
    assert run_pod(rig, job)[0] == 0
    assert is_empty(path)
    rig.start(env=ENV)
    assert (rig.pv(path).uid, job_of(rig, used)["metadata"]["uid"]) == (used.uid, job["metadata"]["uid"])
    set_status(rig, job, succeeded=1)
    assert rig.offered(path, after=used).annotations[names.WIPED].startswith("zeroed")
    assert job_of(rig, used) is None
    assert rig.metric("persistentvolume_delete_total", type="job") == 1

    again = rig.use(path)
    assert run_pod(rig, job)[0] == 1, "a late pod of the old Job"
    assert has_canary(path)
    assert rig.pv(path).uid == again.uid


@pytest.mark.parametrize("change", ["retained", "swapped"])
def test_a_job_checks_again_when_it_starts(rig, released, change):
    path, used, job = released(blockCleanerCommand=rig.cleaner())
    rig.agent.kill()
    rig.set_policy(used, "Retain") if change == "retained" else relink(path, rig.disks.device())
    status, log = run_pod(rig, job)
    assert (status, rig.runs()) == (1, [])
    assert ("no longer released" if change == "retained" else "is now loop:") in log


def test_a_job_holds_the_lock_and_stops_when_its_pv_is_handed_on(rig, released):
    path, used, job = released(blockCleanerCommand=rig.cleaner(wait=True))
    first = start_pod(rig, job)
    until(rig.runs)
    assert "still running" in run_pod(rig, job)[1]
    rig.patch(used, claimRef=None)
    assert "rebound, retained or replaced" in first.communicate()[1]
    until(lambda: "deletionTimestamp" in job_of(rig, used)["metadata"])
    assert has_canary(path)


def test_a_failed_job_stays_and_shows_on_the_pv(rig, released):
    path, used, job = released(blockCleanerCommand=["sh", "-c", "echo bad sector; exit 3"])
    assert run_pod(rig, job)[0] == 1
    assert "kubectl delete job" in rig.says(path, "exited with 3: bad sector").annotations[names.STATUS]
    until(lambda: rig.metric("persistentvolume_delete_failed_total", type="job") == 1)
    stays(lambda: job_of(rig, used) == job and rig.metric("persistentvolume_delete_failed_total") == 1, seconds=1.3)
    rig.configure(ON)
    rig.api.delete(
        JOBS, job["metadata"]["name"], rig.cluster.namespace, uid=job["metadata"]["uid"], propagation="Background"
    )
    until(lambda: (new := job_of(rig, used)) and new["metadata"]["uid"] != job["metadata"]["uid"])


def test_a_job_that_has_not_started_says_why(rig, released):
    path, _, job = released()
    namespace, uid = rig.cluster.namespace, job["metadata"]["uid"]
    rig.says(path, "has not started: it has no pod yet; see kubectl describe job")
    about = {"kind": "Job", "namespace": namespace, "name": job["metadata"]["name"], "uid": uid}
    refusal = {"reason": "FailedCreate", "message": "exceeded quota", "involvedObject": about}
    rig.api.create(EVENTS, {"metadata": {"name": "refusal"}} | refusal, namespace)
    rig.says(path, "has not started: exceeded quota")

    template = job["spec"]["template"]
    rig.api.create(PODS, template | {"metadata": template["metadata"] | {"name": "wipe"}}, namespace)
    waiting = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
    for status, told in (
        ({"containerStatuses": [{"name": "cleaner", "state": waiting}]}, "has not started: ImagePullBackOff: no such"),
        ({"phase": "Running", "containerStatuses": None}, "Wiping: in Job"),
    ):
        rig.api.request("patch", PODS, "wipe", namespace, subresource="status", body={"status": status})
        rig.says(path, told)


def test_no_job_is_made_for_a_device_that_is_in_use(rig, tmp_path):
    rig.configure(ON)
    path = rig.link("a", device := rig.disks.device())
    rig.start(env=ENV)
    used = rig.use(path)
    subprocess.run(["mkfs.ext4", "-q", device], check=True)
    rig.disks.mount(device, tmp_path / "kubelet")
    rig.release(used)
    rig.says(path, "still mounted")
    assert job_of(rig, used) is None


def test_switching_jobs_off_stops_the_watch_and_lets_a_running_job_finish(rig, released, proxy):
    rig.behind(proxy)
    path, used, job = released(blockCleanerCommand=rig.cleaner())
    assert proxy.seen("jobs.*watch=true")
    rig.configure(blockCleanerCommand=rig.cleaner())
    until(lambda: len(proxy.seen(f"GET .*/jobs/cleanup-{used.name}")) > 1)
    assert rig.runs() == []
    assert run_pod(rig, job)[0] == 0
    set_status(rig, job, succeeded=1)
    rig.offered(path, after=used)
    assert len(rig.runs()) == 1


def test_a_late_pod_does_not_repeat_a_wipe_that_the_ledger_has(rig, released):
    path, used, job = released(blockCleanerCommand=rig.cleaner())
    rig.api.patch(VOLUMES, used.name, {"metadata": {"finalizers": ["example.com/slow"]}})
    assert run_pod(rig, job)[0] == 0
    set_status(rig, job, succeeded=1)
    rig.wait(path, lambda pv: pv.deleting)
    run_pod(rig, job)
    assert len(rig.runs()) == 1
    rig.api.patch(VOLUMES, used.name, {"metadata": {"finalizers": None}})


def upstream_job(rig, pv, uid):
    labels = {names.HOSTNAME: rig.node, "pv": pv.name, "pvuuid": uid}
    pod = {"restartPolicy": "OnFailure", "containers": [{"name": "cleaner", "image": "upstream"}]}
    body = {"metadata": {"name": f"cleanup-{pv.name}", "labels": labels}, "spec": {"template": {"spec": pod}}}
    return rig.api.create(JOBS, body, rig.cluster.namespace)


@pytest.mark.parametrize("keys", [ON, {}])
def test_a_job_that_upstream_left_is_deleted_when_its_pv_is_handed_on(rig, keys):
    """It checks nothing itself, so it would wipe the next tenant's data, or excuse the next wipe."""
    rig.configure(keys)
    path = rig.link()
    rig.start(env=ENV)
    used = rig.use(path)
    rig.agent.stop()
    rig.release(used)
    upstream_job(rig, used, used.uid)
    rig.start(env=ENV)
    rig.says(path, "in Job")
    rig.patch(used, claimRef=None)
    until(lambda: "deletionTimestamp" in job_of(rig, used)["metadata"])


@pytest.mark.parametrize("same_pv", [True, False])
def test_a_job_that_upstream_left_is_waited_for_but_not_believed(rig, same_pv):
    """Nothing shows which disk it wiped, if any."""
    rig.configure(blockCleanerCommand=rig.cleaner())
    path = rig.link()
    agent = rig.start(env=ENV)
    used = rig.use(path)
    agent.stop()
    rig.release(used)
    job = upstream_job(rig, used, used.uid if same_pv else "an-earlier-one")
    if not same_pv:
        set_status(rig, job, succeeded=1)
    rig.start(env=ENV)
    if same_pv:
        rig.says(path, "in Job")
        assert rig.runs() == []
        set_status(rig, job, succeeded=1)
    rig.offered(path, after=used)
    assert (len(rig.runs()), is_empty(path)) == (1, True)


def test_a_job_that_succeeded_with_no_report_on_this_volume_is_run_again(rig, released):
    path, used, job = released()
    set_status(rig, job, succeeded=1)
    again = until(lambda: (new := job_of(rig, used)) and new["metadata"]["uid"] != job["metadata"]["uid"] and new)
    assert (rig.pv(path).uid, has_canary(path)) == (used.uid, True)
    assert run_pod(rig, again)[0] == 0
    set_status(rig, again, succeeded=1)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_job_that_cannot_be_looked_for_shows_on_the_pv(rig, proxy):
    rig.behind(proxy)
    path = rig.link()
    rig.start()
    used = rig.use(path)
    proxy.fail("GET .*/jobs/", 500)
    rig.release(used)
    rig.says(path, "cannot get jobs")
    proxy.heal()
    rig.offered(path, after=used)


def test_an_earlier_report_does_not_excuse_a_new_wipe(rig):
    """A restore can bring back the very claim whose wipe a Job had finished."""
    path = rig.link()
    rig.start()
    used = rig.use(path)
    WipeLock(rig.host.state_dir, used.annotations[names.DISK]).write_report(
        Report(f"{used.uid}/{used.claim.uid}", level="zeroed")
    )
    rig.release(used)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_a_wipe_waits_while_an_earlier_report_cannot_be_removed(rig):
    path = rig.link()
    rig.start("--discovery-period=500ms")
    used = rig.use(path)
    lock = WipeLock(rig.host.state_dir, used.annotations[names.DISK])
    lock.write_report(Report(f"{used.uid}/{used.claim.uid}", level="key-destroyed"))
    locks = rig.host.state_dir / "locks"
    rig.disks.remount(rig.disks.bind(locks, locks), read_only=True)
    rig.release(used)
    until(lambda: "give the state folder write access" in rig.agent.log())
    assert '"wiping"' not in (rig.host.state_dir / "ledger.json").read_text()
    rig.disks.remount(locks, read_only=False)
    rig.offered(path, after=used)
    assert is_empty(path)


def test_removing_a_class_deletes_its_job(rig, released):
    _, used, _ = released()
    rig.host.configure(ON)
    until(lambda: "deletionTimestamp" in job_of(rig, used)["metadata"])
