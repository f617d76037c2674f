"""Deletes the pods that wait for a deleted claim, so that their controllers make the claim again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from cleanup_controller.model.records import CachedClaim, CachedVolume
from common.kube.api import Api
from common.kube.documents import Json, version_of
from common.kube.errors import NotFound, NotLeading
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS, PODS
from common.kube.sparse_cache import SparseCache
from common.kube.workqueue import WorkQueue

# A workload's controller gets this many seconds to finish making a pod, or to make the claim again by itself.
SETTLE = 2.0


@dataclass(slots=True)
class _Sweep:
    claim: Subject
    seen_gone: bool = False
    pods: set[str] | None = None  # These UIDs were listed first. A retry spares the pods that replaced them.


class StuckPods:
    """Each claim is swept once. A Deployment's next pod waits for the same claim, so a repeat would never end."""

    def __init__(self, api: Api, claims: SparseCache[CachedClaim], recorder: Recorder, dry_run: bool) -> None:
        self.queue = WorkQueue(api.clock)
        self._api = replace(api, attempts=1)
        self._claims = claims
        self._recorder = recorder
        self._dry_run = dry_run
        self._sweeps: dict[str, _Sweep] = {}
        self._expected: dict[str, str] = {}  # This holds the UID of the last claim that was swept for each PV.

    def expect(self, volume: CachedVolume) -> None:
        """Sweeps once this PV's claim is gone."""
        if self._expected.get(volume.name) != (uid := volume.claim_uid):
            self._expected[volume.name] = uid
            self._sweeps.setdefault(uid, _Sweep(volume.claim_subject))
            self.queue.add(uid)

    def forget(self, volume: str) -> None:
        self._expected.pop(volume, None)

    def sweep(self, uid: str) -> float | None:
        """Handles one item of `queue`, and returns the seconds until it needs another look."""
        if not (sweep := self._sweeps.get(uid)):
            return None
        claim = sweep.claim
        if not self._dry_run and not sweep.seen_gone:
            cached = self._claims.read(key := f"{claim.namespace}/{claim.name}")
            if not cached or cached.uid != uid:
                sweep.seen_gone = True
                self._claims.forget(key)  # Its PV may be gone already, and then nothing else would drop it.
            return SETTLE
        pods = {pod["metadata"]["uid"]: pod for pod in self._waiting_for(claim)}
        if sweep.pods is None:
            sweep.pods = set(pods)
        current = self._api.get(CLAIMS, claim.name, claim.namespace) if pods else None
        if not current or (self._dry_run and current["metadata"]["uid"] == uid):
            # The sweep is given up with the Lease, because the list would be out of date by this process's next term.
            with suppress(NotLeading):
                for pod in sweep.pods & pods.keys():
                    self._delete(pods[pod], claim)
        del self._sweeps[uid]
        return None

    def _waiting_for(self, claim: Subject) -> Iterator[Json]:
        for pod in self._api.items(PODS, claim.namespace, {"fieldSelector": "spec.nodeName=,status.phase=Pending"}):
            meta, volumes = pod["metadata"], pod["spec"].get("volumes", ())
            controlled = any(owner.get("controller") for owner in meta.get("ownerReferences", ()))
            uses = any(volume.get("persistentVolumeClaim", {}).get("claimName") == claim.name for volume in volumes)
            if controlled and uses and "deletionTimestamp" not in meta:
                yield pod

    def _delete(self, document: Json, claim: Subject) -> None:
        pod = Subject(PODS, document["metadata"]["name"], document["metadata"]["uid"], claim.namespace)
        why = f"it cannot be scheduled without claim {claim.name}, whose Node is gone"
        if self._dry_run:
            self._recorder.normal(pod, "CleanupDryRun", f"Would delete this pod: {why}")
            return
        try:
            # The version proves that it is still unscheduled.
            self._api.delete(PODS, pod.name, pod.namespace, uid=pod.uid, version=version_of(document))
        except NotFound:
            return
        self._recorder.normal(pod, "StuckPodDeleted", f"Deleted this pod: {why}")
