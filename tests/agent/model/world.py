"""One node's random history, chosen by a seed. test_model.py says what is checked."""

import random
import shutil

from agent.config.model import Config
from agent.ledger.file import FILE
from agent.model.volume import GIB
from agent.model.wipe import Refused
from common.contract import names
from common.contract.drive import DriveSpec
from tests.agent.model.agent import CLASS, FOLDER, Agent, Crash, Time
from tests.agent.model.cluster import ALTERATIONS, PROTECTION, Kubernetes
from tests.agent.model.drives import DriveObjects
from tests.agent.model.oracle import Broken, Data, Drive, Oracle

STEPS = 120
MOST_PASSES = 60  # to come to rest
THIRD_PARTY = "example.com/backup"

# How often each thing happens. A history leaves out some of the troubles, so that the others meet more often.
ROUTINE = {"bind": 8, "write": 8, "release": 6, "control": 14, "hear": 12, "wipe": 10}
OPERATORS = {"delete": 3, "force": 2, "set_policy": 5, "hand_on": 3, "unlabel": 1, "finalizer": 1, "empty": 1}
DISKS = {"unmount": 2, "mount": 3, "swap": 2, "rename": 2, "link": 1, "grow": 1}
TROUBLES = OPERATORS | DISKS | {"relist": 2, "crash": 2, "protect_state": 1, "back_up": 3, "stray_manifest": 2}
BETWEEN_PASSES = {"make_pass": 22, "rest": 5, "second_thoughts": 3}
PAST = {"restore": 4, "old_manifest": 4, "manifest_of_an_edit": 2}
RARE = {"admission": 4, "corrupt": 0.5, "reinstall": 0.5, "restart_pod": 5, "outage": 2, "detour": 4, "visit": 3}
# After a stray manifest, only the watch can still tell of the changes before it. No agent could know without that.
MISS_EVENTS = ("relist", "crash", "outage", "corrupt", "reinstall", "reboot", "come_back_blank")


