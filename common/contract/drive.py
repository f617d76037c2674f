"""A LocalDrive: an operator writes its spec, and the agent of its node writes its status."""

from dataclasses import field
from enum import StrEnum
from typing import Self

from common.contract import names
from common.contract.conditions import Condition
from common.kube.documents import Json, version_of
from common.kube.resources import Resource
from common.runtime.frozen import frozen, shared

DRIVES = Resource("local-volume-provisioner.internal", "v1alpha1", "localdrives", "LocalDrive")


class DriveState(StrEnum):
    UNUSED = "Unused"
    SERVING = "Serving"
    CORDONED = "Cordoned"
    RETIRING = "Retiring"
    ERASING = "Erasing"
    RETIRED = "Retired"
    MISSING = "Missing"


class DriveHealth(StrEnum):
    """The reasons of the condition Healthy."""

    HEALTHY = "Healthy"
    HOT = "Hot"
    WORN = "Worn"
    FAILING = "Failing"
    UNKNOWN = "Unknown"


_CONDITION_STATUS: dict[str, str] = {DriveHealth.FAILING: "False", DriveHealth.UNKNOWN: "Unknown"}


@frozen(kw_only=True)
class DriveSpec:
    """`erase` and `forget` count only while they quote the token in the status, and `erase` only with `retire`."""

    cordoned: bool = False
    retire: bool = False  # this implies a cordon
    erase: str = ""
    forget: str = ""

    @classmethod
    def decode(cls, spec: Json) -> Self:
        return cls(
            cordoned=spec.get("cordoned", False),
            retire=spec.get("retire", False),
            erase=spec.get("erase", ""),
            forget=spec.get("forget", ""),
        )

    def encode(self) -> Json:
        """As a merge patch, it replaces the whole spec."""
        fields = {"cordoned": self.cordoned, "retire": self.retire, "erase": self.erase, "forget": self.forget}
        return {key: value or None for key, value in fields.items()}

    @property
    def out_of_service(self) -> bool:
        return self.cordoned or self.retire


@frozen(kw_only=True)
class Erasure:
    """The record of a finished erase, for an audit. The ledger stores it too."""

    token: str  # the one that the request quoted
    serial: str
    method: str
    bytes_verified: int
    time: str
    partitions: tuple[str, ...] = ()  # the only ones that were erased; none if it was the whole drive

    @classmethod
    def decode(cls, document: Json) -> Self:
        return cls(
            token=document.get("token", ""),
            serial=document.get("serial", ""),
            method=document.get("method", ""),
            bytes_verified=document.get("bytesVerified", 0),
            time=document.get("time", ""),
            partitions=tuple(document.get("partitions", ())),
        )

    def encode(self) -> Json:
        return {
            "token": self.token,
            "serial": self.serial,
            "method": self.method,
            "bytesVerified": self.bytes_verified,
            "time": self.time,
            "scope": "Partitions" if self.partitions else "WholeDrive",
            "partitions": list(self.partitions),
        }


@frozen(kw_only=True)
class DriveStatus:
    node: str = ""
    device: str = ""  # its node under /dev, or the last one that it had
    model: str = ""
    serial: str = ""
    size: int = 0
    state: str = ""  # a DriveState, or empty until the agent has written the status
    reason: str = ""  # a sentence: why it is unused, or what it waits for
    health: Condition = field(default_factory=Condition)  # its code is a DriveHealth
    served: bool = False  # the agent serves it, or once did
    classes: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()  # the names of its PVs
    withdrawn_volumes: tuple[str, ...] = ()  # the names that its other volumes last had as PVs
    claims: tuple[str, ...] = ()  # as namespace/name
    token: str = ""  # it changes each time that the drive goes into service
    observed_generation: int = 0
    erasure: Erasure | None = None

    @classmethod
    def decode(cls, status: Json) -> Self:
        health: Json = next((each for each in status.get("conditions", ()) if each["type"] == "Healthy"), {})
        return cls(
            node=shared(status.get("node", "")),
            device=status.get("device", ""),
            model=shared(status.get("model", "")),
            serial=status.get("serial", ""),
            size=status.get("sizeBytes", 0),
            state=shared(status.get("state", "")),
            reason=status.get("reason", ""),
            health=shared(Condition(health.get("reason", ""), health.get("message", ""))),
            served=status.get("served", False),
            classes=shared(tuple(status.get("classes", ()))),
            volumes=tuple(status.get("volumes", ())),
            withdrawn_volumes=tuple(status.get("withdrawnVolumes", ())),
            claims=tuple(status.get("claims", ())),
            token=status.get("token", ""),
            observed_generation=status.get("observedGeneration", 0),
            erasure=Erasure.decode(status["erasure"]) if "erasure" in status else None,
        )

    def encode(self) -> Json:
        """As a merge patch, it replaces the whole status."""
        code = self.health.code
        healthy = {"type": "Healthy", "status": _CONDITION_STATUS.get(code, "True"), "reason": code}
        return {
            "node": self.node,
            "device": self.device,
            "model": self.model,
            "serial": self.serial,
            "sizeBytes": self.size,
            "size": readable_size(self.size),
            "state": self.state,
            "reason": self.reason,
            "conditions": [healthy | {"message": self.health.message}] if code else [],
            "served": self.served,
            "classes": list(self.classes),
            "volumes": list(self.volumes),
            "withdrawnVolumes": list(self.withdrawn_volumes),
            "claims": list(self.claims),
            "token": self.token,
            "observedGeneration": self.observed_generation,
            "erasure": self.erasure.encode() if self.erasure else None,
        }


@frozen(kw_only=True)
class LocalDrive:
    name: str
    uid: str
    version: int
    generation: int  # it grows with each change to the spec
    node_uid: str  # of the Node that owns it
    spec: DriveSpec
    status: DriveStatus
    installation: str = ""  # the one whose agent writes it

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta = document["metadata"]
        nodes = (owner["uid"] for owner in meta.get("ownerReferences", ()) if owner["kind"] == "Node")
        return cls(
            name=meta["name"],
            uid=meta["uid"],
            version=version_of(document),
            generation=meta["generation"],
            node_uid=shared(next(nodes, "")),
            spec=shared(DriveSpec.decode(document.get("spec", {}))),
            status=DriveStatus.decode(document.get("status", {})),
            installation=shared(meta.get("annotations", {}).get(names.INSTALLATION, "")),
        )


def readable_size(size: int) -> str:
    """Rounded for a table, since a drive's size is seldom a whole number of any unit."""
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + ("", "Ki", "Mi", "Gi", "Ti", "Pi")[power]
