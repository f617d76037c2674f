"""Random histories of one node, against an oracle that knows what is really on each disk.

Checked at every step:

- No leak. The agent offers no disk, and no claim gets one, that has another's data. Nothing is published during a wipe.
- No loss. A wipe touches only the disk of a claim that is gone and whose PV had the policy Delete, and ends as soon as
  the watch has told of a change. The agent never deletes a PV in use or changes its spec.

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

Not modelled: shared disks, upstream's PVs, Jobs' pods, config changes, and a restore of etcd.
"""

import json
import os
import subprocess
import sys

import pytest

HISTORIES = 100


@pytest.mark.parametrize("first_seed", [0, HISTORIES])
def test_nothing_leaks_is_lost_or_stalls(first_seed, disks, tmp_path, pytestconfig):
    folder = disks.tmpfs(tmp_path / "state")
    # In a process of its own, because a history also depends on the order of the agent's sets.
    command = [sys.executable, "-m", "tests.agent.model", str(folder), str(first_seed), str(HISTORIES)]
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    run = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    tally = json.loads(run.stdout)
    assert min(tally[what] for what in ("bind", "finished wipes", "holds", "hand on", "force away", "crashes")) > 30
