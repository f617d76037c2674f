"""One life of the agent's process in the model.

The pass, the plan, the ledger, the view with its watch cache, the writer and the wipe runner with its checks and locks
are the real ones. Their access to drives is replaced, and their threads run only when the seed says so. Before each
effect, `world.meanwhile()` lets anything else happen, a crash included.
"""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import UUID

from prometheus_client import CollectorRegistry

from agent.cluster.other_pvs import OtherPvs
from agent.cluster.view import ClusterView
from agent.destroy.attempt import WipeAttempt
from agent.host.scan import Scan
from agent.ledger.file import Ledger
from agent.model.volume import Entry, Skip, SkipReason, Volume
from agent.model.wipe import Refused, WipeError
from agent.operations import Operations
from agent.volumes import manifest
from agent.volumes.actions import Keep
from agent.volumes.at_rest import AtRest
from agent.volumes.catch_up import catch_up
from agent.volumes.pairing import pair
from agent.volumes.plan import plan
from agent.volumes.reconcile import build_reconciler
from agent.volumes.wipes import Wipes
from common.contract import names
from common.contract.conditions import Condition
from common.contract.on_demand import provisioner_of
from common.kube.errors import ApiError, Unavailable
from common.kube.resources import CLAIMS, NODES
from common.runtime.clock import Clock
from tests.agent.model.cluster import NAMESPACE
from tests.agent.model.drives import model_inventory, number_of

NODE, CLASS, FOLDER = "node-1", "fast", "/mnt/fast"


class Crash(BaseException):
    pass


def ignore(*_):
    return None


class Time(Clock):
    seconds = 0

    def monotonic(self):
        return self.seconds

    def now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=self.seconds)


def selects(selector, metadata):
    labels = metadata.get("labels", {})
    if match := re.fullmatch(r"(\S+) in \((.*)\)|([^,]+)=([^,]*)", selector):
        return labels.get(match[1] or match[3]) in (match[2] or match[4]).split(",")
    return all((term.lstrip("!") in labels) != term.startswith("!") for term in selector.split(","))


class Client:
    """`Api`, with requests that fail, and writes that land although they seem to have failed."""

    may_write = None

    def __init__(self, world):
        self.world, self.cluster, self.clock = world, world.cluster, world.clock
        self.watched = self.watch_until = 0

    def get(self, resource, name, namespace=""):
        self._send()
        if resource is NODES:
            return None
        if resource is not CLAIMS:
            pv = self.cluster.volumes.get(name) or self.cluster.elsewhere.get(name)
            return pv and pv.document
        if claim := self.cluster.claims.get(name):
            spec = {"volumeName": claim.volume, "accessModes": [], "resources": {"requests": {"storage": "1"}}}
            meta = {"namespace": NAMESPACE, "name": name, "uid": claim.uid}
            return {"metadata": meta, "spec": spec, "status": {"phase": "Bound" if claim.volume else "Pending"}}
        return None

    def pages(self, resource, namespace="", query=None, metadata_only=False, most_pages=0):
        wanted = query["labelSelector"]
        everywhere = (*self.cluster.volumes.values(), *self.cluster.elsewhere.values())
        items = [pv.document for pv in everywhere if selects(wanted, pv.document["metadata"])]
        yield {"metadata": {"resourceVersion": len(self.cluster.history)}, "items": items}

    def items(self, resource, query):
        return next(self.pages(resource, query=query))["items"]

    def watch(self, *_):
        events = self.cluster.events(self.watched, self.watch_until)
        self.watched = self.watch_until
        return SimpleNamespace(lines=lambda: (json.dumps({"type": kind, "object": body}) for kind, body in events))

    def create(self, resource, body, query=None):
        if query:
            return self._dry_run("create", lambda: self.cluster.admitted("create", body))
        return self._write("create", body["metadata"]["name"], lambda: self.cluster.create(body))

    def patch(self, resource, name, changes):
        return self._write("patch", name, lambda: self.cluster.patch(name, changes, admit=True))

    def request(self, verb, resource, name, body, query):
        assert (verb, query) == ("patch", {"dryRun": "All"})
        return self._dry_run("patch", lambda: self.cluster.patched(name, body, admit=True))

    def delete(self, resource, name, *, uid, version=0):
        preconditions = {"uid": uid} | ({"resourceVersion": str(version)} if version else {})
        return self._write("delete", name, lambda: self.cluster.delete(name, preconditions))

    def _dry_run(self, verb, answer):
        self._send()
        self.cluster.refuse_if_denied(verb)
        return answer()

    def _write(self, verb, name, write):
        self.world.writes += 1
        self._send()
        Coroutine.maybe_hang(self.world)
        self.cluster.refuse_if_denied(verb)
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


