"""Spares a pass the work on volumes that needed nothing, for as long as nothing that is known about them changes.

Planning is pure, so the same facts give the same step and the same empty patch. Only a healthy volume that is bound or
on offer can be at rest, and only the outcome "do nothing" is ever remembered: no wipe, offer or write comes from here.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, NamedTuple

from agent.ledger.history import History
from agent.volumes import manifest, situations, tokens, transitions
from agent.volumes.actions import Keep, Step
from agent.volumes.facts import Fetched, Snapshot, VolumeFacts
from agent.volumes.growth import may_expand
from agent.volumes.health import health
from agent.volumes.plan import plan
from agent.volumes.record import PvRecord, Record
from common.contract import names
from common.contract.conditions import Condition
from common.contract.volume import PersistentVolume

_KEEP = Keep()


def _all_fields_but(kind: type, *left_out: str) -> Callable[[object], Any]:
    """A field that is added later is compared without being named here."""
    return attrgetter(*(field.name for field in fields(kind) if field.name not in left_out))


# The fields left out change with other volumes or at every pass. Whatever they say about a volume at rest is also in
# its VolumeFacts, which are compared. Pools and drives are asked only about a volume that is missing or was replaced.
_EACH_PASS = ("samples", "nonce", "uptime", "now")
_of_snapshot = _all_fields_but(
    Snapshot, "node", "entries", "pvs", "pv_changes", "claims", "history", "being_created", "unshared", *_EACH_PASS
)
_of_history = _all_fields_but(History, "volumes", "pvs", "pv_names", "groups", "drives")
_of_volume = _all_fields_but(VolumeFacts, "snapshot")


def _of_node(snapshot: Snapshot) -> object:
    """Without what the Node says of its pools' free space, which changes with each claim."""
    node, copied = snapshot.node, snapshot.config.node_labels
    labels = {key: value for key, value in node.labels.items() if key in copied or not key.startswith(names.ROOM)}
    return replace(node, labels=labels, version=0, pools={})


class _Resting(NamedTuple):
    facts: object
    situation: situations.Situation
    pv: PersistentVolume
    record: Record | None
    pv_record: PvRecord | None


class AtRest:
    def __init__(self) -> None:
        self._node: object = None
        self._resting: dict[str, _Resting] = {}  # by the PV's UID

    def begin_pass(self, snapshot: Snapshot) -> None:
        if (node := (_of_node(snapshot), _of_snapshot(snapshot), _of_history(snapshot.history))) != self._node:
            self._node, self._resting = node, {}

    def has_followed(self, history: History, pv: PersistentVolume) -> bool:
        """Whether `catch_up` can skip this PV, because the PV and both of its records are as they were at rest."""
        resting, own = self._resting.get(pv.uid), history.pvs.get(pv.uid)
        if resting is None or own is None:
            return False
        return resting.pv is pv and resting.pv_record is own and resting.record is history.volumes.get(own.identity)

    def plan(self, facts: VolumeFacts) -> Step:
        resting = self._unchanged(facts)
        return Step(facts=facts, situation=resting.situation, action=_KEEP) if resting else plan(facts)

    def leave_out(self, steps: Iterable[Step]) -> list[Step]:
        """Returns the steps that may need something done, and remembers the others."""
        active, resting = [], {}
        for step in steps:
            if found := self._unchanged(step.facts) or _at_rest(step):
                resting[found.pv.uid] = found
            else:
                active.append(step)
        self._resting = resting
        return active

    def _unchanged(self, facts: VolumeFacts) -> _Resting | None:
        resting = self._resting.get(facts.pv.uid) if facts.pv else None
        return resting if resting and resting.facts == _of_volume(facts) else None


def _at_rest(step: Step) -> _Resting | None:
    facts, pv, entry = step.facts, step.facts.pv, step.facts.entry
    if not (isinstance(step.situation, situations.Bound | situations.Available) and pv and entry):
        return None
    needs_nothing = (
        (step.action, step.record, facts.fetched) == (_KEEP, None, Fetched())
        and step.pv_record is None
        and tokens.observed(step.wanted, pv, "") == step.wanted
        and not (health(step) or pv.held or entry.stranded_files or may_expand(step))
        and not (entry.prepared and entry.prepared.rebuilt_with)  # it depends on its neighbours becoming free
        and not manifest.patch(step, _KEEP, Condition())
        and transitions.follow(facts.record, pv) == facts.record
    )
    return _Resting(_of_volume(facts), step.situation, pv, facts.record, facts.pv_record) if needs_nothing else None
