"""The fields that a PV takes from its StorageClass. A free PV follows the class, unless an operator edited them.

An annotation keeps what the class last gave, so that the two can be told apart.
"""

from common.contract import names
from common.contract.objects import StorageClass
from common.contract.volume import PersistentVolume
from common.kube.documents import Json


def annotations_for(storage_class: StorageClass, retain: bool) -> dict[str, str]:
    """For a new PV. With `retain` the annotation says Delete, so that the PV's Retain shows as an operator's."""
    policy = "Delete" if retain else storage_class.policy
    return {names.CLASS_POLICY: policy, names.CLASS_MOUNT_OPTIONS: _digest(storage_class.mount_options)}


def operator_retained(pv: PersistentVolume) -> bool:
    """Whether a free PV owes its policy Retain to an operator, who either set it or handed the volume on."""
    from_class = pv.annotations.get(names.CLASS_POLICY) == "Retain" and names.LAST_CLAIM not in pv.annotations
    return pv.policy == "Retain" and not from_class


def follow_class(pv: PersistentVolume, storage_class: StorageClass) -> tuple[Json, dict[str, str]]:
    """The changes to a free PV's spec, and its annotations."""
    spec: Json = {}
    # A PV from upstream or an earlier release has no annotations. It only ever follows towards Retain at first.
    policy = pv.annotations.get(names.CLASS_POLICY, "Delete" if pv.policy == "Delete" else storage_class.policy)
    options = pv.annotations.get(names.CLASS_MOUNT_OPTIONS, _digest(storage_class.mount_options))
    if pv.policy == policy != storage_class.policy and names.LAST_CLAIM not in pv.annotations:
        policy = spec["persistentVolumeReclaimPolicy"] = storage_class.policy
    if _digest(pv.mount_options) == options != _digest(storage_class.mount_options):
        options, spec["mountOptions"] = _digest(storage_class.mount_options), list(storage_class.mount_options)
    return spec, {names.CLASS_POLICY: policy, names.CLASS_MOUNT_OPTIONS: options}


def _digest(mount_options: tuple[str, ...]) -> str:
    return names.digest(*mount_options)[:8]
