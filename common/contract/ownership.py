"""Which Node a PV belongs to. `provisioned-by` names the one whose agent published it, as upstream writes it too."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from common.contract import names
from common.kube.documents import Json

PROVISIONER = "local-volume-provisioner"
_PROVISIONED_BY = re.compile(rf"{PROVISIONER}-(.+?)(-[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}})?")


def provisioned_by(node_name: str, node_uid: str = "") -> str:
    return "-".join(filter(None, (PROVISIONER, node_name, node_uid)))


def publishing_nodes(annotations: Mapping[str, str]) -> tuple[str, ...]:
    """The names that the publishing Node may have, the likelier first, or none if no agent published the PV.

    There are two when the annotation ends in a UID, because that could also be the end of the Node's name.
    """
    return _nodes_in(annotations.get(names.PROVISIONED_BY, ""))


@lru_cache(maxsize=8)  # an agent asks about each of its PVs in each pass, and they all say the same
def _nodes_in(annotation: str) -> tuple[str, ...]:
    if not (match := _PROVISIONED_BY.fullmatch(annotation)):
        return ()
    name, uid = match.groups()
    return (name, name + uid) if uid else (name,)


def recorded_nodes(
    annotations: Mapping[str, str], labels: Mapping[str, str], owners: Iterable[Json]
) -> tuple[str, ...]:
    """Every name that a PV's metadata gives its Node, the likeliest first."""
    stated = annotations.get(names.NODE_NAME) or labels.get(names.NODE)
    # The less likely reading of `provisioned-by` is needed only where nothing else gives the name.
    publishers = publishing_nodes(annotations)[: 1 if stated else None]
    owning = [owner["name"] for owner in owners if owner["kind"] == "Node"]
    return tuple(dict.fromkeys(filter(None, [stated, *publishers, *owning])))
