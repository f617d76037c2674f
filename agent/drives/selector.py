"""Gives every device a verdict, and says which links should exist. It changes nothing itself."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

from pydantic.alias_generators import to_camel

from agent.config.model import ClassSettings, Config, sources
from agent.drives.inspection import HELD, NOT_BLANK, Inspection, Look, Ruling, activity, mismatch
from agent.drives.links import MAPPED, belongs, existing_links, lost_links, new_link
from agent.host.devices import HostDevices, cause
from agent.host.sysfs import BlockDevice, Sysfs
from agent.ledger.history import History
from agent.model.marks import KnownVolumes, agree, marks_of_drive, resemble
from agent.model.volume import BLOCK, Entry, Link, Marks, Volume, capacity
from agent.pools.record import Group, stem_for
from agent.volumes.record import Record
from common.contract import names
from common.contract.volume import PersistentVolume
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.tasks import OUTLASTS_A_PASS, Late, Tasks

SELECTED, WAITING, ALREADY_A_VOLUME = "selected", "waiting", "already-a-volume"
NO_MATCH, MAX_COUNT = "no-match", "max-count"
CORDONED, SETTLING = "cordoned", "settling"
_IN_USE_OR_ABOUT_TO_BE = (SELECTED, WAITING, MAX_COUNT, CORDONED, SETTLING)
_MOST_TOLD = 6


@frozen(kw_only=True)
class Verdict:
    storage_class: str
    device: str  # its node
    code: str
    detail: str
    model: str = ""  # only if it is a drive, or of a type that the rule names


@dataclass(slots=True, kw_only=True)
class Found:
    """The drives that a rule of a class with `prepare` matches. They get no links, since they are to be built on."""

    blank: list[BlockDevice] = field(default_factory=list)  # they have passed every check
    in_use: list[BlockDevice] = field(default_factory=list)  # they are no volume, and may be in a group
    passed_over: set[str] = field(default_factory=set)  # the nodes of those that it leaves out, or that are in use
    settling: bool = False


@dataclass(slots=True, kw_only=True)
class Selection:
    verdicts: list[Verdict] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)  # by host path
    settles_in: float | None = None
    slow: bool = False  # a device has not answered yet, and may still be selected
    with_data: dict[str, int] = field(default_factory=dict)  # the nodes and sizes of those refused as not blank
    to_prepare: dict[tuple[str, int], Found] = field(default_factory=dict)  # by class, and by the rule's place in it
    kept: list[BlockDevice] = field(default_factory=list)  # those that a class has taken without linking them
    host: HostDevices | None = None  # unless there was no need to look

    @property
    def is_settled(self) -> bool:
        """Whether no device is on its way to being taken, so that only a change on the host would change this."""
        return not (self.slow or self.settles_in or any(found.blank for found in self.to_prepare.values()))


@frozen
class Taken:
    """What is already spoken for."""

    links: Mapping[str, str]  # those that the agent made, or is to make again: host path to identity
    identities: Collection[str]  # of volumes that have a PV, or may hold data
    volumes: Collection[Volume]  # of the entries that someone else made
    known: KnownVolumes
    out_of_service: Collection[Marks] = ()  # of the drives that are cordoned or retired
    groups: Collection[Group] = ()
    paused: Collection[str] = ()  # the classes that take nothing new
    missing: Collection[Record] = ()  # the used volumes that no entry leads to, other than slices
    lost_ledger: str = ""

    def why_it_may_have_kept_data(self, device: BlockDevice) -> str:
        """For a device with no signature. A volume would be held for the same reasons under any unknownData."""
        for record in self.missing:
            same_drive = any(resemble(marks, device.marks) for marks in (record.marks, *record.lies_on))
            if same_drive or capacity(record.size) == capacity(device.size):
                return f"it may be the missing disk of {record.claim or record.path}; give that volume up first"
        return self.lost_ledger and f"the ledger was unreadable; delete {self.lost_ledger} from the state folder"

    @classmethod
    def of(
        cls,
        history: History,
        entries: Collection[Entry],
        pvs: Collection[PersistentVolume],
        config: Config,
        lost_ledger: str,
    ) -> Self:
        identities = {identity for identity, record in history.volumes.items() if not record.is_idle}
        identities |= {identity for pv in pvs if (identity := history.identity_of(pv))}
        volumes = [entry.volume for entry in entries if entry.volume and entry.host_path not in history.links]
        links = lost_links(entries, pvs, config.classes) | dict(history.links)
        out_of_service = [drive.marks for drive in history.drives.values() if drive.out_of_service]
        known = history.known_volumes(pvs)
        present = {known.identify(entry.volume.identity, entry.volume.marks) for entry in entries if entry.volume}
        # A slice's record names no drive. Its group is found by its label, so a drive with no signature is not in it.
        present |= {key for key, record in history.volumes.items() if key.startswith(MAPPED) and not record.lies_on}
        missing = [record for identity, record in history.volumes.items() if record.is_used and identity not in present]
        return cls(
            links,
            identities,
            volumes,
            known,
            out_of_service,
            history.groups.values(),
            config.paused,
            missing,
            lost_ledger,
        )


class _Candidate(NamedTuple):
    """A device, as the classes that do or do not take noise see it."""

    name: str
    marks: Marks
    takes_noise: bool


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
        self._inspections: Tasks[_Candidate, Ruling | None] = Tasks(clock, wake, good_for=OUTLASTS_A_PASS)
        self._readings: Tasks[str, BlockDevice] = Tasks(clock, wake)
        self._host: HostDevices | None = None
        self._looks: dict[str, Look] = {}  # by kernel name
        self._quiet_since: dict[_Candidate, Look] = {}  # the first look that found the device as it is now

    def read_devices(self) -> HostDevices:
        return HostDevices(self._sysfs(), self._readings)

    def select(self, classes: Mapping[str, ClassSettings], taken: Taken, afresh: bool = True) -> Selection:
        """Unless `afresh`, nothing has changed on the host, so the last reading of its devices will do."""
        if (
            not taken.links
            and not taken.groups
            and not any(settings.device_selector for _, _, settings in sources(classes))
        ):
            return Selection()
        host = self._host = self._host if self._host and not (afresh or self._host.slow) else self.read_devices()
        host.devices = [_as_known(device, taken.known, host) for device in host.devices]
        candidates = [device for device in host.devices if not device.is_slice]
        selection = Selection(
            links=existing_links(host, classes, taken.links, taken.identities), slow=host.slow, host=host
        )
        states = {device.name: activity(device) for device in candidates}
        for name in [name for name, look in self._looks.copy().items() if states.get(name) != look.activity]:
            del self._looks[name]
        self._quiet_since = {key: at for key, at in self._quiet_since.items() if states.get(key.name) == at.activity}
        inspection = Inspection(host.sysfs, self._proc, self._looks, self._clock)
        for name, number, settings in sources(classes):
            if settings.device_selector:
                pool = selection.to_prepare.setdefault((name, number), Found()) if settings.prepare else None
                own = {
                    path: host.device_at(link.target)
                    for path, link in selection.links.items()
                    if link.target and belongs(path, settings)
                }
                rulings = {
                    host.sysfs.node(device): self._judge(
                        name, settings, pool, own, device, selection, taken, inspection
                    )
                    for device in candidates
                } | {node: Ruling("error", problem) for node, problem in host.unreadable.items()}
                if pool:
                    left_out = (NO_MATCH, MAX_COUNT, ALREADY_A_VOLUME)
                    pool.passed_over = {node for node, ruling in rulings.items() if ruling.code in left_out}
                kinds = ("disk", *settings.device_selector.types)
                models = {
                    host.sysfs.node(d): d.full_model or "unknown" for d in candidates if d.type in kinds and d.size
                }
                selection.verdicts += [
                    Verdict(storage_class=name, device=node, model=models.get(node, ""), **ruling._asdict())
                    for node, ruling in rulings.items()
                ]
        return selection

    def _judge(
        self,
        storage_class: str,
        settings: ClassSettings,
        pool: Found | None,
        own: dict[str, BlockDevice | None],
        device: BlockDevice,
        selection: Selection,
        taken: Taken,
        inspection: Inspection,
    ) -> Ruling:
        """`own` has the rule's links, each with the device that it leads to. A new link is added to it."""
        rule, host = settings.device_selector, selection.host
        assert rule and host
        if path := next((path for path, linked in own.items() if linked is device), None):
            return Ruling(SELECTED, f"its link is {path}")
        if problem := mismatch(rule, device, host):
            return Ruling(NO_MATCH, problem)
        if any(agree(marks, marks_of_drive(device.marks)) for marks in taken.out_of_service):
            return Ruling(CORDONED, "its drive is out of service; see kubectl localpv drives")
        if _spoken_for(device, host, selection, taken):
            return Ruling(ALREADY_A_VOLUME, "it is a volume, overlaps one, or has been used as one")
        count = len(own) + len(pool.blank if pool else ()) + _attached_members(settings, host, taken)
        full = rule.max_count is not None and count >= rule.max_count
        at_most = Ruling(MAX_COUNT, f"the class has its maxCount of {rule.max_count}")
        if full and not pool:  # a group is found on its drives even then
            return at_most
        name = f"{stem_for(storage_class, 0)}-0" if pool else _free_name(device, settings, selection)
        if not settings.includes(name):
            return Ruling(NO_MATCH, f'its link, "{name}", would not match the namePattern')
        why_noise_stays = taken.why_it_may_have_kept_data(device)
        key = _Candidate(device.name, device.marks, takes_noise=settings.wipes_unknown_data and not why_noise_stays)
        self._look_again_once_settled(key, rule.settle_time)
        if refusal := self._refusal(device, key, pool, selection, inspection):  # last, since it reads the drive
            if refusal.code == NOT_BLANK and settings.wipes_unknown_data and why_noise_stays:
                return Ruling(
                    NOT_BLANK, f"it has data, and is left alone despite unknownData: Wipe, since {why_noise_stays}"
                )
            return refusal
        if full:
            return at_most
        if storage_class in taken.paused:
            selection.kept.append(device)
            return Ruling(WAITING, "its class has a mistake in the new config; see the Node's ConfigRejected Event")
        if settling := self._settling(key, pool, rule.settle_time, selection):
            return settling
        if pool:
            pool.blank.append(device)
            selection.kept.append(device)
            return Ruling(SELECTED, "it is to be prepared")
        link = new_link(host, device.identity, f"{settings.folder}/{name}", host.link_targets(device)[0])
        path = f"{settings.host_dir}/{name}"
        selection.links[path], own[path] = link, device
        return Ruling(SELECTED, f"its link is {path}")

    def _look_again_once_settled(self, key: _Candidate, time: float) -> None:
        """A write that the kernel does not count shows only in a look that is made at the end of the settle time."""
        since, look = self._quiet_since.get(key), self._looks.get(key.name)
        if since and look and look.at < since.at + time <= self._clock.monotonic():
            del self._looks[key.name]

    def _settling(self, key: _Candidate, pool: Found | None, time: float, selection: Selection) -> Ruling | None:
        now = self._clock.monotonic()
        if (wait := self._quiet_since[key].at + time - now) <= 0 or not self._patient:
            return None
        selection.settles_in = min(wait, selection.settles_in or wait)
        if pool:
            pool.settling = True
        return Ruling(SETTLING, f"it is taken once it has been left alone for {time:g} s")

    def _refusal(
        self, device: BlockDevice, key: _Candidate, pool: Found | None, selection: Selection, inspection: Inspection
    ) -> Ruling | None:
        assert selection.host
        found = self._inspections.run({key: partial(inspection.refusal, device, key.takes_noise)})[key]
        if found is None and (look := self._looks.get(device.name)):
            if self._quiet_since.setdefault(key, look).digest != look.digest:
                self._quiet_since[key] = look
            return None
        found = found or Late(hung=False)  # that answer came late, and its look no longer holds
        if not isinstance(found, Late):
            self._quiet_since.pop(key, None)
        selection.slow |= found == Late(hung=False)
        if not isinstance(found, Ruling):
            return Ruling("error", cause(found))
        if found.code == NOT_BLANK:
            selection.with_data[selection.host.sysfs.node(device)] = device.size
        if pool and found.code in (NOT_BLANK, HELD):
            pool.in_use.append(device)
        return found


