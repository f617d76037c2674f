"""Where codes become sentences, for a PV's annotations, Events and the log. No decision reads them."""

from agent.model.reasons import Reason, Skip, SkipReason
from agent.plan import eligibility
from agent.plan import situations as s
from agent.plan.actions import Hold, Step
from agent.plan.evidence import restored_after_wipe
from agent.plan.facts import VolumeFacts
from agent.plan.lookalikes import missing_lookalikes, where_its_data_may_be
from agent.plan.spec import outdated_field
from common.contract import names
from common.contract.conditions import Condition, Health
from common.contract.ownership import PROVISIONER

# The names in braces are filled in by `sentence`.
_SENTENCES = {
    Reason.CLAIM_OUTLIVED_PV: "its PV was deleted while the claim {last_claim} still existed",
    Reason.IN_USE_UNDER_OTHER_PV: "{path} is the disk of {bound.name}, which {bound.claim} still uses",
    Reason.PV_DELETED_WITH_DATA: "its PV was deleted while {path} had {data}",
    Reason.MOVED_WITH_DATA: "{path} was {record.path}, and has {data}",
    Reason.HANDED_ON_BUT_RETIRING: "{path} was on offer with its data, and its drive is being retired",
    Reason.KEY_MISSING: "{path} is encrypted, and {key_problem}; restore that file to get at its data",
    Reason.MAY_BE_MISSING_VOLUME: "{path} has data, and may be the missing disk of {lookalike}, with a new ID",
    Reason.UNKNOWN_DATA_CLASS_HOLDS: "{unknown_data}, and its class has unknownData: Hold",
    Reason.UNKNOWN_DATA_SHARED: "{unknown_data}, and its class is shared between nodes",
    Reason.UNKNOWN_DATA_PREPARED: "{unknown_data}, though it was blank when the agent built it",
    Reason.UNKNOWN_DATA_LEDGER_LOST: "{unknown_data}, and its ledger was unreadable (set aside as {lost_ledger})",
    Reason.UNKNOWN_DATA_PATH_REUSED: "{unknown_data}, and that path was a volume before",
    Reason.PV_FROM_THE_PAST: "this PV seems to come from a backup or an old manifest, and {path} may have newer {data}",
    Reason.CLAIM_DISPLACED: "its claimRef was changed to {pv.claim} while the claim {last_claim} still had {path}",
    Reason.RETAIN_UNDONE: "a webhook, a backup or an old manifest set its policy to Delete, and {path} has {data}",
    Reason.RESERVED_BUT_OTHER_VOLUME: "it was set aside for {pv.claim}, but {path} is now a different disk",
    Reason.RESERVED_BUT_OVERLAPPING: "it was set aside for {pv.claim}, but {path} overlaps the volume at {overlap}",
    Reason.RELEASED_BUT_OTHER_VOLUME: (
        "{path} is no longer the disk that {pv.claim} released, but {volume.identity}, which may have {data}"
    ),
    Reason.ABSENT: "{absence}",
    Reason.INELIGIBLE: "{path}: {obstacle}",
    Reason.WITHHELD: "{path}: {obstacle}",
    Reason.OTHER_VOLUME: "{path} is now a different disk",
    Reason.REPLACED_BY_BLANK: "{path} is now a different, blank disk",
    Reason.CONFIG_CHANGED: "its {outdated} no longer matches the config, so it is replaced",
    Reason.PEER_PUBLISHED_FIRST: "another node published this shared disk as {peer}",
    Reason.EMPTIED: "{path} was emptied, so it is offered again",
    Reason.WIPED: "it is wiped",
    Reason.WAITS_FOR_VOLUME: "{absence}; restore it, or give the volume up with kubectl delete pv {pv.name}",
    Reason.WAITS_FOR_OWN_VOLUME: (
        "{path} now leads to {volume.identity}, which belongs to another PV; "
        "point it back at the disk that was released, or run kubectl delete pv {pv.name}"
    ),
    Reason.WAITS_FOR_HEALTH: "{path} is unhealthy; repair it, or run kubectl delete pv {pv.name}",
    Reason.WAITS_FOR_READ: "{path} has not been read: {unread.detail}; if that lasts, check the disk",
    Reason.WAITS_FOR_OVERLAP: (
        "{path} overlaps the volume at {overlap}; "
        "remove one of the two from the folder, or run kubectl delete pv {pv.name}"
    ),
    Reason.WAITS_FOR_RETAINING_PV: (
        "{retaining.name} retains data of {retaining.claim} on the same disk; "
        "to give that up, run kubectl delete pv {retaining.name}"
    ),
    Reason.WAITS_FOR_PEER: "{peer} stands for the same shared disk; once that is unused, run kubectl delete pv {peer}",
    Reason.WAITS_FOR_FINALIZER: (
        "the finalizer {finalizers[0]} keeps this deleted PV; "
        "have its owner remove it, or run kubectl edit pv {pv.name}"
    ),
    Reason.WAITS_FOR_LABEL: (
        f"the API server does not keep the label {names.NODE} on this PV, and a wipe needs it to hear of changes; "
        "exempt the PV from the admission webhook or policy, which kubectl describe pv {pv.name} quotes"
    ),
}


