"""A node whose volumes are the slices of pools.

The pools' plan, their pass, the choice of links and the live check before a removal are the real ones. LVM is replaced,
and so is the look at the drives. Here the agent makes every link, so it also answers for where each one leads.
"""

from dataclasses import dataclass, field, replace

from agent.destroy import live_check
from agent.drives.selector import Selection
from agent.model.volume import GIB
from agent.model.wipe import Refused, WipeError
from agent.pools.allocator import Allocator
from agent.pools.facts import Candidates, Device, GroupFacts, MemberFacts, NodeFacts, Presence, Result, SliceState
from agent.pools.new_groups import layout_of
from agent.pools.preparer import Preparer
from agent.pools.record import Group, Stage
from agent.pools.steps import Steps
from agent.pools.work import Workshop
from tests.agent.equal_slices import with_equal_slices
from tests.agent.model.agent import CLASS, NODE, Agent, Coroutine, ignore
from tests.agent.model.drives import number_of
from tests.agent.model.oracle import Broken, Drive
from tests.agent.model.world import DISKS, World

TROUBLES = {"pull": 2, "attach": 3, "add_drive": 1, "come_back_blank": 0.5, "reboot": 1, "reslice": 1}
MOST_DRIVES = 4


@dataclass(eq=False)
class PoolDrive:
    name: str
    number: int
    size: int = 60 * GIB
    attached: bool = True
    group: Group | None = None  # as its label and tags describe it
    slices: list = field(default_factory=list)
    active: bool = False
    volumes: dict = field(default_factory=dict)  # by number: what LVM lists, for the tests of volumes on demand
    dirt: list = field(default_factory=list)

    @property
    def device(self):
        return Device(node=self.name, number=number_of(self), marks=(self.name,), size=self.size)


class PoolWorld(World):
    def set_up_node(self):
        self.verify_identity = self.has_inventory = True
        self.pool_drives, self.links, self.mappings = [], {}, {}
        troubles = {name: weight for name, weight in TROUBLES.items() if self.random.random() < 0.7}
        self.events, self.moves = (
            {name: weight for name, weight in moves.items() if name not in (*DISKS, "detour", "visit")} | troubles
            for moves in (self.events, self.moves)
        )
        self.reslice()
        for _ in range(self.random.choice([1, 2])):
            self.add_drive()

    def new_agent(self):
        return PoolAgent(self)

    def attached(self):
        return {drive.name: drive for drive in self.pool_drives if drive.attached}

    def hardware(self):
        return {drive: drive.slices if drive.active else [] for drive in self.attached().values()}

    def new_number(self):
        return len(self.pool_drives) + len(self.drives) + 1

    def follow_links(self):
        """A link leads nowhere while its slice is inactive."""
        active = {each.name: each for drive in self.pool_drives if drive.active for each in drive.slices}
        for path in self.paths.keys() - self.links.keys():
            del self.paths[path]
        for path, name in self.links.items():
            if path not in self.paths or self.paths[path] is not active.get(name):
                self.put(path, active.get(name))

    def destroy(self, drive):
        for each in drive.slices:
            self.oracle.erasing(each)
        self.make_blank(drive)

    def make_blank(self, drive):
        for each in drive.slices:
            each.data = []
        drive.group, drive.slices, drive.active = None, [], False
        self.follow_links()

    def erase(self, name):
        if not (drive := self.attached().get(name)) or (drive.active and drive.slices):
            raise Refused("it is gone, or its slices are active")
        self.destroy(drive)

    # What happens to the node

    def add_drive(self):
        if len(self.pool_drives) < MOST_DRIVES:
            self.pool_drives.append(drive := PoolDrive(f"drive{self.new_number()}", self.new_number()))
            self.note(f"{drive.name} is added")

    def pull(self):
        if name := self.pick("pull", self.attached()):
            drive = self.attached()[name]
            drive.attached = drive.active = False
            self.follow_links()

    def attach(self):
        away = {drive.name: drive for drive in self.pool_drives if not drive.attached}
        if name := self.pick("attach", away):
            away[name].attached = True

    def swap(self):
        self.pull()
        self.add_drive()

    def reboot(self):
        self.note("reboot")
        for drive in self.pool_drives:
            drive.active = False
        for claim in self.cluster.claims.values():
            claim.disk = None
        self.follow_links()
        self.crash()

    def come_back_blank(self):
        self.note("the machine is stopped, and its drives come back blank")
        for drive in self.attached().values():
            self.make_blank(drive)
        self.reboot()

    def reslice(self):
        self.configure(deviceSelector={"types": ["disk"]}, prepare={"slices": self.random.choice([1, 2])})

    def reinstall(self):
        self.end_admission()
        self.links.clear()
        self.follow_links()
        super().reinstall()

    # What is checked

    def is_outdated(self, volume):
        (drive,) = (each for each in self.pool_drives if each.name == volume.lies_on)
        return drive.group.layout != layout_of(self.config.classes[CLASS].prepare)

    def progress(self):
        return super().progress(), self.agent.ledger.history.groups

    def rest(self):
        super().rest()
        for pv in self.cluster.volumes.values():
            drive = self.paths.get(pv.path)
            if pv.phase == "Bound" and drive and drive is not self.drive_of(pv) and drive.secrets(but=pv.claim_uid):
                raise Broken(f"leak: the link of {pv} leads to {drive}")

    def all_are_served(self):
        super().all_are_served()
        for drive in self.attached().values():
            # A change to onDemand that was cut short and then reverted leaves a placeholder in the unused space.
            placeholders = {volume.identity for volume in drive.volumes.values() if volume.is_placeholder}
            slices = [each for each in drive.slices if each.name not in placeholders]
            if not slices or not all(each in self.paths.values() for each in slices):
                raise Broken(f"stall: {drive} is not served, although an operator freed everything")


