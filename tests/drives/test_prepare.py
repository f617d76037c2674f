"""Stripes, slices and encryption, through a power cut, a kill and a reinstall.

Each test takes the first so many of these steps: `start`, `cut_power`, `restart`, `reinstall` and `start` again.
"""

import base64
import json
import re

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import EVENTS, VOLUMES
from lab.commands import CommandFailed
from lab.guest.agent import STATE_DIR
from tests.drives.case import MIB, SECRET, is_zero, on_offer
from tests.drives.prepared import (
    OTHER,
    ask,
    drives,
    has_blank_ends,
    key_file,
    key_of,
    level,
    listed,
    notice,
    path,
    raw,
    reconfigure,
    recycled,
    reinstall,
    restart,
    run_job,
    start,
    when_the_taint_lifts,
)


def test_a_sliced_stripe(case):
    first, second, with_data = drives(case, 3, stripe=True, minDrives=2, sliceSize="24Mi")
    with_data.medium.write(0, b"an-operators-data")
    with_data.medium.flush()
    for drive in (first, second):
        drive.medium.write(2 * MIB, b"an-earlier-owners" * MIB)
    untouched = raw(with_data)
    case.boot()
    start(case)
    pvs = [case.offered(path(case, number)) for number in range(3)]
    assert [pv.capacity for pv in case.volumes()] == [24 * MIB] * 3
    assert b"an-earlier-owners" not in raw(first, second)
    assert re.search(r" striped 2 512 ", case.run(f"dmsetup table $(readlink {pvs[0].path})"))
    with pytest.raises(CommandFailed):
        case.write(pvs[0].path, at=24 * MIB)

    # One tenant copies the group's own label and metadata into its volume.
    used, neighbour = case.use(pvs[0].path), case.use(pvs[1].path, OTHER)
    for pv in (used, neighbour):
        case.run(f"dd if={first.path} of={pv.path} bs=1M count=1 iflag=direct conv=fsync status=none")
    assert level(case.recycled(used)) == "zeroed"
    assert case.read(neighbour.path) == OTHER
    abandoned = case.use(pvs[0].path)

    case.cut_power()
    first.target, second.target = second.target, first.target
    was_there = when_the_taint_lifts(case, lambda: case.read(neighbour.path))
    restart(case)
    assert was_there() == OTHER
    assert case.now(pvs[2])
    assert not any(pv.health for pv in case.history())

    case.power_off()
    case.abandon(abandoned)
    case.reinstall()
    case.boot()
    # An operator activates the group before the agent is back, so the host's udev names its devices.
    case.run(f"vgchange -ay -K --devices $(realpath {first.path} {second.path} | paste -sd,)")
    start(case)
    assert case.offered(pvs[2].path).annotations[names.DISK] == pvs[2].annotations[names.DISK]
    case.held_and_never_offered(abandoned, unused_paths=[pvs[2].path])
    assert case.read(neighbour.path) == OTHER
    case.health(neighbour, "")
    assert raw(with_data) == untouched


