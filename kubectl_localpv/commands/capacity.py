"""`capacity`: free and used space by class and node."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from common.kube.documents import Json
from kubectl_localpv.classify.capacity import Totals, add_up
from kubectl_localpv.classify.inventory import Filter, Row, select
from kubectl_localpv.commands.list_drives import mention_withdrawn
from kubectl_localpv.observe.storage import read_nodes, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS
from kubectl_localpv.text import size

_ALL_NODES = "<all>"


def show_capacity(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    terminal = session.terminal
    nodes = read_nodes(session.api, labels_only=True)
    groups = list(_groups(select(read_volumes(session.api), nodes, wanted)))
    if form in DOCUMENT_FORMS:
        items = [{"storageClass": name, "node": node} | _item(t) for name, node, t in groups if node != _ALL_NODES]
        classes = [{"storageClass": name} | _item(t) for name, node, t in groups if node == _ALL_NODES]
        terminal.document({"items": items, "classes": classes}, form)
        return
    wide, bars = form == "wide", terminal.output.isatty()
    header = ["CLASS", "NODE", "VOLUMES", "FREE-VOLUMES", "TOTAL", "USED", "FREE", "UNAVAILABLE"]
    header += ["LARGEST-FREE"] * wide + ["TAKEN"] * bars
    lines = []
    for name, node, totals in groups:
        sizes = [totals.total, totals.used, totals.free, totals.unavailable, *[totals.largest_free] * wide]
        bar = [terminal.bar(totals.total - totals.free, totals.total)] if bars else []
        lines.append([name, node, str(totals.volumes), str(totals.free_volumes), *map(size, sizes), *bar])
    terminal.table("local volumes", header, lines, with_header)
    mention_withdrawn(session, wanted.nodes, wanted.classes)


def _groups(rows: Sequence[Row]) -> Iterator[tuple[str, str, Totals]]:
    """For each class, the totals of each node and then those of all nodes."""
    in_order = sorted(rows, key=lambda row: (row.volume.storage_class, row.node))
    for name, group in groupby(in_order, key=lambda row: row.volume.storage_class):
        of_class = list(group)
        for node, on_node in groupby(of_class, key=lambda row: row.node):
            yield name, node, add_up(list(on_node))
        yield name, _ALL_NODES, add_up(of_class)


def _item(totals: Totals) -> Json:
    return {
        "volumes": totals.volumes,
        "freeVolumes": totals.free_volumes,
        "totalBytes": totals.total,
        "usedBytes": totals.used,
        "freeBytes": totals.free,
        "unavailableBytes": totals.unavailable,
        "largestFreeBytes": totals.largest_free,
    }
