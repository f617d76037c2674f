"""The drives' part of a pass: `withhold` comes before the volumes are planned, and `follow` after."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from agent.apply.erases import Erases
from agent.apply.events import Reporter
from agent.apply.local_drives import LocalDrives, Wanted
from agent.cluster.view import ClusterView
from agent.host.drives import DriveReader
from agent.host.scan import Scan
from agent.host.selection.selector import Verdict
from agent.ledger.file import Ledger
from agent.loop.drive_health import HealthLogs
from agent.model.drive import AttachedDrive, DriveRecord
from agent.model.erase import EraseProgress
from agent.plan.actions import Step
from agent.plan.drives import naming, requests, usage
from agent.plan.drives.health import judged
from agent.plan.drives.status import DriveFacts, DrivePlan, plan_drive
from common.contract.conditions import Condition
from common.contract.drive import DriveHealth, DriveState, DriveStatus, LocalDrive
from common.kube.api import Api

# `follow` goes over every drive. However many passes there are, it waits this long, or that long for each drive.
PACE, PACE_PER_DRIVE = 0.5, 0.02
_WITH_HEALTH_LOG = ("nvme", "scsi")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Observed:
    attached: Mapping[str, AttachedDrive]
    layout: usage.Layout
    with_health_log: Mapping[str, AttachedDrive]
    objects: Mapping[str, LocalDrive] | None
    boot_id: str


class Inventory:
    def __init__(
        self,
        *,
        api: Api,
        view: ClusterView,
        ledger: Ledger,
        reporter: Reporter,
        health_period: float,
        wake: Callable[[], None],
        rescan: Callable[[], None],
    ) -> None:
        self.objects = LocalDrives(api, view.node_name, reporter, self._on_request)
        self.health_logs = HealthLogs(api.clock, health_period, wake)
        self.statuses: Mapping[str, DriveStatus] = {}  # for the gauges, as is the next
        self.erase_progress: Mapping[str, EraseProgress] = {}
        self._clock = api.clock
        self._view = view
        self._ledger = ledger
        self._reporter = reporter
        self._wake = wake
        self._rescan = rescan
        self._reader = DriveReader(api.clock, wake)
        self._erases = Erases(api, wake)
        self._requests = 0  # grows with each change to a spec
        self._records: dict[str, DriveRecord] = {}  # also of the drives that are not worth a place in the ledger
        self._observed: _Observed | None = None
        self._observed_from: object = None
        self._planned: tuple[Sequence[Step], Sequence[Verdict]] | None = None
        self._follow_after = 0.0

    def withhold(self, scan: Scan) -> Scan:
        """Takes in the drives and the requests about them, and marks the entries whose volumes may not be offered."""
        self._planned = None
        self._record_erases()
        observed = self._observe(scan)
        self.health_logs.refresh(observed.with_health_log)
        for name, log in self.health_logs.latest.items():
            self._records[name] = judged(self._records[name], log)
        self._store(self.health_logs.latest)
        records = self._ledger.history.drives
        self._erases.stop_all_but([name for name, record in records.items() if record.erase_requested])
        return replace(scan, entries=usage.withhold(scan.entries, observed.layout, records, self._erases.progress()))

    def planned(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> None:
        """The volumes of the last `withhold` have been planned and applied."""
        self._planned = (steps, verdicts)

    def stand_by(self) -> None:
        self._planned, self.statuses = None, {}

    def follow(self) -> float | None:
        """Describes the drives, and starts the erases that are due. If it is too soon, it returns the time for it."""
        if not (self._planned and self._observed and (node := self._view.node)):
            return None
        if (now := self._clock.monotonic()) < self._follow_after:
            return self._follow_after
        plans = self._plan(self._observed, *self._planned)
        self._planned, self._follow_after = None, now + max(PACE, PACE_PER_DRIVE * len(plans))
        if not self._ledger.save():
            return None
        self._erases.ensure({name: plan.erase for name, plan in plans.items() if plan.erase})
        statuses = {name: plan.status for name, plan in plans.items() if self._is_listed(name, plan)}
        if (objects := self._observed.objects) is not None:
            statuses |= {name: found for name in objects.keys() - plans if (found := _as_missing(objects[name]))}
            self.objects.want(node, {name: self._wanted(name, objects, statuses) for name in (*statuses, *objects)})
        for name, status in statuses.items():
            self._reporter.drive_changed(name, self.statuses.get(name), status)
        self.statuses = statuses
        return None

    def _on_request(self) -> None:
        self._requests += 1
        self._wake()

    def _observe(self, scan: Scan) -> _Observed:
        hardware = self._reader.read()
        sources = (hardware, self._requests, [entry.volume and entry.volume.marks for entry in scan.entries])
        if self._observed and sources == self._observed_from:
            return self._observed
        objects, stored = self.objects.current(), self._ledger.history.drives
        drives = list(hardware.drives)
        if objects is not None or any(not record.node for record in stored.values()):
            drives += naming.stand_ins(scan.entries)
        attached = naming.name_drives(self._view.node_name, stored, drives)
        self._records = {name: record for name, record in self._records.items() if name in attached} | dict(stored)
        for name, drive in attached.items():
            self._records[name] = naming.described(self._records.get(name, DriveRecord()), drive)
        for name, found in (objects or {}).items():
            if record := self._records.get(name):
                self._records[name] = requests.take_in(record, found, name in attached, _new_token())
        self._store(self._records)
        if _out_of_service(stored) != _out_of_service(self._ledger.history.drives):
            self._rescan()  # a deviceSelector may now take the drive

        layout = usage.Layout(attached, hardware.placements)
        in_use = {name for entry in scan.entries if entry.volume for name, _ in layout.under(entry.volume)}
        self._observed_from = sources
        self._observed = _Observed(
            attached=attached,
            layout=layout,
            with_health_log={name: attached[name] for name in in_use if attached[name].drive.kind in _WITH_HEALTH_LOG},
            objects=objects,
            boot_id=scan.boot_id,
        )
        return self._observed

    def _plan(self, observed: _Observed, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> dict[str, DrivePlan]:
        self.erase_progress = self._erases.progress()
        plans = {}
        for name, found in usage.usage_of(self._records, observed.layout, steps, self._ledger.history.volumes).items():
            drive = observed.attached.get(name)
            facts = DriveFacts(
                name=name,
                node_name=self._view.node_name,
                boot_id=observed.boot_id,
                attached=drive,
                usage=replace(found, record=_with_token(found.record)),
                verdict=_told(verdicts, drive.node) if drive and not found.steps else "",
                erase=self.erase_progress.get(name),
            )
            plans[name] = plan_drive(facts)
        self._records = {
            name: plan.record
            for name, plan in plans.items()
            if name in observed.attached or (_is_worth_storing(plan.record) and not plan.forgotten)
        }
        self._store(plans)
        return plans

    def _store(self, names: Iterable[str]) -> None:
        """Copies those records to the ledger, which the pass saves before it acts on them."""
        drives = dict(self._ledger.history.drives)
        for name in names:
            if (record := self._records.get(name)) and _is_worth_storing(record):
                drives[name] = self._records[name] = _with_token(record)
            else:
                drives.pop(name, None)
        if drives != self._ledger.history.drives:
            self._ledger.history = replace(self._ledger.history, drives=drives)

    def _record_erases(self) -> None:
        for request, erasure in self._erases.collect():
            self._reporter.drive_erased(request.name, erasure)
            if (record := self._records.get(request.name)) and record.token == erasure.token:
                self._records[request.name] = replace(record, erasure=erasure)
                self._store([request.name])

    def _is_listed(self, name: str, plan: DrivePlan) -> bool:
        assert self._observed
        if plan.forgotten or name not in self._records:
            return False
        drive = self._observed.attached.get(name)
        return bool(plan.record.volumes or plan.record.out_of_service or (drive and drive.listed_if_unused))

    def _wanted(self, name: str, objects: Mapping[str, LocalDrive], statuses: Mapping[str, DriveStatus]) -> Wanted:
        found, record = objects.get(name), self._records.get(name)
        spec = record.spec if record else objects[name].spec
        return Wanted(
            planned_for=(found.uid, found.generation) if found else None, spec=spec, status=statuses.get(name)
        )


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
