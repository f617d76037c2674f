"""--replace-dead-after. tests/plugin/test_replace.py has it with a StatefulSet, and tests/e2e on kubelets."""

import time
from contextlib import closing

import pytest

from common.contract import names
from common.contract.replacement import REPLACEMENT_STATUS
from common.kube.resources import CLAIMS, PODS, VOLUMES
from lab.wait import until
from tests.cleanup.dead_drives import Agents
from tests.cleanup.harness import BRAKE, CORE_RULES, MACHINE_RULES, REPLACEMENT_RULES

pytestmark = pytest.mark.slow


@pytest.fixture
def agents(scene):
    """Node a has one."""
    with closing(Agents(scene.cluster)) as agents:
        scene.node("a")
        agents.add(scene("a"))
        yield agents


def start(scene, *flags, after="0.3s", **options):
    flags = f"--replace-dead-after={after}", "--stale-pv-discovery-interval=0.3s", "--leader-elect=false", *flags
    return scene.start(*flags, rules=CORE_RULES + MACHINE_RULES + REPLACEMENT_RULES, **options)


def dead(scene, word, node="a", health="Missing: it is unmounted", annotations=None, **options):
    """Call it before the controller starts, or the claim may be deleted before it is seen to be Bound."""
    return scene.pair(word, node, annotations={names.HEALTH: health} | (annotations or {}), **options)


def add_pod(scene, claim, controlled=True):
    """It is scheduled, so it keeps the claim, and it goes as soon as it is deleted."""
    owner = {"apiVersion": "v1", "kind": "Operator", "name": claim, "uid": "x", "controller": controlled}
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": claim}}
    spec = {"nodeName": scene("a"), "containers": [{"name": "c", "image": "app"}], "volumes": [volume]}
    body = {"metadata": {"name": claim, "ownerReferences": [owner]}, "spec": spec}
    body["spec"]["terminationGracePeriodSeconds"] = 0
    scene.api.create(PODS, body, scene.namespace)


def has_pod(scene, name):
    return scene.api.get(PODS, name, scene.namespace) is not None


def test_only_a_claim_that_meets_every_condition_is_replaced(scene, agents):
    for word in "not-ready", "crashed", "lapsed", "no-lease":
        scene.node(word)
    agents.add(scene("not-ready"))
    agents.set_ready(scene("not-ready"), False)
    agents.add(scene("crashed"))
    agents.add(scene("lapsed"), lease_seconds=1)
    agents.live -= {scene("crashed"), scene("lapsed")}
    agents.set_ready(scene("no-lease"), True)
    kept = {
        dead(scene, "on-not-ready", "not-ready"): "is not Ready",
        dead(scene, "on-crashed", "crashed"): "has renewed its Lease",
        dead(scene, "on-lapsed", "lapsed"): "no agent renews",
        dead(scene, "on-no-lease", "no-lease"): "no agent renews",
        dead(scene, "pv-opts-out", annotations={names.CLEANUP: "never"}): "OptedOut: ",
        dead(scene, "claim-opts-out"): "OptedOut: ",
        dead(scene, "bare-pod"): "with no controller",
    }
    scene.annotate(CLAIMS, scene("claim-opts-out"), "nevr")
    add_pod(scene, scene("bare-pod"), controlled=False)
    ignored = [dead(scene, code.lower(), health=f"{code}: x") for code in ("ReadOnly", "Different", "Overlapping")]
    ignored += [scene.pair("healthy", "a"), dead(scene, "other-class", storage_class="other"), dead(scene, "shared")]
    scene.api.patch(VOLUMES, scene("shared"), {"metadata": {"labels": {names.SHARED_DISK: "x"}}})
    going = [dead(scene, code.lower(), health=f"{code}: x") for code in ("Missing", "Failing", "Replaced")]
    add_pod(scene, going[0])
    retained = dead(scene, "retained", policy="Retain")

    controller = start(scene)

    scene.wait_gone(*going)
    until(lambda: scene.cluster.volume(retained).released and not agents.status(retained), "the retained PV to be left")
    for name, words in kept.items():
        agents.wait_status(name, words)
    scene.keeps(*kept, *ignored)
    assert not any(map(agents.status, ignored))
    assert not scene.cluster.volume(retained).deleting
    assert (has_pod(scene, going[0]), has_pod(scene, scene("bare-pod"))) == (False, True)
    assert f"{names.CLEANUP}=never" in scene.wait_event(going[0], "ReplacementScheduled")["message"]
    assert "is Missing" in scene.wait_event(going[0], "ClaimReplaced")["message"]
    assert [controller.figure(name) for name in ("replacements_total", "dead_volumes")] == [4, len(kept)]

    agents.set_ready(scene("not-ready"), True)
    agents.live |= {scene("crashed"), scene("lapsed")}
    scene.annotate(CLAIMS, scene("claim-opts-out"), None)
    scene.wait_gone(*map(scene, ("on-not-ready", "on-crashed", "on-lapsed", "claim-opts-out")))


