"""What keeps a drive's volumes from being offered. Nothing here has effects."""

from collections.abc import Iterable, Iterator

from common.contract.drive import DriveHealth, DriveState, Erasure, LocalDrive, readable_size
from kubectl_localpv.classify.finding import Finding, finding
from kubectl_localpv.text import Kubectl, listing

_OUT_OF_SERVICE = (DriveState.CORDONED, DriveState.RETIRING, DriveState.ERASING, DriveState.RETIRED)
_IN_USE = (DriveState.SERVING, DriveState.CORDONED, DriveState.RETIRING)


def describe(drive: LocalDrive) -> str:
    """With all that someone needs to find it in a rack."""
    status = drive.status
    details = (status.device, status.model, status.serial and f"serial {status.serial}", readable_size(status.size))
    return f"{drive.name} ({', '.join(filter(None, details))}) on {status.node}"


def describe_erasure(erasure: Erasure) -> str:
    scope = f"only {listing(erasure.partitions)}" if erasure.partitions else "all of it"
    return f"{scope} was erased by {erasure.method} at {erasure.time}, and {erasure.bytes_verified} bytes read as zero"


def offers_nothing(drive: LocalDrive) -> bool:
    """Whether the agent would offer volumes of it, were it sound, attached and in service."""
    status = drive.status
    unfit = status.state in (*_OUT_OF_SERVICE, DriveState.MISSING) or status.health.code == DriveHealth.FAILING
    return status.served and unfit


def under_a_volume(drives: Iterable[LocalDrive], kubectl: Kubectl) -> Iterator[Finding]:
    """The findings that a PV's own health report does not give."""
    for drive in drives:
        if drive.status.state in _OUT_OF_SERVICE:
            yield _out_of_service(drive, kubectl)
        if drive.status.health.code in (DriveHealth.WORN, DriveHealth.HOT) and drive.status.state in _IN_USE:
            yield _wearing(drive, kubectl)


def diagnose(drive: LocalDrive, kubectl: Kubectl) -> list[Finding]:
    """There are no findings for a sound drive that serves its volumes."""
    status, target = drive.status, f"drive/{drive.name}"
    found = list(under_a_volume([drive], kubectl))
    if status.state == DriveState.MISSING:
        remedy = ("Attach it again. Or, if it is gone for good", kubectl("localpv", "forget", target))
        if status.volumes:
            look = kubectl("localpv", "explain", *(f"pv/{name}" for name in status.volumes))
            remedy = ("Attach it again. If it is gone for good, this says how to give up its volumes", look)
        found.append(finding("DriveMissing", f"The drive {describe(drive)} has gone.", remedy))
    if status.health.code == DriveHealth.FAILING and not drive.spec.retire:
        message = f"The drive {describe(drive)} is failing, so its volumes are not offered: {status.health.message}"
        found.append(finding("DriveFailing", message, ("To take it out", kubectl("localpv", "retire", target))))
    if not found and status.reason:
        look = kubectl("localpv", "drives", "--node", status.node, "-o", "wide")
        message = f"The drive {describe(drive)} has no PV: {status.reason}"
        found.append(finding("DriveUnused", message, ("Remove that cause if you want it used. To check again", look)))
    return found


def _out_of_service(drive: LocalDrive, kubectl: Kubectl) -> Finding:
    status, target = drive.status, f"drive/{drive.name}"
    message = f"The drive {describe(drive)} is {status.state.lower()}, so its volumes are not offered"
    detail = status.reason or (describe_erasure(status.erasure) if status.erasure else "")
    remedies = [("To put it back in service", kubectl("localpv", "uncordon", target))]
    if status.claims:
        remedies.append(("Or, to move its claims off it with their data", kubectl("localpv", "move", target)))
    if status.state == DriveState.RETIRED:
        remedies.append(("Or, once it has left the node", kubectl("localpv", "forget", target)))
    elif status.state != DriveState.CORDONED:
        remedies.append(("Or, to wait until it is retired", kubectl("localpv", "retire", target, "--wait")))
    return finding(f"Drive{status.state}", f"{message}: {detail}" if detail else f"{message}.", *remedies)


def _wearing(drive: LocalDrive, kubectl: Kubectl) -> Finding:
    health = drive.status.health
    remedy = ("Plan to replace it. To move its claims off it", kubectl("localpv", "move", f"drive/{drive.name}"))
    if health.code == DriveHealth.HOT:
        remedy = ("Check the node's cooling. To check again", kubectl("localpv", "explain", f"drive/{drive.name}"))
    message = f"The drive {describe(drive)} still works, but is {health.code.lower()}: {health.message}"
    return finding(f"Drive{health.code}", message, remedy)
