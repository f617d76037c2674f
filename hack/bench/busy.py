"""The agent on a node where pods come and go, and when many volumes are released at once."""

import select
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from bench import population
from bench.arena import CLASS, RESCAN_PERIOD, Arena, Figure, Pair, arena, cpu_seconds, created, median_of
from bench.cost import VOLUMES_PER_AGENT, behind_proxy, with_selected_drives
from bench.speed import time_mount
from common.kube.resources import CLAIMS, VOLUMES
from lab.disks import Disks
from lab.process import Program
from lab.proxy import Proxy
from lab.wait import until

EVENTS_PER_SECOND = 4
SECONDS = 30
LEAST_REQUESTS = 4  # to recycle a volume: read its claim and its PV, delete that PV, and create the next
_MOUNTINFO = Path("/proc/self/mountinfo")


def mount_beside_others(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    for count in (2000 * scale, 20_000 * scale):
        row = f"Mount to PV, {count:,} other mounts"
        for pair in pairs:
            with arena() as on, _pods(on, count):
                if pair is pairs[0]:
                    yield Figure(row, "s", "floor", median(on.bare_writes(200)))
                on.watch_volumes()
                for number in range(VOLUMES_PER_AGENT):
                    on.disks.mount(on.disks.filesystem(), on.discovery / f"volume{number}")
                on.start(pair.agent).wait_ready()
                until(lambda: _published(on) == VOLUMES_PER_AGENT, "the first PVs", timeout=120)
                yield Figure(row, "s", pair.name, median_of(partial(time_mount, on), 21, seconds=20))


def _published(on: Arena) -> int:
    """It goes by their paths, since only this project labels its PVs."""
    return sum(pv["spec"]["local"]["path"].startswith(f"{on.discovery}/") for pv in on.plane.api.items(VOLUMES))


def busy_node(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    for count in (2000 * scale, 20_000 * scale):
        row = f"Agent on a busy node, {count:,} other mounts"
        with arena() as on, _pods(on, count):
            floor = _bare_watcher()
        yield from (Figure(each, "millicores", "floor", floor) for each in (row, f"{row}, deviceSelector"))
        for pair in pairs:
            with arena() as on:
                proxy, agent = _beside_a_hand_made_pv(on, pair)
                _, quiet = _cost(agent, proxy)
                with _pods(on, count):
                    millicores, requests = _cost(agent, proxy)
                    yield Figure(row, "millicores", pair.name, millicores)
                    yield Figure(f"{row}: requests in {SECONDS} s", "", pair.name, requests)
                    yield Figure(f"{row}: the same with no mount event", "", pair.name, quiet)
        with arena() as on, _pods(on, count):  # only this project has a deviceSelector
            proxy = behind_proxy(on)
            agent = with_selected_drives(on, pairs[0], VOLUMES_PER_AGENT)
            yield Figure(f"{row}, deviceSelector", "millicores", pairs[0].name, _cost(agent, proxy)[0])


def _beside_a_hand_made_pv(on: Arena, pair: Pair) -> tuple[Proxy, Program]:
    for number in range(VOLUMES_PER_AGENT + 1):
        path = on.disks.mount(on.disks.filesystem(), on.discovery / f"volume{number}")
    (path / "data").touch()
    by_hand = population.volume(0, on.node, CLASS)
    by_hand["metadata"], by_hand["spec"]["local"] = {"name": "by-hand"}, {"path": str(path)}
    on.plane.api.create(VOLUMES, by_hand)
    proxy = behind_proxy(on)
    (agent := on.start(pair.agent)).wait_ready()
    return proxy, agent


def _cost(agent: Program, proxy: Proxy) -> tuple[float, int]:
    """Millicores, and the requests that renew neither a Lease nor a watch."""
    time.sleep(5)
    used, first = cpu_seconds(agent), len(proxy.requests)
    time.sleep(SECONDS)
    requests = sum("/leases/" not in each.line and "watch=true" not in each.line for each in proxy.requests[first:])
    return (cpu_seconds(agent) - used) / SECONDS * 1000, requests


def _bare_watcher() -> float:
    """The millicores of a thread that wakes for each event, and reads the mount table once in a rescan period."""
    with _MOUNTINFO.open("rb") as table:
        (events := select.poll()).register(table, select.POLLPRI)
        used, began = time.thread_time(), time.monotonic()
        table.read()
        while time.monotonic() - began < RESCAN_PERIOD:
            events.poll()
        return (time.thread_time() - used) / RESCAN_PERIOD * 1000


@contextmanager
def _pods(on: Arena, count: int) -> Iterator[None]:
    """That many mounts outside the discovery folder, and one more that comes and goes."""
    pods, done = on.disks.tmpfs(on.folder / "pods"), threading.Event()
    others = Disks(pods)  # never closed: its mounts all go with the one that they are in

    def come_and_go() -> None:
        while not done.wait(1 / EVENTS_PER_SECOND):
            others.bind(pods / "source", pods / "passing")
            done.wait(1 / EVENTS_PER_SECOND)
            others.unmount(pods / "passing")

    for number in range(count):
        others.bind(on.folder / "secret", pods / f"{number:036}/volumes/kubernetes.io~projected/kube-api-access")
    (thread := threading.Thread(target=come_and_go)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        on.disks.unmount(pods)


def released_at_once(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    counts = (50 * scale, 500 * scale)
    rows = {count: f"Agent's CPU per recycled volume, {count:,} released at once" for count in counts}
    with arena() as on:
        used = time.thread_time()
        writes = len(on.bare_writes(200, warm_up=0))
        floor = (time.thread_time() - used) / writes * LEAST_REQUESTS * 1000
    yield from (Figure(row, "CPU ms", "floor", floor) for row in rows.values())
    for count, pair in product(counts, pairs):
        with arena() as on:
            yield Figure(rows[count], "CPU ms", pair.name, _recycle_all(on, pair, count) / count * 1000)


def _recycle_all(on: Arena, pair: Pair, count: int) -> float:
    """The agent's CPU seconds from deleting every claim until it has nothing more to do about that."""
    api, paths = on.plane.api, [on.disks.tmpfs(on.discovery / f"disk{number}") for number in range(count)]
    on.watch_volumes()
    agent = on.start(pair.agent)

    def all_are(phase: str) -> bool:
        return sum(pv["status"]["phase"] == phase for pv in api.items(VOLUMES)) == count

    until(partial(all_are, "Available"), f"{count} PVs", timeout=900, pause=1)
    for number, pv in enumerate(list(api.items(VOLUMES))):
        on.cluster.add_claim(f"claim-{number}", CLASS, volume=pv["metadata"]["name"])
    until(partial(all_are, "Bound"), "the claims to bind", timeout=900, pause=1)
    for path in paths:
        (path / "data").write_text("x")
    time.sleep(RESCAN_PERIOD + 2)  # it notices the data
    _wait_idle(agent)
    used = cpu_seconds(agent)
    on.time_until(partial(api.request, "delete", CLAIMS, "", "default"), created, count)
    time.sleep(2)
    _wait_idle(agent)
    if any((path / "data").exists() for path in paths):
        raise RuntimeError(f"{pair.name} offered a volume without wiping it")
    return cpu_seconds(agent) - used


def _wait_idle(agent: Program) -> None:
    used = -1.0
    while (now := cpu_seconds(agent)) - used > 0.005:
        used = now
        time.sleep(0.5)
