"""The guest as a Node of the cluster, and the steps that all tests of a file take together."""

import itertools
import os
import threading
import time

from common.contract import names
from common.kube.resources import LEASES, NODES
from lab.cluster import Cluster
from lab.guest.agent import PERIOD, GuestAgent
from lab.guest.channels import TIMEOUT
from lab.guest.machine import FREE_SLOTS, Machine
from lab.wait import until
from tests.agent.pv_history import PvHistory
from tests.drives.write_limits import WriteLimits

PATIENCE = float(os.environ.get("DRIVES_PATIENCE", 600))  # The seconds after which a wait has failed.


class GuestNode:
    def __init__(self, name, folder, plane, image, agent_disk):
        self.name = name
        self.cluster, self.kubeconfig = Cluster(plane.api), plane.kubeconfig
        self.proxy = WriteLimits(plane)
        self.machine = Machine(folder, image, agent_disk, self.proxy.server_port)
        self.agent = GuestAgent(self.machine, plane, name)
        self.classes = {}
        self.keys = {}  # The rest of the config.
        self.has_smartctl = False  # Running it for every drive in every period would keep the emulated CPUs busy.
        self.history = PvHistory(plane.api, f"{names.NODE}={name}")
        self.targets = itertools.count()
        self._slots = list(FREE_SLOTS)
        self._lock = threading.Lock()
        self._markers = itertools.count()
        self._marking = threading.Lock()
        self._marker_begun = 0.0
        self.cluster.add_node(name)
        self._marker_folder = self.add_class(f"{name}-markers")["hostDir"]

    def add_class(self, name, **settings):
        self.cluster.add_class(name)
        self.classes[name] = {"hostDir": f"/mnt/{name}", **settings}
        return self.classes[name]

    def slots(self, count):
        """PCI slots that are next to each other, so that a change among them renames no other test's drives."""
        with self._lock:
            assert len(self._slots) >= count, "the guest has no more PCI slots; use SCSI disks, or another file"
            return [self._slots.pop(0) for _ in range(count)]

    def settle(self):
        """Returns when the agent has had time to act on all that happened before, however slow the guest is.

        It has then published two new mounts, one before and one after each drive was due to be read again.
        """
        self._publish_marker()
        time.sleep(PERIOD)
        self._publish_marker()

    def boot(self):
        self.machine.power_on()
        self.machine.run("mkdir -p " + " ".join(settings["hostDir"] for settings in self.classes.values()))
        if not self.has_smartctl:
            self.machine.run("busybox mount --bind /dev/null $(command -v smartctl)")

    def start_agent(self):
        self.agent.start(self.classes, self.keys)
        self.settle()

    def power_off(self):
        self.settle()
        self.machine.power_off()

    def cut_power(self):
        self.machine.cut_power()
        self.proxy.allowed.clear()

    def reinstall(self):
        """A new system disk, and a new Node of the old name. In a cluster, the Lease goes with the Node."""
        self.machine.reinstall()
        self.cluster.delete(NODES, self.name)
        self.cluster.delete(LEASES, f"local-volume-provisioner-{self.name}", "default")
        self.cluster.add_node(self.name)

    def close(self):
        self.machine.close()
        self.proxy.close()
        self.history.close()

    def _publish_marker(self):
        """Tests that ask at about the same time share one marker, as long as it was begun after they asked."""
        asked = time.monotonic()
        with self._marking:
            if self._marker_begun > asked:
                return
            begun, path = time.monotonic(), f"{self._marker_folder}/{next(self._markers)}"
            self.machine.run(f"busybox mkdir {path}; busybox mount -t tmpfs -o size=1m tmpfs {path}")
            until(lambda: any(pv.path == path for pv in self.history), f"the agent to publish {path}", TIMEOUT, 0.2)
            self.machine.run(f"busybox umount -l {path}; busybox rmdir {path}")
            self._marker_begun = begun
