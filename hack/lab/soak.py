"""Cycles volumes with canary data while, at random, the agent is killed, the API server is restarted, etcd is restored,
old manifests are applied over live PVs, and a webhook refuses, alters or hangs the agent's writes.

Every claim must find its volume empty, and must find its own canary intact just before it lets go. Half of the
volumes are ext4 mounts and half are raw devices. It exits non-zero on a leak, a loss, a stall or a growing agent.
"""

import argparse
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import structlog

from agent.model.pvs import upstream_name
from common.kube.errors import NotFound
from common.kube.resources import VOLUMES
from common.runtime.units import parse_duration
from lab.admission import Webhook, of_class
from lab.cluster import rule
from lab.host import Host
from lab.soak_tenant import SIZE, STALL, Cues, Tenant, Timeline
from lab.soak_webhook import Meddler
from lab.stage import Stage, stage
from lab.wait import until

NODE = CLASS = ACCOUNT = "soak"
GROWTH = {"MiB": 8, "threads": 4, "descriptors": 32}  # the most that one agent process may gain; the pool has 32
PROGRESS_EVERY = 1000  # cycles
FAULTS = {
    "kill": (30, "kills of the agent; 0 also watches it for growth"),
    "restart": (300, "API server restarts"),
    "restore": (300, "etcd restores, which in turn bump the revision and keep it"),
    "replay": (25, "old manifests that are applied over a PV in use"),
    "refuse": (25, "runs of writes that the webhook refuses"),
    "alter": (25, "runs of writes that it alters"),
    "hang": (50, "writes that hang in it"),
}


