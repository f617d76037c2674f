"""A real webhook or ValidatingAdmissionPolicy refuses, alters or holds up the agent's writes."""

import pytest

from common.contract import names
from common.contract.volume import NOT_OFFERED
from common.kube.resources import NODES, VOLUMES
from lab.admission import Webhook, of_class, policy
from lab.wait import stays, until
from tests.agent.rig import CLUSTER_RULES, NAMESPACE_RULES, has_canary, is_empty, relink, write_canary

pytestmark = pytest.mark.slow

FEW = 12  # writes in a second or two; without a back-off there would be hundreds


@pytest.fixture
def agent_user(rig, cluster, plane):
    """Only the agent's writes meet the webhook, so that the test and the controllers can go on."""
    token = cluster.account("agent", CLUSTER_RULES, NAMESPACE_RULES)
    rig.host.env["KUBECONFIG"] = str(plane.write_kubeconfig(rig.host.folder / "limited", {"token": token}))
    return f"system:serviceaccount:{cluster.namespace}:agent"


@pytest.fixture
def webhook(rig, plane, agent_user):
    with Webhook(plane, of_class(rig.storage_class), agent_user) as webhook:
        yield webhook


def backs_off(webhook):
    before = len(webhook.requests)
    stays(lambda: len(webhook.requests) - before < FEW, "the writes back off", seconds=1.5)


def force_delete(pv):
    pv["spec"]["persistentVolumeReclaimPolicy"] = "Delete"


def retain_and_delete(rig, path):
    """Leaves a volume that is to be published held."""
    rig.set_policy(used := rig.use(path), "Retain")
    rig.release(used)
    rig.wait(path, lambda pv: pv.released)
    return used


def restore_as_free(rig, used):
    """What an old manifest does to a retained PV under `kubectl replace`."""
    rig.api.patch(
        VOLUMES, used.name, {"metadata": {"annotations": {names.LAST_CLAIM: None}}, "spec": {"claimRef": None}}
    )


def test_a_denied_create_is_quoted_on_the_node_and_backs_off(rig, webhook):
    webhook.deny("local PVs need a ticket", "CREATE")
    path = rig.mount()
    agent = rig.start(ready=False)
    told = rig.event(rig.node_uid, names.WRITE_REJECTED)
    assert str(path) in told and "local PVs need a ticket" in told
    until(lambda: "need a ticket" in agent.get("/ready")[1])
    backs_off(webhook)
    webhook.release()
    rig.offered(path)
    agent.wait_ready()


def test_a_pv_that_is_made_by_hand_while_creates_are_denied_stays_the_only_one(rig, webhook):
    webhook.deny("local PVs need a ticket", "CREATE")
    rig.configure(unknownData="Publish")
    write_canary(path := rig.mount())
    rig.start(ready=False)
    until(lambda: len(webhook.requests) > 5)  # by then its first search is no longer recent
    stays(lambda: not rig.volumes(), seconds=0.5)
    rig.cluster.bind("claim", rig.upstream_pv(f"{rig.node}-mine", path, uid=""))
    webhook.release()
    until(lambda: rig.metric("skipped_entries", reason="foreign-pv") == 1 and not rig.volumes())
    assert all(review.new["spec"].get("claimRef") for review in webhook.seen("CREATE UPDATE"))


def test_a_policy_that_denies_deletes_is_quoted_and_the_unfit_pv_is_set_aside(rig, agent_user):
    wiped, device = rig.mount("wiped"), rig.disks.filesystem()
    unmounted = rig.disks.mount(device, rig.folder / "unmounted")
    rig.start()
    used, free = rig.use(wiped), rig.offered(unmounted)
    with policy(rig.api, of_class(rig.storage_class), "PVs are for ever", "DELETE", agent_user):
        rig.release(used)
        rig.disks.unmount(unmounted)
        for path, pv in ((wiped, used), (unmounted, free)):
            assert rig.says(path, "PVs are for ever").status.code == "Waiting"
            assert "PVs are for ever" in rig.event(pv.uid, names.WRITE_REJECTED)
        assert rig.pv(unmounted).claim == NOT_OFFERED

        rig.disks.mount(device, unmounted)
        assert (rig.offered(unmounted).uid, bool(rig.pv(unmounted).status)) == (free.uid, False)
    rig.offered(wiped, after=used)


