"""Finds the PVs anywhere in the cluster that stand for a disk of this node, as after that disk was moved here.

A slot (a `weak:` mark) repeats across nodes, so it is never searched for. Serials and filesystem UUIDs repeat too, on
cloned and virtual machines. So other nodes' PVs that match only by one of those are ignored if a running agent on
another node has a healthy PV with that same mark.
"""

import math
import os
import posixpath
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from itertools import chain
from typing import NamedTuple

from agent.cluster.view import UNLABELLED
from agent.model.marks import is_worldwide, lasting
from agent.model.pvs import is_on, mark_label, mark_labels_of, stands_for_any
from agent.model.volume import Marks
from common.contract import names
from common.contract.objects import Node
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.election import LeaseSettings
from common.kube.errors import ApiError
from common.kube.resources import LEASES, NODES, VOLUMES
from common.runtime.clock import Clock
from common.runtime.flags import is_object_name
from common.runtime.tasks import OUTLASTS_A_PASS, Late, Tasks

ASK_AGAIN_AFTER = 5.0
# Selects PVs that stand for a replacement or have no `disk` label yet. They are matched by their annotations.
_WITHOUT_DISK_LABEL = f"{names.NODE},!{names.DISK}"
_LABELS_IN_A_SELECTOR = 100  # A proxy in front of the API server may refuse a URL of more than 8 KiB.
_ByLabel = dict[str, dict[str, PersistentVolume]]  # The inner key is the PV's name.


class Sought(NamedTuple):
    """A volume's marks, and those of each device that it lies on."""

    marks: Marks
    lies_on: Iterable[Marks] = ()


def lease_name(lease: LeaseSettings, node_name: str) -> str:
    return names.shorten(f"{lease.name}-{node_name}", 253)


class OtherPvs:
    """`lease` has this installation's base Lease name, to which `lease_name` adds a node's name."""

    def __init__(self, api: Api, node_name: str, lease: LeaseSettings | None) -> None:
        self.api = api
        self._node_name = node_name
        self._lease = lease

    def search(self, marks: Marks) -> list[PersistentVolume]:
        return self.search_each({marks: Sought(marks)})[marks]

    def search_each(self, volumes: Mapping[Hashable, Sought]) -> dict[Hashable, list[PersistentVolume]]:
        """The PVs for each volume, for the devices that it lies on, and for a filesystem on it."""
        own = {key: lasting(volume.marks) for key, volume in volumes.items()}
        wanted = {key: [*own[key], *lasting(chain(*volume.lies_on))] for key, volume in volumes.items()}
        of_disk, on_device = self._list(chain(*wanted.values()), chain(*own.values()))
        answers = {}
        for key in volumes:
            found: dict[str, PersistentVolume] = {}
            for mark in wanted[key]:
                label = mark_label(mark)
                pvs = of_disk[label] | (on_device[label] if mark in own[key] else {})
                repeats = not is_worldwide(mark) and any(map(self._is_in_place_elsewhere, pvs.values()))
                found |= {name: pv for name, pv in pvs.items() if not repeats or self.is_on_this_node(pv)}
            answers[key] = [found[name] for name in sorted(found)]
        return answers

    def _list(self, disks: Iterable[str], devices: Iterable[str]) -> tuple[_ByLabel, _ByLabel]:
        """The PVs whose volume has one of the first marks, and those whose filesystem is on one of the second."""
        of_disk: _ByLabel = {mark_label(mark): {} for mark in disks}
        on_device: _ByLabel = {mark_label(mark): {} for mark in devices}
        selectors = [_WITHOUT_DISK_LABEL] if of_disk else []
        selectors += [*_any_of(names.DISK, of_disk), *_any_of(names.DEVICE, on_device)]
        for selector in selectors:
            for pv in map(PersistentVolume.decode, self.api.items(VOLUMES, query={"labelSelector": selector})):
                for label in mark_labels_of(pv) & of_disk.keys():
                    of_disk[label][pv.name] = pv
                if (label := pv.labels.get(names.DEVICE, "")) in on_device:
                    on_device[label][pv.name] = pv
        return of_disk, on_device

    def on_this_node(self, marks: Marks, paths: Collection[str]) -> list[PersistentVolume]:
        """This node's PVs, of any installation, that have one of the marks.

        A PV with no `disk` annotation, such as a hand-made one, is matched by `paths` instead.
        """
        document = self.api.get(NODES, self._node_name)
        node, labels = Node.decode(document) if document else None, set(map(mark_label, marks))
        queries = ({"labelSelector": f"{names.NODE}={names.label_value(self._node_name)}"}, UNLABELLED)
        listed = (each for query in queries for each in self.api.items(VOLUMES, query=query))
        local = (PersistentVolume.decode(each) for each in listed if "local" in each["spec"])
        return [
            pv
            for pv in local
            if self.is_on_this_node(pv) or (node and is_on(node, pv))
            if stands_for_any(pv, labels) or (names.DISK not in pv.annotations and _leads_to_any(pv.path, paths))
        ]

    def as_they_are_now(self, pvs: Iterable[PersistentVolume]) -> list[PersistentVolume]:
        """Reads them again by name, which is cheaper than another search. Those that are gone are left out."""
        documents = ((pv.uid, self.api.get(VOLUMES, pv.name)) for pv in pvs)
        return [PersistentVolume.decode(now) for uid, now in documents if now and now["metadata"]["uid"] == uid]

    def is_on_this_node(self, pv: PersistentVolume) -> bool:
        return pv.labels.get(names.NODE) == names.label_value(self._node_name)

    def _is_in_place_elsewhere(self, pv: PersistentVolume) -> bool:
        """Whether the PV's own agent is at work on another node, and finds nothing wrong with its disk."""
        node_name = pv.annotations.get(names.NODE_NAME, "")
        if pv.health or self.is_on_this_node(pv) or not (self._lease and is_object_name(node_name)):
            return False
        conditions = (self.api.get(NODES, node_name) or {}).get("status", {}).get("conditions", ())
        if not any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
            return False
        held = (self.api.get(LEASES, lease_name(self._lease, node_name), self._lease.namespace) or {}).get("spec", {})
        if not (held.get("holderIdentity") and held.get("renewTime")):
            return False
        age = self.api.clock.now() - datetime.fromisoformat(held["renewTime"])
        return age < timedelta(seconds=self._lease.duration)


