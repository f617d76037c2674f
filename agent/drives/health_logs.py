"""Reads each drive's own health log: by ioctl from an NVMe drive, and through smartctl from a SATA or SAS one."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial

from agent.drives.record import WORN_AT, AttachedDrive, HealthLog
from agent.host import tools
from agent.host.identify import opened
from agent.host.nvme import Nvme
from common.kube.documents import Json
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks

_HEALTH_PAGE = 0x02
_LOW_SPARE, _TEMPERATURE, _RELIABILITY_DEGRADED = 0x01, 0x02, 0x04
_CRITICAL_WARNINGS = {
    _LOW_SPARE: "its spare capacity is below its threshold",
    _RELIABILITY_DEGRADED: "media errors or an internal error have degraded its reliability",
    0x08: "it has made itself read-only",
    0x10: "its protection against power loss has failed",
    0xE0: "it reports a critical warning",
}
# Vendors give the number of an ATA attribute different meanings, so each is matched with its name from smartctl.
_UNCORRECTABLE = re.compile(r"(187|198) .*(Unc|_UE).*")
_LIFE_LEFT = re.compile(
    r"\d+ (Wear_Leveling_Count|SSD_Life_Left|Percent_Lifetime_(Remain|Used)|Perc_Rated_Life_(Remain|Used)"
    r"|Percent_Life_Remaining|Remaining_Lifetime_Perc)|233 Media_Wearout_Indicator"
)
_RAW_LIFE_LEFT = ("SSD_Life_Left", "Remaining_Lifetime_Perc")
_ENDURANCE_STATISTIC = (7, 8)  # its page and its offset among the ATA device statistics
_SCSI_TEMPERATURE = {(0x0B, qualifier) for qualifier in (0x01, 0x0A, 0x0B, 0x0C, 0x0D)}  # additional sense codes
_SMARTCTL = ("smartctl", "--json", "--health", "--attributes", "--log=error", "--log=ssd", "--nocheck=standby")
SMARTCTL_PATIENCE = 60.0


class HealthLogs:
    def __init__(self, clock: Clock, period: float, wake: Callable[[], None]) -> None:
        self.latest: Mapping[str, HealthLog] = {}  # by the drive's name. It is replaced only when a log has changed
        self._clock = clock
        self._period = period
        self._tasks: Tasks[str, HealthLog | None] = Tasks(clock, wake, good_for=period)
        self._asked: dict[str, float] = {}

    def refresh(self, drives: Mapping[str, AttachedDrive]) -> None:
        """A drive that does not answer, or is asleep, keeps its last log."""
        now = self._clock.monotonic()
        self._asked = {name: at for name, at in self._asked.items() if name in drives and now - at < self._period}
        due = {name: partial(read_health_log, drive) for name, drive in drives.items() if name not in self._asked}
        logs = {name: log for name, log in self.latest.items() if name in drives}
        for name, result in self._tasks.run(due).items():
            if not isinstance(result, Late):
                self._asked[name] = now
            if isinstance(result, HealthLog):
                logs[name] = result
        self.latest = logs if logs != self.latest else self.latest


def read_health_log(drive: AttachedDrive) -> HealthLog | None:
    """None if the drive tells nothing, or is asleep. Raises OSError if it cannot be asked."""
    if drive.drive.kind == "nvme":
        with opened(drive.node, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            return from_nvme(Nvme(descriptor).log(_HEALTH_PAGE))
    if drive.drive.kind != "scsi":
        return None
    try:
        # Its exit status is a mask of findings, which the JSON has too.
        answer = tools.run(*_SMARTCTL, drive.node, timeout=SMARTCTL_PATIENCE, failure_is_an_answer=True)
        return from_smartctl(json.loads(answer))
    except ValueError as error:
        raise OSError(0, f"smartctl gave no answer: {error}") from None
    except tools.ToolFailed as error:
        return HealthLog(unanswered=str(error))


def from_nvme(page: bytes) -> HealthLog | None:
    """Many virtual drives answer with a page of zeroes."""
    if not any(page):
        return None
    critical, kelvin, spare, threshold, used = page[0], int.from_bytes(page[1:3], "little"), *page[3:6]
    critical |= _LOW_SPARE if spare < threshold else 0
    if used >= WORN_AT:  # most drives also raise this warning when their rated endurance runs out
        critical &= ~_RELIABILITY_DEGRADED
    return HealthLog(
        warnings=tuple(text for bits, text in _CRITICAL_WARNINGS.items() if critical & bits),
        hot=bool(critical & _TEMPERATURE),
        temperature=kelvin - 273 if kelvin else None,
        spare=spare if spare or threshold else None,
        endurance_used=used,
        media_errors=int.from_bytes(page[160:176], "little"),
    )


def from_smartctl(report: Json) -> HealthLog | None:
    if "smart_status" not in report:
        return None
    attributes = report.get("ata_smart_attributes", {}).get("table", ())
    errors = [row["raw"]["value"] for row in attributes if _UNCORRECTABLE.fullmatch(_title(row))]
    errors += [row.get("total_uncorrected_errors", 0) for row in report.get("scsi_error_counter_log", {}).values()]
    spare, threshold = (report.get("spare_available", {}).get(f"{key}_percent") for key in ("current", "threshold"))
    status = report["smart_status"]
    failing_now = [row.get("name", "") for row in attributes if row.get("when_failed") == "now"]
    sense = status.get("scsi", {}).get("asc"), status.get("scsi", {}).get("ascq")
    hot = sense in _SCSI_TEMPERATURE or any("temperature" in name.lower() for name in failing_now)
    only_hot = hot and all("temperature" in name.lower() for name in failing_now)
    warnings = [] if status.get("passed", True) or only_hot else ["it predicts its own failure"]
    warnings += [_CRITICAL_WARNINGS[_LOW_SPARE]] if spare is not None and spare < (threshold or 0) else []
    return HealthLog(
        warnings=tuple(warnings),
        hot=hot,
        temperature=report.get("temperature", {}).get("current") or None,
        spare=spare,
        endurance_used=_endurance_used(report),
        media_errors=sum(errors) if errors else None,
    )


def _endurance_used(report: Json) -> int | None:
    """In per cent. The standard statistics come first, and then the attributes that vendors use for wear."""
    readings = [
        row.get("value")
        for page in report.get("ata_device_statistics", {}).get("pages", ())
        for row in page.get("table", ())
        if (page["number"], row["offset"]) == _ENDURANCE_STATISTIC
    ]
    readings.append(report.get("scsi_percentage_used_endurance_indicator"))
    attributes = report.get("ata_smart_attributes", {}).get("table", ())
    left = [_life_left(row) for row in attributes if _LIFE_LEFT.fullmatch(_title(row))]
    readings.append(max((100 - each for each in left if 1 <= each <= 100), default=None))
    return next((each for each in readings if each is not None), None)


def _life_left(attribute: Json) -> int:
    """The normalised value counts down from 100, except on drives that set no threshold and count in the raw value."""
    raw = attribute["raw"]["value"]
    counts_in_raw = attribute["name"] in _RAW_LIFE_LEFT and not attribute.get("thresh") and 1 <= raw <= 100
    return int(raw if counts_in_raw else attribute.get("value", 0))


def _title(attribute: Json) -> str:
    return f"{attribute['id']} {attribute.get('name', '')}"
