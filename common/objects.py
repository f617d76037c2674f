"""API objects as small frozen records, with only the fields that the programs read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from common import names
from common.units import parse_bytes

Json = dict[str, Any]


def version_of(document: Json) -> int:
    """The resource version. Those of one kind of object are ordered, unless etcd was restored."""
    return int(document["metadata"].get("resourceVersion") or 0)


@dataclass(frozen=True, slots=True)
class ClaimRef:
    namespace: str
    name: str
    uid: str = ""  # empty while the PV is only set aside for a claim of this name

    @classmethod
    def decode(cls, document: Json) -> Self:
        return cls(document.get("namespace", ""), document.get("name", ""), document.get("uid", ""))

    def encode(self) -> Json:
        reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": self.namespace}
        return reference | {"name": self.name} | ({"uid": self.uid} if self.uid else {})

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Volume:
    """A PersistentVolume."""

    name: str
    uid: str
    version: int
    storage_class: str
    path: str  # empty unless it is a local volume
    capacity: int = 0
    policy: str = "Delete"
    phase: str = "Available"
    claim: ClaimRef | None = None
    deleting: bool = False
    mode: str = "Filesystem"
    fs_type: str = ""
    access_modes: tuple[str, ...] = ("ReadWriteOnce",)
    mount_options: tuple[str, ...] = ()
    terms: tuple[Json, ...] = ()  # of its node affinity
    owners: tuple[Json, ...] = ()
    finalizers: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, spec = document["metadata"], document["spec"]
        local = spec.get("local", {})
        return cls(
            name=meta["name"],
            uid=meta["uid"],
            version=version_of(document),
            storage_class=spec.get("storageClassName", ""),
            path=local.get("path", ""),
            capacity=parse_bytes(spec["capacity"]["storage"]),
            policy=spec["persistentVolumeReclaimPolicy"],
            phase=document.get("status", {}).get("phase", "Pending"),
            claim=ClaimRef.decode(spec["claimRef"]) if "claimRef" in spec else None,
            deleting="deletionTimestamp" in meta,
            mode=spec.get("volumeMode", "Filesystem"),
            fs_type=local.get("fsType", ""),
            access_modes=tuple(spec["accessModes"]),
            mount_options=tuple(spec.get("mountOptions", ())),
            terms=tuple(spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ())),
            owners=tuple(meta.get("ownerReferences", ())),
            finalizers=tuple(meta.get("finalizers", ())),
            labels=meta.get("labels", {}),
            annotations=meta.get("annotations", {}),
        )

    @property
    def claim_uid(self) -> str:
        return self.claim.uid if self.claim else ""

    @property
    def released(self) -> bool:
        """Its claim is gone. The phase lags behind a claimRef that was removed, so it does not tell alone."""
        return bool(self.claim_uid) and self.phase in ("Released", "Failed")

    @property
    def held(self) -> str:
        """Why the agent reserved it, or nothing once an operator has freed it."""
        reserved = self.claim_uid and self.claim_uid == self.annotations.get(names.HELD_FOR)
        return self.annotations.get(names.HELD, "") if reserved and self.policy == "Retain" else ""

    @property
    def state(self) -> str:
        """One of STATES."""
        if self.held and self.phase != "Bound":
            return "held"
        if names.HEALTH in self.annotations:
            return "unhealthy"
        if self.released:
            return "wiping" if self.policy == "Delete" else "retained"
        return "bound" if self.claim else "available"


STATES = ("available", "bound", "wiping", "retained", "held", "unhealthy")
