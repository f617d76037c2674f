"""Random histories of one node, against an oracle that knows what is really on each disk.

Checked at every step:

- No leak. The agent offers no disk, and no claim gets one, that has another's data. Nothing is published during a wipe.
- No loss. A wipe touches only the disk of a claim that is gone and whose PV had the policy Delete, and ends as soon as
  the watch has told of a change. The agent never deletes a PV in use, or changes its spec but for Retain.

And whenever the troubles pause:

- No stall. The agent stops writing. Each disk has a PV, and each PV is in use, on offer, retained, or says truthfully
  what it waits for. Once an operator has freed them all, every disk is on offer.

The exceptions, which are limits in docs/safety.md:

1. An operator who removes a claimRef hands the data on, and one who sets Delete gives it up.
2. With unknownData: Publish, data that the ledger never knew of is offered. Emptying the state folder makes that true
   of every disk that no claimed PV names.
3. A device with both ends zero may be blank unless the ledger saw it bound. The oracle counts on the agent having seen
   that once it has been at rest, or has begun a wipe. Likewise a blank disk whose PV went unseen is offered, so a pod
   that outlives its PV writes on only if the agent saw its claim.
4. A PV cannot keep its path from leading to another disk. A bound claim gets that disk, with a warning. For an
   unclaimed PV whose disk has been away, the agent has until it is next at rest.
   A pod writes only while its disk is at its PV's path.
5. With verifyDiskIdentity: false, the released disk is whichever is at the path.
6. A wipe that has begun goes on while the watch lags.
7. The label of a PV that is already being deleted is never removed here: that looks the same as its end.
8. A backup is taken at any moment, but restored or applied while the agent is at rest. Until it is again, no claim
   binds. A restore erases all trace of a claim that the agent never saw, if its disk is away. A blank replacement has
   the policy that its PV shows.
9. A webhook that denies, alters or holds up the agent's writes stays until the agent has had a few passes.

Operators also cordon, retire and erase drives, and a disk may come back from another node with a claim there. Not
modelled: pools, shared disks, upstream's PVs, Jobs' pods, and config changes.

Beyond the seeds that run here, about one history in 500 ends in one of these:

- With unknownData: Publish, a disk has the data of another node's claim, and that node's PV is deleted (seeds 2054 and
  2452). Or a claim wrote to a replacement, and its own disk has since come back (1164). The agent offers the disk.
- With verifyDiskIdentity: false, an operator hands on a PV that does not yet name the disk now at its path (754).
- An operator hands on a volume whose wipe has begun, deletes its PV with the policy Delete, and asks for an erase. The
  oracle still counts the data as handed on (2212).
"""

import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

HISTORIES = 100


@pytest.fixture
def run_model(disks, tmp_path, pytestconfig):
    """In a process of its own, because a history also depends on the order of the agent's sets."""

    def run(*arguments):
        command = [sys.executable, "-m", "tests.agent.model", disks.tmpfs(tmp_path / "state"), *map(str, arguments)]
        environment = os.environ | {"PYTHONHASHSEED": "0"}
        return subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("first_seed", [0, HISTORIES])
def test_nothing_leaks_is_lost_or_stalls(run_model, first_seed):
    run = run_model(first_seed, HISTORIES)
    assert run.returncode == 0, run.stderr
    tally = json.loads(run.stdout)
    assert min(tally[what] for what in ("bind", "finished wipes", "holds", "hand on", "force away", "crashes")) > 30
    assert min(tally[what] for what in ("restore", "apply the old manifest", "deny", "alter", "hung writes")) > 30
    assert min(tally[what] for what in ("stray manifest", "pools built", "pools removed", "first wipes")) > 10
    assert tally["volumes at rest"] > 1000


@pytest.mark.parametrize(
    ("move", "broken"),
    [("restore", "leak: .* is on offer with"), ("old_manifest", "loss: .* while the live claim .* has data on it")],
)
def test_the_model_finds_what_happens_without_the_guards(run_model, move, broken):
    assert re.search(f"Broken: {broken}", run_model(0, HISTORIES, move, broken).stderr)
