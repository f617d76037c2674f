"""One life of the agent's process in the model.

The planner, the ledger, the pass, the applier, the view with its watch cache, and a wipe's questions to the server are
the real ones. Their threads and their access to disks are replaced, and before each effect `world.meanwhile()` lets
anything else happen, a crash included.
"""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import UUID

from agent.apply import Applier
from agent.cluster import ClusterView
from agent.host.disk import Disk, Entry, Skip
from agent.host.scan import Scan
from agent.ledger import Ledger, LedgerError
from agent.reconcile import Reconciler
from agent.wipe import checks
from agent.wipe.order import Refused, Stopped, WipeError
from agent.wipe.perform import Attempt
from agent.wipe.runner import Outcome
from common.contract import names
from common.kube.errors import ApiError, Unavailable
from common.kube.resources import CLAIMS
from common.runtime.clock import Clock

NODE, CLASS, FOLDER = "node-1", "fast", "/mnt/fast"


class Crash(BaseException):
    pass


class Mute:
    """For metrics and Events."""

    def __getattr__(self, _):
        return self

    def __call__(self, *_):
        return self

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


class Time(Clock):
    seconds = 0

    def monotonic(self):
        return self.seconds

    def now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=self.seconds)


class Client:
    """`common.api.Api`, with requests that fail, and writes that land although they seem to have failed."""

    def __init__(self, world):
        self.world, self.cluster, self.clock = world, world.cluster, world.clock
        self.watched = self.watch_until = 0

    def get(self, resource, name, namespace=""):
        self._send()
        if resource is not CLAIMS:
            pv = self.cluster.volumes.get(name)
            return pv and pv.document
        if claim := self.cluster.claims.get(name):
            return {"metadata": {"uid": claim.uid}, "spec": {"volumeName": claim.volume}, "status": {"phase": "Bound"}}
        return None

    def pages(self, resource, namespace="", query=None, metadata_only=False, most_pages=0):
        items = [pv.document for pv in self.cluster.volumes.values() if pv.labelled or not query]
        yield {"metadata": {"resourceVersion": len(self.cluster.history)}, "items": items}

    def watch(self, *_):
        events = self.cluster.events(self.watched, self.watch_until)
        self.watched = self.watch_until
        return SimpleNamespace(lines=lambda: (json.dumps({"type": kind, "object": body}) for kind, body in events))

    def create(self, resource, body):
        return self._write("create", body["metadata"]["name"], lambda: self.cluster.create(body))

    def patch(self, resource, name, changes):
        return self._write("patch", name, lambda: self.cluster.patch(name, changes))

    def delete(self, resource, name, *, uid, version=0):
        preconditions = {"uid": uid} | ({"resourceVersion": str(version)} if version else {})
        return self._write("delete", name, lambda: self.cluster.delete(name, preconditions))

    def _write(self, verb, name, write):
        self.world.writes += 1
        self._send()
        before, after = self.cluster.volumes.get(name), write()
        self.world.note(f"  agent: {verb} {after}")
        self.world.oracle.agent_wrote(before, after)
        self._send()
        return after.document

    def _send(self):
        self.world.meanwhile()
        if self.world.fault():
            self.world.note("  a request fails")
            raise Unavailable("no answer", self.world.random.choice([0, 500]))


class FlakyLedger(Ledger):
    def __init__(self, world):
        super().__init__(world.state_dir, world.clock)
        self.world = world

    def save(self):
        self.world.meanwhile()
        if self.world.state_full:
            raise LedgerError("the state folder is full")
        super().save()
        self.world.meanwhile()


class Scanner:
    def __init__(self, world):
        self.world = world

    def scan(self):
        return Scan(tuple(self._entry(path, drive) for path, drive in sorted(self.world.paths.items())))

    def blank(self, entries):
        if entries:
            self.world.meanwhile()
        return {entry.host_path: self._blank(entry) for entry in entries if entry.disk}

    def all_zero(self, entry, version):
        answer = self._blank(entry)
        return not self.world.paths[entry.host_path].data if answer is True else answer

    def _entry(self, path, drive):
        place = (CLASS, path.rpartition("/")[2], path, path)
        if drive is None:
            return Entry(*place, skip=Skip("not-mounted", "it is a plain folder"))
        mount = {} if drive.device else {"filesystem": drive.name, "root": "/"}
        return Entry(*place, Disk(drive.name, drive.kind, drive.size, drive.number, **mount))

    def _blank(self, entry):
        drive = self.world.paths.get(entry.host_path)
        if drive is None or drive.name != entry.disk.identity or self.world.fault():
            return Skip("unreadable", "it changed or failed while it was read")
        return drive.looks_blank


