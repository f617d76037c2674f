"""The controller neither exits, spins nor acts on a stale cache. test_recovery.py restarts the server itself."""

import subprocess
import time

import pytest

from cleanup_controller.options import parse
from common.runtime.errors import UsageError
from lab.cluster import rule
from lab.wait import until
from tests.cleanup.harness import CORE_RULES, PROGRAM

pytestmark = pytest.mark.slow


def test_errors_on_every_request_are_waited_out(scene, proxy):
    scene.node("a")
    name = scene.pair("pv", "a")
    controller = scene.start(proxy=proxy)
    proxy.fail(".", 500)
    proxy.cut_watches()
    until(lambda: "HTTP 500" in controller.get("/ready")[1])
    scene.lose("a")
    began, before = time.monotonic(), len(proxy.requests)
    scene.keeps(name, seconds=2)
    assert len(proxy.requests) - before < 20 * (time.monotonic() - began)
    assert controller.get("/healthz")[0] == 200
    proxy.heal()
    scene.wait_gone(name)


def test_a_refused_delete_is_counted_and_checked_again(scene, proxy):
    name = scene.pair("pv", "lost")
    proxy.fail("^DELETE .*/persistentvolumeclaims/", 429, times=1, retry_after=2)
    proxy.fail("^DELETE .*/persistentvolumes/", 500, times=2)
    controller = scene.start(proxy=proxy, delay="0s")
    scene.wait_gone(name)
    refused, sent = proxy.seen("^DELETE .*/persistentvolumeclaims/")[:2]
    assert sent.time - refused.time >= 2
    assert any(refused.time < read.time < sent.time for read in proxy.seen("^GET .*/nodes/"))
    assert controller.figure("persistentvolumeclaim_delete_failed_total") == 1
    assert controller.figure("persistentvolume_delete_failed_total", phase="Released") == 2


def test_a_delete_whose_answer_is_lost_is_finished(scene, proxy):
    name = scene.pair("pv", "lost")
    proxy.fail("^DELETE", 500, after_sending=True)
    scene.start(proxy=proxy)
    scene.wait_gone(name)


def test_a_deletion_in_an_expired_stretch_of_the_watch_is_found(scene, proxy):
    scene.node("a")
    scene.node("b")
    lost, alive = scene.pair("lost", "a"), scene.pair("alive", "b")
    controller = scene.start(proxy=proxy)
    proxy.fail("watch=true", 410)
    proxy.cut_watches()
    until(lambda: controller.get("/ready")[1].count("HTTP 410") == 3)
    scene.lose("a")
    scene.keeps(lost)
    proxy.heal()
    scene.wait_gone(lost)
    assert scene.untouched(alive)


def test_a_silent_connection_is_noticed(scene, proxy):
    """This takes the real 80 s."""
    scene.node("a")
    name = scene.pair("pv", "a")
    controller = scene.start(proxy=proxy)
    proxy.stall(r"/nodes\?")
    scene.lose("a")
    until(lambda: controller.get("/ready")[0] == 503, timeout=90, pause=0.5)
    assert "timed out" in controller.get("/ready")[1]
    assert scene.untouched(name)
    proxy.heal()
    scene.wait_gone(name)


def test_the_endpoint_flag_wins_over_the_kubeconfig(scene, proxy):
    scene.start(f"--kube-api-endpoint={proxy.url}")
    scene.canary()
    assert proxy.seen("^DELETE")


def test_a_missing_permission_is_named(scene):
    name = scene.pair("pv", "lost")
    volumes, _claims, nodes, events = CORE_RULES
    controller = scene.start(rules=[volumes, events, rule("", "persistentvolumeclaims", "list watch")], ready=False)
    until(lambda: 'grant the verb "list" on "nodes"' in controller.get("/ready")[1])
    scene.cluster.grant(controller.account, [nodes])
    needed = 'grant the verb "delete" on "persistentvolumeclaims"'
    until(lambda: needed in scene.status(name))
    assert any(needed in event["message"] for event in until(lambda: scene.events(name, "CleanupFailed")))
    scene.cluster.grant(controller.account, CORE_RULES)
    scene.wait_gone(name)


@pytest.mark.parametrize("flag", ["--pvc-deletion-delay=soon", "--kubeconfig=/nonexistent"])
def test_a_bad_flag_ends_the_program_with_one_line(flag):
    result = subprocess.run([PROGRAM, "--listen-address=", flag], capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert flag.partition("=")[2] in result.stderr


@pytest.mark.parametrize(
    "flag",
    [
        "--storageclass-names=fast slow",
        "--node-identity-labels=a=b",
        "--node-identity-labels=/a",
        "--max-missing-fraction=50",
        "--max-missing-fraction=nan",
        "--pvc-deletion-delay=-1s",
        "--pvc-deletion-delay=60",
        "--stale-pv-discovery-interval=0s",
        "--worker-threads=0",
        "--dry-run=maybe",
        "--dryrun",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(UsageError, match=flag.partition("=")[0]):
        parse([flag])


def test_upstreams_flags_and_defaults():
    options = parse(["-storageclass-names", "a, b", "--storageclass-names=c", "--worker-threads", "2", "-v=2"])
    assert (options.storageclass_names, options.worker_threads) == (["a", "b", "c"], 2)
    options = parse([])
    assert (options.pvc_deletion_delay, options.stale_pv_discovery_interval, options.resync) == (60, 10, 600)
    assert (options.storageclass_names, options.max_missing_fraction, options.crd_check_interval) == ([], 0.5, 30)
    assert (options.leader_elect, options.dry_run, options.delete_stuck_pods) == (True, False, False)
