"""Replaces a set's pods, one at a time.

It goes from the lowest ordinal up. The controller works in that order and stops at the first pod that lacks a
volume, which it tries to patch for ever, so a higher pod that went first would not come back.
"""

from common.contract.pod import Pod
from common.runtime.errors import UsageError
from kubectl_localpv.apply import evict
from kubectl_localpv.observe.storage import read_storage
from kubectl_localpv.statefulset import replicas
from kubectl_localpv.statefulset.active_change import ActiveChange, unobserved
from kubectl_localpv.statefulset.placement import place


def replace_pods(active: ActiveChange) -> None:
    rollout = _Rollout(active)
    while not rollout.finished:
        active.wait(rollout.advance, grace=active.wanted["spec"].get("minReadySeconds", 0))


class _Rollout:
    def __init__(self, active: ActiveChange) -> None:
        self.finished = False
        self._active = active
        self._placed = ""  # Placement was last checked for the pod with this UID.
        self._all_ready_since: float | None = None
        self._awaited = ""

    def advance(self) -> str:
        """Evicts the next pod, or finds that none is left, or names what is in the way."""
        active = self._active
        live = active.read()
        if obstacle := unobserved(live):
            return obstacle
        pods = replicas.read_pods(active.session.api, live)
        line = replicas.by_ordinal(live, pods)
        targets = replicas.outdated(active.wanted, line, live["status"].get("updateRevision"))
        if not targets:
            down = [name for name, pod in line.items() if name in active.change.replacing and not (pod and pod.ready)]
            self.finished = not down
            return self._held_up_by(down, line, "") if down else self._report_ready()
        pod = pods[targets[0]]
        if down := [pod.name] if pod.deleting else replicas.blockers(pod.name, line):
            return self._held_up_by(down, line, pod.name)
        self._report_ready()
        if obstacle := self._too_soon(pod):
            return obstacle
        if self._placed != pod.uid:
            self._check_placement(targets, pods)
            self._placed = pod.uid
            return self.advance()  # The check is slow in a large cluster, so the pods are read again.
        return self._evict(pod, len(targets) - 1)

    def _held_up_by(self, down: list[str], line: replicas.Replicas, target: str) -> str:
        self._all_ready_since = None
        name, order = down[0], list(line)
        obstacle = replicas.condition(name, line[name])
        if target and line[name] is None and order.index(name) > order.index(target):
            delete = self._active.session.kubectl("delete", "pod", target, "-n", self._active.namespace)
            return f"{obstacle}, and may not return before {target} is replaced; to accept two down, run: {delete}"
        return obstacle

    def _report_ready(self) -> str:
        if self._awaited:
            self._active.say(f"{self._awaited} is Ready.")
            self._awaited = ""
        return ""

    def _too_soon(self, pod: Pod) -> str:
        now, needed = self._active.session.api.clock.monotonic(), self._active.wanted["spec"].get("minReadySeconds", 0)
        self._all_ready_since = now if self._all_ready_since is None else self._all_ready_since
        early = pod.ready and now - self._all_ready_since < needed
        return f"the replicas must stay Ready for {needed}s (minReadySeconds)" if early else ""

    def _check_placement(self, targets: list[str], pods: dict[str, Pod]) -> None:
        """This runs before each eviction, because nothing reserves the volumes that the first check found."""
        storage = read_storage(self._active.session.api, self._active.namespace)
        if problems := place(self._active.wanted, targets[:1], pods, storage).problems:
            raise UsageError(f"{targets[0]} was not evicted: {'; '.join(problems)}")

    def _evict(self, pod: Pod, left: int) -> str:
        active = self._active
        if not evict(active.session.api, active.namespace, pod):
            budgets = active.session.kubectl("get", "pdb", "-n", active.namespace)
            return f"a disruption budget does not let {pod.name} go; see {budgets}"
        active.say(f"Evicted {pod.name}; {left} more to go.")
        self._awaited, self._all_ready_since = pod.name, None
        return ""
