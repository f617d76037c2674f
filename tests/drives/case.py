"""One test's part of the guest: a class, its folder and its drives, and what operators and tenants do with them."""

import itertools
import time
import zlib

import pytest

from common.kube.resources import VOLUMES
from lab.guest.drives import Nvme, Scsi, Virtio
from lab.guest.machine import SCSI_SLOT
from lab.guest.medium import Medium
from lab.wait import until
from tests.drives.node import PATIENCE, GuestNode

MIB = 1 << 20
SECRET = "a-tenants-secret"
MIDDLE = 5 * MIB  # A look at the ends of a device does not find what is here.


def thorough(*values):
    """A variant that CI has no time for. Another of the same test runs there."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def is_zero(medium):
    return medium.read(0, medium.size) == bytes(medium.size)


def on_offer(pv):
    return not pv.claim and not pv.deleting


class Case:
    def __init__(self, node, lockstep, number):
        self.node, self.machine, self.cluster = node, node.machine, node.cluster
        self.run, self.settle, self.together = node.machine.run, node.settle, lockstep.together
        self.name = f"{node.name}-{number}"
        self.word = f"case{number}"  # A name for the things that the test makes in the guest.
        # A volume may be taken for a missing one of the same size, so no two tests have the same.
        self.size = (8 + number) * MIB
        self.settings = node.add_class(self.name)
        self.folder = self.settings["hostDir"]
        self.error = None
        self._number = number
        # Files share a control plane, where a drive with the marks of another node's PV counts as that PV's disk.
        self._batch = zlib.crc32(node.name.encode()) & 0xFFFF
        self._counter = itertools.count(1)

    # The steps that all tests of a file take together. Each test starts with the guest off.

    def boot(self):
        self.together(GuestNode.boot)

    def start_agent(self):
        self.together(GuestNode.start_agent)

    def power_off(self):
        self.together(GuestNode.power_off)

    def cut_power(self):
        self.together(GuestNode.cut_power)

    def reinstall(self):
        self.together(GuestNode.reinstall)

    # Drives.

    def serial(self):
        return f"S{self._batch:04X}N{self._number}X{next(self._counter)}X"

    def world_wide_name(self):
        return 0x5000C500_00000000 + (self._batch << 24) + (self._number << 16) + next(self._counter)

    def plug(self, kind, size=0, **fields):
        """A "virtio", "scsi" or "nvme" drive. Unless `fields` say otherwise it has a serial, and if SCSI a WWN."""
        usual = {"medium": Medium(size or self.size), "serial": self.serial()}
        if kind == "scsi":
            usual |= {"slot": SCSI_SLOT, "target": next(self.node.targets), "wwn": self.world_wide_name()}
        elif "slot" not in fields:
            usual["slot"] = self.node.slots(1)[0]
        drive = {"virtio": Virtio, "scsi": Scsi, "nvme": Nvme}[kind](**usual | fields)
        self.machine.plug(drive)
        return drive

    def second_path(self, disk):
        return self.plug("scsi", medium=disk.medium, serial=disk.serial, wwn=disk.wwn)

    # What an operator does on the node.

    def select_by_rule(self, **rule):
        """Before the agent starts, gives the class a rule that takes every drive of this test's size."""
        size = str(self.size)
        self.settings["deviceSelector"] = {"minSize": size, "maxSize": size, "settleTime": "1s", **rule}

    def link(self, target, name="a"):
        self.run(f"ln -sfn {target} {self.folder}/{name}; sync {self.folder}")
        return f"{self.folder}/{name}"

    def mount(self, device, kind="ext4", point=""):
        """Formats it, and mounts it now and at each boot."""
        point = point or f"{self.folder}/a"
        self.run(f"""
            mkfs.{kind} -q {device}
            mkdir -p {point}
            mount -t {kind} {device} {point}
            echo UUID=$(blkid -p -o value -s UUID {device}) {point} {kind} defaults >>/etc/fstab
            sync /etc/fstab {point}/..
        """)
        return point

    # What a tenant does.

    def write(self, path, text=SECRET, at=MIDDLE):
        """Durably, into a folder's file or at that offset of a device."""
        self.run(f"""
            if [ -d {path} ]; then printf %s {text} >{path}/secret; sync {path}/secret {path}
            else printf %s {text} | dd of={path} bs=512 seek={at // 512} conv=sync,fsync,nocreat status=none; fi
        """)

    def read(self, path):
        """What `write` left there. It gives nothing if the path leads nowhere, as it does while a link is changed."""
        return self.run(f"""
            if [ -b {path} ]; then
                told=$(dd if={path} bs=4096 skip={MIDDLE // 4096} count=1 iflag=direct status=none 2>&1 >&3) ||
                    case $told in *"No such file or directory") ;; *) echo "$told" >&2; exit 1 ;; esac
            elif [ -e {path}/secret ]; then cat {path}/secret; fi 3>&1
        """)[:512].rstrip("\0")

    def bind(self, pv):
        claim = f"{self.name}-{next(self._counter)}"
        self.cluster.add_claim(claim, self.name, pv.mode, pv.name)
        self.wait(lambda: self.cluster.claim_phase(claim) == "Bound", f"{claim} to bind")
        return self.now(pv)

    def use(self, path="", text=SECRET):
        """Claims the PV at that path, or any on offer, and writes to it."""
        pv = self.bind(self.offered(path))
        self.write(pv.path, text)
        return pv

    def release(self, pv):
        self.cluster.release(pv.claim.name)
        self.wait(lambda: not (now := self.now(pv)) or now.released, f"{pv.name} to be released")

    # PVs.

    def set_policy(self, pv, policy):
        self.cluster.api.patch(VOLUMES, pv.name, {"spec": {"persistentVolumeReclaimPolicy": policy}})

    def abandon(self, pv):
        """Releases it under Retain and deletes it, which leaves its data on the drive."""
        self.set_policy(pv, "Retain")
        self.release(pv)
        self.cluster.delete(VOLUMES, pv.name)
        self.wait(lambda: not self.now(pv), f"{pv.name} to go")

    def now(self, pv):
        """That very PV as it is now, unless it is gone."""
        return now if (now := self.cluster.volume(pv.name)) and now.uid == pv.uid else None

    def volumes(self):
        found = (self.cluster.volume(name) for name in sorted({pv.name for pv in self.history()}))
        return [pv for pv in found if pv]

    def history(self):
        return [pv for pv in self.node.history if pv.storage_class == self.name]

    def offers_since(self, pv):
        """The paths that have been on offer, however briefly, since the PV was in that state."""
        return {later.path for later in self.history() if later.version > pv.version and on_offer(later)}

    def wait(self, check, what):
        def gently():
            """The slower the guest answers, the less often it is asked, so that waiting does not starve the agent."""
            began = time.monotonic()
            if not (found := check()):
                time.sleep(3 * (time.monotonic() - began))
            return found

        return until(gently, what, PATIENCE, 1)

    def find(self, condition, what):
        return self.wait(lambda: next(filter(condition, self.volumes()), None), what)

    def offered(self, path=""):
        return self.find(lambda pv: on_offer(pv) and path in ("", pv.path), f"{path or 'a PV'} to be offered")

    def held_and_never_offered(self, used, unused_paths=()):
        """The held PV that has the data which was written through `used`. Only `unused_paths` may be on offer."""

        def wrongly_offered():
            return self.offers_since(used).difference(unused_paths)

        self.wait(lambda: wrongly_offered() or any(pv.held for pv in self.volumes()), "a PV to be held")
        assert not wrongly_offered(), "a used volume was offered"
        held = self.find(lambda pv: pv.held and pv.released, "a PV to be held")
        assert self.read(held.path) == SECRET
        return held

    def health(self, pv, *codes):
        """Waits until its health is one of those, where "" is healthy."""
        found = self.find(lambda now: now.uid == pv.uid and now.health.code in codes, f"the health {codes}")
        return found.health

    def recycled(self, pv):
        """Releases it, and waits until its path is offered again without the data."""
        self.release(pv)
        fresh = self.offered(pv.path)
        assert self.read(fresh.path) == ""
        return fresh

    def describe(self):
        lines = (
            f"{pv.name} {pv.path} {pv.phase} {pv.claim or '-'} {' | '.join(filter(None, said))}"
            for pv in self.history()
            for said in [(str(pv.health), str(pv.status), pv.held)]
        )
        return "\n".join(line for line, _ in itertools.groupby(lines))
