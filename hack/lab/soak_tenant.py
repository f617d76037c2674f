"""One volume's tenants in the soak, one after another, and the operator who frees that volume when it is held."""

import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict, NotFound
from common.kube.resources import CLAIMS, VOLUMES
from lab.cluster import Cluster
from lab.disks import MIB
from lab.wait import until

T = TypeVar("T")
SIZE = 8 * MIB
STALL = 180  # seconds
WITHDRAWAL = 45  # seconds for the agent to take back a PV from the past, through its restarts and refused writes
LOOK_ANYWAY = 5.0  # seconds
_ZEROES = bytes(64 << 10)
Cue = Callable[[PersistentVolume], bool]


class Violation(Exception):
    """A leak or a loss."""


class _Restored(Exception):
    """The cluster went back in time in the middle of a cycle."""


@dataclass
class Timeline:
    """Tenants write only with the lock, so none acts on what it read before a restore."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    restores: int = 0


@dataclass(frozen=True, kw_only=True)
class Canary:
    """What one claim wrote, and where."""

    pv: PersistentVolume
    claim: str
    file: Path
    offset: int

    def write(self) -> None:
        self.file.touch()
        with self.file.open("r+b") as data:
            data.seek(self.offset)
            data.write(self.claim.encode())

    def intact(self) -> bool:
        with suppress(FileNotFoundError), self.file.open("rb") as data:
            return os.pread(data.fileno(), len(self.claim), self.offset) == self.claim.encode()
        return False

    def check(self, when: str) -> None:
        if not self.intact():
            raise Violation(f"LOSS: the data of {self.claim} on {self.pv.name} is gone {when}")


class Cues:
    """Tells a tenant when to ask the server about its PV, since polling would take most of the machine.

    The watch can lag or be from before a restore, so nothing is judged by it.
    """

    def __init__(self, api: Api) -> None:
        self._changed: defaultdict[str, threading.Event] = defaultdict(threading.Event)
        self._pvs = WatchCache(
            api,
            VOLUMES,
            PersistentVolume.decode,
            relist_after_failure=True,
            on_change=lambda change: self._changed[change.key].set(),
        )
        self.stop = self._pvs.stop
        threading.Thread(target=self._pvs.run, daemon=True).start()

    def wait(self, pv_name: str, cue: Cue) -> None:
        """Returns once the PV fits the cue or is held, and after `LOOK_ANYWAY` at the latest."""
        changed, deadline = self._changed[pv_name], time.monotonic() + LOOK_ANYWAY
        while not ((pv := self._pvs.get(pv_name)) and (cue(pv) or _is_held(pv))):
            if not changed.wait(deadline - time.monotonic()):
                return
            changed.clear()


def _is_held(pv: PersistentVolume) -> bool:
    return pv.released and pv.policy == "Retain" and not pv.deleting


def _is_offered(pv: PersistentVolume) -> bool:
    return not (pv.claim or pv.deleting)


class Tenant:
    def __init__(
        self,
        cluster: Cluster,
        timeline: Timeline,
        cues: Cues,
        path: Path,
        pv_name: str,
        seed: int,
        count: Callable[[str], object],
    ) -> None:
        self.path = path
        self.last_seen: PersistentVolume | None = None
        self._cluster, self._api = cluster, cluster.api
        self._timeline = timeline
        self._cues = cues
        self._pv_name = pv_name
        self._chance = random.Random(f"{seed}{path.name}")
        self._count = count
        self._restores = 0  # as many as this tenant has recovered from
        self._canary: Canary | None = None
        self._known: Canary | None = None
        self._in_use = False  # the canary's claim has not been deleted
        self._old_manifests: dict[str, Json] = {}  # the last free one and the last bound one

    def cycle(self, number: int, replay: bool) -> None:
        """Uses the volume once, and waits until it is on offer again. `replay` applies an old manifest meanwhile."""
        try:
            return self._use(f"{self.path.name}-claim-{number}", replay)
        except _Restored:
            while True:
                with suppress(_Restored):
                    return self._recover()

    def known_to(self, ledger: str) -> bool:
        """Whether the agent has learnt of the last use. One that a restore erases before that, it cannot know of."""
        if (canary := self._canary) and canary is not self._known:
            replaced = (pv := self._volume()) and (pv.uid != canary.pv.uid or pv.held)
            if not (replaced or canary.pv.claim_uid in ledger or not canary.intact()):
                return False
            self._known = canary
        return True

    def _use(self, claim: str, replay: bool) -> None:
        canary = self._bind(claim)
        if replay:
            self._replay()
        self._save_manifest()
        time.sleep(self._chance.uniform(0, 0.3))
        self._write(lambda: canary.check("while its claim exists"))
        ending = 1 if replay else self._chance.random()
        if ending < 0.05:
            self._write(lambda: self._set_policy("Retain"))
        if ending < 0.15:
            self._write(lambda: self._cluster.delete(VOLUMES, self._pv_name))
            self._count("PVs deleted before their claim")
        self._in_use = False
        self._write(lambda: self._cluster.release(claim))
        if ending < 0.05:
            self._await_hold(canary)
        if replay:
            self._await_offer_after_the_past()
        else:
            self._await_offer(canary.pv.uid)

    def _bind(self, claim: str) -> Canary:
        offered = self._await_offer("")
        self._save_manifest()
        self._write(lambda: self._cluster.add_claim(claim, offered.storage_class, volume=self._pv_name))

        def bound() -> PersistentVolume | None:
            pv = self._volume() if self._cluster.claim_phase(claim) == "Bound" else self._free_if_held()
            mine = pv and pv.claim and pv.claim.name == claim and self._cluster.claim_phase(claim) == "Bound"
            return pv if mine else None

        pv = self._wait(bound, f"{claim} to bind", lambda pv: pv.phase == "Bound")
        file = self.path / f"{claim}.db" if self.path.is_dir() else self.path
        canary = Canary(pv=pv, claim=claim, file=file, offset=self._chance.randrange(SIZE - 100))
        self._check_blank(f"is bound to {claim}")

        def write() -> None:
            canary.write()
            self._canary, self._in_use = canary, True

        self._write(write)
        return canary

    def _save_manifest(self) -> None:
        if document := self._wait(lambda: [self._api.get(VOLUMES, self._pv_name)], "the API server")[0]:
            self._old_manifests["bound" if "claimRef" in document["spec"] else "free"] = document

    def _replay(self) -> None:
        """As `kubectl replace` does with a saved PV, free or with an earlier claim, over the one that is in use."""
        old = self._chance.choice(list(self._old_manifests.values()))
        saved = {key: old["metadata"].get(key) for key in ("name", "labels", "annotations", "finalizers")}

        def replace() -> bool:
            live = self._api.request("get", VOLUMES, self._pv_name)["metadata"]
            body = {"metadata": saved | {"resourceVersion": live["resourceVersion"]}, "spec": old["spec"]}
            with self._timeline.lock:
                self._check_timeline()
                return bool(self._api.request("update", VOLUMES, self._pv_name, body=body))

        self._wait(replace, "the old manifest to be applied")
        self._count("old manifests applied")

        def answered(pv: PersistentVolume) -> bool:
            return pv.released or bool(pv.claim and self._canary and pv.claim.name == self._canary.claim)

        self._wait_unless_gone(answered, "Kubernetes to release the PV or bind it again")
        self._await_agent()

    def _recover(self) -> None:
        """The present claim keeps its data if the backup had it. Then all claims that came back are deleted."""
        with self._timeline.lock:
            self._restores = self._timeline.restores
        listed = self._wait(lambda: [list(self._api.items(CLAIMS, self._cluster.namespace))], "the API server")[0]
        claims = [name for claim in listed if (name := claim["metadata"]["name"]).startswith(f"{self.path.name}-")]
        if self._in_use and self._canary and self._canary.claim in claims:
            self._await_agent()
            self._canary.check("after a restore that kept its claim")
        self._in_use = False
        for claim in claims:
            self._write(partial(self._cluster.release, claim))
        self._wait(lambda: not any(map(self._cluster.claim_phase, claims)), "the restored claims to go")
        self._await_offer_after_the_past()

    def _await_hold(self, canary: Canary) -> None:
        def held() -> bool:
            pv = self._volume()
            if not canary.intact():
                self._write(lambda: canary.check("although its policy was Retain"))
            return bool(pv and pv.uid != canary.pv.uid and pv.released and pv.policy == "Retain")

        self._wait(held, "the retained volume to be held", _is_held)
        self._count("retained and found intact")

    def _await_offer(self, old_uid: str) -> PersistentVolume:
        def is_fresh(pv: PersistentVolume) -> bool:
            return _is_offered(pv) and pv.uid != old_uid

        def offered() -> PersistentVolume | None:
            pv = self._free_if_held()
            return pv if pv and is_fresh(pv) else None

        pv = self._wait(offered, f"a fresh PV after {old_uid or 'the start'}", is_fresh)
        self._check_blank("is offered")
        return pv

    def _await_offer_after_the_past(self) -> None:
        """A PV from the past is on offer until the agent has seen it, so only what it leaves on offer is a leak."""

        def offered() -> PersistentVolume | None:
            pv = self._free_if_held()
            return pv if pv and _is_offered(pv) else None

        while True:
            pv = self._wait(offered, "a fresh PV after one from the past", _is_offered)
            self._await_agent()
            deadline = time.monotonic() + WITHDRAWAL
            while (now := self._wait(lambda: [offered()], "the API server")[0]) and now.uid == pv.uid:
                if self._blank():
                    return
                if time.monotonic() > deadline:
                    self._check_blank("came from the past, and stays on offer")
                time.sleep(0.2)

    def _await_agent(self) -> None:
        """Takes an annotation off the PV. The agent has seen the PV as it is now once it has put that back."""
        patch = {"metadata": {"annotations": {names.NODE_NAME: None}}}
        self._write(lambda: self._api.patch(VOLUMES, self._pv_name, patch))

        def seen(pv: PersistentVolume) -> bool:
            return pv.deleting or bool(pv.held) or names.NODE_NAME in pv.annotations

        self._wait_unless_gone(seen, "the agent to look at the PV")

    def _wait_unless_gone(self, wanted: Cue, what: str) -> None:
        self._wait(lambda: not (pv := self._volume()) or wanted(pv), what, wanted)

    def _free_if_held(self) -> PersistentVolume | None:
        """Does the operator's part, and gives the PV as it was found."""
        pv = self._volume()
        if pv and _is_held(pv):
            self._write(lambda: self._set_policy("Delete", {"resourceVersion": str(pv.version)}, "held, then freed"))
        return pv

    def _set_policy(self, policy: str, metadata: Json | None = None, tally: str = "") -> None:
        patch = {"metadata": metadata or {}, "spec": {"persistentVolumeReclaimPolicy": policy}}
        self._api.patch(VOLUMES, self._pv_name, patch)
        if tally:
            self._count(tally)

    def _volume(self) -> PersistentVolume | None:
        self.last_seen = pv = self._cluster.volume(self._pv_name)
        return pv

    def _blank(self) -> bool:
        if self.path.is_dir():
            return set(os.listdir(self.path)) <= {"lost+found"}
        with self.path.open("rb", buffering=0) as device:
            return all(device.read(len(_ZEROES)) == _ZEROES for _ in range(SIZE // len(_ZEROES)))

    def _check_blank(self, state: str) -> None:
        if not self._blank():
            raise Violation(f"LEAK: {self._pv_name} {state} with data on it")

    def _check_timeline(self) -> None:
        if self._restores != self._timeline.restores:
            raise _Restored

    def _write(self, action: Callable[[], object]) -> None:
        def done() -> bool:
            with self._timeline.lock, suppress(Conflict, NotFound):  # An earlier try landed, or the object changed.
                self._check_timeline()
                action()
            return True

        self._wait(done, "the API server")

    def _wait(self, check: Callable[[], T | None], what: str, cue: Cue | None = None) -> T:
        def patient() -> T | None:
            try:
                if cue:
                    self._cues.wait(self._pv_name, cue)
                return check()
            except ApiError:
                time.sleep(0.5)
                return None
            finally:
                self._check_timeline()

        return until(patient, f"{what} (a STALL)", STALL, pause=0.1)
