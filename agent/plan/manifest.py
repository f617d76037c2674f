"""What a PV should look like: whole when it is made, and as a patch afterwards."""

import json
import re

from agent.config.model import Config
from agent.host.disk import GIB, MIB, Disk
from agent.plan.actions import Hold, Keep, Open, Publish, Step
from agent.plan.learn import GATE
from agent.plan.naming import shared_disk_label
from agent.plan.slots import Slot
from agent.plan.world import PROVISIONER, Node
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.runtime.units import format_bytes

# A hash of the immutable fields as they were asked for, so that a webhook that alters them causes no endless replacing.
SPEC_HASH = names.PREFIX + "spec-hash"
# The keys of the labels that came from the config, so that they can go when it drops them while others stay.
LABEL_KEYS = names.PREFIX + "label-keys"


def capacity(size: int) -> int:
    unit = GIB if size >= 10 * GIB else MIB if size >= 10 * MIB else 1
    return size // unit * unit


def way_out(reason: str, name: str) -> str:
    return f"{reason}; free it with kubectl localpv release {name} --wipe or --keep-data"


def new_volume(step: Step, publish: Publish) -> Json:
    slot, world = step.slot, step.slot.world
    assert slot.entry and slot.disk
    storage_class = world.classes[slot.entry.storage_class]
    reserved = publish.claim not in (None, GATE)
    policy = "Retain" if publish.held else "Delete" if reserved else storage_class.policy
    fixed = _immutable(slot)
    labels = _config_labels(slot)
    annotations = {
        names.PROVISIONED_BY: _provisioned_by(world.node, world.config),
        names.NODE_NAME: world.node.name,
        SPEC_HASH: _hash(fixed),
        LABEL_KEYS: ",".join(sorted(labels)),
        names.WIPED: record.wiped if (record := step.record) else "",
        **_disk_annotations(slot.disk),
    }
    if publish.claim and publish.held:
        annotations |= {names.HELD: way_out(publish.held, publish.name), names.HELD_FOR: publish.claim.uid}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {
            "name": publish.name,
            "labels": {key: value for key, value in _own_labels(slot).items() if value} | labels,
            "annotations": {key: value for key, value in annotations.items() if value},
            "ownerReferences": [world.node.owner_reference] if world.config.set_owner and policy == "Delete" else [],
        },
        "spec": {
            "storageClassName": fixed["class"],
            "volumeMode": fixed["volumeMode"],
            "accessModes": fixed["accessMode"],
            "local": {"path": slot.path} | ({"fsType": fixed["fsType"]} if fixed["fsType"] else {}),
            "nodeAffinity": {"required": {"nodeSelectorTerms": fixed["node affinity"]}},
            "capacity": {"storage": format_bytes(capacity(slot.disk.size))},
            "persistentVolumeReclaimPolicy": policy,
            "mountOptions": list(storage_class.mount_options),
            "claimRef": publish.claim.encode() if publish.claim else None,
        },
    }


def outdated(slot: Slot, pv: PersistentVolume) -> str:
    """The first field that differs from the config and can only change by replacing the PV."""
    wanted = _immutable(slot)
    if pv.annotations.get(SPEC_HASH) == _hash(wanted):
        return ""
    actual = (pv.storage_class, pv.mode, list(pv.access_modes), pv.fs_type, list(pv.terms))
    return next((field for (field, value), has in zip(wanted.items(), actual, strict=True) if value != has), "")


