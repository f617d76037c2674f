"""The ConfigMap that holds a move while it is under way. Its format is public: see docs/internals.md."""

import json
from dataclasses import asdict, replace
from enum import StrEnum
from typing import Self

from common.contract import names
from common.kube.documents import Json
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.model import own_names

VERSION = "1"


class Phase(StrEnum):
    """A phase is saved before its first step is taken. Progress within it is read from the cluster."""

    PREPARING = "preparing"  # The destination is claimed, and found to be empty.
    COPYING = "copying"  # The first copy is made, while the workload runs.
    STOPPING = "stopping"  # The workload is stopped, and the last copy is made.
    VERIFIED = "verified"  # The destination is whole, and the move lets go of it.
    SWITCHING = "switching"  # The claim gets the destination. From here on a pod may have started there.
    STARTING = "starting"  # The source is kept until the workload is Ready.
    FINISHING = "finishing"  # The source is given up, and the move's objects are deleted.
    UNDOING = "undoing"  # The workload goes back to the source.

    @property
    def can_be_undone(self) -> bool:
        return self not in (Phase.SWITCHING, Phase.STARTING, Phase.FINISHING)


@frozen(kw_only=True)
class End:
    """The source or the destination."""

    node: str
    storage_class: str
    size: int  # This is what its temporary claim asks for.
    volume: str = ""  # A volume that is made on demand has no name at first.
    uid: str = ""  # The destination's UID and reclaim policy are known once it is bound.
    policy: str = ""


@frozen(kw_only=True)
class Move:
    phase: Phase = Phase.PREPARING
    claim: Json  # This manifest makes the claim again as it was.
    claim_uid: str
    source: End
    destination: End
    request: int  # The claim asks for this many bytes after the move.
    first_copy: bool  # A ReadWriteOncePod volume cannot be read while the workload runs.
    keep_source: bool
    force: bool
    image: str
    pod: Json  # The copying pods take these fields of their spec from the workload.
    retaining: bool = False  # The move has begun to set Retain on the source, whose own policy is in `source`.
    stopped: str = ""  # The stop of the workload began at this time.
    awaited: bool = False  # There was a workload then, so one is to become Ready on the destination.
    keep_copy: bool = False  # The move failed after that stop, so undoing it retains the destination.
    namespace: str
    uid: str = ""  # This and the next field are the ConfigMap's.
    version: str = ""

    @property
    def name(self) -> str:
        return str(self.claim["metadata"]["name"])

    def object_name(self, role: str) -> str:
        """It has a part of the record's UID, so that a pod that is left from another move is never taken for ours."""
        return f"{own_names.move_record(self.name)}-{self.uid[:5] or 'trial'}-{role}"

    @property
    def labels(self) -> dict[str, str]:
        return {own_names.MOVE: names.label_value(self.name)}

    @classmethod
    def decode(cls, config_map: Json) -> Self:
        meta, data = config_map["metadata"], config_map.get("data", {})
        where = f"the ConfigMap {meta['namespace']}/{meta['name']}"
        if own_names.MOVE not in meta.get("labels", {}):
            raise UsageError(f"{where} is not a saved move, but has the name that one needs; rename it")
        if data.get("version") != VERSION:
            raise UsageError(f"{where} has version {data.get('version')}, not {VERSION}; use the plugin that wrote it")
        try:
            fields = json.loads(data["move.json"])
            fields |= {end: End(**fields[end]) for end in ("source", "destination")}
            move = cls(**fields, phase=Phase(data["phase"]), namespace=meta["namespace"])
            if own_names.move_record(move.name) != meta["name"]:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            look = f"kubectl localpv list -n {meta['namespace']}"
            raise UsageError(f"{where} is damaged, so the move cannot go on; its volumes are in {look}") from None
        return replace(move, uid=meta["uid"], version=meta["resourceVersion"])

    def encode(self) -> Json:
        fields = {k: v for k, v in asdict(self).items() if k not in ("phase", "namespace", "uid", "version")}
        metadata: Json = {"name": own_names.move_record(self.name), "labels": self.labels}
        metadata |= {"uid": self.uid, "resourceVersion": self.version} if self.uid else {}
        data = {"version": VERSION, "phase": self.phase.value, "move.json": json.dumps(fields)}
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
