"""Which installation writes a LocalDrive, when several run on one node and all of them see its drive.

The object's annotation names that installation. It goes to whichever has PVs on the drive. The others only obey the
object's cordon.
"""

from collections.abc import Iterable
from dataclasses import replace

from agent.model.drive import DriveRecord
from agent.model.naming import mark_label, stands_for_any
from agent.model.volume import Marks
from agent.plan.drives.usage import Usage
from common.contract.drive import LocalDrive
from common.contract.volume import PersistentVolume


def lying_on(marks: Marks, found: LocalDrive | None, pvs: Iterable[PersistentVolume]) -> list[PersistentVolume]:
    """Those that stand for one of the drive's marks, or that its object lists."""
    labels, listed = set(map(mark_label, marks)), found.status.volumes if found else ()
    return sorted((pv for pv in pvs if stands_for_any(pv, labels) or pv.name in listed), key=lambda pv: pv.name)


def is_anothers(installation: str, found: LocalDrive) -> bool:
    return found.installation not in ("", installation)


def may_write(installation: str, found: LocalDrive | None, usage: Usage, others_serve_it: bool) -> bool:
    if found is None or not is_anothers(installation, found):
        return bool(usage.pvs) or not others_serve_it
    if others_serve_it:
        return False
    # With no PV on it, its installation may have been uninstalled. One that is at work answers each request.
    unanswered, never_served = found.status.observed_generation != found.generation, not found.status.served
    if usage.pvs or (usage.steps and (unanswered or never_served)):
        return True
    return never_served and (unanswered or bool(usage.record.volumes))


def given_up(usage: Usage) -> DriveRecord:
    """The record of a drive that others serve. What this agent once served on it no longer allows it an erase."""
    with_data = [identity for identity, record in usage.volumes.items() if record.has_data]
    return usage.record if usage.pvs else replace(usage.record, volumes=dict.fromkeys(with_data, ()))


def obeying(record: DriveRecord, found: LocalDrive) -> DriveRecord:
    """The record of a drive whose object another installation writes. An erase is that one's to do."""
    spec = replace(found.spec, erase="", forget="")
    return replace(record, spec=spec, uid=found.uid, generation=found.generation, erasure=None)