@pytest.mark.parametrize("trouble", ["denied", "hanging", "altered"])
def test_a_pv_that_cannot_be_held_is_deleted_and_comes_back_held(rig, webhook, trouble):
    path = rig.mount()
    rig.start()
    used = retain_and_delete(rig, path)
    if trouble == "altered":
        webhook.mutate(lambda pv: pv["spec"].pop("claimRef", None), "UPDATE")
    else:
        webhook.deny("no edits", "UPDATE") if trouble == "denied" else webhook.hang("UPDATE")
    restore_as_free(rig, used)
    assert rig.held(path).uid != used.uid
    assert has_canary(path)


def test_a_pv_whose_deletion_hangs_is_set_aside(rig, webhook):
    path = rig.mount()
    rig.start()
    pv = rig.offered(path)
    webhook.hang("DELETE")
    rig.disks.unmount(path)
    rig.wait(path, lambda pv: pv.claim == NOT_OFFERED)
    webhook.release()
    rig.gone(pv)


@pytest.mark.parametrize("operations", ["CREATE", "CREATE UPDATE"])
def test_a_webhook_that_sets_delete_never_turns_a_hold_into_a_wipe(rig, webhook, operations):
    path = rig.mount()
    rig.start()
    used = retain_and_delete(rig, path)
    webhook.mutate(force_delete, operations)
    rig.delete(used)
    pv = rig.wait(path, lambda pv: pv.uid != used.uid and pv.released)
    assert "set spec.persistentVolumeReclaimPolicy to Delete" in rig.event(pv.uid, names.WRITE_REJECTED)
    if "UPDATE" in operations:
        rig.says(path, "persistentVolumeReclaimPolicy to Delete")
        backs_off(webhook)
        rig.agent.kill()
        webhook.release()
        rig.start()
    assert f"data of {used.claim}" in rig.held(path).held
    assert has_canary(path)
    rig.set_policy(pv, "Delete")
    rig.offered(path, after=pv)
    assert is_empty(path)


def test_a_webhook_that_sets_delete_on_anyones_edit_ends_no_hold(rig, plane):
    path = rig.mount()
    rig.start()
    rig.delete(retain_and_delete(rig, path))
    held = rig.held(path)
    with Webhook(plane, of_class(rig.storage_class)) as webhook:
        webhook.mutate(force_delete)
        rig.api.patch(VOLUMES, held.name, {"metadata": {"labels": {"any": "label"}}})
        rig.says(path, "persistentVolumeReclaimPolicy to Delete")
    rig.held(path)
    assert has_canary(path)


@pytest.mark.parametrize("verify", [True, False], ids=["identity verified", "any disk accepted"])
def test_a_webhook_that_sets_delete_costs_no_disk_that_turns_up_under_a_reserved_pv(rig, webhook, verify):
    rig.configure(verifyDiskIdentity=verify)
    path, other = rig.link(), rig.disks.filesystem()
    write_canary(other)
    rig.start()
    rig.patch(rig.settled(path), claimRef={"namespace": "default", "name": "not-there-yet"})
    rig.wait(path, lambda pv: pv.claim and pv.claim.name == "not-there-yet")
    webhook.mutate(force_delete)
    relink(path, other)
    rig.wait(path, lambda pv: pv.released)
    stays(lambda: has_canary(other), "the other disk keeps its data", seconds=2)
    webhook.release()
    rig.held(path)
    assert has_canary(other)


