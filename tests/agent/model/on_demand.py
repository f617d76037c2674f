"""A node whose pools make volumes on demand, or change to that from slices and back.

The allocation, its pass and the offer are the real ones. LVM is replaced, and the model plays the scheduler and the
controller. Each drive has `dirt`, which is what lies in its free extents. No new or grown volume may take that in.
"""

import itertools
from dataclasses import replace
from types import SimpleNamespace

from agent.destroy import live_check
from agent.model.marks import as_mark
from agent.model.volume import GIB, MIB
from agent.model.wipe import WipeError
from agent.pools.facts import Result
from agent.pools.record import Slice, Stage
from common.contract import names, objects
from tests.agent.model.agent import CLASS, NODE, Coroutine
from tests.agent.model.cluster import NAMESPACE, Claim
from tests.agent.model.oracle import Broken, Data, Drive
from tests.agent.model.pools import ModelWorkshop, PoolAgent, PoolWorld


class OnDemandWorld(PoolWorld):
    def set_up_node(self):
        self.numbers, self.refused, self.claimed_last = itertools.count(100), set(), set()
        self.changes_layout = self.random.random() < 0.4
        super().set_up_node()
        for moves in self.events, self.moves:
            moves |= {"ask": 8, "ask_for_more": 3, "send_back": 2}

    def new_agent(self):
        return OnDemandAgent(self)

    def reslice(self):
        prepare = {"slices": 2} if self.changes_layout and self.random.random() < 0.5 else {"onDemand": True}
        self.configure(deviceSelector={"types": ["disk"]}, prepare=prepare)

    def make_blank(self, drive):
        drive.volumes = {}
        super().make_blank(drive)

    def pending(self):
        return [claim for claim in self.cluster.claims.values() if not claim.volume]

    def ask(self):
        name = self.random.choice(["data-0", "data-1", "data-2"])
        if name not in self.cluster.claims and self.config.on_demand_classes and not self.shows_the_past:
            size = self.random.choice([1, 10 * GIB + 1, 25 * GIB, 40 * GIB])
            self.cluster.claims[name] = Claim(name, self.cluster.uid("claim"), "", "", size=size)
            self.note(f"ask for {self.cluster.claims[name]}")

    def ask_for_more(self):
        if claim := self.pick("ask for more", (claim for claim in self.cluster.claims.values() if claim.volume)):
            claim.size += self.random.choice([MIB, 15 * GIB])

    def send_back(self):
        """The claim goes to another node, because it was refused or because the agent was taken for dead."""
        if claim := self.pick("send back", self.pending()):
            del self.cluster.claims[claim.name]

    def rest(self):
        super().rest()
        for claim in self.pending() if self.config.on_demand_classes else ():
            if claim.uid not in self.refused:
                raise Broken(f"stall: {claim} is neither served nor refused")
        for pv in self.cluster.volumes.values():
            claim, drive = self.cluster.claim_of(pv), self.paths.get(pv.path)
            in_place = claim and drive and drive is self.drive_of(pv) and self.config.on_demand_classes
            if in_place and pv.phase == "Bound" and claim.size > pv.capacity and names.STATUS not in pv.notes:
                raise Broken(f"stall: {pv} neither grows for {claim} nor says why")

    def all_are_served(self):
        if not self.config.on_demand_classes:
            return super().all_are_served()
        if handed_on := [pv for pv in self.cluster.volumes.values() if not pv.ref and pv.uid not in self.claimed_last]:
            for pv in handed_on:  # such a volume stays on offer until a claim has had it
                self.claimed_last.add(pv.uid)
                self.oracle.bound(pv, self.cluster.bind(pv, pv.name))
            self.rest()
            return self.free_everything()
        for drive in self.attached().values():
            if not (drive.group and drive.group.layout.on_demand) or drive.slices:
                raise Broken(f"stall: {drive} is not an empty pool, although an operator freed everything")
        return None


class PoolBuilder(ModelWorkshop):
    def build(self, group, drives, cut, settings, tick):
        self._drive(drives).dirt = [Data("stranger", shows=False, known=True, wipeable=True)]
        if not group.layout.on_demand:
            return super().build(group, drives, cut, settings, tick)
        return super().build(group, drives, replace(cut, count=0), settings, tick)

    def _fill(self, drive):
        drive.volumes = {volume.number: volume for volume in drive.group.slices}
        if drive.group.layout.on_demand:
            _cover(self.api.world, drive)


def _add(world, drive, volume):
    number = world.new_number()
    drive.slices.append(new := Drive(f"dm:LVM-{number}", number, True, volume.size, lies_on=drive.name))
    world.drives[new.name] = new
    drive.volumes[volume.number] = made = replace(volume, logical_uuid=f"LVM-{number}")
    drive.group = replace(drive.group, slices=tuple(each for each in drive.volumes.values() if not each.is_placeholder))
    if _free_rows(drive) < 0:
        raise Broken(f"stall: {drive} has promised more space than it has")
    return made


