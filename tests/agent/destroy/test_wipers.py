"""The wipers, on real devices and filesystems."""

import errno
import os
import resource
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import pytest
from inotify_simple import INotify, flags

from agent.destroy import device as device_module
from agent.destroy.attempt import WipeAttempt, wipe_volume
from agent.destroy.checks import the_recorded_volume
from agent.destroy.device import DeviceWiper
from agent.destroy.sweep import SweepSettings
from agent.host import contents, mounts, tree_walk
from agent.host.contents import DIRECT, is_blank
from agent.host.identify import open_volume
from agent.model.wipe import BuiltIn, Refused, Stopped, WipeError
from agent.operations import Operations
from agent.volumes.wipes import Wipes
from common.contract import names
from common.contract.volume import ClaimRef
from common.kube.resources import VOLUMES
from lab.wait import until
from tests.agent.rig import MIB, has_canary, is_empty, wipe_request, write_canary
from tests.agent.sleepless_clock import SleeplessClock

SIZE = 20 * MIB + 512


def quiet(progress):
    return None


@contextmanager
def opened(path):
    with open_volume(str(path), os.O_RDWR | os.O_EXCL | DIRECT) as pair:
        yield pair


def wipe(path, command=None, tick=quiet):
    with opened(path) as (descriptor, disk):
        return wipe_volume(descriptor, disk, BuiltIn.parse(command) if command else None, tick)


def identity(path):
    with open_volume(str(path)) as (_, disk):
        return disk.identity


@pytest.fixture
def dirty(disks):
    device = disks.device(SIZE)
    device.write_bytes(b"\x01" * SIZE)
    return device


@pytest.mark.parametrize(
    ("command", "level"),
    [
        (None, "zeroed"),
        (["/scripts/blkdiscard.sh"], "discarded"),
        (["/scripts/dd_zero.sh"], "zeroed"),
        (["/scripts/dd_zero.sh", "2"], "zeroed"),
        (["/scripts/shred.sh"], "shredded"),
    ],
)
def test_a_full_wipe_leaves_only_zeroes(dirty, command, level):
    progress = []
    assert wipe(dirty, command, progress.append) == level
    assert is_empty(dirty)
    shares = [share for share in progress if share is not None]
    assert shares == sorted(shares)


def test_quick_reset_discards_the_whole_device_but_claims_only_the_signatures(disks):
    write_canary(device := disks.filesystem(128 * MIB, "btrfs"))
    assert wipe(device, ["/scripts/quick_reset.sh"]) == "signatures"
    assert is_empty(device)


def test_quick_reset_erases_cephs_labels_where_there_is_no_discard(disks, tmp_path):
    device = disks.device(11 << 30, folder=disks.mount("ramfs", tmp_path / "ramfs", "ramfs"))
    write_canary(device)
    with device.open("r+b", buffering=0) as file:
        for offset in (1 << 30, 10 << 30):
            os.pwrite(file.fileno(), b"bluestore block device\n", offset)
    assert not is_blank(str(device), (identity(device),))
    assert wipe(device, ["/scripts/quick_reset.sh"]) == "signatures"
    assert (is_blank(str(device), (identity(device),)), has_canary(device)) == (True, True)


