"""A long wipe keeps to its rate and priority, and goes on after a restart only if nothing else has written."""

import mmap
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from agent.destroy.device import DeviceWiper
from agent.destroy.neighbours import Neighbours
from agent.destroy.sweep import SweepSettings
from agent.host.contents import DIRECT
from agent.host.identify import open_volume
from agent.host.sysfs import Sysfs, attribute
from agent.ledger.locks import CheckpointFile
from agent.model.wipe import BuiltIn, Stopped
from lab.wait import until
from tests.agent.rig import MIB, is_empty, write_behind, write_canary
from tests.agent.sleepless_clock import SleeplessClock

pytestmark = pytest.mark.slow

SIZE = 24 * MIB
CLEANERS = [None, BuiltIn("blkdiscard.sh"), BuiltIn("dd_zero.sh", 1), BuiltIn("dd_zero.sh", 2), BuiltIn("shred.sh", 1)]


class Wipe:
    def __init__(self, device, folder, cleaner):
        (folder / "locks").mkdir()
        device.write_bytes(b"\x01" * SIZE)
        self.device, self.cleaner, self.checkpoints = device, cleaner, CheckpointFile(folder, "it")

    def run(self, stop_at=2, release="first"):
        """The share that was done when it began, and the seconds that it took at 1 MiB each."""
        shares, clock = [], SleeplessClock()

        def tick(share):
            shares.extend([share] if share is not None else [])
            if share and share >= stop_at:
                raise Stopped("by the test")

        settings = SweepSettings(rate=MIB, checkpoints=self.checkpoints, wipe=release, clock=clock)
        with open_volume(str(self.device), os.O_RDWR | os.O_EXCL | DIRECT) as (descriptor, volume):
            DeviceWiper(descriptor, volume, tick, settings).wipe(self.cleaner)
        return shares[0], round(clock.time)

    def interrupt(self, at=0.75):
        with pytest.raises(Stopped):
            self.run(at)


@pytest.fixture(params=["offers-commands", "plain"])
def device(request, disks, tmp_path):
    plain = request.param == "plain"
    return disks.device(SIZE, folder=disks.mount("ramfs", tmp_path / "ramfs", "ramfs") if plain else None)


@pytest.mark.parametrize("cleaner", CLEANERS, ids=str)
def test_it_goes_on_from_its_checkpoint_at_its_rate(device, tmp_path, cleaner):
    wipe = Wipe(device, tmp_path, cleaner)
    wipe.interrupt(0.3)
    wipe.interrupt(0.75)
    began_at, seconds = wipe.run()
    passes = 2 if cleaner in CLEANERS[-2:] else 1
    assert 0.6 < began_at <= 0.75
    assert seconds == round((1 - began_at) * passes * SIZE / MIB)
    assert is_empty(device)
    assert wipe.checkpoints.read() is None


@pytest.mark.parametrize("since", ["a write", "a write in the page cache", "another release"])
def test_it_begins_again_after(device, tmp_path, since):
    wipe = Wipe(device, tmp_path, None)
    wipe.interrupt()
    if since == "a write":
        write_canary(device)
    with device.open("r+b", buffering=0) as still_open:
        still_open.seek(5 * MIB)
        still_open.write(b"late" if "cache" in since else b"")
        assert wipe.run(release="second" if since == "another release" else "first")[0] == 0
    assert is_empty(device)


@pytest.mark.parametrize("cleaner", [None, BuiltIn("dd_zero.sh", 1)], ids=str)
def test_a_write_that_the_kernel_did_not_count_is_wiped_too(device, tmp_path, cleaner):
    wipe = Wipe(device, tmp_path, cleaner)
    wipe.interrupt()
    write_behind(device, 5 * MIB + 512, b"late")
    assert wipe.run()[0] == 0
    assert is_empty(device)


def test_the_agent_wipes_at_low_priority_and_goes_on_after_a_kill(rig):
    rig.configure(wipeRate="2Mi", blockCleanerCommand=["/scripts/dd_zero.sh"])
    path = rig.link()
    rig.start()
    rig.release(pv := rig.use(path))
    until(lambda: list(rig.host.state_dir.glob("locks/*.checkpoint")), "a checkpoint")
    threads = [task.name for task in Path(f"/proc/{rig.agent.child.pid}/task").iterdir()]
    priorities = subprocess.run(["ionice", "-p", *threads], capture_output=True, text=True).stdout.splitlines()
    assert priorities.count("best-effort: prio 7") == 1
    rig.agent.kill()
    rig.start()
    rig.offered(path, after=pv)
    assert "goes on from its checkpoint" in rig.agent.log()
    assert is_empty(path)


class SlowDriveClock(SleeplessClock):
    """Each look at it takes a quarter of a second, so that a small wipe lasts long. It adds up the pauses."""

    paused = 0.0

    def monotonic(self):
        self.time += 0.25
        return self.time

    def sleep(self, seconds):
        self.paused += seconds


@pytest.mark.parametrize(("neighbour", "yields"), [("busy", True), ("idle", False), ("being wiped", False)])
def test_it_yields_only_to_a_busy_volume_of_the_same_drive(disks, tmp_path, neighbour, yields):
    (tmp_path / "locks").mkdir()
    own, other = disks.partitions(disks.device(2 * SIZE + MIB), SIZE, SIZE)
    own.write_bytes(b"\x01" * SIZE)
    device, clock = Sysfs().by_number(other.stat().st_rdev), SlowDriveClock()

    def busy_milliseconds():
        return int(attribute(device.folder, "stat").split()[9])

    def tick(share):
        until_then = busy_milliseconds() + 100 * (neighbour != "idle" and share is not None)
        while busy_milliseconds() < until_then:
            with open_volume(str(other), os.O_RDWR | DIRECT) as (descriptor, _), mmap.mmap(-1, 4 * MIB) as zeroes:
                os.pwrite(descriptor, zeroes, 0)

    wiping = Neighbours(device, tmp_path, clock).announced() if neighbour == "being wiped" else nullcontext()
    with wiping, open_volume(str(own), os.O_RDWR | os.O_EXCL | DIRECT) as (descriptor, volume):
        settings = SweepSettings(state_dir=tmp_path, clock=clock)
        DeviceWiper(descriptor, volume, tick, settings).wipe(BuiltIn("dd_zero.sh", 3))
    assert (clock.paused > 0, is_empty(own)) == (yields, True)
