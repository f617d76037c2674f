"""Volumes on demand are made, grown and removed while the agent is killed and the power is cut.

ON_DEMAND_CYCLES sets how many volumes each test goes through.
"""

import os
import random
import time

import pytest

from tests.drives import demand, prepared
from tests.drives.case import MIB
from tests.drives.demand import all_free, ask, bound, fill, grown, shows

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(0)]

CYCLES = int(os.environ.get("ON_DEMAND_CYCLES", 60))
AT_ONCE = 20
CANARY = "canary"


def crash_soon(node):
    """At a random moment while the agent runs LVM or cryptsetup, or soon after."""
    node.machine.run("for try in $(seq 50); do busybox pidof lvm cryptsetup && break; sleep 0.05; done")
    time.sleep(random.uniform(0, 4))
    if random.random() < 0.2:
        node.cut_power()
        node.boot()
    else:
        node.agent.kill()
    node.agent.start(node.classes, node.keys)


def crash(case):
    case.together(crash_soon)


@pytest.mark.parametrize(
    "prepare", [{}, {"stripe": True, "minDrives": 2}, {"encrypt": True}], ids=["plain", "stripe", "luks"]
)
def test_no_crash_leaves_an_orphan_a_leak_or_a_loss(case, prepare):
    case.size += 128 * MIB
    members = demand.pool_drives(case, 2 if "stripe" in prepare else 1, **prepare)
    case.boot()
    prepared.start(case)
    all_free(case)
    kept = demand.served(case, 4 * MIB)
    fill(case, kept, "kept")
    sizes = random.Random(case.size)

    def is_new(pv, start=0):
        return not shows(case, pv, CANARY) if "encrypt" in prepare else demand.reads_as_zero(case, pv, start)

    # All tests crash together. Each round crashes in one of the three steps, in turn.
    for number in range(CYCLES // AT_ONCE):
        claims = [ask(case, sizes.randint(1, 8 * MIB))[0] for _ in range(AT_ONCE)]
        if number % 3 == 0:
            crash(case)
        volumes = [bound(case, claim) for claim in claims]
        assert all(pv.capacity >= claim.size and is_new(pv) for pv, claim in zip(volumes, claims, strict=True))
        for pv in volumes[2:]:
            fill(case, pv, CANARY)

        for pv in volumes[:2]:
            case.write(pv.path, "own", at=0)
            demand.ask_for_more(case, pv, pv.capacity + 3 * MIB)
        if number % 3 == 1:
            crash(case)
        for pv in volumes[:2]:
            assert is_new(grown(case, pv, pv.capacity + 3 * MIB), start=pv.capacity)
            assert case.run(f"head -c 3 {pv.path}") == "own"
            fill(case, pv, CANARY)

        for claim in claims:
            case.cluster.release(claim.name)
        if number % 3 == 2:
            crash(case)
        demand.pools(case, lambda found: found.free >= found.size - 5 * MIB > 0, "their space to be free")

    case.run(f"yes kept | cmp -n {kept.capacity} - {kept.path}")
    case.release(kept)
    all_free(case)
    assert (demand.logical_volumes(case, *members), case.volumes(), case.run(f"ls {case.folder}")) == ([], [], "")
    assert CANARY.encode() not in prepared.raw(*members)
