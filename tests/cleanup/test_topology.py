import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleanup_controller.observe.decoder import Decoder
from cleanup_controller.observe.topology import Topology
from common.contract import names
from common.contract.affinity import matches
from tests.cleanup.harness import on_host, on_name, term, volume_body

DECODER = Decoder(["fast"], ["machine"])
UID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def node(name, **labels):
    labels[names.HOSTNAME] = labels.pop("hostname", name)
    return DECODER.node({"metadata": {"name": name, "labels": labels}})


def volume(name, *terms, bound=True, **metadata):
    body = volume_body(name, "fast", list(terms), **({"claimRef": {"name": name, "uid": "u"}} if bound else {}))
    body["metadata"] |= {"uid": name, **metadata}
    return DECODER.volume(body | {"status": {"phase": "Bound" if bound else "Available"}})


def topology_of(nodes, volumes, limit=0.5):
    topology = Topology(limit)
    for item in nodes:
        topology.change_node(None, item)
    for item in volumes:
        topology.change_volume(None, item)
    return topology


@pytest.mark.parametrize(
    "metadata",
    [
        {"annotations": {names.NODE_NAME: "n"}},
        {"labels": {names.NODE: "n"}},
        {"annotations": {names.PROVISIONED_BY: "local-volume-provisioner-n"}},
        {"annotations": {names.PROVISIONED_BY: f"local-volume-provisioner-n-{UID}"}},
        {"annotations": {names.PROVISIONED_BY: f"local-volume-provisioner-vm-{UID}"}},
        {"ownerReferences": [{"kind": "Node", "name": "n"}]},
    ],
)
def test_any_recorded_name_keeps_a_volume(metadata):
    pv = volume("pv", on_host("old-label"), **metadata)
    assert topology_of([], [pv]).group_of(pv).gone
    assert not topology_of([node("n"), node(f"vm-{UID}")], [pv]).group_of(pv).gone


@pytest.mark.parametrize(
    ("missing", "present", "limit", "braked"),
    [(2, 0, 0.5, False), (3, 0, 0.5, True), (3, 2, 0.5, True), (3, 3, 0.5, False), (9, 0, 1, False), (3, 99, 0, True)],
)
def test_the_brake(missing, present, limit, braked):
    volumes = [volume(f"pv{n}-{disk}", on_host(f"lost{n}")) for n in range(missing) for disk in range(3)]
    volumes += [volume(f"free{n}", on_host(f"idle{n}"), bound=False) for n in range(5)]
    topology = topology_of([node(f"n{n}") for n in range(present)], volumes, limit)
    assert len(topology.apply_brake()) == (3 * missing if braked else 0)
    assert (topology.missing_nodes, topology.stale_volumes) == (missing, 3 * missing + 5)


def test_new_nodes_and_other_nodes_returns_do_not_lift_the_brake():
    a, b, c = (volume(name, on_host(name)) for name in "abc")
    topology = topology_of([], [a, b, c])
    topology.apply_brake()
    for name in "awxyz":
        topology.change_node(None, node(name))
    topology.apply_brake()
    assert [topology.group_of(pv).braked for pv in (a, b, c)] == [False, True, True]


def test_one_machine_counts_once_however_its_volumes_name_it():
    volumes = [
        volume("agents", on_host("h"), annotations={names.NODE_NAME: "n"}),
        volume("hand-made", on_host("h")),
        volume("twice", on_host("h") | on_name("n")),
    ]
    assert topology_of([], volumes).missing_nodes == 1


def test_a_change_to_a_node_concerns_only_its_own_volumes():
    nodes = [node(f"n{n}") for n in range(100)]
    topology = topology_of(nodes, [volume(f"pv{n}", on_host(f"n{n}")) for n in range(100)])
    assert topology.change_node(nodes[7], node("n7")) == set()
    assert topology.change_node(nodes[7], None) == {"pv7"}


def test_the_volumes_of_one_node_share_one_location():
    assert volume("a", on_host("n")).location is volume("b", on_host("n")).location


words = st.sampled_from("abcd")
terms = (
    st.builds(on_host, words) | st.builds(on_name, words) | st.builds(term, st.sampled_from(["machine", "rack"]), words)
)
node_labels = st.fixed_dictionaries({names.HOSTNAME: words, "machine": words, "rack": words})
changes = st.tuples(st.just("node"), words, st.none() | node_labels) | st.tuples(
    st.just("volume"), words, st.none() | st.tuples(st.lists(terms, min_size=1, max_size=2), st.booleans())
)


@given(st.lists(changes, max_size=25))
def test_no_history_makes_a_reachable_volume_stale_or_leaves_anything_behind(history):
    topology, nodes, volumes = Topology(0.5), {}, {}
    for kind, name, value in history + [(kind, name, None) for kind in ("node", "volume") for name in "abcd"]:
        if kind == "node":
            new = value and DECODER.node({"metadata": {"name": name, "labels": value}})
            topology.change_node(nodes.pop(name, [None])[0], new)
            nodes |= {name: (new, value)} if new else {}
        else:
            new = value and volume(name, *value[0], bound=value[1])
            topology.change_volume(volumes.pop(name, [None])[0], new)
            volumes |= {name: (new, value[0])} if new else {}
        topology.apply_brake()
        for pv, affinity in volumes.values():
            if any(matches(affinity, name, labels) for name, (_, labels) in nodes.items()):
                assert not topology.group_of(pv).gone
            if not nodes:
                assert topology.group_of(pv).gone == bool(pv.location.hosts)
        assert topology.stale_volumes == sum(topology.group_of(pv).gone for pv, _ in volumes.values())
    assert vars(topology) == vars(Topology(0.5))
