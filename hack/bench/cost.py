"""What the programs cost, and whether that depends on the cluster's size."""

import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial

from bench import population
from bench.arena import CLASS, Arena, Figure, Pair, arena, cpu_seconds, median_of, peak_mib, wait_quiet
from common.kube.resources import NODES, VOLUMES
from lab.process import Program
from lab.proxy import Proxy
from lab.wait import until

IDLE_SECONDS = 120
VOLUMES_PER_AGENT = 8
_IMPORTS = """
import inotify_simple, prometheus_client, pydantic, structlog
from kubernetes.client import ApiClient
ApiClient()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], flush=True)
import os; os._exit(0)
"""


def imports(python: str) -> tuple[float, float]:
    """The seconds and MiB of a process that only imports the runtime packages."""
    runs = []
    for _ in range(7):
        began = time.monotonic()
        peak = int(subprocess.run([python, "-I", "-c", _IMPORTS], check=True, capture_output=True).stdout)
        runs.append((time.monotonic() - began, peak / 1024))
    return statistics.median(seconds for seconds, _ in runs), statistics.median(peak for _, peak in runs)


def behind_proxy(on: Arena) -> Proxy:
    proxy = Proxy(on.plane)
    on.cleanup.callback(proxy.close)
    on.kubeconfig = on.plane.write_kubeconfig(on.folder / "proxied", server=proxy.url)
    return proxy


def _node_with_volumes(on: Arena, count: int = VOLUMES_PER_AGENT) -> None:
    on.new_node()
    for number in range(count):
        on.disks.mount(on.disks.filesystem(), on.discovery / f"disk{number}")


def _start(on: Arena, pair: Pair) -> tuple[Program, float]:
    began = time.monotonic()
    agent = on.start(pair.agent)
    until(lambda: agent.get("/ready")[0] == 200, f"{pair.name} to be ready", timeout=600, pause=0.01)
    return agent, time.monotonic() - began


def _time_start(on: Arena, pair: Pair, fresh: bool, peaks: list[float], _number: int) -> float:
    if fresh:
        _node_with_volumes(on)
    agent, seconds = _start(on, pair)
    time.sleep(0.5)
    peaks.append(peak_mib(agent))
    agent.stop()
    return seconds


