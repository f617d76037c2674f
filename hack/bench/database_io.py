"""What slices, stripes and encryption take from a database: fio on each kind of volume, beside a raw drive.

It runs in the guest, on virtio drives that are marked as flash.
The guest's CPU is emulated, so it is what limits an unthrottled drive. A mapping that is made by hand, with no agent or
LVM, shows how much of the difference is the kernel's. Throttled, the drives are the limit, as they are on hardware.
"""

import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing

from bench.arena import Figure, Pair, arena
from common.contract.volume import PersistentVolume
from lab.commands import run
from lab.guest.agent import GuestAgent
from lab.guest.drives import Virtio
from lab.guest.image import agent_disk, system_image, unpacked
from lab.guest.machine import FREE_SLOTS, Machine
from lab.guest.medium import Medium
from lab.wait import until

SIZE, ROUNDS, THROTTLED_ROUNDS = 64 << 20, 7, 3
THROTTLE = {"iops": 400, "bps": 40 << 20} | dict.fromkeys(("bps_rd", "bps_wr", "iops_rd", "iops_wr"), 0)
BY_HAND = "linear mapping by hand"
KINDS: dict[str, dict[str, object]] = {
    "slice": {"slices": 1},
    "stripe": {"stripe": True, "minDrives": 2},
    "encrypted": {"encrypt": True, "recoveryKey": False},
    "encrypted-with-queues": {"encrypt": True, "recoveryKey": False, "cryptQueues": True},
}
LOADS = {
    "4 KiB reads at depth 1": "--rw=randread --bs=4k --iodepth=1",
    "4 KiB writes at depth 1": "--rw=randwrite --bs=4k --iodepth=1",
    "4 KiB reads and writes at depth 32": "--rw=randrw --bs=4k --iodepth=32",
    "1 MiB writes in sequence": "--rw=write --bs=1m --iodepth=1",
}
_FIO = "chroot /opt/fio fio --output-format=json --direct=1 --ioengine=libaio --size=32m --time_based --runtime=1"


def database_io(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """The volumes take turns, so that a slow stretch hits them alike."""
    with arena() as on, closing(Machine(on.folder, system_image(), agent_disk(on.folder), on.plane.port)) as machine:
        slots, classes = iter(FREE_SLOTS), {}
        run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", unpacked("fio"), image := on.folder / "fio.img", "1G")
        machine.plug(tools := Virtio(Medium(image.stat().st_size, image), next(slots), "fio"))
        machine.plug(raw := Virtio(Medium(SIZE), next(slots), "raw"))
        machine.plug(mapped := Virtio(Medium(SIZE), next(slots), "mapped"))
        drives = [raw]
        for number, (kind, prepare) in enumerate(KINDS.items()):
            for member in "ab" if "stripe" in prepare else "a":
                machine.plug(drive := Virtio(Medium(SIZE), next(slots), f"kind{number}{member}"))
                drives.append(drive)
            rule = {"paths": [f"/dev/disk/by-id/virtio-kind{number}?"], "settleTime": "0s"}
            classes[kind] = {
                "hostDir": f"/mnt/{kind}",
                "volumeMode": "Block",
                "deviceSelector": rule,
                "prepare": prepare,
            }
            on.cluster.add_class(kind)
        machine.power_on()
        machine.run(f"mkdir /opt/fio {' '.join(f'/mnt/{kind}' for kind in KINDS)}; mount {tools.path} /opt/fio")
        machine.run("for each in dev sys proc; do mkdir -p /opt/fio/$each; mount --bind /$each /opt/fio/$each; done")
        machine.run("for each in /sys/block/vd*; do echo 0 >$each/queue/rotational; done")
        (agent := GuestAgent(machine, on.plane, on.node)).start(classes)

        def offered() -> list[PersistentVolume] | None:
            free = [pv for pv in on.cluster.volumes(on.node) if not pv.claim]
            return free if len(free) == len(KINDS) else None

        paths = {"floor": raw.path} | {pv.storage_class: pv.path for pv in until(offered, "a PV of each kind", 600, 1)}
        agent.kill()
        devices = {kind: machine.run(f"realpath {path}").strip() for kind, path in paths.items()}
        machine.run(f"dmsetup create by-hand --table '0 {SIZE // 512} linear {mapped.path} 0'")
        devices[BY_HAND] = machine.run("realpath /dev/mapper/by-hand").strip()
        for device in devices.values():  # An emulated drive reads a block that was never written more quickly.
            machine.run(f"dd if=/dev/urandom of={device} bs=1M count=32 oflag=direct status=none")
        yield from _compare(machine, devices, pairs[0].name, ROUNDS, "")
        for drive in drives:
            machine.monitor.execute("block_set_io_throttle", {"id": f"{drive.name}/virtio-backend", **THROTTLE})
        unencrypted = {kind: devices[kind] for kind in ("floor", "slice", "stripe")}
        yield from _compare(machine, unencrypted, pairs[0].name, THROTTLED_ROUNDS, ", throttled")


def _compare(machine: Machine, devices: dict[str, str], who: str, count: int, how: str) -> Iterator[Figure]:
    for load, options in LOADS.items():
        rounds = [{kind: _fio(machine, path, options) for kind, path in devices.items()} for _ in range(count)]
        for index, unit in enumerate(("requests a second", "context switches a request")):
            medians = {kind: statistics.median(each[kind][index] for each in rounds) for kind in devices}
            floor = medians.pop("floor")
            for kind, median in medians.items():
                yield Figure(row := f"{load}{how}, {kind}: {unit}", "", "floor", floor)
                yield Figure(row, "", who, median)


def _fio(machine: Machine, device: str, options: str) -> tuple[float, float]:
    """The requests a second, and the whole guest's context switches for each request."""
    switches = "sed -n 's/^ctxt //p' /proc/stat"
    command = f"{_FIO} --name=load --filename={device} {options}"
    before, *report, after = machine.run(f"{switches}; {command}; {switches}").splitlines()
    (job,) = json.loads("".join(report))["jobs"]
    requests = job["read"]["total_ios"] + job["write"]["total_ios"]
    return job["read"]["iops"] + job["write"]["iops"], (int(after) - int(before)) / requests