def test_an_encrypted_stripe_with_no_recovery_key(case):
    members = drives(case, 2, stripe=True, minDrives=2, slices=3, encrypt=True, recoveryKey=False)
    case.boot()
    case.node.agent.configure(case.node.classes)
    case.run("echo install dm_crypt /bin/false >/etc/modprobe.d/lab.conf")
    told = case.node.agent.command("--check").partition(f"class {case.name}:")[2].partition("\nclass ")[0]
    case.run("rm /etc/modprobe.d/lab.conf")
    assert "the kernel module dm_crypt is missing" in told
    size = 2 * ((case.size - 3 * MIB) // (3 * MIB)) - 1
    assert f"would make 3 encrypted volumes of {size}Mi, striped over 2 drives, at {path(case)} to " in told
    assert all(is_zero(drive.medium) for drive in members)

    start(case)
    used, neighbour = case.use(path(case, 0)), case.use(path(case, 1), OTHER)
    free = case.offered(path(case, 2))
    assert (used.capacity, has_blank_ends(case, free)) == (size * MIB, True)
    assert SECRET.encode() not in raw(*members)
    keys = [key_of(case, pv) for pv in (used, neighbour, free)]
    case.run(f"blkdiscard --offset 8M --length 1M {used.path}")
    fresh = recycled(case, used)
    assert (level(fresh), fresh.annotations[names.DISK]) == ("key-destroyed", used.annotations[names.DISK])
    assert has_blank_ends(case, fresh)
    assert len({*keys, key_of(case, fresh)}) == 4
    lower = case.run(f"readlink {fresh.path}").strip().removesuffix("-crypt")
    old_key = f"echo {base64.b64encode(keys[0]).decode()} | base64 -d"
    with pytest.raises(CommandFailed, match="No key available"):
        case.run(f"{old_key} | cryptsetup open --test-passphrase --key-file=- {lower}")
    assert case.run(f"stat -c %a {key_file(case, fresh)} {STATE_DIR}/keys").split() == ["600", "700"]

    case.cut_power()
    was_there = when_the_taint_lifts(case, lambda: case.read(neighbour.path))
    restart(case)
    assert was_there() == OTHER
    assert case.now(fresh)
    assert not any(pv.health for pv in case.history() if pv.claim_uid == neighbour.claim_uid)
    file = key_file(case, neighbour)

    reinstall(case)
    before = raw(*members)
    start(case)
    keyless = case.find(
        lambda pv: pv.uid == neighbour.uid and f"key {file} is missing" in pv.health.message, "a warning"
    )
    assert keyless.health.code == "Missing"
    held = case.find(lambda pv: pv.path == free.path and "is missing" in pv.held and pv.released, "a hold")
    assert raw(*members) == before
    case.run(f"mkdir -p {STATE_DIR}/keys; {old_key} >{file}")
    case.find(lambda pv: pv.uid == neighbour.uid and "does not open it" in pv.health.message, "the key's refusal")
    case.run(f"echo {base64.b64encode(keys[1]).decode()} | base64 -d >{file}")
    case.set_policy(held, "Delete")
    job = run_job(case, held)
    assert level(case.offered(held.path)) == "key-destroyed"
    case.health(neighbour, "")
    assert case.read(neighbour.path) == OTHER

    objects = [job, *(item for kind in (VOLUMES, EVENTS, DRIVES) for item in case.cluster.api.items(kind))]
    public = json.dumps(objects).encode() + (case.machine.folder / "agent.log").read_bytes()
    assert not any(form in public for key in keys for form in (key, key.hex().encode(), base64.b64encode(key)))


def test_a_change_applies_to_each_drive_once_its_volumes_are_free(case):
    drives(case, 2)
    del case.settings["prepare"]
    case.boot()
    start(case)
    whole = case.use()
    reconfigure(case, prepare={"slices": 2})
    used, free = case.use(path(case, 0), OTHER), case.offered(path(case, 1))
    notice(case, "prepare has changed", whole.path)

    reconfigure(case, prepare={"slices": 3})
    notice(case, "prepare has changed", used.path)
    assert case.now(free)
    reconfigure(case, prepare={"encrypt": True})
    case.wait(lambda: not case.now(free), "the volume that is not encrypted to be withdrawn")
    assert (case.read(whole.path), case.read(used.path)) == (SECRET, OTHER)
    for pv in (whole, used):
        case.release(pv)
    case.wait(lambda: sum(on_offer(pv) and "CRYPT" in pv.annotations[names.DISK] for pv in case.volumes()) == 2, "PVs")
    assert not any(names.WIPED in pv.annotations for pv in case.history()), "a volume was offered with the old layout"


def test_a_cleaner_runs_after_the_new_key_and_cannot_reach_the_whole_drive(case):
    drives(case, 1, "nvme", slices=2, encrypt=True)
    script = "nvme format --force $LOCAL_PV_BLKDEVICE; echo made-by-the-cleaner | dd of=$LOCAL_PV_BLKDEVICE conv=fsync"
    case.settings["blockCleanerCommand"] = ["sh", "-c", script]
    case.boot()
    start(case)
    used, neighbour = case.use(path(case, 0)), case.use(path(case, 1), OTHER)
    assert level(recycled(case, used)) == "key-destroyed, then custom (does not read as zero)"
    assert case.run(f"head -n 1 {used.path}") == "made-by-the-cleaner\n"
    assert case.read(neighbour.path) == OTHER


def test_the_inventory_of_a_stripe(case):
    def warn(bits):
        setting = {"path": f"/machine/peripheral/{second.name}", "property": "smart_critical_warning", "value": bits}
        case.machine.monitor.execute("qom-set", setting)

    def nothing_is_offered():
        case.wait(lambda: not any(map(on_offer, case.volumes())), "the free PV to be withdrawn")

    first, second = drives(case, 2, "nvme", stripe=True, slices=2, encrypt=True)
    case.boot()
    start(case)
    used, free = case.use(path(case, 0)), case.offered(path(case, 1))
    for drive in (first, second):
        listed(case, drive, lambda status: status.state == "Serving" and set(status.volumes) == {used.name, free.name})

    warn(0x10)
    assert listed(case, second).name in case.health(used, "Failing").message
    nothing_is_offered()
    warn(0)
    case.offered(free.path)
    ask(case, first, cordoned=True)
    nothing_is_offered()

    key = key_file(case, used)
    ask(case, second, retire=True, erase=listed(case, second).status.token)
    listed(case, second, lambda status: status.state == "Retiring" and used.claim.name in status.reason)
    assert case.read(used.path) == SECRET
    case.release(used)
    assert listed(case, second, lambda status: status.state == "Retired").status.erasure.bytes_verified == case.size
    assert is_zero(second.medium)
    case.wait(lambda: not first.medium.read(0, MIB).strip(b"\0"), "the other drive to lose its label")
    assert not case.run(f"ls {case.folder}; ls {key} 2>/dev/null || true")
    case.settle()
    assert not first.medium.read(0, MIB).strip(b"\0"), "a cordoned drive was built on"
    ask(case, first, cordoned=False)
    assert case.offered(path(case, 1)).capacity < free.capacity
