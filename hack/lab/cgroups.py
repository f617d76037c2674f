"""A cgroup subtree for one kubelet, which sees it as the whole machine's."""

import os
import subprocess
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lab.wait import until

ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hierarchy:
    mount_point: Path
    controllers: str  # as in /proc/self/cgroup; empty for version 2
    subtree: Path


def _hierarchies(name: str) -> list[Hierarchy]:
    if (ROOT / "cgroup.controllers").exists():
        # In version 2, a group with processes in it, such as the caller's, cannot hand controllers down.
        return [Hierarchy(ROOT, "", ROOT / name)]
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        mount_point = ROOT / (controllers.removeprefix("name=") or "unified")
        if mount_point.is_dir():
            # Below the caller's group, so that its limits still apply. In a container, the mount starts there.
            parent = mount_point / own.lstrip("/")
            found.append(Hierarchy(mount_point, controllers, (parent if parent.is_dir() else mount_point) / name))
    return found


def _hand_down_controllers(group: Path) -> None:
    for controller in (group / "cgroup.controllers").read_text().split():
        with suppress(OSError):  # the kubelet names any that it cannot do without
            (group / "cgroup.subtree_control").write_text(f"+{controller}")


class Cgroups:
    def __init__(self) -> None:
        self._hierarchies = _hierarchies(f"kubelet-lab-{uuid.uuid4().hex[:8]}")
        self._unified = [hierarchy.mount_point for hierarchy in self._hierarchies] == [ROOT]

    def create(self) -> None:
        if self._unified:
            _hand_down_controllers(ROOT)
        for hierarchy in self._hierarchies:
            hierarchy.subtree.mkdir()
            if "cpuset" in hierarchy.controllers:  # a new one has no CPUs, and so takes no process
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (hierarchy.subtree / setting).write_text((hierarchy.subtree.parent / setting).read_text())

    def join(self) -> None:
        for hierarchy in self._hierarchies:
            (hierarchy.subtree / "cgroup.procs").write_text("0")

    def mount(self) -> None:
        """Call it after `join`, in new cgroup and mount namespaces, with nothing mounted on ROOT."""
        if not self._unified:
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", ROOT], check=True)
        for hierarchy in self._hierarchies:
            hierarchy.mount_point.mkdir(exist_ok=True)
            options = hierarchy.controllers.replace("name=", "none,name=")
            kind = ["cgroup", "-o", options] if options else ["cgroup2"]
            subprocess.run(["mount", "-t", *kind, "cgroup", hierarchy.mount_point], check=True)
            if "," in hierarchy.controllers:
                for controller in hierarchy.controllers.split(","):
                    (ROOT / controller).symlink_to(hierarchy.controllers)
        if self._unified:
            (ROOT / "system").mkdir()
            (ROOT / "system/cgroup.procs").write_text("0")
            _hand_down_controllers(ROOT)

    def remove(self) -> None:
        until(self._try_to_remove, "the node's cgroups to empty")

    def _try_to_remove(self) -> bool:
        for hierarchy in self._hierarchies:
            for group, _, _ in os.walk(hierarchy.subtree, topdown=False):
                with suppress(OSError):  # busy until its last process has ended
                    os.rmdir(group)
        return not any(hierarchy.subtree.exists() for hierarchy in self._hierarchies)
