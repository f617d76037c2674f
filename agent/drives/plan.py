"""Decides what happens to one drive. Nothing here has effects.

In this order: which of its LocalDrive's specs are believed, since the API can show the past; which installation writes
that object, which is the one with PVs on the drive; its health; and its state, with whether it is to be erased.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from agent.drives.record import WHOLE, WORN_AT, AttachedDrive, DriveRecord, EraseProgress, EraseRequest, HealthLog
from agent.drives.usage import Usage
from agent.model.marks import as_mark
from agent.model.pvs import describe_other_pv, mark_label, stands_for_any
from agent.model.volume import Marks
from agent.volumes import messages
from agent.volumes.actions import SkipEntry
from agent.volumes.record import Contents, WipeDue, Wiping
from common.contract.conditions import Condition, Health
from common.contract.drive import DriveHealth, DriveSpec, DriveState, DriveStatus, LocalDrive
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen

_NEW_MEDIA_ERRORS = "it has new media errors (to accept them, cordon and uncordon it)"
MOST_NAMED = 5  # of the things that a drive waits for


def take_in(record: DriveRecord, found: LocalDrive, attached: bool, new_token: str) -> DriveRecord:
    """The record after seeing that object. If their specs then differ, the object's is to be put right."""
    answered = found.status.observed_generation == found.generation  # so it is the present, or from a backup
    if found.uid == record.uid and found.generation > record.generation and not answered:
        record = _after_edit(record, found.spec, attached, new_token)
    elif not record.uid:
        # The ledger knows nothing, as after a reinstall. The token is new, so no earlier request to erase counts.
        record = replace(record, spec=found.spec, erasure=found.status.erasure if found.spec.retire else None)
    elif not answered:
        record = replace(record, spec=_more_cautious(record, found.spec))
    return replace(record, uid=found.uid, generation=found.generation)


def _after_edit(record: DriveRecord, spec: DriveSpec, attached: bool, new_token: str) -> DriveRecord:
    if spec.out_of_service or (spec.forget and not attached):
        return replace(record, spec=spec)
    # It goes into service, and the media errors that it has by now are accepted.
    accepted = None if record.out_of_service else record.media_errors
    return replace(record, spec=spec, token=new_token, erasure=None, erasing_whole=False, media_errors=accepted)


def _more_cautious(record: DriveRecord, spec: DriveSpec) -> DriveSpec:
    """For a spec that may be older or newer than the ledger's. It can take a drive out of service, and no more."""
    return replace(
        record.spec, cordoned=record.spec.cordoned or spec.cordoned, retire=record.spec.retire or spec.retire
    )


def lying_on(marks: Marks, found: LocalDrive | None, pvs: Iterable[PersistentVolume]) -> list[PersistentVolume]:
    """Those that stand for one of the drive's marks, or that its object lists."""
    labels, listed = set(map(mark_label, marks)), found.status.volumes if found else ()
    return sorted((pv for pv in pvs if stands_for_any(pv, labels) or pv.name in listed), key=lambda pv: pv.name)


def is_anothers(installation: str, found: LocalDrive) -> bool:
    return found.installation not in ("", installation)


def may_write(installation: str, found: LocalDrive | None, usage: Usage, others_serve_it: bool) -> bool:
    if found is None or not is_anothers(installation, found):
        return bool(usage.pvs) or not others_serve_it
    if others_serve_it:
        return False
    # With no PV on it, its installation may have been uninstalled. One that is at work answers each request.
    unanswered, never_served = found.status.observed_generation != found.generation, not found.status.served
    if usage.pvs or (usage.steps and (unanswered or never_served)):
        return True
    return never_served and (unanswered or bool(usage.record.volumes))


def left_to_others(usage: Usage) -> DriveRecord:
    """The record of a drive that others serve. What this agent once served on it no longer allows it an erase."""
    with_data = [identity for identity, record in usage.volumes.items() if record.holds is not Contents.NOTHING]
    return usage.record if usage.pvs else replace(usage.record, volumes=dict.fromkeys(with_data, ()))


def obeying(record: DriveRecord, found: LocalDrive) -> DriveRecord:
    """The record of a drive whose object another installation writes. An erase is that one's to do."""
    spec = replace(found.spec, erase="", forget="")
    return replace(record, spec=spec, uid=found.uid, generation=found.generation, erasure=None)


