"""Cycles volumes with canary data while the agent is killed and the API server restarted at random.

Every claim must find its volume empty, and must find its own canary intact just before it lets go. Half of the
volumes are ext4 mounts and half are raw devices. It exits non-zero on a leak, a loss, a stall or a growing agent.
"""

import argparse
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from agent.model.naming import upstream_name
from common.contract.volume import PersistentVolume
from common.kube.errors import ApiError, Conflict
from common.kube.resources import VOLUMES
from common.runtime.units import parse_duration
from lab.disks import MIB
from lab.host import Host
from lab.stage import Stage, stage
from lab.wait import until

T = TypeVar("T")
NODE = CLASS = "soak"
SIZE = 8 * MIB
STALL = 180
GROWTH = {"MiB": 8, "threads": 4, "descriptors": 32}  # the most that one agent process may gain; the pool has 32


class Soak:
    def __init__(self, on: Stage, options: argparse.Namespace) -> None:
        self.stage, self.cluster, self.options = on, on.cluster, options
        self.tally: Counter[str] = Counter()
        self.failures: list[str] = []
        self.lock = threading.Lock()
        self.deadline = time.monotonic() + options.time_limit
        self.cluster.add_node(NODE)
        self.cluster.add_class(CLASS)
        self.host = Host(on.folder / NODE, NODE, on.plane.kubeconfig)
        on.cleanup.callback(self.host.close)
        folder = self.host.discovery_folder(CLASS)
        self.host.configure({"storageClassMap": {CLASS: {"hostDir": folder}}})
        self.paths = [folder / f"disk{number}" for number in range(options.volumes)]
        for path in self.paths[::2]:
            on.disks.mount(on.disks.filesystem(SIZE), path)
        for path in self.paths[1::2]:
            path.symlink_to(on.disks.device(SIZE))
        self.agent = self.host.start_agent()

    def count(self, what: str) -> int:
        with self.lock:
            self.tally[what] += 1
            return self.tally[what]

    def tenant(self, path: Path) -> None:
        chance = random.Random(f"{self.options.seed}{path.name}")
        try:
            pv = self.fresh_volume(path, None)
            while not self.failures and time.monotonic() < self.deadline:
                if (number := self.count("begun")) > self.options.cycles:
                    return
                pv = self.cycle(path, pv, f"claim-{number}", chance)
                self.count("cycles")
        except Exception as error:
            self.failures.append(f"{path.name}: {error}")

    def cycle(self, path: Path, pv: PersistentVolume, claim: str, chance: random.Random) -> PersistentVolume:
        self.insist(lambda: self.cluster.add_claim(claim, CLASS, volume=pv.name))
        self.wait(lambda: self.cluster.claim_phase(claim) == "Bound", f"{claim} to bind")
        canary, offset = f"canary of {claim}".encode(), chance.randrange(SIZE - 100)
        file = path / f"{claim}.db" if path.is_dir() else path
        with file.open("wb" if path.is_dir() else "r+b") as data:
            data.seek(offset)
            data.write(canary)
        time.sleep(chance.uniform(0, 0.3))
        if not file.exists() or file.read_bytes()[offset : offset + len(canary)] != canary:
            raise RuntimeError(f"LOSS: the data of {claim} is gone while it is bound")
        if chance.random() < 0.1:
            self.insist(lambda: self.cluster.delete(VOLUMES, pv.name))
            self.count("PVs deleted before their claim")
        self.insist(lambda: self.cluster.release(claim))
        return self.fresh_volume(path, pv)

    def fresh_volume(self, path: Path, old: PersistentVolume | None) -> PersistentVolume:
        def fresh() -> PersistentVolume | None:
            pv = self.cluster.volume(upstream_name(path.name, NODE, CLASS))
            if pv and pv.held:  # its deletion went unseen, so it waits for an operator: us
                self.cluster.api.patch(VOLUMES, pv.name, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
                self.count("held, then freed")
            return pv if pv and not pv.claim and not (old and pv.uid == old.uid) else None

        pv = self.wait(fresh, f"a fresh PV after {old.uid if old else 'the start'}")
        if set(os.listdir(path)) - {"lost+found"} if path.is_dir() else path.read_bytes() != bytes(SIZE):
            raise RuntimeError(f"LEAK: {pv.name} is offered with data on it")
        return pv

    def insist(self, write: Callable[[], object]) -> None:
        def done() -> bool:
            try:
                write()
            except Conflict:
                return True  # an earlier try landed
            return True

        self.wait(done, "the API server")

    def wait(self, check: Callable[[], T | None], what: str) -> T:
        def patient() -> T | None:
            try:
                return check()
            except ApiError:
                time.sleep(0.5)
                return None

        return until(patient, f"{what} (a STALL)", STALL, pause=0.1)

    def footprint(self) -> dict[str, float]:
        """Memory leaves out the pages of files, which the kernel may drop at any time, hiding a leak."""
        process = Path(f"/proc/{self.agent.child.pid}")
        resident = int((process / "status").read_text().partition("RssAnon:")[2].split()[0]) / 1024
        threads, descriptors = (len(os.listdir(process / name)) for name in ("task", "fd"))
        return {"MiB": round(resident, 1), "threads": threads, "descriptors": descriptors}

    def run(self) -> None:
        """Faults come by cycles done, not by time, so a slow machine sees as many as a fast one."""
        options, chance = self.options, random.Random(self.options.seed)
        tenants = [threading.Thread(target=self.tenant, args=(path,), daemon=True) for path in self.paths]
        for tenant in tenants:
            tenant.start()

        def gap(mean: int) -> float:
            return self.tally["cycles"] + chance.uniform(0.5, 1.5) * mean if mean else float("inf")

        next_kill, next_restart = gap(options.kill_every), gap(options.restart_every)
        tenths: dict[int, list[dict[str, float]]] = {}
        while any(tenant.is_alive() for tenant in tenants):
            time.sleep(chance.uniform(0, 0.2))
            if not self.agent.running:
                self.failures.append(f"the agent exited:\n{self.agent.log()[-2000:]}")
                return
            if self.tally["cycles"] >= next_kill:
                self.agent.kill()
                self.agent.start()
                self.count("agent kills")
                next_kill = gap(options.kill_every)
            if self.tally["cycles"] >= next_restart:
                self.stage.plane.restart_apiserver()
                self.count("API server restarts")
                next_restart = gap(options.restart_every)
            tenth = min(9, 10 * self.tally["cycles"] // options.cycles)
            if tenth and not options.kill_every:  # the first is left to starting up
                tenths.setdefault(tenth, []).append(self.footprint())
        if tenths:
            self.compare(list(tenths.values()))

    def compare(self, tenths: list[list[dict[str, float]]]) -> None:
        for measure, allowed in GROWTH.items():
            least = [min(sample[measure] for sample in tenth) for tenth in tenths]
            print(f"agent {measure}, the least in each tenth of the cycles after the first:", *least)
            if least[-1] - least[0] > allowed:
                self.failures.append(f"the agent's {measure} grew from {least[0]:g} to {least[-1]:g}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/soak.sh", description=__doc__)
    parser.add_argument("--cycles", type=int, default=2000)
    parser.add_argument("--volumes", type=int, default=20)
    parser.add_argument("--time-limit", type=parse_duration, default="30m", help="start no cycle after this long")
    parser.add_argument("--kill-every", type=int, default=30, help="mean cycles between kills; 0 watches for growth")
    parser.add_argument("--restart-every", type=int, default=300, help="mean cycles between API server restarts")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    began = time.monotonic()
    with stage("soak") as on:
        soak = Soak(on, options)
        soak.run()
        log = soak.agent.log()
    del soak.tally["begun"]
    print(", ".join(f"{count} {what}" for what, count in soak.tally.items()), f"in {time.monotonic() - began:.0f} s")
    if "Traceback" in log:
        soak.failures.append("the agent logged a traceback")
    if soak.tally["cycles"] < options.cycles and not soak.failures:
        soak.failures.append("the time limit came before the last cycle")
    if soak.failures:
        sys.exit("\n".join([log[-4000:], *soak.failures]))
    print("no leak, no loss, no stall")


if __name__ == "__main__":
    main()
