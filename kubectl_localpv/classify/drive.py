"""What keeps a drive's volumes from being offered. Nothing here has effects."""

from collections.abc import Iterable

from common.contract.drive import DriveHealth, DriveState, Erasure, LocalDrive, readable_size
from kubectl_localpv.classify.finding import Finding, finding
from kubectl_localpv.text import Kubectl, listing

_OUT_OF_SERVICE = (DriveState.CORDONED, DriveState.RETIRING, DriveState.ERASING, DriveState.RETIRED)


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


def out_of_service(drives: Iterable[LocalDrive], kubectl: Kubectl) -> list[Finding]:
    """The findings that a PV's own health report does not give."""
    return [_out_of_service(drive, kubectl) for drive in drives if drive.status.state in _OUT_OF_SERVICE]


def diagnose(drive: LocalDrive, kubectl: Kubectl) -> list[Finding]:
    """There are no findings for a sound drive that serves its volumes."""
    status, target = drive.status, f"drive/{drive.name}"
    found = out_of_service([drive], kubectl)
    if status.state == DriveState.MISSING:
        remedy = ("Attach it again. Or, if it is gone for good", kubectl("localpv", "forget", target))
        if status.volumes:
            look = kubectl("localpv", "explain", *(f"pv/{name}" for name in status.volumes))
            remedy = ("Attach it again. Or, if it is gone for good, give up its volumes as this says", look)
        found.append(finding("DriveMissing", f"The drive {describe(drive)} has gone.", remedy))
    if status.health.code == DriveHealth.FAILING and not drive.spec.retire:
        message = f"The drive {describe(drive)} is failing, so its volumes are not offered: {status.health.message}"
        found.append(finding("DriveFailing", message, ("To take it out", kubectl("localpv", "retire", target))))
    if not found and status.reason:
        look = kubectl("localpv", "drives", "--node", status.node, "-o", "wide")
        message = f"The drive {describe(drive)} has no PV: {status.reason}"
        found.append(finding("DriveUnused", message, ("Remove that cause if you want it used. To look again", look)))
    return found


def _out_of_service(drive: LocalDrive, kubectl: Kubectl) -> Finding:
    status, target = drive.status, f"drive/{drive.name}"
    message = f"The drive {describe(drive)} is {status.state.lower()}, so its volumes are not offered"
    detail = status.reason or (describe_erasure(status.erasure) if status.erasure else "")
    remedies = [("To put it back in service", kubectl("localpv", "uncordon", target))]
    if status.state == DriveState.RETIRED:
        remedies.append(("Or, once it has left the node", kubectl("localpv", "forget", target)))
    elif status.state != DriveState.CORDONED:
        remedies.append(("Or, to wait until it is retired", kubectl("localpv", "retire", target, "--wait")))
    return finding(f"Drive{status.state}", f"{message}: {detail}" if detail else f"{message}.", *remedies)
