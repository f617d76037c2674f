"""What the demo, the soak and the benchmarks all start from."""

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lab.cluster import Cluster
from lab.confine import confine
from lab.control_plane import ControlPlane
from lab.disks import Disks


@dataclass(frozen=True)
class Stage:
    folder: Path
    plane: ControlPlane
    cluster: Cluster
    disks: Disks
    has_devices: bool  # only root can attach them
    cleanup: ExitStack


@contextmanager
def stage(name: str) -> Iterator[Stage]:
    """Confines this process, starts a control plane, and leaves nothing behind however it ends."""
    has_devices = confine()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=f"lvp-{name}-")))
        plane = ControlPlane(folder / "plane")
        cleanup.callback(plane.close)
        disks = Disks(folder / "images")
        cleanup.callback(disks.close)
        yield Stage(folder, plane, Cluster(plane.api), disks, has_devices, cleanup)
