"""What a PV should look like: whole when it is created, and as a patch afterwards."""

import re
from collections.abc import Mapping

from agent.model.marks import lasting, merged
from agent.model.pvs import mark_label, shared_disk_label
from agent.model.volume import BLOCK
from agent.volumes.actions import Hold, Keep, Offer, Publish, ReleaseForWipe, Step
from agent.volumes.facts import VolumeFacts
from agent.volumes.health import health, is_blank_after_reboot, why_recoverable
from agent.volumes.record import PvRecord
from agent.volumes.spec import annotations_for, follow_class, immutable_fields, spec_hash
from agent.volumes.tokens import Verdict, weigh
from common.contract import names
from common.contract.conditions import Condition
from common.contract.ownership import provisioned_by
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.runtime.units import format_bytes

Changes = dict[str, str | None]  # labels or annotations; None removes one


def new_pv(step: Step, publish: Publish) -> Json:
    facts, snapshot, claim = step.facts, step.facts.snapshot, publish.claim
    assert facts.entry and facts.volume
    storage_class = snapshot.classes[facts.entry.storage_class]
    retain = bool(publish.held or (step.record and step.record.retain))
    policy = step.wanted.policy
    fixed, labels = immutable_fields(facts), _config_labels(facts)
    annotations = {
        names.PROVISIONED_BY: _provisioned_by(facts),
        names.NODE_NAME: snapshot.node.name,
        names.SPEC_HASH: spec_hash(fixed),
        names.LABEL_KEYS: ",".join(sorted(labels)),
        names.WIPED: step.record.last_wipe if step.record else "",
        **annotations_for(storage_class, retain),
        **_volume_annotations(facts),
        **_from_the_record(step.wanted),
    }
    owned = snapshot.config.set_owner and policy == "Delete"
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {
            "name": publish.name,
            "labels": {key: value for key, value in _own_labels(facts).items() if value} | labels,
            "annotations": {key: value for key, value in annotations.items() if value},
            "ownerReferences": [snapshot.node.owner_reference] if owned else [],
        },
        "spec": {
            "storageClassName": fixed["class"],
            "volumeMode": fixed["volumeMode"],
            "accessModes": fixed["accessMode"],
            "local": {"path": facts.path} | ({"fsType": fixed["fsType"]} if fixed["fsType"] else {}),
            "nodeAffinity": {"required": {"nodeSelectorTerms": fixed["node affinity"]}},
            "capacity": {"storage": format_bytes(facts.capacity)},
            "persistentVolumeReclaimPolicy": policy,
            "mountOptions": list(storage_class.mount_options),
            "claimRef": claim.encode() if claim else None,
        },
    }


def patch(step: Step, action: Keep | Offer | Hold, status: Condition, ledger_saved: bool = True) -> Json:
    """A merge patch without preconditions, or nothing if the PV is as it should be."""
    facts, node, pv = step.facts, step.facts.snapshot.node, step.facts.pv
    assert pv
    labels, annotations = _bookkeeping(step, pv)
    annotations[names.STATUS] = str(status) or None
    wanted = step.wanted
    # The stamp (see tokens.py) is written only if the PV has, or is given, the claimRef and policy in its record. The
    # ledger must have been saved first, except for a hold, which is safe whatever the ledger says.
    if isinstance(action, Hold) or (ledger_saved and weigh(wanted, pv) is Verdict.AGREES):
        annotations |= _or_removed(_from_the_record(wanted))

    spec: Json = {}
    owned = any(owner["kind"] == "Node" for owner in pv.owners)
    if isinstance(action, Hold):
        spec = {"persistentVolumeReclaimPolicy": "Retain"} | (
            {"claimRef": wanted.claim.encode()} if wanted.claim else {}
        )
    elif pv.unclaimed and facts.volume and facts.same_volume and not pv.deleting:
        spec = _follow_config(step, pv, labels, annotations)
        if isinstance(action, Offer):
            spec["claimRef"] = action.claim.encode() if action.claim else None
        owned = facts.snapshot.config.set_owner

    metadata = _changed(pv, labels, annotations)
    # A PV with the policy Retain must not be owned by its Node, or deleting the Node would delete the PV.
    owned = owned and spec.get("persistentVolumeReclaimPolicy", pv.policy) != "Retain"
    others = [owner for owner in pv.owners if owner["kind"] != "Node"]
    if owned != (len(others) < len(pv.owners)):
        metadata["ownerReferences"] = [*others, node.owner_reference] if owned else others
    return {"metadata": metadata, "spec": spec} if metadata or spec else {}


def release(step: Step, action: ReleaseForWipe) -> Json:
    """The patch that gives a free volume up for a wipe.

    It also names the volume, or after an old manifest the PV would ask for another disk's wipe, and be believed if the
    ledger were lost.
    """
    pv = step.facts.pv
    assert pv
    spec = {"claimRef": action.claim.encode(), "persistentVolumeReclaimPolicy": "Delete"}
    return {"metadata": _changed(pv, *_bookkeeping(step, pv)), "spec": spec}


def _changed(pv: PersistentVolume, labels: Changes, annotations: Changes) -> Json:
    """The metadata of a patch that gives the PV those of these that it lacks."""
    metadata = {
        "labels": {key: value for key, value in labels.items() if pv.labels.get(key) != value},
        "annotations": {key: value for key, value in annotations.items() if pv.annotations.get(key) != value},
    }
    return {key: value for key, value in metadata.items() if value}