def test_it_is_off_by_default_and_a_dry_run_changes_nothing(scene, agents):
    add_pod(scene, name := dead(scene, "data"))
    before = scene.cluster.volume(name)
    scene.start(rules=CORE_RULES + MACHINE_RULES + REPLACEMENT_RULES)
    start(scene, "--dry-run")
    assert "Would replace" in scene.wait_event(name, "CleanupDryRun")["message"]
    scene.keeps(name, seconds=0.5)
    assert (scene.cluster.volume(name), has_pod(scene, name)) == (before, True)


def test_the_delay_starts_anew_after_a_short_recovery_and_with_a_new_agent(scene, agents):
    name = dead(scene, "data")
    start(scene, after="1h")

    def later_deadline(change):
        before = agents.wait_status(name, "will be replaced at")
        time.sleep(1)  # The deadline is shown in whole seconds.
        assert agents.status(name) == before
        change()
        until(lambda: agents.wait_status(name, "will be replaced at") > before, "a later deadline")

    later_deadline(lambda: (agents.report(name, None), agents.report(name)))
    later_deadline(lambda: agents.restart(scene("a")))
    agents.report(name, None)
    scene.wait_event(name, "ReplacementCalledOff")
    until(lambda: not agents.status(name), "the status to go")


@pytest.mark.parametrize(
    "identity",
    [f"dm:LVM-{'g' * 32}{'{n}' * 32}", f"dm:CRYPT-LUKS2-{'{n}' * 32}-localpv--0123456789abcdef-slice{{n}}-crypt"],
    ids=["plain", "encrypted"],
)
def test_the_slices_of_one_pool_count_as_one_dead_drive(scene, agents, identity):
    slices = [dead(scene, f"slice{n}", annotations={names.DISK: identity.format(n=n)}) for n in range(3)]
    start(scene, BRAKE)
    for name in slices:
        scene.wait_gone(name)


def test_three_dead_drives_pause_until_each_recovers_also_under_the_next_leader(scene, agents):
    one_drive = [dead(scene, f"dir{n}", annotations={names.DISK: f"xfs:1234:/dir{n}"}) for n in range(3)]
    opted_out = dead(scene, "opted-out", annotations={names.CLEANUP: "never"})
    second, third, alone = dead(scene, "second"), scene.pair("third", "a"), scene.pair("alone", "a")
    controller = start(scene, BRAKE, after="1h")
    for name in (*one_drive, second):
        agents.wait_status(name, "will be replaced at")

    agents.report(third)
    for name in (*one_drive, second, third):
        assert "kubectl localpv replace" in agents.wait_status(name, "Paused: ")
    assert controller.figure("replacements_paused") == 5
    controller.kill()
    for name in (*one_drive, second):
        agents.report(name, None)
    start(scene, BRAKE)
    until(lambda: not agents.status(second), "the recovered PV's status to go")
    agents.report(alone)
    scene.wait_gone(alone)
    assert scene.untouched(third, opted_out)


def test_nothing_is_replaced_while_the_brake_holds_missing_nodes(scene, agents):
    for word in "xyz":
        scene.pair(word, f"gone-{word}")
    name = dead(scene, "data")
    start(scene, BRAKE)
    agents.wait_status(name, "too many Nodes")
    scene.keeps(name)
    for word in "xyz":
        scene.node(f"gone-{word}")
    scene.wait_gone(name)


def test_a_recovery_or_an_opt_out_at_the_last_moment_saves_the_claim(scene, agents, proxy):
    agents.live.clear()
    name = dead(scene, "data")
    start(scene, proxy=proxy)
    for request, change in (
        ("PATCH .*/persistentvolumes/", lambda: agents.report(name, None)),
        ("DELETE .*/persistentvolumeclaims/", lambda: scene.annotate(CLAIMS, name, "never")),
    ):
        agents.report(name)
        agents.wait_status(name, "has renewed its Lease")
        sent = len(proxy.seen(request))
        proxy.stall(request)
        agents.live.add(scene("a"))
        until(lambda: len(proxy.seen(request)) > sent, request)  # noqa: B023
        change()
        agents.live.clear()
        proxy.heal()
        until(lambda: agents.status(name).partition(":")[0] in ("", "OptedOut"), "the controller to notice")
        assert scene.untouched(name)


def test_the_next_leader_finishes_at_once_but_spares_a_pod_whose_drive_has_recovered(scene, agents, proxy):
    lost, recovered = dead(scene, "lost"), dead(scene, "recovered")
    add_pod(scene, lost)
    add_pod(scene, recovered)
    proxy.fail("DELETE .*/pods/", 403)
    first = start(scene, proxy=proxy)
    until(lambda: scene.claim_is_deleted(lost) and scene.claim_is_deleted(recovered), "both claims to be deleted")
    scene.wait_event(lost, "CleanupFailed")
    first.kill()
    agents.report(recovered, None)

    start(scene, after="1h")

    scene.wait_gone(lost)
    assert "localpv restore" in agents.wait_status(recovered, "no longer dead")
    assert has_pod(scene, recovered)
    scene.cluster.delete(PODS, recovered, scene.namespace)
    until(lambda: REPLACEMENT_STATUS not in scene.cluster.volume(recovered).annotations, "the status to go")
    assert not scene.cluster.volume(recovered).deleting, "a sound volume's PV is the agent's to wipe and delete"
