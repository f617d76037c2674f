"""The requests that replace a claim, in the one order that works. Progress is read from the server, never stored.

The caller deletes the claim first. If a pod went first, its successor would take the old claim again.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from common.contract.pod import Pod
from common.contract.replacement import Workload, is_dead, is_out_of_order
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.errors import Conflict, NotFound
from common.kube.resources import CLAIMS, PODS, STATEFUL_SETS, VOLUMES

SETTLE = 2.0  # A workload's controller gets this many seconds to make the claim again by itself.


def read_workload(api: Api, claim: ClaimRef) -> Workload:
    # Claims are read before pods. Once a replica's old claim is gone, so is its old pod, which may have been Ready.
    claims = (document["metadata"] for document in api.items(CLAIMS, claim.namespace, metadata_only=True))
    deleted = {meta["name"] for meta in claims if "deletionTimestamp" in meta}
    sets = list(api.items(STATEFUL_SETS, claim.namespace))
    return Workload.of(claim.name, list(map(Pod.decode, api.items(PODS, claim.namespace))), sets, deleted)


class Progress(Enum):
    CLAIM_KEPT = auto()  # A pod that is stopping, or a finalizer, keeps the deleted claim.
    RECOVERED = auto()  # The volume is no longer dead, and a pod still runs on it. Deleting that would cost its data.
    SETTLING = auto()
    VOLUME_KEPT = auto()  # Kubernetes has yet to release the PV, or a finalizer keeps it.
    VOLUME_LEFT = auto()  # This is the end. The PV is retained, or it is the agent's to wipe.
    VOLUME_GONE = auto()  # This is the end.

    @property
    def finished(self) -> bool:
        return self in (Progress.VOLUME_LEFT, Progress.VOLUME_GONE)


@dataclass(eq=False, kw_only=True)
class Replacement:
    """All that follows the deletion of `claim`, which was bound to `volume`."""

    api: Api
    claim: ClaimRef
    volume: str
    on_pod_deleted: Callable[[Pod], None]
    on_volume_deleted: Callable[[PersistentVolume], None]
    forced: bool = False  # The pods go even if the volume is sound, and the PV even if its data may be whole.
    _gone_at: float | None = field(default=None, init=False)
    _stuck: set[str] | None = field(default=None, init=False)  # The pods that replace these UIDs are spared.

    def advance(self) -> Progress:
        """Takes the steps that are possible now. Call it again until it has finished."""
        # The pods are read first, so none of them can have been scheduled with a later claim of this name.
        pods = map(Pod.decode, self.api.items(PODS, self.claim.namespace))
        users = [pod for pod in pods if self.claim.name in pod.claims and not pod.deleting]
        claim = self.api.get(CLAIMS, self.claim.name, self.claim.namespace)
        volume = self._read_volume()
        if claim and claim["metadata"]["uid"] == self.claim.uid:
            if "deletionTimestamp" not in claim["metadata"]:
                raise Conflict(f"claim {self.claim} is not deleted, so its pods were left alone")
            # Kubernetes keeps a deleted claim for as long as a scheduled pod refers to it.
            holders = [pod for pod in users if pod.node]
            if holders and volume and not (self.forced or is_dead(volume)):
                return Progress.RECOVERED
            self._delete_pods(holders)
            return Progress.CLAIM_KEPT
        if not claim and not self._delete_stuck_pods([pod for pod in users if pod.controller and not pod.node]):
            return Progress.SETTLING
        return self._delete_volume(volume)

    def _read_volume(self) -> PersistentVolume | None:
        """The agent gives its next PV the same name, and an operator may have handed this one on."""
        document = self.api.get(VOLUMES, self.volume)
        volume = PersistentVolume.decode(document) if document else None
        return volume if volume and volume.claim_uid == self.claim.uid else None

    def _delete_stuck_pods(self, pods: list[Pod]) -> bool:
        """A pod that was made while the old claim still existed got no new one. Returns False while it is too early."""
        now = self.api.clock.monotonic()
        if self._gone_at is None:
            self._gone_at = now
        if pods and now < self._gone_at + SETTLE:
            return False
        if pods and self._stuck is None:
            self._stuck = {pod.uid for pod in pods}
        self._delete_pods([pod for pod in pods if pod.uid in (self._stuck or ())])
        return True

    def _delete_pods(self, pods: list[Pod]) -> None:
        for pod in pods:
            with suppress(NotFound, Conflict):
                self.api.delete(PODS, pod.name, self.claim.namespace, uid=pod.uid)
                self.on_pod_deleted(pod)

    def _delete_volume(self, volume: PersistentVolume | None) -> Progress:
        """The agent's ledger remembers the data, so a drive that comes back is wiped or held, and never offered."""
        if not volume:
            return Progress.VOLUME_GONE
        if volume.policy != "Delete" or not (is_out_of_order(volume) if self.forced else is_dead(volume)):
            return Progress.VOLUME_LEFT
        if volume.released and not volume.deleting:
            with suppress(NotFound, Conflict):
                self.api.delete(VOLUMES, volume.name, uid=volume.uid, version=volume.version)
                self.on_volume_deleted(volume)
        return Progress.VOLUME_KEPT
