"""Gives every device a verdict, and says which links should exist. It changes nothing itself."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from agent.config.model import ClassSettings
from agent.host.selection.checks import Inspection, Ruling, activity, mismatch
from agent.host.sysfs import BlockDevice, Sysfs
from agent.model.lifecycle import Clean, History
from agent.model.volume import BLOCK, Entry, Volume
from common.contract import names
from common.contract.volume import PersistentVolume
from common.runtime.clock import Clock
from common.runtime.tasks import Late, Tasks

SELECTED = "selected"
_ALIAS_FOLDERS = ("by-id", "by-path", "by-partuuid", "by-partlabel")
_BEST_NAMES = ("wwn-", "nvme-eui.")
_FROM_CONTENTS = "lvm-pv-uuid-"  # a tenant can make such a name, or copy another disk's


@dataclass(frozen=True, slots=True)
class Verdict:
    storage_class: str
    device: str  # its node
    code: str
    detail: str


@dataclass(frozen=True, slots=True)
class Link:
    identity: str
    path: str  # as this process sees it
    target: str  # empty while the disk is away: its kernel name may be another's by now


@dataclass(slots=True)
class Selection:
    verdicts: list[Verdict] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)  # by host path
    settles_in: float | None = None
    slow: bool = False  # a device has not answered yet, and may still be selected


@dataclass(frozen=True, slots=True)
class Taken:
    """What is already spoken for."""

    links: Mapping[str, str]  # those that the agent made: host path to identity
    identities: Collection[str]  # of disks that have a PV, or may hold data
    volumes: Collection[Volume]  # of the entries that someone else made

    @classmethod
    def of(cls, history: History, entries: Collection[Entry], pvs: Collection[PersistentVolume]) -> Self:
        identities = {identity for identity, record in history.volumes.items() if not isinstance(record.state, Clean)}
        identities |= {pv.annotations[names.DISK] for pv in pvs if names.DISK in pv.annotations}
        volumes = [entry.volume for entry in entries if entry.volume and entry.host_path not in history.links]
        return cls(history.links, identities, volumes)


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
        self._probes: Tasks[str, Ruling | None] = Tasks(clock, wake)
        self._readings: Tasks[str, BlockDevice] = Tasks(clock, wake)
        self._quiet_since: dict[str, tuple[object, float]] = {}  # by kernel name: its activity, and since when
        self._not_blank: dict[str, object] = {}

    def select(self, classes: Mapping[str, ClassSettings], taken: Taken) -> Selection:
        if not taken.links and not any(settings.device_selector for settings in classes.values()):
            return Selection()
        host = _HostDevices(self._sysfs(), self._readings)
        selection = Selection(links=_existing_links(host, classes, taken), slow=host.slow)
        states = {device.name: host.activity[device.name] for device in host.devices}
        self._not_blank = {name: state for name, state in self._not_blank.items() if states.get(name) == state}
        self._quiet_since = {name: since for name, since in self._quiet_since.items() if states.get(name) == since[0]}
        inspection = Inspection(host.sysfs, self._proc, set(self._not_blank))
        for name, settings in sorted(classes.items()):
            if settings.device_selector:
                for device in host.devices:
                    found = self._judge(settings, device, host, selection, taken, inspection)
                    selection.verdicts.append(Verdict(name, host.sysfs.node(device), found.code, found.detail))
                selection.verdicts += [Verdict(name, path, "error", cause) for path, cause in host.unreadable.items()]
        return selection

    def _judge(
        self,
        settings: ClassSettings,
        device: BlockDevice,
        host: "_HostDevices",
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
        if _spoken_for(device, host, selection, taken):
            return Ruling("already-a-volume", "it is a volume, overlaps one, or has been used as one")
        if rule.max_count is not None and len(own) >= rule.max_count:
            return Ruling("max-count", f"the class has its maxCount of {rule.max_count}")
        name, target = host.stable_name(device)
        if f"{settings.host_dir}/{name}" in selection.links or os.path.lexists(f"{settings.folder}/{name}"):
            name += f"-{names.digest(device.identity)[:8]}"
        if not settings.includes(name):
            return Ruling("no-match", f'its link, "{name}", would not match the namePattern')
        if refusal := self._refusal(device, host, selection, inspection):  # last, since it reads the disk
            return refusal
        now = self._clock.monotonic()
        since = self._quiet_since.setdefault(device.name, (host.activity[device.name], now))[1]
        if (wait := since + rule.settle_time - now) > 0 and self._patient:
            selection.settles_in = min(wait, selection.settles_in or wait)
            return Ruling("settling", f"it is taken once it has been left alone for {rule.settle_time:g} s")
        selection.links[f"{settings.host_dir}/{name}"] = Link(device.identity, f"{settings.folder}/{name}", target)
        return Ruling(SELECTED, f"its link is {settings.host_dir}/{name}")

    def _refusal(
        self, device: BlockDevice, host: "_HostDevices", selection: Selection, inspection: Inspection
    ) -> Ruling | None:
        found = self._probes.run({device.name: partial(inspection.refusal, device)})[device.name]
        if found is None:
            return None
        self._quiet_since.pop(device.name, None)
        selection.slow |= found == Late(hung=False)
        if not isinstance(found, Ruling):
            return Ruling("error", _cause(found))
        if found.code == "not-blank":
            self._not_blank[device.name] = host.activity[device.name]
        return found


class _HostDevices:
    """The devices and their names, read once."""

    def __init__(self, sysfs: Sysfs, probes: Tasks[str, BlockDevice]) -> None:
        self.sysfs = sysfs
        self.devices: list[BlockDevice] = []
        self.activity: dict[str, object] = {}
        self.unreadable: dict[str, str] = {}
        self._aliases = {kind: sysfs.aliases(kind) for kind in _ALIAS_FOLDERS}
        readings = {name: partial(sysfs.by_name, name) for name in sysfs.names()}
        found = probes.run(readings)  # a virtio disk's serial is a request to the disk, so even this can hang
        self.slow = Late(hung=False) in found.values()
        for name in readings:
            if not isinstance(device := found[name], BlockDevice):
                self.unreadable[f"{sysfs.dev}/{name}"] = f"sysfs cannot be read: {_cause(device)}"
                continue
            try:
                self.activity[name] = (device.identity, activity(device))
                self.devices.append(device)
            except OSError as error:
                self.unreadable[f"{sysfs.dev}/{name}"] = f"sysfs cannot be read: {error}"

    def paths(self, device: BlockDevice) -> list[str]:
        links = [f"disk/{kind}/{name}" for kind, found in self._aliases.items() for name in found.get(device.name, ())]
        if mapped := self.sysfs.mapper_name(device):
            links.append(f"mapper/{mapped}")
        return [self.sysfs.node(device), *(f"{self.sysfs.dev}/{link}" for link in links)]

    def stable_name(self, device: BlockDevice) -> tuple[str, str]:
        """A name for its link, and the link's target."""
        aliases = [name for name in self._aliases["by-id"].get(device.name, []) if not name.startswith(_FROM_CONTENTS)]
        best = [alias for prefix in (*_BEST_NAMES, "") for alias in aliases if alias.startswith(prefix)]
        return (best[0], f"{self.sysfs.dev}/disk/by-id/{best[0]}") if best else (device.name, self.sysfs.node(device))

    def device_at(self, target: str) -> BlockDevice | None:
        real = os.path.realpath(target)
        return next((device for device in self.devices if self.sysfs.node(device) == real), None)


