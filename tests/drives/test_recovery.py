"""Prepared drives that drop out, lose their keys or outlive their node's system disk.

Each test takes the first so many of these steps: `start`, `lose_the_state_folder`, `reinstall` and `start` again.
"""

import base64

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.guest.agent import STATE_DIR
from tests.drives.case import MIB, SECRET, is_zero, on_offer, thorough
from tests.drives.prepared import (
    OTHER,
    ask,
    drives,
    key_file,
    listed,
    notices,
    opens_with_the_recovery_key,
    path,
    raw,
    reconfigure,
    recovery_key,
    recycled,
    start,
)


def lose_the_state_folder(case):
    case.together(_start_afresh)


def _start_afresh(node):
    node.settle()
    node.agent.kill()
    node.machine.run(f"rm -r {STATE_DIR}")
    node.start_agent()


def reinstall(case):
    case.power_off()
    case.reinstall()
    case.boot()
    start(case)


def drop_out_and_add_another(case, first, pv):
    case.machine.pull(first)
    case.wait(lambda: not (now := case.now(pv)) or now.health, "the agent to miss the drive")
    return case.plug("scsi")


@pytest.mark.parametrize("away_at_first", [0, thorough(1)])
def test_each_pv_leads_to_its_own_slice_after_a_reinstall_though_two_groups_were_built_with_one_name(
    case, away_at_first
):
    (first,) = drives(case, 1, slices=1)
    case.boot()
    start(case)
    free = case.offered(path(case))
    second = drop_out_and_add_another(case, first, free)
    case.find(lambda pv: on_offer(pv) and pv.annotations[names.DISK] != free.annotations[names.DISK], "a new PV")
    case.machine.plug(first)
    tenants = {case.use(path(case, group=group), text).uid: text for group, text in enumerate((SECRET, OTHER))}
    lose_the_state_folder(case)
    assert {pv.uid: case.read(pv.path) for pv in case.volumes()} == tenants

    case.machine.pull(away := (first, second)[away_at_first])
    reinstall(case)
    case.find(lambda pv: not pv.health and case.read(pv.path), "the attached drive's volume")
    assert all(case.read(pv.path) in ("", tenants[pv.uid]) for pv in case.volumes())
    case.machine.plug(away)
    case.wait(lambda: {pv.uid: case.read(pv.path) for pv in case.volumes() if not pv.health} == tenants, "both")
    assert not any(pv.health.code == "Different" for pv in case.history())


@pytest.mark.parametrize("encrypt", [False, thorough(True)], ids=["plain", "encrypted"])
def test_a_claim_gets_its_own_slice_back_from_a_blank_one(case, encrypt):
    (first,) = drives(case, 1, slices=2, encrypt=encrypt)
    case.boot()
    start(case)
    used = case.use(path(case))
    drop_out_and_add_another(case, first, used)
    case.health(used, "Replaced")
    case.machine.plug(first)
    case.health(used, "")
    assert (case.now(used).annotations[names.DISK], case.read(used.path)) == (used.annotations[names.DISK], SECRET)
    case.wait(lambda: sum(map(on_offer, case.volumes())) == 3, "the other three slices to be offered")
    assert not any(SECRET in case.read(pv.path) for pv in case.volumes() if on_offer(pv))


def test_a_claim_stays_on_a_replacement_that_it_has_written_to(case):
    (first,) = drives(case, 1, slices=1)
    case.boot()
    start(case)
    used = case.use(path(case))
    drop_out_and_add_another(case, first, used)
    case.health(used, "Replaced")
    case.write(used.path, OTHER)
    case.find(lambda pv: "written" in pv.annotations.get(names.RECOVERABLE, ""), "the agent to see the write")
    case.machine.plug(first)
    held = case.find(lambda pv: pv.held, "the first slice to be held")
    assert (case.read(used.path), case.read(held.path)) == (OTHER, SECRET)