@pytest.mark.parametrize("by", ["a webhook", "an operator"])
def test_with_no_ledger_a_hold_is_still_ended_only_by_an_operator(rig, plane, by):
    path = rig.mount()
    rig.start()
    rig.delete(retain_and_delete(rig, path))
    held = rig.held(path)
    rig.agent.kill()
    (rig.host.state_dir / "ledger.json").unlink()
    if by == "an operator":
        rig.set_policy(held, "Delete")
        rig.start()
        rig.offered(path, after=held)
        assert is_empty(path)
        return
    with Webhook(plane, of_class(rig.storage_class)) as webhook:
        webhook.mutate(force_delete)
        rig.api.patch(VOLUMES, held.name, {"metadata": {"labels": {"any": "label"}}})
        rig.start(ready=False)
        until(lambda: not has_canary(path) or "Policy to Delete" in rig.pv(path).status.message)
    assert has_canary(path)
    rig.held(path)


@pytest.mark.parametrize("by", ["a webhook", "an operator"])
def test_a_hold_on_a_missing_disk_is_ended_only_by_an_operator(rig, plane, by):
    path = rig.link("a", device := rig.disks.device())
    rig.start()
    rig.delete(retain_and_delete(rig, path))
    held = rig.held(path)
    path.unlink()
    rig.says(path, "Missing", names.HEALTH)
    with Webhook(plane, of_class(rig.storage_class)) as webhook:
        if by == "a webhook":
            webhook.mutate(force_delete)
            rig.api.patch(VOLUMES, held.name, {"metadata": {"labels": {"any": "label"}}})
            rig.says(path, "persistentVolumeReclaimPolicy to Delete")
        else:
            rig.set_policy(held, "Delete")
            rig.wait(path, lambda pv: not pv.annotations[names.LAST_CLAIM].endswith("/Retain"))
    path.symlink_to(device)
    rig.wait(path, lambda pv: pv.uid != held.uid or (pv.policy == "Retain" and not pv.health))
    assert has_canary(device) == (by == "a webhook")


def test_a_missing_disk_that_was_handed_on_keeps_its_retain(rig, cluster, webhook):
    path = rig.link("a", device := rig.disks.device())
    rig.start()
    retained = retain_and_delete(rig, path)
    rig.says(path, "Retain", names.LAST_CLAIM)
    path.unlink()
    rig.says(path, "Missing", names.HEALTH)
    rig.agent.stop()
    rig.patch(retained, claimRef=None)
    heir = cluster.bind("heir", retained)
    rig.start()
    rig.says(path, heir.claim_uid, names.LAST_CLAIM)

    webhook.mutate(force_delete)
    rig.release(heir)
    rig.says(path, "persistentVolumeReclaimPolicy to Delete")
    webhook.release()
    path.symlink_to(device)
    rig.wait(path, lambda pv: pv.uid != retained.uid or (pv.policy == "Retain" and not pv.health))
    assert has_canary(device)


def test_a_held_pv_is_not_created_if_it_would_lose_its_claim_ref(rig, webhook):
    path = rig.mount()
    rig.start()
    used = retain_and_delete(rig, path)
    webhook.mutate(lambda pv: pv["spec"].pop("claimRef", None), "CREATE")
    before = len(webhook.seen("CREATE"))
    rig.delete(used)
    assert "removed spec.claimRef" in rig.event(rig.node_uid, names.WRITE_REJECTED)
    assert all(review.dry_run for review in webhook.seen("CREATE")[before:])
    webhook.release()
    rig.held(path)


@pytest.mark.parametrize(("where", "key"), [("labels", names.NODE), ("annotations", names.DISK)])
def test_a_stripped_label_or_annotation_is_named(rig, cluster, webhook, where, key):
    webhook.mutate(lambda pv: pv["metadata"][where].pop(key, None))
    path = rig.mount()
    rig.start("--discovery-period=300ms")
    name = until(lambda: webhook.seen("CREATE"))[0].name
    pv = until(lambda: (pv := cluster.volume(name)) and key in pv.status.message and pv)
    assert f"removed metadata.{where}.{key}" in rig.event(pv.uid, names.WRITE_REJECTED)
    backs_off(webhook)
    webhook.release()
    rig.wait(path, lambda pv: names.DISK in pv.annotations and not pv.status)


