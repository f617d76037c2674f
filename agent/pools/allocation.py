"""Decides which claims get space in the on-demand pools, and which volumes give theirs back. Nothing here has effects.

A volume goes through three lists of its group. It is `unmade` from the moment that its space is promised, is among the
`slices` while it can have a PV, and is `spent` until it has been zeroed and removed. Space is free only after that, so
every free extent of an unencrypted pool is zero, and no claim waits for a wipe.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from agent.config.model import MOST_SLICES, SMALLEST_SLICE, ClassSettings
from agent.model.volume import BLOCK
from agent.pools import plan
from agent.pools.facts import GroupFacts, NodeFacts, Presence, Result, drive_records, source_of
from agent.pools.record import ON_DEMAND_METADATA, Demand, Group, Order, Slice, Stage
from agent.volumes.eligibility import is_free
from agent.volumes.record import Clean, Contents, Offered, Record
from common.contract import affinity
from common.contract.objects import Claim
from common.contract.on_demand import provisioner_of, why_not_served
from common.contract.self_report import no_storage_class
from common.contract.volume import ClaimRef
from common.runtime.units import format_bytes

MOST_VOLUMES = 1024  # in one pool; LVM's metadata for this many fits in ON_DEMAND_METADATA


@dataclass(slots=True, kw_only=True)
class Allocation:
    groups: dict[str, Group]  # the on-demand pools that are ready, as they are to be saved
    problems: Mapping[str, str]  # why each of those takes no claims, if it does not
    settling: Collection[str] = ()  # those whose room is about to be known
    wanted: dict[int, ClaimRef] = field(default_factory=dict)  # by its number: the claim that is to get each volume
    put_off: set[int] = field(default_factory=set)  # those of them that get no PV until their pods' others are made
    refused: dict[str, tuple[Claim, str]] = field(default_factory=dict)  # by UID: those to send back, and why
    would_fit: set[str] = field(default_factory=set)  # those of them that are refused only for their pods' other claims
    unserved: list[tuple[Claim, str]] = field(default_factory=list)  # no node would serve these
    growth_problems: dict[str, str] = field(default_factory=dict)  # by a volume's identity: why it does not grow

    def room_in(self, name: str) -> int:
        """The size of the largest volume that the pool can make."""
        group = self.groups[name]
        return 0 if self.problems[name] or _is_full(group) else group.size_of(group.free_rows)

    def obstacle(self, name: str) -> str:
        """Why the pool takes no claims, whatever room it has."""
        group = self.groups[name]
        if self.problems[name] or not _is_full(group):
            return self.problems[name]
        return f"it has its limit of {most_volumes(group)} volumes; delete a claim there, or add a drive"


def on_demand_pools(node: NodeFacts) -> dict[str, GroupFacts]:
    groups = node.groups.items()
    return {name: facts for name, facts in groups if facts.group.layout.on_demand and facts.group.stage is Stage.READY}


def class_of(node: NodeFacts, group: Group) -> str:
    return source[0] if (source := source_of(node.config, group)) else ""


def is_settling(facts: GroupFacts) -> bool:
    """Whether the pool's room is about to be known, as just after a start."""
    return any(each.presence is Presence.SLOW for each in facts.members) or (facts.complete and not facts.surveyed)


def problem_of_class(node: NodeFacts, demand: Demand, name: str) -> str:
    if name in node.config.paused:
        return "the class has a mistake in the new config; see the Node's ConfigRejected Event"
    if (storage_class := demand.classes.get(name)) is None:
        return no_storage_class(name)
    if storage_class.provisioner != (wanted := provisioner_of(name)):
        return f"the StorageClass has the provisioner {storage_class.provisioner}; create it again with {wanted}"
    return demand.problem


