"""Touches a PV shortly after it becomes Available, so that the scheduler looks again at the pods that wait for one.

kube-scheduler may retry such a pod before its own cache of PVs has the update that woke it
(https://github.com/kubernetes/kubernetes/issues/93552). The pod then waits for the next event, or five minutes.
"""

from contextlib import suppress

from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import Change
from common.kube.errors import ApiError
from common.kube.resources import VOLUMES
from common.kube.workqueue import WorkQueue

DELAY = 2.0  # an update that arrives together with the first can lose the same race


def _on_offer(pv: PersistentVolume) -> bool:
    return pv.phase == "Available" and pv.claim is None


class SchedulerHints:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._queue = WorkQueue(api.clock)
        self._waiting: set[str] = set()

    def notice(self, change: Change[PersistentVolume]) -> None:
        if not change.new or not _on_offer(change.new):
            self._waiting.difference_update(pv.name for pv in (change.old, change.new) if pv)
        elif change.old and not _on_offer(change.old):
            self._waiting.add(change.new.name)
            self._queue.add(change.new.name, DELAY)

    def run(self) -> None:
        self._queue.work(self._touch)

    def _touch(self, name: str) -> None:
        if name in self._waiting:
            with suppress(ApiError):  # after a refusal or an outage, the hint would come too late to matter
                offered = {names.OFFERED: self._api.clock.timestamp()}
                self._api.patch(VOLUMES, name, {"metadata": {"annotations": offered}})