def idle(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    own, others = VOLUMES_PER_AGENT * scale, 200 * scale
    for pair in pairs:
        with arena() as on:
            population.store(on.plane, (population.volume(number, "other", CLASS) for number in range(others)))
            proxy = behind_proxy(on)
            _node_with_volumes(on, own)
            agent, _ = _start(on, pair)
            time.sleep(5)

            received = proxy.bytes_received  # early, so that no watch is renewed meanwhile
            for number in range(others):
                on.plane.api.patch(VOLUMES, f"pv-other-{number}", {"metadata": {"annotations": {"touched": "yes"}}})
            time.sleep(1)
            row = f"Agent's traffic for {others:,} updates to other nodes' PVs"
            yield Figure(row, "KiB", pair.name, (proxy.bytes_received - received) / 1024)

            used, requests = cpu_seconds(agent), len(proxy.requests)
            time.sleep(IDLE_SECONDS)
            row = f"Idle agent, {own:,} volumes"
            yield Figure(row, "millicores", pair.name, (cpu_seconds(agent) - used) / IDLE_SECONDS * 1000)
            yield Figure(f"{row}: peak memory", "MiB", pair.name, peak_mib(agent))
            lines = [request.line for request in proxy.requests[requests:]]
            for kind, count in (
                ("Lease writes", sum("/leases/" in line for line in lines)),
                ("other requests", sum("/leases/" not in line for line in lines)),
            ):
                yield Figure(f"{row}: {kind} in {IDLE_SECONDS} s", "", pair.name, count)


def at_rest(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    """Only this project has a deviceSelector."""
    for count in (VOLUMES_PER_AGENT * scale, 10 * VOLUMES_PER_AGENT * scale):
        with arena() as on:
            agent = with_selected_drives(on, pairs[0], count)
            wait_quiet(agent)
            time.sleep(15)  # The scheduler's hints follow the new PVs.
            used = cpu_seconds(agent)
            time.sleep(IDLE_SECONDS)
            millicores = (cpu_seconds(agent) - used) / IDLE_SECONDS * 1000
            yield Figure(f"Idle agent, {count:,} selected drives", "millicores", pairs[0].name, millicores)


def with_selected_drives(on: Arena, pair: Pair, count: int) -> Program:
    """Starts an agent on a new node, and returns it once each drive has a PV."""
    devices = [str(on.disks.device()) for _ in range(count)]
    on.new_node(deviceSelector={"types": ["loop"], "paths": devices, "settleTime": "0s"})
    agent = on.start(pair.agent)
    until(lambda: len(on.cluster.volumes(on.node)) == count, "the selected devices' PVs")
    return agent


def large_cluster(
    pairs: Sequence[Pair],
    scale: int,
    python: str,
    sizes: Sequence[int] = (0, 5000, 50_000),
    agents: bool = True,
) -> Iterator[Figure]:
    with arena() as on:
        on.plane.manager.kill()  # it would only compete for the cores
        nodes = 0
        for volumes in sizes if scale == 1 else (sizes[-1] * scale,):
            more = range(nodes, nodes := volumes // population.VOLUMES_PER_NODE)
            population.store(on.plane, population.nodes_with_bound_pairs(more, CLASS))
            wait_quiet(on.plane.apiserver)
            if agents:
                yield from _agents(on, pairs, f"{volumes:,} PVs of other nodes", python)
            if volumes:
                yield from _controllers(on, pairs, f"{nodes:,} Nodes, {volumes:,} bound pairs", python)


def status(pairs: Sequence[Pair], scale: int, installed: str) -> Iterator[Figure]:
    """Each Node has a live agent's Lease, and a LocalDrive."""
    nodes = 5000 * scale
    with arena() as on:
        on.plane.manager.kill()
        objects = population.nodes_with_bound_pairs(range(nodes), CLASS), population.agents(range(nodes), CLASS)
        population.store(on.plane, map(population.as_published, itertools.chain(*objects)))
        wait_quiet(on.plane.apiserver)

        def run(_number: int) -> float:
            began = time.monotonic()
            command = [f"{installed}/kubectl-localpv", "status", "-ojson", f"--kubeconfig={on.kubeconfig}"]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
            if found["problems"] or found["classes"][0]["volumes"] != nodes * population.VOLUMES_PER_NODE:
                raise RuntimeError(f"status is wrong: {json.dumps(found)[:500]}")
            return time.monotonic() - began

        row = f"kubectl localpv status, {nodes:,} Nodes, {nodes * population.VOLUMES_PER_NODE:,} bound pairs"
        yield Figure(row, "s", "floor", median_of(lambda _: _bare_lists(on), 3))
        yield Figure(row, "s", pairs[0].name, median_of(run, 3))


def _agents(on: Arena, pairs: Sequence[Pair], among: str, python: str) -> Iterator[Figure]:
    seconds, mib = imports(python)  # for each size, since the machine's speed drifts within minutes
    rows = [f"Agent's start to ready, {case}, {among}" for case in ("fresh node", "restart")]
    memory = f"Agent's peak memory, {among}"
    yield from (*(Figure(row, "s", "floor", seconds) for row in rows), Figure(memory, "MiB", "floor", mib))
    for pair in pairs:
        peaks: list[float] = []
        for row, fresh in zip(rows, (True, False), strict=True):
            yield Figure(row, "s", pair.name, median_of(partial(_time_start, on, pair, fresh, peaks), 5))
        yield Figure(memory, "MiB", pair.name, max(peaks))


def _controllers(on: Arena, pairs: Sequence[Pair], among: str, python: str) -> Iterator[Figure]:
    yield Figure(f"Controller's start to ready, {among}", "s", "floor", _bare_lists(on))
    yield Figure(f"Controller's peak memory, {among}", "MiB", "floor", imports(python)[1])
    for pair in pairs:
        began = time.monotonic()
        controller = on.start(pair.controller, f"--kubeconfig={on.kubeconfig}", f"--storageclass-names={CLASS}")
        if until(partial(_readiness, controller), f"{pair.name} to list everything", timeout=1800, pause=0.1) == 200:
            yield Figure(f"Controller's start to ready, {among}", "s", pair.name, time.monotonic() - began)
        until(partial(_settled, controller), f"{pair.name} to stop growing", timeout=1800)
        yield Figure(f"Controller's peak memory, {among}", "MiB", pair.name, peak_mib(controller))
        controller.kill()


def _bare_lists(on: Arena) -> float:
    """The seconds that it takes to receive every PV and the metadata of every Node, and to decode none."""
    began = time.monotonic()
    metadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
    for resource, accept in ((VOLUMES, "application/json"), (NODES, metadata)):
        reply = on.plane.api.transport.send("GET", resource.path(), {}, {"Accept": accept}, None, 600)
        if reply.read() and reply.status != 200:
            raise RuntimeError(f"a bare list got HTTP {reply.status}")
    return time.monotonic() - began


def _readiness(controller: Program) -> int | None:
    """200 once it is ready, or 404 if it has no such route."""
    status = controller.get("/ready")[0]
    return status if status in (200, 404) else None


def _settled(controller: Program) -> bool:
    before = peak_mib(controller)
    time.sleep(10)
    return peak_mib(controller) - before < 0.5