def _any_of(key: str, values: Iterable[str]) -> list[str]:
    """Label selectors that together match each of the values."""
    ordered, size = sorted(values), _LABELS_IN_A_SELECTOR
    return [f"{key} in ({','.join(ordered[first : first + size])})" for first in range(0, len(ordered), size)]


def _leads_to_any(path: str, paths: Collection[str]) -> bool:
    """A hand-made PV may name a device by any of its links under /dev, which the agent shares with the node."""
    return posixpath.normpath(path) in paths or (path.startswith("/dev/") and os.path.realpath(path) in paths)


class _Answer(NamedTuple):
    pvs: list[PersistentVolume] | str | None
    good_until: float


_UNASKED = _Answer(None, 0)


class PvsOfRetiringDrives:
    """Finds other nodes' PVs for the drives that are being retired.

    A search is costly, so there is one for each request to retire. The PVs that it finds are then read again by name.
    """

    def __init__(self, other_pvs: OtherPvs, clock: Clock, wake: Callable[[], None]) -> None:
        self._other_pvs = other_pvs
        self._clock = clock
        self._tasks: Tasks[Hashable, list[PersistentVolume]] = Tasks(clock, wake, (ApiError,), good_for=OUTLASTS_A_PASS)
        self._answers: dict[Hashable, _Answer] = {}

    def find(self, requests: Mapping[Hashable, Marks]) -> dict[Hashable, list[PersistentVolume] | str | None]:
        """An answer is None until the server has given it, and a string if the server gave an error."""
        now = self._clock.monotonic()
        answers = self._answers = {key: self._answers.get(key, _UNASKED) for key in requests}
        due = [key for key, answer in answers.items() if answer.good_until <= now]
        results = self._tasks.run({key: partial(self._ask, requests[key], answers[key].pvs) for key in due})
        for key, result in results.items():
            if isinstance(result, list):
                answers[key] = _Answer(result, now + ASK_AGAIN_AFTER if result else math.inf)
            elif not isinstance(result, Late):
                answers[key] = _Answer(f"cannot ask whether another node uses it: {result}", now + ASK_AGAIN_AFTER)
        return {key: answer.pvs for key, answer in answers.items()}

    def _ask(self, marks: Marks, earlier: object) -> list[PersistentVolume]:
        still_there = self._other_pvs.as_they_are_now(earlier) if isinstance(earlier, list) else []
        found = still_there or self._other_pvs.search(marks)
        return [pv for pv in found if not self._other_pvs.is_on_this_node(pv)]
