"""`capacity`: free and allocated space by class and node."""

from common.contract.on_demand import Pools
from common.kube.documents import Json
from kubectl_localpv.classify.capacity import ALL_NODES, Totals, by_class_and_node, find_pools
from kubectl_localpv.classify.inventory import Filter, reporting_places, select
from kubectl_localpv.commands.list_drives import mention_old_reports, mention_withdrawn
from kubectl_localpv.observe.storage import read_nodes, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS
from kubectl_localpv.text import size


def show_capacity(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    terminal = session.terminal
    nodes = read_nodes(session.api, labels_only=True)
    rows = select(read_volumes(session.api), nodes, wanted)
    pools = find_pools(nodes, rows, wanted)
    groups = list(by_class_and_node(rows, pools))
    with_pools = {(node, name) for name, by_node in pools.items() for node in by_node}
    old = mention_old_reports(session, reporting_places(rows, nodes) | with_pools)
    if form in DOCUMENT_FORMS:
        items = [
            {"storageClass": name, "node": node, "reportIsOld": old.get((node, name), False)} | totals_item(t)
            for name, node, t in groups
            if node != ALL_NODES
        ]
        classes = [{"storageClass": name} | totals_item(t) for name, node, t in groups if node == ALL_NODES]
        terminal.document({"items": items, "classes": classes}, form)
        return
    wide, bars = form == "wide" or bool(pools), terminal.output.isatty()
    header = ["CLASS", "NODE", "VOLUMES", "FREE-VOLUMES", "TOTAL", "ALLOCATED", "FREE", "UNAVAILABLE"]
    header += ["LARGEST-FREE"] * wide + ["ZEROING"] * bool(pools) + ["TAKEN"] * bars
    lines = []
    for name, node, totals in groups:
        sizes = [totals.total, totals.used, totals.free, totals.unavailable, *[totals.largest_free] * wide]
        sizes += [totals.pools.zeroing if totals.pools else 0] * bool(pools)
        bar = [terminal.bar(totals.total - totals.free, totals.total)] if bars else []
        lines.append([name, node, str(totals.volumes), str(totals.free_volumes), *map(size, sizes), *bar])
    terminal.table("local volumes", header, lines, with_header)
    for name, node, totals in groups:
        if totals.pools and totals.pools.problem and node != ALL_NODES:
            terminal.warn(f"Warning: the pool of {name} on {node}: {totals.pools.problem}")
    mention_withdrawn(session, wanted.nodes, wanted.classes)


def totals_item(totals: Totals) -> Json:
    return {
        "volumes": totals.volumes,
        "freeVolumes": totals.free_volumes,
        "totalBytes": totals.total,
        "usedBytes": totals.used,
        "freeBytes": totals.free,
        "unavailableBytes": totals.unavailable,
        "largestFreeBytes": totals.largest_free,
    } | ({"pools": _pools_item(totals.pools)} if totals.pools else {})


def _pools_item(pools: Pools) -> Json:
    return {
        "sizeBytes": pools.size,
        "freeBytes": pools.free,
        "largestBytes": pools.largest,
        "zeroingBytes": pools.zeroing,
        "problem": pools.problem,
    }
