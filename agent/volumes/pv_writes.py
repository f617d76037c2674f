"""The requests that create, change, expand and delete PVs. The server's answer counts, and not what was sent."""

import json
from collections.abc import Callable
from functools import partial

from agent.cluster.retries import RetryKey
from agent.cluster.view import ClusterView, live_claim
from agent.host.mount_points import move_stranded_files
from agent.model.pvs import labelled_for
from agent.model.volume import FILESYSTEM
from agent.volumes import manifest
from agent.volumes.actions import Hold, Keep, Offer, Publish, ReleaseForWipe, Step, Withdraw
from agent.volumes.counters import Counters
from agent.volumes.events import Reporter, about
from agent.volumes.facts import VolumeFacts
from agent.volumes.growth import why_not_expanded
from agent.volumes.writer import Altered, Write, differences
from common.contract import names
from common.contract.conditions import Condition
from common.contract.stamp import without_token
from common.contract.volume import NOT_OFFERED, PersistentVolume
from common.kube.api import DRY_RUN, Api
from common.kube.documents import Json
from common.kube.errors import Conflict, NotFound
from common.kube.resources import VOLUMES
from common.runtime.units import format_bytes

CREATE = "create"


def retry_key(kind: str, facts: VolumeFacts) -> RetryKey:
    return RetryKey(kind, facts.path, facts.pv.name if facts.pv else "")


