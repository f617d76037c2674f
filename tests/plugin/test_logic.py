"""The plugin's pure parts."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.contract import names
from common.contract.objects import Claim, Node, StorageClass
from common.contract.pod import Pod
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.units import parse_bytes
from kubectl_localpv.classify import fit
from kubectl_localpv.model.storage import NodeIndex, Storage
from kubectl_localpv.statefulset import manifest, replicas, review
from kubectl_localpv.statefulset.placement import place
from kubectl_localpv.text import size
from tests.plugin.sandbox import claim_spec

SET = "apiVersion: apps/v1\nkind: StatefulSet\nmetadata: {name: web}\nspec: {template: {metadata: {}}}\n"


def alias_bomb(level):
    lines = [f"k{n}: &k{n} {level.format(f'*k{n - 1}')}" for n in range(1, 40)]
    return "\n".join([SET, "k0: &k0 {a: b}", *lines]).encode()


def volume(name, node="a", capacity=10, **fields):
    terms = ({"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [node]}]},)
    return PersistentVolume(
        name=name, uid=name, version=1, storage_class="fast", path=f"/{name}", capacity=capacity, terms=terms, **fields
    )


@given(st.integers(0, 2**63))
def test_a_size_that_is_shown_can_be_claimed(count):
    assert count * 0.9 <= parse_bytes(size(count)) <= count


@given(st.lists(st.integers(1, 6), max_size=4), st.lists(st.integers(1, 6), max_size=5))
def test_claims_get_distinct_volumes_whenever_that_is_possible(requests, capacities):
    claims = [
        Claim(namespace="ns", name=f"c{index}", storage_class="fast", size=request)
        for index, request in enumerate(requests)
    ]
    chosen = fit.assign(claims, [volume(f"v{index}", capacity=room) for index, room in enumerate(capacities)])
    orders = itertools.permutations(capacities, len(requests))
    assert (len(chosen) == len(claims)) == any(all(map(int.__le__, requests, order)) for order in orders)
    assert len({entry.name for entry in chosen.values()}) == len(chosen)


@pytest.mark.parametrize(
    ("node", "spec", "words"),
    [
        (Node(name="a", labels={}, cordoned=True), {}, "is cordoned"),
        (Node(name="a", labels={}, cordoned=True), {"tolerations": [{"operator": "Exists"}]}, ""),
        (
            Node(name="a", labels={}, taints=({"key": "k", "value": "v", "effect": "NoSchedule"},)),
            {"tolerations": [{"key": "k"}]},
            "taint",
        ),
        (Node(name="a", labels={}, taints=({"key": "k", "effect": "NoExecute"},)), {"tolerations": [{"key": "k"}]}, ""),
        (Node(name="a", labels={}, taints=({"key": "k", "effect": "PreferNoSchedule"},)), {}, ""),
        (Node(name="a", labels={"zone": "1"}), {"nodeSelector": {"zone": "2"}}, "selector"),
    ],
)
def test_objections_to_a_node(node, spec, words):
    objection = fit.objection(node, spec)
    assert words in objection
    assert bool(objection) == bool(words)


def problems(spare, storage_class="fast", homes="aa", **claim_fields):
    """Of adding `logs` to two replicas."""
    claims, volumes = {}, list(spare)
    for ordinal, node in enumerate(homes):
        name = f"data-web-{ordinal}"
        claims[name] = Claim(
            namespace="ns",
            name=name,
            storage_class="fast",
            size=10,
            uid=name,
            volume=name,
            **{"phase": "Bound"} | claim_fields,
        )
        volumes.append(volume(name, node, claim=ClaimRef("ns", name, name), phase="Bound"))
    classes = [
        StorageClass(name="fast", default_since="2020"),
        StorageClass(name="cloud", provisioner="disks.example.com"),
    ]
    nodes = NodeIndex(Node(name=name, labels={names.HOSTNAME: name}) for name in "ab")
    storage = Storage(
        volumes={v.name: v for v in volumes}, nodes=nodes, classes={c.name: c for c in classes}, claims=claims
    )
    logs = {key: value for key, value in claim_spec(storage_class, "10").items() if value is not None}
    templates = [{"metadata": {"name": name}, "spec": logs} for name in ("data", "logs")]
    wanted = {"metadata": {"namespace": "ns"}, "spec": {"volumeClaimTemplates": templates, "template": {"spec": {}}}}
    return "; ".join(place(wanted, ["web-0", "web-1"], {}, storage).problems)


def test_each_new_claim_needs_a_volume_of_its_own_on_its_replicas_node():
    assert problems([volume("x"), volume("y")]) == ""
    assert problems([volume("x"), volume("y")], storage_class=None) == ""
    assert problems([], storage_class="cloud") == ""
    assert problems([volume("x"), volume("y", "b")], homes="ab") == ""
    assert problems([volume("x"), volume("y", claim=ClaimRef("ns", "logs-web-1"))]) == ""
    lack = 'a lacks a free Filesystem volume of 10 in the class "fast" for logs-web-1'
    assert problems([volume("x"), volume("y", "b")]) == lack
    assert problems([volume("x"), volume("y", deleting=True)]) == lack
    assert problems([volume("x"), volume("y", claim=ClaimRef("ns", "logs-web-1", "an earlier claim"))]) == lack
    assert "no Node reaches" in problems([volume("x"), volume("y")], homes="az")
    assert "data-web-0 is being deleted" in problems([volume("x"), volume("y")], deleting=True)


def test_a_set_whose_claims_or_pods_could_not_be_made_is_refused_whatever_the_server_checks():
    container = {"name": "c", "volumeMounts": [{"name": "data"}, {"name": "tmp"}], "volumeDevices": [{"name": "raw"}]}
    claims = [{"metadata": {"name": "data"}, "spec": claim_spec("fast")}, {"metadata": {"name": "logs"}, "spec": {}}]
    pod = {"containers": [container], "volumes": [{"name": "tmp"}]}
    claim, mount = review.template_refusals({"spec": {"volumeClaimTemplates": claims, "template": {"spec": pod}}})
    assert '"logs" needs' in claim
    assert 'uses "raw"' in mount


@given(st.lists(st.sampled_from(["ready", "unready", "absent"]), min_size=1, max_size=5), st.data())
def test_an_eviction_never_takes_a_second_replica_down(states, data):
    line = {
        str(i): None if s == "absent" else Pod(name=str(i), spec={}, ready=s == "ready") for i, s in enumerate(states)
    }
    target = data.draw(st.integers(0, len(states) - 1))
    down = {index for index, state in enumerate(states) if state != "ready"}
    if replicas.blockers(str(target), line):
        assert down - {target}
    else:
        assert not down or target == min(down)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "0 StatefulSets"),
        (b"- 1\n- 2", "0 StatefulSets"),
        (f"{SET}---\n{SET}".encode(), "2 StatefulSets"),
        (b"a: b\n  c: d", "line 2"),
        (b"\xff\x00\x01", "not YAML or JSON"),
        pytest.param(alias_bomb("[{0}, {0}, {0}]"), "aliases expand", id="alias bomb"),
        pytest.param(alias_bomb("{{<<: [{0}, {0}, {0}]}}"), "aliases expand", id="merge bomb"),
        (b"a: &a [*a]", "not YAML or JSON"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        (SET.replace("{name: web}", "{name: ../x}").encode(), "is not a name"),
        (SET.replace("{name: web}", "{name: web, labels: [a]}").encode(), "metadata.labels is not a mapping"),
        (SET.replace("{metadata: {}}", "3").encode(), "spec.template is missing"),
    ],
)
def test_a_bad_manifest(content, words):
    with pytest.raises(ValueError, match=words):
        manifest.parse(content)


def test_a_manifest_is_read_as_kubectl_reads_it():
    text = "kind: Service\n---\n---\n" + SET + "y: &y yes\nx: [2024-01-02, 1:30, =, 0644, *y]"
    found, others = manifest.parse(text.encode())
    assert (found["x"], others) == (["2024-01-02", "1:30", "=", 0o644, True], 1)
    assert manifest.parse(json.dumps({"kind": "List", "items": [found]}, indent="\t").encode()) == (found, 0)


def test_merging_keeps_what_others_added_and_records_what_was_applied():
    restarted = {"kubectl.kubernetes.io/restartedAt": "then"}
    live = {
        "metadata": {"labels": {"a": "old", "b": "kept"}, "annotations": {manifest.LAST_APPLIED: "{}"}},
        "spec": {"replicas": 7, "minReadySeconds": 5, "template": {"metadata": {"annotations": restarted}}},
    }
    live["metadata"]["finalizers"] = ["orphan"]
    file = manifest.parse(SET.replace("name: web", "name: web, uid: stale, labels: {a: new}").encode())[0]
    merged = manifest.merge(live, file | {"status": {}}, "ns")
    applied = json.loads(merged["metadata"].pop("annotations")[manifest.LAST_APPLIED])
    assert merged["metadata"] == {"name": "web", "namespace": "ns", "labels": {"a": "new", "b": "kept"}}
    assert merged["spec"] == {"replicas": 7, "template": {"metadata": {"annotations": restarted}}}
    assert (applied["spec"], applied["metadata"]["labels"]) == ({"template": {"metadata": {}}}, {"a": "new"})
