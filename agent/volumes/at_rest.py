"""Leaves the volumes that need nothing out of a pass, so that one new claim costs little on a node with a thousand.

A healthy volume that is bound or on offer is at rest once a pass has had nothing to do for it. Later passes see the
node as if it lacked that volume, with its entry, its PV and its two records. That ends when one of those four changes,
or when anything else on the node names the volume or shares a device with it. No wipe, offer or write comes from here.
"""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, NamedTuple

from agent.ledger.history import History
from agent.model.volume import Entry
from agent.volumes import manifest, situations, tokens, transitions
from agent.volumes.actions import Keep, Step
from agent.volumes.facts import NOTHING_FETCHED, Snapshot
from agent.volumes.growth import may_expand
from agent.volumes.health import health
from agent.volumes.pairing import containers, itself
from agent.volumes.record import Record
from common.contract import names
from common.contract.conditions import Condition
from common.contract.volume import PersistentVolume

_KEEP = Keep()


def _all_fields_but(kind: type, *left_out: str) -> Callable[[object], Any]:
    """A field that is added later is compared without being named here."""
    return attrgetter(*(field.name for field in fields(kind) if field.name not in left_out))


# The fields left out change with other volumes or at every pass, and `_is_unchanged` compares a volume's own part of
# them. Pools and drives are asked only about a volume that is missing or was replaced.
_EACH_PASS = ("samples", "nonce", "uptime", "now")
_of_snapshot = _all_fields_but(
    Snapshot, "node", "entries", "pvs", "pv_changes", "claims", "history", "being_created", "unshared", *_EACH_PASS
)
_of_history = _all_fields_but(History, "volumes", "pvs", "pv_names", "groups", "drives")


def _of_node(snapshot: Snapshot) -> object:
    """Without what the Node says of its pools' free space, which changes with each claim."""
    node, copied = snapshot.node, snapshot.config.node_labels
    labels = {key: value for key, value in node.labels.items() if key in copied or not key.startswith(names.ROOM)}
    return replace(node, labels=labels, version=0, pools={})


class _Reach(NamedTuple):
    """The paths, identities, marks, PV UIDs, devices and folders by which two things on a node can meet."""

    own: tuple[object, ...]
    lies_on: tuple[object, ...] = ()  # Two things that only lie on the same drive do not meet.


class _Resting(NamedTuple):
    step: Step
    pv: PersistentVolume
    identity: str
    reach: _Reach


class AtRest:
    def __init__(self) -> None:
        self._node: object = None
        self._resting: dict[str, _Resting] = {}  # by host path

    @property
    def steps(self) -> list[Step]:
        """The last step of each volume at rest. Its snapshot has the Node and the config, but no volumes."""
        return [each.step for each in self._resting.values()]

    def leave_out(self, whole: Snapshot) -> Snapshot:
        """The node without the volumes that are still at rest."""
        if (node := (_of_node(whole), _of_snapshot(whole), _of_history(whole.history))) != self._node:
            self._node, self._resting = node, {}
        pvs = {pv.uid: pv for pv in whole.pvs}
        resting = {
            id(entry): found
            for entry in whole.entries
            if (found := self._resting.get(entry.host_path)) and _is_unchanged(found, entry, pvs, whole)
        }
        while resting:
            rest, own, lie_on = _without(whole, resting), set[object](), set[object]()
            for reach in _reaches(rest):
                own.update(reach.own)
                lie_on.update(reach.lies_on)
            lie_on |= own
            alone = {
                key: each
                for key, each in resting.items()
                if lie_on.isdisjoint(each.reach.own) and own.isdisjoint(each.reach.lies_on)
            }
            if len(alone) == len(resting):
                break
            resting = alone
        self._resting = {each.step.facts.path: each for each in resting.values()}
        return rest if resting else whole

    def take_in(self, steps: Iterable[Step]) -> list[Step]:
        """Remembers the steps whose volumes have come to rest, and returns the others."""
        active, bare = [], None
        for step in steps:
            facts = step.facts
            if not (_needs_nothing(step) and facts.pv and facts.entry and facts.volume and facts.record):
                active.append(step)
                continue
            # The whole snapshot would keep an old copy of the node in memory for each volume.
            bare = bare or Snapshot(
                node=facts.snapshot.node, config=facts.snapshot.config, history=History(), entries=()
            )
            reaches = _of_entry(facts.entry), _of_record(facts.volume.identity, facts.record)
            own, lies_on = (tuple({*one, *other}) for one, other in zip(*reaches, strict=True))
            step_alone = replace(step, facts=replace(facts, snapshot=bare, missing={}))
            self._resting[facts.path] = _Resting(step_alone, facts.pv, facts.volume.identity, _Reach(own, lies_on))
        return active


