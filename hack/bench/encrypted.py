"""Recycling an encrypted volume, small and large. It runs in the guest, whose kernel has the device mapper."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from agent.pools.record import END_GUARD, LUKS_HEADER, SLICES_METADATA
from bench.arena import Arena, Figure, Pair, arena, created
from common.contract.volume import PersistentVolume
from lab.guest.agent import GuestAgent
from lab.guest.drives import Nvme
from lab.guest.image import agent_disk, system_image
from lab.guest.machine import FREE_SLOTS, Machine
from lab.guest.medium import Medium
from lab.wait import until

SAMPLES = 7
SIZES = {"GiB": 1 << 30, "TiB": 1 << 40}
_OVERHEAD = SLICES_METADATA + LUKS_HEADER + END_GUARD


def recycle_encrypted(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """Only this project encrypts. The sizes take turns, so that a slow stretch hits them alike."""
    with arena() as on, closing(Machine(on.folder, system_image(), agent_disk(on.folder), on.plane.port)) as machine:
        classes = {}
        for slot, (unit, size) in zip(FREE_SLOTS, SIZES.items(), strict=False):
            machine.plug(Nvme(Medium(size + _OVERHEAD), slot, unit))
            on.cluster.add_class(name := unit.lower())
            rule = {"paths": [f"/dev/disk/by-id/nvme-*_{unit}"], "settleTime": "0s"}
            classes[name] = {"hostDir": f"/mnt/{name}", "deviceSelector": rule, "prepare": {"encrypt": True}}
        machine.power_on()
        machine.run("mkdir " + " ".join(f"/mnt/{name}" for name in classes))
        GuestAgent(machine, on.plane, on.node).start(classes)
        on.watch_volumes()
        samples = [{unit: _recycle(on, unit, number) for unit in SIZES} for number in range(SAMPLES)]
    for unit in SIZES:
        row = f"Encrypted volume of 1 {unit}, claim deleted to fresh PV, in the guest"
        yield Figure(row, "s", pairs[0].name, statistics.median(sample[unit] for sample in samples))


def _recycle(on: Arena, unit: str, number: int) -> float:
    def offered() -> PersistentVolume | None:
        free = (pv for pv in on.cluster.volumes(on.node) if pv.phase == "Available" and not pv.claim)
        return next((pv for pv in free if pv.storage_class == unit.lower()), None)

    on.cluster.bind(claim := f"{unit.lower()}-{number}", until(offered, f"a PV of 1 {unit}", 300, 0.2))
    time.sleep(2)  # The agent stamps the PV.
    return on.time_until(partial(on.cluster.release, claim), created)
