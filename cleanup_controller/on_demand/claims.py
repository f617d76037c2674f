"""Passes each claim that needs an agent to that agent, by a label, and sends it back if the agent will not serve it.

To find out whether a silent agent is at work, the controller removes the label by which its Node offers space. An agent
that is at work puts that back at once. If it stays away, the Node gets no more claims, and those it has are sent back.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from cleanup_controller.metrics import Metrics
from cleanup_controller.on_demand.nodes import NodeOffers
from common.contract import names
from common.contract.objects import Claim, StorageClass
from common.contract.on_demand import offered_bytes, room_label, why_not_served
from common.contract.pod import Pod
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import Json
from common.kube.errors import NotFound
from common.kube.events import REPEAT_AFTER, Recorder, Subject
from common.kube.resources import CLAIMS, NODES, PODS, VOLUMES
from common.runtime.frozen import frozen
from common.runtime.units import format_bytes, parse_bytes

# The scheduler selects the node for a pod's claims one after another. This is how long the first waits for the others.
SIBLING_PATIENCE = 10.0
_UNROUTED = {"labels": {names.NODE: None}, "annotations": {names.SELECTED_NODE: None, names.TOGETHER: None}}


@frozen
class Waiting:
    """A claim that needs a new volume, or a larger one."""

    claim: Claim
    label: str  # the node whose agent hears of it

    @property
    def version(self) -> int:
        return self.claim.version


@dataclass(slots=True, kw_only=True)
class _Wait:
    """One claim's stay at one node."""

    uid: str
    node: str
    since: float
    pod_read_at: float | None = None
    no_offer_since: float | None = None


