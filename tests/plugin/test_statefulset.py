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
from tests.plugin.sets import DELETE_CLAIMS, Web
from tests.plugin.site import Keyboard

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
def test_a_volume_is_added_one_replica_at_a_time_from_the_lowest(site, spec):
    helm = {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": {"meta.helm.sh/release-name": "shop"}}
    web = Web(site, metadata=helm, **spec)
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


def test_killed_after_every_write_it_resumes_and_deletes_no_claim(site):
    web = Web(site, volumes=("data", "old"), **DELETE_CLAIMS)
    until(lambda: all(web.owners(name) == [web.uid] for name in web.claims), "the set to own its claims")
    # Left by a replica that was scaled away. The controller never looks at it again.
    site.claim("data-web-7")
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": web.uid}
    site.api.patch(CLAIMS, "data-web-7", {"metadata": {"ownerReferences": [owner]}}, site.name)
    before = {name: claim["metadata"]["uid"] for name, claim in web.claims.items()}

    with closing(Guillotine(site.plane)) as guillotine, closing(web.witness()) as witness:
        kubeconfig = site.plane.write_kubeconfig(site.folder / "proxied", namespace=site.name, server=guillotine.url)
        path = web.write(web.manifest("data", "logs"))
        command = ["kubectl-localpv", "statefulset", "apply", "-yf", path, f"--kubeconfig={kubeconfig}"]
        while (outcome := guillotine.run(command))[0] == -signal.SIGKILL:
            assert len(guillotine.writes) < 40, guillotine.writes
            if not web.live or "deletionTimestamp" in web.live["metadata"]:
                assert not any(web.owners(name) for name in before)
    assert outcome[0] == 0, outcome[1]

    writes = [(line.split()[0], line.rpartition(f"/{site.name}/")[2]) for line in guillotine.writes]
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


def test_a_claim_that_its_pod_owns_survives_the_eviction(site):
    web = Web(site, 1, volumes=("data", "old"), **DELETE_CLAIMS)
    until(lambda: web.owners("old-web-0"), "the set to own its claims")
    # As a scale-down that was called off leaves it, for a template that the controller no longer looks after.
    site.claim("older-web-0")
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "web-0", "uid": web.pods["web-0"].uid}
    site.claim("web-0-scratch")
    for name in "older-web-0", "web-0-scratch":
        site.api.patch(CLAIMS, name, {"metadata": {"ownerReferences": [owner]}}, site.name)

    assert 'removed template "old" are kept' in web.apply(web.manifest("data")).ok
    until(lambda: "web-0-scratch" not in web.claims, "the garbage collector to take the pod's ephemeral claim")
    assert sorted(web.claims) == ["data-web-0", "old-web-0", "older-web-0"]
    assert web.pods["web-0"].claims == ["data-web-0"]


def test_a_new_size_is_for_future_replicas_and_restarts_nothing(site):
    web = Web(site, 1, spare=0)
    site.volume(web.nodes[0], "5Gi")
    pods = web.pod_uids
    output = web.apply(web.manifest("data", size="5Gi", replicas=2)).ok
    web.wait_ready(2)
    assert "Existing claims are not resized or moved" in output
    assert pods.items() <= web.pod_uids.items()
    sizes = {name: claim["spec"]["resources"]["requests"]["storage"] for name, claim in web.claims.items()}
    assert sizes == {"data-web-0": "1Gi", "data-web-1": "5Gi"}


def test_a_set_that_asks_for_too_much_is_mended_by_what_explain_says(site):
    web = Web(site, 0)
    site.volume(site.node("a"), "975Mi")
    site.api.patch(STATEFUL_SETS, "web", {"spec": {"replicas": 1}}, site.name)
    until(lambda: web.pods)
    correct, remake = (remedy["command"] for remedy in site.explain("pvc/data-web-0")["TooSmall"]["remedies"])
    path = web.write(web.manifest("data", size="975Mi", replicas=1))
    assert site.shell(f"{correct.replace('FILE', str(path))} --yes").ok
    assert site.shell(remake).ok
    web.wait_ready(1)


def test_a_set_without_replicas_is_replaced_and_its_managers_keep_their_fields(site):
    web = Web(site, 0)
    site.cluster.delete(STATEFUL_SETS, "web", site.name)
    apply = "kubectl apply --server-side --field-manager=deployer -f -"
    assert site.shell(apply, json.dumps(web.manifest("data"))).ok
    assert "No pod needs replacing" in web.apply(web.manifest("data", "logs")).ok
    assert len(web.live["spec"]["volumeClaimTemplates"]) == 2
    assert site.shell(apply, json.dumps(web.manifest("data", "logs", image="app:2"))).ok


