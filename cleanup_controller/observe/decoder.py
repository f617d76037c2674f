"""Turns the API's Nodes, PVs and claims into the controller's cached records."""

import posixpath
import sys
from collections.abc import Collection
from weakref import WeakValueDictionary

from cleanup_controller.model.records import NO_STATUS, CachedClaim, CachedNode, CachedVolume, Location
from common.contract import names
from common.contract.affinity import NODE_NAME, Host, pinned_hosts
from common.contract.conditions import Condition
from common.contract.ownership import recorded_nodes
from common.contract.replacement import REPLACEMENT_STATUS, filesystem_of, is_reported_dead, volume_group_of
from common.kube.documents import Json, version_of


class Decoder:
    def __init__(self, classes: Collection[str], identity_labels: Collection[str]) -> None:
        self._classes = frozenset(classes)
        self._keys = tuple(dict.fromkeys([names.HOSTNAME, *identity_labels]))
        self._locations: WeakValueDictionary[object, Location] = WeakValueDictionary()

    def node(self, document: Json) -> CachedNode:
        name, labels = sys.intern(document["metadata"]["name"]), document["metadata"].get("labels", {})
        aliases = [Host(NODE_NAME, name), *(Host(key, sys.intern(labels[key])) for key in self._keys if key in labels)]
        return CachedNode(name, version_of(document), tuple(aliases))

    def volume(self, document: Json) -> CachedVolume | None:
        meta, spec = document["metadata"], document["spec"]
        if "local" not in spec:
            return None
        terms = spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ())
        annotations, claim = meta.get("annotations", {}), spec.get("claimRef")
        nodes = recorded_nodes(annotations, meta.get("labels", {}), meta.get("ownerReferences", ()))
        location = self._location(pinned_hosts(terms, self._keys), nodes)
        phase = sys.intern(document.get("status", {}).get("phase", "Pending"))
        unusable = "deletionTimestamp" in meta and phase != "Bound"
        path = "" if unusable else sys.intern(posixpath.normpath(spec["local"]["path"]))
        if spec.get("storageClassName") not in self._classes:
            return CachedVolume(
                name=meta["name"], uid="", version=version_of(document), location=location, opted_in=False, path=path
            )
        status = annotations.get(names.CLEANUP_STATUS)
        return CachedVolume(
            name=meta["name"],
            uid=meta["uid"],
            version=version_of(document),
            location=location,
            path=path,
            phase=phase,
            policy=sys.intern(spec["persistentVolumeReclaimPolicy"]),
            claim=f"{claim.get('namespace', '')}/{claim.get('name', '')}" if claim else "",
            claim_uid=claim.get("uid", "") if claim else "",
            deleting="deletionTimestamp" in meta,
            cleanup=annotations.get(names.CLEANUP, ""),
            absence=annotations.get(names.CLEANUP_ABSENCE, ""),
            status=Condition.parse(status) if status else NO_STATUS,
            dead_drive=_dead_drive(meta, location) if names.HEALTH in annotations else "",
            replacement_noted=REPLACEMENT_STATUS in annotations,
        )

    def claim(self, document: Json) -> CachedClaim | None:
        """Its class does not matter, because a pre-bound claim's class may differ from its PV's."""
        meta = document["metadata"]
        if not (volume := document["spec"].get("volumeName")):
            return None
        return CachedClaim(
            uid=meta["uid"],
            version=version_of(document),
            volume=volume,
            deleting="deletionTimestamp" in meta,
            cleanup=meta.get("annotations", {}).get(names.CLEANUP, ""),
        )

    def _location(self, hosts: tuple[Host, ...], nodes: tuple[str, ...]) -> Location:
        """The PVs of one node share a record, and its names are the same objects as the Node's."""
        if not (location := self._locations.get((hosts, nodes))):
            hosts = tuple(Host(sys.intern(key), sys.intern(value)) for key, value in hosts)
            nodes = tuple(map(sys.intern, nodes))
            location = self._locations[hosts, nodes] = Location(hosts, nodes)
        return location


def _dead_drive(meta: Json, location: Location) -> str:
    """The folders of one filesystem, the parts of one drive and the slices of one pool die together, and count once."""
    annotations = meta["annotations"]
    if not is_reported_dead(meta.get("labels", {}), annotations):
        return ""
    drive = annotations.get(names.SERIAL) or filesystem_of(annotations) or volume_group_of(annotations) or meta["name"]
    return f"{location.recorded_nodes[:1]} {drive}"
