"""A PV's node affinity: which Nodes it admits, and which hosts it names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from common.contract import names
from common.kube.documents import Json

NODE_NAME = ".metadata.name"  # the leading dot keeps it apart from every label's key
_INTEGER = re.compile(r"[-+]?[0-9]{1,63}")


class Host(NamedTuple):
    """One way to name a machine: a Node's name, or the value of a label that only it carries."""

    key: str  # NODE_NAME, or the label's key
    value: str


def matches(terms: Sequence[Json], name: str, labels: Mapping[str, str]) -> bool:
    """Whether the Node meets any of the node selector terms. With no terms there is no affinity, so it does."""
    return not terms or any(_meets_term(term, name, labels) for term in terms)


def pinned_hosts(terms: Sequence[Json], identity_labels: Collection[str] = ()) -> tuple[Host, ...]:
    """The hosts that the terms name, or none if any term could admit a Node that it does not name.

    A term names hosts with `In` on the hostname label, on one of `identity_labels`, or on the field `metadata.name`.
    """
    named = [_hosts_in(term, identity_labels) for term in terms]
    return tuple(dict.fromkeys(chain(*named))) if all(named) else ()


def named_hosts(terms: Iterable[Json], identity_labels: Collection[str] = ()) -> tuple[Host, ...]:
    """The hosts that any term names, even where another term admits more Nodes, as a shared disk's does."""
    return tuple(dict.fromkeys(host for term in terms for host in _hosts_in(term, identity_labels)))


def _hosts_in(term: Json, identity_labels: Collection[str]) -> list[Host]:
    hosts = []
    for rule in term.get("matchExpressions") or ():
        if rule["operator"] == "In" and (rule["key"] == names.HOSTNAME or rule["key"] in identity_labels):
            hosts += [Host(rule["key"], value) for value in rule.get("values") or ()]
    for rule in term.get("matchFields") or ():
        if rule["operator"] == "In" and rule["key"] == "metadata.name":
            hosts += [Host(NODE_NAME, value) for value in rule.get("values") or ()]
    return hosts


def _meets_term(term: Json, name: str, labels: Mapping[str, str]) -> bool:
    """As in Kubernetes, a term with no requirements admits nothing."""
    expressions, fields = term.get("matchExpressions") or (), term.get("matchFields") or ()
    return (
        bool(expressions or fields)
        and all(_meets(rule, labels) for rule in expressions)
        and all(_meets(rule, {"metadata.name": name}) for rule in fields)
    )


def _meets(rule: Json, facts: Mapping[str, str]) -> bool:
    value, values = facts.get(rule["key"]), rule.get("values") or []
    match rule["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" if value is not None and len(values) == 1:
            have, bound = _integer(value), _integer(values[0])
            if have is not None and bound is not None:
                return have > bound if rule["operator"] == "Gt" else have < bound
    return False


def _integer(text: str) -> int | None:
    """Go's ParseInt for 64 bits. Python's `int` would also take underscores, and any size."""
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None
