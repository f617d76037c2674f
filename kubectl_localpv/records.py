"""Claims, Nodes, classes and pods as frozen records, with only the fields that the plugin reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from common.objects import Json
from common.units import parse_bytes

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_LEGACY_CLASS = "volume.beta.kubernetes.io/storage-class"


@dataclass(frozen=True, slots=True)
class Claim:
    namespace: str
    name: str
    storage_class: str
    size: int
    mode: str = "Filesystem"
    access_modes: tuple[str, ...] = ("ReadWriteOnce",)
    selector: Json = field(default_factory=dict)
    uid: str = ""  # empty for a claim that is yet to be made
    volume: str = ""
    phase: str = "Pending"
    deleting: bool = False

    @classmethod
    def decode(cls, document: Json, default_class: str = "") -> Self:
        meta, spec = document["metadata"], document["spec"]
        return cls(
            namespace=meta["namespace"],
            name=meta["name"],
            storage_class=meta.get("annotations", {}).get(_LEGACY_CLASS, spec.get("storageClassName", default_class)),
            size=parse_bytes(spec["resources"]["requests"]["storage"]),
            mode=spec.get("volumeMode", "Filesystem"),
            access_modes=tuple(spec["accessModes"]),
            selector=spec.get("selector", {}),
            uid=meta.get("uid", ""),
            volume=spec.get("volumeName", ""),
            phase=document.get("status", {}).get("phase", "Pending"),
            deleting="deletionTimestamp" in meta,
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: Mapping[str, str]
    taints: tuple[Json, ...] = ()
    cordoned: bool = False

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, spec = document["metadata"], document.get("spec", {})
        return cls(
            meta["name"], meta.get("labels", {}), tuple(spec.get("taints", ())), spec.get("unschedulable", False)
        )


@dataclass(frozen=True, slots=True)
class StorageClass:
    name: str
    provisioner: str = "kubernetes.io/no-provisioner"
    waits_for_pod: bool = True
    default_since: str = ""  # of several defaults, the newest counts

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta = document["metadata"]
        default = meta.get("annotations", {}).get(_DEFAULT_CLASS) == "true"
        waits = document.get("volumeBindingMode") == "WaitForFirstConsumer"
        return cls(meta["name"], document["provisioner"], waits, meta["creationTimestamp"] if default else "")


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    spec: Json
    uid: str = ""
    ready: bool = False
    deleting: bool = False
    revision: str = ""
    stateful_set: str = ""
    trouble: str = ""  # what its status says against it

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, status = document["metadata"], document.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        troubles = [conditions.get("PodScheduled", {}).get("message")]
        troubles += [container.get("state", {}).get("waiting", {}).get("reason") for container in containers]
        deleting = "deletionTimestamp" in meta
        return cls(
            name=meta["name"],
            spec=document["spec"],
            uid=meta["uid"],
            ready=conditions.get("Ready", {}).get("status") == "True" and not deleting,
            deleting=deleting,
            revision=meta.get("labels", {}).get("controller-revision-hash", ""),
            stateful_set=next((o["name"] for o in meta.get("ownerReferences", ()) if o["kind"] == "StatefulSet"), ""),
            trouble=next(filter(None, troubles), ""),
        )

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def claims(self) -> list[str]:
        """Its claims' names, with those that Kubernetes makes for its ephemeral volumes."""
        ephemeral = [f"{self.name}-{v['name']}" for v in self.spec.get("volumes", ()) if "ephemeral" in v]
        return [*claimed_volumes(self.spec).values(), *ephemeral]


def claimed_volumes(pod_spec: Json) -> dict[str, str]:
    """The claim that each volume names."""
    volumes = pod_spec.get("volumes", ())
    return {v["name"]: v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v}
