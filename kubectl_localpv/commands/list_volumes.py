"""`list`: one line for each local volume."""

from common.contract import names
from common.kube.documents import Json
from kubectl_localpv.classify.inventory import Filter, Row, reporting_places, select, with_latest
from kubectl_localpv.commands.list_drives import mention_old_reports, mention_withdrawn
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.observe.fullness import read_fullness
from kubectl_localpv.observe.storage import read_nodes, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS
from kubectl_localpv.text import size

_COLUMNS = ["NAME", "NODE", "CLASS", "SIZE", "STATE", "CLAIM", "HEALTH"]
_WIDE_COLUMNS = [*_COLUMNS, "MODE", "POLICY", "PATH", "MODEL", "SERIAL", "DETAIL"]


def show_volumes(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    nodes = read_nodes(session.api, labels_only=True)
    rows = select(read_volumes(session.api), nodes, wanted)
    old = mention_old_reports(session, reporting_places(rows, nodes))
    measured = read_fullness(session.api, (row.volume for row in rows), nodes)
    rows = [with_latest(row, measured.volumes.get(row.volume.name), bool(old.get(row.place))) for row in rows]
    if measured.gap:
        session.terminal.warn(f"Warning: {measured.gap}")
    if form in DOCUMENT_FORMS:
        session.terminal.document(
            {"items": [_item(row) | {"reportIsOld": old.get(row.place, False)} for row in rows]}, form
        )
    else:
        header = _WIDE_COLUMNS if form == "wide" else _COLUMNS
        lines = [_cells(row)[: len(header)] for row in rows]
        percents = [f"{row.fullness.percent}%" if row.fullness else "" for row in rows]
        for title, cells in ("FULL", percents), ("WIPE-AT", [row.volume.wipe_at for row in rows]):
            if any(cells):
                header, lines = [*header, title], [[*line, cell] for line, cell in zip(lines, cells, strict=True)]
        session.terminal.table("local volumes", header, lines, with_header)
        if not (wanted.states or wanted.claim_namespace):
            mention_withdrawn(session, wanted.nodes, wanted.classes)


def _item(row: Row) -> Json:
    volume = row.volume
    return {
        "name": volume.name,
        "node": row.node,
        "storageClass": volume.storage_class,
        "bytes": volume.capacity,
        "state": row.state.value,
        "claim": row.claim,
        "claimDeleted": row.claim_deleted,
        "health": str(row.health) or "OK",
        "volumeMode": volume.mode,
        "reclaimPolicy": volume.policy,
        "path": volume.path,
        "model": volume.annotations.get(names.MODEL, ""),
        "serial": volume.annotations.get(names.SERIAL, ""),
        "wipeLevel": row.wipe_level,
        "wipeAt": volume.wipe_at,
        "detail": row.detail,
        "fullness": row.fullness and _fullness_item(row.fullness),
    }


def _fullness_item(fullness: Fullness) -> Json:
    return {
        "percent": fullness.percent,
        "usedBytes": fullness.used_bytes,
        "freeBytes": fullness.free_bytes,
        "usedInodes": fullness.used_inodes,
        "freeInodes": fullness.free_inodes,
    }


def _cells(row: Row) -> list[str]:
    volume = row.volume
    return [
        *(volume.name, row.node, volume.storage_class, size(volume.capacity), row.state.value),
        *(
            row.claim + ("(deleted)" if row.claim_deleted else ""),
            row.health.code or "OK",
            volume.mode,
            volume.policy,
            volume.path,
        ),
        *(volume.annotations.get(key, "") for key in (names.MODEL, names.SERIAL)),
        row.detail or row.health.message,
    ]
