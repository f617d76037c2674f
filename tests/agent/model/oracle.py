"""What is really on each disk, and what people allowed. It judges from that and the PVs, never from the ledger."""

from collections import defaultdict
from dataclasses import dataclass, field

from agent.model.volume import BLOCK, FILESYSTEM, GIB, Sample
from common.contract import names
from common.contract.volume import NOT_OFFERED
from tests.agent.model.cluster import NAMESPACE


class Broken(BaseException):
    """A promise. It is no Exception, or the wipe runner would take it for a failed wipe."""


@dataclass(eq=False)
class Data:
    owner: str  # a claim's UID, or "stranger" for what came with the disk
    shows: bool  # a test for blankness finds it
    known: bool = False  # the agent had every chance to record that this claim has this disk
    free: bool = False  # an operator or the config allows others to have it
    wipeable: bool = False  # the config allows a wipe
    kept: bool = False  # an operator handed it on, and the ledger knows that

    @property
    def noticeable(self):
        return self.shows or self.known


@dataclass(eq=False)
class Drive:
    name: str
    number: int
    device: bool
    size: int = 20 * GIB
    data: list = field(default_factory=list)
    writes: int = 0
    attachments: int = 0  # the kernel's count of writes begins anew with each
    lies_on: str = ""  # the name of a slice's drive

    @property
    def serial(self):
        return self.lies_on or self.name

    @property
    def kind(self):
        return BLOCK if self.device else FILESYSTEM

    @property
    def looks_blank(self):
        return not any(data.shows for data in self.data)

    def sample(self):
        digest = "" if self.looks_blank else f"after {self.writes} writes"
        counted = {"counter": f"{self.name}/{self.attachments}", "sectors_written": self.writes} if self.device else {}
        return Sample(digest=digest, **counted)

    def erase(self, part):
        self.writes += 1
        if part == "middle":
            self.data = []
        for data in self.data if self.device else ():
            data.shows = False

    def secrets(self, but=""):
        return [data for data in self.data if data.noticeable and not data.free and data.owner != but]


def _same_spec(pv, *specs):
    def essence(spec):
        return spec | {"claimRef": spec.get("claimRef", {}).get("uid")}

    return essence(pv.document["spec"]) in map(essence, specs)


