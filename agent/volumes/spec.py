"""The fields that a PV takes from the config and from its StorageClass.

Those from the config can only change by replacing the PV. A free PV follows its StorageClass unless an operator has
edited that field, so an annotation keeps what the class last gave.
"""

import json

from agent.volumes.eligibility import order_of
from agent.volumes.facts import VolumeFacts
from common.contract import names
from common.contract.objects import StorageClass
from common.contract.stamp import claim_in, stamp_on
from common.contract.volume import PersistentVolume
from common.kube.documents import Json


def immutable_fields(facts: VolumeFacts) -> Json:
    """The keys appear in messages and go into `spec_hash`, so renaming one changes the hash of every PV."""
    assert facts.entry
    settings, hostname = facts.settings, facts.snapshot.node.labels[names.HOSTNAME]
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [hostname]}]}
    order = order_of(facts)
    return {
        "class": facts.entry.storage_class,
        "volumeMode": order.mode if order else settings.volume_mode,
        "accessMode": [order.access_mode if order else settings.access_mode],
        "fsType": settings.fs_type,
        "node affinity": [here, *(term.encode() for term in settings.selector)],
    }


def spec_hash(fields: Json) -> str:
    """A PV keeps the hash of what was asked for, so that a webhook that alters a field causes no endless replacing."""
    return names.digest(json.dumps(fields, sort_keys=True))[:16]


def outdated_field(facts: VolumeFacts, pv: PersistentVolume) -> str:
    """The first field that differs from the config, or nothing."""
    wanted = immutable_fields(facts)
    if pv.annotations.get(names.SPEC_HASH) == spec_hash(wanted):
        return ""
    actual = (pv.storage_class, pv.mode, list(pv.access_modes), pv.fs_type, list(pv.terms))
    return next((field for (field, value), has in zip(wanted.items(), actual, strict=True) if value != has), "")


def annotations_for(storage_class: StorageClass, retain: bool) -> dict[str, str]:
    """For a new PV. With `retain` the annotation says Delete, so that the PV's Retain shows as an operator's."""
    policy = "Delete" if retain else storage_class.policy
    return {names.CLASS_POLICY: policy, names.CLASS_MOUNT_OPTIONS: _digest(storage_class.mount_options)}


def operator_retained(pv: PersistentVolume) -> bool:
    """Whether a free PV owes its policy Retain to an operator, who either set it or handed the volume on."""
    from_class = pv.annotations.get(names.CLASS_POLICY) == "Retain" and not claim_in(stamp_on(pv))
    return pv.policy == "Retain" and not from_class


def follow_class(
    pv: PersistentVolume, storage_class: StorageClass, may_change_policy: bool
) -> tuple[Json, dict[str, str]]:
    """The changes to a free PV's spec, and its annotations."""
    spec: Json = {}
    # A PV from upstream or an earlier release lacks these annotations. Its policy may then follow the class from Delete
    # to Retain, but not from Retain to Delete, which could undo an operator's choice.
    policy = pv.annotations.get(names.CLASS_POLICY, "Delete" if pv.policy == "Delete" else storage_class.policy)
    options = pv.annotations.get(names.CLASS_MOUNT_OPTIONS, _digest(storage_class.mount_options))
    if pv.policy == policy != storage_class.policy and not claim_in(stamp_on(pv)) and may_change_policy:
        policy = spec["persistentVolumeReclaimPolicy"] = storage_class.policy
    if _digest(pv.mount_options) == options != _digest(storage_class.mount_options):
        options, spec["mountOptions"] = _digest(storage_class.mount_options), list(storage_class.mount_options)
    return spec, {names.CLASS_POLICY: policy, names.CLASS_MOUNT_OPTIONS: options}


def _digest(mount_options: tuple[str, ...]) -> str:
    return names.digest(*mount_options)[:8]