class World:
    def __init__(self, seed, state_dir, tally, only=""):
        self.random = rng = random.Random(seed)
        self.state_dir, self.tally, self.story = state_dir, tally, []
        self.cluster, self.clock = Kubernetes(), Time()
        self.oracle = Oracle(self)
        self.class_policy = rng.choice(["Delete", "Delete", "Retain"])
        self.unknown_data, self.verify_identity = rng.choice(["Publish", "Hold", "Hold", "Wipe"]), rng.random() < 0.85
        self.uses_jobs, self.wipe_after = rng.random() < 0.2, rng.choice(["0s", "0s", "0s", "500s"])
        self.events = ROUTINE | {name: weight for name, weight in TROUBLES.items() if rng.random() < 0.55}
        self.moves = self.events | BETWEEN_PASSES | {name: w for name, w in RARE.items() if rng.random() < 0.4}
        self.moves |= {name: weight for name, weight in PAST.items() if (name == only if only else rng.random() < 0.4)}
        self.has_inventory, self.drive_objects = rng.random() < 0.4, DriveObjects(self.cluster)
        self.moves |= {"ask_about_a_drive": 6} if self.has_inventory else {}
        self.fault_rate, self.race_rate = rng.choice([0, 0.03, 0.15]), rng.choice([0, 0.1, 0.4])
        self.device_share = rng.choice([0, 0.5, 1])
        self.places = [f"{FOLDER}/{name}" for name in "abc"[: rng.choice([1, 2, 2, 3])]]
        self.drives, self.paths, self.being_wiped = {}, {}, set()
        self.hang_rate, self.backups = rng.choice([0, 0, 0.1]), []
        self.state_read_only = self.calm = self.interrupted = self.shows_the_past = self.lost_its_ledger = False
        self.writes = self.last_rest = 0
        self.set_up_node()
        self.agent = self.new_agent()

    def set_up_node(self):
        self.configure(verifyDiskIdentity=self.verify_identity)
        for path in self.places[:2]:
            self.put(path, self.new_drive())

    def configure(self, **settings):
        settings |= {"hostDir": FOLDER, "unknownData": self.unknown_data, "wipeAfter": self.wipe_after}
        config = {"storageClassMap": {CLASS: settings}, "useJobForCleaning": self.uses_jobs}
        self.config = Config.model_validate(config)
        self.note(f"{config}, {self.class_policy}")

    def new_agent(self):
        return Agent(self)

    def hardware(self):
        """Each whole drive, with the volumes that lie on it. A disk that is at no path is still attached."""
        return {drive: [drive] for drive in self.drives.values()}

    def erase(self, name):
        drive = self.drives[name]
        if not drive.device and drive in self.paths.values():
            raise Refused("the erase waits until it is unmounted")
        self.oracle.erasing(drive)
        drive.erase("middle")

    def run(self):
        for _ in range(STEPS):
            try:
                self.act(self.moves)
            except Crash:
                self.restart_agent()
        self.rest()
        self.free_everything()

    def restart_agent(self):
        self.agent.die()
        self.agent = self.new_agent()

    def act(self, weights):
        (name,) = self.random.choices(list(weights), list(weights.values()))
        if self.shows_the_past and name in MISS_EVENTS:
            return
        getattr(self, name)()
        self.oracle.moved()

    def meanwhile(self):
        if not (self.calm or self.interrupted):
            self.interrupted = True
            try:
                while self.random.random() < self.race_rate:
                    self.act(self.events)
            finally:
                self.interrupted = False

    def fault(self):
        return not self.calm and self.random.random() < self.fault_rate

    def hangs(self):
        return not self.calm and self.random.random() < self.hang_rate

    def note(self, line):
        self.story.append(line)

    def pick(self, what, among):
        if not (among := list(among)):
            return None
        chosen = self.random.choice(among)
        self.note(f"{what} {chosen}")
        self.tally[what] += 1
        return chosen

    def pick_pv(self, what, which=lambda pv: True):
        return None if self.shows_the_past else self.pick(what, filter(which, self.cluster.volumes.values()))

    def drive_of(self, pv):
        return self.drives.get(pv.disk)

    # Tenants and Kubernetes

    def bind(self):
        name = self.random.choice(["data-0", "data-1", "data-2"])  # as a StatefulSet's, they come back
        if name not in self.cluster.claims and (pv := self.pick_pv("bind", lambda pv: pv.open_to(name))):
            claim = self.cluster.bind(pv, name)
            self.note(f"  to {name}:{claim.uid}")
            self.oracle.bound(pv, claim)
            if self.random.random() < 0.7:
                self.cluster.control(self.cluster.volumes[pv.name])
                self.write()

    def write(self):
        for pv in self.cluster.volumes.values():  # pods start
            claim, drive = self.cluster.claim_of(pv), self.paths.get(pv.path)
            if claim and pv.phase == "Bound" and drive and drive in self.oracle.disks[pv.path, claim.uid]:
                claim.disk = claim.disk or drive
        writers = (c for c in self.cluster.claims.values() if self.may_write(c) and self.random.random() < 0.7)
        if claim := self.pick("write", writers):
            self.oracle.wrote(claim, shows=not claim.disk.device or self.random.random() < 0.6)

    def may_write(self, claim):
        has_pv = any(pv.claim_uid == claim.uid for pv in self.cluster.volumes.values())
        in_place = claim.disk and self.paths.get(claim.path) is claim.disk
        return in_place and not claim.stopped and (has_pv or (claim.disk, claim.uid) in self.oracle.known)

    def restart_pod(self):
        """It gets whatever disk is at the path now."""
        if self.random.random() < 0.5:
            self.swap()
        self.rest()
        if pv := self.pick_pv("restart the pod of", lambda pv: pv.phase == "Bound" and self.paths.get(pv.path)):
            claim = self.cluster.claim_of(pv)
            claim.disk, claim.stopped = self.paths[pv.path], False
            self.oracle.witnessed(claim.disk, claim.uid)
            self.write()

    def release(self):
        if name := self.pick("release", self.cluster.claims):
            del self.cluster.claims[name]

    def control(self):
        for pv in list(self.cluster.volumes.values()):
            if self.random.random() < 0.8 and self.cluster.control(pv):
                self.note(f"controller: {self.cluster.volumes.get(pv.name) or f'{pv.uid} is gone'}")

    # Operators

    def delete(self):
        if pv := self.pick_pv("delete"):
            self.cluster.delete(pv.name)

    def force(self):
        if pv := self.pick_pv("force away"):
            if self.random.random() < 0.5:
                self.cluster.delete(pv.name)
            if pv.name in self.cluster.volumes:
                self.cluster.set_finalizers(pv, [])
            if pv.name in self.cluster.volumes:
                self.cluster.delete(pv.name)

    def set_policy(self):
        if pv := self.pick_pv("flip the policy of"):
            self.give_policy(pv, "Retain" if pv.policy == "Delete" else "Delete")

    def give_policy(self, pv, policy):
        self.oracle.policy_set(pv, policy)
        self.evict_others(pv)
        self.cluster.patch(pv.name, {"spec": {"persistentVolumeReclaimPolicy": policy}})

    def hand_on(self):
        if pv := self.pick_pv("hand on", lambda pv: pv.phase == "Released" and pv.claim_uid):
            heir = self.random.choice([None, None, {"namespace": "db", "name": "data-0", "uid": None}])
            self.oracle.handed_on(pv)
            self.evict_others(pv)
            self.cluster.patch(pv.name, {"spec": {"claimRef": heir}})

    def evict_others(self, pv):
        """Whoever gives a disk away stops the pod that still has it open under another PV."""
        for claim in self.cluster.claims.values():
            if claim.path != pv.path or claim.uid != pv.claim_uid:
                claim.stopped |= self.drive_of(pv) in (claim.disk, *self.oracle.disks[claim.path, claim.uid])

    def unlabel(self):
        if pv := self.pick_pv("unlabel", lambda pv: not pv.deleting):
            self.cluster.patch(pv.name, {"metadata": {"labels": {names.NODE: None}}})

    def finalizer(self):
        if pv := self.pick_pv("flip the finalizer of", lambda pv: THIRD_PARTY in pv.finalizers or not pv.deleting):
            self.cluster.set_finalizers(pv, sorted({*pv.finalizers} ^ {THIRD_PARTY}))

    def empty(self):
        if drive := self.pick("empty", (drive for drive in self.drives.values() if drive.data and not drive.device)):
            drive.data = []

    def ask_about_a_drive(self):
        if found := self.pick("ask about", (each for each in self.drive_objects.cache.values() if each.status.serial)):
            erase = DriveSpec(retire=True, erase=found.status.token)
            spec = self.random.choice([DriveSpec(), DriveSpec(), DriveSpec(cordoned=True), erase, erase])
            self.note(f"  {spec}")
            self.drive_objects.ask(found, spec)

    # The past, and admission

    def back_up(self):
        """At any moment, even between two steps of the agent."""
        self.note("a backup is taken")
        self.backups.append(self.cluster.backup())

    def passes_for_an_edit(self, saved):
        """The agent never saw that state, or it would have replaced the token. Nothing can tell it from a new edit."""
        now = self.cluster.volumes.get(saved.name)
        return now and saved.stamp == now.stamp and (saved.ref, saved.policy) != (now.ref, now.policy)

    def is_out_of_sight(self, saved):
        """No watch brings a PV without the agent's label, and the agent reads by name only those that it knows of."""
        return not saved.labelled and saved.name not in self.cluster.volumes

    def manifest_of_an_edit(self):
        """It is saved just after an edit that the agent sees, so it has the stamp from before that edit."""
        self.rest()
        if not (pv := self.pick_pv("set Retain, Delete and Retain on", lambda pv: pv.phase == "Bound")):
            return
        for policy in ("Retain", "Delete", "Retain"):
            self.give_policy(self.cluster.volumes[pv.name], policy)
            if policy == "Delete":
                saved = self.cluster.volumes[pv.name]
            self.rest()
        del self.cluster.claims[pv.ref["name"]]
        self.rest()
        if (now := self.cluster.volumes.get(pv.name)) and now.uid == pv.uid:
            self.oracle.went_back([self.cluster.apply(saved, whole=False)])
            self.after_the_past()

    def restore(self):
        self.rest()
        usable = (
            n
            for n, (pvs, _, _) in enumerate(self.backups, 1)
            if not any(self.passes_for_an_edit(pv) or self.is_out_of_sight(pv) for pv in pvs.values())
        )
        if backup := self.pick("restore", usable):
            living = {claim.uid for claim in self.cluster.claims.values()}
            self.cluster.restore(self.backups[backup - 1], bump_revision=self.random.random() < 0.5)
            living |= {pv.claim_uid for pv in self.cluster.volumes.values()}
            for claim in self.cluster.claims.values():  # its pod had ended, and cannot start again without a PV
                claim.stopped |= claim.uid not in living
            self.oracle.went_back(self.cluster.volumes.values())
            for pv in list(self.cluster.volumes.values()):
                self.note(f"  restored {pv}")
                for _ in range(self.random.choice([0, 1, 50])):
                    self.cluster.patch(pv.name, {"metadata": {"labels": {"any": self.cluster.uid("label")}}})
            self.agent.relist()
            self.after_the_past()

    def old_manifest(self):
        backups = self.backups
        if self.random.random() < 0.3:  # it was saved while the last claim but one had the volume
            for step in (self.rest, self.bind, self.rest):
                step()
            backups = self.backups[-1:]
            for step in (self.release, self.rest, self.bind):
                step()
        self.rest()
        now = self.cluster.volumes
        saved = [pv for volumes, _, _ in backups for pv in volumes.values() if pv.name in now]
        if self.random.random() < 0.5:
            saved = [pv for pv in saved if pv.claim_uid and now[pv.name].phase == "Bound"]
        if pv := self.pick("apply the old manifest", (pv for pv in saved if pv.stamp != now[pv.name].stamp)):
            whole = not pv.stamp or self.random.random() < 0.5
            self.oracle.went_back([self.cluster.apply(pv, whole)])
            self.after_the_past()

    def stray_manifest(self):
        """It is applied at any moment, even between two steps of the agent, and on top of changes that are unheard."""
        now, unheard = self.cluster.volumes, self.cluster.history[self.last_rest :]
        unwatched = {pv.name for _, pv in unheard if pv and not pv.labelled}
        saved = (pv for volumes, _, _ in self.backups for pv in volumes.values() if pv.name in now.keys() - unwatched)
        if not (self.shows_the_past or self.lost_its_ledger) and (
            pv := self.pick("stray manifest", (pv for pv in saved if pv.stamp and pv.stamp != now[pv.name].stamp))
        ):
            self.shows_the_past = True
            self.oracle.went_back([self.cluster.apply(pv, whole=self.random.random() < 0.5)])

    def after_the_past(self):
        """Any trouble may follow, but no claim binds and no operator acts until the agent has had its turn."""
        if self.random.random() < 0.3:
            self.restart_agent()
        events, self.events = self.events, {"control": 5, "hear": 5, "wipe": 3, "relist": 1}
        try:
            for _ in range(self.random.randrange(8)):
                self.act(self.events | {"make_pass": 10})
        finally:
            self.events = events
        self.rest()

    def admission(self):
        """It lasts until the next rest."""
        if self.cluster.denied or self.cluster.alteration:
            return
        if self.random.random() < 0.5:
            self.cluster.denied = self.pick("deny", ["create", "patch", "delete", "create patch", "patch delete"])
        else:
            self.cluster.alteration = self.pick("alter", ALTERATIONS)

    # The node

    def new_drive(self):
        number = len(self.drives) + 1
        drive = Drive(f"disk{number}", number, self.random.random() < self.device_share)
        if self.random.random() < 0.3:
            drive.data.append(data := Data("stranger", shows=True))
            self.oracle.unknowable(data)
        self.drives[drive.name] = drive
        return drive

    def put(self, path, drive):
        self.note(f"{path} is now {drive}")
        if drive and drive not in self.paths.values():
            drive.attachments += 1
        self.paths[path] = drive

    def unmount(self):
        if path := self.pick("unmount", self.paths):
            self.paths[path] = None
            if self.random.random() < 0.5:
                del self.paths[path]

    def mount(self):
        away = [drive for drive in self.drives.values() if drive not in self.paths.values()]
        if away and (path := self.pick("mount", (path for path in self.places if not self.paths.get(path)))):
            self.put(path, self.random.choice(away))

    def swap(self):
        away = [drive for drive in self.drives.values() if drive not in self.paths.values()]
        drive = self.random.choice(away) if away and self.random.random() < 0.6 else self.new_drive()
        self.put(self.pick("swap", self.places), drive)

    def rename(self):
        one, other = self.pick("rename", self.places), self.random.choice(self.places)
        drives = self.paths.get(one), self.paths.get(other)
        self.put(one, drives[1])
        self.put(other, drives[0])

    def detour(self):
        """A disk is given away and used under another name, and then returns."""
        home, away = self.pick("detour from", self.places), f"{FOLDER}/detour"
        self.put(away, self.paths.pop(home, None))
        self.rest()
        for step in (self.hand_on, self.rest, self.bind, self.release, self.rest):
            step()
        self.put(home, self.paths.pop(away))

    def visit(self):
        """A disk goes to another node, gets a claim there, and comes back. Or that claim ends, and leaves nothing."""
        if name := self.pick("end the claim of", self.cluster.elsewhere):
            drive = self.drives[(pv := self.cluster.elsewhere.pop(name)).disk]
            drive.data = [data for data in drive.data if data.owner != pv.claim_uid]
        elif path := self.pick("visit from", (path for path, drive in self.paths.items() if drive)):
            drive, self.paths[path] = self.paths[path], None
            self.rest()
            if drive not in self.paths.values():
                drive.data.append(Data(self.cluster.bind_elsewhere(drive.name).claim_uid, shows=True))
                drive.writes += 1
            self.put(path, drive)

    def link(self):
        self.put(self.pick("link", self.places), self.paths.get(self.random.choice(self.places)))

    def grow(self):
        self.pick("grow", self.drives.values()).size += GIB

    def protect_state(self):
        self.state_read_only = not self.state_read_only
        self.note(f"the state folder is read-only: {self.state_read_only}")

    # The agent

    def hear(self):
        self.agent.hear(self.random.choice([1, 2, None, None]))
        self.note(f"the watch is {len(self.cluster.history) - self.agent.api.watched} behind")

    def relist(self):
        self.note("relist")
        self.agent.relist()

    def wipe(self):
        """Lets a wipe take its next step, or a write that hangs go on."""
        if self.agent.paused:
            self.random.choice(self.agent.paused).advance()

    def second_thoughts(self):
        """An operator steps in just before a wipe, or during it."""
        steps = [self.release, self.cluster.run_controllers, self.agent.hear, self.make_pass, self.wipe, self.hear]
        steps.insert(self.random.choice([4, 5]), self.random.choice([self.set_policy, self.hand_on]))
        for step in (*steps, self.wipe):
            step()

    def make_pass(self):
        rescan = self.random.random() < 0.8
        self.note(f"pass, rescan={rescan}")
        self.clock.seconds += 400  # past any back-off, whose jitter is not seeded
        self.agent.make_pass(rescan)

    def crash(self):
        self.note("crash")
        self.tally["crashes"] += 1
        raise Crash

    def outage(self):
        self.note("the agent is down")
        needs_the_agent = ("hear", "relist", "wipe", "crash", "stray_manifest")
        missed = {name: weight for name, weight in self.events.items() if name not in needs_the_agent}
        for _ in range(self.random.randrange(12)):
            self.act(missed)
        self.crash()

    def corrupt(self):
        self.end_admission()
        self.note("the ledger is corrupted")
        self.clock.seconds += 20
        (self.state_dir / FILE).write_text("{")
        self.oracle.ledger_lost()
        self.lost_its_ledger = True
        self.crash()

    def reinstall(self):
        self.end_admission()
        self.note("the state folder is emptied")
        self.agent.die()
        shutil.rmtree(self.state_dir)
        self.state_dir.mkdir()
        self.oracle.ledger_removed()
        self.agent = self.new_agent()
        self.rest()

    def end_admission(self):
        if self.cluster.denied or self.cluster.alteration:
            self.rest()

    def calm_pass(self):
        """Whether a wipe was under way, or waits for its deadline."""
        self.cluster.run_controllers()
        self.agent.hear()
        self.clock.seconds += 400
        self.agent.make_pass()
        busy = any(wipe.attempt and "still exists" not in str(wipe.operation.error) for wipe in self.agent.wipes.all())
        while self.agent.paused:
            self.agent.paused[0].advance()
        return busy or self.agent.reconciler.next_deadline() is not None

    def progress(self):
        return self.writes, len(self.cluster.history), self.drive_objects.current()

    def rest(self):
        """No more trouble, until the agent has nothing left to do."""
        self.note("rest")
        self.calm, self.state_read_only, idle = True, False, 0
        if self.cluster.denied or self.cluster.alteration:
            for _ in range(6):
                self.calm_pass()
            if self.cluster.denied != "patch delete":
                self.oracle.nothing_unfit_is_offered()
            self.note("admission ends")
            self.cluster.denied, self.cluster.alteration = (), ""
        for _ in range(MOST_PASSES):
            before = self.progress()
            busy = self.calm_pass()
            idle = 0 if busy or before != self.progress() else idle + 1
            if idle == 2:
                break
        else:
            raise Broken("stall: the agent never stops writing or trying to wipe")
        for pv in self.cluster.volumes.values():
            if pv.phase == "Bound" and self.drive_of(pv):
                self.oracle.witnessed(self.drive_of(pv), pv.claim_uid)
        self.oracle.at_rest()
        self.backups.append(self.cluster.backup())
        self.calm = self.shows_the_past = self.lost_its_ledger = False
        self.last_rest = len(self.cluster.history)

    def free_everything(self):
        """An operator does what each PV says, and then every disk must be on offer."""
        self.note("free everything")
        self.cluster.claims.clear()
        while self.cluster.elsewhere:
            _, pv = self.cluster.elsewhere.popitem()
            for data in (data for data in self.drives[pv.disk].data if data.owner == pv.claim_uid):
                self.oracle.unknowable(data)
        self.drive_objects.put_all_in_service()
        for _ in range(4):
            self.cluster.run_controllers()
            for pv in list(self.cluster.volumes.values()):
                if THIRD_PARTY in pv.finalizers:
                    self.cluster.set_finalizers(pv, [each for each in pv.finalizers if each == PROTECTION])
                elif pv.claim_uid and pv.policy == "Retain":
                    self.give_policy(pv, "Delete")
                elif pv.ref:
                    self.cluster.delete(pv.name)
            self.rest()
            if not any(pv.ref or pv.deleting for pv in self.cluster.volumes.values()):
                break
        self.all_are_served()

    def all_are_served(self):
        self.oracle.all_offered()
