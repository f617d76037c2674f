"""Finds the PVs of other nodes and installations that keep a PVC's data on this node's volumes.

A search can make the API server go through every PV, so one serves all the volumes that ask together. A volume can wait
days for such a PV to go, so one that was found is read by name at each rescan, with no search.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from agent.cluster.other_pvs import OtherPvs, Sought
from agent.host.scan import Scanner
from agent.model.pvs import keeps_data
from agent.model.volume import BLOCK
from agent.volumes.facts import VolumeFacts
from common.contract.volume import PersistentVolume
from common.runtime.tasks import Late, Tasks

Found = tuple[PersistentVolume, ...]
_SEARCH, _PARTITIONS = "search elsewhere", "partitions"


class _Question(NamedTuple):
    facts: VolumeFacts
    identity: str
    sought: Sought


class Elsewhere:
    def __init__(self, other_pvs: OtherPvs, scanner: Scanner, tasks: Tasks[Hashable, Any]) -> None:
        self._other_pvs = other_pvs
        self._scanner = scanner
        self._tasks = tasks
        self._found: dict[str, Found] = {}  # by identity. A slow search writes to it from a thread of its own.
        self._read_since_rescan: set[str] = set()  # the identities for which those are current

    def rescanned(self) -> None:
        self._read_since_rescan = set()

    def keep_only(self, identities: Collection[str]) -> None:
        self._found = {identity: pvs for identity, pvs in self._found.copy().items() if identity in identities}

    def unshared(self) -> frozenset[str]:
        return frozenset(identity for identity, pvs in self._found.copy().items() if not pvs)

    def find(self, volumes: Mapping[Hashable, VolumeFacts]) -> dict[Hashable, Found | Exception | Late]:
        """A late answer goes only to a volume that still has the key under which it asked."""
        results: dict[Hashable, Found | Exception | Late] = {}
        unknown = {}
        for key, facts in volumes.items():
            assert facts.volume
            identity = facts.volume.identity
            if facts.volume.filesystem.startswith("tmpfs:"):  # It cannot have been anywhere else.
                results[key] = self._found[identity] = ()
            elif identity in self._read_since_rescan and (found := self._found.get(identity)):
                results[key] = found
            else:
                unknown[key] = facts.volume

        # Each device is read in a task of its own, so that one that hangs does not hold up the search.
        devices = {key: volume for key, volume in unknown.items() if volume.kind == BLOCK}
        read = self._tasks.run({(key, _PARTITIONS): partial(self._scanner.partitions, v) for key, v in devices.items()})
        questions = {}
        for key, volume in unknown.items():
            if isinstance(partitions := read.get((key, _PARTITIONS), ()), Exception | Late):
                results[key] = partitions
            else:
                sought = Sought((*volume.marks, *chain(*partitions)), volume.lies_on)
                questions[key] = _Question(volumes[key], volume.identity, sought)

        while questions:  # The first answer may be that of an earlier search, which began before some of them asked.
            answer = self._tasks.run({_SEARCH: partial(self._search, questions)})[_SEARCH]
            if isinstance(answer, Exception | Late):
                return results | dict.fromkeys(questions, answer)
            results |= {key: answer[key] for key in questions if key in answer}
            questions = {key: question for key, question in questions.items() if key not in answer}
        return results

    def _search(self, questions: Mapping[Hashable, _Question]) -> dict[Hashable, Found]:
        snapshot = next(iter(questions.values())).facts.snapshot
        ours = {*snapshot.history.pvs, *snapshot.at_rest.values()}

        def with_data(key: Hashable, pvs: Iterable[PersistentVolume]) -> Found:
            own = questions[key].facts.pv
            return tuple(pv for pv in pvs if keeps_data(pv) and pv.uid not in ours and not (own and pv.uid == own.uid))

        found = {
            key: with_data(key, self._other_pvs.as_they_are_now(self._found.get(question.identity, ())))
            for key, question in questions.items()
        }
        sought = {key: question.sought for key, question in questions.items() if not found[key]}
        found |= {key: with_data(key, pvs) for key, pvs in self._other_pvs.search_each(sought).items()}
        for key, question in questions.items():
            self._found[question.identity] = found[key]
            self._read_since_rescan.add(question.identity)
        return found