def _needs_nothing(step: Step) -> bool:
    facts, pv, entry, record = step.facts, step.facts.pv, step.facts.entry, step.facts.record
    if not (isinstance(step.situation, situations.Bound | situations.Available) and pv and entry and record):
        return False
    return (
        (step.action, step.record, step.pv_record, facts.fetched) == (_KEEP, None, None, NOTHING_FETCHED)
        and facts.own_record is record
        and record.pv_uid == pv.uid
        and not (facts.siblings or facts.shares_drive_with or step.wanted.original)
        and not (record.is_used and not record.claims)  # its data may be that of any missing volume
        and not (entry.prepared and entry.prepared.rebuilt_with)  # it depends on its neighbours becoming free
        and tokens.observed(step.wanted, pv, "") == step.wanted
        and not (health(step) or pv.held or entry.stranded_files or may_expand(step))
        and not manifest.patch(step, _KEEP, Condition())
        and transitions.follow(record, pv) == record
    )


def _is_unchanged(resting: _Resting, entry: Entry, pvs: Mapping[str, PersistentVolume], snapshot: Snapshot) -> bool:
    facts, pv, history = resting.step.facts, resting.pv, snapshot.history
    claim = snapshot.claims.get(pv.claim_uid)
    sample = snapshot.samples.get(entry.volume.marks) if entry.volume else None
    now = (entry, pvs.get(pv.uid), history.volumes.get(resting.identity), history.pvs.get(pv.uid), sample)
    is_growing = claim is not None and claim.size > pv.capacity
    return not is_growing and now == (facts.entry, pv, facts.record, facts.pv_record, facts.last_sample)


def _without(whole: Snapshot, resting: Mapping[int, _Resting]) -> Snapshot:
    """`resting` goes by the `id` of each entry."""
    identities = {each.identity: each.pv.uid for each in resting.values()}
    uids = set(identities.values())
    volumes = {identity: record for identity, record in whole.history.volumes.items() if identity not in identities}
    pv_records = {key: record for key, record in whole.history.pvs.items() if key not in uids}
    return replace(
        whole,
        entries=[entry for entry in whole.entries if id(entry) not in resting],
        pvs=[pv for pv in whole.pvs if pv.uid not in uids],
        history=replace(whole.history, volumes=volumes, pvs=pv_records),
        at_rest=identities,
    )


def _reaches(snapshot: Snapshot) -> Iterator[_Reach]:
    yield from map(_of_entry, snapshot.entries)
    for identity, record in snapshot.history.volumes.items():
        yield _of_record(identity, record)
    for pv in (*snapshot.pvs, *(change.pv for change in snapshot.pv_changes)):
        yield _Reach((pv.uid, posixpath.normpath(pv.path), *map(pv.annotations.get, (names.DISK, names.REPLACED_DISK))))
    for each in snapshot.history.pvs.values():
        yield _Reach((each.identity, each.original))


def _of_entry(entry: Entry) -> _Reach:
    if not (volume := entry.volume):
        return _Reach((entry.host_path,))
    lies_on = (*containers(volume), *(mark for marks in volume.lies_on for mark in marks))
    return _Reach((entry.host_path, volume.identity, itself(volume), *volume.marks), lies_on)


def _of_record(identity: str, record: Record) -> _Reach:
    own = (identity, record.path, record.pv_uid, *record.marks)
    return _Reach(own, tuple(mark for marks in record.lies_on for mark in marks))