@pytest.mark.parametrize("command", [["/scripts/dd_zero.sh"], ["/scripts/shred.sh", "0"]])
def test_an_overwrite_leaves_the_blocks_mapped(disks, tmp_path, command):
    backing = disks.mount(disks.filesystem(64 * MIB), tmp_path / "backing")
    assert wipe(disks.device(SIZE, folder=backing), command) == "zeroed"
    assert next(backing.glob("*.img")).stat().st_blocks * 512 >= SIZE


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_helpers_that_custom_cleaners_source(dirty, tmp_path, pytestconfig, shell):
    def run(call, **variables):
        script = f". {pytestconfig.rootpath}/deploy/image/scripts/common.sh; {call}; echo went on"
        done = subprocess.run([shell, "-euc", script], env=os.environ | variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    both = {"LOCAL_PV_BLKDEVICE": str(dirty), "LOCAL_PV_FILESYSTEM": str(tmp_path)}
    assert run("validateBlockDevice; validateFilesystem", **both) == (0, "went on\n")
    assert run("errorExit no such key") == (1, "no such key\n")
    assert [run(call)[0] for call in ("validateBlockDevice", "validateFilesystem")] == [1, 1]
    assert "no block device" in run("validateBlockDevice", LOCAL_PV_BLKDEVICE=str(tmp_path))[1]


def test_a_device_with_no_discard_is_written_over(disks, tmp_path):
    device = disks.device(SIZE, folder=disks.mount("ramfs", tmp_path / "ramfs", "ramfs"))
    for command in (None, ["/scripts/blkdiscard.sh"]):
        device.write_bytes(b"\x01" * SIZE)
        assert wipe(device, command) == "zeroed"
        assert is_empty(device)


@pytest.mark.parametrize("cleaner", [None, BuiltIn("blkdiscard.sh")])
def test_a_discard_that_does_not_zero_is_not_believed(disks, cleaner):
    class Deaf(DeviceWiper):
        """Loop devices keep their word, so this one is made to ignore both commands."""

        def discard(self, offset, length):
            return None

        write_zeroes_command = zero_in_place = discard

    device = disks.device(SIZE)
    write_canary(device)  # so little data that random samples would miss it
    with opened(device) as (descriptor, disk):
        assert Deaf(descriptor, disk, quiet).wipe(cleaner) == "zeroed"
    assert is_empty(device)


def test_a_discard_that_skips_the_chunks_between_two_commands_is_not_believed(disks, monkeypatch):
    chunk = 48 * 1024

    class Thin(DeviceWiper):
        """As a thin volume does, it drops only the chunks that one command covers whole."""

        def discard(self, offset, length):
            start, end = -(-offset // chunk) * chunk, (offset + length) // chunk * chunk
            super().discard(start, end - start)

    monkeypatch.setattr(device_module, "COMMAND_STEP", 8 * MIB)
    monkeypatch.setattr(contents, "SAMPLES", 1)  # as sparse as they are on a real disk
    (device := disks.device(12 * MIB)).write_bytes(b"\x01" * 12 * MIB)
    with opened(device) as (descriptor, disk):
        assert Thin(descriptor, disk, quiet).wipe(BuiltIn("blkdiscard.sh")) == "zeroed"
    assert is_empty(device)


def test_a_device_that_rejects_the_commands_that_it_offers_is_written_over(dirty):
    class Boastful(DeviceWiper):
        def discard(self, offset, length):
            raise OSError(errno.EREMOTEIO, "Remote I/O error")

        write_zeroes_command = zero_in_place = discard

    with opened(dirty) as (descriptor, disk):
        assert Boastful(descriptor, disk, quiet).wipe(None) == "zeroed"
    assert is_empty(dirty)


@pytest.mark.parametrize("speed", ["quick", "slow"])
@pytest.mark.parametrize("discard", ["zeroes", "leaves ones", "keeps a page"])
def test_the_default_wipe_takes_the_quicker_way_to_zeroes_and_deallocates(disks, tmp_path, monkeypatch, speed, discard):
    class Nvme(DeviceWiper):
        """As under Linux 6.1, its write-zeroes leaves the blocks allocated."""

        zeroed = 0

        def write_zeroes_command(self, offset, length):
            clock.time += speed == "slow"
            self.zeroed += length
            self._fill(offset, length, b"\0")

        def discard(self, offset, length):
            if discard == "leaves ones":
                self._fill(offset, length, b"\xff")
            else:
                kept = 4096 if discard == "keeps a page" and offset == 8 * MIB else 0
                super().discard(offset + kept, length - kept)

    monkeypatch.setattr(device_module, "TIMED_STRETCH", MIB)
    monkeypatch.setattr(device_module, "COMMAND_STEP", 2 * MIB)
    clock, backing = SleeplessClock(), disks.tmpfs(tmp_path / "backing", 64 * MIB)
    (device := disks.device(SIZE, folder=backing)).write_bytes(b"\x01" * SIZE)
    with opened(device) as (descriptor, disk):
        wiper = Nvme(descriptor, disk, quiet, SweepSettings(clock=clock))
        assert wiper.wipe(None) == "zeroed"
    if discard != "leaves ones":
        assert next(backing.glob("*.img")).stat().st_blocks * 512 <= 4096 + 2 * MIB * (discard == "keeps a page")
        assert (wiper.zeroed < 4 * MIB) is (speed == "slow")
    assert is_empty(device)


@pytest.mark.parametrize(("seconds", "rate", "longest"), [(0, 0, 64), (1, 0, 2), (0, 16 * MIB, 2)])
def test_steps_grow_only_while_they_are_quick_and_have_no_rate(disks, monkeypatch, seconds, rate, longest):
    class Timed(DeviceWiper):
        def discard(self, offset, length):
            steps.append((offset, length))
            super().discard(offset, length)

    monkeypatch.setattr(device_module, "COMMAND_STEP", 2 * MIB)
    clock, steps = SleeplessClock(), []
    monkeypatch.setattr(clock, "monotonic", lambda: float(seconds * len(steps)))
    (device := disks.device(192 * MIB + 512)).write_bytes(b"\x01" * 192 * MIB)
    with opened(device) as (descriptor, disk):
        wiper = Timed(descriptor, disk, lambda _: None, SweepSettings(clock=clock, rate=rate))
        monkeypatch.setattr(wiper._sweeper, "_pause", lambda *_: None)
        assert wiper.wipe(None) == "zeroed"
    assert max(length for _, length in steps) // MIB == longest
    assert is_empty(device)


def test_a_device_wipe_can_be_stopped(dirty):
    def stop(progress):
        if progress:
            raise Stopped

    with pytest.raises(Stopped):
        wipe(dirty, ["/scripts/dd_zero.sh", "2"], stop)
    assert dirty.read_bytes()[-1] == 1


@pytest.mark.parametrize(
    ("offset", "data", "blank"),
    [
        (0, b"", True),
        (MIB - 1, b"x", False),
        (79 * MIB, b"x", False),
        (5 * MIB, b"x", True),
        (2 * MIB, b"SKUL\xba\xbe", False),
    ],
)
def test_what_a_blank_device_is(disks, offset, data, blank):
    with (device := disks.device(80 * MIB)).open("r+b") as file:
        file.seek(offset)
        file.write(data)
    assert is_blank(str(device), (identity(device),)) is blank


def test_what_a_blank_filesystem_is(disks, tmp_path):
    path = disks.mount(disks.filesystem(), tmp_path / "m")
    assert is_blank(str(path), (identity(path),))
    (path / "lost+found" / "#12").touch()
    assert not is_blank(str(path), (identity(path),))


@pytest.mark.parametrize(("kind", "size"), [("ext4", 32), ("xfs", 300), ("btrfs", 128)])
def test_nothing_that_a_tenant_leaves_stops_or_steers_the_wipe(disks, tmp_path, kind, size):
    device = disks.filesystem(size * MIB, kind)
    root = disks.mount(device, tmp_path / "m", kind)
    before = identity(root)
    (outside := tmp_path / "outside").mkdir()
    write_canary(outside)
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    (root / os.fsdecode(b"-rf \n\xff")).touch()
    os.mkfifo(root / "pipe")
    os.mknod(root / "device", 0o20600, os.makedev(1, 3))
    os.setxattr(root, "user.secret", b"x")
    for name in ("closed", "frozen", "appending", "lost+found"):
        (root / name / "sub").mkdir(parents=True)
        (root / name / "file").write_text("x")
    os.chmod(root / "closed", 0)
    subprocess.run(["chattr", "-R", "+i", root / "frozen"], check=True)
    subprocess.run(["chattr", "-R", "+a", root / "appending"], check=True)
    if kind == "btrfs":
        for command in ("create v", "create v/inner", "snapshot -r v v/inner/snapshot"):
            subprocess.run(["btrfs", "-q", "subvolume", *command.split()], cwd=root, check=True)
            (root / "v" / "file").write_text("x")
    subprocess.run(["chattr", "+i", root], check=True)

    assert wipe(root) == "files"
    assert (list(root.iterdir()), os.listxattr(root)) == ([], [])
    assert has_canary(outside)
    (root / "writable-again").touch()
    disks.unmount(root)
    assert identity(disks.mount(device, tmp_path / "elsewhere", kind)) == before


def test_a_full_filesystem_is_wiped(disks, tmp_path):
    root = disks.mount(disks.filesystem(8 * MIB), tmp_path / "m")
    with pytest.raises(OSError, match="No space"):
        for number in range(100_000):
            (root / str(number)).mkdir()
    assert wipe(root) == "files"
    assert is_empty(root)


def test_depth_costs_no_descriptors(disks, tmp_path):
    root = disks.tmpfs(tmp_path / "m")
    folder = os.open(root, os.O_RDONLY)
    for _ in range(5000):
        os.mkdir("d", dir_fd=folder)
        os.mkdir("sibling", dir_fd=folder)
        deeper = os.open("d", os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        folder = deeper
    os.close(folder)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 64, limits[1]))
    try:
        wipe(root)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert is_empty(root)


def test_a_wide_folder_is_not_read_again_for_each_deep_tree_in_it(disks, tmp_path, monkeypatch):
    """An ext4 folder never shrinks, so each reading would pass over all its emptied blocks."""
    root = disks.mount(disks.filesystem(64 * MIB), tmp_path / "m")
    chain = ["d"] * (tree_walk.OPEN_FOLDERS + 2)
    wide = root.joinpath(*chain)
    for number in range(60):
        wide.joinpath(f"{number:0200}", *chain).mkdir(parents=True)
    status, readings, scandir = wide.stat(), [], os.scandir

    def counted(descriptor):
        readings.append(os.path.samestat(os.stat(descriptor), status))
        return scandir(descriptor)

    monkeypatch.setattr(os, "scandir", counted)
    assert wipe(root) == "files"
    assert sum(readings) == 1


def crowd_with_attributes(folder):
    for number in range(600):
        os.setxattr(folder, f"user.{number:0240}", b"secret")


def test_more_attributes_than_the_kernel_will_list(disks, tmp_path):
    crowd_with_attributes(xfs := disks.mount(disks.filesystem(300 * MIB, "xfs"), tmp_path / "xfs", "xfs"))
    assert wipe(xfs) == "files"
    assert os.listxattr(xfs) == []

    crowd_with_attributes(btrfs := disks.mount(disks.filesystem(128 * MIB, "btrfs"), tmp_path / "btrfs", "btrfs"))
    with pytest.raises(WipeError, match="more extended attributes than can be listed"):
        wipe(btrfs)


def test_a_custom_cleaner_leaves_no_attributes_on_the_top_folder(rig):
    rig.configure(filesystemCleanerCommand=["sh", "-c", 'rm "$LOCAL_PV_FILESYSTEM/secret"'])
    path = rig.mount(kind="ext4")
    rig.start()
    used = rig.use(path)
    os.setxattr(path, "user.secret", b"x")
    rig.release(used)
    rig.offered(path, after=used)
    assert os.listxattr(path) == []


def test_a_name_that_is_not_text_reaches_the_pv_escaped(rig):
    """The server would store something else, which the agent would then correct for ever."""
    path = rig.mount()
    rig.start()
    used = rig.use(path)
    rig.disks.tmpfs(path / os.fsdecode(b"a\xff\x1b"))
    rig.release(used)
    said = rig.says(path, "another mount")
    assert r'a\udcff\x1b" is' in said.annotations[names.STATUS]
    rig.unchanged(said)


@pytest.fixture
def refused(dirty):
    """A request for a PV that does not exist."""
    path = str(dirty)
    return wipe_request(identity=identity(dirty), kind="Block", folder="/dev", path=path, host_path=path)


def test_a_refusal_does_not_open_the_device_for_writing(cluster, refused, tmp_path):
    """On a real node udev answers that with an event, and the agent answers the event with another try."""
    with INotify() as watch:
        watch.add_watch(refused.path, flags.CLOSE_WRITE)
        with pytest.raises(Refused, match="no longer released"):
            WipeAttempt(refused, cluster.api, tmp_path).perform()
        assert watch.read(timeout=0) == []


def test_no_wipe_begins_under_a_pv_that_has_lost_the_agents_label(rig, dirty, tmp_path):
    path = rig.link("a", dirty)
    pv = rig.upstream_pv(rig.node, path, claimRef=ClaimRef("a", "b", "c").encode())
    place = {"folder": str(rig.folder), "path": str(path), "host_path": str(path)}
    request = wipe_request(pv_name=pv.name, pv_uid=pv.uid, identity=identity(path), kind="Block", **place)
    with pytest.raises(Refused, match="lost the agent's label"):
        WipeAttempt(request, rig.api, tmp_path).perform()
    assert dirty.read_bytes() == b"\x01" * SIZE


def test_no_wipe_begins_under_a_pv_that_has_just_got_an_old_token(rig, dirty, tmp_path):
    path = rig.link("a", dirty)
    pv = rig.upstream_pv(rig.node, path, claimRef=ClaimRef("a", "b", "c").encode())
    old = {"labels": {names.NODE: rig.node}, "annotations": {names.LAST_CLAIM: "c/old"}}
    rig.api.patch(VOLUMES, pv.name, {"metadata": old})
    place = {"folder": str(rig.folder), "path": str(path), "host_path": str(path)}
    request = wipe_request(pv_name=pv.name, pv_uid=pv.uid, identity=identity(path), kind="Block", **place)
    with pytest.raises(Refused, match="changed by a backup or an old manifest"):
        WipeAttempt(replace(request, stamps=("c/new",)), rig.api, tmp_path).perform()
    assert dirty.read_bytes() == b"\x01" * SIZE
    assert WipeAttempt(replace(request, stamps=("c/new", "c/old")), rig.api, tmp_path).perform() == "zeroed"


def test_a_wipe_that_began_is_never_reported_as_not_started(rig, dirty, tmp_path):
    """The check after the cleaner fails in the same way as one before it."""
    path, claim = rig.link("a", dirty), ClaimRef("a", "b", "c")
    pv = rig.upstream_pv(rig.node, path, claimRef=claim.encode())
    rig.api.patch(VOLUMES, pv.name, {"metadata": {"labels": {names.NODE: rig.node}}})
    swap = ("ln", "-sfn", str(rig.disks.device()), str(path))
    place = {"folder": str(rig.folder), "path": str(path), "host_path": str(path)}
    request = wipe_request(pv_name=pv.name, pv_uid=pv.uid, identity=identity(path), kind="Block", command=swap, **place)
    with pytest.raises(WipeError, match="is now loop:") as raised:
        WipeAttempt(request, rig.api, tmp_path).perform()
    assert not isinstance(raised.value, Refused)
    with pytest.raises(Refused, match="is now loop:"):
        WipeAttempt(request, rig.api, tmp_path).perform()


def test_a_retry_that_falls_due_during_a_pass_gets_a_pass_of_its_own(cluster, refused, tmp_path):
    wipes = Wipes(cluster.api, None, operations := Operations(cluster.api.clock, 1), tmp_path, lambda: None)
    wipes.ensure(replace(refused, kind="Filesystem"), None)
    until(lambda: list(wipes.collect()))
    until(lambda: cluster.api.clock.monotonic() > wipes.all()[0].operation.not_before)
    assert (operations.next_retry(), operations.next_retry()) == (0, None)


def test_memory_does_not_grow_with_the_number_of_files(disks, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_walk, "BATCH", 500)
    root = disks.tmpfs(tmp_path / "m")

    def peak(files):
        for number in range(files):
            os.mknod(f"{root}/{number}") if number % 10 else os.mkdir(f"{root}/{number}")
        tracemalloc.start()
        wipe(root)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 2 * peak(3000)


@pytest.mark.parametrize("target", ["folder", "file"])
def test_the_walk_itself_enters_no_mount(disks, tmp_path, target):
    """Even one that appears after the check before the wipe, and is of the same filesystem."""
    disk = disks.tmpfs(tmp_path / "disk")
    root = disks.bind(disk / "volume", tmp_path / "m")
    (disk / "neighbour").mkdir()
    write_canary(disk / "neighbour")
    if target == "folder":
        disks.bind(disk / "neighbour", root / "inside")
    else:
        (root / "inside").touch()
        subprocess.run(["mount", "--bind", disk / "neighbour" / "secret", root / "inside"], check=True)
    with pytest.raises(WipeError, match='"inside" is another mount'):
        wipe(root)
    assert has_canary(disk / "neighbour")


def test_a_path_outside_the_class_folder_is_refused(disks, tmp_path):
    path = disks.tmpfs(tmp_path / "outside")
    request = wipe_request(identity=identity(path), kind="Filesystem", folder=f"{tmp_path}/class", path=str(path))
    with pytest.raises(Refused, match="is outside"), the_recorded_volume(request):
        pytest.fail("it was opened")


def test_the_scripts_run_on_their_own(dirty, disks, tmp_path):
    def run(name, **variables):
        command = [sys.executable, "-m", "agent.destroy.scripts", name]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    write_canary(root := disks.tmpfs(tmp_path / "m"))
    assert "usage: LOCAL_PV_BLKDEVICE" in run("dd_zero.sh").stderr
    assert run("dd_zero.sh", LOCAL_PV_BLKDEVICE=str(root)).returncode == 1
    assert has_canary(root)
    assert run("dd_zero.sh", LOCAL_PV_BLKDEVICE=str(dirty)).returncode == 0
    assert run("fsclean.sh", LOCAL_PV_FILESYSTEM=str(root)).returncode == 0
    assert is_empty(dirty)
    assert is_empty(root)


def test_mountinfo_escapes():
    (mount,) = mounts.parse("36 35 98:0 /a\\040b /mnt/x\\011y\\134 rw shared:1 - ext4 /dev/a\\040-\\040b ro,data=x\n")
    assert (mount.root, mount.point, mount.source) == ("/a b", "/mnt/x\ty\\", "/dev/a - b")
    assert mount.propagates
    assert "ro" in mount.options


def test_a_filesystem_wipe_tells_its_progress(disks, tmp_path):
    root = disks.tmpfs(tmp_path / "m")
    for number in range(400):
        (root / str(number % 4)).mkdir(exist_ok=True)
        (root / str(number % 4) / str(number)).touch()
    progress = []
    wipe(root, tick=progress.append)
    assert {round(share * 4) for share in progress if share is not None} == {0, 1, 2, 3, 4}


def test_the_last_piece_is_read_although_the_other_thread_finds_none_left(tmp_path, monkeypatch):
    """The thread that takes the last offset is held up until the other has ended."""
    (file := tmp_path / "device").write_bytes(bytes((1 << 20) - 1) + b"x")
    taken, nothing_left = threading.Event(), threading.Event()

    class Offsets:
        def __iter__(self):
            return self

        def __next__(self):
            if taken.is_set():
                nothing_left.set()
                raise StopIteration
            taken.set()
            assert nothing_left.wait(60)
            time.sleep(0.1)
            return 0

    monkeypatch.setattr(contents, "range", lambda *_: Offsets(), raising=False)
    with file.open("rb") as device:
        assert not contents.reads_all_zero(device.fileno(), 1 << 20, lambda _: None)
