"""Today's agent takes over the pools, keys, LocalDrives and PVs that version 0.2.0 made, without a reboot."""

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.guest.agent import EARLIER_RELEASE, THIS_RELEASE
from tests.drives import layers
from tests.drives.case import SECRET, on_offer
from tests.drives.prepared import OTHER, ask, drives, key_of, listed, opens_with_the_recovery_key, path, recycled, start


def _use_the_earlier_release(node):
    node.agent.release = EARLIER_RELEASE


def _upgrade(node):
    node.settle()
    node.agent.kill()
    node.agent.release = THIS_RELEASE
    node.start_agent()


def start_the_earlier_release(case):
    case.boot()
    case.together(_use_the_earlier_release)
    start(case)


def how_it_is_mapped(case, pv):
    return case.run(f"readlink {pv.path}; stat -L -c %t:%T {pv.path}; dmsetup table $(readlink {pv.path})")


@pytest.mark.parametrize("encrypt", [False, True], ids=["plain", "encrypted"])
def test_the_bound_held_and_free_slices_of_a_stripe_go_on(case, encrypt):
    drives(case, 2, stripe=True, minDrives=2, slices=3, encrypt=encrypt)
    start_the_earlier_release(case)
    bound, abandoned, free = case.use(path(case, 0)), case.use(path(case, 1), OTHER), case.offered(path(case, 2))
    case.set_policy(abandoned, "Retain")
    case.release(abandoned)
    case.cluster.delete(VOLUMES, abandoned.name)
    held = case.find(lambda pv: pv.held and pv.released, "a hold")
    mapping, key = how_it_is_mapped(case, bound), encrypt and key_of(case, bound)

    case.together(_upgrade)
    case.find(lambda pv: pv.uid == bound.uid and names.DISK in pv.labels, "the bound PV to be taken over")
    case.settle()
    assert (how_it_is_mapped(case, bound), case.read(bound.path), case.now(bound).health.code) == (mapping, SECRET, "")
    assert (case.now(held).held, case.read(held.path), on_offer(case.now(free))) == (held.held, OTHER, True)
    if encrypt:
        assert key_of(case, bound) == key
        assert all(opens_with_the_recovery_key(case, pv) for pv in (bound, held, free))
    recycled(case, bound)
    case.set_policy(held, "Delete")
    assert OTHER not in case.read(case.offered(held.path).path)


def test_a_cordon_stays_and_can_be_lifted(case):
    (drive,) = drives(case, 1, slices=1)
    start_the_earlier_release(case)
    free = case.offered(path(case))
    ask(case, drive, cordoned=True)
    before = listed(case, drive, lambda status: status.state == "Cordoned" and not status.volumes)

    case.together(_upgrade)
    case.wait(lambda: listed(case, drive).installation, "the LocalDrive to name its writer")
    after = listed(case, drive)
    assert (after.uid, after.status.state, after.status.token) == (before.uid, "Cordoned", before.status.token)
    assert not case.volumes()
    ask(case, drive, cordoned=False)
    assert case.offered(free.path).annotations[names.DISK] == free.annotations[names.DISK]


def test_an_array_that_the_host_assembles_from_the_end_of_an_old_pool_is_named(case):
    (drive,) = drives(case, 1, slices=1)
    start_the_earlier_release(case)
    bound = case.use(path(case))
    layers.array_with_its_signature_at_the_end(case, bound.path)

    case.together(_upgrade)
    case.machine.pull(drive)
    case.wait(lambda: case.run(f"dmsetup remove $(readlink {bound.path}) && echo gone || true"), "the slice to close")
    case.machine.plug(drive)
    named = case.find(lambda pv: "mdadm --stop" in pv.health.message, "the PV to name the array")
    case.run(named.health.message.partition("run this on the node: ")[2])
    case.health(bound, "")
    assert case.read(bound.path) == SECRET
