"""What keeps an entry from being offered, as far as that can be told without reading the volume."""

from agent.model.drive import Withheld
from agent.model.reasons import Reason, SkipReason
from agent.plan import rebuilding
from agent.plan.facts import VolumeFacts
from agent.plan.lookalikes import missing_lookalikes
from common.contract import names


def obstacle(facts: VolumeFacts) -> SkipReason | None:
    """What is wrong with the entry itself."""
    assert facts.entry
    if facts.entry.skip:
        return facts.entry.skip.reason
    if facts.entry.fault:
        return SkipReason.UNHEALTHY
    return SkipReason.OVERLAP if facts.overlaps else None


def withheld(facts: VolumeFacts) -> SkipReason | None:
    """What keeps a sound volume from being offered. It is still wiped, or held."""
    if facts.entry and facts.entry.withheld:
        return SkipReason.UNHEALTHY if facts.entry.withheld is Withheld.FAILING else SkipReason.CORDONED
    if facts.entry and facts.pv is None and facts.entry.storage_class in facts.snapshot.config.paused:
        return SkipReason.CONFIG_REJECTED
    if facts.entry and facts.entry.prepared and facts.entry.prepared.recovery_problem:
        return rebuilding.withheld(facts) or SkipReason.NO_RECOVERY_KEY
    return rebuilding.withheld(facts)


def key_problem(facts: VolumeFacts) -> str:
    return facts.entry.prepared.key_problem if facts.entry and facts.entry.prepared else ""


def is_a_slice(facts: VolumeFacts) -> bool:
    """The agent built it, so it keeps its marks, and any data on it is a tenant's."""
    return bool(facts.entry and facts.entry.prepared and facts.entry.prepared.slice)


def missing_in_cluster(facts: VolumeFacts) -> SkipReason | None:
    """What a PV for the entry could not be written without."""
    assert facts.entry
    if facts.entry.storage_class not in facts.snapshot.classes:
        return SkipReason.NO_STORAGE_CLASS
    return None if names.HOSTNAME in facts.snapshot.node.labels else SkipReason.NO_HOSTNAME


def class_removed(facts: VolumeFacts) -> bool:
    """Whether the PV's class has left the config, and no other class has taken its entry over."""
    if facts.pv is None or facts.pv.storage_class in facts.snapshot.config.classes:
        return False
    return facts.entry is None or (facts.entry.skip is not None and facts.entry.skip.reason is SkipReason.PATTERN)


def reason_to_hold_unknown_data(facts: VolumeFacts) -> Reason | None:
    """What this node alone can tell of a volume with unknown data."""
    settings, snapshot = facts.settings, facts.snapshot
    if is_a_slice(facts):
        return Reason.UNKNOWN_DATA_PREPARED
    if facts.shares_drive_with:
        return Reason.SHARES_DRIVE_WITH_DATA
    if missing_lookalikes(facts):
        return Reason.MAY_BE_MISSING_VOLUME
    if settings.shared:
        return Reason.UNKNOWN_DATA_SHARED
    if snapshot.lost_ledger:
        return Reason.UNKNOWN_DATA_LEDGER_LOST
    if settings.unknown_data == "Hold":
        return Reason.UNKNOWN_DATA_CLASS_HOLDS
    own = facts.volume and facts.volume.identity
    others = (record for identity, record in snapshot.history.volumes.items() if identity != own)
    if not settings.verify_disk_identity and any(record.path == facts.path for record in others):
        return Reason.UNKNOWN_DATA_PATH_REUSED
    return None