def problem_of_pool(node: NodeFacts, demand: Demand, facts: GroupFacts) -> str:
    """Why the pool takes no new claims."""
    group, source = facts.group, source_of(node.config, facts.group)
    if not (source and source[2].prepare and source[2].prepare.on_demand):
        return "its class no longer has onDemand"
    if source[2].prepare.encrypt and not group.layout.encrypt:
        return "its class has encrypt: true, and it is encrypted only once all its volumes are gone"
    if not facts.complete:
        return "it lacks a drive; see kubectl localpv drives"
    if any(drive.is_unfit for drive in drive_records(node, group.members)):
        return "its drive is cordoned or failing; see kubectl localpv drives"
    if not facts.surveyed:
        return "its volumes have not been listed yet"
    if group.has_unknown_bytes:
        return "a logical volume was made or removed by hand, so its free space is zeroed first"
    if plan.is_due_to_go(node, facts):
        return "it is about to be rebuilt"
    return problem_of_class(node, demand, source[0])


def allocate(
    node: NodeFacts,
    demand: Demand,
    problems: Mapping[str, str],
    settling: Collection[str],
    busy: Collection[str],
    new_number: Callable[[], int],
) -> Allocation:
    """`problems` has every pool. `busy` are those on which a step may be making the unmade volumes."""
    pools = on_demand_pools(node)
    result = Allocation(
        groups={name: facts.group for name, facts in pools.items()}, problems=problems, settling=settling
    )
    claims = list(_servable(node, demand, result))
    result.wanted = _wanted(node, claims, result)
    for name, facts in pools.items():
        if facts.surveyed:
            result.groups[name] = _without_unneeded(node, facts.group, result, name in busy)
    _grow(node, demand, result)

    served = {claim.uid for claim in result.wanted.values()} | {pv.claim_uid for pv in node.pvs}
    heard_of = {claim.uid for claim in demand.claims}
    for claim in claims:
        if claim.uid not in served and claim.uid not in result.refused and heard_of.issuperset(claim.together):
            together = [each for each in claims if each.uid in (claim.uid, *claim.together) and each.uid not in served]
            served |= _place(node, demand, together, result, new_number)
    _keep_pods_together(node, claims, result)
    return result


def _servable(node: NodeFacts, demand: Demand, result: Allocation) -> Iterator[Claim]:
    """The claims that wait for a volume on this node, oldest first. A claim's author can select any node."""
    for claim in sorted((claim for claim in demand.claims if not claim.volume), key=lambda claim: claim.version):
        storage_class = demand.classes.get(claim.storage_class)
        waits_here = claim.selected_node == demand.node.name and not claim.deleting
        if not (waits_here and storage_class and claim.storage_class in node.config.on_demand_classes):
            continue
        if problem := why_not_served(claim, storage_class):
            result.unserved.append((claim, problem))
        elif not affinity.matches(storage_class.topologies, demand.node.name, demand.node.labels):
            result.refused[claim.uid] = claim, "it is outside the allowedTopologies of the StorageClass"
        else:
            yield claim


def _wanted(node: NodeFacts, claims: Sequence[Claim], result: Allocation) -> dict[int, ClaimRef]:
    """Each claim gets one volume. A second may have been made for it while the pool of its first took no claims."""
    waiting = {claim.uid: ClaimRef(claim.namespace, claim.name, claim.uid) for claim in claims}
    given = {pv.claim_uid: node.history.identity_of(pv) for pv in node.pvs}

    def is_unoffered(volume: Slice) -> bool:
        record = node.history.volumes.get(volume.identity)
        return record is None or isinstance(record.state, Clean)

    pools = (group for name, group in result.groups.items() if not result.problems[name] or name in result.settling)
    chosen: dict[ClaimRef, int] = {}
    volumes = (each for group in pools for each in (*group.slices, *group.unmade))
    for volume in sorted(
        (each for each in volumes if each.order and each.order.claim_uid in waiting), key=is_unoffered
    ):
        assert volume.order
        claim = waiting[volume.order.claim_uid]
        if given.get(claim.uid, volume.identity) == volume.identity and _can_serve(node, volume, volume.order):
            chosen.setdefault(claim, volume.number)
    return {number: claim for claim, number in chosen.items()}


def _can_serve(node: NodeFacts, volume: Slice, order: Order) -> bool:
    """A restore can bring a claim back as pending after its volume went on to someone else."""
    record = node.history.volumes.get(volume.identity)
    return not record or record.holds is Contents.NOTHING or bool(record.claim and record.claim.uid == order.claim_uid)