def idle_rules(
    classes: Mapping[str, ClassSettings], verdicts: Sequence[Verdict], entries: Collection[Entry]
) -> dict[str, str]:
    """For each class whose rules select none of the node's drives: those rules, and why each drive is left out.

    A rule is not idle if its class has volumes and it matches one, as when the drives were linked by hand before.
    """
    serving = {entry.storage_class for entry in entries if entry.volume}
    at_work = {each.storage_class for each in verdicts if each.code in _IN_USE_OR_ABOUT_TO_BE}
    at_work |= serving & {each.storage_class for each in verdicts if each.code == ALREADY_A_VOLUME}
    rules: dict[str, list[str]] = {}
    for name, _, settings in sources(classes):
        if rule := settings.device_selector:
            given = rule.model_dump(mode="json", exclude_unset=True, exclude={"settle_time"})
            rules.setdefault(name, []).append(json.dumps({to_camel(key): value for key, value in given.items()}))
    found = {}
    for name in rules.keys() - at_work:
        drives = [each for each in verdicts if each.storage_class == name and each.model]
        told = (
            f'{each.device} (model "{each.model}") is left out because {each.detail}' for each in drives[:_MOST_TOLD]
        )
        why = "; ".join(told) or "the node has no drive of that type"
        found[name] = f"its deviceSelector {' or '.join(rules[name])} selects no drive: {why}"
    return found


