"""Kills the command the moment one of its writes has landed, and watches what a change does to pods and claims."""

import re
import subprocess
import threading
from contextlib import suppress

from common.contract.pod import Pod
from common.kube.api import watch_events
from common.kube.errors import Unavailable
from common.kube.resources import CLAIMS, PODS
from lab.proxy import Proxy
from lab.wait import until

_WRITE = re.compile(r"(POST|PUT|PATCH|DELETE) (?!.*(dryRun|selfsubjectaccessreviews))")


class Guillotine(Proxy):
    """Each request passes the gate once on its way in, and again when the server has answered."""

    def __init__(self, plane):
        super().__init__(plane)
        self.writes = []
        self._child = None
        self._sent = None
        self._at = ""

    def pass_gate(self, line):
        if _WRITE.match(line) and re.search(self._at, line) and self._child:
            if self._sent == line:
                child, self._child = self._child, None
                self.writes.append(line.partition("?")[0])
                child.kill()
            self._sent = line

    def run(self, command, at=""):
        """Kills it at the first write that matches `at`. Gives the exit status, and all that it printed."""
        self._sent, self._at = None, at
        self._child = child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        try:
            output = child.communicate(timeout=240)[0]
        finally:
            child.kill()
        return child.returncode, output


class Witness:
    """Follows every change to the namespace's pods and claims. Start it while all replicas are Ready."""

    def __init__(self, api, namespace):
        self.api, self.namespace = api, namespace
        self.most_down = 0
        self.replaced = []
        self.claims_deleted = []
        self._streams, self._threads = [], []
        self.pods = {pod.name: pod for pod in map(Pod.decode, self._follow(PODS, self._see_pod))}
        assert all(pod.ready for pod in self.pods.values())
        self._down = set()
        self._follow(CLAIMS, self._see_claim)
        for thread in self._threads:
            thread.start()

    def close(self):
        def caught_up():
            now = map(Pod.decode, self.api.items(PODS, self.namespace))
            return all(pod.uid == self.pods[pod.name].uid for pod in now if pod.name in self.pods)

        until(caught_up, "the watch on pods")
        for stream, thread in zip(self._streams, self._threads, strict=True):
            stream.interrupt()
            thread.join()

    def _follow(self, resource, see):
        listed = self.api.request("list", resource, "", self.namespace)
        stream = self.api.watch(resource, self.namespace, {"resourceVersion": listed["metadata"]["resourceVersion"]})

        def follow():
            with suppress(Unavailable):
                for kind, document in watch_events(stream):
                    if kind != "BOOKMARK":
                        see(kind, document)

        self._streams.append(stream)
        self._threads.append(threading.Thread(target=follow, daemon=True))
        return listed["items"]

    def _see_pod(self, kind, document):
        if (pod := Pod.decode(document)).name in self.pods:
            if kind == "ADDED":
                self.replaced.append(pod.name)
            (self._down.discard if pod.ready and kind != "DELETED" else self._down.add)(pod.name)
            self.most_down = max(self.most_down, len(self._down))
            self.pods[pod.name] = pod

    def _see_claim(self, kind, document):
        if kind == "DELETED" or "deletionTimestamp" in document["metadata"]:
            self.claims_deleted.append(document["metadata"]["name"])