def _without_unneeded(node: NodeFacts, group: Group, result: Allocation, busy: bool) -> Group:
    """A volume is spent once it has no PV, no claim waits for it, and the ledger says that it holds nothing."""
    records = node.history.volumes
    empty = [each for each in group.slices if (record := records.get(each.identity)) and is_free(record, None)]
    published = {each for pv in node.pvs for each in (pv.path, node.history.identity_of(pv))} if empty else set()
    spent = tuple(
        volume
        for volume in empty
        if published.isdisjoint((volume.identity, group.path_of(volume))) and volume.number not in result.wanted
    )
    unmade = tuple(volume for volume in group.unmade if busy or volume.number in result.wanted)
    if not spent and unmade == group.unmade:
        return group
    slices = tuple(volume for volume in group.slices if volume not in spent)
    return replace(group, slices=slices, unmade=unmade, spent=(*group.spent, *spent))


def _grow(node: NodeFacts, demand: Demand, result: Allocation) -> None:
    """A volume that is to grow gets its new size in its record, which reserves the space."""
    bound = {pv.claim_uid: pv for pv in node.pvs if pv.phase == "Bound"}
    asked = {
        node.history.identity_of(pv): claim.size
        for claim in demand.claims
        if (pv := bound.get(claim.uid)) and pv.name == claim.volume and claim.size > pv.capacity
    }
    for name in result.groups if asked else ():
        for volume in result.groups[name].slices:
            if not (volume.order and (size := asked.get(volume.identity))):
                continue
            group, facts = result.groups[name], node.groups[name]
            most = group.size_of(group.rows_for(volume.size) + group.free_rows)
            if not (facts.complete and facts.surveyed) or group.has_unknown_bytes:
                result.growth_problems[volume.identity] = "" if name in result.settling else result.problems[name]
            elif size > most:
                problem = f"the most that it can have is {format_bytes(most)}; make room there"
                result.growth_problems[volume.identity] = problem
            elif size > volume.size:
                grown = replace(volume, size=group.size_of(group.rows_for(size)))
                result.groups[name] = replace(group, slices=tuple(grown if v is volume else v for v in group.slices))


def size_needed(claim: Claim, settings: ClassSettings) -> int:
    return max(claim.size, SMALLEST_SLICE, 0 if claim.mode == BLOCK else settings.smallest_filesystem)


def _place(
    node: NodeFacts, demand: Demand, claims: Sequence[Claim], result: Allocation, new_number: Callable[[], int]
) -> set[str]:
    """Places all of one pod's claims or none. Returns the UIDs that it placed.

    Each goes to the pool with the most room. If they do not all fit so, each goes to the fullest that can take it.
    """
    for choose in max, min:
        trial = replace(result, groups=dict(result.groups))
        largest_first = sorted(claims, key=lambda claim: -claim.size)
        if not (left := next((c for c in largest_first if not _reserve(node, c, trial, choose, new_number)), None)):
            result.groups = trial.groups
            return {claim.uid for claim in claims}
    assert left
    pools = _pools_for(node, left, result)
    if not any(name in result.settling for name in pools):
        size = size_needed(left, node.config.classes[left.storage_class])
        why = problem_of_class(node, demand, left.storage_class) or _why_no_room(result, pools, size)
        result.refused |= {each.uid: (each, why if each is left else _because_of(left, why)) for each in claims}
        result.would_fit |= {each.uid for each in claims if each.storage_class != left.storage_class}
    return set()