def _from_the_record(record: PvRecord) -> dict[str, str]:
    held_for = record.claim.uid if record.held and record.claim else ""
    return {names.LAST_CLAIM: record.stamp, names.HELD: record.held, names.HELD_FOR: held_for}


def _bookkeeping(step: Step, pv: PersistentVolume) -> tuple[Changes, Changes]:
    """The labels and annotations that every PV of ours has, in any phase."""
    facts, node = step.facts, step.facts.snapshot.node
    labels: Changes = {names.NODE: names.label_value(node.name)}
    problem = health(step)
    annotations: Changes = {
        names.NODE_NAME: node.name,
        names.HEALTH: str(problem) or None,
        names.RECOVERABLE: why_recoverable(step, problem) or None,
        names.DISK: step.wanted.identity or None,
        names.REPLACED_DISK: step.wanted.original or None,
        names.WIPE_AT: _deadline(step, pv) or None,
    }
    if facts.volume and facts.volume.identity == step.wanted.identity and not facts.overlaps:
        from_config = _config_labels(facts)
        labels |= _or_removed({key: value for key, value in _own_labels(facts).items() if key not in from_config})
        described = _or_removed(_volume_annotations(facts))
        is_described = pv.annotations.get(names.DISK) == facts.volume.identity
        annotations |= {names.MARKS: described[names.MARKS]} if is_described else described
        # After a reinstall, this annotation is the only sign of a loss until the ledger has recorded that.
        loss_is_unrecorded = is_blank_after_reboot(facts, pv) and not step.wanted.replaced
        if pv.phase == "Bound" and facts.entry and facts.entry.looks_blank is not None and not loss_is_unrecorded:
            annotations[names.DATA_SEEN] = None if facts.entry.looks_blank else facts.snapshot.boot_id
    # A label has one value, so a PV with a replacement and an original gets no `disk` label. Searches list the PVs
    # without that label, and match either volume by the annotations.
    identity = step.wanted.identity
    labels[names.DISK] = mark_label(identity) if identity and not step.wanted.original else None
    if not pv.claim_uid:
        annotations[names.DATA_SEEN] = None
    return labels, annotations


def _deadline(step: Step, pv: PersistentVolume) -> str:
    record = step.record or step.facts.own_record
    is_due = record and record.claim == pv.claim and pv.released and step.wanted.policy == "Delete"
    return record.window.due if is_due and record and record.window else ""


def _follow_config(step: Step, pv: PersistentVolume, labels: Changes, annotations: Changes) -> Json:
    """Adds what a free PV takes from the config, its class and its volume's size. Returns the changes to its spec."""
    facts = step.facts
    assert facts.volume
    wanted = _config_labels(facts)
    dropped = set(pv.annotations.get(names.LABEL_KEYS, "").split(",")) - labels.keys()
    labels |= dict.fromkeys(dropped) | wanted
    annotations[names.LABEL_KEYS] = ",".join(sorted(wanted)) or None
    annotations[names.PROVISIONED_BY] = _provisioned_by(facts)
    spec: Json = {}
    if storage_class := facts.snapshot.classes.get(pv.storage_class):
        spec, given = follow_class(pv, storage_class, may_change_policy=step.wanted.previous_stamp is None)
        annotations |= given
    if facts.capacity != pv.capacity:
        spec["capacity"] = {"storage": format_bytes(facts.capacity)}
    return spec


def _provisioned_by(facts: VolumeFacts) -> str:
    node = facts.snapshot.node
    return provisioned_by(node.name, "" if facts.snapshot.config.use_node_name_only else node.uid)


def _config_labels(facts: VolumeFacts) -> dict[str, str]:
    node, config = facts.snapshot.node, facts.snapshot.config
    copied = {key: node.labels[key] for key in config.node_labels if key in node.labels}
    return copied | config.labels | facts.settings.labels


def _own_labels(facts: VolumeFacts) -> dict[str, str]:
    """An empty value is a label that the PV should not have."""
    assert facts.volume
    volume, drive = facts.volume, facts.volume.drive
    under_mount = volume.lies_on[0] if volume.kind != BLOCK and volume.device and volume.lies_on else ()
    return {
        names.DISK: mark_label(volume.identity),
        names.DEVICE: mark_label(max(lasting(under_mount) or under_mount)) if under_mount else "",
        names.NODE: names.label_value(facts.snapshot.node.name),
        names.SHARED_DISK: shared_disk_label(facts.volume.identity) if facts.settings.shared else "",
        names.KIND: _as_label(drive.kind),
        names.MODEL: _as_label(drive.model),
        names.ROTATIONAL: "" if drive.rotational is None else str(drive.rotational).lower(),
    }


def _volume_annotations(facts: VolumeFacts) -> dict[str, str]:
    volume = facts.volume
    assert volume
    made = facts.entry.slice if facts.entry else None
    marks = merged(facts.record.marks if facts.record else (), volume.marks)
    return {
        names.DISK: volume.identity,
        names.MARKS: "" if marks == (volume.identity,) else " ".join(marks),
        names.MODEL: volume.drive.model,
        names.SERIAL: volume.drive.serial,
        names.POOL: made.group if made and made.order else "",
    }


def _or_removed(values: Mapping[str, str]) -> Changes:
    return {key: value or None for key, value in values.items()}


def _as_label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[: names.LABEL_LIMIT].strip("-_.")
