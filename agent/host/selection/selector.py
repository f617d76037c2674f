"""Gives every device a verdict, and says which links should exist. It changes nothing itself."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from agent.config.model import ClassSettings, sources
from agent.host.devices import HostDevices, cause
from agent.host.selection.checks import NOT_BLANK, Inspection, Ruling, activity, mismatch
from agent.host.sysfs import BlockDevice, Sysfs
from agent.model.lifecycle import Clean, History
from agent.model.marks import KnownVolumes, agree, marks_of_drive
from agent.model.volume import BLOCK, WEAK, Entry, Marks, Volume
from common.contract import names
from common.contract.volume import PersistentVolume
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks

SELECTED = "selected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    storage_class: str
    device: str  # its node
    code: str
    detail: str


@dataclass(frozen=True, slots=True)
class Link:
    identity: str
    path: str  # as this process sees it
    target: str  # empty while the drive is away, since its kernel name may be another's by now


@dataclass(slots=True, kw_only=True)
class Selection:
    verdicts: list[Verdict] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)  # by host path
    settles_in: float | None = None
    slow: bool = False  # a device has not answered yet, and may still be selected
    with_data: dict[str, int] = field(default_factory=dict)  # the nodes and sizes of those refused as not blank


@dataclass(frozen=True, slots=True)
class Taken:
    """What is already spoken for."""

    links: Mapping[str, str]  # those that the agent made, or is to make again: host path to identity
    identities: Collection[str]  # of volumes that have a PV, or may hold data
    volumes: Collection[Volume]  # of the entries that someone else made
    known: KnownVolumes
    out_of_service: Collection[Marks] = ()  # of the drives that are cordoned or retired

    @classmethod
    def of(
        cls,
        history: History,
        entries: Collection[Entry],
        pvs: Collection[PersistentVolume],
        classes: Mapping[str, ClassSettings],
    ) -> Self:
        identities = {identity for identity, record in history.volumes.items() if not isinstance(record.state, Clean)}
        identities |= {pv.annotations[names.DISK] for pv in pvs if names.DISK in pv.annotations}
        volumes = [entry.volume for entry in entries if entry.volume and entry.host_path not in history.links]
        links = _lost_links(entries, pvs, classes) | dict(history.links)
        out_of_service = [drive.marks for drive in history.drives.values() if drive.out_of_service]
        return cls(links, identities, volumes, KnownVolumes.of(history, pvs), out_of_service)


def _lost_links(
    entries: Collection[Entry], pvs: Collection[PersistentVolume], classes: Mapping[str, ClassSettings]
) -> dict[str, str]:
    """A reinstalled node has neither ledger nor links, but each claimed PV names its drive. A slot is no proof."""
    present = {entry.host_path for entry in entries}
    return {
        pv.path: identity
        for pv in pvs
        for settings in (classes[pv.storage_class].sources if pv.storage_class in classes else ())
        if settings.device_selector and _belongs(pv.path, settings)
        if pv.claim and pv.published and pv.path not in present and not os.path.lexists(_seen_at(pv.path, settings))
        if not (identity := pv.annotations.get(names.DISK, WEAK)).startswith(WEAK)
    }


class Selector:
    """One that is not `patient` takes no notice of settleTime."""

    def __init__(
        self,
        clock: Clock,
        wake: Callable[[], None],
        patient: bool = True,
        sysfs: Callable[[], Sysfs] = Sysfs,
        proc: str = "/proc",
    ) -> None:
        self._clock = clock
        self._patient = patient
        self._sysfs = sysfs
        self._proc = proc
        self._inspections: Tasks[str, Ruling | None] = Tasks(clock, wake)
        self._readings: Tasks[str, BlockDevice] = Tasks(clock, wake)
        self._quiet_since: dict[str, tuple[object, float]] = {}  # by kernel name: its activity, and since when
        self._not_blank: dict[str, object] = {}

    def read_devices(self) -> HostDevices:
        return HostDevices(self._sysfs(), self._readings)

    def select(self, classes: Mapping[str, ClassSettings], taken: Taken) -> Selection:
        if not taken.links and not any(settings.device_selector for _, _, settings in sources(classes)):
            return Selection()
        host = self.read_devices()
        host.devices = [
            replace(device, identity=taken.known.identify(device.identity, device.marks, host.duplicated))
            for device in host.devices
        ]
        selection = Selection(links=_existing_links(host, classes, taken), slow=host.slow)
        states = {device.name: activity(device) for device in host.devices}
        self._not_blank = {name: state for name, state in self._not_blank.items() if states.get(name) == state}
        self._quiet_since = {name: since for name, since in self._quiet_since.items() if states.get(name) == since[0]}
        inspection = Inspection(host.sysfs, self._proc, set(self._not_blank))
        for name, _, settings in sources(classes):
            if settings.device_selector:
                rulings = {
                    host.sysfs.node(device): self._judge(settings, device, host, selection, taken, inspection)
                    for device in host.devices
                } | {node: Ruling("error", problem) for node, problem in host.unreadable.items()}
                selection.verdicts += [
                    Verdict(storage_class=name, device=node, **ruling._asdict()) for node, ruling in rulings.items()
                ]
        return selection

    def _judge(
        self,
        settings: ClassSettings,
        device: BlockDevice,
        host: HostDevices,
        selection: Selection,
        taken: Taken,
        inspection: Inspection,
    ) -> Ruling:
        rule = settings.device_selector
        assert rule
        own = {path: link for path, link in selection.links.items() if link.target and _belongs(path, settings)}
        if path := next((path for path, link in own.items() if host.device_at(link.target) is device), None):
            return Ruling(SELECTED, f"its link is {path}")
        if problem := mismatch(rule, device, host.paths(device)):
            return Ruling("no-match", problem)
        if any(agree(marks, marks_of_drive(device.marks)) for marks in taken.out_of_service):
            return Ruling("cordoned", "its drive is out of service; see kubectl localpv drives")
        if _spoken_for(device, host, selection, taken):
            return Ruling("already-a-volume", "it is a volume, overlaps one, or has been used as one")
        if rule.max_count is not None and len(own) >= rule.max_count:
            return Ruling("max-count", f"the class has its maxCount of {rule.max_count}")
        name = host.link_name(device)
        if f"{settings.host_dir}/{name}" in selection.links or os.path.lexists(f"{settings.folder}/{name}"):
            name += f"-{names.digest(device.identity)[:8]}"
        if not settings.includes(name):
            return Ruling("no-match", f'its link, "{name}", would not match the namePattern')
        state = activity(device)
        if refusal := self._refusal(device, state, selection, inspection):  # last, since it reads the drive
            if refusal.code == NOT_BLANK:
                selection.with_data[host.sysfs.node(device)] = device.size
            return refusal
        now = self._clock.monotonic()
        since = self._quiet_since.setdefault(device.name, (state, now))[1]
        if (wait := since + rule.settle_time - now) > 0 and self._patient:
            selection.settles_in = min(wait, selection.settles_in or wait)
            return Ruling("settling", f"it is taken once it has been left alone for {rule.settle_time:g} s")
        link = Link(device.identity, f"{settings.folder}/{name}", host.link_targets(device)[0])
        selection.links[f"{settings.host_dir}/{name}"] = link
        return Ruling(SELECTED, f"its link is {settings.host_dir}/{name}")

    def _refusal(
        self, device: BlockDevice, state: object, selection: Selection, inspection: Inspection
    ) -> Ruling | None:
        found = self._inspections.run({device.name: partial(inspection.refusal, device)})[device.name]
        if found is None:
            return None
        self._quiet_since.pop(device.name, None)
        selection.slow |= found == Late(hung=False)
        if not isinstance(found, Ruling):
            return Ruling("error", cause(found))
        if found.code == NOT_BLANK:
            self._not_blank[device.name] = state
        return found


def _belongs(host_path: str, settings: ClassSettings) -> bool:
    folder, name = posixpath.split(host_path)
    return folder == settings.host_dir and settings.includes(name)


def _seen_at(host_path: str, settings: ClassSettings) -> str:
    return f"{settings.folder}/{posixpath.basename(host_path)}"


def _existing_links(host: HostDevices, classes: Mapping[str, ClassSettings], taken: Taken) -> dict[str, Link]:
    """Each link follows its drive. One is forgotten when nothing is left of it, or an operator has retired it."""
    links = {}
    for host_path, identity in taken.links.items():
        folder, name = posixpath.split(host_path)
        candidates = sorted(
            (source for _, _, source in sources(classes)), key=lambda settings: not settings.includes(name)
        )
        if not (settings := next((each for each in candidates if each.host_dir == folder), None)):
            continue
        path, rule = _seen_at(host_path, settings), settings.device_selector
        current = os.readlink(path) if os.path.islink(path) else ""
        if not current and identity not in taken.identities:
            continue  # it has to pass every check again
        same = [device for device in host.devices if device.identity == identity and device.number and device.size]
        if not same:
            unsure = current and os.path.realpath(current) in host.unreadable
            links[host_path] = Link(identity, path, current if unsure else "")
        elif current or (rule and any(not mismatch(rule, device, host.paths(device)) for device in same)):
            # Multipath keeps its paths busy, so the link goes to the device on top of them.
            linked = host.device_at(current) if current else None
            device = max(same, key=lambda device: (len(device.below), device is linked))
            targets = host.link_targets(device)
            links[host_path] = Link(identity, path, current if current in targets else targets[0])
    return links


def _spoken_for(device: BlockDevice, host: HostDevices, selection: Selection, taken: Taken) -> bool:
    identities = {*taken.identities, *(link.identity for link in selection.links.values())}
    used: list[BlockDevice | Volume] = [each for each in host.devices if each.identity in identities]
    used += [volume for volume in taken.volumes if volume.kind == BLOCK]
    if any(agree(each.marks, device.marks) for each in used):  # it is the same drive, or cannot be told from it
        return True
    places = [(each.number, each.below) for each in host.devices if any(agree(u.marks, each.marks) for u in used)]
    places += [(volume.device, volume.below) for volume in taken.volumes if volume.device]
    return any(device.number in (number, *below) or number in device.below for number, below in places)
