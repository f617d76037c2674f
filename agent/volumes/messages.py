"""The sentences for a PV's annotations, Events and the log. The sentence of a hold is also kept in the PV's record."""

import posixpath

from agent.model.pvs import describe_other_pv
from agent.model.volume import Skip, SkipReason, capacity
from agent.volumes import eligibility
from agent.volumes.eligibility import missing_lookalikes
from agent.volumes.facts import VolumeFacts
from agent.volumes.health import absence
from agent.volumes.record import Window
from agent.volumes.situations import Reason
from agent.volumes.spec import outdated_field
from common.contract import names
from common.contract.conditions import Condition, Status
from common.runtime.units import format_bytes

# The names in braces are filled in by `sentence`.
_SENTENCES = {
    Reason.CLAIM_OUTLIVED_PV: "its PV was deleted while the claim {last_claim} still existed",
    Reason.IN_USE_UNDER_OTHER_PV: "{path} is the disk of {bound.name}, which {bound.claim} still uses",
    Reason.PV_DELETED_WITH_DATA: "its PV was deleted while {path} had {data}",
    Reason.MOVED_WITH_DATA: "the disk at {path} used to be at {record.path}, and has {data}",
    Reason.WITHHELD_WITH_DATA: "{path} has data but no claim, and its drive is out of service or is to be rebuilt",
    Reason.KEY_MISSING: "{path} is encrypted, and {key_problem}",
    Reason.DISK_OF_OTHER_PV: "{path} is the disk of {other_pv}, and is not wiped while that PV exists",
    Reason.SHARES_DRIVE_WITH_DATA: "{path} is on the same drive as {sharer.path}, whose data nobody gave up",
    Reason.MAY_BE_MISSING_VOLUME: "{path} has data, and may be the missing disk of {lookalike}, with a new ID",
    Reason.UNKNOWN_DATA_CLASS_HOLDS: "{unknown_data}, and its class has unknownData: Hold",
    Reason.UNKNOWN_DATA_SHARED: "{unknown_data}, and its class is shared between nodes",
    Reason.UNKNOWN_DATA_PREPARED: "{unknown_data}, though it was blank when the agent built it",
    Reason.UNKNOWN_DATA_LEDGER_LOST: "{unknown_data}, and its ledger was unreadable (set aside as {lost_ledger})",
    Reason.UNKNOWN_DATA_PATH_REUSED: "{unknown_data}, and a PV has had that path before",
    Reason.UNKNOWN_DATA_RETAINED: "{unknown_data}, and its PV suggests that an operator kept it on purpose",
    Reason.UNKNOWN_DATA_CLASS_WIPES: "{unknown_data}, and its class has unknownData: Wipe",
    Reason.PV_FROM_THE_PAST: "this PV seems to come from a backup or an old manifest, and {path} may have newer {data}",
    Reason.CLAIM_DISPLACED: "its claimRef was changed to {pv.claim} while the claim {last_claim} still had {path}",
    Reason.RETAIN_UNDONE: "a webhook, a backup or an old manifest set its policy to Delete, and {path} has {data}",
    Reason.RESERVED_BUT_OTHER_VOLUME: "it was set aside for {pv.claim}, but {path} is now a different disk",
    Reason.RESERVED_BUT_OVERLAPPING: "it was set aside for {pv.claim}, but {path} overlaps the volume at {overlap}",
    Reason.RELEASED_BUT_OTHER_VOLUME: (
        "{path} is no longer the disk that {pv.claim} released, but {volume.identity}, which may have {data}"
    ),
    Reason.RELEASED_BUT_OTHER_DRIVE: (
        "{path} has the filesystem UUID that {last_claim} released, but is on another drive, so it may be a copy"
    ),
    Reason.RETAINED_BY_OTHER_PV: (
        "its wipe was called off, since {retaining.name} retained data of {retaining.claim} on the same disk; "
        "if that PV is still Released for that claim, give it up first"
    ),
    Reason.WRITTEN_WHILE_FREE: "something wrote to {path} while no claim had it, such as a pod that was force-deleted",
    Reason.ABSENT: "{absence}",
    Reason.INELIGIBLE: "{path}: {obstacle}",
    Reason.WITHHELD: "{path}: {obstacle}",
    Reason.OTHER_VOLUME: "{path} is now a different disk",
    Reason.REPLACED_BY_BLANK: "{path} is now a different, blank disk",
    Reason.CONFIG_CHANGED: "its {outdated} no longer matches the config, so it is replaced",
    Reason.PEER_PUBLISHED_FIRST: "another node published this shared disk as {peer}",
    Reason.OFFERED_BY_OTHER_INSTALLATION: "another installation offers the disk at {path}; give each its own disks",
    Reason.BACK_WITH_ITS_CLAIM: "its disk is back at the path of its claim's own PV",
    Reason.EMPTIED: "{path} was emptied, so it is offered again",
    Reason.WIPED: "it is wiped",
    Reason.BACK_TO_ITS_POOL: "{path} holds nothing, so its space goes back to its pool",
    Reason.GONE_FROM_ITS_POOL: "its volume no longer exists",
    Reason.WAITS_FOR_VOLUME: "{absence}; restore it, or give the volume up with kubectl delete pv {pv.name}",
    Reason.WAITS_FOR_OWN_VOLUME: (
        "{path} now leads to {volume.identity}, which belongs to another PV; "
        "point it back at the disk that was released, or run kubectl delete pv {pv.name}"
    ),
    Reason.WAITS_FOR_HEALTH: "{path} is unhealthy; repair it, or run kubectl delete pv {pv.name}",
    Reason.WAITS_FOR_READ: "{path} has not been read: {unread.detail}; if that lasts, check the disk",
    Reason.WAITS_FOR_OVERLAP: (
        "{path} overlaps {overlapped}; remove one of the two from the folder, or run kubectl delete pv {pv.name}"
    ),
    Reason.WAITS_FOR_PEER: "{peer} is a PV for the same shared disk; once that is unused, run kubectl delete pv {peer}",
    Reason.WAITS_FOR_OTHER_PV: (
        "{path} is the disk of {other_pv}; to give that up, delete its claim and run kubectl delete pv {other.name}"
    ),
    Reason.WAITS_FOR_FINALIZER: (
        "the finalizer {finalizers[0]} keeps this deleted PV; "
        "have its owner remove it, or run kubectl edit pv {pv.name}"
    ),
    Reason.WAITS_FOR_LABEL: (
        f"the API server does not keep the label {names.NODE} on this PV, so the agent would miss a change during "
        "the wipe; exempt the PV from the admission webhook or policy, which kubectl describe pv {pv.name} quotes"
    ),
}

