"""The drives' part of a pass: `withhold` comes before the volumes are planned, and `follow` after."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import structlog

from agent.cluster.other_pvs import OtherPvs, PvsOfRetiringDrives
from agent.cluster.view import ClusterView
from agent.drives import usage
from agent.drives.erases import Erases
from agent.drives.health_logs import HealthLogs
from agent.drives.objects import LocalDrives, Wanted
from agent.drives.plan import (
    DriveFacts,
    DrivePlan,
    is_anothers,
    judged,
    left_to_others,
    lying_on,
    may_write,
    obeying,
    plan_drive,
    take_in,
)
from agent.drives.record import AttachedDrive, DriveRecord, EraseProgress
from agent.drives.selector import Verdict
from agent.drives.usage import described, name_drives, renamed, stand_ins
from agent.host.devices import DriveReader
from agent.host.scan import Scan
from agent.host.sysfs import Sysfs
from agent.ledger.file import Ledger
from agent.operations import Operations
from agent.pools.record import PoolSpace
from agent.volumes.actions import Step
from agent.volumes.events import Reporter
from common.contract.conditions import Condition
from common.contract.drive import DriveHealth, DriveState, DriveStatus, LocalDrive
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.runtime.frozen import frozen

log = structlog.get_logger()

# `follow` runs at most once in PACE seconds, or in PACE_PER_DRIVE seconds for each drive if that is longer.
PACE, PACE_PER_DRIVE = 0.5, 0.02
_WITH_HEALTH_LOG = ("nvme", "scsi")


@frozen(kw_only=True)
class _Observed:
    attached: Mapping[str, AttachedDrive]
    layout: usage.Layout
    with_health_log: Mapping[str, AttachedDrive]
    objects: Mapping[str, LocalDrive] | None
    pools: Sequence[PoolSpace]
    pool_on: Mapping[str, str]  # by the drive's name: the volume group that is using it
    boot_id: str


class Inventory:
    def __init__(
        self,
        *,
        api: Api,
        view: ClusterView,
        other_pvs: OtherPvs,
        operations: Operations,
        installation: str,
        ledger: Ledger,
        reporter: Reporter,
        health_period: float,
        wake: Callable[[], None],
        rescan: Callable[[], None],
        sysfs: Callable[[], Sysfs] = Sysfs,
    ) -> None:
        """`installation` is this one's name on the LocalDrives, unless the ledger has one from before."""
        self.objects = LocalDrives(api, view.node_name, reporter, self._on_request)
        self.health_logs = HealthLogs(api.clock, health_period, wake)
        self.statuses: Mapping[str, DriveStatus] = {}  # for the gauges, as is the next
        self.erase_progress: Mapping[str, EraseProgress] = {}
        self._clock = api.clock
        self._view = view
        self._installation = installation
        self._ledger = ledger
        self._reporter = reporter
        self._wake = wake
        self._rescan = rescan
        self._reader = DriveReader(api.clock, wake, sysfs)
        self._erases = Erases(other_pvs, operations, wake)
        self._elsewhere = PvsOfRetiringDrives(other_pvs, api.clock, wake)
        self._requests = 0  # grows with each change to a spec
        self._records: dict[str, DriveRecord] = {}  # also of the drives that are not worth a place in the ledger
        self._observed: _Observed | None = None
        self._observed_from: object = None
        self._planned: tuple[Sequence[Step], Sequence[Verdict]] | None = None
        self._follow_after, self._waits_until = 0.0, math.inf

    def withhold(self, scan: Scan) -> Scan:
        """Takes in the drives and the requests about them, and marks the entries whose volumes may not be offered."""
        self._planned = None
        self._claim_the_ledger()
        self._record_erases()
        observed = self._observe(scan)
        self.health_logs.refresh(observed.with_health_log)
        for name, log in self.health_logs.latest.items():
            self._records[name] = judged(self._records[name], log)
        self._store(self.health_logs.latest)
        records = self._ledger.history.drives
        self._erases.stop_all_but([name for name, record in records.items() if record.erase_requested])
        entries = usage.withhold(scan.entries, observed.layout, records, self._erases.progress())
        return replace(scan, entries=entries, attached_drives=frozenset(observed.attached))

    def planned(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> None:
        """The volumes of the last `withhold` have been planned and applied."""
        self._planned = (steps, verdicts)

    def stand_by(self) -> None:
        self._planned, self.statuses = None, {}

    def follow(self, can_wait: bool = False) -> float | None:
        """Describes the drives, and starts the erases that are due. If it is too soon, it returns the time for it.

        With `can_wait`, it gives way for a moment to the pass that comes next.
        """
        if not (self._planned and self._observed and (node := self._view.node)):
            return None
        if (now := self._clock.monotonic()) < self._follow_after:
            return self._follow_after
        if can_wait and now < (latest := min(self._waits_until, now + PACE)):
            self._waits_until = latest
            return latest
        self._waits_until = math.inf
        known = set(self._records)
        plans = self._plan(self._observed, *self._planned)
        self._planned, self._follow_after = None, now + max(PACE, PACE_PER_DRIVE * len(known))
        if not self._ledger.save():
            return None
        self._erases.ensure({name: plan.erase for name, plan in plans.items() if plan.erase})
        statuses = {name: plan.status for name, plan in plans.items() if self._is_listed(name, plan)}
        if (objects := self._observed.objects) is not None:
            unknown = [name for name in objects.keys() - known if self._is_ours_alone(objects[name])]
            statuses |= {name: found for name in unknown if (found := _as_missing(objects[name]))}
            ours = (*statuses, *unknown, *(name for name in plans if name in objects))
            self.objects.want(node, {name: self._wanted(name, objects, statuses) for name in ours})
        for name, status in statuses.items():
            self._tell_of_change(name, self.statuses.get(name), status)
        self.statuses = statuses
        return None

    def _on_request(self) -> None:
        self._requests += 1
        self._wake()

    def _claim_the_ledger(self) -> None:
        """A ledger may come from a Node of another name, whose LocalDrives are not this agent's to write."""
        history, node_name = self._ledger.history, self._view.node_name
        foreign = self.objects.of_other_nodes.copy() & self._records.keys()
        if history.node not in ("", node_name):
            foreign = set(history.drives)
        self._installation = history.installation or self._installation
        if foreign or (history.node, history.installation) != (node_name, self._installation):
            self._records = renamed(node_name, self._records | dict(history.drives), foreign)
            self._ledger.put_owner(node_name, self._installation)
            self._ledger.put_drives({})
            self._store(self._records)
            self._observed = None

    def _observe(self, scan: Scan) -> _Observed:
        hardware = self._reader.read()
        members = [(pool.name, pool.storage_class, pool.devices) for pool in scan.pools]
        marks = [entry.volume and entry.volume.marks for entry in scan.entries]
        sources = (hardware, self._requests, members, scan.pool_on, marks)
        if self._observed and sources == self._observed_from:
            return self._observed
        objects, stored = self.objects.current(), self._ledger.history.drives
        drives = list(hardware.drives)
        if objects is not None or any(not record.node for record in stored.values()):
            drives += stand_ins(scan.entries)
        attached = name_drives(self._view.node_name, stored, drives)
        self._records = {name: record for name, record in self._records.items() if name in attached} | dict(stored)
        for name, drive in attached.items():
            self._records[name] = described(self._records.get(name, DriveRecord()), drive)
        for name, found in (objects or {}).items():
            if (record := self._records.get(name)) and is_anothers(self._installation, found):
                self._records[name] = obeying(record, found)
            elif record:
                self._records[name] = take_in(record, found, name in attached, _new_token())
        self._store(self._records)
        if _out_of_service(stored) != _out_of_service(self._ledger.history.drives):
            self._rescan()  # a deviceSelector may now take the drive

        layout = usage.Layout(attached, hardware.placements, hardware.marks)
        in_use = {name for entry in scan.entries if entry.volume for name, _ in layout.under(entry.volume)}
        in_use |= {name for pool in scan.pools for each in pool.devices for name, _ in layout.under_device(each)}
        self._observed_from = sources
        self._observed = _Observed(
            attached=attached,
            layout=layout,
            with_health_log={name: attached[name] for name in in_use if attached[name].drive.kind in _WITH_HEALTH_LOG},
            objects=objects,
            pools=scan.pools,
            pool_on={name: pool for each, pool in scan.pool_on.items() for name, _ in layout.under_device(each)},
            boot_id=scan.boot_id,
        )
        return self._observed

    def _plan(self, observed: _Observed, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> dict[str, DrivePlan]:
        """It leaves out the drives that this agent may not answer for, or cannot yet."""
        self.erase_progress = self._erases.progress()
        volumes = self._ledger.history.volumes
        usages = usage.usage_of(self._records, observed.layout, steps, volumes, observed.pools, observed.boot_id)
        others_here, facts = self._of_other_installations(), {}
        for name, used in usages.items():
            drive, found = observed.attached.get(name), self.objects.cache.get(name)
            marks = observed.layout.marks_on(name, used.record)
            others = [pv for pv in lying_on(marks, found, others_here) if pv not in used.pvs]
            if not may_write(self._installation, found, used, bool(others)):
                self._records[name] = left_to_others(used) if others else used.record
                continue
            facts[name] = DriveFacts(
                name=name,
                node_name=self._view.node_name,
                boot_id=observed.boot_id,
                attached=drive,
                usage=replace(used, record=_with_token(used.record)),
                marks_on_it=marks,
                others_pvs=others,
                verdict=_told(verdicts, drive.node) if drive and not used.steps else "",
                pool=observed.pool_on.get(name, ""),
                erase=self.erase_progress.get(name),
            )
        plans = {each.name: plan_drive(each) for each in self._with_pvs_elsewhere(facts.values())}
        self._records = {
            name: record
            for name, record in (self._records | {name: plan.record for name, plan in plans.items()}).items()
            if name in observed.attached
            or (_is_worth_storing(record) and not (name in plans and plans[name].forgotten))
        }
        self._store(usages)
        return plans

    def _with_pvs_elsewhere(self, drives: Collection[DriveFacts]) -> Iterator[DriveFacts]:
        """A drive may have been moved, so other nodes are asked before it is called retired."""
        requests = {
            each.name: (each.name, each.usage.record.generation, each.attached is None)
            for each in drives
            if each.usage.record.spec.retire and not each.usage.pvs
        }
        answers = self._elsewhere.find({requests[d.name]: d.marks_on_it for d in drives if d.name in requests})
        for each in drives:
            if isinstance(pvs := answers[requests[each.name]] if each.name in requests else [], str):
                yield replace(each, unanswered=pvs)
            elif pvs is not None:
                yield replace(each, others_pvs=[*each.others_pvs, *pvs])

    def _of_other_installations(self) -> list[PersistentVolume]:
        """A PV that this agent has just created is in the ledger only by its name, until the next pass has seen it."""
        history = self._ledger.history
        just_created = {record.name for record in history.unseen_pvs().values()}
        return [pv for pv in self._view.pvs.values() if pv.uid not in history.pvs and pv.name not in just_created]

    def _is_ours_alone(self, found: LocalDrive) -> bool:
        """For an object whose drive is neither attached nor in the ledger."""
        others = lying_on((), found, self._of_other_installations())
        return not others and not is_anothers(self._installation, found)

    def _store(self, names: Iterable[str]) -> None:
        """Copies those records to the ledger, which the pass saves before it acts on them."""
        drives = dict(self._ledger.history.drives)
        for name in names:
            if (record := self._records.get(name)) and _is_worth_storing(record):
                drives[name] = self._records[name] = _with_token(record)
            else:
                drives.pop(name, None)
        self._ledger.put_drives(drives)

    def _record_erases(self) -> None:
        for request, erasure in self._erases.collect():
            what = f"{', '.join(erasure.partitions) or 'all'} of the drive {request.name}"
            told = f"erased {what} with {erasure.method}, and read back {erasure.bytes_verified} bytes"
            self._reporter.node_normal("DriveErased", told)
            if (record := self._records.get(request.name)) and record.token == erasure.token:
                self._records[request.name] = replace(record, erasure=erasure)
                self._store([request.name])

    def _tell_of_change(self, name: str, before: DriveStatus | None, now: DriveStatus) -> None:
        which = f"the drive {name} ({now.device})"
        if now.state == DriveState.MISSING and not (before and before.state == now.state):
            self._reporter.node_warning("DriveMissing", f"{which} is gone; {now.reason}")
        warns = now.health.code in (DriveHealth.FAILING, DriveHealth.HOT, DriveHealth.WORN)
        if warns and not (before and before.health == now.health):
            self._reporter.node_warning(f"Drive{now.health.code}", f"{which}: {now.health.message}")
        if before and before.state != now.state:
            log.info("a drive changed its state", drive=name, state=str(now.state), reason=now.reason)

    def _is_listed(self, name: str, plan: DrivePlan) -> bool:
        assert self._observed
        if plan.forgotten or name not in self._records:
            return False
        drive = self._observed.attached.get(name)
        return bool(plan.record.volumes or plan.record.out_of_service or (drive and drive.listed_if_unused))

    def _wanted(self, name: str, objects: Mapping[str, LocalDrive], statuses: Mapping[str, DriveStatus]) -> Wanted:
        found, record = objects.get(name), self._records.get(name)
        spec = record.spec if record else objects[name].spec
        return Wanted(found=found, spec=spec, status=statuses.get(name), installation=self._installation)


def _is_worth_storing(record: DriveRecord) -> bool:
    """A filesystem with no device is another one at each boot, and is not missed."""
    return record.out_of_service or bool(record.volumes and record.node)


def _with_token(record: DriveRecord) -> DriveRecord:
    return replace(record, token=_new_token()) if _is_worth_storing(record) and not record.token else record


def _new_token() -> str:
    return os.urandom(8).hex()


def _out_of_service(records: Mapping[str, DriveRecord]) -> set[str]:
    return {name for name, record in records.items() if record.out_of_service}


def _told(verdicts: Sequence[Verdict], node: str) -> str:
    return "; ".join(f'class "{each.storage_class}": {each.detail}' for each in verdicts if each.device == node)


def _as_missing(found: LocalDrive) -> DriveStatus | None:
    """For an object whose drive is neither attached nor in the ledger, as after a reinstall. None if it is to go."""
    status = found.status
    if not (status.served and status.device) or found.spec.forget == status.token:
        return None
    if status.state != DriveState.RETIRED:
        way_out = f"attach it again, or run kubectl localpv forget drive/{found.name}"
        status = replace(status, state=DriveState.MISSING, reason=way_out)
    health = Condition(DriveHealth.UNKNOWN, "it is not attached")
    return replace(status, health=health, volumes=(), claims=(), observed_generation=found.generation)
