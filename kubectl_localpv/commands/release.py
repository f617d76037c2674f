"""`release`: frees held, retained or released volumes, with or without their data, or wipes new ones unread."""

import uuid
from collections.abc import Sequence
from contextlib import suppress

from common.contract import affinity, names
from common.contract.ownership import PROVISIONER
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Forbidden, NotFound
from common.kube.resources import CONFIG_MAPS
from common.runtime.errors import UsageError
from kubectl_localpv.apply import hand_over_patch, patch_volume
from kubectl_localpv.classify.release import (
    against_hand_over,
    against_release,
    against_wipe,
    awaited_stamp,
    is_of_a_move,
    may_be_partly_wiped,
)
from kubectl_localpv.model import own_names
from kubectl_localpv.observe.storage import read_claim, read_local_volume
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size

_AGENT_PATIENCE = 30.0


def wipe(session: Session, wanted: Sequence[str]) -> None:
    volumes = [read_local_volume(session.api, name) for name in dict.fromkeys(wanted)]
    claimed = [volume for volume in volumes if volume.deleting or not volume.being_read]
    _refuse([_against_release(session.api, volume) or against_wipe(volume) for volume in claimed])
    # The others were given up already, and have no deadline to cut short.
    if kept := [volume for volume in volumes if volume.policy != "Delete" or volume.being_read or volume.wipe_at]:
        for volume in kept:
            _describe(session, volume)
        session.confirm(f"Destroy all data on {listing([volume.name for volume in kept])}?")
    for volume in volumes:
        spec: Json = {"persistentVolumeReclaimPolicy": "Delete"}
        uid = volume.claim_uid
        if volume.being_read:
            # Kubernetes releases a PV whose claimRef has a UID that no claim has.
            spec["claimRef"] = ClaimRef(PROVISIONER, "unread", uid := str(uuid.uuid4())).encode()
        changes = {"metadata": {"annotations": {names.WIPE_NOW: uid, own_names.RESTORE: None}}, "spec": spec}
        try:
            patch_volume(session.api, volume, changes)
        except (UsageError, NotFound):
            if not _is_wiped(session.api, volume):
                raise
        follow = session.kubectl("localpv", "explain", f"pv/{volume.name}")
        session.terminal.say(
            f"{volume.name} will be wiped and offered again, if its checks pass; follow it with: {follow}"
        )


def _is_wiped(api: Api, shown: PersistentVolume) -> bool:
    """Whether the agent has meanwhile begun or finished the wipe that was due anyway."""
    with suppress(UsageError):
        if (now := read_local_volume(api, shown.name)).uid == shown.uid:
            return may_be_partly_wiped(now)
    return shown.released and shown.policy == "Delete"


def hand_over(session: Session, wanted: Sequence[str], recipient: ClaimRef | None) -> None:
    volumes = [read_local_volume(session.api, name) for name in dict.fromkeys(wanted)]
    if recipient and len(volumes) > 1:
        raise UsageError("--claim takes one PV, because a claim binds only one")
    claim = read_claim(session.api, recipient) if recipient else None
    _refuse([_against_release(session.api, volume) or against_hand_over(volume, claim) for volume in volumes])
    taker = f"the claim {recipient}" if recipient else "any claim in any namespace"
    for volume in volumes:
        _describe(session, volume)
    its = "its" if len(volumes) == 1 else "their"
    session.confirm(f"Give {listing([volume.name for volume in volumes])}, with {its} data, to {taker}?")
    changes = hand_over_patch(recipient)
    changes["metadata"]["annotations"][own_names.RESTORE] = None
    for shown in volumes:
        volume = _call_off_wipe(session, shown) if shown.wipe_at else shown
        patch_volume(session.api, volume, changes)
        session.terminal.say(
            f"{volume.name} is free, with its data, for {taker}; its reclaim policy stays {volume.policy}"
        )


def _call_off_wipe(session: Session, shown: PersistentVolume) -> PersistentVolume:
    patch_volume(session.api, shown, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    session.wait(lambda: awaited_stamp(read_local_volume(session.api, shown.name)), _AGENT_PATIENCE)
    now = read_local_volume(session.api, shown.name)
    if (now.uid, now.claim, now.policy) != (shown.uid, shown.claim, "Retain"):
        raise UsageError(f"{shown.name} changed meanwhile; see kubectl localpv explain pv/{shown.name}")
    return now


def _refuse(reasons: Sequence[str]) -> None:
    if any(reasons):
        raise UsageError("; ".join(filter(None, reasons)))


def _against_release(api: Api, volume: PersistentVolume) -> str:
    claim = read_claim(api, volume.claim) if volume.claim and not volume.unclaimed else None
    return against_release(volume, claim) or _against_leaving_a_move(api, volume)


def _against_leaving_a_move(api: Api, volume: PersistentVolume) -> str:
    """The workload's claim may name this PV, and would bind the empty one that the agent publishes under its name."""
    if not volume.claim or volume.unclaimed:
        return ""
    namespace, name = volume.claim.namespace, volume.claim.name
    record = name.rpartition("-")[0] if is_of_a_move(volume) else own_names.move_record(name)
    with suppress(Forbidden):
        if volume.uid in (api.get(CONFIG_MAPS, record, namespace) or {}).get("data", {}).get("move.json", ""):
            return f"{volume.name} is a part of the unfinished move {namespace}/{record}; run that again, or abort it"
    return ""


def _describe(session: Session, volume: PersistentVolume) -> None:
    node = volume.annotations.get(names.NODE_NAME) or listing([h.value for h in affinity.named_hosts(volume.terms)])
    history = f"held: {volume.held}" if volume.held else f"last given to {volume.claim}"
    history += f", kept until {volume.wipe_at}" if volume.wipe_at else ""
    history = "not yet known to be blank" if volume.being_read else history
    session.terminal.say(f"{volume.name} is {volume.path}{node and ' on '}{node}, {size(volume.capacity)}, {history}")
