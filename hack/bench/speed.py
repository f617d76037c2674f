"""How long things take."""

import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import population
from bench.arena import (
    CLASS,
    RESCAN_PERIOD,
    Arena,
    Figure,
    Pair,
    arena,
    cpu_seconds,
    created,
    median_of,
    peak_mib,
    wait_quiet,
)
from common.contract.volume import PersistentVolume
from common.kube.cache import Change
from common.kube.resources import CLAIMS, NODES, VOLUMES
from lab.disks import MIB
from lab.process import Program
from lab.wait import until

QUICK_POLL = "--discovery-period=500ms"  # or a contender that polls would be timed on its sleep
DELAY = 3  # for each 100 pairs, so that their warnings are written within it, as with the default of 60 s


def offered(on: Arena) -> PersistentVolume | None:
    volumes = map(PersistentVolume.decode, on.plane.api.items(VOLUMES))
    return next((pv for pv in volumes if pv.phase == "Available" and not pv.claim), None)


def time_recycle(on: Arena, number: int, fill: Callable[[], object]) -> float:
    """From deleting the claim of the node's one volume until its fresh PV."""
    on.cluster.bind(claim := f"claim-{number}", until(partial(offered, on)))
    fill()
    time.sleep(random.uniform(0.2, 0.7))
    return on.time_until(partial(on.cluster.release, claim), created)


