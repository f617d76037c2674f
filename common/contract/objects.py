"""Claims, Nodes and StorageClasses as frozen records, with only the fields that the programs read."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Self

from common.contract import names
from common.kube.documents import Json, version_of
from common.runtime.frozen import frozen
from common.runtime.units import parse_bytes

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
LEGACY_CLASS = "volume.beta.kubernetes.io/storage-class"


@frozen(kw_only=True)
class Claim:
    """A PersistentVolumeClaim."""

    namespace: str
    name: str
    storage_class: str
    size: int
    mode: str = "Filesystem"
    access_modes: tuple[str, ...] = ("ReadWriteOnce",)
    selector: Json = field(default_factory=dict)
    uid: str = ""  # empty for a claim that is yet to be made
    volume: str = ""  # the name of its PV
    phase: str = "Pending"
    deleting: bool = False
    version: int = 0
    data_source: str = ""  # the kind and name of what it is to be a copy of
    attributes_class: str = ""
    selected_node: str = ""
    together: tuple[str, ...] = ()  # see names.TOGETHER

    @classmethod
    def decode(cls, document: Json, default_class: str = "") -> Self:
        meta, spec = document["metadata"], document["spec"]
        annotations, source = meta.get("annotations", {}), spec.get("dataSourceRef") or spec.get("dataSource")
        return cls(
            namespace=meta["namespace"],
            name=meta["name"],
            storage_class=annotations.get(LEGACY_CLASS, spec.get("storageClassName", default_class)),
            size=parse_bytes(spec["resources"]["requests"]["storage"]),
            mode=spec.get("volumeMode", "Filesystem"),
            access_modes=tuple(spec["accessModes"]),
            selector=spec.get("selector", {}),
            uid=meta.get("uid", ""),
            volume=spec.get("volumeName", ""),
            phase=document.get("status", {}).get("phase", "Pending"),
            deleting="deletionTimestamp" in meta,
            version=int(meta.get("resourceVersion") or 0),
            data_source=f"the {source.get('kind')} {source.get('name')}" if source else "",
            attributes_class=spec.get("volumeAttributesClassName") or "",
            selected_node=annotations.get(names.SELECTED_NODE, ""),
            together=tuple(annotations.get(names.TOGETHER, "").split()),
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@frozen(kw_only=True)
class Node:
    name: str
    labels: Mapping[str, str]
    uid: str = ""
    version: int = 0
    created: str = ""
    taints: tuple[Json, ...] = ()
    cordoned: bool = False
    pools: Mapping[str, str] = field(default_factory=dict)  # those of its annotations that start with names.POOLS

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, spec = document["metadata"], document.get("spec", {})
        return cls(
            name=meta["name"],
            labels=meta.get("labels", {}),
            uid=meta["uid"],
            version=version_of(document),
            created=meta["creationTimestamp"],
            taints=tuple(spec.get("taints", ())),
            cordoned=spec.get("unschedulable", False),
            pools={key: value for key, value in meta.get("annotations", {}).items() if key.startswith(names.POOLS)},
        )

    def without_free_space(self) -> Self:
        """It leaves out what changes with each volume that is made on demand, and the resource version."""
        labels = {key: "" if key.startswith(names.ROOM) else value for key, value in self.labels.items()}
        return replace(self, labels=labels, version=0, pools=dict.fromkeys(self.pools, ""))

    @property
    def owner_reference(self) -> Json:
        return {"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.uid}


@frozen(kw_only=True)
class StorageClass:
    name: str
    version: int = 0
    provisioner: str = "kubernetes.io/no-provisioner"
    policy: str = "Delete"
    mount_options: tuple[str, ...] = ()
    waits_for_pod: bool = True
    allows_expansion: bool = False
    uid: str = ""
    topologies: tuple[Json, ...] = ()  # its allowedTopologies, as node selector terms
    default_since: str = ""  # its creation time if it is a default class, since of several the newest counts

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta = document["metadata"]
        is_default = meta.get("annotations", {}).get(_DEFAULT_CLASS) == "true"
        return cls(
            name=meta["name"],
            version=version_of(document),
            provisioner=document["provisioner"],
            policy=document["reclaimPolicy"],
            mount_options=tuple(document.get("mountOptions", ())),
            waits_for_pod=document.get("volumeBindingMode") == "WaitForFirstConsumer",
            allows_expansion=document.get("allowVolumeExpansion", False),
            uid=meta.get("uid", ""),
            topologies=tuple(
                {"matchExpressions": [rule | {"operator": "In"} for rule in term.get("matchLabelExpressions", ())]}
                for term in document.get("allowedTopologies", ())
            ),
            default_since=meta["creationTimestamp"] if is_default else "",
        )
