"""How soon a new node has its first volume, with a small drive and with a large one.

It runs in the guest, whose kernel has the device mapper. Each drive is a loop device on a sparse file, so it zeroes
itself at once, and what is left is the time that the agent adds.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from bench.arena import CLASS, Arena, Figure, Pair, arena
from bench.on_demand import is_for_its_claim, make_the_class_on_demand, new_claim
from common.contract.volume import PersistentVolume
from common.kube.cache import Change
from common.kube.resources import CLAIMS
from lab.guest.agent import STATE_DIR, GuestAgent
from lab.guest.image import agent_disk, system_image
from lab.guest.machine import Machine

SIZES = ("4GiB", "4TiB")
KINDS: dict[str, dict[str, object]] = {
    "four slices": {"prepare": {"slices": 4}},
    "a link under unknownData: Wipe": {"unknownData": "Wipe"},
    "on demand": {"prepare": {"onDemand": True}},
}


def first_volume(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """From the agent's start. The floor is one write-zeroes command for the whole drive."""
    with arena() as on, closing(Machine(on.folder, system_image(), agent_disk(on.folder), on.plane.port)) as machine:
        machine.power_on()
        machine.run("modprobe loop")
        on.watch_volumes()
        for kind, settings in KINDS.items():
            if on_demand := kind == "on demand":
                make_the_class_on_demand(on)
            for size in SIZES:
                on.new_node()
                row = f"Start to the first volume of a {size} drive, {kind}, in the guest"
                machine.run(f"rm -rf {STATE_DIR}/*; mkdir /mnt/{on.node}; truncate -s {size} /run/{on.node}")
                drive = machine.run(f"losetup --find --show /run/{on.node}").strip()
                began = time.monotonic()
                machine.run(f"fallocate --punch-hole --length={size} {drive}")
                yield Figure(row, "s", "floor", time.monotonic() - began)

                if "unknownData" in settings:
                    machine.run(f"dd if=/dev/urandom of={drive} bs=1M count=1 conv=fsync status=none")
                if on_demand:
                    on.plane.api.create(CLAIMS, new_claim(on.node, 1, on.node), "default")
                rule = {"types": ["loop"], "paths": [drive], "settleTime": "0s"}
                classes = {CLASS: {"hostDir": f"/mnt/{on.node}", "deviceSelector": rule, **settings}}
                wanted = is_for_its_claim if on_demand else partial(_is_on_offer, on.node)
                yield Figure(row, "s", pairs[0].name, _time_start(on, machine, classes, wanted))


def _is_on_offer(node: str, change: Change[PersistentVolume]) -> bool:
    return bool(change.new and change.new.path.startswith(f"/mnt/{node}/") and not change.new.claim)


def _time_start(
    on: Arena,
    machine: Machine,
    classes: dict[str, dict[str, object]],
    wanted: Callable[[Change[PersistentVolume]], bool],
) -> float:
    agent = GuestAgent(machine, on.plane, on.node)
    seconds = on.time_until(partial(agent.start, classes), wanted)
    agent.kill()
    return seconds