class Soak:
    def __init__(self, on: Stage, options: argparse.Namespace) -> None:
        self.plane, self.options = on.plane, options
        self.tally: Counter[str] = Counter()
        self.failures: list[str] = []
        self.lock = threading.Lock()
        self.chance = random.Random(options.seed)
        self.deadline = time.monotonic() + options.time_limit
        self.timeline = Timeline()
        self.backup: Path | None = None
        on.cluster.add_node(NODE)
        on.cluster.add_class(CLASS)
        # With an account of its own, the webhook can tell the agent's writes from the tenants' and the binder's.
        token = on.cluster.account(ACCOUNT, [rule("*", "*", "*")])
        self.webhook = Webhook(on.plane, of_class(CLASS), f"system:serviceaccount:{on.cluster.namespace}:{ACCOUNT}")
        on.cleanup.callback(self.webhook.release)
        self.meddler = Meddler(self.webhook, self.chance, self.count)
        self.host = Host(on.folder / NODE, NODE, on.plane.write_kubeconfig(on.folder / "agent.conf", {"token": token}))
        on.cleanup.callback(self.host.close)
        folder = self.host.discovery_folder(CLASS)
        self.host.configure({"storageClassMap": {CLASS: {"hostDir": folder}}})
        paths = [folder / f"disk{number}" for number in range(options.volumes)]
        for path in paths[::2]:
            on.disks.mount(on.disks.filesystem(SIZE), path)
        for path in paths[1::2]:
            path.symlink_to(on.disks.device(SIZE))
        cues = Cues(on.plane.api)
        on.cleanup.callback(cues.stop)
        pv_names = {path: upstream_name(path.name, NODE, CLASS) for path in paths}
        self.tenants = [
            Tenant(on.cluster, self.timeline, cues, path, name, options.seed, self.count)
            for path, name in pv_names.items()
        ]
        self.agent = self.host.start_agent()

    def count(self, what: str) -> int:
        with self.lock:
            self.tally[what] += 1
            return self.tally[what]

    def counts(self) -> str:
        with self.lock:
            return ", ".join(f"{count} {what}" for what, count in self.tally.items() if what != "begun")

    def keep_cycling(self, tenant: Tenant) -> None:
        every = self.options.replay_every
        try:
            while not self.failures and time.monotonic() < self.deadline:
                if (number := self.count("begun")) > self.options.cycles:
                    return
                tenant.cycle(number, replay=every > 0 and number % every == 0)
                self.count("cycles")
        except Exception as error:
            self.failures.append(f"{tenant.path.name}: {error}\nits PV as last seen: {tenant.last_seen}")

    def kill(self) -> None:
        self.agent.kill()
        self.agent.start()
        self.count("agent kills")

    def restart(self) -> None:
        self.plane.restart_apiserver()
        self.count("API server restarts")

    def restore(self) -> None:
        """The first call takes the backup, and the second restores it."""
        if not self.backup:
            self.backup = self.plane.backup()
            return

        def all_known() -> bool:
            ledger = (self.host.state_dir / "ledger.json").read_text()
            return all(tenant.known_to(ledger) for tenant in self.tenants)

        with self.timeline.lock:
            until(all_known, "the agent to see every claim (a STALL)", STALL)
            self.timeline.restores += 1
            number = self.count("etcd restores")
            # A PV that is written again before the agent sees it does not show its age by its version.
            if disguised := number % 3 != 0:
                self.agent.child.send_signal(signal.SIGSTOP)
            self.plane.restore(self.backup, bump_revision=number % 2 == 1)
            if disguised:
                self.label_volumes(f"restore-{number}")
                self.agent.child.send_signal(signal.SIGCONT)
        self.backup.unlink()
        self.backup = None

    def label_volumes(self, label: str) -> None:
        for pv in self.plane.api.items(VOLUMES):
            with suppress(NotFound):
                self.plane.api.patch(VOLUMES, pv["metadata"]["name"], {"metadata": {"labels": {label: ""}}})

    def next_due(self, fault: str) -> float:
        """Faults come by cycles done, not by time, so a slow machine sees as many as a fast one."""
        mean: int = getattr(self.options, f"{fault}_every")
        if fault == "restore" and self.backup:
            # A young backup still has some of the claims that are in use, and an old one has earlier PVs.
            return self.tally["cycles"] + self.chance.uniform(0, min(mean / 4, 2 * len(self.tenants)))
        return self.tally["cycles"] + self.chance.uniform(0.5, 1.5) * mean if mean else float("inf")

    def footprint(self) -> dict[str, float]:
        """Memory leaves out the pages of files, which the kernel may drop at any time, hiding a leak."""
        process = Path(f"/proc/{self.agent.child.pid}")
        resident = int((process / "status").read_text().partition("RssAnon:")[2].split()[0]) / 1024
        threads, descriptors = (len(os.listdir(process / name)) for name in ("task", "fd"))
        return {"MiB": round(resident, 1), "threads": threads, "descriptors": descriptors}

    def run(self) -> None:
        threads = [threading.Thread(target=self.keep_cycling, args=(tenant,), daemon=True) for tenant in self.tenants]
        for thread in threads:
            thread.start()
        faults = {"kill": self.kill, "restart": self.restart, "restore": self.restore}
        faults |= {"refuse": self.meddler.refuse, "alter": self.meddler.alter, "hang": self.meddler.hang}
        due = {fault: self.next_due(fault) for fault in faults}
        tenths: dict[int, list[dict[str, float]]] = {}
        cycles, began, told = self.options.cycles, time.monotonic(), 0
        unbroken = min(self.options.unbroken, cycles) if self.options.kill_every else cycles
        while any(thread.is_alive() for thread in threads) and not self.failures:
            time.sleep(self.chance.uniform(0, 0.2))
            if not self.agent.running:
                self.failures.append(f"the agent exited:\n{self.agent.log()[-2000:]}")
                return
            self.webhook.requests.clear()  # Nothing here reads them, and they would take 100 KB for each cycle.
            done = self.tally["cycles"]
            spared_for = done - (cycles - unbroken)
            for fault, cause in faults.items():
                if done >= due[fault] and (fault != "kill" or spared_for < 0):
                    cause()
                    due[fault] = self.next_due(fault)
            if unbroken and (tenth := min(9, 10 * spared_for // unbroken)) > 0:  # the first is left to starting up
                tenths.setdefault(tenth, []).append(self.footprint())
            if done >= told + PROGRESS_EVERY:
                told += PROGRESS_EVERY
                size = ", ".join(f"{amount} {measure}" for measure, amount in self.footprint().items())
                print(f"{self.counts()} in {time.monotonic() - began:.0f} s; agent: {size}", file=sys.stderr)
        if tenths:
            self.failures += growth(list(tenths.values()))


def growth(tenths: list[list[dict[str, float]]]) -> list[str]:
    """Prints how the agent's footprint went, and returns what grew too much. A passing peak does not count."""
    failures = []
    for measure, allowed in GROWTH.items():
        least = [min(sample[measure] for sample in tenth) for tenth in tenths]
        print(f"agent {measure}, the least in each tenth of its cycles after the first:", *least)
        if least[-1] - least[0] > allowed:
            failures.append(f"the agent's {measure} grew from {least[0]:g} to {least[-1]:g}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/soak.sh", description=__doc__)
    parser.add_argument("--cycles", type=int, default=2000)
    parser.add_argument("--volumes", type=int, default=20)
    parser.add_argument("--time-limit", type=parse_duration, default="30m", help="start no cycle after this long")
    for fault, (mean, what) in FAULTS.items():
        parser.add_argument(f"--{fault}-every", type=int, default=mean, help=f"mean cycles (0: never) between {what}")
    parser.add_argument(
        "--unbroken", type=int, default=0, help="kill no agent in this many last cycles, and watch it for growth"
    )
    parser.add_argument("--log", type=Path, help="keep the agent's whole log in this file")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # Its own watch is interrupted on purpose.
    began = time.monotonic()
    with stage("soak") as on:
        soak = Soak(on, options)
        soak.run()
        soak.timeline.lock.acquire()  # After a failure the other tenants are still at work, and this stops them.
        log, failures = soak.agent.log(), list(soak.failures)
    if options.log:
        options.log.write_text(log)
    print(f"{soak.counts()} in {time.monotonic() - began:.0f} s")
    if "Traceback" in log:
        failures.append("the agent logged a traceback")
    if soak.tally["cycles"] < options.cycles and not failures:
        failures.append("the time limit came before the last cycle")
    if failures:
        sys.exit("\n".join([log[-4000:], *failures]))
    print("no leak, no loss, no stall")


if __name__ == "__main__":
    main()
