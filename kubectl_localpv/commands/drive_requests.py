"""`cordon`, `uncordon`, `retire` and `forget`: each writes the spec of some drives, and reports the agents' answers."""

from collections.abc import Callable, Sequence

from common.contract.drive import DriveSpec, DriveState, LocalDrive
from common.kube.errors import Unavailable
from common.runtime.errors import UsageError
from kubectl_localpv.apply import patch_drive
from kubectl_localpv.classify import drive_requests as requests
from kubectl_localpv.classify.drive import describe, describe_erasure
from kubectl_localpv.model.subject import Kind, Subject
from kubectl_localpv.observe.drives import read_drives
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing

ANSWER_PATIENCE = 10.0  # A running agent answers within a second.
_FIRST_POLL, _LONGEST_POLL = 0.1, 2.0
_NO_DRIVE = {
    Kind.DRIVE: "there is no drive {}",
    Kind.VOLUME: "no drive has or had the PV {}",
    Kind.NODE: "no agent serves a drive on a node {}",
}


def cordon(session: Session, targets: Sequence[Subject]) -> None:
    for drive in _ask(session, _resolve(session, targets), requests.cordoned):
        _report(session, drive)


def uncordon(session: Session, targets: Sequence[Subject]) -> None:
    drives = _resolve(session, targets)
    for drive in drives:
        if drive.status.state == DriveState.ERASING:
            session.terminal.warn(f"Warning: the erase of {drive.name} is stopped, and what it has erased is gone")
    answers = _ask(session, drives, requests.uncordoned)
    _print_dropped_records(session, drives)
    for drive in answers:
        _report(session, drive)


def retire(session: Session, targets: Sequence[Subject], erase: bool, wait: bool, timeout: float) -> None:
    drives = _resolve(session, targets)
    if erase:
        _confirm_erase(session, drives)
    drives = _ask(session, drives, requests.erased if erase else requests.retired)
    for drive in drives:
        _report(session, drive)
    if wait:
        drives = _wait_until_retired(session, drives, timeout)
    asked = (drive for drive in drives if erase or (wait and drive.spec.erase))
    if refusals := [f"{d.name} is not erased: {why}" for d in asked if (why := requests.why_not_erased(d))]:
        raise UsageError("; ".join(refusals))


def forget(session: Session, targets: Sequence[Subject]) -> None:
    drives: dict[str, LocalDrive] = {}
    for target in targets:
        # A node stands for those of its drives that can be forgotten.
        reached = _resolve(session, [target])
        if not (fit := [drive for drive in reached if not requests.against_forgetting(drive)]):
            raise UsageError(f"nothing was changed: {'; '.join(map(requests.against_forgetting, reached))}")
        drives |= {drive.name: drive for drive in fit}
    for drive in drives.values():
        patch_drive(session.api, drive, requests.forgotten(drive))
    _print_dropped_records(session, list(drives.values()))
    uids = {drive.uid for drive in drives.values()}
    left = _poll(session, list(drives.values()), lambda now: not uids & {drive.uid for drive in now}, ANSWER_PATIENCE)
    for drive in drives.values():
        if drive.uid in {each.uid for each in left}:
            _warn_of_silence(session, drive)
        else:
            session.terminal.say(f"{drive.name} is forgotten")


def _resolve(session: Session, targets: Sequence[Subject]) -> list[LocalDrive]:
    found: dict[str, LocalDrive] = {}
    for target in targets:
        nodes = [target.name] if target.kind is Kind.NODE else []
        with session.needing_drives():
            candidates = read_drives(session.api, nodes, target.name if target.kind is Kind.DRIVE else "")
        if not (reached := requests.reached_by(target, candidates)):
            problem = _NO_DRIVE[target.kind or Kind.DRIVE].format(target.name)
            raise UsageError(f"nothing was changed: {problem}; see {session.kubectl('localpv', 'drives')}")
        found |= {drive.name: drive for drive in reached}
    return list(found.values())


