"""A PersistentVolume as a frozen record, and the state that all three programs take it to be in."""

from collections.abc import Mapping
from dataclasses import field
from enum import StrEnum
from typing import Self

from common.contract import names
from common.contract.conditions import Condition, Status
from common.contract.ownership import PROVISIONER, publishing_nodes
from common.kube.documents import Json, version_of
from common.runtime.frozen import frozen
from common.runtime.units import parse_bytes


class State(StrEnum):
    """What `kubectl localpv list` and the `volumes` metric show."""

    AVAILABLE = "available"
    BOUND = "bound"
    RELEASED = "released"  # its data is kept until its class's wipeAfter has passed
    WIPING = "wiping"
    RETAINED = "retained"
    HELD = "held"
    UNHEALTHY = "unhealthy"
    PENDING = "pending"  # the agent does not offer it yet, or no longer does


def is_released(phase: str, claim_uid: str) -> bool:
    """Whether a PV's claim is gone. The phase lags behind a claimRef that was removed, so it does not tell alone."""
    return bool(claim_uid) and phase in ("Released", "Failed")


@frozen
class ClaimRef:
    namespace: str
    name: str
    uid: str = ""  # empty while the PV is only set aside for a claim of this name

    @classmethod
    def decode(cls, document: Json) -> Self:
        return cls(document.get("namespace", ""), document.get("name", ""), document.get("uid", ""))

    @property
    def is_made_up(self) -> bool:
        """No PVC ever had this name. The agent or the plugin uses it to hold a volume, or to have it wiped."""
        return self.namespace == PROVISIONER

    def encode(self) -> Json:
        reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": self.namespace}
        return reference | {"name": self.name} | ({"uid": self.uid} if self.uid else {})

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


# No claim can have this name, so a PV that is set aside for it is not on offer. The agent publishes a volume in two
# steps by creating its PV with this claimRef and then removing it. It also sets it on a PV that it may not delete.
NOT_OFFERED = ClaimRef("local-volume-provisioner.internal", "publishing")


@frozen(kw_only=True)
class PersistentVolume:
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
        return is_released(self.phase, self.claim_uid)

    @property
    def unclaimed(self) -> bool:
        """No claim has it, and it is set aside for none."""
        return self.claim in (None, NOT_OFFERED)

    @property
    def being_read(self) -> bool:
        """The agent offers it once it has read all of its device as zero."""
        return self.claim == NOT_OFFERED and self.status.code == Status.READING

    @property
    def published(self) -> bool:
        """An agent made it, ours or upstream's, and is therefore the one to wipe it."""
        return bool(publishing_nodes(self.annotations))

    @property
    def status(self) -> Condition:
        return Condition.parse(self.annotations.get(names.STATUS, ""))

    @property
    def health(self) -> Condition:
        return Condition.parse(self.annotations.get(names.HEALTH, ""))

    @property
    def held(self) -> str:
        """Why the agent reserved it, or nothing once an operator has freed it."""
        reserved = self.claim_uid and self.claim_uid == self.annotations.get(names.HELD_FOR)
        return self.annotations.get(names.HELD, "") if reserved and self.policy == "Retain" else ""

    @property
    def wipe_at(self) -> str:
        """When its wipe is due, in RFC 3339. While it has this, that wipe has not begun."""
        return self.annotations.get(names.WIPE_AT, "") if self.released and self.policy == "Delete" else ""

    @property
    def state(self) -> State:
        if self.held and self.phase != "Bound":
            return State.HELD
        if self.health:
            return State.UNHEALTHY
        if self.wipe_at:
            return State.RELEASED
        if self.released:
            return State.WIPING if self.policy == "Delete" else State.RETAINED
        if self.claim == NOT_OFFERED:
            return State.PENDING
        return State.BOUND if self.claim else State.AVAILABLE
