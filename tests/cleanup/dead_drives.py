"""Stands in for the agents and kubelets of Ready Nodes, as far as the API shows them."""

import threading
from datetime import UTC, datetime

from common.contract import names
from common.contract.replacement import REPLACEMENT_STATUS
from common.kube.resources import LEASES, NODES, VOLUMES
from lab.wait import until


class Agents:
    def __init__(self, cluster):
        self.cluster, self.api = cluster, cluster.api
        self.live = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._renew)
        self._thread.start()

    def add(self, node, lease_seconds=60):
        """Makes the Node Ready, and gives it an agent that renews its Lease for as long as it is in `live`."""
        self.set_ready(node, True)
        spec = {"holderIdentity": "agent", "leaseDurationSeconds": lease_seconds, "renewTime": _now()}
        metadata = {"name": node, "labels": {names.NODE: node}}
        self.api.create(LEASES, {"metadata": metadata, "spec": spec}, self.cluster.namespace)
        self.live.add(node)

    def set_ready(self, node, ready):
        status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
        self.api.request("patch", NODES, node, subresource="status", body={"status": status})

    def restart(self, node):
        self.api.patch(LEASES, node, {"spec": {"holderIdentity": _now()}}, self.cluster.namespace)

    def report(self, volume, health="Missing: it is unmounted"):
        self.api.patch(VOLUMES, volume, {"metadata": {"annotations": {names.HEALTH: health}}})

    def status(self, volume):
        return self.cluster.volume(volume).annotations.get(REPLACEMENT_STATUS, "")

    def wait_status(self, volume, words):
        return until(lambda: words in (status := self.status(volume)) and status, f'{volume} to say "{words}"')

    def close(self):
        self._stop.set()
        self._thread.join()

    def _renew(self):
        while not self._stop.wait(0.2):
            for node in list(self.live):
                self.api.patch(LEASES, node, {"spec": {"renewTime": _now()}}, self.cluster.namespace)


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
