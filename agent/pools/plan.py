"""Decides what happens to each group, which new ones are built, and how they are cut. Nothing here has effects."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from agent.config.model import MOST_SLICES, SMALLEST_SLICE, Prepare
from agent.drives.record import DriveRecord
from agent.model.marks import agree, marks_of_drive, merged
from agent.model.volume import GIB, MIB, capacity
from agent.pools.facts import Device, GroupFacts, MemberFacts, NodeFacts, Pool, Presence, SliceState, source_of
from agent.pools.record import GROUP_PREFIX, Group, Layout, Member, Slice, Stage, stem_for
from agent.volumes.eligibility import is_free
from agent.volumes.record import Offered, Record, Wiping
from common.contract import names
from common.contract.drive import DriveHealth

EXTENT = MIB
LVM_METADATA = MIB  # at the start of each drive
# This much is left unused at the end of each drive. The host looks there for the signatures of md, DRBD and firmware
# RAID, and believes them before the LVM label. The farthest is 1.5 MiB from the end.
END_GUARD = 2 * MIB
LUKS_HEADER = MIB  # the least; it also takes up what a stripe's rounding adds
CHECK_KEYS_EVERY = 3600.0  # so that a Secret that was deleted is made again, and every volume gets its new key


@dataclass(frozen=True, slots=True, kw_only=True)
class Cut:
    count: int
    size: int  # of each slice, as its tenant sees it
    extents: int  # of each logical volume


def layout_of(prepare: Prepare) -> Layout:
    return Layout(
        stripe=prepare.stripe, slices=prepare.slices, slice_size=prepare.slice_size or 0, encrypt=prepare.encrypt
    )


def cut(layout: Layout, drive_sizes: Sequence[int]) -> Cut:
    """A stripe takes the same from each drive, so its smallest sets its size. Check the result with `fits`."""
    row = len(drive_sizes) * EXTENT
    rows = max(min(drive_sizes) - LVM_METADATA - END_GUARD, 0) // EXTENT
    header = LUKS_HEADER if layout.encrypt else 0
    if layout.slice_size:
        asked = _shown_in_full(layout.slice_size)
        rows_each = -(-(asked + header) // row)
        count, size = rows // rows_each, asked if layout.encrypt else rows_each * row
    else:
        rows_each = rows // layout.slices
        count, size = layout.slices, rows_each * row - header
    return Cut(count=count, size=size, extents=rows_each * len(drive_sizes))


def fits(found: Cut) -> bool:
    return 1 <= found.count <= MOST_SLICES and found.size >= SMALLEST_SLICE


def _shown_in_full(size: int) -> int:
    """A PV's capacity is rounded down, and a claim for exactly sliceSize has to fit."""
    in_mib = -(-size // MIB) * MIB
    return in_mib if capacity(in_mib) >= size else -(-size // GIB) * GIB


class Action(Enum):
    SERVE = auto()
    WAIT = auto()  # a drive is slow to answer
    LEAVE = auto()  # it lacks a member
    ACTIVATE = auto()
    CHECK_KEYS = auto()
    RECOVER = auto()  # its building was cut short, and is finished or undone
    GIVE_UP = auto()  # the last checks, after which its stage is REMOVING
    REMOVE = auto()
    FORGET = auto()  # nothing is left of it. Its keys stay, in case that is wrong


def plan_group(node: NodeFacts, facts: GroupFacts) -> Action:
    """For a group that no task is working on. The first test that applies wins."""
    stage, presences = facts.group.stage, {each.presence for each in facts.members}
    if Presence.SLOW in presences and not (stage is Stage.READY and facts.active):
        return Action.WAIT
    if stage is not Stage.READY:
        if not presences.isdisjoint((Presence.CLONED, Presence.UNREADABLE)):
            return Action.LEAVE
        return Action.RECOVER if stage is Stage.BUILDING else Action.REMOVE
    if not facts.active and _nothing_is_left(node, facts):
        return Action.FORGET
    if not (facts.complete or facts.active):
        given_up = is_to_be_erased(node, facts.group) and (
            is_withdrawn(node, facts.group) or is_beyond_repair(node, facts)
        )
        return Action.GIVE_UP if given_up and facts.drives else Action.LEAVE
    return _plan_complete_group(node, facts)


def _plan_complete_group(node: NodeFacts, facts: GroupFacts) -> Action:
    """A check of keys that keeps finding a problem comes last, so that it holds up nothing else."""
    if to_activate(node, facts):
        return Action.ACTIVATE
    if unchecked(node, facts):
        return Action.CHECK_KEYS
    if is_due_to_go(node, facts):
        return Action.GIVE_UP
    return Action.CHECK_KEYS if to_check(node, facts) else Action.SERVE


def is_due_to_go(node: NodeFacts, facts: GroupFacts) -> bool:
    """For a group that is active."""
    group = facts.group
    unknown = any(  # a volume that can be neither read nor vouched for
        state is not SliceState.OPEN and volume.identity not in node.history.volumes
        for volume, state in zip(group.slices, facts.slices, strict=True)
    )
    wanted = is_to_be_erased(node, group) or is_outdated(node, group)
    return wanted and facts.complete and not unknown and is_withdrawn(node, group)


def to_activate(node: NodeFacts, facts: GroupFacts) -> list[int]:
    """The slices that need work. One that is being wiped is opened by that wipe, with its new key."""
    return [
        volume.number
        for volume, state in zip(facts.group.slices, facts.slices, strict=True)
        if state is SliceState.INACTIVE or (volume.number in facts.misleading and not is_being_rekeyed(node, volume))
    ]


def to_check(node: NodeFacts, facts: GroupFacts) -> list[int]:
    """The encrypted slices whose keys are due for a check, which also opens those that are closed."""
    return [
        volume.number
        for volume, state in zip(facts.group.slices, facts.slices, strict=True)
        if volume.encrypted and state is not SliceState.INACTIVE and not is_being_rekeyed(node, volume)
        for check in [facts.key_checks.get(volume.number)]
        if not check
        or check.problem
        or check.recovery_problem
        or check.read_error
        or state is SliceState.CLOSED
        or node.now - check.at > CHECK_KEYS_EVERY
    ]


def unchecked(node: NodeFacts, facts: GroupFacts) -> list[int]:
    """Nothing is decided about these until their keys have been checked."""
    return [number for number in to_check(node, facts) if number not in facts.key_checks]


def is_being_rekeyed(node: NodeFacts, volume: Slice) -> bool:
    record = node.history.volumes.get(volume.identity)
    return volume.encrypted and record is not None and isinstance(record.state, Wiping)


def is_outdated(node: NodeFacts, group: Group) -> bool:
    """Whether its class now asks for something else. Drives that cannot be built on again are left as they are."""
    source = source_of(node.config, group)
    if source and (not source[2].device_selector or source[0] in node.config.paused):
        return False
    if any(
        each.out_of_service or each.health.code == DriveHealth.FAILING for each in _drive_records(node, group.members)
    ):
        return False
    if not source:  # its folder has left the config, and a rule of another folder may want its drives
        drives = node.groups[group.name].drives.values() if group.name in node.groups else ()
        return bool(drives) and all(drive in node.matched_by_a_rule for drive in drives)
    prepare = source[2].prepare
    return not prepare or layout_of(prepare) != group.layout or len(group.members) < prepare.min_drives


def is_unwanted(node: NodeFacts, group: Group) -> bool:
    """For a group that is being built."""
    return is_outdated(node, group) or any(each.out_of_service for each in _drive_records(node, group.members))


def is_to_be_erased(node: NodeFacts, group: Group) -> bool:
    """The erase may also be done already, if it found the group inactive."""
    return any(each.erase_requested or each.erasure for each in _drive_records(node, group.members))


def is_withdrawn(node: NodeFacts, group: Group) -> bool:
    """No volume has a PV, or anything that a claim may have written."""
    records = (node.history.volumes.get(volume.identity) for volume in group.slices)
    return not _has_pvs(node, group) and all(is_free(record, None) for record in records)


def is_beyond_repair(node: NodeFacts, facts: GroupFacts) -> bool:
    """The operator has deleted all its PVs, and has had the drive that it lacks forgotten."""
    absent = [each.member for each in facts.members if each.presence is Presence.ABSENT]
    return bool(absent) and not _drive_records(node, absent) and not _has_pvs(node, facts.group)


def _nothing_is_left(node: NodeFacts, facts: GroupFacts) -> bool:
    presences = {each.presence for each in facts.members}
    if presences == {Presence.ABSENT}:
        return is_beyond_repair(node, facts)
    return presences <= {Presence.BLANK, Presence.ABSENT}


def _has_pvs(node: NodeFacts, group: Group) -> bool:
    paths = {group.host_path(volume.number) for volume in group.slices}
    identities = {volume.identity for volume in group.slices}
    return any(pv.path in paths or pv.annotations.get(names.DISK) in identities for pv in node.pvs)


def _drive_records(node: NodeFacts, members: Sequence[Member]) -> list[DriveRecord]:
    records = node.history.drives.values()
    return [each for each in records if any(agree(each.marks, marks_of_drive(member.marks)) for member in members)]


def with_present_marks(facts: GroupFacts) -> Group:
    """A member is the drive that has its label, under whatever marks and in whatever slot."""
    members = []
    for each in facts.members:
        marks = each.member.marks
        if each.device and each.presence is Presence.LABELLED:
            marks = merged(marks, each.device.marks) if agree(marks, each.device.marks) else each.device.marks
        members.append(replace(each.member, marks=marks))
    return replace(facts.group, members=tuple(members))


def adopted(node: NodeFacts, group: Group) -> tuple[Group, dict[str, Record]]:
    """The records for a group that was found on its drives. A volume that has no PV may have had any tenant."""
    if group.stem not in _free_stems(node, group.host_dir, [group.stem]):
        numbered = (stem_for(group.stem.rpartition("-")[0], number) for number in itertools.count())
        renamed = replace(group, stem=next(_free_stems(node, group.host_dir, numbered)))
        group = renamed.with_equal_slices(volume.logical_uuid for volume in group.slices)
    known = {*node.history.volumes, *(pv.annotations.get(names.DISK) for pv in node.pvs)}
    volumes = group.slices if group.stage is Stage.READY else ()
    return group, {volume.identity: Record(state=Offered()) for volume in volumes if volume.identity not in known}


class Obstacle(Enum):
    """Why blank drives are not built on."""

    NO_SUPPORT = auto()
    SETTLING = auto()
    SURVIVORS = auto()  # the rest of a broken stripe is to join them
    TOO_FEW = auto()
    DOES_NOT_FIT = auto()
    TOO_SMALL_TO_FORMAT = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Proposal:
    """The drives of one new group."""

    pool: Pool
    drives: Sequence[Device]
    cut: Cut
    obstacle: Obstacle | None
    awaited: Sequence[Device] = ()  # the survivors of a broken stripe that are not blank and in service yet


def proposals(node: NodeFacts) -> Iterator[Proposal]:
    for pool in node.pools:
        prepare = pool.settings.prepare
        assert prepare
        for drives in filter(None, [pool.blank] if prepare.stripe else [[drive] for drive in pool.blank]):
            found = cut(layout_of(prepare), [drive.size for drive in drives])
            awaited = _awaited(node, pool) if prepare.stripe else []
            obstacles = {
                Obstacle.NO_SUPPORT: bool(pool.missing_support),
                # A group that is still to be found on its drives has the first right to its links' names.
                Obstacle.SETTLING: node.reading or bool(node.unrecorded) or (prepare.stripe and pool.settling),
                Obstacle.SURVIVORS: bool(awaited),
                Obstacle.TOO_FEW: len(drives) < prepare.min_drives,
                Obstacle.DOES_NOT_FIT: not fits(found),
                Obstacle.TOO_SMALL_TO_FORMAT: found.size < pool.settings.smallest_device,
            }
            obstacle = next((obstacle for obstacle, applies in obstacles.items() if applies), None)
            yield Proposal(pool=pool, drives=drives, cut=found, obstacle=obstacle, awaited=awaited)


def _awaited(node: NodeFacts, pool: Pool) -> list[Device]:
    """The survivors that can still join the pool's blank drives."""
    folder = pool.settings.host_dir
    groups = (facts for facts in node.groups.values() if facts.group.host_dir == folder)
    in_their_stripe = {member for facts in groups for member in facts.drives.values()}
    not_awaited = {*(drive.node for drive in pool.blank), *pool.passed_over} - in_their_stripe
    return [drive for drive in survivors(node).get(folder, ()) if drive.node not in not_awaited]


def survivors(node: NodeFacts) -> dict[str, list[Device]]:
    """By host folder: the sound drives of each stripe that has lost a drive, or is about to.

    New drives wait for them, or a replacement would become a stripe of its own. A drive stays a survivor after its
    stripe is taken down, until it is in a sound group again or is detached.
    """
    found = {folder: {drive.number: drive for drive in drives} for folder, drives in node.survivors.items()}
    for facts in node.groups.values():
        group = facts.group
        attached = {each.device.number: each.device for each in facts.members if each.device}
        sound = {each.device.number: each.device for each in facts.members if each.device and _is_sound(node, each)}
        earlier = found.get(group.host_dir, {})
        if group.stage is Stage.READY and len(sound) == len(group.members):
            found[group.host_dir] = {number: drive for number, drive in earlier.items() if number not in attached}
        elif group.stage is Stage.READY:
            found[group.host_dir] = earlier | sound
    return {folder: list(drives.values()) for folder, drives in found.items() if drives}


def _is_sound(node: NodeFacts, facts: MemberFacts) -> bool:
    records = _drive_records(node, [facts.member])
    on_its_way_out = any(each.spec.retire or each.health.code == DriveHealth.FAILING for each in records)
    return facts.presence is Presence.LABELLED and not on_its_way_out


def superseded(node: NodeFacts, proposal: Proposal) -> Group | None:
    """A cloud machine that was stopped comes back with as many drives of the same size, but with other serials."""
    sizes = sorted(drive.size // MIB * MIB for drive in proposal.drives)
    for facts in node.groups.values():
        group = facts.group
        gone = group.name in node.history.groups and all(each.presence is Presence.ABSENT for each in facts.members)
        if (
            gone
            and group.host_dir == proposal.pool.settings.host_dir
            and sorted(m.size for m in group.members) == sizes
        ):
            return group
    return None


def new_group(node: NodeFacts, proposal: Proposal, token: str) -> Group:
    """`token` is random. It takes over the links that PVs are waiting at, so that those PVs say `Replaced`."""
    pool, host_dir = proposal.pool, proposal.pool.settings.host_dir
    assert pool.settings.prepare
    numbered = (stem_for(pool.storage_class, number) for number in itertools.count())
    with_pvs = {
        pv.path.removeprefix(f"{host_dir}/").rpartition("-")[0]
        for pv in node.pvs
        if pv.path.startswith(f"{host_dir}/") and pv.annotations.get(names.DISK, "").startswith("dm:")
    }
    orphaned = sorted(stem for stem in with_pvs if stem.rpartition("-")[0] == stem_for(pool.storage_class, 0)[:-2])
    return Group(
        name=f"{GROUP_PREFIX}{names.digest(token)[:16]}",
        stage=Stage.BUILDING,
        host_dir=host_dir,
        stem=next(_free_stems(node, host_dir, itertools.chain(orphaned, numbered))),
        layout=layout_of(pool.settings.prepare),
        members=tuple(
            Member(label=names.digest(token, drive.node), size=drive.size // MIB * MIB, marks=drive.marks)
            for drive in proposal.drives
        ),
        slice_size=proposal.cut.size,
    )


def _free_stems(node: NodeFacts, host_dir: str, stems: Iterable[str]) -> Iterator[str]:
    paths = (group.host_path(n) for group in node.history.groups.values() for n in range(len(group.slices) or 1))
    taken = {path.rpartition("-")[0] for path in (*paths, *node.others_paths)}
    return (stem for stem in stems if f"{host_dir}/{stem}" not in taken)


def old_links(node: NodeFacts) -> dict[str, str]:
    """The links to whole drives that a class made before it had `prepare`, each with that class."""
    cordoned = {
        identity for drive in node.history.drives.values() if drive.out_of_service for identity in drive.volumes
    }
    return {
        path: pool.storage_class
        for path, identity in node.history.links.items()
        for folder, _, name in [path.rpartition("/")]
        for pool in node.pools
        if folder == pool.settings.host_dir and pool.settings.includes(name)
        if identity not in cordoned and pool.storage_class not in node.config.paused and not pool.missing_support
    }


def is_link_withdrawn(node: NodeFacts, path: str) -> bool:
    identity = node.history.links[path]
    published = any(pv.path == path or pv.annotations.get(names.DISK) == identity for pv in node.pvs)
    return not published and is_free(node.history.volumes.get(identity), None)


def in_use(node: NodeFacts, identities: Mapping[str, str]) -> list[str]:
    """Of these host paths, each with its volume's identity, those that are not free."""
    pvs = {pv.path: pv for pv in node.pvs}
    return [path for path, each in identities.items() if not is_free(node.history.volumes.get(each), pvs.get(path))]
