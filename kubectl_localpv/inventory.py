"""`list` and `capacity`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from kubectl_localpv.session import Session
from kubectl_localpv.storage import Nodes, read_nodes, read_volumes
from kubectl_localpv.terminal import size

NODE_GONE = "NodeGone"


@dataclass(frozen=True, slots=True)
class Filter:
    """An empty part admits everything."""

    nodes: Collection[str] = ()
    classes: Collection[str] = ()
    states: Collection[str] = ()
    namespace: str = ""  # of the claim

    def admits(self, row: Json) -> bool:
        parts = (self.nodes, "node"), (self.classes, "storageClass"), (self.states, "state")
        in_namespace = not self.namespace or row["claim"].startswith(f"{self.namespace}/")
        return in_namespace and all(not wanted or row[key] in wanted for wanted, key in parts)


def describe(volume: PersistentVolume, nodes: Nodes) -> Json:
    """The keys are those of `-o json`."""
    notes = volume.annotations
    node = nodes.home(volume)
    gone = node not in nodes.by_name and not nodes.reaching(volume)
    return {
        "name": volume.name,
        "node": node,
        "storageClass": volume.storage_class,
        "bytes": volume.capacity,
        "state": volume.state.value,
        "claim": str(volume.claim or ""),
        "health": f"{NODE_GONE}: no Node can reach it" if gone else notes.get(names.HEALTH, "OK"),
        "volumeMode": volume.mode,
        "reclaimPolicy": volume.policy,
        "path": volume.path,
        "model": notes.get(names.MODEL, ""),
        "serial": notes.get(names.SERIAL, ""),
        "detail": notes.get(names.CLEANUP_STATUS) or volume.held or notes.get(names.STATUS, ""),
    }


def total(rows: Sequence[Json]) -> list[Json]:
    """Sums by class and node. What is neither free nor in use, such as a held volume, is unavailable."""
    groups: dict[tuple[str, str], list[Json]] = {}
    for row in rows:
        groups.setdefault((row["storageClass"], row["node"]), []).append(row)
    return [{"storageClass": key[0], "node": key[1], **_sums(group)} for key, group in sorted(groups.items())]


def _sums(rows: Sequence[Json]) -> Json:
    sound = [row for row in rows if row["health"] == "OK"]
    free = [row["bytes"] for row in sound if row["state"] == "available"]
    used = sum(row["bytes"] for row in sound if row["state"] == "bound")
    everything = sum(row["bytes"] for row in rows)
    return {
        "volumes": len(rows),
        "freeVolumes": len(free),
        "totalBytes": everything,
        "usedBytes": used,
        "freeBytes": sum(free),
        "unavailableBytes": everything - used - sum(free),
        "largestFreeBytes": max(free, default=0),
    }


def show_volumes(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    rows = _read(session, wanted, form)
    if form in ("json", "yaml"):
        session.terminal.document({"items": rows}, form)
    elif rows:
        header = ["NAME", "NODE", "CLASS", "SIZE", "STATE", "CLAIM", "HEALTH"]
        header += ["MODE", "POLICY", "PATH", "MODEL", "SERIAL", "DETAIL"] if form == "wide" else []
        session.terminal.table(header, [_volume_cells(row)[: len(header)] for row in rows], with_header)


def _volume_cells(row: Json) -> list[str]:
    word, _, problem = row["health"].partition(": ")
    cells = row | {"bytes": size(row["bytes"]), "health": word, "detail": row["detail"] or problem}
    return list(cells.values())


def show_capacity(session: Session, wanted: Filter, form: str, with_header: bool) -> None:
    terminal = session.terminal
    rows = _read(session, wanted, form)
    by_node = total(rows)
    by_class = total([row | {"node": ""} for row in rows])
    if form in ("json", "yaml"):
        classes = [{key: value for key, value in sums.items() if key != "node"} for sums in by_class]
        terminal.document({"items": by_node, "classes": classes}, form)
        return
    columns = {"TOTAL": "totalBytes", "USED": "usedBytes", "FREE": "freeBytes", "UNAVAILABLE": "unavailableBytes"}
    columns |= {"LARGEST-FREE": "largestFreeBytes"} if form == "wide" else {}
    bars = terminal.output.isatty()
    lines = []
    for sums in sorted([*by_node, *(sums | {"node": "<all>"} for sums in by_class)], key=lambda s: s["storageClass"]):
        line = [sums["storageClass"], sums["node"], str(sums["volumes"]), str(sums["freeVolumes"])]
        line += [size(sums[key]) for key in columns.values()]
        lines.append(
            [*line, terminal.bar(sums["totalBytes"] - sums["freeBytes"], sums["totalBytes"])] if bars else line
        )
    if lines:
        header = ["CLASS", "NODE", "VOLUMES", "FREE-VOLUMES", *columns, *(["TAKEN"] if bars else [])]
        terminal.table(header, lines, with_header)


def _read(session: Session, wanted: Filter, form: str) -> list[Json]:
    nodes = read_nodes(session.api, labels_only=True)
    rows = [describe(volume, nodes) for volume in read_volumes(session.api) if volume.path]
    rows = sorted(filter(wanted.admits, rows), key=lambda row: (row["node"], row["storageClass"], row["path"]))
    if not rows and form not in ("json", "yaml"):
        session.terminal.warn("No local volumes found.")
    return rows
