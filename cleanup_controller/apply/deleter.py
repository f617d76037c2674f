"""Deletes a claim or PV, but only if it has not changed since it was read."""

from collections.abc import Callable
from dataclasses import replace

from prometheus_client import Counter

from cleanup_controller.metrics import Metrics
from cleanup_controller.model.records import CachedClaim, CachedVolume
from common.kube.api import Api
from common.kube.documents import version_of
from common.kube.errors import ApiError, Conflict, NotFound, NotLeading
from common.kube.events import Subject
from common.kube.resources import VOLUMES


class Deleter:
    def __init__(self, api: Api, metrics: Metrics) -> None:
        # The client must not send a delete again by itself, because after a wait every check has to be repeated.
        self._api = replace(api, attempts=1)
        self._metrics = metrics

    def delete_claim(self, volume: CachedVolume, claim: CachedClaim, still_due: Callable[[], bool]) -> bool:
        """Returns False if the claim was gone already."""
        # The claim's preconditions say nothing of its PV, which may have been opted out just now.
        current = self._api.get(VOLUMES, volume.name)
        if current is None or version_of(current) != volume.version:
            raise Conflict(f"PV {volume.name} has changed")
        return self.delete_checked_claim(volume.claim_subject, claim.version, still_due)

    def delete_checked_claim(self, claim: Subject, version: int, still_due: Callable[[], bool]) -> bool:
        """For a caller that has just made sure that the PV is unchanged."""
        return self._delete(claim, version, still_due, self._metrics.claims_deleted, self._metrics.claims_failed)

    def delete_volume(self, volume: CachedVolume, still_due: Callable[[], bool]) -> bool:
        counters = self._metrics.volumes_deleted.labels(volume.phase), self._metrics.volumes_failed.labels(volume.phase)
        return self._delete(volume.subject, volume.version, still_due, *counters)

    def _delete(self, what: Subject, version: int, still_due: Callable[[], bool], done: Counter, bad: Counter) -> bool:
        try:
            self._api.guarded(still_due).delete(what.resource, what.name, what.namespace, uid=what.uid, version=version)
        except NotFound:
            return False
        except ApiError as error:
            if not isinstance(error, Conflict | NotLeading):
                bad.inc()
            raise
        done.inc()
        return True
