"""Keeps each volume at a chosen step, so that one power cut finds many volumes at different steps."""

import json
import re
from contextlib import closing

from common.contract import names
from lab.proxy import Fault, Proxy

_WRITE = re.compile(r"(POST|PUT|PATCH|DELETE) /api/v1/persistentvolumes/?([^/?]*)")


def _only_tells_progress(request):
    """How many of these a wipe makes depends on how slow the guest is, so they are no steps."""
    patch = json.loads(request.body) if request.line.startswith("PATCH") else {}
    return not patch.get("spec") and patch.get("metadata", {}).get("annotations", {}).keys() == {names.STATUS}


class WriteLimits(Proxy):
    """Lets through only so many of the agent's writes to the PVs of a class, and refuses the rest."""

    def __init__(self, plane):
        super().__init__(plane)
        self._transport = plane.api.transport
        self._classes = {}  # By the name of a PV.
        self.allowed = {}  # By class, how many more writes pass.
        self.refused = {}  # By class, the last write that did not.
        self.before_node_patch = []  # Functions to call while such a write waits.

    def take_fault(self, request):
        for call in self.before_node_patch if request.line.startswith("PATCH /api/v1/nodes/") else ():
            call()
        if not (write := _WRITE.match(request.line)) or "dryRun" in request.line or _only_tells_progress(request):
            return super().take_fault(request)
        name = write[2]
        with self.changed:
            if write[1] == "POST":
                volume = json.loads(request.body)
                name = volume["metadata"]["name"]
                self._classes[name] = volume["spec"]["storageClassName"]
            storage_class = self._classes.get(name)
            if self.allowed.get(storage_class) == 0:
                self.refused[storage_class] = request
                return Fault("", 500, 1, 0, after_sending=False)
            if storage_class in self.allowed:
                self.allowed[storage_class] -= 1
            return None

    def deliver(self, storage_class):
        """Sends the refused write after all, as if it had been on its way when the power went."""
        request = self.refused[storage_class]
        method, path = request.line.split()
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        with closing(self._transport.send(method, path, {}, headers, json.loads(request.body), 60)) as reply:
            assert reply.status < 300 or reply.status == 409, reply.read()  # The PV may have changed since.
