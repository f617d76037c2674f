"""`statefulset apply` with the real StatefulSet, disruption and volume controllers, scheduler and garbage collector."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from common.kube.resources import CLAIMS, CONFIG_MAPS, NODES, PODS, STATEFUL_SETS, Resource
from lab.cluster import rule
from lab.wait import until
from tests.plugin.interruption import Guillotine
from tests.plugin.sandbox import Keyboard
from tests.plugin.sets import DELETE_CLAIMS, Web

pytestmark = pytest.mark.slow

BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", "PodDisruptionBudget")
RETENTION = "persistentVolumeClaimRetentionPolicy"


def add_budget(web, **spec):
    body = {"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, **spec}}
    web.api.create(BUDGETS, body, web.namespace)
    until(lambda: web.api.get(BUDGETS, "web", web.namespace)["status"].get("currentHealthy"), "the budget's status")


@pytest.mark.parametrize(
    "spec",
    [
        {"replicas": 3, "podManagementPolicy": "Parallel", "ordinals": {"start": 9}},
        {"replicas": 2, "updateStrategy": {"type": "OnDelete"}, "minReadySeconds": 1},
    ],
    ids=["parallel-from-9", "on-delete"],
)
def test_a_volume_is_added_one_replica_at_a_time_from_the_lowest(sandbox, spec):
    helm = {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": {"meta.helm.sh/release-name": "shop"}}
    web = Web(sandbox, metadata=helm, **spec)
    before, strategy = web.pods, web.live["spec"]["updateStrategy"]
    with closing(web.witness()) as witness:
        output = web.apply(web.manifest("data", "logs", replicas=None)).ok

    start = spec.get("ordinals", {}).get("start", 0)
    assert witness.replaced == [f"web-{ordinal}" for ordinal in range(start, start + spec["replicas"])]
    assert (witness.most_down, witness.claims_deleted) == (1, [])
    for name, pod in web.pods.items():
        assert (pod.ready, pod.node, sorted(pod.claims)) == (True, before[name].node, [f"data-{name}", f"logs-{name}"])
    live = web.live
    assert {key: live["metadata"][key] for key in helm} == helm
    assert (live["spec"]["updateStrategy"], live["spec"]["replicas"], web.saved) == (strategy, spec["replicas"], None)
    assert "+      name: logs" in output
    assert "Helm release shop" in output
    assert "unchanged" in web.apply(web.manifest("data", "logs")).ok


def test_killed_after_every_write_it_resumes_and_deletes_no_claim(sandbox):
    web = Web(sandbox, volumes=("data", "old"), **DELETE_CLAIMS)
    until(lambda: all(web.owners(name) == [web.uid] for name in web.claims), "the set to own its claims")
    # Left by a replica that was scaled away. The controller never looks at it again.
    sandbox.claim("data-web-7")
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": web.uid}
    sandbox.api.patch(CLAIMS, "data-web-7", {"metadata": {"ownerReferences": [owner]}}, sandbox.name)
    before = {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}

    with closing(Guillotine(sandbox.plane)) as guillotine, closing(web.witness()) as witness:
        kubeconfig = sandbox.plane.write_kubeconfig(
            sandbox.folder / "proxied", namespace=sandbox.name, server=guillotine.url
        )
        path = web.write(web.manifest("data", "logs"))
        command = ["kubectl-localpv", "statefulset", "apply", "-yf", path, f"--kubeconfig={kubeconfig}"]
        while (outcome := guillotine.run(command))[0] == -signal.SIGKILL:
            assert len(guillotine.writes) < 40, guillotine.writes
            if not (live := web.live) or "deletionTimestamp" in live["metadata"]:
                assert not any(web.owners(name) for name in before)
    assert outcome[0] == 0, outcome[1]

    writes = [(line.split()[0], line.rpartition(f"/{sandbox.name}/")[2]) for line in guillotine.writes]
    assert ("PATCH", "persistentvolumeclaims/data-web-7") in writes
    assert list(dict.fromkeys(write for write in writes if "claims" not in write[1])) == [
        ("POST", "configmaps"),
        ("PATCH", "statefulsets/web"),
        ("DELETE", "statefulsets/web"),
        ("POST", "statefulsets"),
        ("POST", "pods/web-0/eviction"),
        ("POST", "pods/web-1/eviction"),
        ("PUT", "statefulsets/web"),
        ("DELETE", "configmaps/localpv-change-web"),
    ]
    assert (witness.replaced, witness.most_down, witness.claims_deleted) == (["web-0", "web-1"], 1, [])
    assert before.items() <= {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}.items()
    assert web.live["spec"][RETENTION] == DELETE_CLAIMS[RETENTION]
    until(lambda: web.owners("data-web-0") == [web.live["metadata"]["uid"]], "the policy to apply again")
    assert web.owners("old-web-0") == web.owners("data-web-7") == []


def test_a_claim_that_its_pod_owns_survives_the_eviction(sandbox):
    web = Web(sandbox, 1, volumes=("data", "old"), **DELETE_CLAIMS)
    until(lambda: web.owners("old-web-0"), "the set to own its claims")
    # As a scale-down that was called off leaves it, for a template that the controller no longer looks after.
    sandbox.claim("older-web-0")
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "web-0", "uid": web.pods["web-0"].uid}
    sandbox.claim("web-0-scratch")
    for name in "older-web-0", "web-0-scratch":
        sandbox.api.patch(CLAIMS, name, {"metadata": {"ownerReferences": [owner]}}, sandbox.name)

    assert 'removed template "old" are kept' in web.apply(web.manifest("data")).ok
    until(lambda: "web-0-scratch" not in web.claims, "the garbage collector to take the pod's ephemeral claim")
    assert sorted(web.claims) == ["data-web-0", "old-web-0", "older-web-0"]
    assert web.pods["web-0"].claims == ["data-web-0"]


def test_a_new_size_is_for_future_replicas_and_restarts_nothing(sandbox):
    web = Web(sandbox, 1, spare=0)
    sandbox.volume(web.nodes[0], "5Gi")
    pods = web.pod_uids
    output = web.apply(web.manifest("data", size="5Gi", replicas=2)).ok
    web.wait_ready(2)
    assert "Existing claims are not resized or moved" in output
    assert pods.items() <= web.pod_uids.items()
    sizes = {name: claim["spec"]["resources"]["requests"]["storage"] for name, claim in web.claims.items()}
    assert sizes == {"data-web-0": "1Gi", "data-web-1": "5Gi"}


def test_a_set_that_asks_for_too_much_is_corrected_by_what_explain_says(sandbox):
    web = Web(sandbox, 0)
    sandbox.volume(sandbox.node("a"), "975Mi")
    sandbox.api.patch(STATEFUL_SETS, "web", {"spec": {"replicas": 1}}, sandbox.name)
    until(lambda: web.pods)
    _, correct, remake = (remedy["command"] for remedy in sandbox.explain("pvc/data-web-0")["TooSmall"]["remedies"])
    path = web.write(web.manifest("data", size="975Mi", replicas=1))
    assert sandbox.shell(f"{correct.replace('FILE', str(path))} --yes").ok
    assert sandbox.shell(remake).ok
    web.wait_ready(1)


def test_a_set_without_replicas_is_replaced_and_its_managers_keep_their_fields(sandbox):
    web = Web(sandbox, 0)
    sandbox.cluster.delete(STATEFUL_SETS, "web", sandbox.name)
    apply = "kubectl apply --server-side --field-manager=deployer -f -"
    assert sandbox.shell(apply, json.dumps(web.manifest("data"))).ok
    assert "No pod needs replacing" in web.apply(web.manifest("data", "logs")).ok
    assert len(web.live["spec"]["volumeClaimTemplates"]) == 2
    assert sandbox.shell(apply, json.dumps(web.manifest("data", "logs", image="app:2"))).ok


def test_without_a_change_to_the_templates_it_is_an_ordinary_update(sandbox):
    web = Web(sandbox, metadata={"labels": {"team": "a"}}, **DELETE_CLAIMS)
    assert "configured (dry run)" in web.apply(web.manifest("data", image="app:2"), "--dry-run").ok
    assert web.live["metadata"]["generation"] == 1
    assert "could delete claims" in web.refuses(web.manifest("data", replicas=1))
    assert "HTTP 422" in web.refuses(web.manifest("data", serviceName="other"))

    output = web.apply(web.manifest("data", size="1024Mi", image="app:2"), keyboard=None).ok
    assert "+      - image: app:2" in output
    live = web.live
    assert (live["metadata"]["uid"], live["metadata"]["labels"], web.saved) == (web.uid, {"team": "a"}, None)
    assert live["spec"]["template"]["spec"]["containers"][0]["image"] == "app:2"


def test_what_is_unsafe_or_invalid_is_refused_before_anything_is_touched(sandbox):
    web = Web(sandbox)
    both = ("data", "logs")
    partition = {"rollingUpdate": {"partition": 1}}
    other = {"matchLabels": {}, "matchExpressions": [{"key": "app", "operator": "Exists"}]}
    no_size, bad_mode, bad_mount = (web.manifest(*both) for _ in range(3))
    bad_mode["spec"]["volumeClaimTemplates"][1]["spec"]["accessModes"] = ["ReadWriteTwice"]
    del no_size["spec"]["volumeClaimTemplates"][1]["spec"]["resources"]
    bad_mount["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][1]["name"] = "lgos"
    for manifest, words in [
        (web.manifest(*both, replica=3), 'unknown field "spec.replica"'),
        (web.manifest(*both, replicas="two"), "HTTP 400"),
        (no_size, "storage"),
        (bad_mode, "ReadWriteTwice"),
        (bad_mount, '"lgos"'),
        (web.manifest(*both, replicas=1), "would remove web-1"),
        (web.manifest(*both, ordinals={"start": 1}), "spec.ordinals.start differs"),
        (web.manifest(*both, updateStrategy=partition), "set the partition to 0"),
        (web.manifest(*both, selector=other), "spec.selector differs"),
        (web.manifest(*both, serviceName="other"), "spec.serviceName differs"),
    ]:
        assert words in web.refuses(manifest)

    good = web.manifest(*both)
    assert "pass --yes" in web.refuses(good, keyboard=None)
    assert "the answer was not yes" in web.refuses(good, keyboard=Keyboard("\n"))
    assert "not elsewhere" in web.refuses(
        good | {"metadata": {"name": "web", "namespace": sandbox.name}}, "-nelsewhere"
    )
    assert "no StatefulSet wbe" in web.refuses(good | {"metadata": {"name": "wbe"}})
    assert f"on {web.nodes[1]}" in web.apply(good, "--dry-run", keyboard=None).ok
    assert (web.live["metadata"]["uid"], web.saved) == (web.uid, None)
    sandbox.set_ready("web-1", False)
    assert "web-1 is not Ready" in web.refuses(good)


def test_placement_names_each_node_and_what_it_lacks(sandbox):
    web = Web(sandbox, 3, spare=0)
    small, block, bare = web.nodes
    sandbox.volume(small, "975Mi")
    sandbox.volume(block, volumeMode="Block")
    sandbox.volume(sandbox.node("elsewhere"))
    good = web.manifest("data", "logs")
    first, second, third = web.refuses(good).split("; ")
    assert f"{small} lacks a free Filesystem volume of 1Gi" in first
    assert "holds 975Mi, 49Mi less" in first
    assert (f"{block} lacks" in second) and ("volumeMode Block" in second)
    assert third == f'{bare} lacks a free Filesystem volume of 1Gi in the class "{sandbox.name}" for logs-web-2'

    for node in web.nodes:
        sandbox.volume(node)
    sandbox.api.patch(NODES, bare, {"spec": {"unschedulable": True}})
    assert web.refuses(good).endswith(f"web-2 could not start again: {bare} is cordoned")

    sandbox.cluster.add_class(eager := f"{sandbox.name}-eager")
    sandbox.volume(small, storageClassName=eager)
    good["spec"]["volumeClaimTemplates"][1]["spec"]["storageClassName"] = eager
    assert "WaitForFirstConsumer" in web.refuses(good)


def test_an_operators_set_needs_force_and_keeps_its_owner(sandbox):
    parent = sandbox.api.create(CONFIG_MAPS, {"metadata": {"name": "database"}}, sandbox.name)["metadata"]
    owners = [{"apiVersion": "v1", "kind": "ConfigMap", "name": "database", "uid": parent["uid"], "controller": True}]
    web = Web(sandbox, 1, metadata={"ownerReferences": owners})
    assert "ConfigMap database owns it" in web.refuses(web.manifest("data", "logs"))
    assert web.apply(web.manifest("data", "logs"), "--force").ok
    assert web.live["metadata"]["ownerReferences"] == owners


def test_the_documented_permissions_suffice_and_a_missing_one_is_found_first(sandbox):
    web = Web(sandbox, 1, **DELETE_CLAIMS)
    everywhere = [rule("", "persistentvolumes nodes", "list"), rule("storage.k8s.io", "storageclasses", "list")]
    here = [
        rule("apps", "statefulsets", "get create update patch delete"),
        rule("", "configmaps", "get create update delete"),
        rule("", "persistentvolumeclaims", "get list patch"),
        rule("", "pods", "list"),
    ]
    token = sandbox.cluster.account("operator", everywhere, here)
    kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "limited", {"token": token}, sandbox.name)
    manifest = web.manifest("data", "logs")
    until(lambda: '"create" on "pods/eviction"' in web.refuses(manifest, kubeconfig=kubeconfig))
    sandbox.cluster.grant("operator", namespace_rules=[rule("", "pods/eviction", "create")])
    until(lambda: web.apply(manifest, "--dry-run", kubeconfig=kubeconfig).status == 0)
    assert web.apply(manifest, kubeconfig=kubeconfig).ok


def test_a_disruption_budget_holds_the_change_until_it_allows_an_eviction(sandbox):
    web = Web(sandbox, 1)
    add_budget(web, minAvailable=1)
    pods, manifest = web.pod_uids, web.manifest("data", "logs")
    until(lambda: "disruption budget does not let web-0 go" in web.apply(manifest, "--timeout=1s").error)
    assert web.pod_uids == pods

    sandbox.api.patch(BUDGETS, "web", {"spec": {"minAvailable": None, "maxUnavailable": 1}}, sandbox.name)
    assert "Resuming" in web.apply(manifest).ok
    assert all(len(pod.claims) == 2 for pod in web.pods.values())


def test_a_pod_that_never_gets_ready_stops_it_and_a_corrected_manifest_finishes(sandbox):
    web = Web(sandbox)
    sandbox.never_ready.add("broken")
    second = web.pod_uids["web-1"]
    broken = web.manifest("data", "logs", image="broken")
    until(lambda: "web-0 is not Ready" in web.apply(broken, "--timeout=1s").error)
    assert web.pod_uids["web-1"] == second

    assert web.apply(web.manifest("data", "logs", image="mended")).ok
    assert [(pod.ready, pod.spec["containers"][0]["image"]) for pod in web.pods.values()] == [(True, "mended")] * 2


def test_the_old_manifest_undoes_a_change_that_is_under_way(sandbox):
    web = Web(sandbox, **DELETE_CLAIMS)
    sandbox.never_ready.add("broken")
    second, spec = web.pod_uids["web-1"], web.live["spec"]
    until(lambda: "web-0 is not Ready" in web.apply(web.manifest("data", "logs", image="broken"), "--timeout=1s").error)

    assert web.apply(json.loads(web.saved["data"]["old.json"])).ok
    assert (web.live["spec"], web.pod_uids["web-1"], web.pods["web-0"].claims) == (spec, second, ["data-web-0"])
    assert {"data-web-0", "data-web-1", "logs-web-0"} <= web.claims.keys()


def test_a_volume_that_is_taken_meanwhile_stops_it_before_that_eviction(sandbox):
    web = Web(sandbox)
    second = web.pod_uids["web-1"]

    def take():
        rows = json.loads(sandbox.run("list", "--node", web.nodes[1], "--state=available", "-ojson").ok)["items"]
        sandbox.cluster.bind("thief", sandbox.cluster.volume(rows[0]["name"]))

    result = web.apply(web.manifest("data", "logs"), keyboard=Keyboard("y\n", take))
    assert f"web-1 was not evicted: {web.nodes[1]} lacks" in result.err
    assert (result.status, web.pod_uids["web-1"]) == (1, second)
    sandbox.volume(web.nodes[1])
    assert web.apply(web.manifest("data", "logs")).ok


def test_a_set_that_changes_while_the_question_is_open_is_not_deleted(sandbox):
    web = Web(sandbox, 1)
    keyboard = Keyboard("y\n", lambda: sandbox.api.patch(STATEFUL_SETS, "web", {"spec": {"replicas": 2}}, sandbox.name))
    result = web.apply(web.manifest("data", "logs"), keyboard=keyboard)
    assert "something else changed web" in result.err
    assert (result.status, web.live["metadata"]["uid"]) == (1, web.uid)


def test_a_higher_replica_that_goes_down_holds_up_the_next_eviction(sandbox, proxy):
    web = Web(sandbox, 3, podManagementPolicy="Parallel")
    kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "proxied", namespace=sandbox.name, server=proxy.url)
    second = web.pod_uids["web-1"]
    proxy.stall("web-0/eviction")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(web.apply, web.manifest("data", "logs"), kubeconfig=kubeconfig)
        until(lambda: proxy.seen("web-0/eviction") or running.done())
        sandbox.set_ready("web-2", False)
        proxy.heal()
        until(lambda: (pod := web.pods.get("web-0")) and pod.ready and len(pod.claims) == 2)
        looks = len(proxy.seen("GET .*/pods"))
        until(lambda: len(proxy.seen("GET .*/pods")) >= looks + 3)
        assert web.pod_uids["web-1"] == second
        proxy.fail("web-1/eviction", 503, times=1, after_sending=True)
        sandbox.set_ready("web-2", True)
        assert running.result().ok
    assert len(proxy.seen("web-1/eviction")) == 1
    assert all(len(pod.claims) == 2 for pod in web.pods.values())


def test_a_change_saved_in_version_1_is_finished_from_its_own_manifest(sandbox):
    text = (Path(__file__).parent / "saved-change-v1.yaml").read_text().replace("shop", sandbox.name)
    saved = yaml.safe_load(text)
    web = Web(sandbox)
    sandbox.api.delete(STATEFUL_SETS, "web", sandbox.name, uid=web.uid, propagation="Orphan")
    until(lambda: web.live is None)
    sandbox.api.create(CONFIG_MAPS, saved | {"data": saved["data"] | {"version": "2"}}, sandbox.name)
    assert "version 2" in web.apply(web.manifest("data", "logs")).error
    sandbox.api.patch(CONFIG_MAPS, "localpv-change-web", {"data": {"version": "1", "old.json": "{"}}, sandbox.name)
    assert "damaged" in web.apply(web.manifest("data", "logs")).error
    sandbox.api.patch(CONFIG_MAPS, "localpv-change-web", {"data": saved["data"]}, sandbox.name)

    fetch = r"kubectl get configmap localpv-change-web -o 'jsonpath={.data.new\.json}'"
    assert "Resuming" in sandbox.shell(f"{fetch} | kubectl localpv statefulset apply -f - --yes").ok
    assert (web.saved, web.live["metadata"]["labels"]) == (None, {"team": "a"})
    assert [len(pod.claims) for pod in web.pods.values()] == [2, 2]
    assert sandbox.api.get(PODS, "web-0", sandbox.name)["metadata"]["ownerReferences"][0]["uid"] != web.uid
