"""Replaces a set's pods, one at a time.

It goes from the lowest ordinal up. The controller works in that order and stops at the first pod that lacks a
volume, which it tries to patch for ever, so a higher pod that went first would not come back.
"""

from dataclasses import replace

from common.kube.documents import Json
from common.kube.errors import NotFound, Unavailable
from common.kube.resources import PODS
from common.runtime.errors import UsageError
from kubectl_localpv.records import Pod
from kubectl_localpv.statefulset import replicas
from kubectl_localpv.statefulset.placement import place
from kubectl_localpv.statefulset.underway import Underway, unobserved
from kubectl_localpv.storage import Storage


def replace_pods(job: Underway) -> None:
    rollout = _Rollout(job)
    while not rollout.finished:
        job.wait(rollout.advance, grace=job.wanted["spec"].get("minReadySeconds", 0))


class _Rollout:
    def __init__(self, job: Underway) -> None:
        self.finished = False
        self._job = job
        self._placed = ""  # the UID of the pod that placement was last checked for
        self._calm_since: float | None = None
        self._awaited = ""

    def advance(self) -> str:
        """Evicts the next pod, or finds that none is left, or names what is in the way."""
        job = self._job
        live = job.read()
        if obstacle := unobserved(live):
            return obstacle
        pods = replicas.read_pods(job.session.api, live)
        line = replicas.line_up(live, pods)
        targets = replicas.outdated(job.wanted, line, live["status"].get("updateRevision"))
        if not targets:
            down = [name for name, pod in line.items() if name in job.change.replacing and not (pod and pod.ready)]
            self.finished = not down
            return self._held_up_by(down, line, "") if down else self._welcome_back()
        pod = pods[targets[0]]
        if down := [pod.name] if pod.deleting else replicas.blockers(pod.name, line):
            return self._held_up_by(down, line, pod.name)
        self._welcome_back()
        if obstacle := self._too_soon(pod):
            return obstacle
        if self._placed != pod.uid:
            self._check_placement(targets, pods)
            self._placed = pod.uid
            return self.advance()  # that takes a while in a large cluster, so look at the pods again
        return self._evict(pod, len(targets) - 1)

    def _held_up_by(self, down: list[str], line: replicas.Replicas, target: str) -> str:
        self._calm_since = None
        name, order = down[0], list(line)
        obstacle = replicas.condition(name, line[name])
        if target and line[name] is None and order.index(name) > order.index(target):
            delete = self._job.session.kubectl("delete", "pod", target, "-n", self._job.namespace)
            return f"{obstacle}, and may not return before {target} is replaced; to accept two down, run: {delete}"
        return obstacle

    def _welcome_back(self) -> str:
        if self._awaited:
            self._job.say(f"{self._awaited} is Ready.")
            self._awaited = ""
        return ""

    def _too_soon(self, pod: Pod) -> str:
        now, needed = self._job.session.api.clock.monotonic(), self._job.wanted["spec"].get("minReadySeconds", 0)
        self._calm_since = now if self._calm_since is None else self._calm_since
        early = pod.ready and now - self._calm_since < needed
        return f"the replicas must stay Ready for {needed}s (minReadySeconds)" if early else ""

    def _check_placement(self, targets: list[str], pods: dict[str, Pod]) -> None:
        """Again before each eviction, since nothing reserves the volumes."""
        storage = Storage.read(self._job.session.api, self._job.namespace)
        if problems := place(self._job.wanted, targets[:1], pods, storage).problems:
            raise UsageError(f"{targets[0]} was not evicted: {'; '.join(problems)}")

    def _evict(self, pod: Pod, left: int) -> str:
        job = self._job
        body: Json = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        try:
            # One attempt: after a wait, the other replicas need another look.
            once = replace(job.session.api, attempts=1)
            once.request("create", PODS, pod.name, job.namespace, subresource="eviction", body=body)
        except NotFound:
            return ""
        except Unavailable as error:
            if error.status == 429 and "disruption budget" in str(error):
                budgets = job.session.kubectl("get", "pdb", "-n", job.namespace)
                return f"a disruption budget does not let {pod.name} go; see {budgets}"
            raise
        job.say(f"Evicted {pod.name}; {left} more to go.")
        self._awaited, self._calm_since = pod.name, None
        return ""
