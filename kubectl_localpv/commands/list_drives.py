"""`drives`: one line for each drive that an agent can see or misses."""

from collections.abc import Collection, Iterable

from common.contract.drive import DriveHealth, LocalDrive, readable_size
from common.kube.documents import Json
from kubectl_localpv.classify.drive import describe_erasure, offers_nothing
from kubectl_localpv.model.holder import Liveness
from kubectl_localpv.observe.agents import read_agents_if_allowed
from kubectl_localpv.observe.drives import read_drives, read_drives_if_possible
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS
from kubectl_localpv.text import listing

_COLUMNS = ["NAME", "NODE", "DEVICE", "SIZE", "STATE", "HEALTH", "VOLUMES"]
_WIDE_COLUMNS = [*_COLUMNS, "CLASSES", "CLAIMS", "MODEL", "SERIAL"]


def show_drives(session: Session, nodes: Collection[str], classes: Collection[str], form: str, header: bool) -> None:
    with session.needing_drives():
        drives = [drive for drive in read_drives(session.api, nodes) if _is_of(classes, drive)]
    old = mention_old_reports(session, map(_place, drives))
    if form in DOCUMENT_FORMS:
        items = [_item(drive) | {"reportIsOld": old[_place(drive)]} for drive in drives]
        session.terminal.document({"items": items}, form)
        return
    wide = form == "wide"
    rows = [_cells(drive, wide) for drive in drives]
    session.terminal.table("drives", [*(_WIDE_COLUMNS if wide else _COLUMNS), "REASON"], rows, header)


def mention_old_reports(session: Session, places: Iterable[tuple[str, str]]) -> dict[tuple[str, str], bool | None]:
    """Warns of the nodes that have no live agent for a class. Returns for each pair whether that is so, if known."""
    old: dict[tuple[str, str], bool | None] = dict.fromkeys(places)
    if not old or (agents := read_agents_if_allowed(session.api, session.terminal.warn)) is None:
        return old
    liveness = Liveness(agents)
    old = {place: not liveness.of(*place) for place in old}
    if nodes := sorted({node for (node, _), is_old in old.items() if is_old}):
        look = session.kubectl("localpv", "status")
        session.terminal.warn(
            f"Warning: no agent is live on {listing(nodes, 3)}, so the reports from there are old; see {look}"
        )
    return old


def _place(drive: LocalDrive) -> tuple[str, str]:
    return drive.status.node, next(iter(drive.status.classes), "")


def mention_withdrawn(session: Session, nodes: Collection[str], classes: Collection[str]) -> None:
    """A table of volumes has no line for those that are withdrawn, so it would hide a dead spare."""
    drives = read_drives_if_possible(session.api, nodes)
    if idle := [f"{d.name} ({_why_idle(d)})" for d in drives if offers_nothing(d) and _is_of(classes, d)]:
        look = session.kubectl("localpv", "drives")
        session.terminal.warn(f"Warning: no volume is offered on {listing(idle, 3)}; see {look}")


def _why_idle(drive: LocalDrive) -> str:
    return DriveHealth.FAILING if drive.status.health.code == DriveHealth.FAILING else drive.status.state


def _is_of(classes: Collection[str], drive: LocalDrive) -> bool:
    return not classes or any(name in classes for name in drive.status.classes)


def _item(drive: LocalDrive) -> Json:
    status = drive.status
    return {
        "name": drive.name,
        "node": status.node,
        "device": status.device,
        "model": status.model,
        "serial": status.serial,
        "sizeBytes": status.size,
        "state": status.state,
        "reason": status.reason,
        "health": status.health.code,
        "healthMessage": status.health.message,
        "classes": list(status.classes),
        "volumes": list(status.volumes),
        "withdrawnVolumes": list(status.withdrawn_volumes),
        "claims": list(status.claims),
        "erasure": status.erasure.encode() if status.erasure else None,
    }


def _cells(drive: LocalDrive, wide: bool) -> list[str]:
    status = drive.status
    cells = [drive.name, status.node, status.device, readable_size(status.size), status.state, status.health.code]
    if wide:
        cells += [*map(",".join, (status.volumes, status.classes, status.claims)), status.model, status.serial]
    else:
        cells.append(str(len(status.volumes)))
    warning = status.health.message if status.health.code in (DriveHealth.FAILING, DriveHealth.WORN) else ""
    erasure = describe_erasure(status.erasure) if status.erasure else ""
    return [*cells, "; ".join(filter(None, (status.reason, erasure, warning)))]