def _confirm_erase(session: Session, drives: Sequence[LocalDrive]) -> None:
    if foreign := [drive.name for drive in drives if not drive.status.served]:
        raise UsageError(f"nothing was changed: the agent has never served {listing(foreign)}, so erase it by hand")
    due = [drive for drive in drives if requests.erased(drive) != drive.spec]
    for drive in due:
        once = f", once these claims are gone: {', '.join(drive.status.claims)}" if drive.status.claims else ""
        session.terminal.say(f"To be erased: {describe(drive)}{once}")
    if due:
        session.confirm(f"Destroy all data on {listing([drive.name for drive in due])}?")


def _ask(session: Session, drives: Sequence[LocalDrive], spec: Callable[[LocalDrive], DriveSpec]) -> list[LocalDrive]:
    """Returns the drives once their agents have answered, so that the next command of a script sees the effect."""
    for drive in drives:
        patch_drive(session.api, drive, spec(drive))
    return _poll(session, drives, lambda now: all(map(requests.is_answered, now)), ANSWER_PATIENCE)


def _poll(
    session: Session, drives: Sequence[LocalDrive], done: Callable[[Sequence[LocalDrive]], bool], timeout: float
) -> list[LocalDrive]:
    """Those of the drives that are still listed when `done` holds or the time is up. A timeout of 0 is none."""
    clock, names = session.api.clock, {drive.name for drive in drives}
    nodes = {drive.status.node for drive in drives}
    began, pause, warned = clock.monotonic(), _FIRST_POLL, False
    while True:
        late = bool(timeout) and clock.monotonic() - began >= timeout
        try:
            with session.needing_drives():
                now = [d for d in read_drives(session.api, nodes if all(nodes) else ()) if d.name in names]
            if done(now) or late:
                return now
        except Unavailable as error:  # An erase takes hours, and an API server may restart meanwhile.
            if late:
                raise
            if not warned:
                session.terminal.warn(f"Warning: {error}; trying again")
            warned = True
        clock.sleep(pause)
        pause = min(pause * 1.3, _LONGEST_POLL)


def _wait_until_retired(session: Session, drives: Sequence[LocalDrive], timeout: float) -> list[LocalDrive]:
    reported = {drive.name: _news(drive) for drive in drives}

    def has_ended(drive: LocalDrive) -> bool:
        return requests.is_retired(drive) or bool(drive.spec.erase and requests.why_not_erased(drive))

    def done(now: Sequence[LocalDrive]) -> bool:
        if lost := sorted(reported.keys() - {drive.name for drive in now if drive.spec.retire}):
            raise UsageError(f"{listing(lost)} was uncordoned, forgotten or deleted meanwhile")
        for drive in now:
            if requests.is_answered(drive) and reported[drive.name] != _news(drive):
                reported[drive.name] = _news(drive)
                _report(session, drive)
        return all(map(has_ended, now))

    drives = _poll(session, drives, done, timeout)
    if left := [drive.name for drive in drives if not has_ended(drive)]:
        raise UsageError(f"{listing(left)} is not retired after {timeout:g}s; the request stands, so run this again")
    return drives


def _news(drive: LocalDrive) -> object:
    return requests.is_answered(drive), drive.status.state, drive.status.reason, drive.status.claims


def _report(session: Session, drive: LocalDrive) -> None:
    status = drive.status
    if requests.is_answered(drive):
        detail = describe_erasure(status.erasure) if status.erasure else status.reason
        session.terminal.say(f"{drive.name} is {status.state}{detail and ': '}{detail}")
    else:
        _warn_of_silence(session, drive)
    if status.claims and drive.spec.out_of_service:
        session.terminal.say(f"  Claims that are still on it: {', '.join(status.claims)}")
        if status.state != DriveState.MISSING:
            move = session.kubectl("localpv", "move", f"drive/{drive.name}")
            session.terminal.say(f"  To move them with their data: {move}")


def _warn_of_silence(session: Session, drive: LocalDrive) -> None:
    look = session.kubectl("localpv", "explain", f"node/{drive.status.node}")
    session.terminal.warn(f"Warning: the request for {drive.name} is stored, but no agent has acted on it; see {look}")


def _print_dropped_records(session: Session, drives: Sequence[LocalDrive]) -> None:
    for drive in drives:
        if erasure := drive.status.erasure:
            session.terminal.say(f"This record is dropped: of {describe(drive)}, {describe_erasure(erasure)}")
