"""`release` and `approve-cleanup`."""

from collections.abc import Sequence
from dataclasses import replace

from common.contract import affinity, names
from common.contract.objects import Claim
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Conflict
from common.kube.resources import CLAIMS, VOLUMES
from common.runtime.errors import UsageError
from kubectl_localpv import fit
from kubectl_localpv.session import Session
from kubectl_localpv.storage import is_published, read_nodes, read_volumes
from kubectl_localpv.terminal import listing, size

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


def read_local_volume(api: Api, name: str) -> PersistentVolume:
    if not (document := api.get(VOLUMES, name)):
        raise UsageError(f"there is no PV {name}; see kubectl localpv list")
    if not (volume := PersistentVolume.decode(document)).path:
        raise UsageError(f"{name} is not a local volume; see kubectl describe pv {name}")
    return volume


def wipe(session: Session, name: str) -> None:
    volume = _releasable(session.api, name)
    if not volume.claim_uid:
        raise UsageError(
            f"{name} is set aside for {volume.claim}; to wipe it, let a claim bind it, then delete the claim"
        )
    if not is_published(volume):
        raise UsageError(f"no agent published {name}, so none would wipe it; empty {volume.path}, then use --keep-data")
    if volume.policy != "Delete":
        _introduce(session, volume)
        session.confirm(f"Destroy all data on {name}?")
        _patch(session.api, volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    follow = session.kubectl("localpv", "explain", f"pv/{name}")
    session.terminal.say(f"{name} will be wiped and offered again; follow it with: {follow}")


def hand_on(session: Session, name: str, heir: ClaimRef | None) -> None:
    volume = _releasable(session.api, name)
    if volume.claim_uid and volume.policy == "Delete":
        raise UsageError(f"{name} has the policy Delete, so its wipe may have begun and its data cannot be handed on")
    if heir and (claim := _read_claim(session.api, heir)):
        if claim.volume not in ("", name):
            raise UsageError(
                f"{heir} already has the volume {claim.volume}; name another claim, or delete that one first"
            )
        if problems := fit.mismatches(replace(claim, volume=name), volume):
            raise UsageError(
                f"{heir} could not bind {name}, which {' and '.join(problems.values())}; correct the claim"
            )
    taker = f"the claim {heir}" if heir else "any claim in any namespace"
    _introduce(session, volume)
    session.confirm(f"Give {name}, with its data, to {taker}?")
    reference = heir.encode() | {"uid": None, "resourceVersion": None} if heir else None
    changes = {"metadata": {"annotations": {_BOUND_BY_CONTROLLER: None}}, "spec": {"claimRef": reference}}
    _patch(session.api, volume, changes)
    session.terminal.say(f"{name} is free, with its data, for {taker}; its reclaim policy stays {volume.policy}")


def _releasable(api: Api, name: str) -> PersistentVolume:
    volume = read_local_volume(api, name)
    if volume.deleting:
        raise UsageError(f"{name} is being deleted; see kubectl localpv explain pv/{name}")
    if not volume.claim:
        raise UsageError(f"{name} is already available; there is nothing to release")
    # The phase lags, so the claim itself decides.
    claim = _read_claim(api, volume.claim)
    if claim and claim.uid == volume.claim_uid and claim.volume in ("", name):
        raise UsageError(f"{name} belongs to the claim {claim}, which still exists; delete the claim first")
    return volume


def _read_claim(api: Api, reference: ClaimRef) -> Claim | None:
    document = reference.name and reference.namespace and api.get(CLAIMS, reference.name, reference.namespace)
    return Claim.decode(document) if document else None


def _introduce(session: Session, volume: PersistentVolume) -> None:
    node = volume.annotations.get(names.NODE_NAME) or listing([h.value for h in affinity.named_hosts(volume.terms)])
    history = f"held: {volume.held}" if volume.held else f"last given to {volume.claim}"
    session.terminal.say(f"{volume.name} is {volume.path}{node and ' on '}{node}, {size(volume.capacity)}, {history}")


def _patch(api: Api, shown: PersistentVolume, changes: Json) -> None:
    """Changes the PV only while it is what the user agreed to. A new status or label does not make it another."""

    def essence(volume: PersistentVolume) -> object:
        return volume.uid, volume.claim, volume.policy, volume.path, volume.deleting, volume.annotations.get(names.DISK)

    current = shown
    while essence(current) == essence(shown):
        guard = {"uid": current.uid, "resourceVersion": str(current.version)}
        try:
            api.patch(VOLUMES, shown.name, changes | {"metadata": changes.get("metadata", {}) | guard})
        except Conflict:
            current = read_local_volume(api, shown.name)
        else:
            return
    raise UsageError(f"{shown.name} changed meanwhile and was left alone; see kubectl localpv explain pv/{shown.name}")


def approve_cleanup(session: Session, node_names: Sequence[str]) -> None:
    api, terminal = session.api, session.terminal
    nodes = read_nodes(api, labels_only=True)
    local = [volume for volume in read_volumes(api) if volume.path]
    stale: dict[str, PersistentVolume] = {}
    for name in node_names:
        own = [volume for volume in local if name in _host_names(volume)]
        lost = [v for v in own if not nodes.reaching(v) and nodes.home(v) not in nodes.by_name]
        if name in nodes.by_name or (own and not lost):
            raise UsageError(f"nothing was approved: a Node still has or reaches the volumes of {name}; leave it out")
        if not own:
            raise UsageError(f"nothing was approved: no local volume is on {name}; see kubectl localpv list")
        stale |= {volume.name: volume for volume in lost}
    chosen = []
    for volume in stale.values():
        claim = _claim_document(api, volume)
        marks = [volume.annotations, claim["metadata"].get("annotations", {}) if claim else {}]
        if any(mark.get(names.CLEANUP, "") not in ("", "approved") for mark in marks):
            terminal.say(f"{volume.name} is left out: it or its claim opts out with the annotation {names.CLEANUP}")
        elif volume.annotations.get(names.CLEANUP) == "approved":
            terminal.say(f"{volume.name} is already approved")
        else:
            terminal.say(f"{volume.name}: " + (f"its claim {volume.claim} will be deleted" if claim else "no claim"))
            chosen.append(volume)
    if chosen:
        session.confirm(f"Give up the data on {listing(node_names)} for good?")
    for volume in chosen:
        _patch(api, volume, {"metadata": {"annotations": {names.CLEANUP: "approved"}}})
        terminal.say(f"{volume.name} approved")


def _host_names(volume: PersistentVolume) -> set[str]:
    """A gone Node is known by its name, or by its hostname label."""
    hosts = affinity.named_hosts(volume.terms)
    return {volume.annotations.get(names.NODE_NAME, ""), *(host.value for host in hosts)}


def _claim_document(api: Api, volume: PersistentVolume) -> Json | None:
    claim = api.get(CLAIMS, volume.claim.name, volume.claim.namespace) if volume.claim and volume.claim_uid else None
    return claim if claim and claim["metadata"]["uid"] == volume.claim_uid else None