class ModelObserver:
    def __init__(self, world):
        self.world, self.key_checks = world, {}

    def drives_were_written(self):
        pass

    def missing_support(self, encrypt):
        return ""

    def observe(self, config, history, pvs, entries, selection):
        world, attached = self.world, self.world.attached()
        members = {mark for group in history.groups.values() for member in group.members for mark in member.marks}
        cordoned = {mark for record in history.drives.values() if record.out_of_service for mark in record.marks}
        free = [drive for name, drive in attached.items() if name not in members | cordoned]
        names = world.mappings
        names |= {volume.identity: volume.name for group in history.groups.values() for volume in group.slices}
        return NodeFacts(
            config=config,
            history=history,
            pvs=pvs,
            groups={name: self._facts(group, history) for name, group in history.groups.items()},
            candidates=[
                Candidates(
                    storage_class=CLASS, settings=config.classes[CLASS], blank=[d.device for d in free if not d.group]
                )
            ],
            unrecorded=[drive.group for drive in free if drive.group],
            slice_links={path: names.get(identity, identity) for path, identity in world.links.items()},
        )

    def _facts(self, group, history):
        (member,) = group.members
        if not (drive := self.world.attached().get(member.marks[0])):
            found = MemberFacts(member, Presence.ABSENT)
        elif drive.group and drive.group.name == group.name:
            found = MemberFacts(member, Presence.LABELLED, drive.device)
        else:
            found = MemberFacts(member, Presence.OVERWRITTEN if drive.group else Presence.BLANK, drive.device)
        active = {each.name: each for each in drive.slices if drive.active} if found.device else {}
        sizes = {each.number: active[each.identity].size for each in group.logical_volumes if each.identity in active}
        states = {
            v.number: SliceState.OPEN if v.number in sizes else SliceState.INACTIVE for v in group.logical_volumes
        }
        in_use = {claim.disk.name for claim in self.world.cluster.claims.values() if claim.disk}
        busy = [
            each.number
            for each in group.slices
            if each.identity in in_use and (record := history.volumes.get(each.identity))
            if record.is_unwritten_replacement
        ]
        return GroupFacts(group=group, members=[found], slices=states, sizes=sizes, busy_replacements=busy)


