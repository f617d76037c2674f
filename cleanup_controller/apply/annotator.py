"""Writes the controller's annotations on a PV."""

from contextlib import suppress

from cleanup_controller.model.facts import Facts
from cleanup_controller.model.records import CachedVolume
from common.contract import names
from common.contract.cleanup import APPROVED
from common.contract.conditions import Condition
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.errors import NotFound
from common.kube.resources import VOLUMES


class Annotator:
    def __init__(self, api: Api, volumes: WatchCache[CachedVolume], dry_run: bool) -> None:
        self._api = api
        self._volumes = volumes
        self._dry_run = dry_run

    def annotate(self, facts: Facts, status: Condition) -> None:
        volume = facts.volume
        changes: dict[str, str | None] = {}
        if status != volume.status:
            changes[names.CLEANUP_STATUS] = str(status) or None
            # An approval was given for the absence that has just ended, and must not count for the next one.
            if not facts.node_gone and volume.cleanup == APPROVED:
                changes[names.CLEANUP] = None
        if facts.unrecorded_node:
            changes[names.NODE_NAME] = facts.unrecorded_node
        if not changes or self._dry_run:
            return
        patch = {"metadata": {"uid": volume.uid, "resourceVersion": str(volume.version), "annotations": changes}}
        with suppress(NotFound):
            self._volumes.remember(self._api.patch(VOLUMES, volume.name, patch))
