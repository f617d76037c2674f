"""Everything that a plan is made from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from agent.config.model import Config
from agent.host.disk import Entry, Skip
from agent.plan.records import History
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.documents import Json, version_of

PROVISIONER = "local-volume-provisioner"
_UID_SUFFIX = re.compile(r"(-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str]
    taints: tuple[Json, ...] = ()
    created: str = ""
    version: int = 0

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, taints = document["metadata"], tuple(document.get("spec", {}).get("taints", ()))
        labels = meta.get("labels", {})
        return cls(meta["name"], meta["uid"], labels, taints, meta["creationTimestamp"], version_of(document))

    @property
    def owner_reference(self) -> Json:
        return {"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.uid}

    def provisioned(self, pv: PersistentVolume) -> bool:
        """By this agent or upstream's, under any UID that this Node has had."""
        by, prefix = pv.annotations.get(names.PROVISIONED_BY, ""), f"{PROVISIONER}-{self.name}"
        return by.startswith(prefix) and _UID_SUFFIX.fullmatch(by, len(prefix)) is not None

    def labelled(self, pv: PersistentVolume) -> bool:
        return pv.labels.get(names.NODE) == names.label_value(self.name)

    def pinned(self, pv: PersistentVolume) -> bool:
        """Its affinity names this node."""
        own = {names.HOSTNAME: (self.name, self.labels.get(names.HOSTNAME)), "metadata.name": (self.name,)}
        return any(
            rule["operator"] == "In" and any(value in own.get(rule["key"], ()) for value in rule["values"])
            for term in pv.terms
            for rule in (*term.get("matchExpressions", ()), *term.get("matchFields", ()))
        )

    def has(self, pv: PersistentVolume) -> bool:
        return bool(pv.path) and (self.labelled(pv) or self.pinned(pv) or self.provisioned(pv))


@dataclass(frozen=True, slots=True)
class StorageClass:
    name: str
    policy: str = "Delete"
    mount_options: tuple[str, ...] = ()
    version: int = 0

    @classmethod
    def decode(cls, document: Json) -> Self:
        options = tuple(document.get("mountOptions", ()))
        return cls(document["metadata"]["name"], document["reclaimPolicy"], options, version_of(document))


@dataclass(frozen=True, slots=True)
class Vacancy:
    """The server's word that a path has no PV."""

    name: str  # free for the new one
    claim_volume: str | None = None  # if the disk's last claim still exists: the name of the PV that it refers to


@dataclass(frozen=True, slots=True)
class Rivals:
    """Other PVs that carry a shared disk's identity."""

    volumes: tuple[PersistentVolume, ...] = ()
    recent: bool = False  # there was one a moment ago, and its agent may be about to publish it again


Question = Literal["blank", "vacancy", "rivals", "current", "zero"]


@dataclass(slots=True)
class Facts:
    """What is too dear to observe all the time. The planner asks for each, and an answer lasts one pass."""

    blank: dict[str, bool | Skip] = field(default_factory=dict)  # by host path
    vacancy: dict[str, Vacancy] = field(default_factory=dict)  # by host path
    rivals: dict[str, Rivals] = field(default_factory=dict)  # by host path
    current: dict[str, int] = field(default_factory=dict)  # a PV's version on the server, by UID; 0 if it is gone
    zero: dict[str, bool | Skip] = field(default_factory=dict)  # by host path: every byte of the device is


@dataclass(frozen=True, slots=True)
class World:
    node: Node
    config: Config
    classes: Mapping[str, StorageClass]
    entries: Sequence[Entry]
    volumes: Sequence[PersistentVolume]  # on this node, ours or not
    history: History
    deleted: Sequence[PersistentVolume] = ()  # the last state of each PV whose deletion was seen since the last plan
    facts: Facts = field(default_factory=Facts)
    lost_ledger: str = ""
    failed_wipes: frozenset[str] = frozenset()  # identities
    not_created: frozenset[str] = frozenset()  # identities that are recorded as offered, but surely have had no PV yet

    def identity_of(self, pv: PersistentVolume) -> str:
        """Of the disk that the PV stands for; nothing for one of upstream's that is not adopted yet."""
        return pv.annotations.get(names.DISK) or self.history.volumes.get(pv.uid, "")
