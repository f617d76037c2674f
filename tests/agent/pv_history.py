"""Every state that a PV has had, so that a test notices an offer that lasted only a moment."""

import json
import threading
from contextlib import suppress

from common.contract.volume import PersistentVolume
from common.kube.errors import Unavailable


class PvHistory(list):
    def __init__(self, api, label_selector=""):
        super().__init__()
        query = {"watch": "true", "resourceVersion": "0", "labelSelector": label_selector, "timeoutSeconds": "3600"}
        self._watch = api.transport.send("GET", "/api/v1/persistentvolumes", query, {}, None, 3600)
        threading.Thread(target=self._record, daemon=True).start()

    def offers(self, path, after=None):
        """The states in which a PV at that path was on offer, later than that state of a PV."""
        later = (pv for pv in self if pv.path == str(path) and pv.version > (after.version if after else 0))
        return [pv for pv in later if not pv.claim and not pv.deleting]

    def close(self):
        self._watch.interrupt()

    def _record(self):
        with suppress(Unavailable):
            for line in self._watch.lines():
                if "local" in (event := json.loads(line))["object"].get("spec", {}) and event["type"] != "DELETED":
                    self.append(PersistentVolume.decode(event["object"]))
