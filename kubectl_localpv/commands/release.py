"""`release`: frees a held or retained volume, with or without its data."""

from common.contract import affinity, names
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.runtime.errors import UsageError
from kubectl_localpv.apply import patch_volume
from kubectl_localpv.classify.release import against_hand_over, against_release, against_wipe
from kubectl_localpv.observe.storage import read_claim, read_local_volume
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


def wipe(session: Session, name: str) -> None:
    volume = _read_releasable(session.api, name)
    if reason := against_wipe(volume):
        raise UsageError(reason)
    if volume.policy != "Delete":
        _describe(session, volume)
        session.confirm(f"Destroy all data on {name}?")
        patch_volume(session.api, volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    follow = session.kubectl("localpv", "explain", f"pv/{name}")
    session.terminal.say(f"{name} will be wiped and offered again; follow it with: {follow}")


def hand_over(session: Session, name: str, recipient: ClaimRef | None) -> None:
    volume = _read_releasable(session.api, name)
    if reason := against_hand_over(volume, read_claim(session.api, recipient) if recipient else None):
        raise UsageError(reason)
    taker = f"the claim {recipient}" if recipient else "any claim in any namespace"
    _describe(session, volume)
    session.confirm(f"Give {name}, with its data, to {taker}?")
    reference = recipient.encode() | {"uid": None, "resourceVersion": None} if recipient else None
    changes = {"metadata": {"annotations": {_BOUND_BY_CONTROLLER: None}}, "spec": {"claimRef": reference}}
    patch_volume(session.api, volume, changes)
    session.terminal.say(f"{name} is free, with its data, for {taker}; its reclaim policy stays {volume.policy}")


def _read_releasable(api: Api, name: str) -> PersistentVolume:
    volume = read_local_volume(api, name)
    claim = read_claim(api, volume.claim) if volume.claim and not volume.unclaimed else None
    if reason := against_release(volume, claim):
        raise UsageError(reason)
    return volume


def _describe(session: Session, volume: PersistentVolume) -> None:
    node = volume.annotations.get(names.NODE_NAME) or listing([h.value for h in affinity.named_hosts(volume.terms)])
    history = f"held: {volume.held}" if volume.held else f"last given to {volume.claim}"
    session.terminal.say(f"{volume.name} is {volume.path}{node and ' on '}{node}, {size(volume.capacity)}, {history}")
