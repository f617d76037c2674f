"""wipeAfter and `kubectl localpv restore` on an encrypted on-demand pool."""

import pytest

from lab.commands import run
from tests.drives import demand, prepared
from tests.drives.case import MIB, SECRET

pytestmark = pytest.mark.thorough


def test_a_released_volume_keeps_its_key_through_a_power_cut_and_is_restored(case):
    def localpv(*arguments):
        return run("kubectl-localpv", *arguments, f"--kubeconfig={case.node.kubeconfig}", "-n", "default", "--yes")

    def released():
        case.release(pv)
        return case.find(lambda now: now.uid == pv.uid and now.wipe_at, "the deadline")

    demand.pool_drives(case, 1, encrypt=True)
    case.settings["wipeAfter"] = "24h"
    case.boot()
    prepared.start(case)
    demand.all_free(case)
    pv = demand.served(case, 8 * MIB)
    demand.fill(case, pv, SECRET)
    key, deadline = prepared.key_file(case, pv), released().wipe_at

    case.cut_power()
    case.boot()
    prepared.start(case)
    case.wait(lambda: demand.shows(case, pv, SECRET), "the volume to be open again")
    case.health(pv, "")
    assert case.now(pv).wipe_at >= deadline
    assert "whose reclaim policy is Delete" in localpv("restore", f"pvc/{pv.claim.name}")
    assert (case.now(pv).phase, case.now(pv).wipe_at, demand.shows(case, pv, SECRET)) == ("Bound", "", True)

    released()
    localpv("release", pv.name, "--wipe")
    demand.all_free(case)
    case.run(f"test ! -e {key}")
