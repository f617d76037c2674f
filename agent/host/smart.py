"""A drive's own health log: by ioctl from an NVMe drive, and through smartctl from a SATA or SAS one."""

import json
import os

from agent.drives.record import AttachedDrive, HealthLog
from agent.host import tools
from agent.host.identify import opened
from agent.host.nvme import Nvme
from common.kube.documents import Json

_HEALTH_PAGE = 0x02
_LOW_SPARE, _TEMPERATURE = 0x01, 0x02
_RELIABILITY_DEGRADED = 0x04  # most drives set this when their rated endurance is used up
_CRITICAL_WARNINGS = {
    _LOW_SPARE: "its spare capacity is below its threshold",
    0x08: "it has made itself read-only",
    0x10: "its protection against power loss has failed",
    0xE0: "it reports a critical warning",
}
_UNCORRECTABLE = (187, 198)  # the ATA attributes Reported_Uncorrect and Offline_Uncorrectable
_SCSI_TEMPERATURE = {(0x0B, qualifier) for qualifier in (0x01, 0x0A, 0x0B, 0x0C, 0x0D)}  # additional sense codes
_SMARTCTL = ("smartctl", "--json", "--health", "--attributes", "--log=error", "--nocheck=standby")
SMARTCTL_PATIENCE = 60.0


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
    return HealthLog(
        warnings=tuple(text for bits, text in _CRITICAL_WARNINGS.items() if critical & bits),
        hot=bool(critical & _TEMPERATURE),
        worn_out=bool(critical & _RELIABILITY_DEGRADED),
        temperature=kelvin - 273 if kelvin else None,
        spare=spare if spare or threshold else None,
        endurance_used=used,
        media_errors=int.from_bytes(page[160:176], "little"),
    )


def from_smartctl(report: Json) -> HealthLog | None:
    if "smart_status" not in report:
        return None
    attributes = report.get("ata_smart_attributes", {}).get("table", ())
    errors = [row["raw"]["value"] for row in attributes if row["id"] in _UNCORRECTABLE]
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
        endurance_used=report.get("endurance_used", {}).get(
            "current_percent", report.get("scsi_percentage_used_endurance_indicator")
        ),
        media_errors=sum(errors) if errors else None,
    )