class Wipes:
    """`agent.wipe.runner.Wipes`, with each thread as a generator that the world advances."""

    def __init__(self, world, api):
        self.world, self.api = world, api
        self.running, self.errors, self.outcomes = {}, {}, []
        self.attempts = {}  # until the outcome is collected

    def notice(self, change):
        for attempt in self.attempts.values():
            attempt.notice(change)

    def ensure(self, order, job_tolerations):
        attempt = self.attempts.get(order.identity)
        if attempt and attempt.order.release != order.release:
            attempt.stop("its PV was released again")
        elif not attempt:
            attempt = self.attempts[order.identity] = Attempt(order, self.api, self.world.state_dir)
            self.running[order.identity] = self._thread(attempt)
        return f"Failed: {self.errors[order.identity]}" if order.identity in self.errors else "Wiping: in the agent"

    def advance(self, identity):
        if (thread := self.running.pop(identity, None)) and next(thread, False):
            self.running[identity] = thread

    def collect(self):
        while self.outcomes:
            outcome = self.outcomes.pop(0)
            del self.attempts[identity := outcome.order.identity]
            self.errors.pop(identity, None)
            if outcome.error and not isinstance(outcome.error, Stopped):
                self.errors[identity] = outcome.error
            yield outcome

    def blocker(self, identity, host_path, pv_name, kind):
        busy = any(identity == a.order.identity or host_path == a.order.host_path for a in self.attempts.values())
        return "a wipe is still stopping" if busy else ""

    def retain(self, wanted, volumes):
        self.errors = {identity: error for identity, error in self.errors.items() if identity in wanted}

    def recorded(self, identity):
        self.world.reports.pop(identity, None)

    def failed(self):
        return frozenset(self.errors.keys() - self.attempts.keys())

    def _thread(self, attempt):
        try:
            if self.world.reports.get(attempt.order.identity) != attempt.order.release:
                yield from self._wipe(attempt, attempt.order)
            outcome = Outcome(attempt.order, False, 1, "zeroed")
        except WipeError as error:
            outcome = Outcome(attempt.order, False, 1, error=error)
        except ApiError as error:
            outcome = Outcome(attempt.order, False, 1, error=Refused(str(error)))
        self.world.note(f"  wipe of {attempt.order.identity} ends: {outcome.error or outcome.level}")
        self.outcomes.append(outcome)

    def _wipe(self, attempt, order):
        world, drive = self.world, self._recorded_disk(order)
        checks.ask_server(self.api, order)
        attempt._tick(None)
        world.note(f"  wipe of {drive.name} begins, for {order.release}")
        world.oracle.wiping(drive, order.host_path, order.claim.uid)
        for part in ("ends", "middle"):  # so a half-wiped device looks blank
            yield True
            attempt._tick(None)
            if world.fault():
                raise WipeError("the disk failed a write")
            if self.api.watched == len(world.cluster.history):
                world.oracle.still_wiping(drive, order.host_path, order.claim.uid)
            drive.erase(part)
        yield True
        self._recorded_disk(order)
        attempt._tick(None)
        world.reports[drive.name] = order.release
        world.tally["finished wipes"] += 1

    def _recorded_disk(self, order):
        drive = self.world.paths.get(order.host_path)
        if drive is None or drive.name != order.identity:
            raise Refused(f"{order.host_path} is not {order.identity}")
        return drive


class Agent:
    def __init__(self, world):
        self.world, self.api, mute = world, Client(world), Mute()
        self.ledger, self.scanner, self.wipes = FlakyLedger(world), Scanner(world), Wipes(world, self.api)
        self.view = view = ClusterView(self.api, NODE, mute, self.wipes.notice, mute)
        applier = Applier(self.api, view, self.wipes, mute, mute)
        self.reconciler = Reconciler(
            self.api,
            self.ledger,
            view,
            self.scanner,
            mute,
            self.wipes,
            applier,
            mute,
            SimpleNamespace(wipe_ended=mute),
            mute,
        )
        meta = {"resourceVersion": "1", "uid": str(UUID(int=1)), "creationTimestamp": "2020-01-01T00:00:00Z"}
        view.nodes.remember({"metadata": meta | {"name": NODE, "labels": {names.HOSTNAME: NODE}}})
        view.classes.remember({"metadata": meta | {"name": CLASS}, "reclaimPolicy": world.class_policy})
        self.ledger.load()
        self.relist()
        self.reconciler.resync()
        self.reconciler.scan = self.scanner.scan()

    @property
    def steps(self):
        return self.reconciler.metrics.steps

    def relist(self):
        """Whatever happened since the last event is never reported."""
        self.api.watched = self.api.watch_until = len(self.world.cluster.history)
        self.view.volumes._list()

    def hear(self, events=None):
        latest = len(self.world.cluster.history)
        self.api.watch_until = latest if events is None else min(latest, self.api.watched + events)
        self.view.volumes._follow()

    def make_pass(self, rescan=True):
        """False if it was cut short."""
        self.reconciler.record_wipes()
        if rescan:
            self.reconciler.resync()
            self.reconciler.scan = self.scanner.scan()
        try:
            self.reconciler.reconcile(self.world.config, 0)
        except ApiError:
            return False
        return True
