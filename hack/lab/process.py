"""Child processes that log to a file and die with their parent."""

import os
import random
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from lab.wait import until

_reservations: list[socket.socket] = []
_MOST_RESERVED = 200


def free_port() -> int:
    """A port below the range that the kernel gives to clients, so that it stays free across a restart.

    An abstract socket that is named after it keeps other test processes from picking it while nothing listens there.
    """
    while True:
        port, reservation = random.SystemRandom().randrange(12000, 32000), socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0local-volume-provisioner-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if len(_reservations) > _MOST_RESERVED:
            _reservations.pop(0).close()
        return port


class Process:
    """Start it from the main thread: the kernel kills it when the thread that started it ends."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.env = dict(env or {})
        self.log_file = log
        self.start()

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "MY_"))}
        with self.log_file.open("ab") as log:
            self.child = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *self.command],
                env=inherited | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self.child.poll() is None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def stop(self) -> int:
        """SIGTERM, and the exit status."""
        self.child.send_signal(signal.SIGTERM)
        return self.child.wait(60)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


class Program(Process):
    """One of the daemons, serving on a loopback port of its own."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.port = free_port()
        super().__init__([*command, f"--listen-address=127.0.0.1:{self.port}"], log, env)

    def get(self, route: str) -> tuple[int, str]:
        """The status and body, or 0 while nothing listens."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.port}{route}", timeout=10) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as reply:
            return reply.code, reply.read().decode()
        except OSError:
            return 0, ""

    def wait_ready(self, route: str = "/ready") -> None:
        def ready() -> bool:
            if not self.running:
                raise RuntimeError(f"{self.command[0]} exited:\n{self.log()[-2000:]}")
            return self.get(route)[0] == 200

        until(ready, f"{route} of {self.command[0]}")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have those labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
