"""Times each bound PV whose drive is dead, and notices when many die together."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from cleanup_controller.model.dead_drive import Agent
from cleanup_controller.model.records import CachedVolume
from cleanup_controller.observe.topology import BRAKE_MINIMUM
from common.contract import names
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.resources import LEASES, NODES
from common.runtime.clock import Clock


def read_agent(api: Api, node: str) -> Agent | None:
    """None unless the Node is Ready."""
    document = api.get(NODES, node) or {}
    ready: Json = next(
        (each for each in document.get("status", {}).get("conditions", ()) if each["type"] == "Ready"), {}
    )
    if ready.get("status") != "True":
        return None
    leases = api.items(LEASES, query={"labelSelector": f"{names.NODE}={names.label_value(node)}"})
    held = [lease["spec"] for lease in leases if lease.get("spec", {}).get("holderIdentity")]
    return Agent(
        tenure=(
            document["metadata"]["uid"],
            ready.get("lastTransitionTime") or "",
            *(s["holderIdentity"] for s in held),
        ),
        renewals=frozenset(spec.get("renewTime") or "" for spec in held),
        lease_seconds=max((spec.get("leaseDurationSeconds") or 0 for spec in held), default=0),
    )


@dataclass(eq=False, slots=True, kw_only=True)
class Timer:
    """One run of --replace-dead-after, under one leader and one agent."""

    term: int
    agent: Agent
    renewed: float  # This process saw the agent's Lease change at this time.
    ends: float
    deadline: str  # This is the same moment on the wall clock, for messages.
    due_at: frozenset[str] | None = None  # The Lease showed these renewals when nothing else stood in the way.


@dataclass(eq=False, slots=True, kw_only=True)
class DeadVolume:
    """It lasts for as long as the PV is dead without a break, under one claim."""

    volume: CachedVolume
    paused: bool = False
    timer: Timer | None = None

    def hear(self, agent: Agent, term: int, delay: float, clock: Clock) -> Timer | None:
        """Returns None while the agent is not live. An agent that has just started may not have looked at the drive."""
        now, timer = clock.monotonic(), self.timer
        if timer and (timer.term, timer.agent.tenure) == (term, agent.tenure):
            lapsed = now - timer.renewed >= agent.lease_seconds
            if timer.agent.renewals == agent.renewals:
                return None if lapsed else timer
            if not lapsed:
                timer.agent, timer.renewed = agent, now
                return timer
        deadline = (clock.now() + timedelta(seconds=delay)).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.timer = Timer(term=term, agent=agent, renewed=now, ends=now + delay, deadline=deadline)
        return self.timer if agent.renewals else None


class DeadDrives:
    """Calls `wake` with each PV that may need work. It follows the watch, so it sees even a short recovery."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._dead: dict[str, DeadVolume] = {}
        self._unpaused: set[str] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._dead)

    def get(self, name: str) -> DeadVolume | None:
        return self._dead.get(name)

    def change(self, name: str, old: CachedVolume | None, new: CachedVolume | None) -> None:
        with self._lock:
            entry = self._dead.get(name)
            if not (new and new.dead_drive and new.bound):
                self._dead.pop(name, None)
                self._unpaused.discard(name)
            elif entry and entry.volume.claim_uid == new.claim_uid:
                entry.volume = new
            else:
                self._dead[name] = DeadVolume(volume=new)
                self._unpaused.add(name)
        if any(volume and volume.concerns_replacement for volume in (old, new)):
            self._wake(name)

    def restart_timers(self) -> None:
        with self._lock:
            for entry in self._dead.values():
                entry.timer = None

    def apply_brake(self, counts: Callable[[CachedVolume], bool]) -> None:
        """A PV stays paused until it recovers, or the recovery of some drives would cost the rest their claims."""
        with self._lock:
            volumes = [entry.volume for entry in self._dead.values()] if self._unpaused else []
        drives: set[str] = set()
        for volume in filter(counts, volumes):  # `counts` may ask the server, so the lock is not held.
            drives.add(volume.dead_drive)
            if len(drives) >= BRAKE_MINIMUM:
                with self._lock:
                    while self._unpaused:
                        self._dead[self._unpaused.pop()].paused = True
                return
