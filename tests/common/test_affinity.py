import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.contract.affinity import NODE_NAME, Host, matches, named_hosts, pinned_hosts
from common.contract.names import HOSTNAME

LABELS = {HOSTNAME: "host-a", "rack": "r1", "cores": "16", "blank": "", "odd": "1_6"}


def rule(key, operator, *values):
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})


def term(*rules):
    return {"matchExpressions": list(rules)}


def by_name(operator, name):
    return {"matchFields": [rule("metadata.name", operator, name)]}


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        (rule("rack", "In", "r0", "r1"), True),
        (rule("rack", "In", "r0"), False),
        (rule("absent", "In", ""), False),
        (rule("blank", "In", ""), True),
        (rule("rack", "NotIn", "r1"), False),
        (rule("rack", "NotIn", "r0"), True),
        (rule("absent", "NotIn", "r1"), True),
        (rule("blank", "Exists"), True),
        (rule("absent", "Exists"), False),
        (rule("blank", "DoesNotExist"), False),
        (rule("absent", "DoesNotExist"), True),
        (rule("cores", "Gt", "9"), True),
        (rule("cores", "Gt", "16"), False),
        (rule("cores", "Lt", "100"), True),
        (rule("cores", "Lt", "16"), False),
        (rule("cores", "Lt", str(2**63)), False),
        (rule("cores", "Gt", "1", "2"), False),
        (rule("odd", "Gt", "9"), False),
        (rule("rack", "Lt", "9"), False),
        (rule("absent", "Lt", "9"), False),
        (rule("rack", "Resembles", "r1"), False),
        (rule("metadata.name", "In", "node-a"), False),
    ],
)
def test_operators(requirement, expected):
    assert matches([term(requirement)], "node-a", LABELS) is expected


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([], True),
        ([{}], False),
        ([by_name("In", "node-a")], True),
        ([by_name("In", "host-a")], False),
        ([by_name("NotIn", "node-a")], False),
        ([by_name("NotIn", "node-b")], True),
        ([term(rule("rack", "Exists"), rule("absent", "Exists"))], False),
        ([term(rule("absent", "Exists")), term(rule("rack", "Exists"))], True),
        ([term(rule("rack", "Exists")) | by_name("In", "node-b")], False),
        ([term(rule("absent", "Exists")) | by_name("In", "node-a")], False),
    ],
)
def test_any_term_with_all_its_requirements(terms, expected):
    assert matches(terms, "node-a", LABELS) is expected


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([], []),
        ([{}], []),
        ([term(rule(HOSTNAME, "In", "a", "b"))], [(HOSTNAME, "a"), (HOSTNAME, "b")]),
        ([term(rule(HOSTNAME, "In", "a"), rule("rack", "In", "r1"))], [(HOSTNAME, "a")]),
        ([term(rule(HOSTNAME, "In", "a")), by_name("In", "b")], [(HOSTNAME, "a"), (NODE_NAME, "b")]),
        ([term(rule("machine", "In", "m"))], [("machine", "m")]),
        ([term(rule(HOSTNAME, "In", "a")), term(rule("rack", "In", "r1"))], []),
        ([term(rule(HOSTNAME, "NotIn", "a"))], []),
        ([term(rule(HOSTNAME, "Exists"))], []),
        ([by_name("NotIn", "a")], []),
        ([term(rule("metadata.name", "In", "a"))], []),
    ],
)
def test_pinned_hosts(terms, expected):
    assert list(pinned_hosts(terms, ["machine"])) == expected


def test_a_shared_disk_names_its_agents_host_without_being_pinned_to_it():
    terms = [term(rule(HOSTNAME, "In", "a")), term(rule("rack", "In", "r1"))]
    assert named_hosts(terms) == (Host(HOSTNAME, "a"),)


words = st.sampled_from(["a", "b", "1", "2"])
keys = st.sampled_from([HOSTNAME, "machine", "rack"])
operators = st.sampled_from(["In", "In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
rules = st.builds(lambda k, o, v: rule(k, o, *v), keys, operators, st.lists(words, min_size=1, max_size=2))
fields = st.builds(rule, st.just("metadata.name"), st.sampled_from(["In", "NotIn"]), words)
any_term = st.fixed_dictionaries(
    {"matchExpressions": st.lists(rules, max_size=2), "matchFields": st.lists(fields, max_size=1)}
)
node_labels = st.dictionaries(keys, words)


@given(st.lists(any_term, min_size=1, max_size=3), words, node_labels)
def test_a_pinned_volume_admits_only_hosts_that_it_names(terms, name, labels):
    hosts = pinned_hosts(terms, ["machine"])
    if hosts and matches(terms, name, labels):
        assert set(hosts) & {(NODE_NAME, name), *labels.items()}


@given(any_term, any_term, rules, words, node_labels)
def test_a_term_widens_and_a_requirement_narrows(first, second, extra, name, labels):
    assert matches([first, second], name, labels) == (matches([first], name, labels) or matches([second], name, labels))
    narrowed = first | {"matchExpressions": [*first["matchExpressions"], extra]}
    if matches([narrowed], name, labels):
        assert matches([term(extra)], name, labels)