class ModelWorkshop(Workshop):
    """Between its steps, anything may happen to the drive or to the agent."""

    def build(self, group, drives, cut, settings, tick):
        world = self.api.world
        live_check.before_destroying(self.other_pvs, group.members[0].marks, list(drives.values()))
        if (drive := self._drive(drives)).group:
            raise Refused("it is no longer blank")
        drive.group = group
        self._pause(group, drives)
        tick(None)
        for _ in range(cut.count):
            number = world.new_number()
            drive.slices.append(new := Drive(f"dm:LVM-{number}", number, True, cut.size, lies_on=drive.name))
            world.drives[new.name] = new
        group = drive.group = with_equal_slices(group, [each.name.removeprefix("dm:") for each in drive.slices])
        drive.active = True
        self._fill(drive)
        self._pause(group, drives)
        drive.group = replace(drive.group, stage=Stage.READY)
        self._done(f"built {[each.name for each in drive.slices]} on {drive.name}", "pools built")
        Coroutine.pause()
        return Result(replace(group, stage=Stage.READY))

    def _fill(self, drive):
        pass

    def recover(self, group, drives):
        if drives and (written := self._drive(drives, group).group).stage is Stage.READY:
            ready = replace(group, stage=Stage.READY)
            return Result(replace(ready, slices=() if group.layout.on_demand else written.slices))
        return self._remove(group, drives)

    def activate(self, group, drives, numbers, keep_queues):
        self._drive(drives, group).active = True
        self.api.world.follow_links()
        self._done(f"activated {list(drives.values())}", "pools activated")
        return Result(group)

    def give_up(self, group, *arguments):
        result = super().give_up(group, *arguments)
        self._done(f"gave up {group.stem}", "pools given up")
        return result

    def _check_unused(self, group, drives, wiped):
        for each in self._drive(drives, group).slices if drives else ():
            if each.name in {volume.identity for volume in group.slices} - set(wiped) and not each.looks_blank:
                raise Refused("it has data of no known claim")

    def _remove(self, group, drives, *_):
        if drives:
            self.api.world.destroy(self._drive(drives, group))
        self._done(f"removed the pool on {list(drives.values())}", "pools removed")
        Coroutine.pause()
        return Result(None)

    def _drive(self, drives, group=None):
        (node,) = drives.values()
        drive = self.api.world.attached().get(node)
        if not drive or (group and not (drive.group and drive.group.name == group.name)):
            raise WipeError(f"{node} is gone, or no longer has the agent's label")
        return drive

    def _pause(self, group, drives):
        Coroutine.pause()
        self._drive(drives, group)
        if self.api.world.fault():
            raise WipeError("LVM failed")

    def _done(self, what, kind):
        world = self.api.world
        world.note(f"  agent: {what}")
        world.tally[kind] += 1
        world.writes += 1


class PoolAgent(Agent):
    workshop_kind = ModelWorkshop

    def __init__(self, world):
        super().__init__(world)
        workshop = self.workshop_kind(world.state_dir, NODE, self.api, self.other_pvs, None)
        steps = Steps(world.clock, self.operations, ignore, ignore)
        self.allocator = Allocator(self.ledger, self.logical_volumes(workshop), steps, world.clock)
        self.preparer = Preparer(self.ledger, workshop, ModelObserver(world), steps, self.allocator, ignore)

    def logical_volumes(self, workshop):
        return None

    def prepared(self, preparation):
        pass

    def rescan(self):
        """As agent/discovery.py does."""
        world = self.world
        self.preparer.record_results()
        preparation = self.preparer.prepare(world.config, self.view.snapshot()[0], (), Selection(), self.view.demand())
        self.prepared(preparation)
        world.meanwhile()
        links = world.links | {path: link.target and link.identity for path, link in preparation.links.items()}
        links = {path: identity for path, identity in links.items() if identity}
        world.writes += links != world.links
        world.links = links
        world.follow_links()
        return preparation.amend(self.scanner.scan())