class Dispatcher:
    def __init__(
        self,
        *,
        api: Api,
        class_names: Collection[str],
        nodes: NodeOffers,
        recorder: Recorder,
        metrics: Metrics,
        agent_timeout: float,
        wake: Callable[[str], None],
        on_sync: Callable[[], None],
    ) -> None:
        self.cache = WatchCache(api, CLAIMS, self._decode, on_change=lambda change: wake(change.key), on_sync=on_sync)
        self._api = api
        self._class_names = class_names
        self._nodes = nodes
        self._recorder = recorder
        self._metrics = metrics
        self._timeout = agent_timeout
        self._waits: dict[str, _Wait] = {}  # by the claim's key
        self._asked_at: dict[tuple[str, str], float] = {}  # by node and class: when its label was last removed

    def waiting_at(self, node: str) -> list[str]:
        return [key for key, wait in self._waits.copy().items() if wait.node == node]

    def forget_waits(self) -> None:
        """The time during which the controller could not act or see is not held against an agent."""
        self._waits = {}

    def reconcile(self, key: str, classes: Mapping[str, StorageClass]) -> float | None:
        """Returns the seconds until the claim needs another look, if it does."""
        waiting = self.cache.get(key)
        if not (waiting and waiting.claim.selected_node) or waiting.claim.volume:
            self._waits.pop(key, None)
        if waiting is None:
            return None
        claim = waiting.claim
        if claim.volume:
            self._pass_on_growth(waiting)
            return None
        if not (storage_class := classes.get(claim.storage_class)):
            return None
        if (claim.selected_node or not storage_class.waits_for_pod) and (why := why_not_served(claim, storage_class)):
            self._warn(claim, why)  # it keeps its selected node, or the scheduler would select one again and again
            return REPEAT_AFTER
        if not claim.selected_node:
            if waiting.label:
                self._patch(claim, _UNROUTED)
            self._warn_if_too_large(claim)
            return REPEAT_AFTER
        wait = self._waits.get(key)
        if not wait or (wait.uid, wait.node) != (claim.uid, claim.selected_node):
            wait = self._waits[key] = _Wait(uid=claim.uid, node=claim.selected_node, since=self._now())
        return self._follow(waiting, wait, classes)

    def _decode(self, document: Json) -> Waiting | None:
        claim, has = Claim.decode(document), document.get("status", {}).get("capacity", {}).get("storage")
        is_growing = claim.phase == "Bound" and has is not None and claim.size > parse_bytes(has)
        is_new = not claim.volume and claim.storage_class in self._class_names
        label = document["metadata"].get("labels", {}).get(names.NODE, "")
        return Waiting(claim, label) if (is_growing or is_new) and not claim.deleting else None

    def _warn_if_too_large(self, claim: Claim) -> None:
        """The scheduler tells only the pod, and not how much there is. It selects no node, so no agent hears of it."""
        offers = [offered_bytes(size) for name, size in self._nodes.sizes_in_use() if name == claim.storage_class]
        if offers and claim.size > max(offers):
            largest = f"the largest new volume that any node offers now is {format_bytes(max(offers))}"
            way_out = "it waits for space; ask for less, add a drive, or delete a claim"
            self._warn(claim, f"it asks for {format_bytes(claim.size)}, and {largest}, so {way_out}")

    def _pass_on_growth(self, waiting: Waiting) -> None:
        """This is for claims of any class, so that no agent of this installation has to read its claims by name."""
        pv = self._api.get(VOLUMES, waiting.claim.volume) or {"metadata": {}}
        if (node := pv["metadata"].get("labels", {}).get(names.NODE)) and node != waiting.label:
            self._patch(waiting.claim, {"labels": {names.NODE: node}})

    def _follow(self, waiting: Waiting, wait: _Wait, classes: Mapping[str, StorageClass]) -> float | None:
        claim, node, now = waiting.claim, self._nodes.cache.get(wait.node), self._now()
        is_passed_on = waiting.label == names.label_value(wait.node)
        if node is None:
            return self._send_back(claim, "no-node", f"there is no Node {wait.node}")
        if is_passed_on and claim.uid in node.refused:
            return self._send_back(claim, "refused", "")  # the agent's own Event says why

        wait.no_offer_since = None if claim.storage_class in node.room else wait.no_offer_since or now
        if wait.no_offer_since and now - wait.no_offer_since >= self._timeout:
            way_out = f"check its pod, and that it has the class {claim.storage_class}"
            return self._send_back(claim, "no-agent", f"the agent on {wait.node} does not answer; {way_out}")
        if not wait.no_offer_since and now - wait.since >= self._timeout:
            self._ask_for_a_sign_of_life(wait.node, claim.storage_class)

        # The pod is read again now and then, because one of its other claims may have been deleted or bound.
        if is_passed_on and wait.pod_read_at is None:
            wait.pod_read_at = now
        is_current = is_passed_on and claim.uid in claim.together  # one from a backup names its earlier UID
        if is_current and wait.pod_read_at and (len(claim.together) < 2 or now - wait.pod_read_at < SIBLING_PATIENCE):
            return min(self._timeout, SIBLING_PATIENCE) / 2
        return self._pass_on(waiting, wait, classes)

    def _pass_on(self, waiting: Waiting, wait: _Wait, classes: Mapping[str, StorageClass]) -> float | None:
        """A pod's new claims are passed on together, or one could be served on a node with no room for the others."""
        claim, together = waiting.claim, self._claims_of_its_pod(waiting)
        for other in (each.claim for each in together if each.claim.storage_class in classes):
            if why := why_not_served(other, classes[other.storage_class]):
                self._warn(claim, f"it waits for its pod's claim {other.name}, which cannot be served: {why}")
                return SIBLING_PATIENCE
        if any(each.claim.selected_node != wait.node for each in together):
            if self._now() - wait.since < SIBLING_PATIENCE:
                return 1.0
            return self._send_back(claim, "alone", f"its pod's other claims are not for the node {wait.node}")
        wait.pod_read_at = self._now()
        label, uids = names.label_value(wait.node), tuple(sorted(each.claim.uid for each in together))
        routed = {"labels": {names.NODE: label}, "annotations": {names.TOGETHER: " ".join(uids)}}
        for each in together:
            if each.label != label or (each is waiting and each.claim.together != uids):
                self._patch(each.claim, routed)
        return min(self._timeout, SIBLING_PATIENCE) / 2

    def _claims_of_its_pod(self, waiting: Waiting) -> list[Waiting]:
        """Those that need a new volume, with this one. A claim that is the only such in its namespace costs no read."""
        claim = waiting.claim
        new = (
            each for each in self.cache.values() if each.claim.namespace == claim.namespace and not each.claim.volume
        )
        others = {each.claim.name: each for each in new if each.claim.name != claim.name}
        unscheduled = self._api.items(PODS, claim.namespace, {"fieldSelector": "spec.nodeName="}) if others else ()
        for pod in map(Pod.decode, unscheduled):
            if claim.name in pod.claims and not (pod.deleting or pod.finished):
                return [waiting, *(others[name] for name in set(pod.claims) if name in others)]
        return [waiting]

    def _ask_for_a_sign_of_life(self, node: str, storage_class: str) -> None:
        now = self._now()
        self._asked_at = {key: at for key, at in self._asked_at.copy().items() if now - at < self._timeout}
        if (node, storage_class) not in self._asked_at:
            self._asked_at[node, storage_class] = now
            with suppress(NotFound):
                self._api.patch(NODES, node, {"metadata": {"labels": {room_label(storage_class): None}}})

    def _send_back(self, claim: Claim, cause: str, why: str) -> float | None:
        self._patch(claim, _UNROUTED)
        self._waits.pop(str(claim), None)
        self._metrics.claims_sent_back.labels(cause).inc()
        if why:
            self._warn(claim, f"the scheduler selects a node again, since {why}")
        return None

    def _patch(self, claim: Claim, metadata: Json) -> None:
        unchanged = {"uid": claim.uid, "resourceVersion": str(claim.version)}
        with suppress(NotFound):
            self.cache.remember(
                self._api.patch(CLAIMS, claim.name, {"metadata": metadata | unchanged}, claim.namespace)
            )

    def _warn(self, claim: Claim, message: str) -> None:
        self._recorder.warning(Subject(CLAIMS, claim.name, claim.uid, claim.namespace), names.NOT_PROVISIONED, message)

    def _now(self) -> float:
        return self._api.clock.monotonic()
