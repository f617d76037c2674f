"""The ConfigMap that holds a change while it is under way. Its format is public: see docs/internals.md."""

import json
from dataclasses import field
from typing import Self

from common.contract import names
from common.kube.documents import Json
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen

VERSION = "1"
LABEL = names.PREFIX + "statefulset-change"


def config_map_name(stateful_set: str) -> str:
    return names.shorten(f"localpv-change-{stateful_set}", 253)


@frozen(kw_only=True)
class SavedChange:
    """Progress is not saved. It is read from the cluster, which unlike a record cannot be a step behind."""

    old: Json  # The server had this set before the first step.
    new: Json  # The change ends with this manifest.
    replicas: int  # The set had this many when it was last seen.
    started: str
    replacing: tuple[str, ...] = ()  # These pods must be Ready again before the change is over.
    uid: str = field(default="", compare=False)  # This is the ConfigMap's UID.

    @classmethod
    def decode(cls, config_map: Json) -> Self:
        meta, data = config_map["metadata"], config_map.get("data", {})
        where = f"the ConfigMap {meta['namespace']}/{meta['name']}"
        if LABEL not in meta.get("labels", {}):
            raise UsageError(f"{where} is not a saved change, but has the name that one needs; rename it")
        if data.get("version") != VERSION:
            raise UsageError(f"{where} has version {data.get('version')}, not {VERSION}; use the plugin that wrote it")
        try:
            old, new = json.loads(data["old.json"]), json.loads(data["new.json"])
            if not all(isinstance(entry[part], dict) for entry in (old, new) for part in ("metadata", "spec")):
                raise TypeError
            return cls(
                old=old,
                new=new,
                replicas=int(data["replicas"]),
                started=data["started"],
                replacing=tuple(data["replacing"].split()),
                uid=meta["uid"],
            )
        except (KeyError, TypeError, ValueError):
            raise UsageError(
                f"{where} is damaged; if the set is gone, create it from your file, then delete it"
            ) from None

    def encode(self) -> Json:
        name = self.new["metadata"]["name"]
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": config_map_name(name), "labels": {LABEL: names.label_value(name)}},
            "data": {
                "version": VERSION,
                "started": self.started,
                "replicas": str(self.replicas),
                "replacing": " ".join(self.replacing),
                "old.json": json.dumps(self.old),
                "new.json": json.dumps(self.new),
            },
        }