def publish_and_recycle(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    rows = ("Mount to PV, median", "Claim deleted to fresh PV, empty volume")
    with arena() as on:
        write = statistics.median(on.bare_writes(200))
    with arena() as on:
        _replace_released_pvs(on)
        scripted = median_of(partial(time_recycle, on, fill=lambda: None), 21)
    beside_script = "Claim deleted to fresh PV, beside a script that only replaces the PV"
    yield Figure(beside_script, "s", "floor", scripted)
    yield from (Figure(row, "s", "floor", write) for row in rows)
    for pair in pairs:
        with arena() as on:
            on.watch_volumes()
            on.disks.mount(on.disks.filesystem(), on.discovery / "first")
            on.start(pair.agent).wait_ready()
            seconds = median_of(partial(time_recycle, on, fill=lambda: None), 21)
            yield from (Figure(row, "s", pair.name, seconds) for row in (rows[1], beside_script))
            yield Figure(rows[0], "s", pair.name, median_of(partial(time_mount, on), 21))


def _replace_released_pvs(on: Arena) -> None:
    """What no provisioner can do without. It checks nothing, records nothing and wipes nothing."""
    api, fresh = on.plane.api, population.volume(0, on.node, CLASS)
    del fresh["metadata"]["uid"], fresh["metadata"]["creationTimestamp"]

    def react(change: Change[PersistentVolume]) -> None:
        if change.new is None:
            api.create(VOLUMES, fresh)
        elif change.new.released and not change.new.deleting:
            on.cluster.delete(VOLUMES, change.key)

    on.watch_volumes()
    on.follow_volumes(react)
    api.create(VOLUMES, fresh)


def time_mount(on: Arena, number: int) -> float:
    device, target = on.disks.filesystem(), on.discovery / f"disk{number}"
    target.mkdir()
    time.sleep(random.uniform(0.2, 0.7))
    return on.time_until(partial(on.disks.mount, device, target), created)


def many_volumes(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    count = 250 * scale
    row = f"Process start to {count:,} PVs"
    with arena() as on:
        yield Figure(row, "s", "floor", sum(on.bare_writes(count)))
    for pair in pairs:
        with arena() as on:
            on.watch_volumes()
            for number in range(count):
                on.disks.tmpfs(on.discovery / f"disk{number}")
            started: list[Program] = []
            seconds = on.time_until(lambda: started.append(on.start(pair.agent)), created, count)  # noqa: B023
            yield Figure(row, "s", pair.name, seconds)
            yield Figure(f"Agent's CPU time for {count:,} PVs", "CPU s", pair.name, cpu_seconds(started[0]))
            memory = f"Agent's peak memory with {count:,} volumes"
            yield Figure(memory, "MiB", pair.name, peak_mib(started[0]))
            time.sleep(RESCAN_PERIOD)
            wait_quiet(started[0])
            yield Figure(f"{memory}, after a rescan and any LocalDrives", "MiB", pair.name, peak_mib(started[0]))


def lost_nodes(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    lost, nodes, delay = 20 * scale, 200 * scale, DELAY * scale
    row = f"{lost:,} of {nodes:,} Nodes lost to {5 * lost:,} pairs gone, after the delay"
    with arena() as on:
        yield Figure(row, "s", "floor", sum(on.bare_writes(250 * scale)))
    for pair in pairs:
        with arena() as on:
            on.plane.manager.kill()
            population.store(on.plane, population.nodes_with_bound_pairs(range(nodes), CLASS, each=5))
            on.plane.manager.start()
            on.watch_volumes()
            flags = [f"--kubeconfig={on.kubeconfig}", f"--storageclass-names={CLASS}", f"--pvc-deletion-delay={delay}s"]
            controller = on.start(pair.controller, *flags)
            time.sleep(5 + 2 * scale)
            wait_quiet(controller)
            used = cpu_seconds(controller)
            seconds = on.time_until(partial(_delete_nodes, on, lost), lambda change: change.new is None, 5 * lost)
            if (left := sum(1 for _ in on.plane.api.items(CLAIMS))) != 5 * (nodes - lost):
                raise RuntimeError(f"{pair.name} left {left} claims")
            yield Figure(row, "s", pair.name, seconds - delay)
            pairs_gone = f"{5 * lost:,} pairs gone"
            yield Figure(f"Controller's CPU time, {pairs_gone}", "CPU s", pair.name, cpu_seconds(controller) - used)
            yield Figure(f"Controller's peak memory, {pairs_gone}", "MiB", pair.name, peak_mib(controller))


def _delete_nodes(on: Arena, count: int) -> None:
    for number in range(count):
        on.cluster.delete(NODES, f"other-{number}")


def zero_device(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    def make(on: Arena) -> Path:
        (path := on.discovery / "disk").symlink_to(on.disks.device(scale * 1024 * MIB))
        return path

    def fill(path: Path) -> None:
        with path.open("r+b") as device:
            for _ in range(scale * 64):
                device.write(b"\x01" * 16 * MIB)
            os.fsync(device.fileno())  # os.sync() would leave it all dirty in the loop device's backing file

    def is_wiped(path: Path) -> bool:
        with path.open("rb") as device:
            return all(chunk == bytes(len(chunk)) for chunk in iter(partial(device.read, 16 * MIB), b""))

    job = _Wipe(make, fill, lambda path: ["blkdiscard", "-z", str(path)], is_wiped)
    yield from job.measure(f"dd_zero.sh on {scale} GiB, claim deleted to fresh PV", pairs, 3 if scale > 1 else 5)


def many_files(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    def make(on: Arena) -> Path:
        device = on.disks.filesystem(
            scale * 2048 * MIB, options=("-N", str(scale * 220_000), "-E", "lazy_itable_init=0")
        )
        return on.disks.mount(device, on.discovery / "disk")

    def fill(path: Path) -> None:
        for folder in (f"{path}/data/{number}" for number in range(200 * scale)):
            os.makedirs(folder)
            for number in range(1000):
                descriptor = os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT)
                os.write(descriptor, b"x")
                os.close(descriptor)
        os.sync()

    job = _Wipe(make, fill, lambda path: ["rm", "-rf", f"{path}/data"], lambda path: not (path / "data").exists())
    yield from job.measure(f"{200_000 * scale:,} files, claim deleted to fresh PV", pairs, 1 if scale > 1 else 3)


@dataclass(frozen=True)
class _Wipe:
    make: Callable[[Arena], Path]
    fill: Callable[[Path], None]
    floor: Callable[[Path], list[str]]
    is_wiped: Callable[[Path], bool]

    def measure(self, row: str, pairs: Sequence[Pair], samples: int) -> Iterator[Figure]:
        with arena() as on:
            yield Figure(row, "s", "floor", median_of(partial(self._bare, self.make(on)), samples))
        for pair in pairs:
            with arena() as on:
                on.new_node(blockCleanerCommand=[pair.dd_zero])
                on.watch_volumes()
                path = self.make(on)
                agent = on.start(pair.agent, QUICK_POLL)
                seconds = median_of(partial(time_recycle, on, fill=partial(self.fill, path)), samples)
                if not self.is_wiped(path):
                    raise RuntimeError(f"{pair.name} did not wipe {path}")
                yield Figure(row, "s", pair.name, seconds)
                yield Figure(f"Agent's peak memory, {row.partition(', claim')[0]}", "MiB", pair.name, peak_mib(agent))

    def _bare(self, path: Path, _number: int) -> float:
        self.fill(path)
        began = time.monotonic()
        subprocess.run(self.floor(path), check=True, capture_output=True)
        return time.monotonic() - began
