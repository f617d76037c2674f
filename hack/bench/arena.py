"""A fresh control plane and node for one measurement. Every contender gets only upstream's flags and paths."""

import http.client
import json
import random
import shutil
import ssl
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import population
from common.contract.volume import PersistentVolume
from common.kube.cache import Change, WatchCache
from common.kube.resources import VOLUMES
from lab.cluster import Cluster
from lab.control_plane import ControlPlane
from lab.disks import Disks
from lab.process import Process, Program
from lab.wait import until

CLASS = "bench"
RESCAN_PERIOD = 10  # the agents' default, in seconds
CONFIG, STATE = Path("/etc/provisioner/config"), Path("/var/lib/local-volume-provisioner")


@dataclass(frozen=True)
class Pair:
    name: str
    agent: list[str]
    controller: list[str]
    dd_zero: str = "/scripts/dd_zero.sh"


@dataclass(frozen=True)
class Figure:
    row: str
    unit: str
    who: str  # a pair's name, or "floor"
    value: float


def created(change: Change[PersistentVolume]) -> bool:
    return change.new is not None and (change.old is None or change.old.uid != change.new.uid)


def make_mount_points(scratch: Path) -> None:
    """Lays private overlays over /etc and /var/lib, so that the fixed paths can exist in this namespace alone."""
    for top, path in (("/etc", CONFIG), ("/var/lib", STATE)):
        upper, work = Path(tempfile.mkdtemp(dir=scratch)), tempfile.mkdtemp(dir=scratch)
        upper.chmod(0o755)
        options = f"lowerdir={top},upperdir={upper},workdir={work}"
        subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", top], check=True)
        path.mkdir(parents=True, exist_ok=True)


class Arena:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self.cleanup = folder, cleanup
        self.plane = ControlPlane(folder / "plane", resync=15)
        cleanup.callback(self.plane.close)
        self.disks = Disks(folder / "images")
        cleanup.callback(self.disks.close)
        self.cluster = Cluster(self.plane.api)
        self.cluster.add_class(CLASS)
        self.cluster.install_drives_crd()
        self.kubeconfig = self.plane.kubeconfig
        self._seen = threading.Condition()
        self._changes: list[tuple[float, Change[PersistentVolume]]] = []
        self._nodes = 0
        self._program: Program | None = None
        self.new_node()

    def new_node(self, **settings: object) -> None:
        """With an empty discovery folder and an empty state folder, which is on a real disk."""
        self._nodes += 1
        self.node = f"bench-{self._nodes}"
        self.cluster.add_node(self.node)
        (home := self.folder / self.node).mkdir()
        (discovery := home / "disks").mkdir()
        self.discovery = discovery
        self.disks.bind(home / "config", CONFIG)
        self.disks.bind(home / "state", STATE)
        classes = {CLASS: {"hostDir": str(discovery), "mountDir": str(discovery), **settings}}
        (CONFIG / "storageClassMap").write_text(json.dumps(classes))

    def start(self, command: list[str], *flags: str) -> Program:
        env = {"MY_NODE_NAME": self.node, "MY_NAMESPACE": "default", "KUBECONFIG": str(self.kubeconfig)}
        program = Program([*command, *flags], self.folder / "program.log", env | {"PYTHONPATH": ""})
        self.cleanup.callback(program.kill)
        self._program = program
        return program

    def watch_volumes(self) -> None:
        def note(change: Change[PersistentVolume]) -> None:
            with self._seen:
                self._changes.append((time.monotonic(), change))
                self._seen.notify()

        self.follow_volumes(note)

    def follow_volumes(self, on_change: Callable[[Change[PersistentVolume]], None]) -> None:
        cache = WatchCache(self.plane.api, VOLUMES, PersistentVolume.decode, on_change=on_change)
        threading.Thread(target=cache.run, daemon=True).start()
        self.cleanup.callback(cache.stop)
        until(lambda: cache.synced)

    def time_until(
        self, act: Callable[[], object], wanted: Callable[[Change[PersistentVolume]], object], count: int = 1
    ) -> float:
        """Seconds from `act` until the watch has brought that many wanted changes."""
        with self._seen:
            self._changes.clear()
        began = time.monotonic()
        act()
        with self._seen:
            while True:
                while not self._seen.wait_for(lambda: self._changes, 1):
                    if self._program and (not self._program.running or time.monotonic() - began > 900):
                        raise RuntimeError(f"it exited or stalled; its log ends:\n{self._program.log()[-2000:]}")
                for at, change in self._changes:
                    if not (count := count - bool(wanted(change))):
                        return at - began
                self._changes.clear()

    def bare_writes(self, count: int, warm_up: int = 20) -> list[float]:
        """The seconds that each of that many PV creations takes, one after another on one connection."""
        tls = ssl.create_default_context(cafile=self.plane.certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", self.plane.port, context=tls)
        headers = {"Authorization": f"Bearer {self.plane.token}", "Content-Type": "application/json"}
        seconds = []
        for number in range(count + warm_up):
            body = json.dumps(population.volume(number, "floor", CLASS))
            began = time.monotonic()
            connection.request("POST", VOLUMES.path(), body, headers)
            reply = connection.getresponse()
            if reply.read() and reply.status != 201:
                raise RuntimeError(f"a bare write got HTTP {reply.status}")
            seconds.append(time.monotonic() - began)
        connection.close()
        return seconds[warm_up:]


@contextmanager
def arena() -> Iterator[Arena]:
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="lvp-bench-"))
        cleanup.callback(shutil.rmtree, folder)
        made = Arena(folder, cleanup)
        time.sleep(2)  # the controller manager starts up
        yield made


def median_of(sample: Callable[[int], float], most: int, seconds: float = 45) -> float:
    """Of up to `most` samples, and three of them however slow they are.

    A random pause of up to the longest sample's length keeps the next from falling in step with a contender's polling.
    """
    deadline = time.monotonic() + seconds
    values: list[float] = []
    while len(values) < most and (len(values) < 3 or time.monotonic() < deadline):
        time.sleep(random.uniform(0, min(max(values, default=0), 10)))
        values.append(sample(len(values)))
    return statistics.median(values)


def peak_mib(program: Program) -> float:
    return int(Path(f"/proc/{program.child.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(program: Process) -> float:
    return time.clock_gettime(~program.child.pid << 3 | 2)  # the kernel's ID for that process's CPU clock


def wait_quiet(program: Process) -> None:
    """Until it has used little CPU for two seconds."""
    while True:
        before = cpu_seconds(program)
        time.sleep(2)
        if cpu_seconds(program) - before < 0.2:
            return
