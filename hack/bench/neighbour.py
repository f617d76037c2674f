"""A wipe beside a busy volume of the same drive. It runs in the guest, on a drive that QEMU throttles."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from bench.arena import CLASS, Figure, Pair, arena, created
from common.contract.volume import PersistentVolume
from lab.guest.agent import GuestAgent
from lab.guest.drives import Virtio
from lab.guest.image import agent_disk, system_image
from lab.guest.machine import FREE_SLOTS, Machine
from lab.guest.medium import Medium
from lab.wait import until

MIB = 1 << 20
SLICE, RATE, WINDOW = 256 * MIB, 8 * MIB, 30


def wipe_beside_a_neighbour(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """The class has the default cleaner and no wipeRate. The drive cannot discard, so a wipe has to write."""
    with arena() as on, closing(Machine(on.folder, system_image(), agent_disk(on.folder), on.plane.port)) as machine:
        machine.plug(drive := Virtio(Medium(2 * SLICE + 3 * MIB), FREE_SLOTS[0], "shared", discards=False))
        machine.power_on()
        machine.run("mkdir /mnt/slices")
        rule = {"paths": [drive.path], "settleTime": "0s"}
        settings = {"hostDir": "/mnt/slices", "volumeMode": "Block", "deviceSelector": rule, "prepare": {"slices": 2}}
        GuestAgent(machine, on.plane, on.node).start({CLASS: settings})

        def free(count: int) -> list[PersistentVolume] | None:
            found = [pv for pv in on.cluster.volumes(on.node) if pv.phase == "Available" and not pv.claim]
            return found if len(found) == count else None

        def use(claim: str, count: int) -> PersistentVolume:
            volume = on.cluster.bind(claim, until(partial(free, count), "a free slice", 600, 0.5)[0])
            time.sleep(4)  # The agent stamps the PV.
            return volume

        def read_rate(volume: PersistentVolume) -> float:
            """In MiB a second, for direct reads of 1 MiB one after another."""
            read = f"timeout -s INT {WINDOW} dd if={volume.path} of=/dev/null bs=1M iflag=direct 2>&1 || true"
            return int(machine.run(read).partition("+")[0]) / WINDOW

        neighbour = use("neighbour", 2)
        machine.run(f"yes data | head -c {MIB} >{neighbour.path}; sync")  # Until then the agent keeps looking for some.
        limits = dict.fromkeys(("bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0) | {"bps": RATE}
        machine.monitor.execute("block_set_io_throttle", {"id": f"{drive.name}/virtio-backend", **limits})
        on.watch_volumes()

        use("alone", 1)
        row = f"Wipe of a {SLICE // MIB} MiB slice with no busy neighbour, in the guest"
        yield Figure(row, "s", "floor", SLICE / RATE)
        yield Figure(row, "s", pairs[0].name, on.time_until(partial(on.cluster.release, "alone"), created))

        row = "Reads of a slice while its neighbour is wiped, in the guest"
        yield Figure(row, "MiB/s", "floor", read_rate(neighbour))
        use("beside", 1)
        on.cluster.release("beside")
        yield Figure(row, "MiB/s", pairs[0].name, read_rate(neighbour))
        if free(1):
            raise RuntimeError("the wipe had ended before the reads did")
        until(partial(free, 1), "the wipe to end", 600, 0.5)