def test_a_hold_keeps_its_reason_when_a_webhook_strips_whom_it_is_for(rig, webhook):
    path = rig.mount()
    rig.start()
    used = retain_and_delete(rig, path)
    webhook.mutate(lambda pv: pv["metadata"]["annotations"].pop(names.HELD_FOR, None), "CREATE")
    rig.delete(used)
    assert f"data of {used.claim}" in rig.held(path).held


def test_an_unlabelled_pv_is_not_wiped_and_says_why(rig, cluster, webhook):
    path = rig.mount()
    rig.start("--discovery-period=300ms")
    used = rig.use(path)
    webhook.mutate(lambda pv: pv["metadata"]["labels"].pop(names.NODE, None))
    rig.api.patch(VOLUMES, used.name, {"metadata": {"labels": {names.NODE: None}}})
    rig.release(used)
    until(lambda: "would miss a change" in cluster.volume(used.name).status.message)
    assert has_canary(path)
    webhook.release()
    rig.offered(path, after=used)


def test_a_webhook_that_makes_every_new_pv_outdated_causes_no_stream_of_writes(rig, webhook):
    def alter(pv):
        pv["spec"]["local"]["fsType"] = "xfs"
        pv["metadata"]["annotations"].pop(names.SPEC_HASH)

    webhook.mutate(alter, "CREATE")
    rig.mount()
    rig.start()
    until(lambda: len(webhook.seen("CREATE")) >= 4)
    backs_off(webhook)


def test_a_write_that_someone_keeps_undoing_backs_off(rig, webhook):
    rig.configure(labels={"tier": "fast"})
    path = rig.mount()
    rig.start()
    pv, before = rig.offered(path), len(webhook.requests)

    def undo():
        rig.api.patch(VOLUMES, pv.name, {"metadata": {"labels": {"tier": "slow"}}})
        return len(webhook.requests) - before < FEW

    stays(undo, "the writes back off", seconds=2)
    rig.wait(path, lambda pv: pv.labels["tier"] == "fast")


def test_a_request_that_hangs_holds_up_no_other_volume(rig, webhook):
    webhook.hang(when=lambda review: (review.new or review.old)["spec"]["local"]["path"].endswith("hangs"))
    hanging, other = rig.mount("a-hangs"), rig.mount("b")
    rig.start(ready=False)
    (first,) = until(lambda: list(webhook.hanging))
    rig.release(used := rig.use(other))
    rig.offered(other, after=used)
    assert webhook.hanging == [first], "the whole cycle ran while that one request was open"
    webhook.release()
    rig.offered(hanging)


def test_a_refused_lifting_of_the_taint_holds_up_no_volume(rig, plane, agent_user):
    rig.api.patch(NODES, rig.node, {"spec": {"taints": [{"key": "a/not-ready", "effect": "NoSchedule"}]}})
    rig.configure({"removeNodeNotReadyTaint": "yes", "provisionerNotReadyNodeTaintKey": "a/not-ready"})
    path = rig.mount()
    with Webhook(plane, f"request.name == '{rig.node}'", agent_user, NODES) as webhook:
        webhook.deny("Nodes are not yours")
        rig.start(ready=False)
        assert "Nodes are not yours" in rig.event(rig.node_uid, names.WRITE_REJECTED)
        rig.release(used := rig.use(path))
        rig.offered(path, after=used)
    until(lambda: not rig.api.get(NODES, rig.node)["spec"].get("taints"))


@pytest.mark.parametrize("wiped", [True, False], ids=["after-a-wipe", "new"])
def test_a_failed_create_does_not_cost_a_read_of_the_whole_device(rig, proxy, wiped):
    """Reading all 2 TiB would outlast the test."""
    rig.behind(proxy)
    rig.configure(blockCleanerCommand=["/scripts/quick_reset.sh"])
    device = rig.disks.device(2 << 40)
    rig.start()
    used = rig.use(rig.link("a", device)) if wiped else None
    fault = proxy.fail("POST /api/v1/persistentvolumes", 500, times=1)
    rig.release(used) if wiped else rig.link("a", device)
    rig.offered(rig.folder / "a", after=used)
    assert fault.times == 0