class Coroutine(threading.Thread):
    """A thread that runs only within `advance`, from one `pause` to the next, so that no two ever run at once."""

    may_hang = False

    def __init__(self, paused, target, args=(), daemon=True):
        super().__init__(daemon=daemon)
        self._paused, self._body = paused, lambda: target(*args)
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._error, self._killed = None, False

    def start(self):
        super().start()
        self._paused.append(self)

    def run(self):
        try:
            self._wait()
            self._body()
        except BaseException as error:
            self._error = error
        self._back.release()

    def advance(self):
        self._paused.remove(self)
        self._go.release()
        self._back.acquire()
        if self._error and not self._killed:
            raise self._error

    def kill(self):
        self._killed = True
        self.advance()

    @staticmethod
    def pause():
        self = threading.current_thread()
        self._paused.append(self)
        self._back.release()
        self._wait()

    @staticmethod
    def maybe_hang(world):
        if getattr(threading.current_thread(), "may_hang", False) and world.hangs():
            world.note("  a write hangs")
            world.tally["hung writes"] += 1
            Coroutine.pause()

    def _wait(self):
        self._go.acquire()
        if self._killed:
            raise Crash


class SeededTasks:
    """`Tasks`, whose calls are late only if they pause."""

    def __init__(self, world, paused):
        self._world, self._paused, self._running = world, paused, set()

    def running(self):
        return set(self._running)

    def run(self, calls):
        results = {}
        for key, call in calls.items():
            if not self._world.hang_rate:
                self._call(key, call, results)
                continue
            (task := Coroutine(self._paused, self._call, (key, call, results))).may_hang = True
            task.start()
            task.advance()
        return results

    def _call(self, key, call, results):
        self._running.add(key)
        try:
            results[key] = call()
        except ApiError as error:
            results[key] = error
        self._running.discard(key)


class FlakyLedger(Ledger):
    def __init__(self, world):
        super().__init__(world.state_dir, world.clock)
        self.world = world

    def save(self):
        self.world.meanwhile()
        self.problem = "the state folder is read-only" if self.world.state_read_only else ""
        saved = not self.problem and super().save()
        self.world.meanwhile()
        return saved


def volume_on(drive):
    mount = {} if drive.device else {"filesystem": drive.name, "root": "/"}
    return Volume(
        identity=drive.name,
        marks=(drive.name,),
        kind=drive.kind,
        size=drive.size,
        device=number_of(drive),
        **mount,
    )


class Scanner:
    whole_reads = SimpleNamespace(stop_all_but=ignore)

    def __init__(self, world):
        self.world, self.sampled = world, {}
        self.samples = SimpleNamespace(latest=lambda: dict(self.sampled))

    def scan(self):
        self.sampled = {(drive.name,): drive.sample() for drive in self.world.paths.values() if drive}
        return Scan(entries=tuple(self._entry(path, drive) for path, drive in sorted(self.world.paths.items())))

    def blank(self, entries):
        return self._read_each(entries, lambda drive: drive.looks_blank)

    def signature(self, entries):
        return self._read_each(entries, lambda drive: not drive.looks_blank)

    def sample(self, entries):
        def take(drive):
            self.sampled[drive.name,] = drive.sample()
            return drive.sample()

        return self._read_each(entries, take)

    def partitions(self, volume):
        return []

    def all_zero(self, entry):
        return self._read(entry, lambda drive: not drive.data)

    def _read_each(self, entries, read):
        if entries:
            self.world.meanwhile()
        return {entry.host_path: self._read(entry, read) for entry in entries.values() if entry.volume}

    def _entry(self, path, drive):
        place = {"storage_class": CLASS, "name": path.rpartition("/")[2], "host_path": path}
        place["path"] = f"/nonexistent{path}"  # nothing real is ever at an entry's path
        if drive is None:
            return Entry(**place, skip=Skip(SkipReason.NOT_MOUNTED, "it is a plain folder"))
        return Entry(**place, volume=volume_on(drive))

    def _read(self, entry, read):
        drive = self.world.paths.get(entry.host_path)
        if drive is None or drive.name != entry.volume.identity or self.world.fault():
            return Skip(SkipReason.UNREADABLE, "it changed or failed while it was read")
        return read(drive)


class ModelAttempt(WipeAttempt):
    """The real attempt, on the model's drives."""

    @contextmanager
    def _open(self, exclusive=True, write=False):
        drive = self._api.world.paths.get(self.request.host_path)
        if drive is None or drive.name != self.request.identity:
            raise Refused(f"{self.request.host_path} is not {self.request.identity}")
        yield drive, volume_on(drive)

    _free_the_device = _make_like_new = ignore

    def _wipe(self, drive, volume, cleaner):
        world, request = self._api.world, self.request
        world.note(f"  wipe of {drive.name} begins, for {request.release}")
        world.oracle.wiping(drive, request.host_path, request.claim.uid)
        world.being_wiped.add(drive.name)
        try:
            for part in ("ends", "middle"):  # so a half-wiped device looks blank
                Coroutine.pause()
                self._tick(None)
                if world.fault():
                    raise WipeError("the disk failed a write")
                if self._api.watched == len(world.cluster.history):
                    world.oracle.still_wiping(drive, request.host_path, request.claim.uid)
                drive.erase(part)
            Coroutine.pause()
        finally:
            world.being_wiped.discard(drive.name)
        world.tally["finished wipes"] += 1
        return "zeroed"