def sentence(reason: Reason, facts: VolumeFacts) -> str:
    last_claim = facts.record.claim if facts.record else None
    bound = facts.bound_sibling
    obstacle = eligibility.obstacle(facts) or eligibility.withheld(facts) if facts.entry else None
    return _SENTENCES[reason].format(
        path=facts.path,
        pv=facts.pv,
        volume=facts.volume,
        record=facts.record,
        unread=facts.fetched.blank if isinstance(facts.fetched.blank, Skip) else facts.fetched.all_zero,
        lookalike=" or ".join(str(record.claim or record.path) for record in missing_lookalikes(facts)[:3]),
        last_claim=last_claim,
        data=f"data of {last_claim}" if last_claim and last_claim.namespace != PROVISIONER else "data",
        unknown_data=f"{facts.path} has data that the agent knows nothing of",
        lost_ledger=facts.snapshot.lost_ledger,
        key_problem=eligibility.key_problem(facts),
        bound=bound,
        retaining=facts.retaining_sibling,
        overlap=facts.overlaps or (bound and bound.path),
        peer=_first_peer(facts),
        finalizers=facts.other_finalizers,
        absence=_absence(facts),
        obstacle=obstacle and skip(obstacle, facts).detail,
        outdated=reason is Reason.CONFIG_CHANGED and facts.pv and outdated_field(facts, facts.pv),
    )


def held(reason: Reason, facts: VolumeFacts, pv_name: str) -> str:
    return f"{sentence(reason, facts)}; free it with kubectl localpv release {pv_name} --wipe or --keep-data"