def _keep_pods_together(node: NodeFacts, claims: Sequence[Claim], result: Allocation) -> None:
    """A pod's first PV ties it to this node, and the making of another of its volumes can still fail."""
    if not (with_others := {claim.uid: claim for claim in claims if len(claim.together) > 1}):
        return
    made = {volume.number: volume for group in result.groups.values() for volume in group.slices}
    have_theirs = {claim.uid for number, claim in result.wanted.items() if number in made}
    have_theirs |= {pv.claim_uid for pv in node.pvs}
    refused = dict(result.refused)
    for number, reference in result.wanted.items():
        is_published = number in made and made[number].identity in node.history.volumes
        if is_published or not (claim := with_others.get(reference.uid)) or have_theirs.issuperset(claim.together):
            continue
        result.put_off.add(number)
        if refusals := [refused[uid] for uid in claim.together if uid in refused]:
            other, why = refusals[0]
            result.refused[claim.uid] = claim, _because_of(other, why)
            result.would_fit.add(claim.uid)


def _because_of(other: Claim, why: str) -> str:
    return f"its pod's claim {other.name} cannot be served there: {why}"


def _pools_for(node: NodeFacts, claim: Claim, result: Allocation) -> list[str]:
    return [name for name, group in result.groups.items() if class_of(node, group) == claim.storage_class]


def _reserve(
    node: NodeFacts, claim: Claim, trial: Allocation, choose: Callable[..., str], new_number: Callable[[], int]
) -> bool:
    size = size_needed(claim, node.config.classes[claim.storage_class])
    if not (pools := [name for name in _pools_for(node, claim, trial) if trial.room_in(name) >= size]):
        return False
    group, number = trial.groups[choose(pools, key=trial.room_in)], new_number()
    volume = Slice(
        group=group.name,
        number=number,
        link=f"{group.stem}-{number}",
        size=group.size_of(group.rows_for(size)),
        encrypted=group.layout.encrypt,
        logical_uuid="",
        order=Order(claim_uid=claim.uid, mode=claim.mode, access_mode=claim.access_modes[0]),
    )
    trial.groups[group.name] = replace(group, unmade=(*group.unmade, volume))
    return True


def _why_no_room(result: Allocation, pools: Sequence[str], size: int) -> str:
    if not pools:
        return "it has no pool of that class; see kubectl localpv drives"
    if (largest := max(map(result.room_in, pools))) >= size:
        return f"it has room for {format_bytes(size)}, but not for all the claims of the pod together"
    for name in pools:
        group = result.groups[name]
        if group.size_of(group.free_rows) >= size:
            return f"the pool {name} takes no claims, since {result.obstacle(name)}"
    return f"it needs {format_bytes(size)}, and the largest volume that the node can make is {format_bytes(largest)}"


def most_volumes(group: Group) -> int:
    """A pool that was built for slices has less room for LVM's metadata."""
    return MOST_VOLUMES if group.metadata_size >= ON_DEMAND_METADATA else MOST_SLICES


def _is_full(group: Group) -> bool:
    count = sum(not volume.is_placeholder for volume in (*group.logical_volumes, *group.unmade))
    return count >= most_volumes(group)


def surveyed(group: Group, found: Result, known: Collection[str]) -> tuple[Group, dict[str, Record]]:
    """The group after LVM has listed its logical volumes, and the records of those that the ledger did not know.

    The drives decide what exists. `known` are the identities of the volumes that have a record or a PV.
    """
    listed = {volume.number: volume for volume in found.volumes}
    was_removed_by_hand = any(v.number not in listed and not v.was_cleared for v in group.logical_volumes)
    slices = [replace(v, size=max(v.size, listed.pop(v.number).size)) for v in group.slices if v.number in listed]
    spent = [volume for volume in group.spent if listed.pop(volume.number, None)]
    unmade, records = {volume.number for volume in group.unmade}, {}
    for volume in listed.values():
        is_known = volume.identity in known
        # An encrypted volume whose making was cut short may lack its header. An unencrypted one is whole.
        if volume.is_placeholder or (volume.number in unmade and volume.encrypted and not is_known):
            spent.append(volume)
            continue
        slices.append(volume)
        if not is_known and volume.number not in unmade:
            records[volume.identity] = Record(state=Offered())
    unknown = (group.has_unknown_bytes or was_removed_by_hand or found.has_strangers) and not group.layout.encrypt
    return replace(group, slices=tuple(slices), unmade=(), spent=tuple(spent), has_unknown_bytes=unknown), records
