"""The model makes one pass at a time, so it can stop at a moment that a real agent only passes through."""

from collections import Counter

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
