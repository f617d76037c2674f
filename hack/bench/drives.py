"""Wiping and reading whole devices: the memory that it takes, and the speed beside fio's."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.arena import Arena, Figure, Pair, arena, created, median_of, peak_mib
from bench.cost import VOLUMES_PER_AGENT, imports
from bench.speed import QUICK_POLL, offered, time_recycle
from common.contract.volume import PersistentVolume
from common.kube.resources import CLAIMS, VOLUMES
from lab.disks import MIB
from lab.process import Program
from lab.wait import until

SAMPLES = 5
_SECTOR = 512
_WIPE_TIME = "local_volume_provisioner_persistentvolume_delete_duration_seconds"


def shred(pairs: Sequence[Pair], scale: int, python: str) -> Iterator[Figure]:
    row = f"Agent's peak memory during {VOLUMES_PER_AGENT} shred.sh wipes"
    yield Figure(row, "MiB", "floor", imports(python)[1])
    for pair in pairs:
        with arena() as on:
            on.new_node(blockCleanerCommand=[str(Path(pair.dd_zero).with_name("shred.sh"))])
            on.watch_volumes()
            for number in range(VOLUMES_PER_AGENT):
                (on.discovery / f"disk{number}").symlink_to(on.disks.device(scale * 128 * MIB))
            agent = on.start(pair.agent, QUICK_POLL)
            for number in range(VOLUMES_PER_AGENT):
                on.cluster.bind(f"claim-{number}", until(partial(offered, on)))
            with _readings(partial(_mib_of_cleaners, agent.child.pid)) as cleaners:
                on.time_until(
                    partial(on.plane.api.request, "delete", CLAIMS, "", "default"), created, VOLUMES_PER_AGENT
                )
            yield Figure(row, "MiB", pair.name, peak_mib(agent) + max(cleaners))


def _mib_of_cleaners(pid: int) -> float:
    """Of all its descendants. Pages that they share count once."""
    total = 0.0
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError, IndexError):  # it has just ended
            for child in map(int, children.read_text().split()):
                total += _mib(f"/proc/{child}/smaps_rollup", "Pss:") + _mib_of_cleaners(child)
    return total


def overwrite_and_read(pairs: Sequence[Pair], scale: int) -> Iterator[Figure]:
    gib = 4 * scale
    writing, reading = f"Overwriting {gib} GiB that cannot zero itself", f"Reading {gib} GiB back"
    alone = f"{writing}: the wipe alone, as the agent times it"
    for pair in pairs:
        with arena() as on:
            device = _plain_device(on, gib * 1024 * MIB)
            _fio(device, "write")  # the first write also allocates the memory
            if pair is pairs[0]:
                floor, cache = _measure(writing, "floor", device, lambda _: _fio(device, "write", "--zero_buffers"))  # noqa: B023
                yield from (floor, cache, replace(floor, row=alone))
                yield from _measure(reading, "floor", device, lambda _: _fio(device, "read"))  # noqa: B023
            _fio(device, "write", "--zero_buffers")
            on.new_node(blockCleanerCommand=[pair.dd_zero])
            on.watch_volumes()
            (on.discovery / "disk").symlink_to(device)
            agent = on.start(pair.agent, QUICK_POLL)
            fill = partial(_fio, device, "write")
            yield from _measure(writing, pair.name, device, partial(time_recycle, on, fill=fill))
            yield Figure(alone, "s", pair.name, agent.metric(f"{_WIPE_TIME}_sum") / agent.metric(f"{_WIPE_TIME}_count"))
            with device.open("rb", buffering=0) as file:
                if any(any(os.pread(file.fileno(), 4096, at)) for at in range(0, gib * 1024 * MIB, 7 * MIB)):
                    raise RuntimeError(f"{pair.name} did not wipe {device}")
            before = _bytes_read(device)
            figures = list(_measure(reading, pair.name, device, partial(_time_reading, on, agent, device)))
            if _bytes_read(device) - before >= gib * 1024 * MIB:  # otherwise it offers such a device unread
                yield from figures


def _plain_device(on: Arena, size: int) -> Path:
    """A loop device on ramfs offers neither discard nor write-zeroes."""
    device = on.disks.device(size, on.disks.mount("ramfs", on.folder / "ram", "ramfs"))
    if Path(f"/sys/block/{device.name}/queue/write_zeroes_max_bytes").read_text().strip() != "0":
        raise RuntimeError(f"this kernel lets {device} zero itself, so no overwrite would be measured")
    return device


def _time_reading(on: Arena, agent: Program, device: Path, _number: int) -> float:
    """A device whose PV went while the agent was down may have had a tenant. This is from its return to its next PV."""
    pv: PersistentVolume = until(partial(offered, on))
    agent.stop()
    (link := on.discovery / "disk").unlink()
    on.cluster.delete(VOLUMES, pv.name)
    until(lambda: not on.cluster.volume(pv.name))
    agent.start()
    agent.wait_ready()
    return on.time_until(partial(link.symlink_to, device), created)


def _measure(row: str, who: str, device: Path, sample: Callable[[int], float]) -> Iterator[Figure]:
    with device.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with _readings(partial(_mib, "/proc/meminfo", "Buffers:")) as cached:  # the page cache of block devices
        seconds = median_of(sample, SAMPLES)
    yield Figure(row, "s", who, seconds)
    yield Figure(f"{row}: growth of the page cache", "MiB cached", who, max(cached) - cached[0])


def _fio(device: Path, direction: str, *options: str) -> float:
    """The seconds of its I/O, without its start-up."""
    how = ["--direct=1", "--ioengine=libaio", "--bs=1M", "--iodepth=8", "--end_fsync=1", "--scramble_buffers=0"]
    command = ["fio", "--name=bench", f"--filename={device}", f"--rw={direction}", "--output-format=json"]
    report = json.loads(subprocess.run([*command, *how, *options], check=True, capture_output=True).stdout)
    return float(report["jobs"][0][direction]["runtime"]) / 1000


def _bytes_read(device: Path) -> int:
    return int(Path(f"/sys/block/{device.name}/stat").read_text().split()[2]) * _SECTOR


def _mib(file: str, key: str) -> float:
    return int(Path(file).read_text().partition(key)[2].split()[0]) / 1024


@contextmanager
def _readings(read: Callable[[], float]) -> Iterator[list[float]]:
    """Takes a reading at once, and then ten a second."""
    readings, done = [read()], threading.Event()

    def sample() -> None:
        while not done.is_set():
            time.sleep(0.1)
            readings.append(read())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
