"""Decides which new groups are built on blank drives, and how they are cut into slices. Nothing here has effects."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto

from agent.config.model import MOST_SLICES, SMALLEST_SLICE, Prepare
from agent.model.volume import GIB, MIB, capacity
from agent.pools.facts import (
    Candidates,
    Device,
    MemberFacts,
    NodeFacts,
    Presence,
    drive_records,
)
from agent.pools.record import END_GUARD, EXTENT, GROUP_PREFIX, LUKS_HEADER, Group, Layout, Member, Stage, stem_for
from common.contract import names
from common.contract.drive import DriveHealth
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Cut:
    count: int
    size: int  # of each slice, as its tenant sees it
    extents: int  # of each logical volume


def layout_of(prepare: Prepare) -> Layout:
    return Layout(
        stripe=prepare.stripe,
        slices=prepare.slices,
        slice_size=prepare.slice_size or 0,
        encrypt=prepare.encrypt,
        on_demand=prepare.on_demand,
    )


def cut(layout: Layout, drive_sizes: Sequence[int]) -> Cut:
    """A stripe takes the same from each drive, so its smallest sets its size. Check the result with `fits`.

    For an on-demand pool, the result is the one largest volume that it can have.
    """
    row = len(drive_sizes) * EXTENT
    rows = max(min(drive_sizes) - layout.metadata_size - END_GUARD, 0) // EXTENT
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


class Obstacle(Enum):
    """Why blank drives are not built on."""

    NO_SUPPORT = auto()
    SETTLING = auto()
    SURVIVORS = auto()  # the rest of a broken stripe is to join them
    TOO_FEW = auto()
    DOES_NOT_FIT = auto()
    TOO_SMALL_TO_FORMAT = auto()


@frozen(kw_only=True)
class Proposal:
    """The drives of one new group."""

    pool: Candidates
    drives: Sequence[Device]
    cut: Cut
    obstacle: Obstacle | None
    awaited: Sequence[Device] = ()  # the survivors of a broken stripe that are not blank and in service yet


def proposals(node: NodeFacts) -> Iterator[Proposal]:
    for pool in node.candidates:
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


def _awaited(node: NodeFacts, pool: Candidates) -> list[Device]:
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
    records = drive_records(node, [facts.member])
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
    layout = layout_of(pool.settings.prepare)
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
        stem=next(free_stems(node, host_dir, itertools.chain(orphaned, numbered))),
        layout=layout,
        members=tuple(
            Member(label=names.digest(token, drive.node), size=drive.size // MIB * MIB, marks=drive.marks)
            for drive in proposal.drives
        ),
        slice_size=0 if layout.on_demand else proposal.cut.size,
        metadata_size=layout.metadata_size,
    )


def free_stems(node: NodeFacts, host_dir: str, stems: Iterable[str]) -> Iterator[str]:
    groups = node.history.groups.values()
    paths = (group.path_of(volume) for group in groups for volume in group.slices)
    taken = {path.rpartition("-")[0] for path in (*paths, *node.others_paths)}
    taken |= {f"{group.host_dir}/{group.stem}" for group in groups if group.layout.on_demand or not group.slices}
    return (stem for stem in stems if f"{host_dir}/{stem}" not in taken)