class Oracle:
    def __init__(self, world):
        self.world, self.cluster = world, world.cluster
        # Both by (path, UID in the claimRef), which outlasts the PV.
        self.policy = {}
        self.disks = defaultdict(set)  # those that go with that claim
        self.known = set()  # (disk, claim UID)
        self.given_up = set()  # (disk, claim UID): that claim's Delete is for it, and its Retain for another disk
        self.ever_bound = set()  # PV UIDs
        self.strayed = set()  # (disk, PV UID): it left that PV's path, and the agent has not been at rest since

    def moved(self):
        for pv in self.cluster.volumes.values():
            if (drive := self.world.drive_of(pv)) and self.world.paths.get(pv.path) is not drive:
                self.strayed.add((drive, pv.uid))

    def bound(self, pv, claim):
        self.policy[pv.path, claim.uid] = pv.policy
        self.ever_bound.add(pv.uid)
        if drive := self.world.drive_of(pv):
            if self.world.paths.get(pv.path) is drive and (drive, pv.uid) not in self.strayed:
                self._no_secrets(drive, f"{claim.uid} got {pv}")
            self.disks[pv.path, claim.uid].add(drive)

    def wrote(self, claim, shows):
        if claim.disk in self.disks[claim.path, claim.uid]:
            living = {(each.path, each.uid) for each in self.cluster.claims.values()}
            for key in self.disks.keys() - living:
                self.disks[key].discard(claim.disk)  # no earlier release speaks for what this claim writes
            self.given_up = {(disk, uid) for disk, uid in self.given_up if disk is not claim.disk or uid == claim.uid}
        claim.disk.writes += 1
        claim.disk.data.append(Data(claim.uid, shows, (claim.disk, claim.uid) in self.known))

    def witnessed(self, drive, claim_uid):
        self.known.add((drive, claim_uid))
        for data in drive.data:
            data.known |= data.owner == claim_uid

    def unknowable(self, data):
        """Neither the ledger nor a PV can tell whose it is, so the class's unknownData decides."""
        data.free |= self.world.unknown_data == "Publish"
        data.wipeable |= self.world.unknown_data == "Wipe"

    def ledger_removed(self):
        self.ledger_lost()
        named = {pv.disk for pv in self.cluster.volumes.values() if pv.labelled and pv.claim_uid and not pv.deleting}
        for drive in self.world.drives.values():
            for data in drive.data:
                if drive.name not in named:
                    self.unknowable(data)

    def ledger_lost(self):
        self.known.clear()
        for drive in self.world.drives.values():
            for data in drive.data:
                data.known = data.kept = False

    def policy_set(self, pv, policy):
        self.policy[pv.path, pv.claim_uid] = policy
        self.given_up = {(drive, uid) for drive, uid in self.given_up if uid != pv.claim_uid}
        if policy == "Delete" and pv.claim_uid and (drive := self.world.drive_of(pv)):
            self.disks[pv.path, pv.claim_uid].add(drive)

    def handed_on(self, pv):
        self.policy[pv.path, pv.claim_uid] = "Retain"
        if drive := self.world.drive_of(pv):
            for data in drive.data:
                data.free, data.kept = True, data.known

    def went_back(self, pvs):
        """The past gives nothing away: a Retain stands for as long as the data that it was for."""
        for pv in pvs:
            drive, key = self.world.drive_of(pv), (pv.path, pv.claim_uid)
            if pv.policy == "Retain" or not (drive and drive.secrets()):
                self.policy[key] = pv.policy
            if drive and not pv.ref and drive not in self.world.paths.values():
                for data in drive.data:  # nothing is left to tell of a claim that the agent never saw
                    if not data.known:
                        self.unknowable(data)
            for claim in self.cluster.claims.values():  # a claim that lost its PV cannot start a pod again
                in_place = self.world.paths.get(pv.path) is drive
                claim.stopped |= claim.volume == pv.name and claim.uid != pv.claim_uid and not in_place

    def agent_wrote(self, before, pv):
        if before and not before.claim_uid and pv.claim_uid and pv.ref["name"] == "unknown-data" and not pv.held:
            self._released_for_unknown_data(pv)
        is_set_aside = before and before.ref and before.ref["namespace"] == NOT_OFFERED.namespace
        if is_set_aside and pv.claim_uid and pv.ref["namespace"] == NAMESPACE and not pv.held:
            self._made_for_its_claim(pv)
        if pv.held and self.policy.get(key := (pv.path, pv.claim_uid)) == "Delete":
            self.given_up |= {(drive, pv.claim_uid) for drive in self.disks[key] if drive.name != pv.disk}
        forces_delete = self.cluster.forces_delete("patch" if before else "create")
        is_its_own_policy = not self.cluster.alteration or self.policy.get((pv.path, pv.claim_uid)) == pv.policy
        if pv.policy == "Retain" or (forces_delete and pv.held and not pv.deleting):
            self.policy[pv.path, pv.claim_uid] = "Retain"
        elif before and before.disk != pv.disk and not self.world.drive_of(pv).data and is_its_own_policy:
            self.given_up.add((self.world.drive_of(pv), pv.claim_uid))  # an earlier Retain was for another disk
        in_use = not self.cluster.alteration and before and self.cluster.claim_of(before) and before.phase == "Bound"
        retained = before and before.document["spec"] | {"persistentVolumeReclaimPolicy": "Retain"}
        allowed = [before.document["spec"], retained] if before else []
        if in_use and before.capacity < pv.capacity <= self.world.drive_of(pv).size:  # the volume has grown
            allowed.append(before.document["spec"] | {"capacity": pv.document["spec"]["capacity"]})
        if in_use and self._has_a_rival_claim(before, pv):
            allowed.append(retained | {"claimRef": pv.ref})
        if in_use and (pv.deleting > before.deleting or not _same_spec(pv, *allowed)):
            raise Broken(f"loss: the agent changed or deleted {before}, which is in use")
        if before is None and pv.disk in self.world.being_wiped:
            raise Broken(f"loss: the agent published {pv} during a wipe")
        if not pv.ref and (before is None or before.ref):
            self._no_secrets(drive := self.world.drive_of(pv), f"the agent offered {pv}")
            if any(claim.disk is drive and self.world.may_write(claim) for claim in self.cluster.claims.values()):
                raise Broken(f"leak: the agent offered {pv}, which a pod still uses")
            self.world.tally["offers"] += 1
        if pv.held and not (before and before.held):
            self.world.tally["holds"] += 1

    def _has_a_rival_claim(self, before, pv):
        """Two claims name this PV, and it is now held for the other, which has had its disk."""
        rival = self.cluster.claim_of(pv)
        is_rival = rival and rival.uid != before.claim_uid and rival.volume == pv.name
        return is_rival and pv.held and self._has_had(rival, self.world.drive_of(pv))

    def _has_had(self, claim, drive):
        return (drive, claim.uid) in self.known or drive in self.disks[claim.path, claim.uid]

    def _made_for_its_claim(self, pv):
        self._no_secrets(drive := self.world.drive_of(pv), f"the agent gave {pv} to its claim")
        self.policy[pv.path, pv.claim_uid] = pv.policy
        self.disks[pv.path, pv.claim_uid].add(drive)
        self.world.tally["volumes served"] += 1

    def _released_for_unknown_data(self, pv):
        drive = self.world.drive_of(pv)
        if kept := [data for data in drive.data if data.noticeable and not data.wipeable]:
            raise Broken(f"loss: the agent released {pv} for a wipe, though it has {kept}")
        self.policy_set(pv, "Delete")
        self.world.tally["first wipes"] += 1

    def erasing(self, drive):
        """Only a release with Delete gives up a claim's data, and only the config gives up a stranger's."""
        self._not_bound_elsewhere(drive)
        living = {claim.uid for claim in self.cluster.claims.values()}
        policies = (
            self.policy.get(key) for key, disks in self.disks.items() if drive in disks and key[1] not in living
        )
        released = "Delete" in policies or any(each is drive for each, _ in self.given_up)
        for data in drive.data:
            knowable = data.known or (data.shows and drive in self.world.paths.values())
            given_up = (released and data.owner not in living) or ((data.free or data.wipeable) and not data.kept)
            if knowable and not given_up:
                raise Broken(f"loss: {drive} is erased, though nobody gave up {data}")

    def _not_bound_elsewhere(self, drive):
        if self.cluster.is_bound_elsewhere(drive.name):
            raise Broken(f"loss: {drive} is destroyed while another node has a claim on it")

    def wiping(self, drive, path, claim_uid):
        self._not_bound_elsewhere(drive)
        for pv in self.cluster.volumes.values():
            if pv.path == path and names.WIPE_AT in pv.notes and not self.world.shows_the_past:
                raise Broken(f"loss: {drive} is wiped while {pv} promises that its data is whole")
        owners = {data.owner for data in drive.data if data.known}
        for claim in self.cluster.claims.values():
            if claim.uid in owners and claim.path == path and not claim.stopped:
                raise Broken(f"loss: {drive} is wiped for {claim_uid}, while the live claim {claim.uid} has data on it")
        living = {claim.uid for claim in self.cluster.claims.values()}
        due = {
            uid for (at, uid), disks in self.disks.items() if drive in disks and self.policy.get((at, uid)) == "Delete"
        }
        others = [data for data in drive.data if data.owner not in {claim_uid, *(due - living)} and data.noticeable]
        is_its_disk = drive in self.disks[path, claim_uid] or (drive, claim_uid) in self.given_up
        if others and not is_its_disk and self.world.verify_identity:
            raise Broken(f"loss: {drive} is not the disk that {claim_uid} released at {path}")
        if drive.data and any(claim.uid == claim_uid and claim.path == path for claim in self.cluster.claims.values()):
            raise Broken(f"loss: {drive} is wiped while {claim_uid} exists")
        self.still_wiping(drive, path, claim_uid)
        for data in drive.data:
            data.known = True

    def still_wiping(self, drive, path, claim_uid):
        if drive.data and self.policy.get((path, claim_uid)) != "Delete" and (drive, claim_uid) not in self.given_up:
            raise Broken(f"loss: {drive} is wiped, though the policy for {claim_uid} at {path} is not Delete")

    def at_rest(self):
        """Every PV is in use, rightly on offer or says why not, and every disk in the folder has one."""
        paths, volumes = self.world.paths, list(self.cluster.volumes.values())
        self.strayed.clear()
        self.moved()
        for pv in volumes:
            self._settled(pv, paths.get(pv.path), [other for other in volumes if other is not pv])
        for path, drive in paths.items():
            if drive and self.world.drive_objects.out_of_service(drive):
                if any(pv.path == path and not (pv.ref or pv.deleting) for pv in volumes):
                    raise Broken(f"stall: {drive} is out of service, and still on offer")
            elif drive and not any(paths.get(pv.path) is drive or self._holds_up(pv, drive) for pv in volumes):
                raise Broken(f"stall: {drive} at {path} has no PV")

    def _holds_up(self, pv, drive):
        """A deleted PV that says what it waits for. A pool is built anew only once all of its slices' PVs have gone."""
        own = self.world.drive_of(pv)
        pools = {each.lies_on for each in (own, self.world.paths.get(pv.path)) if each}
        return pv.deleting and (
            own is drive or (drive.lies_on and drive.lies_on in pools and self.world.is_outdated(drive))
        )

    def nothing_unfit_is_offered(self):
        """This holds while admission interferes too."""
        for pv in self.cluster.volumes.values():
            if not (pv.ref or pv.deleting):
                drive = self.world.paths.get(pv.path)
                may_be_outdated = (
                    self.world.shows_the_past or pv.uid in self.ever_bound
                )  # its disk may have been replaced
                names_an_old_disk = may_be_outdated and "patch" in self.cluster.denied
                if drive is None or (drive is not self.world.drive_of(pv) and not names_an_old_disk):
                    raise Broken(f"leak: {pv} is still on offer, with {drive} at its path")
                self._no_secrets(drive, f"{pv} is on offer")

    def _settled(self, pv, drive, others):
        in_place = drive and drive.name == pv.disk
        beside = [other for other in others if drive and self.world.paths.get(other.path) is drive]
        status = pv.notes.get(names.STATUS, "")
        waits = status.startswith("Waiting") and "kubectl" in status
        if pv.phase == "Bound":
            fine = in_place or names.HEALTH in pv.notes
        elif pv.deleting:
            fine = waits  # for a third party's finalizer
        elif pv.claim_uid and pv.policy == "Delete":
            displaced = any(claim.volume == pv.name for claim in self.cluster.claims.values())
            displaced |= drive is not None and any(self._has_had(each, drive) for each in self.cluster.claims.values())
            claims = self.cluster.claims.values()
            within_reach = (disk for claim in claims for disk in (claim.disk, self.world.paths.get(claim.path)))
            displaced |= drive is not None and drive in within_reach
            displaced |= drive is not None and self.cluster.is_bound_elsewhere(drive.name)
            fine = waits and (displaced or drive is None or beside or any(other.disk == drive.name for other in others))
        elif pv.claim_uid:
            fine = self.policy.get((pv.path, pv.claim_uid)) == "Retain"
        elif pv.ref and drive is None:
            fine = pv.ref["namespace"] == NAMESPACE and names.HEALTH in pv.notes
        else:
            rivals = [o for o in beside if o.labelled and (o.phase == "Bound" or not (o.ref or o.deleting))]
            if not in_place or rivals:
                raise Broken(f"leak: {pv} is still on offer, with {drive} at its path")
            self._no_secrets(drive, f"{pv} is on offer")
            fine = not pv.ref or pv.ref["namespace"] == NAMESPACE
        if not fine:
            raise Broken(f"stall: {pv} neither moves on nor says why, with {drive} at its path")

    def all_offered(self):
        offered = {pv.disk for pv in self.cluster.volumes.values() if not pv.ref}
        if missing := [drive for drive in self.world.paths.values() if drive and drive.name not in offered]:
            raise Broken(f"stall: {missing[0]} is not offered, although an operator freed everything")

    def _no_secrets(self, drive, what):
        if secrets := drive.secrets():
            raise Broken(f"leak: {what} with {secrets}")