def test_without_a_change_to_the_templates_it_is_an_ordinary_update(site):
    web = Web(site, metadata={"labels": {"team": "a"}}, **DELETE_CLAIMS)
    assert "configured (dry run)" in web.apply(web.manifest("data", image="app:2"), "--dry-run").ok
    assert web.live["metadata"]["generation"] == 1
    assert "could delete claims" in web.refuses(web.manifest("data", replicas=1))
    assert "HTTP 422" in web.refuses(web.manifest("data", serviceName="other"))

    output = web.apply(web.manifest("data", size="1024Mi", image="app:2"), keyboard=None).ok
    assert "+      - image: app:2" in output
    live = web.live
    assert (live["metadata"]["uid"], live["metadata"]["labels"], web.saved) == (web.uid, {"team": "a"}, None)
    assert live["spec"]["template"]["spec"]["containers"][0]["image"] == "app:2"


def test_what_is_unsafe_or_invalid_is_refused_before_anything_is_touched(site):
    web = Web(site)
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
    assert "not elsewhere" in web.refuses(good | {"metadata": {"name": "web", "namespace": site.name}}, "-nelsewhere")
    assert "no StatefulSet wbe" in web.refuses(good | {"metadata": {"name": "wbe"}})
    assert f"on {web.nodes[1]}" in web.apply(good, "--dry-run", keyboard=None).ok
    assert (web.live["metadata"]["uid"], web.saved) == (web.uid, None)
    site.set_ready("web-1", False)
    assert "web-1 is not Ready" in web.refuses(good)


def test_placement_names_each_node_and_what_it_lacks(site):
    web = Web(site, 3, spare=0)
    small, block, bare = web.nodes
    site.volume(small, "975Mi")
    site.volume(block, volumeMode="Block")
    site.volume(site.node("elsewhere"))
    good = web.manifest("data", "logs")
    first, second, third = web.refuses(good).split("; ")
    assert f"{small} lacks a free Filesystem volume of 1Gi" in first
    assert "holds 975Mi, 49Mi less" in first
    assert (f"{block} lacks" in second) and ("volumeMode Block" in second)
    assert third == f'{bare} lacks a free Filesystem volume of 1Gi in the class "{site.name}" for logs-web-2'

    for node in web.nodes:
        site.volume(node)
    site.api.patch(NODES, bare, {"spec": {"unschedulable": True}})
    assert web.refuses(good).endswith(f"web-2 could not start again: {bare} is cordoned")

    site.cluster.add_class(eager := f"{site.name}-eager")
    site.volume(small, storageClassName=eager)
    good["spec"]["volumeClaimTemplates"][1]["spec"]["storageClassName"] = eager
    assert "WaitForFirstConsumer" in web.refuses(good)


def test_an_operators_set_needs_force_and_keeps_its_owner(site):
    parent = site.api.create(CONFIG_MAPS, {"metadata": {"name": "database"}}, site.name)["metadata"]
    owners = [{"apiVersion": "v1", "kind": "ConfigMap", "name": "database", "uid": parent["uid"], "controller": True}]
    web = Web(site, 1, metadata={"ownerReferences": owners})
    assert "ConfigMap database owns it" in web.refuses(web.manifest("data", "logs"))
    assert web.apply(web.manifest("data", "logs"), "--force").ok
    assert web.live["metadata"]["ownerReferences"] == owners


def test_the_documented_permissions_suffice_and_a_missing_one_is_found_first(site):
    web = Web(site, 1, **DELETE_CLAIMS)
    everywhere = [rule("", "persistentvolumes nodes", "list"), rule("storage.k8s.io", "storageclasses", "list")]
    here = [
        rule("apps", "statefulsets", "get create update patch delete"),
        rule("", "configmaps", "get create update delete"),
        rule("", "persistentvolumeclaims", "get list patch"),
        rule("", "pods", "list"),
    ]
    token = site.cluster.account("operator", everywhere, here)
    kubeconfig = site.plane.write_kubeconfig(site.folder / "limited", {"token": token}, site.name)
    manifest = web.manifest("data", "logs")
    until(lambda: '"create" on "pods/eviction"' in web.refuses(manifest, kubeconfig=kubeconfig))
    site.cluster.grant("operator", namespace_rules=[rule("", "pods/eviction", "create")])
    until(lambda: web.apply(manifest, "--dry-run", kubeconfig=kubeconfig).status == 0)
    assert web.apply(manifest, kubeconfig=kubeconfig).ok


def test_a_disruption_budget_holds_the_change_until_it_allows_an_eviction(site):
    web = Web(site, 1)
    add_budget(web, minAvailable=1)
    pods, manifest = web.pod_uids, web.manifest("data", "logs")
    until(lambda: "disruption budget does not let web-0 go" in web.apply(manifest, "--timeout=1s").error)
    assert web.pod_uids == pods

    site.api.patch(BUDGETS, "web", {"spec": {"minAvailable": None, "maxUnavailable": 1}}, site.name)
    assert "Resuming" in web.apply(manifest).ok
    assert all(len(pod.claims) == 2 for pod in web.pods.values())