def judged(record: DriveRecord, log: HealthLog) -> DriveRecord:
    """The messages have no readings in them, since each change costs a write."""
    if log.unanswered:  # a drive that was failing has not recovered by falling silent
        was_failing = record.health.code == DriveHealth.FAILING
        return record if was_failing else replace(record, health=Condition(DriveHealth.UNKNOWN, log.unanswered))
    accepted = min((count for count in (record.media_errors, log.media_errors) if count is not None), default=None)
    problems = [*log.warnings, *([_NEW_MEDIA_ERRORS] if (log.media_errors or 0) > (accepted or 0) else [])]
    if problems:
        health = Condition(DriveHealth.FAILING, ", and ".join(problems))
    elif log.hot:
        health = Condition(DriveHealth.HOT, "its temperature is outside its limits; check its cooling")
    elif (log.endurance_used or 0) >= WORN_AT:
        health = Condition(DriveHealth.WORN, "most or all of its rated endurance is used; plan to replace it")
    else:
        health = Condition(DriveHealth.HEALTHY)
    return replace(record, health=health, media_errors=accepted)


@frozen(kw_only=True)
class DriveFacts:
    name: str
    node_name: str
    boot_id: str
    attached: AttachedDrive | None
    usage: Usage
    marks_on_it: Marks = ()
    others_pvs: Sequence[PersistentVolume] = ()  # those on it of other installations and, if it is retiring, nodes
    unanswered: str = ""  # why it is not known whether other nodes have any
    verdict: str = ""  # what the deviceSelectors made of it
    pool: str = ""  # the volume group that is still active on it, or is being taken down
    erase: EraseProgress | None = None  # while a thread works on that


@frozen(kw_only=True)
class DrivePlan:
    record: DriveRecord  # to be saved before the erase begins
    status: DriveStatus
    erase: EraseRequest | None
    forgotten: bool


def plan_drive(facts: DriveFacts) -> DrivePlan:
    record, usage = facts.usage.record, facts.usage
    waits = [*_what_is_left(usage), *map(_waiting_for_other, facts.others_pvs)] if record.spec.retire else []
    waits += [facts.unanswered] if facts.unanswered else []
    erase = None
    if facts.attached and record.erase_requested and not waits and not _why_not_erased(facts):
        if facts.pool:
            waits.append(f"the volume group {facts.pool} is taken down first; if that lasts, see the Node's Events")
        else:
            erase = _erase_request(facts, facts.attached)
            record = replace(record, erasing_whole=erase.whole)
    state, reason = _state(facts, waits, erase is not None)
    pvs = [*usage.pvs, *facts.others_pvs]
    names = {pv.name for pv in pvs}
    status = DriveStatus(
        node=facts.node_name,
        device=record.node,
        model=record.drive.model or ("" if record.node else record.drive.kind),
        serial=record.drive.serial,
        size=record.size,
        state=state,
        reason=reason,
        health=_health(facts),
        served=bool(record.volumes or facts.others_pvs),
        classes=tuple(sorted(_classes(usage))),
        volumes=tuple(sorted(names)),
        withdrawn_volumes=tuple(sorted({volume.pv_name for volume in usage.volumes.values()} - names - {""})),
        claims=tuple(str(pv.claim) for pv in pvs if pv.claim_uid and not pv.released),
        token=record.token,
        observed_generation=record.generation,
        erasure=record.erasure,
    )
    gone_for_good = state in (DriveState.MISSING, DriveState.RETIRED) and not usage.pvs
    return DrivePlan(
        record=record, status=status, erase=erase, forgotten=gone_for_good and record.spec.forget == record.token != ""
    )


def _state(facts: DriveFacts, waits: list[str], to_be_erased: bool) -> tuple[DriveState, str]:
    record, erase = facts.usage.record, facts.erase or EraseProgress()
    if erase.share_done is not None:
        return DriveState.ERASING, f"{round(erase.share_done * 100)}% done"
    if not facts.attached:
        if record.spec.retire and not waits and not record.erase_requested:
            return DriveState.RETIRED, "it is no longer attached"
        return DriveState.MISSING, f"attach it again, or run kubectl localpv forget drive/{facts.name}"
    if waits:
        more = [f"and {len(waits) - MOST_NAMED} more"] if len(waits) > MOST_NAMED else []
        return DriveState.RETIRING, "; ".join(waits[:MOST_NAMED] + more)
    if to_be_erased:
        return DriveState.RETIRING, erase.problem or "it is about to be erased"
    if record.spec.retire:
        refusal = _why_not_erased(facts) if record.spec.erase and not record.erasure else ""
        return DriveState.RETIRED, refusal and f"it is not erased: {refusal}"
    if record.spec.cordoned:
        return DriveState.CORDONED, ""
    if (facts.usage.pvs and record.volumes) or facts.usage.pools:
        return DriveState.SERVING, ""
    for step in facts.usage.steps:
        if not isinstance(step.action, SkipEntry):
            return DriveState.SERVING, ""
        if step.facts.volume and step.facts.volume.identity in record.volumes:
            return DriveState.SERVING, _why_it_has_no_pv(facts)
    return DriveState.UNUSED, _why_it_has_no_pv(facts)


