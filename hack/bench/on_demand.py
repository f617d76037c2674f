"""Volumes on demand: how soon a claim gets its PV, and what they cost the scheduler and an idle agent."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from bench import population
from bench.arena import Arena, Figure, Pair, arena, cpu_seconds, peak_mib, wait_quiet
from bench.cost import behind_proxy
from common.contract import names
from common.contract.objects import Node
from common.contract.on_demand import Pools, offered_size, provisioner_of, room_label
from common.contract.volume import PersistentVolume
from common.kube.cache import Change
from common.kube.documents import Json
from common.kube.resources import CAPACITIES, CLAIMS, NODES, PODS, STORAGE_CLASSES, Resource
from lab.binaries import find
from lab.guest.agent import GuestAgent
from lab.guest.drives import Nvme
from lab.guest.image import agent_disk, system_image
from lab.guest.machine import FREE_SLOTS, Machine
from lab.guest.medium import Medium
from lab.process import Process
from lab.wait import until

CLASS = "bench"
CSI_DRIVERS = Resource("storage.k8s.io", "v1", "csidrivers", "CSIDriver")
GIB = 1 << 30
SAMPLES, BURST, CROWD, NODE_COUNT, OTHER_CLAIMS = 7, 50, 500, 5_000, 50_000


def make_the_class_on_demand(on: Arena) -> None:
    on.cluster.delete(STORAGE_CLASSES, CLASS)
    on.cluster.add_class(CLASS, provisioner=provisioner_of(CLASS), volumeBindingMode="WaitForFirstConsumer")


def new_claim(name: str, size: int, node: str = "") -> Json:
    """With `node`, it is as the scheduler and the controller leave it."""
    routed = {"labels": {names.NODE: node}, "annotations": {names.SELECTED_NODE: node}} if node else {}
    spec = {"storageClassName": CLASS, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return {"metadata": {"name": name, **routed}, "spec": spec}


def is_for_its_claim(change: Change[PersistentVolume]) -> bool:
    return bool(change.new and change.new.claim_uid and not (change.old and change.old.claim_uid))


def provision(pairs: Sequence[Pair], _scale: int, with_crowd: bool = True) -> Iterator[Figure]:
    """It runs in the guest, whose kernel has the device mapper. The floor's lvcreate is the host's usual one."""
    with arena() as on, closing(Machine(on.folder, system_image(), agent_disk(on.folder), on.plane.port)) as machine:
        make_the_class_on_demand(on)
        pool, spare = (Nvme(Medium(3 * GIB), slot, name) for slot, name in zip(FREE_SLOTS, "ab", strict=False))
        machine.plug(pool)
        machine.plug(spare)
        machine.power_on()
        machine.run(f"mkdir /mnt/pool; vgcreate -q floor {spare.path}")
        write, numbers = statistics.median(on.bare_writes(SAMPLES)), iter(range(10 * CROWD))
        agent = GuestAgent(machine, on.plane, on.node, "--discovery-period=1h", "--health-check-period=1h")

        def bare(group: str, count: int) -> float:
            began = time.monotonic()
            machine.run("\n".join(f"lvcreate -q -L 4m -n floor{next(numbers)} {group}" for _ in range(count)))
            return time.monotonic() - began

        def ask(count: int) -> None:
            for _ in range(count):
                on.plane.api.create(CLAIMS, new_claim(f"claim-{next(numbers)}", 1, on.node), "default")

        def served(count: int, rest: float) -> float:
            seconds = on.time_until(partial(ask, count), is_for_its_claim, count)
            time.sleep(rest)  # The agent stamps the PV, and tells of its free space.
            return seconds

        def pools() -> Pools:
            return Pools.of(Node.decode(on.plane.api.get(NODES, on.node) or {}).pools, CLASS) or Pools()

        one, burst = statistics.median(bare("floor", 1) for _ in range(SAMPLES)) + write, bare("floor", BURST)
        machine.run("vgremove -qy floor")
        rule = {"paths": [f"/dev/disk/by-id/nvme-*_{pool.serial}"], "settleTime": "0s"}
        agent.start({CLASS: {"hostDir": "/mnt/pool", "deviceSelector": rule, "prepare": {"onDemand": True}}})
        until(lambda: (found := pools()).free == found.size > 0, "the pool to be zeroed", 600, 1)
        on.watch_volumes()
        yield Figure(row := "Node selected to PV, in the guest", "s", "floor", one)
        yield Figure(row, "s", pairs[0].name, statistics.median(served(1, rest=4) for _ in range(SAMPLES)))
        yield Figure(row := f"{BURST} claims at once, in the guest", "s", "floor", burst)
        yield Figure(row, "s", pairs[0].name, served(BURST, rest=10))
        if not with_crowd:
            return

        for count in [BURST] * (CROWD // BURST - 2) + [BURST - SAMPLES]:
            served(count, rest=0)
        time.sleep(60)
        row = f"Node selected to PV in a pool of {CROWD} volumes, in the guest"
        yield Figure(row, "s", pairs[0].name, statistics.median(served(1, rest=20) for _ in range(3)))
        agent.kill()
        group = machine.run("vgs --noheadings -o vg_name").strip()
        yield Figure(row, "s", "floor", statistics.median(bare(group, 1) for _ in range(3)) + write)


def scheduler_cost(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """Each Node has between 1 GiB and 4 TiB free. The floor is a pod with no claim."""
    sizes = random.Random(0)
    free = {f"other-{number}": sizes.randrange(1, 4096) * GIB for number in range(NODE_COUNT)}

    def node(name: str) -> Json:
        document = population.node(name)
        document["metadata"]["labels"][room_label(CLASS)] = offered_size(free[name])
        return document | {"status": document["status"] | {"images": []}}

    with arena() as on:
        api = on.plane.api
        make_the_class_on_demand(on)
        api.create(CSI_DRIVERS, {"metadata": {"name": provisioner_of(CLASS)}, "spec": {"storageCapacity": True}})
        population.store(on.plane, map(node, free))
        controller = on.start(pairs[0].controller, f"--on-demand-classes={CLASS}", "--agent-timeout=1h")
        wanted = len(set(map(offered_size, free.values())))
        until(lambda: len(list(api.items(CAPACITIES, "default"))) == wanted, "the capacity objects", 300, 1)
        controller.kill()
        flags = [f"--kubeconfig={on.plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        scheduler = Process([find("kube-scheduler"), *flags], on.folder / "scheduler.log")
        on.cleanup.callback(scheduler.kill)

        def cost(name: str, with_claim: bool) -> float:
            def is_placed() -> bool:
                found = api.get(CLAIMS if with_claim else PODS, name, "default") or {}
                return "nodeName" in found["spec"] or names.SELECTED_NODE in found["metadata"].get("annotations", {})

            spec: Json = {"containers": [{"name": "a", "image": "a"}]}
            if with_claim:
                api.create(CLAIMS, new_claim(name, 2048 * GIB), "default")
                spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
            wait_quiet(scheduler)
            before = cpu_seconds(scheduler)
            api.create(PODS, {"metadata": {"name": name}, "spec": spec}, "default")
            until(is_placed, f"{name} to be placed", 300, 0.1)
            return (cpu_seconds(scheduler) - before) * 1000

        row = f"The scheduler's CPU for one pod, with {NODE_COUNT:,} Nodes"
        yield Figure(row, "CPU ms", "floor", statistics.median(cost(f"bare-{n}", False) for n in range(5)))
        yield Figure(row, "CPU ms", pairs[0].name, statistics.median(cost(f"shared-{n}", True) for n in range(5)))

        api.request("delete", CAPACITIES, "", "default")
        for name, size in free.items():
            own = {"storageClassName": CLASS, "nodeTopology": {"matchLabels": {names.HOSTNAME: name}}, "capacity": size}
            api.create(CAPACITIES, {"metadata": {"name": name}, **own}, "default")
        each = statistics.median(cost(f"own-{n}", True) for n in range(3))
        yield Figure("The same with one capacity object for each Node", "CPU ms", "floor", each)


def idle_beside_claims(pairs: Sequence[Pair], _scale: int) -> Iterator[Figure]:
    """The other nodes' claims have the label by which agents watch, as those of an on-demand class do."""

    def others() -> Iterator[Json]:
        for each in population.nodes_with_bound_pairs(range(OTHER_CLAIMS // population.VOLUMES_PER_NODE), CLASS):
            if each["kind"] == CLAIMS.kind:
                yield each | {"metadata": each["metadata"] | {"labels": {names.NODE: "other"}}}

    with arena() as on:
        make_the_class_on_demand(on)
        on.plane.manager.kill()  # It would mark each of those claims as lost.
        row = f"Peak memory of an agent with an on-demand class, beside {OTHER_CLAIMS:,} claims and beside none"
        for who in "floor", pairs[0].name:
            if who != "floor":
                population.store(on.plane, others())
            proxy = behind_proxy(on)
            on.new_node(deviceSelector={"types": ["loop"], "minSize": "900Ti"}, prepare={"onDemand": True})
            agent = on.start(pairs[0].agent)
            agent.wait_ready()
            time.sleep(5)
            yield Figure(row, "MiB", who, peak_mib(agent))
            if who == "floor":
                agent.kill()
        received = proxy.bytes_received
        for number in range(200):
            touched = {"metadata": {"annotations": {"touched": "yes"}}}
            on.plane.api.patch(CLAIMS, f"data-pv-other-{number}-0", touched, "default")
        time.sleep(1)
        row = "Its traffic for 200 updates to other nodes' claims"
        yield Figure(row, "KiB", pairs[0].name, (proxy.bytes_received - received) / 1024)