def _cause(result: Exception | Late) -> str:
    return "it is slow to answer" if isinstance(result, Late) else str(result)


def _belongs(host_path: str, settings: ClassSettings) -> bool:
    folder, name = posixpath.split(host_path)
    return folder == settings.host_dir and settings.includes(name)


def _existing_links(host: _HostDevices, classes: Mapping[str, ClassSettings], taken: Taken) -> dict[str, Link]:
    """Each link follows its disk. One is forgotten when nothing is left of it, or an operator has retired it."""
    links = {}
    for host_path, identity in taken.links.items():
        folder, name = posixpath.split(host_path)
        candidates = sorted(classes.values(), key=lambda settings: not settings.includes(name))
        if not (settings := next((each for each in candidates if each.host_dir == folder), None)):
            continue
        path = f"{settings.folder}/{name}"
        current = os.readlink(path) if os.path.islink(path) else ""
        same = [device for device in host.devices if device.identity == identity and device.number and device.size]
        device = next((each for each in same if current and each is host.device_at(current)), same[0] if same else None)
        rule = settings.device_selector
        if not current and identity not in taken.identities:
            continue  # it has to pass every check again
        if not device:
            unsure = current and os.path.realpath(current) in host.unreadable
            links[host_path] = Link(identity, path, current if unsure else "")
        elif current or (rule and not mismatch(rule, device, host.paths(device))):
            links[host_path] = Link(identity, path, host.stable_name(device)[1])
    return links


def _spoken_for(device: BlockDevice, host: _HostDevices, selection: Selection, taken: Taken) -> bool:
    identities = {*taken.identities, *(link.identity for link in selection.links.values())}
    identities |= {volume.identity for volume in taken.volumes if volume.kind == BLOCK}
    used = [(each.number, each.below) for each in host.devices if each.identity in identities]
    used += [(volume.device, volume.below) for volume in taken.volumes if volume.device]
    return any(device.number in (number, *below) or number in device.below for number, below in used)
