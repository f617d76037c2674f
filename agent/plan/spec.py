"""The fields of a PV that come from the config and can only change by replacing the PV."""

import json

from agent.plan.facts import VolumeFacts
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.documents import Json


def immutable_fields(facts: VolumeFacts) -> Json:
    """The keys are the words that people are shown, and go into the hash."""
    assert facts.entry
    settings, hostname = facts.settings, facts.snapshot.node.labels[names.HOSTNAME]
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [hostname]}]}
    return {
        "class": facts.entry.storage_class,
        "volumeMode": settings.volume_mode,
        "accessMode": [settings.access_mode],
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
