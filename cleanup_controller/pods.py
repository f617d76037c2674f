"""Deletes the pods that wait for a deleted claim, so that their controllers make the claim again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from common.api import Api, Json
from common.errors import NotFound
from common.events import Recorder, Subject
from common.objects import version_of
from common.resources import CLAIMS, PODS
from common.workqueue import WorkQueue

SETTLE = 2.0  # for a controller that is making a pod just now, or that makes the claim again unprompted


@dataclass(slots=True)
class _Sweep:
    claim: Subject
    seen_gone: bool = False


class StuckPods:
    """One sweep a claim: a Deployment's next pod waits for the same claim, and deleting that too would never end."""

    def __init__(self, api: Api, recorder: Recorder, dry_run: bool) -> None:
        self.queue = WorkQueue(api.clock)
        self._api = replace(api, attempts=1)
        self._recorder = recorder
        self._dry_run = dry_run
        self._sweeps: dict[str, _Sweep] = {}

    def expect(self, claim: Subject) -> None:
        """Sweeps once that claim is gone."""
        self._sweeps.setdefault(claim.uid, _Sweep(claim))
        self.queue.add(claim.uid)

    def run(self) -> None:
        self.queue.work(self._sweep)

    def _sweep(self, uid: str) -> float | None:
        if not (sweep := self._sweeps.get(uid)):
            return None
        claim = sweep.claim
        pods = list(self._waiting_for(claim)) if sweep.seen_gone or self._dry_run else []
        current = None if self._dry_run else self._api.get(CLAIMS, claim.name, claim.namespace)
        if current and current["metadata"]["uid"] == uid:
            return SETTLE
        if not current and not sweep.seen_gone and not self._dry_run:
            sweep.seen_gone = True
            return SETTLE
        if not current:
            for pod in pods:
                self._delete(pod, claim)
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