def _as_known(device: BlockDevice, known: KnownVolumes, host: HostDevices) -> BlockDevice:
    identity = known.identify(device.identity, device.marks, host.duplicated)
    return device if identity == device.identity else replace(device, identity=identity)


def _free_name(device: BlockDevice, settings: ClassSettings, selection: Selection) -> str:
    assert selection.host
    name = selection.host.link_name(device)
    taken = f"{settings.host_dir}/{name}" in selection.links or os.path.lexists(f"{settings.folder}/{name}")
    return f"{name}-{names.digest(device.identity)[:8]}" if taken else name


def _attached_members(settings: ClassSettings, host: HostDevices, taken: Taken) -> int:
    groups = (group for group in taken.groups if belongs(f"{group.host_dir}/{group.stem}-0", settings))
    members = [member for group in groups for member in group.members]
    return sum(any(agree(member.marks, device.marks) for device in host.devices) for member in members)


def _spoken_for(device: BlockDevice, host: HostDevices, selection: Selection, taken: Taken) -> bool:
    identities = {*taken.identities, *(link.identity for link in selection.links.values())}
    used = [each.marks for each in host.devices if each.identity in identities]
    used += [volume.marks for volume in taken.volumes if volume.kind == BLOCK]
    used += [each.marks for each in selection.kept] + [each.marks for group in taken.groups for each in group.members]
    if any(agree(marks, device.marks) for marks in used):  # it is the same drive, or cannot be told from it
        return True
    used_marks = {mark for marks in used for mark in marks}
    near = (each for each in host.devices if not used_marks.isdisjoint(each.marks))
    places = [
        (each.number, each.below)
        for each in near
        if each.identity in identities or any(agree(marks, each.marks) for marks in used)
    ]
    places += [(volume.device, volume.below) for volume in taken.volumes if volume.device]
    # The drives under a slice are spoken for by its group, which has to be found on them if the ledger lacks it.
    slices = {each.number for each in host.devices if each.is_slice}
    return any(
        device.number == number or number in device.below or (device.number in below and number not in slices)
        for number, below in places
    )
