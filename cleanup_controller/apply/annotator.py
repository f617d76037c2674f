"""Writes the controller's annotations on a PV, and checks what the server stored."""

from collections.abc import Hashable

from cleanup_controller.apply.backoff import WriteBackoff
from cleanup_controller.model.facts import Approval, Facts
from cleanup_controller.observe.approvals import new_mark
from cleanup_controller.observe.observer import Observer
from cleanup_controller.plan import messages
from common.contract import names
from common.contract.conditions import CleanupStatus, Condition
from common.kube.api import Api
from common.kube.errors import ApiError, NotFound
from common.kube.events import Recorder
from common.kube.resources import VOLUMES


class Annotator:
    def __init__(self, api: Api, observer: Observer, backoff: WriteBackoff, recorder: Recorder) -> None:
        self._api = api
        self._observer = observer
        self._backoff = backoff
        self._recorder = recorder

    def annotate(self, facts: Facts, status: Condition, kind: Hashable) -> None:
        """Writes of the same `kind` to one PV back off."""
        if not (changes := _changes(facts, status)):
            return
        volume = facts.volume
        patch = {"metadata": {"uid": volume.uid, "resourceVersion": str(volume.version), "annotations": changes}}
        with self._backoff.attempt(volume.name, kind):
            try:
                answer = self._api.patch(VOLUMES, volume.name, patch)
            except NotFound:
                return
        self._observer.volumes.remember(answer)
        stored = answer["metadata"].get("annotations", {})
        if altered := [key for key, value in changes.items() if stored.get(key) != value]:
            raise ApiError(messages.write_altered(volume.name, altered))
        if names.CLEANUP in changes:
            self._observer.approvals.forget(volume.name)
            self._recorder.warning(volume.subject, "CleanupApprovalExpired", messages.approval_expired(facts))
        if mark := changes.get(names.CLEANUP_ABSENCE):
            self._observer.approvals.remember_mark(facts, mark)


def _changes(facts: Facts, status: Condition) -> dict[str, str | None]:
    volume = facts.volume
    changes: dict[str, str | None] = {}
    if status != volume.status:
        changes[names.CLEANUP_STATUS] = str(status) or None
    if facts.approval is Approval.EXPIRED:
        changes[names.CLEANUP] = None
    if status.code == CleanupStatus.PAUSED or facts.approval is Approval.VALID:
        # Every write renews the mark, because the server can replay only the last few minutes to the next leader.
        if changes or not facts.mark_is_current:
            changes[names.CLEANUP_ABSENCE] = new_mark(facts)
    elif volume.absence and (not facts.node_gone or facts.approval is Approval.EXPIRED):
        changes[names.CLEANUP_ABSENCE] = None
    if facts.unrecorded_node:
        changes[names.NODE_NAME] = facts.unrecorded_node
    return changes
