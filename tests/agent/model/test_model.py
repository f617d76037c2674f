"""Random histories of one node, against an oracle that knows what is really on each disk.

Checked at every step:

- No leak. The agent offers no disk, and no claim gets one, that has another's data. Nothing is published during a wipe.
- No loss. A wipe touches only the disk of a claim that is gone and whose PV had the policy Delete, and ends as soon as
  the watch has told of a change. The agent never deletes a PV in use, or changes its spec but for Retain.

And whenever the troubles pause:

- No stall. The agent stops writing. Each disk has a PV, and each PV is in use, on offer, retained, or says truthfully
  what it waits for. Once an operator has freed them all, every disk is on offer.

Operators also cordon, retire and erase drives, and a disk may come back from another node with a claim there. Two nodes
in five have pools, whose drives are pulled, added and blanked, and whose class changes its slices. There, the link of a
bound PV must never lead to another claim's data. One of the two makes, grows and removes volumes on demand. There, no
volume may take in free extents that are not zero, each claim is served or refused, and no volume is left over.

The exceptions, each with why no agent could do better. They are limits in docs/safety.md too.

1. An operator who removes a claimRef hands the data on, and one who sets Delete gives it up.
2. Data that neither the ledger nor a PV knows of is offered under unknownData: Publish, and wiped under Wipe, because
   the setting asks for that. Emptying the state folder makes this true of every disk that no claimed PV names.
3. A device with both ends zero may be blank unless the ledger saw it bound. The oracle counts on the agent having seen
   that once it has been at rest, or has begun a wipe. Likewise a blank disk whose PV went unseen is offered, so a pod
   that outlives its PV writes on only if the agent saw its claim.
4. The kubelet follows a PV's path without asking the agent. If an operator points that at another disk, a bound claim
   gets that disk, with a warning. For an unclaimed PV, the agent has until it is next at rest. A pod writes only while
   its disk is at its PV's path.
5. With verifyDiskIdentity: false, the released disk is whichever is at the path, because the setting asks for that.
6. A wipe that has begun goes on while the watch lags, since the server had just confirmed the release.
7. The label of a PV that is already being deleted is never removed here. A watch reports that exactly as its end.
8. A backup is taken at any moment, and a stamped manifest is applied at any moment. From then until the agent is at
   rest, no claim binds, because the binder does not ask the agent, and the watch misses nothing, because it alone
   still has the changes that the manifest undid. For that same reason, etcd is restored only while the agent is at
   rest, and not from a backup with an edit that the agent never saw, or with an unlabelled PV that has since gone.
   No manifest is applied between the loss of the ledger and the next rest, because nothing then has the current token.
   A restore erases all trace of a claim that the agent never saw, if its disk is away. A blank replacement has the
   policy that its PV shows.
9. A webhook that denies, alters or holds up the agent's writes stays until the agent has had a few passes. What the
   server makes of a write shows only in its answer, so one that changes with each request could mislead any agent.
10. If a restore or a forced deletion leaves two claims that name one PV, it is held for the one that last had the disk
    at its path. Only one can have it, and the other must not get that one's data.

Not modelled: stripes, encryption, shared disks, upstream's PVs, Jobs' pods, other changes to the config, and the agents
of other nodes, of which only the PVs appear.
"""

import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HISTORIES = 100
RARE_HISTORIES = (
    "100379,102599,104813,105333,105656,106933,107468,108966,109353,109955,111283,111678,111823,112402,116383,116554,"
    "116745,117752,120653,123273,133045,136556,141386,142251,142277,150432,154465,162231,1000542,1000600,1000653,"
    "1001775,2002306,3000183,3000758,3001618,3002598,176705,183441,188291,104817,115941,156387,161195,201442,"
    "303079"
)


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
    assert min(tally[what] for what in ("volumes served", "volumes removed")) > 20
    assert tally["volumes at rest"] > 1000


def test_the_rare_histories_that_once_broke_a_promise(run_model):
    run = run_model(RARE_HISTORIES, 1)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("move", "broken"),
    [("restore", "leak: .* is on offer with"), ("old_manifest", "loss: .* while the live claim .* has data on it")],
)
def test_the_model_finds_what_happens_without_the_guards(run_model, move, broken):
    assert re.search(f"Broken: {broken}", run_model(0, HISTORIES, move, broken).stderr)