def test_a_pod_that_never_gets_ready_stops_it_and_a_corrected_manifest_finishes(site):
    web = Web(site)
    site.never_ready.add("broken")
    second = web.pod_uids["web-1"]
    broken = web.manifest("data", "logs", image="broken")
    until(lambda: "web-0 is not Ready" in web.apply(broken, "--timeout=1s").error)
    assert web.pod_uids["web-1"] == second

    assert web.apply(web.manifest("data", "logs", image="mended")).ok
    assert [(pod.ready, pod.spec["containers"][0]["image"]) for pod in web.pods.values()] == [(True, "mended")] * 2


def test_the_old_manifest_undoes_a_change_that_is_under_way(site):
    web = Web(site, **DELETE_CLAIMS)
    site.never_ready.add("broken")
    second, spec = web.pod_uids["web-1"], web.live["spec"]
    until(lambda: "web-0 is not Ready" in web.apply(web.manifest("data", "logs", image="broken"), "--timeout=1s").error)

    assert web.apply(json.loads(web.saved["data"]["old.json"])).ok
    assert (web.live["spec"], web.pod_uids["web-1"], web.pods["web-0"].claims) == (spec, second, ["data-web-0"])
    assert {"data-web-0", "data-web-1", "logs-web-0"} <= web.claims.keys()


def test_a_volume_that_is_taken_meanwhile_stops_it_before_that_eviction(site):
    web = Web(site)
    second = web.pod_uids["web-1"]

    def take():
        rows = json.loads(site.run("list", "--node", web.nodes[1], "--state=available", "-ojson").ok)["items"]
        site.cluster.bind("thief", site.cluster.volume(rows[0]["name"]))

    result = web.apply(web.manifest("data", "logs"), keyboard=Keyboard("y\n", take))
    assert f"web-1 was not evicted: {web.nodes[1]} lacks" in result.err
    assert (result.status, web.pod_uids["web-1"]) == (1, second)
    site.volume(web.nodes[1])
    assert web.apply(web.manifest("data", "logs")).ok


def test_a_set_that_changes_while_the_question_is_open_is_not_deleted(site):
    web = Web(site, 1)
    keyboard = Keyboard("y\n", lambda: site.api.patch(STATEFUL_SETS, "web", {"spec": {"replicas": 2}}, site.name))
    result = web.apply(web.manifest("data", "logs"), keyboard=keyboard)
    assert "something else changed web" in result.err
    assert (result.status, web.live["metadata"]["uid"]) == (1, web.uid)


def test_a_higher_replica_that_goes_down_holds_up_the_next_eviction(site, proxy):
    web = Web(site, 3, podManagementPolicy="Parallel")
    kubeconfig = site.plane.write_kubeconfig(site.folder / "proxied", namespace=site.name, server=proxy.url)
    second = web.pod_uids["web-1"]
    proxy.stall("web-0/eviction")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(web.apply, web.manifest("data", "logs"), kubeconfig=kubeconfig)
        until(lambda: proxy.seen("web-0/eviction") or running.done())
        site.set_ready("web-2", False)
        proxy.heal()
        until(lambda: (pod := web.pods.get("web-0")) and pod.ready and len(pod.claims) == 2)
        looks = len(proxy.seen("GET .*/pods"))
        until(lambda: len(proxy.seen("GET .*/pods")) >= looks + 3)
        assert web.pod_uids["web-1"] == second
        proxy.fail("web-1/eviction", 503, times=1, after_sending=True)
        site.set_ready("web-2", True)
        assert running.result().ok
    assert len(proxy.seen("web-1/eviction")) == 1
    assert all(len(pod.claims) == 2 for pod in web.pods.values())


def test_a_change_saved_in_version_1_is_finished_from_its_own_manifest(site):
    text = (Path(__file__).parent / "saved-change-v1.yaml").read_text().replace("shop", site.name)
    saved = yaml.safe_load(text)
    web = Web(site)
    site.api.delete(STATEFUL_SETS, "web", site.name, uid=web.uid, propagation="Orphan")
    until(lambda: web.live is None)
    site.api.create(CONFIG_MAPS, saved | {"data": saved["data"] | {"version": "2"}}, site.name)
    assert "version 2" in web.apply(web.manifest("data", "logs")).error
    site.api.patch(CONFIG_MAPS, "localpv-change-web", {"data": {"version": "1", "old.json": "{"}}, site.name)
    assert "damaged" in web.apply(web.manifest("data", "logs")).error
    site.api.patch(CONFIG_MAPS, "localpv-change-web", {"data": saved["data"]}, site.name)

    fetch = r"kubectl get configmap localpv-change-web -o 'jsonpath={.data.new\.json}'"
    assert "Resuming" in site.shell(f"{fetch} | kubectl localpv statefulset apply -f - --yes").ok
    assert (web.saved, web.live["metadata"]["labels"]) == (None, {"team": "a"})
    assert [len(pod.claims) for pod in web.pods.values()] == [2, 2]
    assert site.api.get(PODS, "web-0", site.name)["metadata"]["ownerReferences"][0]["uid"] != web.uid