def _free_rows(drive):
    return drive.group.rows - sum(drive.group.rows_for(volume.size) for volume in drive.volumes.values())


def _cover(world, drive):
    group, number = drive.group, next(world.numbers)
    if rows := _free_rows(drive):
        fields = {"group": group.name, "number": number, "link": f"{group.stem}-{number}", "size": group.size_of(rows)}
        made = _add(world, drive, Slice(**fields, encrypted=False, logical_uuid="", is_placeholder=True))
        world.drives[made.identity].data = drive.dirt
    drive.dirt = []


class ModelVolumes:
    """`LogicalVolumes`. Between its steps, anything may happen to the drive or to the agent."""

    def __init__(self, world, workshop):
        self.world, self.workshop = world, workshop

    def survey(self, group, drives):
        volumes = self.workshop._drive(drives, group).volumes.values()
        self.world.writes += 1
        return Result(group, volumes=tuple(replace(each, link=f"{group.stem}-{each.number}") for each in volumes))

    def convert(self, group, drives, layout):
        _cover(self.world, drive := self.workshop._drive(drives, group))
        self.workshop._pause(group, drives)
        drive.group = replace(drive.group, layout=layout)
        self.workshop._done(f"converted {drive.name}", "pools converted")
        self.workshop._pause(group, drives)
        return Result(replace(group, layout=layout))

    def make(self, group, drives, volumes, keep_queues):
        made = []
        for volume in volumes:
            drive = self._with_zero_free_space(group, drives)
            made.append(_add(self.world, drive, volume))
            drive.active = True
            self.workshop._done(f"made {made[-1].identity} for {volume.order.claim_uid}", "volumes made")
            self.workshop._pause(group, drives)
        return Result(group, volumes=tuple(made))

    def grow(self, group, drives, volume):
        drive = self._with_zero_free_space(group, drives)
        drive.volumes[volume.number] = volume
        drive.group = replace(drive.group, slices=tuple(v for v in drive.volumes.values() if not v.is_placeholder))
        if _free_rows(drive) < 0:
            raise Broken(f"stall: {drive} has promised more space than it has")
        self.workshop._pause(group, drives)
        self.world.drives[volume.identity].size = volume.size
        self.workshop._done(f"grew {volume.identity}", "volumes grown")
        return Result(group)

    def clear(self, group, volume, record, rate, tick):
        disk = self.world.drives[volume.identity]
        if not (volume.order and record and record.is_wiped_for_good and record.sample == disk.sample()):
            if not volume.is_placeholder:
                marks, paths = (as_mark(volume.identity),), [group.path_of(volume)]
                live_check.before_destroying(self.workshop.other_pvs, marks, paths)
            self.world.oracle.erasing(disk)
            for part in "ends", "middle":
                Coroutine.pause()
                tick(None)
                if disk.lies_on not in self.world.attached() or self.world.fault():
                    raise WipeError("the disk failed a write")
                disk.erase(part)
        self.workshop._done(f"cleared {volume.identity}", "volumes cleared")
        return Result(group, volumes=(volume,))

    def remove(self, group, drives, volumes):
        for volume in volumes:
            drive, disk = self.workshop._drive(drives, group), self.world.drives[volume.identity]
            self.world.oracle.erasing(disk)
            drive.dirt, disk.data = drive.dirt + disk.data, []
            drive.slices.remove(disk)
            del drive.volumes[volume.number]
            kept = tuple(each for each in drive.group.slices if each.number != volume.number)
            drive.group = replace(drive.group, slices=kept)
            self.world.follow_links()
            self.workshop._done(f"removed {volume.identity}", "volumes removed")
            self.workshop._pause(group, drives)
        return Result(group, volumes=tuple(volumes))

    def _with_zero_free_space(self, group, drives):
        drive = self.workshop._drive(drives, group)
        if drive.dirt or drive.group.stage is not Stage.READY:
            raise Broken(f"leak: a volume of {drive.name} is given free extents with {drive.dirt}")
        return drive


class OnDemandAgent(PoolAgent):
    workshop_kind = PoolBuilder

    def __init__(self, world):
        self.claims = []
        super().__init__(world)
        self.allocator.new_number = lambda: next(world.numbers)
        self.view.claims = SimpleNamespace(values=lambda: self.claims, error=None)

    def logical_volumes(self, workshop):
        return ModelVolumes(self.world, workshop)

    def relist(self):
        super().relist()
        self._hear_of_claims()

    def hear(self, events=None):
        """The two watches lag apart."""
        super().hear(events)
        if self.world.calm or self.world.random.random() < 0.7:
            self._hear_of_claims()

    def prepared(self, preparation):
        self.world.refused = set(preparation.allocation.refused)

    def _hear_of_claims(self):
        alike = {"namespace": NAMESPACE, "storage_class": CLASS, "mode": "Block", "selected_node": NODE}
        self.claims = [
            objects.Claim(**alike, name=claim.name, uid=claim.uid, size=claim.size, volume=claim.volume)
            for claim in self.world.cluster.claims.values()
        ]
