"""What the controller keeps of each Node, PV and claim. It caches a whole cluster's, so every field counts."""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

from common.contract import names
from common.contract.affinity import NODE_NAME, Host, pinned_hosts
from common.kube.documents import Json, version_of
from common.kube.events import Subject
from common.kube.resources import CLAIMS, VOLUMES

_AGENT = re.compile(r"local-volume-provisioner-(.+?)(-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    version: int
    aliases: tuple[Host, ...]  # its name, and the labels that name one machine


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Place:
    """Where a PV's disk is. The PVs of one node share one record."""

    hosts: tuple[Host, ...]  # what the affinity pins it to; empty if it admits Nodes that it does not name
    agents: tuple[str, ...]  # the Node's name as the PV's publisher recorded it

    @property
    def aliases(self) -> set[Host]:
        """A Node with any of these keeps the PV. Each Node that its affinity admits has one."""
        return {*self.hosts, *(Host(NODE_NAME, name) for name in (*self.agents, *(h.value for h in self.hosts)))}

    @property
    def machines(self) -> list[str]:
        """A word for each machine. An affinity that names one machine by two keys gives one word."""
        keys = sorted({host.key for host in self.hosts}, key=lambda key: (key != names.HOSTNAME, key))
        return max(([host.value for host in self.hosts if host.key == key] for key in keys), key=len, default=[])


@dataclass(frozen=True, slots=True)
class Volume:
    """A local PV of an opted-in class."""

    name: str
    uid: str
    version: int
    place: Place
    phase: str = "Available"
    policy: str = "Delete"
    claim: str = ""  # namespace/name
    claim_uid: str = ""  # empty while the PV is only set aside for that name
    deleting: bool = False
    cleanup: str = ""  # the operator's annotation
    status: str = ""  # ours

    @property
    def bound(self) -> bool:
        return bool(self.claim_uid) and self.phase == "Bound"

    @property
    def released(self) -> bool:
        return bool(self.claim_uid) and self.phase in ("Released", "Failed")

    @property
    def subject(self) -> Subject:
        return Subject(VOLUMES, self.name, self.uid)

    @property
    def claim_subject(self) -> Subject:
        namespace, _, name = self.claim.partition("/")
        return Subject(CLAIMS, name, self.claim_uid, namespace)


@dataclass(frozen=True, slots=True)
class Claim:
    uid: str
    version: int
    volume: str
    deleting: bool = False
    cleanup: str = ""

    @classmethod
    def decode(cls, document: Json) -> Self | None:
        """Only a claim that names a PV matters. Its class does not: a pre-bound claim's may differ from its PV's."""
        meta = document["metadata"]
        if not (volume := document["spec"].get("volumeName")):
            return None
        cleanup = meta.get("annotations", {}).get(names.CLEANUP, "")
        return cls(meta["uid"], version_of(document), volume, "deletionTimestamp" in meta, cleanup)


class Decoder:
    """Reads Nodes and PVs as the flags say."""

    def __init__(self, classes: Collection[str], identity_labels: Collection[str]) -> None:
        self._classes = frozenset(classes)
        self._keys = tuple(dict.fromkeys([names.HOSTNAME, *identity_labels]))
        self._places: WeakValueDictionary[object, Place] = WeakValueDictionary()

    def node(self, document: Json) -> Node:
        name, labels = document["metadata"]["name"], document["metadata"].get("labels", {})
        aliases = [Host(NODE_NAME, name), *(Host(key, labels[key]) for key in self._keys if key in labels)]
        return Node(name, version_of(document), tuple(aliases))

    def volume(self, document: Json) -> Volume | None:
        meta, spec = document["metadata"], document["spec"]
        if "local" not in spec or spec.get("storageClassName") not in self._classes:
            return None
        terms = spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ())
        where = pinned_hosts(terms, self._keys), _recorded_nodes(meta)
        annotations, claim = meta.get("annotations", {}), spec.get("claimRef")
        return Volume(
            name=meta["name"],
            uid=meta["uid"],
            version=version_of(document),
            place=self._places.setdefault(where, Place(*where)),
            phase=sys.intern(document.get("status", {}).get("phase", "Pending")),
            policy=sys.intern(spec["persistentVolumeReclaimPolicy"]),
            claim=f"{claim.get('namespace', '')}/{claim.get('name', '')}" if claim else "",
            claim_uid=claim.get("uid", "") if claim else "",
            deleting="deletionTimestamp" in meta,
            cleanup=annotations.get(names.CLEANUP, ""),
            status=annotations.get(names.CLEANUP_STATUS, ""),
        )


def _recorded_nodes(meta: Json) -> tuple[str, ...]:
    annotations = meta.get("annotations", {})
    recorded = [annotations.get(names.NODE_NAME) or meta.get("labels", {}).get(names.NODE)]
    if agent := _AGENT.fullmatch(annotations.get(names.PROVISIONED_BY, "")):
        # What looks like the Node's UID may be the end of its name.
        recorded += [agent[1], agent[1] + agent[2] if agent[2] and not recorded[0] else None]
    recorded += [owner["name"] for owner in meta.get("ownerReferences", ()) if owner["kind"] == "Node"]
    return tuple(dict.fromkeys(filter(None, recorded)))
