"""The model makes one pass at a time, so it can stop at a moment that a real agent only passes through."""

from collections import Counter

from agent import operations
from tests.agent.model.pools import PoolWorld
from tests.agent.model.world import World


def test_a_drive_counts_as_served_at_each_step_from_one_pv_to_the_next(tmp_path):
    world = World(0, tmp_path, Counter())
    world.has_inventory, world.unknown_data, world.wipe_after, world.class_policy = True, "Publish", "0s", "Delete"
    world.configure()
    world.restart_agent()
    world.rest()
    world.calm = True
    for number, pv in enumerate(list(world.cluster.volumes.values())):
        world.oracle.bound(pv, world.cluster.bind(pv, f"data-{number}"))
    world.calm_pass()
    used = {pv.uid for pv in world.cluster.volumes.values()}
    world.cluster.claims.clear()
    for _ in range(10):
        world.calm_pass()
        served = {identity for drive in world.agent.ledger.history.drives.values() for identity in drive.volumes}
        assert served == world.drives.keys()
    assert len({pv.uid for pv in world.cluster.volumes.values()} - used) == len(used) > 0


def test_zeroing_a_new_pool_waits_for_a_place_among_the_wipes_and_has_their_priority(tmp_path, monkeypatch):
    lowered = []
    monkeypatch.setattr(operations, "lower_io_priority", lambda: lowered.append(True))
    world = PoolWorld(3, tmp_path, Counter())
    world.agent.operations.limit, world.calm = 0, True
    for _ in range(3):
        world.calm_pass()
    assert (world.tally["pools built"], lowered) == (0, [])
    world.agent.operations.limit = 1
    world.calm_pass()
    assert (world.tally["pools built"], lowered) == (1, [True])