class PvWrites:
    def __init__(self, api: Api, view: ClusterView, reporter: Reporter, counters: Counters) -> None:
        self._api = api
        self._view = view
        self._reporter = reporter
        self._counters = counters
        self._deleting: dict[str, str] = {}  # PV names and UIDs

    def deleted_by_agent(self, pv: PersistentVolume) -> bool:
        return self._deleting.pop(pv.name, None) == pv.uid

    def create(self, step: Step, action: Publish, began: float) -> Write:
        """The body is made again when it is sent, or a node with thousands of new volumes would hold them all."""
        content = _as_content(manifest.new_pv(step, action))
        return Write(
            key=retry_key(CREATE, step.facts), content=content, send=partial(self._create, step, action, began)
        )

    def patch(self, step: Step, action: Keep | Offer | Hold, patch: Json) -> Write:
        def send() -> None:
            self._reporter.patched(step, action, self._patch(step.facts, patch))

        return _to_existing(
            "hold" if isinstance(action, Hold) else "offer" if isinstance(action, Offer) else "update",
            step.facts,
            patch,
            send,
        )

    def delete(self, step: Step, action: Withdraw) -> Write:
        return _to_existing("delete", step.facts, {}, partial(self._delete, step.facts, action))

    def release(self, step: Step, action: ReleaseForWipe) -> Write:
        patch = manifest.release(step, action)

        def send() -> None:
            self._reporter.released_for_a_wipe(self._patch(step.facts, patch))

        return _to_existing("release", step.facts, patch, send)

    def reserve_instead_of_deleting(self, step: Step) -> Write:
        """Sets the claimRef NOT_OFFERED, so that no PVC can bind. If the volume recovers, the PV is offered again."""
        patch = {"spec": {"claimRef": NOT_OFFERED.encode()}}
        return _to_existing("reserve", step.facts, patch, partial(self._patch, step.facts, patch))

    def set_status(self, step: Step, status: Condition) -> Write:
        """Patches only the status annotation, which may succeed while the server rejects the PV's other changes."""
        patch = {"metadata": {"annotations": {names.STATUS: str(status)}}}
        return _to_existing("status", step.facts, patch, partial(self._patch, step.facts, patch), quiet=True)

    def expand(self, step: Step) -> Write:
        assert step.facts.pv
        send = partial(self._expand, step)
        return Write(key=retry_key("expand", step.facts), content="", send=send, subject=about(step.facts.pv))

    def move_stranded_files(self, step: Step) -> Write:
        return _to_existing("move", step.facts, {}, partial(self._move_stranded_files, step.facts))

    def _create(self, step: Step, action: Publish, began: float) -> None:
        facts, body, what = step.facts, manifest.new_pv(step, action), f"create the PV {action.name}"
        if action.claim and action.claim.uid:
            # Without its claimRef, this PV would offer someone's data the moment that it exists.
            trial = self._api.create(VOLUMES, body, query=DRY_RUN)
            if found := list(differences({"spec": {"claimRef": body["spec"]["claimRef"]}}, trial)):
                raise Altered(what, found)
        elif any(record.path == facts.path for record in facts.snapshot.history.volumes.values()):
            self._move_stranded_files(facts)
        with self._counters.request("create"):
            stored = self._api.create(VOLUMES, body)
        pv = self._view.absorb(stored)
        self._counters.published(pv.mode, self._api.clock.monotonic() - began)
        self._reporter.published(step, pv)
        if found := list(differences(body, stored)):
            raise Altered(what, found, about(pv))

    def _patch(self, facts: VolumeFacts, patch: Json) -> PersistentVolume:
        pv = facts.pv
        assert pv
        metadata = patch.get("metadata", {}) | {"uid": pv.uid, "resourceVersion": str(pv.version)}
        try:
            stored = self._api.patch(VOLUMES, pv.name, patch | {"metadata": metadata})
        except (Conflict, NotFound):
            self._view.reread([pv.name])
            raise
        patched = self._view.absorb(stored)
        if found := list(differences(patch, stored)):
            raise Altered(f"change the PV {pv.name}", found)
        return patched

    def _delete(self, facts: VolumeFacts, action: Withdraw) -> None:
        pv = facts.pv
        assert pv
        try:
            with self._counters.request("delete"):
                answer = self._api.delete(VOLUMES, pv.name, uid=pv.uid, version=pv.version)
            self._deleting[pv.name] = pv.uid
        except (Conflict, NotFound):
            self._view.reread([pv.name])
            raise
        if "deletionTimestamp" in answer.get("metadata", {}):
            self._view.absorb(answer)
        if not labelled_for(facts.snapshot.node, pv):
            self._view.reread([pv.name])
        self._reporter.withdrawn(facts, pv, action)

    def _expand(self, step: Step) -> None:
        facts, pv = step.facts, step.facts.pv
        assert pv and pv.claim
        if not (claim := facts.growing_claim or live_claim(self._api, pv.claim)) or claim.size <= pv.capacity:
            return
        if obstacle := why_not_expanded(facts, claim.size):
            self._reporter.not_expanded(claim, obstacle)
        elif facts.capacity >= claim.size:
            size = format_bytes(facts.capacity)
            self._patch(facts, {"spec": {"capacity": {"storage": size}}})
            self._reporter.expanded(claim, pv, size)

    def _move_stranded_files(self, facts: VolumeFacts) -> None:
        if not (facts.entry and facts.volume and facts.volume.kind == FILESYSTEM):
            return
        if target := move_stranded_files(facts.entry, f"{self._api.clock.now():%Y%m%dT%H%M%S.%f}"):
            self._reporter.stranded_files_moved(facts.path, target)


def _as_content(body: Json) -> str:
    """A digest without the body's random parts, so that a write which someone keeps undoing is a repeat."""
    text, annotations = json.dumps(body), body.get("metadata", {}).get("annotations", {})
    if stamp := annotations.get(names.LAST_CLAIM):
        text = text.replace(stamp, without_token(stamp))
    return names.digest(text.replace(held_for, "") if (held_for := annotations.get(names.HELD_FOR)) else text)


def _to_existing(kind: str, facts: VolumeFacts, patch: Json, send: Callable[[], object], quiet: bool = False) -> Write:
    assert facts.pv
    content = facts.pv.uid + _as_content(patch)
    return Write(key=retry_key(kind, facts), content=content, send=send, subject=about(facts.pv), quiet=quiet)