# The problem and the way out, for the skips that read the same for every entry.
_SKIPS = {
    SkipReason.CORDONED: ("its drive is out of service", "see kubectl localpv drives"),
    SkipReason.CONFIG_REJECTED: ("its class has a mistake in the new config", "see the Node's ConfigRejected Event"),
    SkipReason.NOT_ENCRYPTED: ("its class has encrypt: true, and it is not encrypted", ""),
    SkipReason.REBUILDING: ("its class's prepare has changed, and its drives are about to be rebuilt", ""),
    SkipReason.UNCLAIMED: ("no claim waits for it, so its space goes back to its pool", ""),
    SkipReason.NO_HOSTNAME: (f"the Node has no {names.HOSTNAME} label to pin a PV to", "add it"),
}


def sentence(reason: Reason, facts: VolumeFacts) -> str:
    last_claim = facts.record.claim if facts.record else None
    bound = facts.bound_sibling
    obstacle = eligibility.obstacle(facts) or eligibility.withheld(facts) if facts.entry else None
    other = next(iter(facts.fetched.other_pvs or ()), None)
    reads = (facts.fetched.sample, facts.fetched.blank, facts.fetched.signature, facts.fetched.all_zero)
    return _SENTENCES[reason].format(
        path=facts.path,
        pv=facts.pv,
        volume=facts.volume,
        record=facts.record,
        unread=next((read for read in reads if isinstance(read, Skip)), None),
        other=other,
        other_pv=other and describe_other_pv(other),
        sharer=next(iter(facts.shares_drive_with.values()), None),
        overlapped=_overlapped(facts) if reason is Reason.WAITS_FOR_OVERLAP else "",
        lookalike=" or ".join(str(record.claim or record.path) for record in missing_lookalikes(facts)[:3]),
        last_claim=last_claim,
        data=f"data of {last_claim}" if last_claim and not last_claim.is_made_up else "data",
        unknown_data=f"{facts.path} has data that the agent knows nothing of",
        lost_ledger=facts.snapshot.lost_ledger,
        key_problem=eligibility.key_problem(facts),
        bound=bound,
        retaining=facts.retaining_sibling,
        overlap=facts.overlaps or (bound and bound.path),
        peer=_first_peer(facts),
        finalizers=facts.other_finalizers,
        absence=absence(facts),
        obstacle=obstacle and skip(obstacle, facts).detail,
        outdated=reason is Reason.CONFIG_CHANGED and facts.pv and outdated_field(facts, facts.pv),
    )