def _why_it_has_no_pv(facts: DriveFacts) -> str:
    for step in facts.usage.steps:
        if isinstance(step.action, SkipEntry):
            return f"{step.facts.path}: {messages.skip(step.action.reason, step.facts).detail}"
    return facts.verdict or "no class has a deviceSelector, and it is neither linked nor mounted in any class's hostDir"


def _what_is_left(usage: Usage) -> Iterator[str]:
    """Each claim, PV or piece of data that nobody gave up. Until there is none, the drive is not retired."""
    yield from map(_waiting_for_pv, usage.pvs)
    published = {pv.name for pv in usage.pvs}
    present = {step.facts.volume.identity: step.facts.entry for step in usage.steps if step.facts.volume}
    for identity, volume in usage.volumes.items():
        if volume.pv_name in published or not volume.may_have_data:
            continue
        if (entry := present.get(identity)) and not entry.fault:
            yield f"{entry.host_path} is being wiped or checked for data"
        elif not isinstance(volume.state, WipeDue | Wiping):
            place = volume.path or identity
            yield f"{place} may have data that nobody gave up; make it readable there again, and then release it"
    yield from (f"{entry.host_path} is slow to answer" for entry in present.values() if entry and entry.pending)


def _waiting_for_pv(pv: PersistentVolume) -> str:
    if pv.unclaimed:
        return f"{pv.name} is being withdrawn" if pv.published else f"{pv.name} was made by hand, so delete it"
    if not pv.released:
        return f"the claim {pv.claim} has {pv.name}"
    if pv.policy == "Delete":
        return f"{pv.name} is being wiped" + (f" ({pv.status})" if pv.status else "")
    return f"{pv.name} keeps its data, which kubectl localpv release {pv.name} --wipe gives up"


def _waiting_for_other(pv: PersistentVolume) -> str:
    return f"another installation or node has {describe_other_pv(pv)}"


def _own_parts(facts: DriveFacts) -> set[int]:
    own = {start for starts in facts.usage.record.volumes.values() for start in starts}
    return own & {WHOLE, *facts.attached.partitions} if facts.attached else own


def _why_not_erased(facts: DriveFacts) -> str:
    record = facts.usage.record
    if record.spec.erase != record.token:
        return "the request was made before the drive last went into service; run kubectl localpv retire --erase again"
    if not record.volumes:
        return "the agent has never served it"
    if not _own_parts(facts) and not record.erasing_whole:
        return "the agent served only a part of it, so it may have other data; erase it by hand"
    if record.boot_id not in ("", facts.boot_id):
        return "it has no serial, and another drive may have taken its slot since the last boot; erase it by hand"
    return ""


def _erase_request(facts: DriveFacts, drive: AttachedDrive) -> EraseRequest:
    record, own = facts.usage.record, _own_parts(facts)
    return EraseRequest(
        name=facts.name,
        token=record.token,
        device=drive.node,
        marks=drive.marks,
        size=drive.size,
        whole=record.erasing_whole or WHOLE in own or own == drive.partitions,
        partitions=frozenset(own - {WHOLE}),
        marks_on_it=tuple(sorted({*facts.marks_on_it, *map(as_mark, facts.usage.volumes)})),
        paths=frozenset(step.facts.path for step in facts.usage.steps),
        claims=frozenset(claim for volume in facts.usage.volumes.values() for claim in volume.claims),
    )


def _health(facts: DriveFacts) -> Condition:
    if not facts.attached:
        return Condition(DriveHealth.UNKNOWN, "it is not attached")
    faults = (step.facts.entry.fault for step in facts.usage.steps if step.facts.entry)
    failing = next((fault for fault in faults if fault and fault.code == Health.FAILING), None)
    if failing and not facts.erase:  # a drive fails its reads while it formats itself
        return Condition(DriveHealth.FAILING, failing.message)
    unread = (
        "it gives no health log"
        if facts.usage.steps or facts.usage.pools
        else "the health log is read only for a drive that has volumes"
    )
    return facts.usage.record.health or Condition(DriveHealth.UNKNOWN, unread)


def _classes(usage: Usage) -> set[str]:
    entries = (step.facts.entry for step in usage.steps)
    of_pools = {pool.storage_class for pool in usage.pools if pool.storage_class}
    return of_pools | {pv.storage_class for pv in usage.pvs} | {e.storage_class for e in entries if e and not e.skip}