def changes(step: Step, action: Keep | Open | Hold) -> Json:
    """A merge patch with preconditions, or nothing if the PV is as it should be."""
    slot, node, pv = step.slot, step.slot.world.node, step.slot.pv
    assert pv
    labels: dict[str, str | None] = {names.NODE: names.label_value(node.name)}
    annotations: dict[str, str | None] = {names.NODE_NAME: node.name, names.HEALTH: step.health or None}
    annotations[names.STATUS] = (action.status or None) if isinstance(action, Keep) else None
    spec: Json = {}
    if pv.claim_uid != pv.annotations.get(names.HELD_FOR) or pv.policy != "Retain":
        annotations |= {names.HELD: None, names.HELD_FOR: None}
    identify = not isinstance(action, Open) and action.identify
    if slot.disk and (identify or (slot.same and names.DISK in pv.annotations and not slot.overlaps)):
        labels |= {key: value or None for key, value in _own_labels(slot).items() if key not in _config_labels(slot)}
        if identify:
            annotations |= {key: value or None for key, value in _disk_annotations(slot.disk).items()}

    owned = any(owner["kind"] == "Node" for owner in pv.owners) and pv.policy != "Retain"
    if isinstance(action, Hold):
        annotations |= {names.HELD: way_out(action.reason, pv.name), names.HELD_FOR: action.claim.uid}
        spec = {"persistentVolumeReclaimPolicy": "Retain", "claimRef": action.claim.encode()}
        owned = False
    elif isinstance(action, Open):
        spec = {"claimRef": None}
    elif pv.claim is None and slot.disk and slot.same and not pv.deleting:
        wanted = _config_labels(slot)
        dropped = set(pv.annotations.get(LABEL_KEYS, "").split(",")) - labels.keys()
        labels |= dict.fromkeys(dropped) | wanted
        annotations[LABEL_KEYS] = ",".join(sorted(wanted)) or None
        annotations[names.PROVISIONED_BY] = _provisioned_by(node, slot.world.config)
        owned = slot.world.config.set_owner and pv.policy != "Retain"
        if capacity(slot.disk.size) != pv.capacity:
            spec = {"capacity": {"storage": format_bytes(capacity(slot.disk.size))}}

    metadata: Json = {
        "labels": {key: value for key, value in labels.items() if pv.labels.get(key) != value},
        "annotations": {key: value for key, value in annotations.items() if pv.annotations.get(key) != value},
    }
    metadata = {key: value for key, value in metadata.items() if value}
    others = [owner for owner in pv.owners if owner["kind"] != "Node"]
    if owned != (len(others) < len(pv.owners)):
        metadata["ownerReferences"] = [*others, node.owner_reference] if owned else others
    if not metadata and not spec:
        return {}
    return {"metadata": metadata | {"uid": pv.uid, "resourceVersion": str(pv.version)}, "spec": spec}


def _immutable(slot: Slot) -> Json:
    assert slot.entry
    settings, hostname = slot.settings, slot.world.node.labels[names.HOSTNAME]
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [hostname]}]}
    return {
        "class": slot.entry.storage_class,
        "volumeMode": settings.volume_mode,
        "accessMode": [settings.access_mode],
        "fsType": settings.fs_type,
        "node affinity": [here, *(term.encode() for term in settings.selector)],
    }


def _hash(fields: Json) -> str:
    return names.digest(json.dumps(fields, sort_keys=True))[:16]


def _provisioned_by(node: Node, config: Config) -> str:
    return f"{PROVISIONER}-{node.name}" + ("" if config.use_node_name_only else f"-{node.uid}")


def _config_labels(slot: Slot) -> dict[str, str]:
    node, config = slot.world.node, slot.world.config
    copied = {key: node.labels[key] for key in config.node_labels if key in node.labels}
    return copied | config.labels | slot.settings.labels


def _own_labels(slot: Slot) -> dict[str, str]:
    """An empty value is a label that the PV should not have."""
    assert slot.disk
    hardware = slot.disk.hardware
    return {
        names.NODE: names.label_value(slot.world.node.name),
        names.SHARED_DISK: shared_disk_label(slot.disk.identity) if slot.settings.shared else "",
        names.KIND: _as_label(hardware.kind),
        names.MODEL: _as_label(hardware.model),
        names.ROTATIONAL: "" if hardware.rotational is None else str(hardware.rotational).lower(),
    }


def _disk_annotations(disk: Disk) -> dict[str, str]:
    return {names.DISK: disk.identity, names.MODEL: disk.hardware.model, names.SERIAL: disk.hardware.serial}


def _as_label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[: names.LABEL_LIMIT].strip("-_.")