def held(reason: Reason, facts: VolumeFacts, pv_name: str) -> str:
    return f"{sentence(reason, facts)}; free it with kubectl localpv release {pv_name} --wipe or --keep-data"


def delayed(facts: VolumeFacts, window: Window) -> str:
    assert facts.pv
    name = facts.pv.name
    undo = f"to bring the claim back, run kubectl localpv restore pv/{name}"
    sooner = f"to wipe it now, run kubectl localpv release {name} --wipe"
    return f"the data of {facts.pv.claim} is wiped at {window.due}; {undo}; {sooner}"


def being_read(facts: VolumeFacts) -> Condition:
    read = facts.fetched.all_zero
    assert facts.pv and isinstance(read, Skip)
    way_out = f"to offer it sooner, have it wiped with kubectl localpv release {facts.pv.name} --wipe"
    return Condition(Status.READING, f"{read.problem}; {way_out}")


def _overlapped(facts: VolumeFacts) -> str:
    twins = (pv for pv in facts.snapshot.pvs if pv is not facts.pv and posixpath.normpath(pv.path) == facts.path)
    if facts.overlaps == facts.path and (twin := next(twins, None)):
        return f"the PV {twin.name}, which has the same node and path"
    return f"the volume at {facts.overlaps or (facts.bound_sibling and facts.bound_sibling.path)}"


def skip(reason: SkipReason, facts: VolumeFacts) -> Skip:
    """Why an entry is not published. If the reason came from the scan or from a read, its own text is used."""
    entry = facts.entry
    assert entry
    if reason in _SKIPS:
        return Skip(reason, *_SKIPS[reason])
    match reason:
        case SkipReason.FOREIGN_PV if facts.pv:
            problem = f"{facts.pv.name} has this path, and is not this agent's"
            return Skip(reason, problem, "delete that PV to hand it over")
        case SkipReason.UNHEALTHY:
            return Skip(reason, str(entry.fault or entry.drive_warning))
        case SkipReason.NO_RECOVERY_KEY if entry.prepared:
            return Skip(reason, entry.prepared.recovery_problem)
        case SkipReason.OVERLAP if facts.overlaps == facts.path:
            return Skip(reason, "it already belongs to another class or PV", "give each class its own namePattern")
        case SkipReason.OVERLAP:
            return Skip(reason, f"it overlaps the volume at {facts.overlaps}", "remove one of the two")
        case SkipReason.TOO_SMALL if facts.volume:
            settings = facts.settings
            least, size = format_bytes(settings.smallest_device), format_bytes(capacity(facts.volume.size))
            problem = f"it has {size}, and mkfs.{settings.fs_type} needs {least}"
            return Skip(reason, problem, "use a larger device, or another fsType")
        case SkipReason.NO_STORAGE_CLASS:
            return Skip(reason, f'there is no StorageClass "{entry.storage_class}"', "create it")
        case SkipReason.MOVED if facts.offered_sibling:
            return Skip(reason, f"its disk is still on offer as {facts.offered_sibling.name}")
        case SkipReason.SHARED if peer := _first_peer(facts):
            return Skip(reason, f"another node has published this disk as {peer}")
        case SkipReason.SHARED:
            return Skip(reason, "another node had this disk a moment ago")
    return next(told for told in (entry.skip, facts.fetched.blank, facts.fetched.all_zero) if isinstance(told, Skip))


def _first_peer(facts: VolumeFacts) -> str:
    peers = facts.fetched.peers
    return peers.pvs[0].name if peers and peers.pvs else ""
