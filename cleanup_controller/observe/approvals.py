"""Tells whether a PV's approval was given for the present absence of its Node, and for its present claim.

The value "approved" says neither. So the controller marks each paused or approved PV with the annotation
`cleanup-absence`, which holds the claim's UID and a resource version at which the Node was absent. An approval counts
if the claim is the same and no such Node has existed since. This process knows that of a mark that it has written
during the PV's present delay. For any other mark, it asks the server to replay the changes to Nodes.
"""

from contextlib import closing

from cleanup_controller.model.facts import Approval, Delay, Facts
from cleanup_controller.model.records import CachedVolume
from cleanup_controller.observe.decoder import Decoder
from common.contract.cleanup import APPROVED
from common.kube.api import Api, watch_events
from common.kube.errors import Expired, Unavailable
from common.kube.resources import NODES
from common.runtime.frozen import frozen

REPLAY_SECONDS = 1  # The server sends the past changes at once, and ends the watch after this long.


def new_mark(facts: Facts) -> str:
    return f"{facts.nodes_version}/{facts.volume.claim_uid}"


@frozen
class _Verdict:
    delay: Delay | None
    mark: str
    current: bool


class Approvals:
    def __init__(self, api: Api, decoder: Decoder) -> None:
        self._api = api
        self._decoder = decoder
        self._verdicts: dict[str, _Verdict] = {}

    def state(self, volume: CachedVolume, delay: Delay) -> Approval:
        if volume.cleanup != APPROVED:
            return Approval.NONE
        if not (verdict := self._verdict(volume, delay)):
            return Approval.UNCHECKED
        return Approval.VALID if verdict.current else Approval.EXPIRED

    def mark_is_current(self, volume: CachedVolume, delay: Delay) -> bool:
        verdict = self._verdict(volume, delay)
        return bool(volume.absence and verdict and verdict.current)

    def remember_mark(self, facts: Facts, mark: str) -> None:
        """Call this once the server has stored a new mark."""
        self._verdicts[facts.volume.name] = _Verdict(facts.delay, mark, current=True)

    def check(self, facts: Facts) -> None:
        volume = facts.volume
        # A PV with no mark was approved before the controller got to it, so the replay starts at its last change.
        since, _, claim_uid = (volume.absence or f"{volume.version}/{volume.claim_uid}").partition("/")
        current = claim_uid == volume.claim_uid and self._absent_since(since, facts)
        self._verdicts[volume.name] = _Verdict(facts.delay, volume.absence, current)

    def forget(self, name: str) -> None:
        self._verdicts.pop(name, None)

    def _verdict(self, volume: CachedVolume, delay: Delay) -> _Verdict | None:
        verdict = self._verdicts.get(volume.name)
        return verdict if verdict and verdict.delay is delay and verdict.mark == volume.absence else None

    def _absent_since(self, version: str, facts: Facts) -> bool:
        """Also False if the server's history does not reach back that far, as after a restore of etcd."""
        if not (version.isascii() and version.isdecimal() and len(version) < 20 and int(version)):
            return False
        began = self._api.clock.monotonic()
        query = {"resourceVersion": version, "timeoutSeconds": str(REPLAY_SECONDS)}
        try:
            with closing(self._api.watch(NODES, "", query, metadata_only=True)) as watch:
                nodes = (self._decoder.node(node) for kind, node in watch_events(watch) if kind != "BOOKMARK")
                if any(facts.aliases.intersection(node.aliases) for node in nodes):
                    return False
        except Expired:
            return False
        if self._api.clock.monotonic() - began < REPLAY_SECONDS / 2:
            raise Unavailable("the server ended the replay of the changes to Nodes early")
        return True
