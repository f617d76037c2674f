"""Decides what happens to each existing group, and to the links that a class made before it had `prepare`.

Nothing here has effects.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

from agent.model.marks import agree, merged
from agent.pools.facts import (
    GroupFacts,
    NodeFacts,
    Presence,
    SliceState,
    drive_records,
    source_of,
)
from agent.pools.new_groups import free_stems, layout_of
from agent.pools.record import Group, Slice, Stage, stem_for
from agent.volumes.eligibility import is_free
from agent.volumes.record import Offered, Record, Wiping
from common.contract import names

CHECK_KEYS_EVERY = 3600.0  # so that a Secret that was deleted is made again, and every volume gets its new key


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
            is_vacant(node, facts.group) or is_beyond_repair(node, facts)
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
        facts.slices[volume.number] is not SliceState.OPEN and volume.identity not in node.history.volumes
        for volume in group.slices
    )
    unknown |= group.layout.on_demand and (bool(group.unmade) or not facts.surveyed)
    wanted = is_to_be_erased(node, group) or is_outdated(node, group)
    return wanted and facts.complete and not unknown and is_vacant(node, group)


def is_to_be_converted(node: NodeFacts, facts: GroupFacts) -> bool:
    """Whether a group of slices becomes an on-demand pool in place. One whose slices are all free is built anew."""
    group, source = facts.group, source_of(node.config, facts.group)
    if group.layout.on_demand or not (source and source[2].prepare and is_outdated(node, group)):
        return False
    prepare = source[2].prepare
    fits = prepare.on_demand and (prepare.stripe, prepare.encrypt) == (group.layout.stripe, group.layout.encrypt)
    return fits and bool(in_use(node, {group.path_of(volume): volume.identity for volume in group.slices}))


def to_activate(node: NodeFacts, facts: GroupFacts) -> list[int]:
    """The slices that need work. One that is being wiped is opened by that wipe, with its new key."""
    return [
        volume.number
        for volume in facts.group.logical_volumes
        if facts.slices[volume.number] is SliceState.INACTIVE
        or (volume.number in facts.misleading and not is_being_rekeyed(node, volume))
    ]


def to_check(node: NodeFacts, facts: GroupFacts) -> list[int]:
    """The encrypted slices whose keys are due for a check, which also opens those that are closed."""
    return [
        volume.number
        for volume in facts.group.slices
        for state in [facts.slices[volume.number]]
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
    if any(each.is_unfit for each in drive_records(node, group.members)):
        return False
    if not source:  # its folder has left the config, and a rule of another folder may want its drives
        drives = node.groups[group.name].drives.values() if group.name in node.groups else ()
        return bool(drives) and all(drive in node.matched_by_a_rule for drive in drives)
    prepare = source[2].prepare
    return not prepare or layout_of(prepare) != group.layout or len(group.members) < prepare.min_drives


def is_unwanted(node: NodeFacts, group: Group) -> bool:
    """For a group that is being built."""
    return is_outdated(node, group) or any(each.out_of_service for each in drive_records(node, group.members))


def is_to_be_erased(node: NodeFacts, group: Group) -> bool:
    """The erase may also be done already, if it found the group inactive."""
    return any(each.erase_requested or each.erasure for each in drive_records(node, group.members))


def is_vacant(node: NodeFacts, group: Group) -> bool:
    """No volume has a PV, or anything that a claim may have written."""
    records = (node.history.volumes.get(volume.identity) for volume in group.slices)
    return not _has_pvs(node, group) and all(is_free(record, None) for record in records)


def is_beyond_repair(node: NodeFacts, facts: GroupFacts) -> bool:
    """The operator has deleted all its PVs, and has had the drive that it lacks forgotten."""
    absent = [each.member for each in facts.members if each.presence is Presence.ABSENT]
    return bool(absent) and not drive_records(node, absent) and not _has_pvs(node, facts.group)


def _nothing_is_left(node: NodeFacts, facts: GroupFacts) -> bool:
    presences = {each.presence for each in facts.members}
    if presences == {Presence.ABSENT}:
        return is_beyond_repair(node, facts)
    return presences <= {Presence.BLANK, Presence.ABSENT}


def _has_pvs(node: NodeFacts, group: Group) -> bool:
    paths = {group.path_of(volume) for volume in group.slices}
    identities = {volume.identity for volume in group.slices}
    return any(pv.path in paths or node.history.identity_of(pv) in identities for pv in node.pvs)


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
    if group.stem not in free_stems(node, group.host_dir, [group.stem]):
        numbered = (stem_for(group.stem.rpartition("-")[0], number) for number in itertools.count())
        stem = next(free_stems(node, group.host_dir, numbered))
        group = replace(group, stem=stem, slices=tuple(replace(v, link=f"{stem}-{v.number}") for v in group.slices))
    known = {*node.history.volumes, *(pv.annotations.get(names.DISK) for pv in node.pvs)}
    volumes = group.slices if group.stage is Stage.READY else ()
    return group, {volume.identity: Record(state=Offered()) for volume in volumes if volume.identity not in known}


def old_links(node: NodeFacts) -> dict[str, str]:
    """The links to whole drives that a class made before it had `prepare`, each with that class."""
    cordoned = {
        identity for drive in node.history.drives.values() if drive.out_of_service for identity in drive.volumes
    }
    return {
        path: pool.storage_class
        for path, identity in node.history.links.items()
        for folder, _, name in [path.rpartition("/")]
        for pool in node.candidates
        if folder == pool.settings.host_dir and pool.settings.includes(name)
        if identity not in cordoned and pool.storage_class not in node.config.paused and not pool.missing_support
    }


def is_link_vacant(node: NodeFacts, path: str) -> bool:
    identity = node.history.links[path]
    published = any(pv.path == path or node.history.identity_of(pv) == identity for pv in node.pvs)
    return not published and is_free(node.history.volumes.get(identity), None)


def in_use(node: NodeFacts, identities: Mapping[str, str]) -> list[str]:
    """Of these host paths, each with its volume's identity, those that are not free."""
    pvs = {pv.path: pv for pv in node.pvs}
    return [path for path, each in identities.items() if not is_free(node.history.volumes.get(each), pvs.get(path))]
