"""Judges a drive's health log."""

from dataclasses import replace

from agent.model.drive import DriveRecord, HealthLog
from common.contract.conditions import Condition
from common.contract.drive import DriveHealth

WORN_AT = 80  # per cent of its rated endurance
_NEW_MEDIA_ERRORS = "it has new media errors (to accept them, cordon and uncordon it)"


def judged(record: DriveRecord, log: HealthLog) -> DriveRecord:
    """The messages have no readings in them, since each change costs a write."""
    accepted = min((count for count in (record.media_errors, log.media_errors) if count is not None), default=None)
    problems = [*log.warnings, *([_NEW_MEDIA_ERRORS] if (log.media_errors or 0) > (accepted or 0) else [])]
    if problems:
        health = Condition(DriveHealth.FAILING, ", and ".join(problems))
    elif log.hot:
        health = Condition(DriveHealth.HOT, "its temperature is outside its limits; check its cooling")
    elif log.worn_out or (log.endurance_used or 0) >= WORN_AT:
        health = Condition(DriveHealth.WORN, "most or all of its rated endurance is used; plan to replace it")
    else:
        health = Condition(DriveHealth.HEALTHY)
    return replace(record, health=health, media_errors=accepted)