class NoJobs:
    known = deletions = staticmethod(list)
    find = staticmethod(ignore)


class InAgent(Wipes):
    """A Job's pod runs the same attempt, so the model runs them all in the agent."""

    def ensure(self, request, job_tolerations):
        return super().ensure(request, None)


class CheckedAtRest(AtRest):
    """Whenever it leaves volumes out, this plans the whole node anyway, and compares."""

    def __init__(self, world):
        super().__init__()
        self.world = world

    def leave_out(self, whole):
        if (rest := super().leave_out(whole)) is whole:
            return rest
        self.world.tally["volumes at rest"] += len(rest.at_rest)
        (all_records, all_steps), (records, steps) = first_plans(whole), first_plans(rest)
        assert all_records.volumes == {**records.volumes, **{key: whole.history.volumes[key] for key in rest.at_rest}}
        assert all_records.pvs == {**records.pvs, **{each.facts.pv.uid: each.facts.pv_record for each in self.steps}}
        active = [step for step in all_steps if not (step.facts.volume and step.facts.volume.identity in rest.at_rest)]
        assert list(map(outcome, active)) == list(map(outcome, steps))
        resting = {step.facts.path: (decision(step), {}) for step in self.steps}
        assert resting == {step.facts.path: outcome(step) for step in all_steps if step.facts.path in resting}
        return rest


def first_plans(snapshot):
    """Before any fact is fetched."""
    history = catch_up(snapshot)
    return history, [plan(facts) for facts in pair(replace(snapshot, history=history))]


def decision(step):
    facts = step.facts
    known = (facts.path, facts.pv, facts.record, facts.own_record, facts.overlaps, facts.siblings)
    return (
        known,
        type(step.situation),
        is_dataclass(step.situation) and step.situation,
        step.action,
        step.record,
        step.pv_record,
    )


def outcome(step):
    return decision(step), manifest.patch(step, step.action, Condition()) if isinstance(step.action, Keep) else {}


class Agent:
    def __init__(self, world):
        self.world, self.api, self.paused = world, Client(world), []
        self.ledger, self.scanner = FlakyLedger(world), Scanner(world)

        def new_thread(**options):
            return Coroutine(self.paused, **options)

        self.operations = operations = Operations(world.clock, 8, new_thread)
        self.other_pvs = other_pvs = OtherPvs(self.api, NODE, None)
        self.wipes = InAgent(self.api, NoJobs, operations, world.state_dir, ignore, ModelAttempt)
        self.view = view = ClusterView(self.api, NODE, ignore, self.wipes.notice, ignore)
        self.reconciler = build_reconciler(
            api=self.api,
            ledger=self.ledger,
            view=view,
            scanner=self.scanner,
            other_pvs=other_pvs,
            wipes=self.wipes,
            jobs=NoJobs,
            events=SimpleNamespace(normal=ignore, warning=ignore),
            registry=CollectorRegistry(),
            wake=ignore,
            new_tasks=lambda *_, **__: SeededTasks(world, self.paused),
        )
        self.reconciler.at_rest = CheckedAtRest(world)
        self.reconciler.new_nonce = lambda: world.cluster.uid("nonce")
        meta = {"resourceVersion": "1", "uid": str(UUID(int=1)), "creationTimestamp": "2020-01-01T00:00:00Z"}
        view.nodes.remember({"metadata": meta | {"name": NODE, "labels": {names.HOSTNAME: NODE}}})
        storage_class = {"metadata": meta | {"name": CLASS}, "reclaimPolicy": world.class_policy}
        storage_class |= {"provisioner": provisioner_of(CLASS), "volumeBindingMode": "WaitForFirstConsumer"}
        view.classes.remember(storage_class)
        self.inventory = model_inventory(self, other_pvs, operations, SeededTasks(world, self.paused))
        self.ledger.load()
        self.relist()
        self.reconciler.resync()
        self.scan = None

    def rescan(self):
        return self.scanner.scan()

    def die(self):
        while self.paused:
            self.paused[0].kill()

    def relist(self):
        """Whatever happened since the last event is never reported."""
        self.api.watched = self.api.watch_until = len(self.world.cluster.history)
        self.view.pvs._list()

    def hear(self, events=None):
        latest = len(self.world.cluster.history)
        self.api.watch_until = latest if events is None else min(latest, self.api.watched + events)
        self.view.pvs._follow()

    def make_pass(self, rescan=True):
        self.reconciler.record_wipes()
        try:
            if rescan or self.scan is None:
                self.reconciler.resync()
                self.reconciler.fetcher.forget_peers()
                self.scan = self.rescan()
            scan = self.inventory.withhold(self.scan) if self.world.has_inventory else self.scan
            if self.reconciler.reconcile(self.world.config, scan, 0) is not None and self.world.has_inventory:
                self.inventory.planned(self.reconciler.steps, ())
                self.inventory.follow()
        except ApiError:
            self.scan = None
            self.world.note("  the pass is cut short")
