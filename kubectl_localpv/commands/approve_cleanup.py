"""`approve-cleanup`: lifts the cleanup controller's brake for the PVs of Nodes that are gone."""

from collections.abc import Sequence

from common.contract import affinity, names
from common.contract.cleanup import APPROVED, opts_out
from common.contract.ownership import recorded_nodes
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.runtime.errors import UsageError
from kubectl_localpv.apply import patch_volume
from kubectl_localpv.model.storage import NodeIndex
from kubectl_localpv.observe.storage import read_claim_document, read_nodes, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing


def approve_cleanup(session: Session, node_names: Sequence[str]) -> None:
    api, terminal = session.api, session.terminal
    nodes = read_nodes(api, labels_only=True)
    local = [volume for volume in read_volumes(api) if volume.path]
    stale = {volume.name: volume for name in node_names for volume in _stale_volumes(name, local, nodes)}
    chosen = []
    for volume in stale.values():
        claim = _read_bound_claim(api, volume)
        on_volume = volume.annotations.get(names.CLEANUP, "")
        on_claim = claim["metadata"].get("annotations", {}).get(names.CLEANUP, "") if claim else ""
        if opts_out(on_volume) or opts_out(on_claim):
            terminal.say(f"{volume.name} is left out: it or its claim opts out with the annotation {names.CLEANUP}")
        elif on_volume == APPROVED:
            terminal.say(f"{volume.name} is already approved")
        else:
            terminal.say(f"{volume.name}: " + (f"its claim {volume.claim} will be deleted" if claim else "no claim"))
            chosen.append(volume)
    if chosen:
        session.confirm(f"Give up the data on {listing(node_names)} for good?")
    for volume in chosen:
        patch_volume(api, volume, {"metadata": {"annotations": {names.CLEANUP: APPROVED}}})
        terminal.say(f"{volume.name} approved")


def _stale_volumes(node: str, volumes: Sequence[PersistentVolume], nodes: NodeIndex) -> list[PersistentVolume]:
    own = [volume for volume in volumes if node in _node_names(volume)]
    lost = [volume for volume in own if nodes.has_lost(volume)]
    if node in nodes.by_name or (own and not lost):
        raise UsageError(f"nothing was approved: a Node still has or reaches the volumes of {node}; leave it out")
    if not own:
        raise UsageError(f"nothing was approved: no local volume is on {node}; see kubectl localpv list")
    return lost


def _node_names(volume: PersistentVolume) -> set[str]:
    """The user may know a Node that is gone by its name or by its hostname label."""
    hosts = affinity.named_hosts(volume.terms)
    return {*recorded_nodes(volume.annotations, volume.labels, volume.owners), *(host.value for host in hosts)}


def _read_bound_claim(api: Api, volume: PersistentVolume) -> Json | None:
    claim = read_claim_document(api, volume.claim) if volume.claim and volume.claim_uid else None
    return claim if claim and claim["metadata"]["uid"] == volume.claim_uid else None
