"""Runs the pods that copy, and shows their progress. They go on copying while no plugin is running."""

import re
from contextlib import suppress

from common.contract.pod import Pod
from common.kube.documents import Json
from common.kube.errors import ApiError, NotFound
from common.kube.resources import EVENTS, PODS, SECRETS
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.model import own_names
from kubectl_localpv.move import copier, manifests
from kubectl_localpv.move.record import Move, Phase
from kubectl_localpv.rebind import Rebinding

_CONNECT_PATIENCE = 30.0
_SHORTEST_POLL, _LONGEST_POLL = 0.1, 1.0
_RECEIVER = f"{own_names.MOVE}-receiver"  # This annotation of a sender has the UID of its receiver.
_HOPELESS = ("ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")


class DestinationNotEmpty(UsageError):
    """The destination has someone's data, so it must not be wiped when the move is undone."""


@frozen
class Copying:
    rebinding: Rebinding
    move: Move

    def start_receiver(self) -> str:
        """Returns what the receiver is waiting for, or nothing once it listens."""
        api, move = self.rebinding.session.api, self.move
        if not (pod := self._get("receive")):
            if not api.get(SECRETS, move.object_name("key"), move.namespace):
                api.create(SECRETS, manifests.secret(move), move.namespace)
            pod = api.create(PODS, manifests.receiver(move, move.phase is Phase.PREPARING), move.namespace)
        if ended := _ended(pod):
            if ended.get("exitCode") == copier.NOT_EMPTY:
                raise DestinationNotEmpty(ended["message"])
            if move.phase is Phase.PREPARING:
                raise UsageError(f"the pod at the destination failed: {_outcome(ended)}")
            self._delete(pod)  # Its node has restarted, for example. The next one goes on with what is there.
        return "" if Pod.decode(pod).ready and not ended else self._not_started(pod)

    def copy(self, last: bool) -> str:
        """Returns the sender's account of a copy that succeeded. A copy that is running has no time limit."""
        session, role = self.rebinding.session, "last" if last else "first"
        seen: Json = {}
        pause = _SHORTEST_POLL

        def running() -> str:
            pod = self._get(role)
            seen.update(pod or {})
            if pod and _ended(pod).get("exitCode") == 0:
                return ""
            if obstacle := self.start_receiver():
                return obstacle
            return self._start_sender(last, pod)

        try:
            while True:
                self.rebinding.wait(running)
                if ended := _ended(seen):
                    break
                self._show_progress(role)
                session.api.clock.sleep(pause := min(pause * 1.05, _LONGEST_POLL))
        finally:
            session.terminal.progress("")
        if ended.get("exitCode") == copier.UNREACHABLE:
            raise UsageError(
                f"{_outcome(ended)}; if the namespace has a NetworkPolicy, allow ingress and egress on TCP port "
                f"{copier.PORT} between the pods with the label {own_names.MOVE}"
            )
        if ended.get("exitCode") != 0:
            raise UsageError(f"the {role} copy failed: {_outcome(ended)}")
        return _outcome(ended)

    def stop(self, *roles: str) -> None:
        """Deletes those pods, and waits until they are gone."""

        def gone() -> str:
            left = list(filter(None, map(self._get, roles)))
            for pod in left:
                self._delete(pod)
            return f"the pod {left[0]['metadata']['name']} has not stopped" if left else ""

        self.rebinding.wait(gone)

    def discard(self, *roles: str) -> None:
        """Deletes those pods without waiting, since their nodes may be down."""
        for pod in filter(None, map(self._get, roles)):
            self._delete(pod)

    def discard_key(self) -> None:
        api, move = self.rebinding.session.api, self.move
        if secret := api.get(SECRETS, move.object_name("key"), move.namespace):
            api.delete(SECRETS, move.object_name("key"), move.namespace, uid=secret["metadata"]["uid"])

    def _start_sender(self, last: bool, pod: Json | None) -> str:
        if not (receiver := self._get("receive")):
            return "the pod at the destination has gone"
        uid = receiver["metadata"]["uid"]
        if not pod:
            patience = min(self.rebinding.timeout or _CONNECT_PATIENCE, _CONNECT_PATIENCE)
            manifest = manifests.sender(self.move, last, receiver["status"]["podIP"], patience)
            manifest["metadata"]["annotations"] = {_RECEIVER: uid}
            return self._not_started(self.rebinding.session.api.create(PODS, manifest, self.move.namespace))
        if pod["metadata"]["annotations"][_RECEIVER] != uid or Pod.decode(pod).deleting:
            self._delete(pod)
            return "the copy was cut off, and is started again"
        if "running" in _state(pod) and not (_ended(pod) or Pod.decode(pod).ready):
            return f"the pod {pod['metadata']['name']} is not Ready; its node {self.move.source.node} may be down"
        return "" if _ended(pod) or "running" in _state(pod) else self._not_started(pod)

    def _not_started(self, document: Json) -> str:
        pod = Pod.decode(document)
        if pod.problem in _HOPELESS:
            raise UsageError(f"the pod {pod.name} cannot get the image {self.move.image}; name another with --image")
        problem = pod.problem
        with suppress(ApiError):  # Only an Event says why a volume does not mount.
            query = {"fieldSelector": f"involvedObject.uid={pod.uid},type=Warning"}
            for event in self.rebinding.session.api.items(EVENTS, self.move.namespace, query):
                problem = event.get("message", problem)
        return f"the pod {pod.name} has not started{problem and ': '}{problem}"

    def _show_progress(self, role: str) -> None:
        session = self.rebinding.session
        if not session.terminal.output.isatty():
            return
        with suppress(ApiError):
            line = session.api.log(self.move.object_name(role), self.move.namespace, {"tailLines": "1"})
            if found := re.fullmatch(r"([a-z ]+?)(?: (\d+)%)?\n", line):
                bar = f" {session.terminal.bar(int(found[2]), 100)} {found[2]}%" if found[2] else ""
                session.terminal.progress(f"  {found[1]}{bar}")

    def _get(self, role: str) -> Json | None:
        return self.rebinding.session.api.get(PODS, self.move.object_name(role), self.move.namespace)

    def _delete(self, pod: Json) -> None:
        if "deletionTimestamp" not in (meta := pod["metadata"]):
            with suppress(NotFound):
                self.rebinding.session.api.delete(PODS, meta["name"], self.move.namespace, uid=meta["uid"])


def _state(pod: Json) -> Json:
    """The container decides and not the pod's phase, which a sidecar that a webhook added would keep at Running."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((each.get("state", {}) for each in statuses if each["name"] == "copy"), {})


def _ended(pod: Json) -> Json:
    """How the container ended, or nothing if it has not."""
    status = pod.get("status", {})
    refused = {"message": status.get("message", "its node refused it")} if status.get("phase") == "Failed" else {}
    return dict(_state(pod).get("terminated") or refused)


def _outcome(ended: Json) -> str:
    return " ".join(ended.get("message", "").split()) or f"{ended.get('reason')}, status {ended.get('exitCode')}"
