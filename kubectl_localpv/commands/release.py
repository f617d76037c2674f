"""`release`: frees a held or retained volume, with or without its data, or wipes a new one that is being read."""

import uuid

from common.contract import affinity, names
from common.contract.ownership import PROVISIONER
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.runtime.errors import UsageError
from kubectl_localpv.apply import patch_volume
from kubectl_localpv.classify.release import against_hand_over, against_release, against_wipe
from kubectl_localpv.observe.storage import read_claim, read_local_volume
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


def wipe(session: Session, name: str) -> None:
    volume = read_local_volume(session.api, name)
    spec: Json = {"persistentVolumeReclaimPolicy": "Delete"}
    if volume.being_read and not volume.deleting:
        # Kubernetes releases a PV whose claimRef has a UID that no claim has.
        spec["claimRef"] = ClaimRef(PROVISIONER, "unread", str(uuid.uuid4())).encode()
    elif reason := _against_release(session.api, volume) or against_wipe(volume):
        raise UsageError(reason)
    if volume.policy != "Delete" or volume.being_read:
        _describe(session, volume)
        session.confirm(f"Destroy all data on {name}?")
        patch_volume(session.api, volume, {"spec": spec})
    follow = session.kubectl("localpv", "explain", f"pv/{name}")
    session.terminal.say(f"{name} will be wiped and offered again; follow it with: {follow}")


def hand_over(session: Session, name: str, recipient: ClaimRef | None) -> None:
    volume = read_local_volume(session.api, name)
    if reason := _against_release(session.api, volume):
        raise UsageError(reason)
    if reason := against_hand_over(volume, read_claim(session.api, recipient) if recipient else None):
        raise UsageError(reason)
    taker = f"the claim {recipient}" if recipient else "any claim in any namespace"
    _describe(session, volume)
    session.confirm(f"Give {name}, with its data, to {taker}?")
    reference = recipient.encode() | {"uid": None, "resourceVersion": None} if recipient else None
    changes = {"metadata": {"annotations": {_BOUND_BY_CONTROLLER: None}}, "spec": {"claimRef": reference}}
    patch_volume(session.api, volume, changes)
    session.terminal.say(f"{name} is free, with its data, for {taker}; its reclaim policy stays {volume.policy}")


def _against_release(api: Api, volume: PersistentVolume) -> str:
    return against_release(volume, read_claim(api, volume.claim) if volume.claim and not volume.unclaimed else None)


def _describe(session: Session, volume: PersistentVolume) -> None:
    node = volume.annotations.get(names.NODE_NAME) or listing([h.value for h in affinity.named_hosts(volume.terms)])
    history = f"held: {volume.held}" if volume.held else f"last given to {volume.claim}"
    history = "not yet known to be blank" if volume.being_read else history
    session.terminal.say(f"{volume.name} is {volume.path}{node and ' on '}{node}, {size(volume.capacity)}, {history}")
