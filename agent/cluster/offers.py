"""Tells the cluster what this node can make on demand: in a label and an annotation on its Node, and in Events.

Both go in one patch, so the scheduler has seen the lower label by the time that a refused claim is sent back to it.
"""

from collections.abc import Iterable, Mapping

from agent.cluster.view import ClusterView
from agent.pools.record import Offer
from common.contract import names
from common.contract.objects import Claim
from common.contract.on_demand import pools_annotation, room_label
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError, Forbidden, NotLeading
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS, NODES
from common.kube.workqueue import WorkQueue


class Offers:
    """The write runs on a thread of its own, so a burst of claims costs few of them."""

    def __init__(self, api: Api, view: ClusterView, events: Recorder) -> None:
        self.problem = ""
        self._api = api
        self._view = view
        self._events = events
        self._queue = WorkQueue(api.clock)
        self._is_forbidden = False
        self._offers: Mapping[str, Offer | None] = {}  # None for a class that makes no volumes on demand

    def update(self, offers: Mapping[str, Offer], classes: Iterable[str]) -> None:
        """Another installation's classes are left alone, and so is one that was removed while the agent was down."""
        before, self._offers = self._offers, {**dict.fromkeys((*self._offers, *classes)), **offers}
        if self._offers != before or self._changes():  # The Node in the cache may be about to get an earlier offer.
            self._queue.add("node")

    def sync(self) -> None:
        """The controller removes the label to find out whether the agent is at work, so each pass calls this."""
        if self._changes():
            self._queue.add("node")

    def tell_claims(self, refused: Iterable[tuple[Claim, str]], unserved: Iterable[tuple[Claim, str]]) -> None:
        """Each comes with the reason. The refused ones go back to the scheduler, and no node serves the others."""
        sent_back = f"the node {self._view.node_name} cannot make its volume, so the scheduler tries again"
        for claim, message in (*((claim, f"{sent_back}: {why}") for claim, why in refused), *unserved):
            self._events.warning(
                Subject(CLAIMS, claim.name, claim.uid, claim.namespace), names.NOT_PROVISIONED, message
            )

    def run(self) -> None:
        self._queue.work(self._write)

    def _changes(self) -> Json:
        if (node := self._view.node) is None:
            return {}
        labels: Json = {}
        annotations: Json = {}
        for name, offer in self._offers.items():
            label, annotation = room_label(name), pools_annotation(name)
            if (offer and offer.provisional and label in node.labels) or (not offer and self._is_forbidden):
                continue
            wanted = (offer.room, offer.pools.encode()) if offer else (None, None)
            if wanted != (node.labels.get(label), node.pools.get(annotation)):
                labels[label], annotations[annotation] = wanted
        return {"labels": labels, "annotations": annotations} if labels else {}

    def _write(self, _: str) -> None:
        try:
            if changes := self._changes():
                self._view.nodes.remember(self._api.patch(NODES, self._view.node_name, {"metadata": changes}))
            self.problem, self._is_forbidden = "", self._is_forbidden and not changes
        except NotLeading:
            return
        except ApiError as error:
            self._is_forbidden = isinstance(error, Forbidden)
            if self._is_forbidden and not any(self._offers.values()):
                return  # the permission went with the last on-demand class, and a label that is left does no harm
            self.problem = f"the scheduler is not told of this node's free space: {error}"
            raise