def skip(reason: SkipReason, facts: VolumeFacts) -> Skip:
    """Why an entry is not published. Where the host gave the reason, it gave the words too."""
    entry = facts.entry
    assert entry
    match reason:
        case SkipReason.FOREIGN_PV if facts.pv:
            problem = f"{facts.pv.name} has this path, and is not this agent's"
            return Skip(reason, problem, "delete that PV to hand it over")
        case SkipReason.UNHEALTHY:
            return Skip(reason, str(entry.fault or entry.drive_warning))
        case SkipReason.CORDONED:
            return Skip(reason, "its drive is out of service", "see kubectl localpv drives")
        case SkipReason.CONFIG_REJECTED:
            return Skip(reason, "its class has a mistake in the new config", "see the Node's ConfigRejected Event")
        case SkipReason.NOT_ENCRYPTED:
            return Skip(reason, "its class has encrypt: true, and it is not encrypted")
        case SkipReason.REBUILDING:
            return Skip(reason, "its class's prepare has changed, and its drives are about to be built anew")
        case SkipReason.OVERLAP if facts.overlaps == facts.path:
            return Skip(reason, "it already belongs to another class or PV", "give each class its own namePattern")
        case SkipReason.OVERLAP:
            return Skip(reason, f"it overlaps the volume at {facts.overlaps}", "remove one of the two")
        case SkipReason.NO_STORAGE_CLASS:
            return Skip(reason, f'there is no StorageClass "{entry.storage_class}"', "create it")
        case SkipReason.NO_HOSTNAME:
            return Skip(reason, f"the Node has no {names.HOSTNAME} label to pin a PV to", "add it")
        case SkipReason.MOVED if facts.offered_sibling:
            return Skip(reason, f"its disk is still on offer as {facts.offered_sibling.name}")
        case SkipReason.SHARED if peer := _first_peer(facts):
            return Skip(reason, f"another node has published this disk as {peer}")
        case SkipReason.SHARED:
            return Skip(reason, "another node had this disk a moment ago")
    return next(told for told in (entry.skip, facts.fetched.blank, facts.fetched.all_zero) if isinstance(told, Skip))


def health(step: Step) -> Condition:
    """The PV's `health` annotation."""
    facts, pv, entry = step.facts, step.facts.pv, step.facts.entry
    if pv is None or not facts.ours or facts.misplaced or (isinstance(step.action, Hold) and step.action.identify):
        return Condition()
    if entry and entry.fault:
        return entry.fault
    if facts.volume is None:
        watched = entry or pv.storage_class in facts.snapshot.config.classes
        return Condition(Health.MISSING, _absence(facts) + _hint(facts)) if watched else Condition()
    if not facts.same_volume:
        code = Health.REPLACED if isinstance(step.situation, s.BoundAndReplaced) else Health.DIFFERENT
        hint = _hint(facts) if code is Health.DIFFERENT else ""
        return Condition(
            code, f"{facts.path} was {facts.snapshot.identity_of(pv)}, and is now {facts.volume.identity}{hint}"
        )
    if problem := eligibility.key_problem(facts):
        return Condition(Health.MISSING, f"{facts.path} is encrypted, and {problem}; restore that file from a backup")
    if facts.overlaps:
        return Condition(Health.OVERLAPPING, f"{facts.path} shares its disk with the volume at {facts.overlaps}")
    warning = (entry and entry.drive_warning) or Condition()
    if pv.phase != "Bound":
        return warning
    if facts.record and restored_after_wipe(facts.record, pv):
        return Condition(Health.REPLACED, f"this PV comes from a backup, and {facts.path} has been emptied since")
    if entry and entry.looks_blank and pv.annotations.get(names.DATA_SEEN) not in (None, facts.snapshot.boot_id):
        return Condition(Health.REPLACED, f"{facts.path} had data before the node last started, and is blank now")
    return pv.health if pv.health.code == Health.REPLACED else warning  # its tenant's data is still gone


def _absence(facts: VolumeFacts) -> str:
    if facts.pv and eligibility.class_removed(facts):
        return f'its class "{facts.pv.storage_class}" is no longer in the config'
    if facts.pv and facts.misplaced:
        folder = " and ".join(s.host_dir for s in facts.snapshot.config.classes[facts.pv.storage_class].sources)
        return f"{facts.path} is outside {folder}, where its class looks for disks"
    if facts.entry and facts.entry.skip:
        stranded = ", with files that a pod may have written there" if facts.entry.stranded_files else ""
        return f"{facts.path}: {facts.entry.skip.problem}{stranded}"
    return f"{facts.path} is not there"


def _hint(facts: VolumeFacts) -> str:
    return f"; its data may be at {place}" if (place := where_its_data_may_be(facts)) else ""


def _first_peer(facts: VolumeFacts) -> str:
    peers = facts.fetched.peers
    return peers.pvs[0].name if peers and peers.pvs else ""
