"""`list`: one line for each local volume."""

from common.contract import names
from common.kube.documents import Json
from kubectl_localpv.classify.inventory import Filter, Row, select
from kubectl_localpv.commands.list_drives import mention_withdrawn
from kubectl_localpv.observe.storage import read_nodes, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS
from kubectl_localpv.text import size

_COLUMNS = ["NAME", "NODE", "CLASS", "SIZE", "STATE", "CLAIM", "HEALTH"]
_WIDE_COLUMNS = [*_COLUMNS, "MODE", "POLICY", "PATH", "MODEL", "SERIAL", "DETAIL"]


def show_volumes(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    nodes = read_nodes(session.api, labels_only=True)
    rows = select(read_volumes(session.api), nodes, wanted)
    if form in DOCUMENT_FORMS:
        session.terminal.document({"items": [_item(row) for row in rows]}, form)
    else:
        header = _WIDE_COLUMNS if form == "wide" else _COLUMNS
        lines = [_cells(row)[: len(header)] for row in rows]
        if any(row.volume.wipe_at for row in rows):
            header = [*header, "WIPE-AT"]
            lines = [[*line, row.volume.wipe_at] for line, row in zip(lines, rows, strict=True)]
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
