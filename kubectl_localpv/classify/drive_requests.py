"""Which drives a target stands for, what each command asks of one, and how that has ended. Nothing here has effects."""

from collections.abc import Sequence
from dataclasses import replace

from common.contract.drive import DriveSpec, DriveState, LocalDrive
from kubectl_localpv.model.subject import Kind, Subject
from kubectl_localpv.text import listing


def reached_by(target: Subject, drives: Sequence[LocalDrive]) -> list[LocalDrive]:
    match target.kind:
        case Kind.NODE:
            on_node = (drive for drive in drives if drive.status.node == target.name)
            return [drive for drive in on_node if drive.status.served and drive.status.state != DriveState.UNUSED]
        case Kind.VOLUME:
            # A new drive at the same path gets the same PV name, so the PV that exists outranks the withdrawn one.
            present = [drive for drive in drives if target.name in drive.status.volumes]
            return present or [drive for drive in drives if target.name in drive.status.withdrawn_volumes]
        case _:
            return [drive for drive in drives if drive.name == target.name]


def cordoned(drive: LocalDrive) -> DriveSpec:
    return drive.spec if drive.spec.out_of_service else DriveSpec(cordoned=True)


def uncordoned(drive: LocalDrive) -> DriveSpec:
    return DriveSpec() if drive.spec.out_of_service else drive.spec


def retired(drive: LocalDrive) -> DriveSpec:
    """An `erase` that lay idle in the spec is dropped, because `retire` would set it off with no question asked."""
    return drive.spec if drive.spec.retire else DriveSpec(retire=True)


def erased(drive: LocalDrive) -> DriveSpec:
    return drive.spec if is_erased(drive) else DriveSpec(retire=True, erase=drive.status.token)


def forgotten(drive: LocalDrive) -> DriveSpec:
    return replace(drive.spec, forget=drive.status.token)


def is_answered(drive: LocalDrive) -> bool:
    """Whether its status follows from its present spec."""
    return drive.status.observed_generation == drive.generation


def is_erased(drive: LocalDrive) -> bool:
    erasure = drive.status.erasure
    return is_retired(drive) and erasure is not None and erasure.token == drive.spec.erase


def is_retired(drive: LocalDrive) -> bool:
    return is_answered(drive) and drive.spec.retire and drive.status.state == DriveState.RETIRED


def why_not_erased(drive: LocalDrive) -> str:
    """For a drive that was asked to be erased. It is empty if that is done, or may yet be done by waiting."""
    status = drive.status
    if is_retired(drive) and not is_erased(drive):
        return status.reason.removeprefix("it is not erased: ") or "the request was withdrawn"
    if is_answered(drive) and status.state == DriveState.MISSING:
        return "it is missing, and is erased only if it is attached again"
    return ""


def against_forgetting(drive: LocalDrive) -> str:
    status = drive.status
    if status.state not in (DriveState.MISSING, DriveState.RETIRED):
        return f"{drive.name} is {status.state or 'new'}, and only a missing or retired drive can be forgotten"
    if status.volumes:
        return f"{drive.name} still has {listing(status.volumes)}, for which kubectl localpv explain gives the way out"
    return ""