def test_encrypted_volumes_outlive_the_state_folder_and_the_system_disk(case):
    members = drives(case, 2, stripe=True, minDrives=2, slices=2, encrypt=True)
    case.boot()
    start(case)
    used = case.use(path(case, 0))
    fresh = recycled(case, case.use(path(case, 1), OTHER))
    assert OTHER not in case.read(fresh.path)
    assert opens_with_the_recovery_key(case, fresh)
    secret = recovery_key(case)
    assert (secret["immutable"], "ownerReferences" in secret["metadata"]) == (True, False)

    lose_the_state_folder(case)
    case.wait(lambda: case.run(f"ls {key_file(case, fresh)} 2>/dev/null || true"), "a new key file")
    later = case.use(fresh.path, OTHER)

    reinstall(case)
    case.wait(lambda: (case.read(used.path), case.read(later.path)) == (SECRET, OTHER), "both to open")
    case.health(used, "")
    assert recovery_key(case) == secret
    public = raw(*members) + (case.machine.folder / "agent.log").read_bytes()
    assert base64.b64decode(secret["data"]["key"]) not in public


def test_a_class_can_give_up_its_recovery_key_and_take_it_again(case):
    drives(case, 1, encrypt=True)
    case.boot()
    start(case)
    used = case.use(path(case))
    reconfigure(case, prepare={"encrypt": True, "recoveryKey": False})
    case.wait(lambda: not opens_with_the_recovery_key(case, used), "the key slot to go")
    reconfigure(case, prepare={"encrypt": True})
    case.wait(lambda: opens_with_the_recovery_key(case, used), "the key slot to come back")
    assert (case.read(used.path), case.now(used).health.code) == (SECRET, "")


def test_an_open_slice_that_no_key_would_open_again_is_not_offered(case):
    drives(case, 1, slices=2, encrypt=True, recoveryKey=False)
    case.boot()
    start(case)
    used, free = case.use(path(case, 0)), case.offered(path(case, 1))
    lose_the_state_folder(case)
    held = case.find(lambda pv: pv.path == free.path and "is missing" in pv.held and pv.released, "a hold")
    assert "is missing" in case.health(used, "Missing").message
    assert (names.RECOVERABLE in case.now(used).annotations, case.read(used.path)) == (True, SECRET)
    case.set_policy(held, "Delete")
    assert case.run(f"ls {key_file(case, case.offered(free.path))}")


def test_a_pool_is_not_taken_down_while_the_server_has_a_pv_that_the_agent_has_not_heard_of(case):
    (drive,) = drives(case, 1, encrypt=True)
    case.boot()
    start(case)
    free = case.offered(path(case))
    key = key_file(case, free)
    # Its path is outside the class's folder, so no search makes the agent pair it with the slice.
    elsewhere = {"storageClassName": "by-hand", "local": {"path": case.run(f"readlink {free.path}").strip()}}
    by_hand = case.cluster.api.get(VOLUMES, free.name)["spec"] | elsewhere
    case.cluster.api.create(VOLUMES, {"metadata": {"name": f"{case.name}-by-hand"}, "spec": by_hand})
    ask(case, drive, retire=True, erase=listed(case, drive).status.token)
    case.wait(lambda: not case.now(free), "the free PV to be withdrawn")
    case.settle()
    assert case.run(f"ls {key}")
    assert not is_zero(drive.medium)
    case.cluster.delete(VOLUMES, f"{case.name}-by-hand")
    listed(case, drive, lambda status: status.erasure)
    assert is_zero(drive.medium)


def test_a_pool_follows_its_class_to_another_folder_once_its_slices_are_free(case):
    drives(case, 1, slices=2)
    case.boot()
    start(case)
    used = case.use(path(case))
    first_folder, case.folder = case.folder, f"{case.folder}-moved"
    case.run(f"mkdir {case.folder}")
    reconfigure(case, hostDir=case.folder)
    case.wait(lambda: any(used.path in told for told in notices(case, "hostDir has changed")), "a notice")
    assert case.read(used.path) == SECRET
    reconfigure(case, hostDir=first_folder)
    case.recycled(used)
    reconfigure(case, hostDir=case.folder)
    for number in range(2):
        case.offered(path(case, number))


def test_zeroing_a_new_pool_heeds_the_wipe_rate(case):
    case.size += 700 * MIB
    (drive,) = drives(case, 1, slices=1)
    case.settings["wipeRate"] = "1M"  # at which the zeroes take 12 minutes to reach the data
    drive.medium.write(700 * MIB, data := b"an-earlier-owners")
    case.boot()
    start(case)
    listed(case, drive, lambda status: "being prepared" in status.reason and "% done" in status.reason)
    case.settle()
    assert drive.medium.read(700 * MIB, len(data)) == data
    assert not case.history()
